"""Recognise a loss that only asks whether the action equals the state."""

from functools import lru_cache

from decisolve.losses.graph import ACTION, CACHE_SIZE, STATE, Graph


@lru_cache(CACHE_SIZE)
def matched_state(graph: Graph) -> str | None:
    """The key of a scalar state, if the loss reads states and the action only to test that the two are equal."""
    states = [key for key in graph.inputs if key.startswith(STATE)]
    if len(states) != 1 or graph.inputs[states[0]] or graph.inputs.get(ACTION) != ():
        return None
    pair = {i for i, step in enumerate(graph.steps) if step.op == "input" and step.param in (ACTION, *states)}
    readers = [step for step in graph.steps if pair.intersection(step.args)]
    return states[0] if all(step.op == "eq" and set(step.args) == pair for step in readers) else None

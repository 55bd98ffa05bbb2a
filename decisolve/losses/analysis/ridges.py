"""Kinks that only ever bend the loss downwards, as a cap does. The loss lies above its chords across such a ridge."""

import numpy as np

from decisolve.losses.builder import subgraph
from decisolve.losses.evaluation import Inputs, evaluate
from decisolve.losses.graph import Graph, Step
from decisolve.losses.primitives import CURVES, JUMPS, KINKS


def has_only_ridges(graph: Graph, inputs: Inputs) -> bool:
    """Whether the loss has no jump, and rises with each `min` and falls with each `max` or `abs` of the action."""
    if graph.action_ops & JUMPS:
        return False
    # The ways in which the loss may move as a step rises: a subset of {1, -1}.
    effects: list[set[int]] = [set() for _ in graph.steps]
    effects[graph.outputs[0]].add(1)
    for index, step in reversed(list(enumerate(graph.steps))):
        if not graph.on_action[index]:
            continue
        if step.op in KINKS and effects[index] != {1 if step.op == "min" else -1}:
            return False
        for place, argument in enumerate(step.args):
            effects[argument] |= {p * q for p in effects[index] for q in _effects(graph, step, place, inputs)}
    return True


def _effects(graph: Graph, step: Step, place: int, inputs: Inputs) -> set[int]:
    """The ways in which a step may move as one of its arguments rises."""
    if step.op in ("add", "sum", "take", "max", "min", "logaddexp", "where"):
        return {1}
    if step.op in ("sub", "neg"):
        return {-1 if step.op == "neg" or place else 1}
    if step.op in CURVES and np.isinf(CURVES[step.op].turn) and not CURVES[step.op].wild:
        return {1 if CURVES[step.op].turn < 0 else -1}
    other = step.args[1 - place] if step.op in ("mul", "dot") or (step.op == "div" and not place) else None
    if other is None or graph.on_action[other]:
        return {1, -1}
    (factor,) = evaluate(subgraph(graph, (other,)), inputs, 2)
    return {1} if np.all(factor >= 0) else {-1} if np.all(factor <= 0) else {1, -1}

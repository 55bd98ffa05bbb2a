"""Where a loss is not smooth, and what it is in between."""

from functools import lru_cache
from typing import Any

import numpy as np

from decisolve.losses.graph import CACHE_SIZE, Builder, Graph
from decisolve.losses.primitives import COMPARISONS, JUMPS, KINKS, STAIRS


@lru_cache(CACHE_SIZE)
def switches(graph: Graph, *, in_state: bool = False) -> Graph:
    """A graph whose outputs change sign at each kink and jump in the action, and if asked in the state too."""
    builder = Builder()
    moved = builder.copy(graph)
    outputs = []
    for index, step in enumerate(graph.steps):
        if step.op not in KINKS | JUMPS or not (graph.on_action[index] or (in_state and graph.on_state[index])):
            continue
        args = [moved[i] for i in step.args]
        if step.op in STAIRS:
            level = builder.apply("div", *args) if step.op == "mod" else args[0]
            wave = "cos" if step.op == "round" else "sin"
            outputs.append(builder.apply(wave, builder.apply("mul", builder.literal(np.pi), level)))
        else:
            outputs.append(builder.apply("sub", *args) if len(args) == 2 else args[0])
    return builder.finish(dict.fromkeys(outputs))


def offsets_to_switches(values_then_slopes: list[Any]) -> list[Any]:
    """The move of the action that takes each switch to 0: exact for a straight switch, else a Newton step."""
    count = len(values_then_slopes) // 2
    return [-value / slope for value, slope in zip(values_then_slopes[:count], values_then_slopes[count:])]


@lru_cache(CACHE_SIZE)
def degrees(graph: Graph) -> tuple[float, ...]:
    """Each step's degree as a polynomial in the action between switches; inf where it is not a polynomial."""
    found: list[float] = []
    for step, on_action in zip(graph.steps, graph.on_action):
        args = [found[i] for i in step.args]
        if not on_action or step.op in COMPARISONS or step.op in ("floor", "round", "sign"):
            found.append(0)
        elif step.op == "input":
            found.append(1)
        elif step.op in ("mul", "dot"):
            found.append(sum(args))
        elif step.op == "power" and step.param > 0:
            found.append(args[0] * step.param)
        elif step.op in ("add", "sub", "neg", "sum", "take", "where", *KINKS):
            found.append(max(args))
        elif step.op in ("div", "mod") and args[1] == 0:
            found.append(args[0])
        else:
            found.append(np.inf if any(args) else 0)
    return tuple(found)


@lru_cache(CACHE_SIZE)
def switched(graph: Graph) -> tuple[bool, ...]:
    """Which steps have a kink or a jump in the action at or before them."""
    flags: list[bool] = []
    for step, on_action in zip(graph.steps, graph.on_action):
        flags.append(on_action and (step.op in KINKS | JUMPS or any(flags[i] for i in step.args)))
    return tuple(flags)


def is_polynomial(graph: Graph, index: int, degree: int) -> bool:
    """Whether a step is one polynomial in the action everywhere, of at most this degree."""
    return degrees(graph)[index] <= degree and not switched(graph)[index]

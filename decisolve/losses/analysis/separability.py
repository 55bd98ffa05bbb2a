"""Structure that the vector solvers exploit: losses that are piecewise linear, or sums over the action's entries."""

import math
from functools import lru_cache

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.builder import Builder
from decisolve.losses.graph import ACTION, CACHE_SIZE, Graph, Step
from decisolve.losses.primitives import COMPARISONS, KINKS

# The input that multiplies each entry's part of the loss.
FACTORS = "factors"


def _is_linear(graph: Graph, step: Step) -> bool:
    """Whether a step is linear in those of its arguments that depend on the action."""
    moves = [graph.on_action[i] for i in step.args]
    if step.op in ("mul", "dot"):
        return not all(moves)
    if step.op in ("div", "where"):
        return not moves[step.op == "div"]
    return step.op in ("input", "add", "sub", "neg", "sum", "take")


@lru_cache(CACHE_SIZE)
def is_piecewise_linear(graph: Graph) -> bool:
    """Whether the loss has no curvature in the action, apart from its kinks."""
    pieces = KINKS | COMPARISONS | {"where"}
    return all(
        not moves or step.op in pieces or _is_linear(graph, step) for step, moves in zip(graph.steps, graph.on_action)
    )


@lru_cache(CACHE_SIZE)
def by_entry(graph: Graph) -> Graph | None:
    """For a loss that is a sum of one function of each entry, the same sum with a factor on each; otherwise None.

    The factors are a flat input named `FACTORS`, so the slope in them at 1 is each entry's part of the loss.
    """
    if ACTION not in graph.inputs:
        return None
    size = math.prod(graph.inputs[ACTION])
    builder = Builder()
    factors = builder.input(FACTORS, (size,))
    spans = entry_spans(graph)
    moved: list[int] = []
    mixed: set[int] = set()

    def scaled(value: int, entries: Array) -> int:
        # An element that reads no entry is a constant, which may as well join the first part.
        return builder.apply("mul", value, builder.take([factors], np.asarray(np.maximum(entries, 0))))

    def weighted(index: int) -> int:
        return moved[index] if index in mixed or not graph.on_action[index] else scaled(moved[index], spans[index][1])

    for index, step in enumerate(graph.steps):
        if (spans[index][0] < spans[index][1]).any() or mixed.intersection(step.args):
            if _is_linear(graph, step):
                moved.append(builder.add(step._replace(args=tuple(map(weighted, step.args)))))
            elif not mixed.intersection(step.args) and (entries := _entries_of_terms(graph, step)) is not None:
                product = builder.apply("mul", *(moved[i] for i in step.args))
                moved.append(builder.add(step._replace(op="sum", args=(scaled(product, entries),))))
            else:
                return None
            mixed.add(index)
        else:
            moved.append(builder.add(step._replace(args=tuple(moved[i] for i in step.args))))
    return builder.finish([weighted(graph.outputs[0])])


def _entries_of_terms(graph: Graph, dot: Step) -> Array | None:
    """For a dot product each of whose terms reads one entry, those entries; otherwise None."""
    if dot.op != "dot":
        return None
    shape = np.broadcast_shapes(*(graph.steps[i].shape for i in dot.args))
    first, last = _span(graph, Step("mul", dot.args, shape), entry_spans(graph), 0)
    return None if (first < last).any() else last


@lru_cache(CACHE_SIZE)
def entry_spans(graph: Graph) -> list[tuple[Array, Array]]:
    """The first and the last entry of the action that each element of each step reads; the last is -1 if none."""
    spans: list[tuple[Array, Array]] = []
    for step in graph.steps:
        spans.append(_span(graph, step, spans, math.prod(graph.inputs[ACTION])))
    return spans


def _span(graph: Graph, step: Step, spans: list[tuple[Array, Array]], size: int) -> tuple[Array, Array]:
    if step.op == "input" and step.param == ACTION:
        entries = np.arange(size).reshape(step.shape)
        return entries, entries
    moving = [i for i in step.args if graph.on_action[i]]
    if not moving:
        return np.broadcast_to(size, step.shape), np.broadcast_to(-1, step.shape)
    ends = []
    for side, extreme in enumerate((np.minimum, np.maximum)):
        if step.op == "take":
            end = np.concatenate([spans[i][side].ravel() for i in step.args])[step.positions].reshape(step.shape)
        else:
            end = extreme.reduce(np.broadcast_arrays(*(spans[i][side] for i in moving)))
            end = end if step.elementwise else extreme.reduce(end, axis=step.param)
        ends.append(np.broadcast_to(end, step.shape))
    return ends[0], ends[1]

"""Turn penalties such as `abs(a - held)` into entries of their own, which linear constraints keep above them.

Every draw shares such a kink, so the minimum lies on many at once, and tangent planes would find them one by one.
Lifted, they are constraints, which each step obeys exactly. The lifted problem allows all that the first does, so its
lower bound holds for both.
"""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from decisolve.arrays import Array
from decisolve.constraints import FeasibleSet
from decisolve.losses.analysis.switches import is_polynomial
from decisolve.losses.builder import Builder
from decisolve.losses.evaluation import evaluate
from decisolve.losses.graph import ACTION, CACHE_SIZE, Graph
from decisolve.losses.loss import TracedLoss
from decisolve.losses.slopes import combine, differentiate
from decisolve.solvers.objective import Objective
from decisolve.spaces import Reals, Region

# Fewer kinks are found quickly as they are, and more would make the master problems too large.
_FEWEST, _MOST = 8, 500


def lift(objective: Objective, feasible: FeasibleSet) -> tuple[Objective, Region, FeasibleSet] | None:
    """One convex problem with its shared kinks as further entries after the flat action, if that applies."""
    loss, size = objective.traced, len(feasible.lower)
    if feasible.whole or feasible.cones or (graphs := _lifted(loss.graph)) is None:
        return None
    graph, floors = graphs
    inputs = {ACTION: np.zeros((*loss.shape, 1, 1)), "along": np.eye(size).reshape(*loss.shape, size, 1)}
    at_zero, slopes = evaluate(floors, loss.inputs({}, objective.params) | inputs, 2)
    at_zero, slopes = at_zero[:, 0, 0], slopes[..., 0] + np.zeros(size)
    added = len(at_zero) // 2
    space = Reals(size + added)
    lower, upper = (
        np.append(end, np.full(added, sign * np.inf)) for end, sign in ((feasible.lower, -1), (feasible.upper, 1))
    )
    objective = replace(objective, loss=TracedLoss(graph, loss.constants, space.shape))
    region = Region(space, lower[None], upper[None])
    if not (np.isfinite(at_zero + slopes.sum(axis=1)).all() and objective.is_convex(region)):
        return None
    rows: Array = np.block(
        [[feasible.rows, np.zeros((len(feasible.rows), added))], [slopes, -np.tile(np.eye(added), (2, 1))]]
    )
    return objective, region, FeasibleSet(space, lower, upper, None, (rows, np.append(feasible.limits, -at_zero)))


@lru_cache(CACHE_SIZE)
def _lifted(graph: Graph) -> tuple[Graph, Graph] | None:
    """The lifted loss, and a graph of the two affine floors under each added entry, and of their slopes."""
    kinks = [
        i
        for i, step in enumerate(graph.steps)
        if step.op in ("abs", "max") and graph.on_action[i] and not graph.on_state[i]
        if all(is_polynomial(graph, j, 1) for j in step.args)
    ]
    read = [i for i, step in enumerate(graph.steps) if step.op == "input" and step.param == ACTION]
    sizes = [math.prod(graph.steps[i].shape) for i in read + kinks]
    if not _FEWEST <= sum(sizes[1:]) <= _MOST:
        return None
    builder = Builder()
    action, entries = builder.input(ACTION, (sum(sizes),)), np.split(np.arange(sum(sizes)), np.cumsum(sizes))
    parts = {i: builder.take([action], own.reshape(graph.steps[i].shape)) for i, own in zip(read + kinks, entries)}
    lifted = builder.finish([builder.copy(graph, parts)[graph.outputs[0]]])

    builder = Builder()
    moved, sides = builder.copy(graph), []
    for step in (graph.steps[i] for i in kinks):
        pair = [moved[j] for j in step.args] + [builder.apply("neg", moved[step.args[0]])]
        sides.append([builder.apply("add", side, builder.literal(np.zeros(step.shape))) for side in pair[:2]])
    stacked = builder.take([pair[side] for side in (0, 1) for pair in sides], np.arange(2 * sum(sizes[1:])))
    floors = builder.finish([stacked])
    return lifted, combine(floors, differentiate(floors, "along"))

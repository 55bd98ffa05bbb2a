"""Keep clear of a minimum that only float64 has: a vast number over a divisor that has just overflowed is 0."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.builder import subgraph
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Region


def short_of_overflow(
    method: Callable[[Objective, Region, float], Solution], objective: Objective, region: Region, tol: float
) -> Solution:
    """What `method` finds. If that rests on such a ratio, it is what it finds nearer 0, and nothing is claimed."""
    found = method(objective, region, tol)
    if not len(rows := np.flatnonzero(_rests_on_overflow(objective, found.action))):
        return found
    own, actions = region.rows(rows), np.abs(found.action[rows])
    reach = np.floor(0.9 * actions.max(axis=tuple(range(1, actions.ndim)), keepdims=True))
    nearer = Region(own.space, *(np.clip(end, own.lower, own.upper) for end in (-reach, reach)))
    found.risk[rows], found.lower_bound[rows] = np.inf, -np.inf
    again = method(objective.rows(rows), nearer, tol)
    return found.improved(rows, replace(again, lower_bound=found.lower_bound[rows]))


def _rests_on_overflow(objective: Objective, actions: Array) -> Array:
    graph, found = objective.traced.graph, np.zeros(len(actions), bool)
    for step in graph.steps if "div" in graph.action_ops else ():
        if step.op == "div" and all(graph.on_action[i] for i in step.args):
            parts = objective.traced.run(
                subgraph(graph, step.args), actions[:, None], objective.states, objective.params
            )
            is_lost = (np.abs(parts[0]) > 1e290) & np.isinf(parts[1])
            found |= is_lost.all(axis=-1).reshape(-1, len(actions)).any(axis=0)
    return found

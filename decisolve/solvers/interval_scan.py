"""Intervals that pay for a miss and for their width, solved exactly by a sort and a prefix scan.

Such an interval is best with both ends on draws, and its risk is a term in the left end plus a term in the right.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array, map_states
from decisolve.losses.analysis.switches import degrees
from decisolve.losses.graph import CACHE_SIZE, STATE, Graph
from decisolve.losses.loss import named_states
from decisolve.losses.primitives import JUMPS, KINKS
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Region


class Charges(NamedTuple):
    """What each problem pays for a state below the interval, for one above it, and for each unit of width."""

    below: Array
    above: Array
    width: Array


def read_charges(objective: Objective) -> Charges | None:
    """The charges, if the loss has just these terms and a constant, however it is written."""
    if not _compares_ends_with_state(objective.traced.graph):
        return None
    # The loss is then affine in (c, d) for each place of x, so three intervals for each place determine it. They are
    # of about the posterior's size, to keep the width's term comparable with the others.
    unit = 2.0 ** np.round(np.log2(objective.location[1].mean()))
    c, d = unit * np.array([[0.0, -1.0, 0.0, 0.0, 1.0], [2.0, 2.0, 3.0, 0.0, 1.0]])
    places = np.concatenate([c - unit, d + unit, c, d, (c + d) / 2])[None]
    ends = np.tile(np.stack([c, d], axis=-1), (5, 1))[None]
    values = objective.loss.values(ends, map_states(lambda _: places, objective.states), objective.params)
    if not np.isfinite(values).all():
        return None
    values = values.reshape(-1, 5, 5)
    base, width = values[:, 4, 3], (values[:, 4, 2] - values[:, 4, 3]) / (3 * unit)
    below, above = values[:, 0, 3] - base, values[:, 1, 3] - base
    misses = np.stack([below, above, *np.zeros((3, len(base)))], axis=1)
    fitted = (base[:, None] + misses)[..., None] + width[:, None, None] * (d - c)
    sizes = np.abs(values).max(axis=2, keepdims=True)
    fits = (np.abs(values - fitted) <= 1e-14 * (sizes + sizes[:, -1:])).all()
    return Charges(below, above, width) if fits and min(below.min(), above.min(), width.min()) >= 0 else None


def scan_intervals(charges: Charges, objective: Objective, region: Region, tol: float) -> Solution:
    """The best interval of each problem."""
    key = next(key for key in objective.traced.graph.inputs if key.startswith(STATE))
    draws, weights = np.asarray(named_states(objective.states)[key], dtype=np.float64), objective.weights
    lower, upper, size = region.lower, region.upper, len(region.lower)
    below, above, width = (charge[:, None] for charge in charges)
    if np.isfinite([lower, upper]).any() or (below != above).any():
        # An end may also rest on a bound, or an empty interval lie beyond the draws if one kind of miss is cheap.
        reach = 1 + 2 * np.abs(draws).max(axis=1, keepdims=True)
        stops = np.hstack([np.clip(-reach, lower, upper), np.clip(reach, lower, upper)])
        weights = np.broadcast_to(1 / objective.count if weights is None else weights, (size, objective.count))
        draws, weights = np.hstack([np.broadcast_to(draws, weights.shape), stops]), np.pad(weights, ((0, 0), (0, 4)))
    if weights is None:
        draws, before = np.sort(draws, axis=1), np.arange(objective.count + 1)[None] / objective.count
    else:
        order = np.argsort(draws, axis=1)
        draws, weights = np.take_along_axis(draws, order, 1), np.take_along_axis(weights, order, 1)
        before = np.pad(np.cumsum(weights, axis=1), ((0, 0), (1, 0)))
    # No best interval spans a gap that costs more than missing everything. Capping those keeps far draws' digits.
    offsets = np.cumsum(np.minimum(width * np.diff(draws, prepend=draws[:, :1]), 2 * (below + above)), axis=1)
    # Among tied draws only the first is a true left end and the last a true right end; the rest are overcharged.
    left, right = (
        np.where((draws >= lower[:, end, None]) & (draws <= upper[:, end, None]), cost, np.inf)
        for end, cost in enumerate((below * before[:, :-1] - offsets, above * (1 - before[:, 1:]) + offsets))
    )
    last = (np.minimum.accumulate(left, axis=1) + right).argmin(axis=1)[:, None]
    first = np.where(np.arange(draws.shape[1]) <= last, left, np.inf).argmin(axis=1)[:, None]
    action = np.take_along_axis(draws, np.hstack([first, last]), 1)
    risk, spread = objective.assess(action, region)
    return Solution(action, risk, risk, spread, "scanned every interval with its ends on draws")


@lru_cache(CACHE_SIZE)
def _compares_ends_with_state(graph: Graph) -> bool:
    """Whether one scalar state is read only to compare it with an end, and the loss is affine between such switches."""
    states = [i for i, step in enumerate(graph.steps) if step.op == "input" and graph.on_state[i]]
    if len(states) != 1 or graph.steps[states[0]].shape or degrees(graph)[graph.outputs[0]] > 1:
        return False
    for step, on_action in zip(graph.steps, graph.on_action):
        if states[0] in step.args or (on_action and step.op in KINKS | JUMPS):
            others = [graph.steps[i] for i in step.args if i != states[0]]
            is_end = len(others) == 1 and others[0].op == "take" and not others[0].shape and on_action
            if step.op not in ("lt", "le") or not is_end or graph.steps[others[0].args[0]].op != "input":
                return False
    return True

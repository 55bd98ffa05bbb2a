"""The global minimum of a smooth loss in a scalar action, from its risk at a few dozen points.

Between two actions a risk whose second derivative is at most M lies above their chord less M/2 (a - lo)(hi - a). M need
not be tight, so it comes from interval arithmetic on a few groups of similar draws rather than on every draw.
"""

from typing import Any, NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.analysis.ranges import Range, either, step_ranges
from decisolve.losses.graph import ACTION, STATE
from decisolve.losses.loss import PIECE
from decisolve.losses.slopes import with_derivatives
from decisolve.solvers.branching.boxes import TINY
from decisolve.solvers.objective import Objective
from decisolve.solvers.polish import polish
from decisolve.solvers.solution import Solution
from decisolve.spaces import Region

GROUPS = 48
MAX_ROUNDS = 16

# A problem with more stretches open than this is left to branch and bound, whose bounds are tighter.
MAX_OPEN = 256

# Where the first stretches end, in units of the posterior's scale. The risk is not computed at the far ones, where
# ranges alone must show that it is too high.
_NEAR = np.array([0.2, 0.6, 1.0, 1.5, 2.1, 3, 5, 10, 30, 200, 3000])
_FAR = np.append(10 ** (3.5 * 1.5 ** np.arange(1, 11)), np.inf)


class _Stretches(NamedTuple):
    """Each field has one entry a stretch of actions. `bend` bounds the risk's second derivative on it from above."""

    problem: Array
    lo: Array
    hi: Array
    risk_lo: Array
    risk_hi: Array
    bend: Array
    bound: Array

    def pick(self, which: Array) -> "_Stretches":
        return _Stretches(*(field[which] for field in self))


def search_chords(objective: Objective, region: Region, tol: float) -> Solution:
    """Solve every problem. One whose far tails cannot be dismissed at once is left with a gap."""
    step = max(1, PIECE // max(objective.count, 8 * GROUPS))
    groups = [slice(start, start + step) for start in range(0, len(region.lower), step)]
    with np.errstate(all="ignore"):
        return Solution.join([_Search(objective.rows(rows), region.rows(rows)).run(tol) for rows in groups])


class _Search:
    def __init__(self, objective: Objective, region: Region) -> None:
        self.objective, self.region, self.size = objective, region, len(region.lower)
        self.action = np.clip(objective.location[0], region.lower, region.upper)
        self.risk, self.bound = np.full((2, self.size), np.inf)
        self.groups, self.masses = _grouped(objective)
        self.near = np.empty((2, self.size))

    def run(self, tol: float) -> Solution:
        stretches = self._bounded(self._first(), order=0)
        for round_ in range(MAX_ROUNDS):
            margin = 0.5 * tol * self.objective.spread(self.action, self.region)
            is_open = ~(stretches.bound >= (self.risk - margin)[stretches.problem])
            # A far stretch that is nearly as good as the best may hide a risk that fades without a minimum.
            far = (stretches.lo < self.near[0, stretches.problem]) | (stretches.hi > self.near[1, stretches.problem])
            self.bound[stretches.problem[far & (stretches.bound <= (self.risk + margin)[stretches.problem])]] = -np.inf
            hopeful = (np.bincount(stretches.problem, is_open, self.size) <= MAX_OPEN) & (self.bound > -np.inf)
            is_open &= hopeful[stretches.problem] & (round_ + 1 < MAX_ROUNDS)
            np.minimum.at(self.bound, stretches.problem[~is_open], stretches.bound[~is_open])
            if not is_open.any():
                break
            # Ranges cost as much as some dozens of risks, so a bound on the bend is reused while it serves.
            work = is_open.sum() * self.objective.count
            stretches = self._cut(stretches.pick(is_open), 8 if work <= 12_000 else 4 if work <= 60_000 else 2)
            stale = np.isinf(stretches.bend).any() or is_open.sum() > 6 * self.size
            stretches = self._bounded(stretches, order=2 if stale else None)
        if (np.isfinite(self.risk) & (self.bound >= self.risk - margin)).any():
            self.action = polish(self.objective, self.region, self.action, None)
        risk, spread = self.objective.assess(self.action, self.region)
        risk, bound = np.nan_to_num(risk, nan=np.inf, posinf=np.inf), np.fmin(self.bound, risk)
        return Solution(self.action, risk, bound, spread, "bounded a smooth risk between the points tried")

    def _first(self) -> _Stretches:
        centre, scale = (np.broadcast_to(part, self.size)[:, None] for part in self.objective.location)
        # Poles and the edges of domains sit at 0.
        zero = np.broadcast_to([-TINY, 0.0, TINY], (self.size, 3))
        near = np.sort(np.hstack([centre - scale * _NEAR, centre + scale * _NEAR, zero]), axis=1)
        edges = np.hstack([near[:, :1] - scale * _FAR[::-1], near, near[:, -1:] + scale * _FAR])
        edges, problems = np.clip(edges, self.region.lower[:, None], self.region.upper[:, None]), np.arange(self.size)
        risks, inner = np.full(edges.shape, np.nan), slice(len(_FAR), -len(_FAR))
        risks[:, inner] = self._risks(problems, edges[:, inner])
        found = self._between(problems, edges, risks, np.full(self.size, np.inf), np.full(self.size, -np.inf))
        self.near = edges[:, inner][:, [0, -1]].T
        return found.pick(found.hi - found.lo > TINY)

    def _cut(self, s: _Stretches, ways: int) -> _Stretches:
        inner = s.lo[:, None] + (s.hi - s.lo)[:, None] * (np.arange(1, ways) / ways)
        risks = np.column_stack([s.risk_lo, self._risks(s.problem, inner), s.risk_hi])
        return self._between(s.problem, np.column_stack([s.lo, inner, s.hi]), risks, s.bend, s.bound)

    @staticmethod
    def _between(problem: Array, edges: Array, risks: Array, bend: Array, bound: Array) -> _Stretches:
        problem, bend, bound = (np.repeat(part, edges.shape[1] - 1) for part in (problem, bend, bound))
        ends = (part[:, side].ravel() for part in (edges, risks) for side in (slice(-1), slice(1, None)))
        return _Stretches(problem, *ends, bend, bound)  # type: ignore[call-arg]

    def _risks(self, problem: Array, actions: Array) -> Array:
        """The risks of a row of actions for each entry of `problem`, the best of which are remembered."""
        if self.objective.size == 1:
            risks = self.objective.risks(actions.ravel()).reshape(actions.shape)
        else:
            risks = np.column_stack([*map(self.objective.rows(problem).risk, actions.T)])
        self.bound[problem[(risks == -np.inf).any(axis=1)]] = -np.inf
        usable = np.where(np.isfinite(risks) & (np.abs(actions) != TINY), risks, np.inf)
        least, best = usable.min(axis=1), actions[np.arange(len(actions)), usable.argmin(axis=1)]
        np.minimum.at(self.risk, problem, least)
        wins = (least == self.risk[problem]) & (least < np.inf)
        self.action[problem[wins]] = best[wins]
        return risks

    def _bounded(self, s: _Stretches, order: int | None) -> _Stretches:
        """With the bounds of the chords, after taking the ranges of the loss and its derivatives up to `order`."""
        bend, bound = s.bend, s.bound
        if order is not None:
            graph, own = with_derivatives(self.objective.traced.graph, order), _of_problems(s.problem)
            inputs = {
                key: Range(*map(own, value[:2])) if isinstance(value, Range) else own(value)
                for key, value in self.groups.items()
            }
            ranges = step_ranges(graph, inputs | {ACTION: Range(s.lo[:, None], s.hi[:, None])}, 2)
            loss, second, masses = ranges[graph.outputs[0]], ranges[graph.outputs[-1]], own(self.masses)
            mean = lambda values: np.where(masses > 0, values * masses, 0.0).sum(axis=1)
            bound = np.fmax(bound, mean(np.where(loss.void, np.inf, loss.lo)))
            broken = either(loss.jumps, loss.holes, second.jumps, second.holes)
            bend = np.fmin(bend, mean(np.where(broken, np.inf, second.hi))) if order else bend
        width, rise = s.hi - s.lo, s.risk_hi - s.risk_lo
        sag = 0.5 * np.maximum(bend, 0.0) * width**2
        share = np.clip(np.nan_to_num(0.5 - 0.5 * rise / sag), 0.0, 1.0)
        chord = s.risk_lo + share * rise - sag * share * (1 - share)
        return s._replace(bend=bend, bound=np.fmax(bound, np.where(np.isfinite(chord), chord, -np.inf)))


def _of_problems(problem: Array) -> Any:
    return lambda value: value[..., problem, :] if value.ndim and value.shape[-2] > 1 else value


def _grouped(objective: Objective) -> tuple[dict[str, Any], Array]:
    """The loss's inputs with the range of each group of draws in place of the states, and each group's weight."""
    inputs, count = objective.traced.inputs(objective.states, objective.params), objective.count
    states = [key for key in inputs if key.startswith(STATE)]
    first = inputs[states[0]].reshape(-1, *inputs[states[0]].shape[-2:])[0] if states else np.zeros((1, count))
    order = np.argsort(first, axis=1)

    def in_order(values: Array) -> Array:
        return np.take_along_axis(values, order.reshape((1,) * (values.ndim - 2) + order.shape), -1)

    # Groups are even in a blend of rank and value, so that none is heavy and none spans the gap between two modes.
    ordered = in_order(first)
    place = np.arcsinh((ordered - ordered[:, count // 2, None]) / (2 * objective.location[1].mean()))
    place = np.nan_to_num((place - place[:, :1]) / (place[:, -1:] - place[:, :1])) + np.arange(count) / count
    starts = np.array([np.searchsorted(row, np.arange(GROUPS) * 2 / GROUPS) for row in place])
    filled = np.diff(starts, append=count) > 0

    def over_groups(combine: np.ufunc, values: Array) -> Array:
        values = in_order(values)
        # A padded end lets a group start past the last draw, and keeps each row's last group within its row.
        cuts = (
            np.pad(starts, ((0, 0), (0, 1)), constant_values=count) + (count + 1) * np.arange(values.shape[-2])[:, None]
        )
        flat = np.concatenate([values, values[..., -1:]], axis=-1).reshape(*values.shape[:-2], -1)
        return combine.reduceat(flat, cuts.ravel(), -1).reshape(*values.shape[:-1], -1)[..., :-1]

    inputs |= {key: Range(over_groups(np.minimum, inputs[key]), over_groups(np.maximum, inputs[key])) for key in states}
    weights = np.full((1, count), 1 / count) if objective.weights is None else objective.weights
    return inputs, over_groups(np.add, weights) * filled

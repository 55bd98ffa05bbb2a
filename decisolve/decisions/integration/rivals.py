"""Branch and bound on the integrated risk, for a traced loss that is not convex, in up to three dimensions.

Boxes cover the whole region. Most are ruled out by the ranges of the loss. The others are cut until the risk is plain
in them, then integrated at a grid of points, and bounded by the polynomial through those values less its error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import checkpoint
from decisolve.decisions.integration.landscape import Landscape
from decisolve.decisions.integration.patches import Patches
from decisolve.decisions.integration.polish import polish
from decisolve.decisions.integration.survey import Survey, is_exchangeable
from decisolve.losses.analysis.widths import with_proper_widths
from decisolve.losses.loss import TracedLoss
from decisolve.posteriors.distributions.roots import roundest
from decisolve.spaces import Intervals

# A polynomial's error is taken to be this many times its highest terms.
_SAFETY = 4.0
# The estimated error allowed to a panel in a patch's integrals. The true error is far less.
_ROUGHLY = 1e-8
# The work budget for one problem, by its dimension: in integrals, of which looking at a box counts as one.
# It shrinks for a density that needs more than this many panels.
_BUDGET = {1: 20_000, 2: 60_000, 3: 150_000}
_USUAL_PANELS = 48
_MAX_ROUNDS = 200
# Boxes are examined in groups that hold about this many numbers.
_NUMBERS = 2**23
# The first cuts around the action in hand, in units of an eighth of the stretch that matters.
_FIRST_CUTS = {1: [-32, -12, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 12, 32], 2: [-4, -1, 0, 1, 4], 3: [-2, 0, 2]}
# A patch costs as much as many ranges, so a box that is wider than this, for its distance, is cut first.
_WIDEST = {1: 64.0, 2: 2.1, 3: 2.1}
# Beyond this many of those units, an action is not one that a loss can compute with.
_HORIZON = 1e100
_PATCHES = {size: Patches(size) for size in _BUDGET}


class _Boxes(NamedTuple):
    """One row a box. `problem`, `lo`, `hi` and `bound` are as in the `Boxes` of branch and bound on draws.

    Attributes:
        patch: The risk at its grid of points; NaN until that is known.
        errors: (boxes, dimensions), how far the polynomial through those may be off, for the length of each side.
    """

    problem: Array
    lo: Array
    hi: Array
    bound: Array
    patch: Array
    errors: Array

    def pick(self, which: Array) -> _Boxes:
        return _Boxes(*(field[which] for field in self))

    @property
    def least(self) -> Array:
        return self.patch.min(axis=tuple(range(1, self.patch.ndim)))


class RivalSearch:
    """The search for a block of problems. It improves flat `actions` and their `risks` in place, and polishes them.

    `allowed_gaps` says what gap each problem may be left with, at given actions.
    """

    def __init__(
        self, landscape: Landscape, reach: Array, actions: Array, risks: Array, allowed_gaps: Callable[[Array], Array]
    ) -> None:
        true_risk, loss = landscape.true_risk, landscape.true_risk.loss
        assert isinstance(loss, TracedLoss)
        # If the order of the entries cannot matter, only those that rise are searched.
        alike = all((ends == ends[:, :1]).all() for ends in (landscape.lower, landscape.upper))
        self.rising = alike and not landscape.feasible and is_exchangeable(loss.graph, actions.shape[1])
        actions[:] = np.sort(actions) if self.rising else actions
        self.landscape, self.actions, self.risks, self.allowed_gaps = landscape, actions, risks, allowed_gaps
        self.center, self.unit = actions.copy(), np.maximum(landscape.units(actions) / 8, landscape.whole)
        self.margin, self.polished = allowed_gaps(actions), np.zeros(len(risks), dtype=bool)
        if isinstance(landscape.space, Intervals):
            loss = with_proper_widths(loss, true_risk.params, bool((landscape.lower >= 0).all()))
        self.survey, self.patches = Survey(true_risk, loss, reach), _PATCHES[actions.shape[1]]
        mesh = true_risk.mesh.within(reach)
        # Joining panels costs more than it saves in the few integrals of a scalar action.
        mesh = mesh.merged(_ROUGHLY / 10) if loss.shape else mesh
        self.trimmed = replace(true_risk, mesh=mesh, tolerance=_ROUGHLY)
        self.budget = _BUDGET[actions.shape[1]] * np.clip(_USUAL_PANELS / np.diff(self.trimmed.mesh.starts), 0.1, 1.0)

    def run(self) -> Array:
        """A lower bound on each integrated risk."""
        bound, boxes = np.full(len(self.risks), np.inf), self._cover()
        with np.errstate(all="ignore"):
            for turn in range(_MAX_ROUNDS + 1):
                parts = []
                for rows in np.array_split(np.arange(len(boxes.lo)), len(boxes.lo) * self.survey.cost // _NUMBERS + 1):
                    part = self._examine(boxes.pick(rows))
                    active = self._is_open(part) & self._can_cut(part) & (turn < _MAX_ROUNDS)
                    np.minimum.at(bound, part.problem[~active], part.bound[~active])
                    parts += [self._divide(part.pick(active))] if active.any() else []
                if not parts:
                    break
                boxes = _joined(parts)
        self._polish(np.flatnonzero(~self.polished), self.actions[~self.polished], self.risks[~self.polished])
        if self.survey.own_count and not self.landscape.feasible:
            self._round_off()
        return np.minimum(bound, self.risks)

    def _polish(self, problem: Array, actions: Array, risks: Array) -> None:
        if len(problem):
            self.actions[problem], self.risks[problem] = polish(self.landscape, problem, actions, risks)
            self.polished[problem], self.margin = True, self.allowed_gaps(self.actions)

    def _round_off(self) -> None:
        """Prefer a threshold itself, such as 20, to the float beside it."""
        each, hair = np.arange(len(self.risks)), 1e-12 * np.abs(self.actions)
        points = self.landscape.nearest(each, roundest(self.actions - hair, self.actions + hair))
        risks = self.landscape(each, points[:, None])[:, 0]
        good = risks <= self.risks + self.landscape.noise + 1e-4 * self.margin
        self.actions[good], self.risks[good] = points[good], risks[good]

    def _cover(self) -> _Boxes:
        count, size = self.actions.shape
        unknown = np.full((count, *self.patches.shape), np.nan), np.full((count, size), np.nan)
        boxes = _Boxes(np.arange(count), *self.landscape.box(), np.full(count, -np.inf), *unknown)
        for axis in range(size):
            cuts = (self.center[:, [axis]] + self.unit[:, [axis]] * _FIRST_CUTS[size])[boxes.problem]
            cuts = np.pad(cuts, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
            cuts = np.clip(cuts, boxes.lo[:, [axis]], boxes.hi[:, [axis]])
            wanted = cuts[:, 1:] > cuts[:, :-1]
            wanted[:, 0] |= ~wanted.any(axis=1)
            parent, part = np.nonzero(wanted)
            boxes = self._parts(boxes.pick(parent), np.full(len(part), axis), *cuts[parent, [part, part + 1]])
        return boxes

    def _is_open(self, boxes: _Boxes) -> Array:
        return boxes.bound < (self.risks - self.margin)[boxes.problem]

    def _can_cut(self, boxes: _Boxes) -> Array:
        return (boxes.lo < boxes.hi).any(axis=1) & (self.budget > 0)[boxes.problem]

    def _distances(self, boxes: _Boxes) -> Array:
        """How far each side is from where the search began, plus one unit."""
        center = self.center[boxes.problem]
        return np.abs(np.clip(center, boxes.lo, boxes.hi) - center) + self.unit[boxes.problem]

    def _examine(self, boxes: _Boxes) -> _Boxes:
        """Raise the bound of each box by the cheapest means that may rule it out, and try its best action."""
        checkpoint()
        np.subtract.at(self.budget, boxes.problem, 1)
        near = (self._distances(boxes) / self.unit[boxes.problem] < _HORIZON).all(axis=1)
        near &= not self.rising or (np.maximum.accumulate(boxes.lo, axis=1) <= boxes.hi).all(axis=1)
        boxes = boxes.pick(near & self.landscape.may_meet(*boxes[:3]))
        problem, lo, hi, bound = boxes[:4]

        def wanted(which: Array) -> Array:
            return np.flatnonzero(which & np.isnan(boxes.least) & self._is_open(boxes))

        if len(rows := wanted(np.array(True))):
            bound[rows] = np.maximum(bound[rows], self.survey.least(problem[rows], lo[rows], hi[rows]))
        if not self.landscape.feasible and len(rows := wanted(np.isinf(hi - lo).any(axis=1))):
            lo[rows], hi[rows] = self._without_rising_tails(boxes.pick(rows))
        ready = (hi - lo <= _WIDEST[lo.shape[1]] * self._distances(boxes)).all(axis=1) & (self.budget > 0)[problem]
        if len(rows := wanted(ready)):
            rows = rows[self.survey.is_plain(problem[rows], lo[rows], hi[rows])]
            if len(rows):
                boxes.patch[rows], boxes.errors[rows] = self._sample(boxes.pick(rows))
        if len(rows := np.flatnonzero(~np.isnan(boxes.least))):
            bound[rows] = np.fmax(bound[rows], self._bound_from_patch(boxes.pick(rows)))
            self._try(boxes.pick(rows))
        return boxes

    def _without_rising_tails(self, boxes: _Boxes) -> tuple[Array, Array]:
        """Where the risk can only rise towards an infinite end, all that matters is the finite end."""
        problem, lo, hi = boxes[:3]
        least, most = self.survey.slopes(problem, lo, hi)
        rises, falls = (least >= 0) & np.isinf(hi) & np.isfinite(lo), (most <= 0) & np.isinf(lo) & np.isfinite(hi)
        return np.where(falls, hi, lo), np.where(rises, lo, hi)

    def _points(self, boxes: _Boxes) -> Array:
        lo, hi, shares = boxes.lo[:, None], boxes.hi[:, None], self.patches.shares
        return np.where(shares == 1, hi, np.minimum(lo + (hi - lo) * shares, hi))

    def _sample(self, boxes: _Boxes) -> tuple[Array, Array]:
        """The patches and their errors. Points that boxes share are integrated once."""
        points = self._points(boxes)
        wanted = np.c_[np.repeat(boxes.problem, points.shape[1]), points.reshape(-1, points.shape[2])]
        _, first, back = np.unique(wanted.view(f"V{wanted[0].nbytes}").ravel(), return_index=True, return_inverse=True)
        problem = wanted[first, 0].astype(np.intp)
        np.subtract.at(self.budget, problem, 1)
        actions = wanted[first, 1:].reshape(-1, 1, *self.landscape.space.shape)
        if self.trimmed.distribution.discrete:
            # Between whole actions a sum has steps, which do not concern them.
            below, above = np.hsplit(self.trimmed.risks(problem, np.hstack([np.floor(actions), np.ceil(actions)])), 2)
            risks = np.where(below == above, below, below + (above - below) * (actions % 1))
        else:
            risks = self.trimmed.risks(problem, actions)
        patch, noise = risks[back].reshape(-1, *self.patches.shape), self.landscape.noise[boxes.problem, None]
        return patch, _SAFETY * np.maximum(self.patches.errors(patch) - 4 * noise, 0.0)

    def _bound_from_patch(self, boxes: _Boxes) -> Array:
        (rows, limits), widths = self.landscape.linear, boxes.hi - boxes.lo
        excess = boxes.lo @ rows.T - limits
        closeness = np.nan_to_num((excess + widths @ rows.T / 2) / (widths @ np.abs(rows).T), nan=-np.inf)
        nearest = np.argsort(-closeness, axis=1)[:, :3]
        constraints = rows[nearest] * widths[:, None], np.take_along_axis(excess, nearest, axis=1)
        # Measured from its least value, a patch loses no digits to a large risk.
        rises = (boxes.patch.T - boxes.least).T
        bound = boxes.least + self.patches.least(rises, *constraints) - boxes.errors.sum(axis=1)
        # Across a few thousand floats the risk is only rounding, as the switches cannot be placed any closer.
        points = (widths <= (0 if self.landscape.whole else 1e-12) * np.abs(boxes.lo)).all(axis=1)
        return np.where(points, boxes.least, bound)

    def _try(self, boxes: _Boxes) -> None:
        """Polish the lowest point of each problem's patches, if it beats the action in hand."""
        order = np.lexsort((boxes.bound, boxes.least))
        problem, first = np.unique(boxes.problem[order], return_index=True)
        needed = (self.risks - self.landscape.noise - self.polished * self.margin / 16)[problem]
        boxes = boxes.pick(order[first])
        lowest, shares = self.patches.lowest(boxes.patch)
        (rows,) = np.nonzero(np.fmin(boxes.least, lowest + boxes.errors.sum(axis=1)) < needed)
        if not len(rows):
            return
        boxes, each = boxes.pick(rows), np.arange(len(rows))
        sampled = self._points(boxes)[each, boxes.patch.reshape(len(rows), -1).argmin(axis=1)]
        points = np.stack([boxes.lo + (boxes.hi - boxes.lo) * shares[rows], sampled], axis=1)
        points = self.landscape.nearest(boxes.problem.repeat(2), np.vstack(list(points))).reshape(points.shape)
        risks = self.landscape(boxes.problem, points)
        better = risks.min(axis=1) < needed[rows]
        self._polish(boxes.problem[better], points[each, risks.argmin(axis=1)][better], risks.min(axis=1)[better])

    def _divide(self, boxes: _Boxes) -> _Boxes:
        """Cut each box in two: at a switch of the risk or the action in hand, or else in the middle."""
        problem, each, distances = boxes.problem, np.arange(len(boxes.lo)), self._distances(boxes)
        # An endless side is cut as if it were this long, which reaches the horizon in a few cuts.
        stretch = 6 * distances * np.clip(distances / self.unit[problem] / 256, 1.0, 1e50) ** 2
        lo = np.where(np.isinf(boxes.lo), boxes.hi - stretch, boxes.lo)
        hi = np.where(np.isinf(boxes.hi), boxes.lo + stretch, boxes.hi)
        # A polynomial serves for the parts too, unless its error is what keeps the box open.
        leeway = np.maximum(boxes.least - self.risks[problem], 0.0) + self.margin[problem]
        serves = (boxes.errors.sum(axis=1) < leeway / 2) & ~(self.landscape.whole & (hi - lo < 8).all(axis=1))
        square = self.survey.square_switches(problem, lo, hi)
        axis = self._sides_to_cut(boxes, (hi - lo) / distances, serves, square.sum(axis=2))
        start, stop = boxes.lo[each, axis], boxes.hi[each, axis]
        # A polynomial's bound is exact at a corner, so the action in hand is made one.
        best, middle = self.actions[problem, axis], self._middles(problem, lo, hi)[each, axis]
        left = np.where(serves & (best > start) & (best < stop), best, np.minimum(middle, np.nextafter(stop, -np.inf)))
        left = np.floor(left) if self.landscape.whole else left
        right = np.where(self.landscape.whole | (left == start), np.nextafter(left, np.inf), left)
        boxes.patch[~serves], parts = np.nan, []
        square = square[each, axis]
        if len(rows := np.flatnonzero(square.any(axis=1) & ~serves)):
            left[rows], right[rows], own = self.survey.locate(*(part[rows] for part in (problem, lo, hi, axis, square)))
            # What lies between the two sides of a switch matters only if it is the very action at which that is 0.
            rows = rows[own | self.landscape.whole]
            middle = roundest(left[rows], right[rows])
            parts.append(self._parts(boxes.pick(rows), axis[rows], middle, middle))
        return _joined([*parts, self._parts(boxes, axis, start, left), self._parts(boxes, axis, right, stop)])

    def _sides_to_cut(self, boxes: _Boxes, widths: Array, serves: Array, switches: Array) -> Array:
        """The side that most loosens each box's patch; without one, the side with most switches, or the widest."""
        # Of two endless sides the one that starts nearer goes first.
        nearness = 1 / np.log2(1 + self._distances(boxes) / self.unit[boxes.problem])
        widths = np.minimum(widths, 6.0) * (1 + np.isinf(boxes.hi - boxes.lo) * nearness)
        scores = np.where(serves[:, None], self.patches.bends(boxes.patch), boxes.errors)
        # Where there are constraints, a straight polynomial too is bounded better in a smaller box.
        scores += 1e-3 * (self.risks[boxes.problem] - boxes.bound)[:, None] * widths / widths.max(axis=1, keepdims=True)
        scores = np.where(np.isfinite(scores).all(axis=1, keepdims=True), scores, switches + widths)
        return np.where(boxes.lo < boxes.hi, scores, -1.0).argmax(axis=1)

    def _middles(self, problem: Array, lo: Array, hi: Array) -> Array:
        """The middle of each side; of a vast one, by the ratio of its distances."""
        center, unit = self.center[problem], self.unit[problem]
        start, stop = np.arcsinh((lo - center) / unit), np.arcsinh((hi - center) / unit)
        return np.where(stop - start > 3, center + unit * np.sinh((start + stop) / 2), lo / 2 + hi / 2)

    def _parts(self, boxes: _Boxes, axis: Array, start: Array, stop: Array) -> _Boxes:
        """The part of each box from `start` to `stop` along its `axis`, unless that is empty."""
        along = np.arange(boxes.lo.shape[1]) == axis[:, None]
        if self.landscape.whole:
            start, stop = np.ceil(start), np.floor(stop)
        lo, hi = np.where(along, start[:, None], boxes.lo), np.where(along, stop[:, None], boxes.hi)
        patch, known = boxes.patch.copy(), ~np.isnan(boxes.least)
        if known.any():
            shares = (np.nan_to_num((end - boxes.lo) / (boxes.hi - boxes.lo))[known] for end in (lo, hi))
            patch[known] = self.patches.within(patch[known], *shares)
        errors = np.where(known[:, None], boxes.errors, np.nan)
        return _Boxes(boxes.problem, lo, hi, boxes.bound, patch, errors).pick(np.flatnonzero(start <= stop))


def _joined(parts: list[_Boxes]) -> _Boxes:
    return _Boxes(*map(np.concatenate, zip(*parts)))

"""Boxes of actions for branch and bound: how the whole space is first covered, and how a box is cut.

Boxes are disjoint sets of floating-point numbers, so cutting always ends at single points. Far from the posterior they
are cut on a doubly logarithmic scale, which reaches 1e300 in a few cuts.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array

# Actions beyond this are not numbers that a loss can compute with.
HUGE = 1e300
TINY = np.finfo(np.float64).tiny

# Beyond this many times the size of the posterior, an action is absurdly far out.
HORIZON = 1e100

# What stands in place of a side to cut: the box cannot be cut, or it has shrunk and is to be examined again.
SPENT, SHRUNK = -1, -2

# Where the first cuts go, in units of the posterior's scale.
_FIRST_CUTS = {
    1: [-30, -6, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 6, 30],
    2: [-4, -1.5, 0, 1.5, 4],
    3: [-3, 0, 3],
}


class Boxes(NamedTuple):
    """Each field has one row a box.

    Attributes:
        problem: The problem that it belongs to.
        lo: (boxes, dimensions), ends included; likewise `hi`.
        cuts: How often each side has been cut.
        bound: No action in it has a lower risk.
        side: The dimension to cut next.
    """

    problem: Array
    lo: Array
    hi: Array
    cuts: Array
    bound: Array
    side: Array

    def pick(self, which: Array) -> Boxes:
        return Boxes(*(field[which] for field in self))

    def plus(self, other: Boxes) -> Boxes:
        return Boxes(*map(np.concatenate, zip(self, other)))


class Grid(NamedTuple):
    """The centre and scale of each problem's posterior, and whether actions are whole numbers."""

    centre: Array
    scale: Array
    whole: bool

    def cover(self, lower: Array, upper: Array) -> Boxes:
        """Boxes that cover (problems, dimensions) bounds."""
        size, dimensions = lower.shape
        boxes = Boxes(np.arange(size), lower, upper, np.zeros(lower.shape), np.full(size, -np.inf), np.zeros(size, int))
        points = self.centre[:, None] + self.scale[:, None] * np.array(_FIRST_CUTS[dimensions])
        # Poles and the edges of domains sit at 0, so it is a box of its own.
        points = np.sort(np.hstack([points, np.broadcast_to([-TINY, 0.0], (size, 2))]), axis=1)
        for side in range(dimensions):
            boxes = self._cut_at(boxes._replace(side=np.full(len(boxes.side), side)), points[boxes.problem])
        return boxes._replace(cuts=np.zeros_like(boxes.cuts))

    def middles(self, boxes: Boxes) -> Array:
        """An action inside each box; in a vast one, towards the end nearer the posterior."""
        centre, scale = self.centre[boxes.problem, None], self.scale[boxes.problem, None]
        near = np.clip(centre, boxes.lo, boxes.hi)
        reach = 2 * (scale + np.abs(near - centre))
        lo, hi = np.maximum(boxes.lo, near - reach), np.minimum(boxes.hi, near + reach)
        middles = lo + 0.5 * (hi - lo)
        return np.floor(middles) if self.whole else middles

    def cut(self, boxes: Boxes, ways: int) -> Boxes:
        """Cut each box into up to `ways` along its `side`."""
        return self._cut_at(boxes, self._points(boxes, boxes.side, np.arange(1, ways) / ways))

    def halfway(self, boxes: Boxes, side: int) -> Array:
        """Where each box would be cut in two along this side."""
        return self._points(boxes, side, np.array([0.5]))[:, 0]

    def _points(self, boxes: Boxes, side: Array | int, shares: Array) -> Array:
        lo, hi, cuts = (field[np.arange(len(field)), side, None] for field in (boxes.lo, boxes.hi, boxes.cuts))
        points = self._between(boxes.problem, lo, hi, shares)
        # What stays open beside 0 is a pole, or an action in far smaller units than the state: cut by ratio there.
        near, far = np.minimum(np.abs(lo), np.abs(hi)), np.maximum(np.abs(lo), np.abs(hi))
        by_ratio = (
            (cuts >= 4) & (np.sign(lo) == np.sign(hi)) & (far > 64 * near) & (far < self.scale[boxes.problem, None])
        )
        if by_ratio.any():
            ratio = np.maximum(near / far, 0.5 ** (cuts**2))
            points = np.where(by_ratio, np.sort(np.clip(np.sign(hi) * far * ratio**shares, lo, hi)), points)
        return np.minimum(points, np.nextafter(hi, -np.inf))

    def _between(self, problem: Array, lo: Array, hi: Array, shares: Array) -> Array:
        centre, scale = self.centre[problem, None], self.scale[problem, None]
        points = lo + (hi - lo) * shares
        wide = ~(hi - lo <= 4 * (scale + np.minimum(np.abs(lo - centre), np.abs(hi - centre))))
        if wide.any():
            start, end = (np.arcsinh(np.arcsinh(np.clip((x - centre) / scale, -1e307, 1e307))) for x in (lo, hi))
            far = np.clip(centre + scale * np.sinh(np.sinh(start + (end - start) * shares)), -HUGE, HUGE)
            points = np.where(wide, far, points)
        return np.clip(points, lo, hi)

    def _cut_at(self, boxes: Boxes, points: Array) -> Boxes:
        """Each part ends at one of the sorted `points`, and the next starts at the following action."""
        rows = np.arange(len(points))
        lo, hi = boxes.lo[rows, boxes.side, None], boxes.hi[rows, boxes.side, None]
        points = np.floor(points) if self.whole else np.where(np.abs(points) < TINY, 0.0, points)
        following = np.maximum(np.nextafter(points, np.inf), points + (1.0 if self.whole else TINY))
        starts, ends = np.hstack([lo, np.maximum(following, lo)]), np.hstack([np.minimum(points, hi), hi])
        # Cuts are placed in units of the scale, which overflow sooner than the action does if it is small.
        huge = np.minimum(HUGE, 1e306 * self.scale[boxes.problem, None])
        parent, part = np.nonzero((starts <= ends) & (starts < huge) & (ends > -huge))
        parts = boxes.pick(parent)
        along = np.arange(len(parent)), parts.side
        parts.lo[along], parts.hi[along] = starts[parent, part], ends[parent, part]
        parts.cuts[along] += 1
        return parts

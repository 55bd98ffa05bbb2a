"""The integrated risk over a region of actions: all that polishing and the search for rivals see."""

import numpy as np

from decisolve.arrays import Array
from decisolve.constraints.feasible import feasible_sets
from decisolve.decisions.integration.true_risk import TrueRisk
from decisolve.spaces import Integers, Intervals, Region

# With more entries than this, a grid of integrals around an action costs too much.
MAX_DIMENSIONS = 3


class Landscape:
    """The integrated risk of some problems, with actions as flat vectors.

    Attributes:
        spread: (problems,), the scale of differences in risk.
        noise: (problems,), the size below which they mean nothing.
        feasible: The feasible set of each problem if there are constraints, or many dimensions; else empty.
    """

    def __init__(self, true_risk: TrueRisk, region: Region, spread: Array, noise: Array) -> None:
        self.true_risk, self.space, self.spread, self.noise = true_risk, region.space, spread, noise
        self.lower, self.upper = (bound.reshape(len(spread), -1) for bound in (region.lower, region.upper))
        self.whole, self.ordered = isinstance(region.space, Integers), isinstance(region.space, Intervals)
        general = region.constrained or self.lower.shape[1] > MAX_DIMENSIONS
        self.feasible = list(feasible_sets(region)) if general else []

    def __call__(self, rows: Array, points: Array) -> Array:
        """The risks (r, k) at points (r, k, d); inf for an interval whose ends are in the wrong order."""
        risks = self.true_risk.risks(rows, points.reshape(points.shape[:2] + self.space.shape))
        return np.where(points[..., 0] > points[..., -1], np.inf, risks) if self.ordered else risks

    def allowed(self, rows: Array, points: Array) -> Array:
        """The nearest points (r, k, d) within the bounds."""
        return np.clip(np.round(points) if self.whole else points, self.lower[rows, None], self.upper[rows, None])

    def nearest(self, rows: Array, points: Array) -> Array:
        """A feasible action near each point (r, d)."""
        if self.feasible:
            return np.array([self.feasible[row].project(point).ravel() for row, point in zip(rows, points)])
        points = np.c_[points.min(axis=1), points[:, 1]] if self.ordered else points
        return self.allowed(rows, points[:, None])[:, 0]

    def units(self, actions: Array) -> Array:
        """A guess at the stretch that matters for each entry of (problems, d) actions: a state's, if it is like one."""
        frame, sizes = self.true_risk.mesh.frame, np.abs(actions)
        center, span = frame.center[:, None], frame.span[:, None]
        like_state = (np.minimum(sizes, np.abs(actions - center)) < 30 * span) & ((sizes > 1e-3 * span) | (sizes == 0))
        lower, upper = self.box()
        return np.minimum(np.where(like_state, span, sizes), np.maximum(upper - lower, 1e-300))

    def box(self) -> tuple[Array, Array]:
        """The tightest known bounds (problems, d) on a feasible action."""
        if not self.feasible:
            return self.lower, self.upper
        ends = np.reshape([each.box() for each in self.feasible], (len(self.lower), 2, -1))
        return ends[:, 0], ends[:, 1]

    def may_meet(self, rows: Array, lo: Array, hi: Array) -> Array:
        """Which boxes (r, d) may hold a feasible action."""
        meets = lo[:, 0] <= hi[:, 1] if self.ordered else np.ones(len(rows), dtype=bool)
        for row in np.unique(rows) if self.feasible else ():
            meets[rows == row] = self.feasible[row].may_meet(lo[rows == row], hi[rows == row])
        return meets

    @property
    def linear(self) -> tuple[Array, Array]:
        """(A, b) such that every feasible action of every problem has `A @ a <= b`."""
        if self.feasible:
            return self.feasible[0].linear
        return (np.array([[1.0, -1.0]]), np.zeros(1)) if self.ordered else (self.lower[:0], np.zeros(0))

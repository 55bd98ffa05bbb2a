"""The global minimum of a loss in up to three dimensions, from its risk at the corners of ever smaller cells.

This is the quick way to a minimum near the posterior. A problem whose far tails cannot be dismissed at once, or whose
cells do not close, is left with a gap for branch and bound, which is slower and has no such limits.
"""

import math
from dataclasses import replace

import numpy as np

from decisolve.arrays import Array, leaves
from decisolve.losses.loss import PIECE
from decisolve.solvers.branching.boxes import TINY
from decisolve.solvers.chords.bounds import Bounded, Bounder
from decisolve.solvers.chords.bowl import convex_share, likely_convex_share, tangent_bound
from decisolve.solvers.chords.cells import Cells, cut
from decisolve.solvers.chords.trials import Trials
from decisolve.solvers.objective import Objective
from decisolve.solvers.polish import polish
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Region

MAX_ROUNDS = 40

# The most open cells of one problem, by its dimension. The open pairs of a cell and a group are limited to a number
# between these two.
MAX_OPEN = {1: 512, 2: 4000, 3: 8000}
MAX_PAIRS = 3e4, 5e5

# Where the first cells end on each side of the posterior's centre, in units of its scale. No risk is computed beyond
# the near ones: there ranges alone must show that it is too high.
_NEAR = {1: [0.2, 0.6, 1.0, 1.5, 2.1, 3, 5, 10, 30, 200, 3000], 2: [0.5, 1.5, 3, 8, 100], 3: [0.8, 2.5, 8, 100]}
_FAR = {1: [*10 ** (3.5 * 1.5 ** np.arange(1, 11)), np.inf], 2: [np.inf], 3: [np.inf]}

# The fixed cost of a round, and of a cell, in evaluations of the loss.
_ROUND_COST, _CELL_COST = 6e5, 4000


def search_chords(objective: Objective, region: Region, tol: float) -> Solution:
    """Solve every problem that this method can. Vector actions go one problem at a time."""
    step = 1 if region.space.shape else max(1, PIECE // max(objective.count, 256))
    parts = [slice(start, start + step) for start in range(0, len(region.lower), step)]
    with np.errstate(all="ignore"):
        searches = (_Search(objective.rows(rows).on_features(), region.rows(rows), tol) for rows in parts)
        return Solution.join([search.run() for search in searches])


class _Search:
    """Points are (sides, problems) here. A problem is given up by setting its bound to -inf."""

    def __init__(self, objective: Objective, region: Region, tol: float) -> None:
        self.objective, self.region, self.tol, self.size = objective, region, tol, len(region.lower)
        self.shape, self.sides = region.space.shape, math.prod(region.space.shape)
        self.lower, self.upper = (end.reshape(self.size, -1).T for end in (region.lower, region.upper))
        self.whole = isinstance(region.space, Integers)
        self.centre, self.scale = self._location()
        self.best, self.bound = Trials(objective, self._placed(self.centre)), np.full(self.size, np.inf)
        self.is_polished = False
        # The widths at which a smooth vector risk is next tested for convexity.
        self.bowl_width = self.scale[:, 0] * bool(self.shape and not self.whole and not objective.traced.has_kinks)

    def run(self) -> Solution:
        if all(np.isfinite(leaf).all() for leaf in leaves(self.objective.states) if leaf.dtype.kind == "f"):
            self._close_cells()
        else:
            self.bound[:] = -np.inf
        action = self.best.actions
        if (np.isfinite(self.best.risk) & (self.bound > -np.inf)).any() and not self.is_polished:
            action = polish(self.objective, self.region, action, None)
        risk, spread = self.objective.assess(action, self.region)
        risk, bound = np.where(np.isfinite(risk), risk, np.inf), np.fmin(self.bound, risk)
        return Solution(action, risk, bound, spread, "bounded the risk between the points tried")

    def _close_cells(self) -> None:
        bounder = Bounder(self.objective, self.size)
        cells, far_bound = self._first_cells(bounder)
        pairs, margin = bounder.first_pairs(cells), np.zeros(self.size)
        for round_ in range(MAX_ROUNDS):
            found = bounder.bound(cells, pairs)
            problem, bound = cells.problem, found.cells.bound
            if self.whole:
                bound = np.where((cells.hi - cells.lo <= 1).all(axis=0), np.fmin.reduce(cells.risks), bound)
            if round_ in (0, 3) or (bound >= (self.best.risk - margin)[problem]).all():
                share = 0.7 if self.shape else 0.3
                margin = share * self.tol * self.objective.spread(self.best.actions, self.region)
            is_open = ~(bound >= (self.best.risk - margin)[problem])

            # A far cell that is nearly as good as the best may hide a risk that fades without a minimum.
            hopeless = (~(far_bound > self.best.risk + margin) & (far_bound < np.inf)) | self.best.unbounded
            hopeless |= np.bincount(problem, is_open, self.size) > MAX_OPEN[self.sides]
            # With many pairs a cell, the groups have stopped saving work.
            most_pairs = np.clip(is_open.sum() * self.objective.count / 8, *MAX_PAIRS)
            if round_ + 1 == MAX_ROUNDS or is_open[found.pairs.cell].sum() > most_pairs:
                hopeless[problem[is_open]] = True
            self.bound[hopeless] = -np.inf
            is_open &= self.bound[problem] > -np.inf
            np.minimum.at(self.bound, problem[~is_open], bound[~is_open])
            if not is_open.any() or self._closed_as_bowl((found := found.pick(is_open)).cells, margin):
                return
            cells, pairs = cut(found.cells, found.pairs, self._edges(found), self.best.risks_at)

    def _location(self) -> tuple[Array, Array]:
        """As many features as the action has entries are likely to go with them in order."""
        centre, scale = (np.broadcast_to(part, self.lower.shape) for part in self.objective.location)
        numbers = [leaf for leaf in leaves(self.objective.states) if leaf.dtype.kind == "f"]
        columns = [leaf[(..., *entry)] for leaf in numbers for entry in np.ndindex(leaf.shape[2:])]
        if len(columns) == self.sides > 1:
            own = [replace(self.objective, states=column).location for column in columns]
            centre, scale = np.array(own).transpose(1, 0, 2)
        return centre, np.maximum(scale, 1.0) if self.whole else scale

    def _placed(self, points: Array) -> Array:
        """The actions nearest to (sides, ..., problems) points."""
        lower, upper = (end.reshape(self.sides, *[1] * (points.ndim - 2), -1) for end in (self.lower, self.upper))
        return np.clip(self._rounded(points), lower, upper)

    def _rounded(self, points: Array) -> Array:
        # Adding 0 turns -0, which is no whole number, into 0.
        return np.round(points) + 0.0 if self.whole else points

    def _first_cells(self, bounder: Bounder) -> tuple[Cells, Array]:
        """The cells near the posterior that their ranges leave open, and a bound on the risk beyond them."""
        centre, scale = self.centre[:, None], self.scale[:, None]
        near, far = (np.array(steps[self.sides])[:, None] * scale for steps in (_NEAR, _FAR))
        # Poles and the edges of domains sit at 0, so on a line that is a point of its own.
        zero = [] if self.shape else [np.full(centre.shape, point) for point in (-TINY, 0.0, TINY)]
        near = np.sort(np.hstack([centre - near, centre + near, *zero]), axis=1)
        edges = self._placed(np.hstack([near[:, :1] - far[:, ::-1], near, near[:, -1:] + far]))
        near, cells = self._placed(near), Cells.of_grid(edges)
        starts = np.hstack([self.best.points, self._placed(0 * self.centre)])
        self.best.risks_at(np.tile(np.arange(self.size), 2), starts)

        bound, far_bound = bounder.least_risks(cells), np.full(self.size, np.inf)
        is_far = ((cells.lo < near[:, 0, cells.problem]) | (cells.hi > near[:, -1, cells.problem])).any(axis=0)
        np.minimum.at(far_bound, cells.problem[is_far], bound[is_far])
        self.bound = np.minimum(far_bound, self.best.risk)
        cells = cells._replace(bound=bound).pick(~is_far & (bound < self.best.risk[cells.problem]))
        corners = cells.corners()
        risks = self.best.risks_at(np.tile(cells.problem, corners.shape[1]), corners.reshape(self.sides, -1))
        return cells._replace(risks=risks.reshape(corners.shape[1:])), far_bound

    def _edges(self, found: Bounded) -> Array:
        """Where to cut. A few cells are cut finer than many, and a side that accounts for little slack stays whole."""
        lo, hi = found.cells.lo[:, None], found.cells.hi[:, None]
        affordable = _ROUND_COST / (lo.shape[-1] * (self.objective.count + _CELL_COST))
        ways = int(np.clip(affordable ** (1 / self.sides), 2, 32))
        shares = np.arange(ways + 1)[:, None] / ways
        stays = (found.slack * ways**2 < found.slack.max(axis=0))[:, None] & (shares > 0) & (not self.whole)
        edges = np.minimum(lo + (hi - lo) * shares, hi)
        return np.where(stays | (shares == 1), hi, self._rounded(edges))

    def _closed_as_bowl(self, cells: Cells, margin: Array) -> bool:
        lo, hi = cells.lo.min(axis=1), cells.hi.max(axis=1)
        if not (hi - lo < self.bowl_width).all():
            return False
        share = likely_convex_share(self.objective, lo, hi)
        if share < 1.1 or (share := convex_share(self.objective, lo, hi)) < 1:
            self.bowl_width = (hi - lo) * max(0.9 * share, 0.1)
            return False
        box = Region(self.region.space, *(end.reshape(1, *self.shape) for end in (lo, hi)))
        action = polish(self.objective, box, np.clip(self.best.actions, box.lower, box.upper), None).ravel()
        bound, self.bowl_width = tangent_bound(self.objective, action, lo, hi), 0 * self.bowl_width
        self.best.risks_at(np.zeros(1, int), action[:, None])
        if not bound >= self.best.risk - margin:
            return False
        self.bound, self.is_polished = np.minimum(self.bound, bound), bool((self.best.points[:, 0] == action).all())
        return True

"""A global search along one real or whole number, for a loss that can only be called. It proves nothing.

A risk in which a survey on a few draws finds one clear dip takes only a few passes over all of them. Any other is
scanned on all draws: at the posterior's scale, wider while the edge is best, finer in the best dips, and last by Brent.
"""

import numpy as np
import scipy  # It loads each of its parts on first use.

from decisolve.arrays import Array
from decisolve.blocks import BLOCK_NUMBERS
from decisolve.losses.black_box import takes_arrays
from decisolve.solvers.black_box.interpolation import find_floor
from decisolve.solvers.black_box.survey import OTHER_UNITS, has_surprises, is_near_zero, location, survey, wide_actions
from decisolve.solvers.failures import no_finite_risk, no_minimum
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Region


def search_line(objective: Objective, region: Region, tol: float) -> Solution:
    """The best action found for each problem."""
    # A survey's table holds some thousands of losses for each problem.
    step = int(np.clip(BLOCK_NUMBERS // objective.count, 1, 64))
    blocks = [slice(start, start + step) for start in range(0, len(region.lower), step)]
    with np.errstate(all="ignore"):
        return Solution.join([_search(objective.rows(block), region.rows(block)) for block in blocks])


def _search(objective: Objective, region: Region) -> Solution:
    dip = survey(objective, region)
    actions, losses = find_floor(objective, region, dip)
    if not np.isnan(actions).all():
        actions[has_surprises(objective, region, dip, np.where(np.isnan(actions), dip.start, actions), losses)] = np.nan
    for row in np.flatnonzero(np.isnan(actions)):
        problem = objective.rows([row])
        actions[row] = _Line(problem, region.rows([row])).search()
        losses[row] = problem.losses(actions[[row]])
    risk = objective.mean(losses)
    spread = objective.spread_from(objective.mean(np.abs(losses - risk[:, None])), risk, actions, region)
    return Solution(actions, risk, np.full(len(risk), -np.inf), spread, "scanned the line and polished the best point")


class _Line:
    """Every action tried so far, in order, with its risk and the floor of the cell from it to the next.

    A floor is the least that the risk can be in a cell if no draw's loss dips inside it.
    """

    def __init__(self, objective: Objective, region: Region) -> None:
        self.objective, self.whole = objective, isinstance(region.space, Integers)
        self.lower, self.upper = region.lower[0], region.upper[0]
        self.centre, self.scale = (float(part[0]) for part in location(objective, region))
        self.actions, self.risks, self.floors = np.empty((3, 0))
        anchors = objective.anchors()
        self.draws = np.unique(self.centre if anchors is None else anchors).astype(np.float64)
        self.points = int(np.clip((4e6 if takes_arrays(objective.loss) else 2e5) / objective.count, 48, 512))

    def search(self) -> float:
        self._scan()
        self._widen()
        if self.risks.min() == np.inf:
            raise no_finite_risk(self.objective, self.actions)
        if len(self._dips()) > 1 or self.points > 48 or (np.diff(self.risks) == 0).any():
            for share, dips in ((20, 4), (40, 3), (80, 2), (128, 1), (256, 1), (256, 1)):
                self._zoom(self.points // share + 2, dips)
        self._refine()
        self._refuse_fading()
        return float(self.actions[self._best()])

    def _try(self, actions: Array | list[float], floors: bool = False) -> None:
        actions = np.clip(np.round(actions) if self.whole else actions, self.lower, self.upper)
        new = np.setdiff1d(actions[np.isfinite(actions)], self.actions)
        places = np.searchsorted(self.actions, new)
        self.actions = np.insert(self.actions, places, new)
        self.risks, self.floors = np.insert(self.risks, places, np.inf), np.insert(self.floors, places, np.inf)
        places += np.arange(len(new))
        # Floors need the losses of the neighbours too, which would take too much memory to keep.
        if floors:
            places = np.unique(np.clip(places[:, None] + [-1, 0, 1], 0, len(self.actions) - 1))
        step, last, floor = max(1, 2**16 // self.objective.count), np.array(np.inf), np.full(len(places), np.inf)
        for start in range(0, len(places), step):
            some = places[start : start + step]
            losses = self.objective.losses(self.actions[some])
            self.risks[some] = np.fmin(self.objective.mean(losses), np.inf)
            if floors:
                floor[start] = self.objective.mean(np.minimum(last, losses[:1]))[0]
                floor[start + 1 : start + step] = self.objective.mean(np.minimum(losses[:-1], losses[1:]))
                last = losses[-1:]
        joined = np.flatnonzero(np.diff(places) == 1)
        self.floors[places[joined]] = floor[joined + 1]
        if self.risks.min() < -1e250:
            raise no_minimum(self.actions[self.risks.argmin()])

    def _best(self) -> int:
        ties = np.flatnonzero(self.risks == self.risks.min())
        return int(ties[np.abs(self.actions[ties] - self.centre).argmin()])

    def _scan(self) -> None:
        some = self.draws[np.linspace(0, len(self.draws) - 1, self.points // 2).astype(int)]
        body = np.linspace(self.draws[0] - self.scale, self.draws[-1] + self.scale, self.points)
        wide = wide_actions(np.array([self.centre]), np.array([self.scale]))[0]
        ends = [self.lower + self.scale, self.upper - self.scale]
        self._try(np.concatenate([some, body, wide, np.linspace(self.lower, self.upper, self.points), ends]), True)
        among = self.risks[(self.actions >= self.draws[0]) & (self.actions <= self.draws[-1])]
        is_level = not len(among) or among.min() == among.max()
        if is_level or is_near_zero(self.actions[self._best()], self.centre, self.scale):
            self._try(OTHER_UNITS, True)

    def _widen(self) -> None:
        """Step ever further out, on each side where the outermost action is the best or nothing is finite."""
        for end, sign, bound in ((0, -1, self.lower), (-1, 1, self.upper)):
            growth = 4.0
            while self.actions[end] != bound:
                inner, reach = np.delete(self.risks, end), abs(self.actions[end] - self.centre) + self.scale
                nothing_finite = self.risks.min() == np.inf and reach < 1e15 * self.scale
                if not (self.risks[end] < inner.min(initial=np.inf) or nothing_finite):
                    break
                if reach > (1e18 if self.whole else 1e100 * self.scale):
                    raise no_minimum(np.array(sign * np.inf))
                self._try([self.actions[end] + sign * reach * growth])
                growth *= 2

    def _dips(self) -> Array:
        """The local minima, best first."""
        padded = np.pad(self.risks, 1, constant_values=np.inf)
        left, right = padded[:-2], padded[2:]
        dips = np.flatnonzero((self.risks <= np.minimum(left, right)) & (self.risks < np.maximum(left, right)))
        return dips[np.argsort(self.risks[dips], kind="stable")]

    def _around_best(self) -> tuple[float, float]:
        return tuple(self.actions.take(self._best() + np.array([-1, 1]), mode="clip"))

    def _close_in(self, rounds: int, points: int) -> None:
        for _ in range(rounds):
            self._try(np.linspace(*self._around_best(), points))

    def _zoom(self, lowest: int, dips: int) -> None:
        """Split the cells with the `lowest` floors below the best risk, and those beside the best `dips`."""
        cells, best = self.floors.argsort()[:lowest], self._dips()[:dips]
        cells = np.concatenate([cells[self.floors[cells] < self.risks.min()], best - 1, best])
        cells = cells[(cells >= 0) & (cells < len(self.actions) - 1)]
        self._try(np.linspace(self.actions[cells], self.actions[cells + 1], 9 if self.points > 48 else 5).ravel(), True)

    def _refine(self) -> None:
        if self.whole:
            return self._close_in(64, 6)

        def risk(move: float, origin: float) -> float:
            self._try([origin + move])
            return min(self.risks[np.abs(self.actions - (origin + move)).argmin()], 1e300)

        for _ in range(2):
            # Brent's tolerance is relative to the action, so it works on the distance from the best point so far.
            origin, (lo, hi) = self.actions[self._best()], self._around_best()
            options = {"xatol": 1e-9 * (hi - lo), "maxiter": 60}
            scipy.optimize.minimize_scalar(risk, bounds=(lo - origin, hi - origin), args=(origin,), options=options)
        place = np.searchsorted(self.draws, self.actions[self._best()])
        self._try(self.draws[max(place - 1, 0) : place + 1])

    def _refuse_fading(self) -> None:
        """A floor that runs to infinity is a true minimum if the risk steps or slopes onto it, and not if it fades."""
        floor, finite = self.risks.min(), self.risks[np.isfinite(self.risks)]
        for end, sign, bound in ((0, -1, self.lower), (-1, 1, self.upper)):
            if np.isinf(bound) and self.risks[end] == floor and finite.max() > floor:
                self._close_in(6, 8)
                edge = self.actions[self._best()]
                near, start = self.objective.risks(self.centre + (edge - self.centre) * np.array([0.8, 0.0]))
                if 0 <= near - floor < 1e-9 * (start - floor):
                    raise no_minimum(np.array(sign * np.inf))

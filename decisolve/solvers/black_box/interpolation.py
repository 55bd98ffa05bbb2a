"""Find the floor of one convex dip of each risk, in as few passes over the draws as values alone allow.

A step goes to the minimum of a polynomial through the nearest points. At the scale of a kink, where no polynomial fits,
it goes to where the chords on either side cross. Chords also show when nothing lower is left.
"""

import numpy as np

from decisolve.arrays import Array
from decisolve.solvers.black_box.survey import EPSILON, Dip, humps
from decisolve.solvers.objective import Objective
from decisolve.spaces import Integers, Region

MAX_STEPS = 60


def find_floor(objective: Objective, region: Region, dip: Dip) -> tuple[Array, Array]:
    """The best action of each problem and its losses. The action is NaN where the risk is not as `dip` describes."""
    size, whole = len(dip.start), isinstance(region.space, Integers)
    actions, losses, noise = np.full(size, np.nan), np.zeros((size, objective.count)), np.zeros(size)
    rows = np.flatnonzero(dip.found)
    trial, tried, risks = dip.start[rows], np.empty((len(rows), 0)), np.empty((len(rows), 0))
    while len(rows) and tried.shape[1] < MAX_STEPS:
        part = objective if len(rows) == size else objective.rows(rows)
        found = part.losses(trial)
        risk = np.broadcast_to(part.mean(found), len(rows))
        better = risk < risks.min(axis=1, initial=np.inf)
        actions[rows[better]], losses[rows[better]] = trial[better], found[better]
        noise[rows[better]] = 6 * EPSILON * part.mean(np.abs(found))[better]
        tried, risks = np.column_stack([tried, trial]), np.column_stack([risks, risk])
        points = _Points(tried, risks, dip.lower[rows], dip.upper[rows], noise[rows])
        trial, done = points.next_action(dip.step[rows], whole)
        sound = np.isfinite(risk) & points.are_convex()
        actions[rows[~sound]], going = np.nan, sound & ~done
        rows, trial, tried, risks = rows[going], trial[going], tried[going], risks[going]
        if tried.shape[1] > 6 and not whole and len(rows):
            trial = _onto_draws(objective.rows(rows), trial, np.abs(tried - trial[:, None]).min(axis=1))
            trial = np.clip(trial, dip.lower[rows], dip.upper[rows])
    actions[rows] = np.nan

    escaped = ((actions == dip.lower) & (actions > region.lower)) | ((actions == dip.upper) & (actions < region.upper))
    return np.where(escaped, np.nan, actions), losses


def _onto_draws(objective: Objective, actions: Array, room: Array) -> Array:
    """Chords that cross at a draw, but for rounding, are taken to cross exactly there."""
    if (anchors := objective.anchors()) is None:
        return actions
    nearest = anchors[np.arange(len(actions)) % len(anchors), np.abs(anchors - actions[:, None]).argmin(axis=1)]
    return np.where(np.abs(nearest - actions) < 1e-2 * room, nearest, actions)


class _Points:
    """The (problems, points) actions tried so far and their risks, measured from the best of them."""

    def __init__(self, tried: Array, risks: Array, lower: Array, upper: Array, noise: Array) -> None:
        self.rows, self.lower, self.upper = np.arange(len(tried))[:, None], lower, upper
        self.best, least = tried[self.rows[:, 0], risks.argmin(axis=1)], risks.min(axis=1)
        order = tried.argsort(axis=1)
        self.tried, self.risks = tried[self.rows, order], risks[self.rows, order]
        self.moves, self.rises = self.tried - self.best[:, None], self.risks - least[:, None]
        self.noise = noise

    def are_convex(self) -> Array:
        return np.all(~(humps(self.tried, self.risks) > 1e3 * self.noise[:, None]), axis=1)

    def next_action(self, step: Array, whole: bool) -> tuple[Array, Array]:
        """The action to try next, and whether there is no need to."""
        count = self.tried.shape[1]
        # Two neighbours on each side of the best; NaN where there is none.
        places = np.abs(self.moves).argmin(axis=1)[:, None] + np.arange(-2, 3)
        moves = np.where((places >= 0) & (places < count), self.moves[self.rows, places % count], np.nan)
        slopes = np.abs(np.diff(self.rises[self.rows, places % count], axis=1) / np.diff(moves, axis=1))
        left, right = moves[:, 1], moves[:, 3]
        open_left, open_right = np.isnan(left) & (self.best > self.lower), np.isnan(right) & (self.best < self.upper)
        is_open = open_left | open_right

        to_right, gap_right = _crossing(right, *slopes.T[1:])
        to_left, gap_left = _crossing(left, *slopes.T[2::-1])
        move = np.where(gap_right > gap_left, to_right, to_left)
        done = np.maximum(gap_right, gap_left) <= self.noise
        span = np.maximum(np.abs(self.moves).max(axis=1), step)
        move = np.where(is_open, np.where(open_right, span, -span) * (1 if count < 3 else 3), move)
        if count > 2:
            newton, doubt, bend = self._newton()
            fits = (newton > np.fmax(left, -30 * span)) & (newton < np.fmin(right, 30 * span)) & (bend > 0)
            fits &= (self.best + newton > self.lower) & (self.best + newton < self.upper)
            done |= fits & (count > 3) & (bend * (np.abs(newton) + doubt) ** 2 <= self.noise) & (not whole)
            # A move that is in doubt is made long enough to tell something new, unless the chords' is shorter.
            careful = np.copysign(np.minimum(np.abs(move), 2 * doubt), move) if count % 2 or count < 8 else move
            move = np.where(fits, np.where((doubt < np.abs(newton)) | (count == 3), newton, careful), move)
        if whole:
            sides = np.where(open_left, -1, np.nan_to_num(left) + 1), np.where(open_right, 1, np.nan_to_num(right) - 1)
            move = np.round(move).clip(np.where(open_left, -np.inf, sides[0]), np.where(open_right, np.inf, sides[1]))
            move = np.where(move == 0, np.where(sides[1] > 0, 1, -1), move)
            done |= (sides[0] >= 0) & (sides[1] <= 0)
        trial = np.clip(self.best + move, self.lower, self.upper)
        return trial, (done & ~is_open) | (self.tried == trial[:, None]).any(axis=1)

    def _newton(self) -> tuple[Array, Array, Array]:
        """Newton's move on the polynomial through the nearest points, the last one's share in it, and the curvature."""
        nearest = np.abs(self.moves).argsort(axis=1)[:, :5]
        moves, differences = self.moves[self.rows, nearest], self.rises[self.rows, nearest]
        slope = bend = before = basis_bend = np.zeros(len(moves))
        basis_slope = np.ones(len(moves))
        for order in range(1, moves.shape[1]):
            # Each divided difference adds a term that is 0 at the points before it, the best among them.
            differences = np.diff(differences, axis=1) / (moves[:, order:] - moves[:, :-order])
            before, slope = slope, slope + differences[:, 0] * basis_slope
            bend = bend + differences[:, 0] * basis_bend
            basis_slope, basis_bend = -moves[:, order] * basis_slope, 2 * basis_slope - moves[:, order] * basis_bend
        return -slope / bend, np.abs((slope - before) / bend), bend


def _crossing(width: Array, behind: Array, across: Array, beyond: Array) -> tuple[Array, Array]:
    """The move to where two chords cross between the best point and its neighbour, and how far below the best that is.

    The risk falls to the best point at the rate `behind`, and rises `across` to the neighbour and `beyond` it.
    """
    share = np.where(np.isnan(beyond), 1.0, np.nan_to_num(np.maximum(beyond - across, 0) / (beyond + behind)))
    gap = np.abs(width) * np.where(np.isnan(behind), beyond - across, behind * share)
    share = np.where(np.isnan(beyond), 0.5, np.clip(share, 1e-3, 0.99))
    return share * width, np.where(np.isnan(width), -np.inf, np.where(np.isnan(gap), np.inf, gap))

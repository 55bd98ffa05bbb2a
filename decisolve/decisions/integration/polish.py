"""Move an action from the optimum on nodes to the optimum of the integrated risk.

On nodes, a loss with a kink or a jump gives a risk with a kink or a step at every node. The integrated risk is smooth,
so Newton's method on its differences needs no slope of the loss, and accounts for switches that move with the action.
"""

import itertools

import numpy as np

from decisolve.arrays import Array
from decisolve.decisions.integration.landscape import Landscape
from decisolve.posteriors.distributions.roots import find_peaks

_MAX_STEPS = 30
_MAX_RESCALINGS = 8
# The longest Newton step, in difference steps: about a third of the distance over which the risk changes by its spread.
_LONGEST = 1000.0
_LADDER = np.r_[-(4.0 ** np.arange(16, -1, -1)), 0.0, 4.0 ** np.arange(17)]


@np.errstate(all="ignore")
def polish(landscape: Landscape, rows: Array, actions: Array, risks: Array) -> tuple[Array, Array]:
    """Improve flat `actions` (r, d) of known `risks` to the nearest optimum."""
    actions, risks, span = actions.copy(), risks.copy(), landscape.true_risk.mesh.frame.span[rows, None]
    steps = np.ones_like(actions) * (1.0 if landscape.whole else 1e-4 * span)
    (todo,) = np.nonzero(np.isfinite(risks))
    if landscape.feasible:
        for row in () if landscape.whole else todo:
            actions[row], risks[row] = _follow_slopes(landscape, rows[[row]], actions[row], risks[row])
        return actions, risks
    for _ in range(6):
        if not landscape.whole and len(todo):
            newton = _Newton(landscape, rows[todo], actions[todo], risks[todo], steps[todo])
            stuck = newton.run()
            actions[todo], risks[todo], steps[todo], todo = newton.actions, newton.risks, newton.steps, todo[stuck]
        elif len(todo):
            todo = todo[least_neighbour(landscape, rows[todo], actions[todo]) < risks[todo]]
        if not len(todo):
            break
        before = risks[todo]
        for direction in _directions(actions.shape[1]):
            found = _line_search(landscape, rows[todo], actions[todo], risks[todo], steps[todo], direction)
            actions[todo], risks[todo] = found
        todo = todo[risks[todo] < before - landscape.noise[rows[todo]]]
    return actions, risks


def least_neighbour(landscape: Landscape, rows: Array, actions: Array) -> Array:
    """The least risk one step away from whole actions (r, d), plus the noise."""
    moves = _directions(actions.shape[1])
    points = landscape.allowed(rows, actions[:, None] + np.vstack([moves, -moves]))
    return landscape(rows, points).min(axis=1) + landscape.noise[rows]


def _follow_slopes(landscape: Landscape, row: Array, start: Array, risk: float) -> tuple[Array, float]:
    """Under constraints, or in many dimensions: SLSQP on differences of the risk."""
    from scipy.optimize import Bounds, LinearConstraint, minimize

    feasible = landscape.feasible[row[0]]
    lower, upper = (np.ravel(end) for end in feasible.box())
    unit = np.clip(upper - lower, 1e-300, landscape.true_risk.mesh.frame.span[row])
    moves = 1e-5 * np.vstack([np.zeros(len(start)), np.eye(len(start)), -np.eye(len(start))])

    def value_and_slope(point: Array) -> tuple[float, Array]:
        points = landscape.allowed(row, (start + unit * (point + moves))[None])
        values = np.nan_to_num((landscape(row, points)[0] - risk) / landscape.spread[row], posinf=1e10)
        up, down = np.split(points[0, 1:], 2)
        return values[0], np.subtract(*np.split(values[1:], 2)) / np.maximum(np.diag(up - down) / unit, 1e-300)

    rows, limits = feasible.linear
    sizes = np.abs(rows * unit).sum(axis=1) + 1e-300
    linear = [LinearConstraint(rows * unit / sizes[:, None], ub=(limits - rows @ start) / sizes)] if len(rows) else []
    box = Bounds(np.minimum(lower - start, 0) / unit, np.maximum(upper - start, 0) / unit)
    found = minimize(value_and_slope, 0 * start, method="SLSQP", jac=True, bounds=box, constraints=linear, tol=1e-15)
    action = feasible.project((start + unit * np.nan_to_num(found.x)).reshape(feasible.shape)).ravel()
    polished = landscape(row, action[None, None])[0, 0]
    return (action, polished) if polished < risk else (start, risk)


class _Newton:
    """Newton's method on differences. It changes `actions`, their `risks` and the `steps` (r, d) in place."""

    def __init__(self, landscape: Landscape, rows: Array, actions: Array, risks: Array, steps: Array) -> None:
        self.landscape, self.rows, self.actions, self.risks, self.steps = landscape, rows, actions, risks, steps
        self.lower, self.upper = landscape.lower[rows], landscape.upper[rows]
        self.spread, self.noise = landscape.spread[rows, None], landscape.noise[rows, None]
        # The second difference to aim for: far above the noise, and yet across a short distance.
        self.target = self.spread * np.clip(100 * (self.noise / self.spread) ** (2 / 3), 1e-7, 1e-2)
        self.rescalings, self.stuck = np.zeros(len(rows), dtype=int), np.zeros(len(rows), dtype=bool)

    def run(self) -> Array:
        """Iterate, and say which problems stopped at a kink or a jump of the risk, short of their optimum."""
        active = np.arange(len(self.rows))
        for _ in range(_MAX_STEPS):
            if not len(active := active[self._step(active)]):
                break
        self.stuck[active] = True
        return self.stuck

    def _step(self, which: Array) -> Array:
        """Rescale the differences or take one Newton step, and say which problems go on."""
        actions, lower, upper, noise = self.actions[which], self.lower[which], self.upper[which], self.noise[which]
        size, room = actions.shape[1], (upper - lower) / 4
        steps = np.minimum(np.maximum(self.steps[which], 4 * np.spacing(np.abs(actions))), room)
        steps = self.steps[which] = 2.0 ** np.floor(np.log2(steps))
        center = np.clip(actions, lower + 2 * steps, upper - 2 * steps)
        points = self.landscape.allowed(self.rows[which], center[:, None] + steps[:, None] * _stencil(size))
        if (center == actions).all():
            values = np.c_[self.risks[which], self.landscape(self.rows[which], points[:, 1:])]
        else:
            values = self.landscape(self.rows[which], points)
        rises = values[:, 1:] - values[:, :1]
        far_down, down, up, far_up = (rises[:, k * size : (k + 1) * size] for k in range(4))
        slope, bend, far_bend = (8 * (up - down) - far_up + far_down) / 12, up + down, far_up + far_down
        smooth = np.abs(far_bend - 4 * bend) < 0.05 * np.abs(far_bend) + 30 * noise
        # A kink makes the second difference grow with the step itself, rather than with its square.
        excess = np.maximum(np.abs(bend), slope**2 / self.spread[which]) / self.target[which]
        factor = np.clip(np.nan_to_num(excess, nan=np.inf) ** np.where(smooth, -0.5, -1.0), 1e-4, 1e3)
        can = np.where(factor > 1, steps < room / 2, steps > 8 * np.spacing(np.abs(actions))) & (room > 0)
        rescale = can & (np.abs(np.log10(factor)) > 1) & (self.rescalings[which, None] < _MAX_RESCALINGS)
        self.steps[which] = np.where(rescale, steps * factor, steps)
        going = rescale.any(axis=1)
        self.rescalings[which] += going

        hessian = np.zeros((len(which), size, size))
        hessian[:, range(size), range(size)] = (16 * bend - far_bend) / 12
        for k, (i, j) in enumerate(itertools.combinations(range(size), 2)):
            mixed = rises[:, 4 * size + 2 * k : 4 * size + 2 * k + 2].sum(axis=1) - bend[:, i] - bend[:, j]
            hessian[:, i, j] = hessian[:, j, i] = mixed / 2
        hessian = np.nan_to_num(hessian, posinf=0.0, neginf=0.0)
        slope = slope + np.einsum("pij,pj->pi", hessian, np.nan_to_num((actions - center) / steps))
        held = ((actions <= lower) & (slope > 0)) | ((actions >= upper) & (slope < 0)) | (room == 0)
        free = smooth & ~held & (np.maximum(np.abs(slope), np.abs(bend)) > 3 * noise)
        curvatures, axes = np.linalg.eigh(hessian * (free[:, None] & free[:, :, None]))
        along = np.einsum("pij,pi->pj", axes, np.where(free, slope, 0.0))
        move = -np.einsum("pij,pj->pi", axes, along / np.maximum(np.abs(curvatures), np.abs(along) / _LONGEST + 1e-300))
        move = np.where(free, move, 0.0)

        moving = ~going & move.any(axis=1)
        # Well inside the differences' own stretch the quadratic is exact to the noise, and saves an integral.
        accepted = moving & (np.abs(move).max(axis=1) <= 0.5) & (free & (center == actions)).all(axis=1)
        self.actions[which[accepted]] += (move * steps)[accepted]
        self.risks[which[accepted]] += (slope * move).sum(axis=1)[accepted] / 2
        for shortened in 4.0 ** -np.arange(4):
            (trying,) = np.nonzero(moving & ~accepted)
            if len(trying):
                accepted[trying] = self._try(which[trying], actions[trying] + shortened * (move * steps)[trying])
        going |= accepted & (np.abs(move).max(axis=1) > 0.5)
        lower_nearby = values.min(axis=1) < self.risks[which] - 3 * noise[:, 0]
        self.stuck[which] = ~going & (lower_nearby | (moving & ~accepted & (np.abs(move).max(axis=1) > 0.01)))
        return going

    def _try(self, which: Array, actions: Array) -> Array:
        points = self.landscape.allowed(self.rows[which], actions[:, None])
        risks = self.landscape(self.rows[which], points)[:, 0]
        good = risks <= self.risks[which] + self.noise[which, 0]
        self.actions[which[good]], self.risks[which[good]] = points[good, 0], risks[good]
        return good


def _stencil(size: int) -> Array:
    """The center; -2, -1, 1 and 2 along each axis; and both ways along the diagonal of each pair of axes."""
    diagonals = (sign * diagonal for diagonal in _directions(size)[size::2] for sign in (1, -1))
    return np.vstack([np.zeros(size), *(k * np.eye(size) for k in (-2, -1, 1, 2)), *diagonals])


def _directions(size: int) -> Array:
    """The axes, and both diagonals of each pair of them."""
    pairs = itertools.combinations(np.eye(size), 2)
    return np.array([*np.eye(size), *(first + sign * second for first, second in pairs for sign in (1, -1))])


def _line_search(
    landscape: Landscape, rows: Array, actions: Array, risks: Array, steps: Array, direction: Array
) -> tuple[Array, Array]:
    """The best action along one direction, found by comparing risks alone."""
    stride = direction * np.where(direction == 0, np.inf, steps).min(axis=1, keepdims=True)
    noise = landscape.noise[rows]

    def points(which: Array, lengths: Array) -> Array:
        return landscape.allowed(rows[which], actions[which, None] + lengths[..., None] * stride[which, None])

    def gain(which: Array, lengths: Array) -> Array:
        return (risks[which, None] - landscape(rows[which], points(which, lengths))) / noise[which, None]

    each = np.arange(len(rows))
    gains = gain(each, np.tile(_LADDER, (len(rows), 1)))
    # Of equally good points the nearest is taken, so that a plateau is not followed for ever.
    best = np.where(gains >= gains.max(axis=1, keepdims=True) - 1, np.abs(_LADDER), np.inf).argmin(axis=1)
    lengths, found, _ = find_peaks(gain, _LADDER.take(best - 1, mode="clip"), _LADDER.take(best + 1, mode="clip"), 1.0)
    lengths, found = np.where(found > gains[each, best], lengths, _LADDER[best]), np.maximum(found, gains[each, best])
    better = found > 1
    moved = np.where(better[:, None], points(each, lengths[:, None])[:, 0], actions)
    return moved, np.where(better, risks - found * noise, risks)

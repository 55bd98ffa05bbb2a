"""The master problem of the bundle method: the best step under tangent planes and a quadratic penalty."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from decisolve.arrays import Array
from decisolve.constraints import FeasibleSet
from decisolve.constraints.duality import least_distance


@dataclass(frozen=True)
class Step:
    """Where the master problem leads, with the multipliers from which a lower bound is built.

    Attributes:
        point: The flat action reached.
        decrease: The fall in risk that the planes predict there.
        weights: The multiplier of each plane; they sum to 1.
        rows: With `limits`, the constraints that stopped the step, each times its multiplier.
        free: The entries that are not pressed against a bound.
    """

    point: Array
    decrease: float
    weights: Array
    rows: Array
    limits: Array
    free: Array


class Metric:
    """A positive semi-definite matrix with a positive diagonal, and a basis in which it is the identity."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        scale = np.diag(matrix) ** -0.5
        if np.count_nonzero(matrix) == len(matrix):
            self.basis = np.diag(scale)
            return
        correlation = matrix * scale * scale[:, None]
        for jitter in (1e-14, 1e-11, 1e-8, 1e-4, len(matrix)):
            factor, failed = dpotrf(correlation + jitter * np.eye(len(matrix)))
            if not failed:
                break
        self.basis = scale[:, None] * dtrtri(factor)[0]


def proximal_step(
    feasible: FeasibleSet, centre: Array, metric: Metric, slopes: Array, errors: Array, expected: float
) -> Step | None:
    """Minimise `max(slopes @ s - errors) + s @ metric @ s / 2` over feasible `centre + s`; None on failure.

    `expected` is a guess at the decrease, which sets the units of the computation.
    """
    step = _linear_step(feasible, centre, metric, slopes, errors, expected)
    cones = feasible.cones
    if cones is None or (step is not None and cones.holds(step.point)):
        return step
    reach = 0.0 if step is None else step.point - centre
    found = cones.minimize(centre, (feasible.lower, feasible.upper), metric.matrix, slopes, errors, reach)
    if found is None:
        return None
    point, weights, duals, low, high = found
    point = feasible.retract(np.where(low, feasible.lower, np.where(high, feasible.upper, point)))
    rows, limits = cones.cut(duals) or (feasible.rows[:0], feasible.limits[:0])
    decrease = -np.max(slopes @ (point - centre) - errors)
    return Step(point, decrease, weights / weights.sum(), rows, limits, ~(low | high))


def _linear_step(
    feasible: FeasibleSet, centre: Array, metric: Metric, slopes: Array, errors: Array, expected: float
) -> Step | None:
    """The step under the linear constraints alone, as a least-distance problem."""
    basis, size, count = metric.basis, len(centre), len(slopes)
    planes = slopes @ basis
    own = np.argmin(errors)
    most = planes[own] @ planes[own]
    newton = centre - basis @ planes[own]
    if not np.isfinite(most):
        return None
    if np.max(slopes @ (newton - centre) - errors) <= -0.999 * most and feasible.holds_linear(newton):
        return Step(newton, most, np.eye(count)[own], feasible.rows[:0], feasible.limits[:0], np.ones(size, dtype=bool))

    # Most bounds play no part, so each joins only once a step has reached it.
    high, low = centre == feasible.upper, centre == feasible.lower
    while (step := _step_within(feasible, centre, basis, planes, errors, expected, high, low)) is not None:
        above, below = (step.point > feasible.upper) & ~high, (step.point < feasible.lower) & ~low
        if not (above.any() or below.any()):
            point = feasible.nearest_linear(step.point)
            return replace(step, point=point, decrease=-np.max(slopes @ (point - centre) - errors))
        high, low = high | above, low | below
    return None


def _step_within(
    feasible: FeasibleSet, centre: Array, basis: Array, planes: Array, errors: Array, expected: float, *bounds: Array
) -> Step | None:
    """The step under the rows and some of the upper and lower `bounds`, with its decrease left to the caller.

    The height v of the planes is given the cost (v + depth)^2 / (2 depth), which is nearly v when the decrease is
    small beside `depth`.
    """
    (count, size), (high, low) = planes.shape, map(np.flatnonzero, bounds)
    most = np.sum(planes[np.argmin(errors)] ** 2)
    walls = np.concatenate([feasible.rows @ basis, basis[high], -basis[low]])
    room = [feasible.limits - feasible.rows @ centre, (feasible.upper - centre)[high], (centre - feasible.lower)[low]]
    rows = np.zeros((count + len(walls), size + 1))
    rows[count:, :-1], rows[:count, -1] = walls, -1.0
    least = max(1e-18 * most, 1e-300)
    depth = max(100 * min(expected, most), least)
    for _ in range(12):
        root = np.sqrt(depth)
        rows[:count, :-1] = planes / root
        found = least_distance(rows, np.concatenate([errors / depth - 1, np.maximum(np.concatenate(room), 0) / root]))
        if found is not None and found[0][-1] > 0.9:
            break
        depth *= 100
    else:
        return None
    multipliers = found[1] / found[1][:count].sum()
    weights, of_rows, of_high, of_low = np.split(multipliers, np.cumsum([count, len(feasible.rows), len(high)]))
    point, free = centre + root * (basis @ found[0][:-1]), np.ones(size, dtype=bool)
    for pressed, bound in ((high[of_high > 0], feasible.upper), (low[of_low > 0], feasible.lower)):
        point[pressed], free[pressed] = bound[pressed], False
    of_rows = of_rows * root
    return Step(point, np.nan, weights, of_rows[:, None] * feasible.rows, of_rows * feasible.limits, free)

"""Linear programs whose lower bounds are recomputed from multipliers, never taken on a solver's word."""

from typing import Any

import numpy as np
import scipy  # It loads each of its parts on first use.

from decisolve.arrays import Array

# A sum counts as zero when it is this small beside its terms: what is left is rounding.
ROUNDING = 1e-13
EMPTY = "No action satisfies the bounds and constraints together. Loosen one of them."
_OPTIONS = {"output_flag": False, "presolve": "off", "small_matrix_value": 1e-12, "simplex_iteration_limit": 50_000}
_OPTIONS |= {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def rebalance(rows: Any, multipliers: Array, cost: Array, noise: Array | float = 0.0) -> Array:
    """Nudge non-negative multipliers until `cost + multipliers @ rows` vanishes to rounding, where they can.

    Solvers leave a residual near their tolerance, and over an open direction any residual is an infinite error.
    `rows` may be sparse.
    """
    for floor in (1e-2, 1e-2, 1e-2, 1e-4, 0.0, 0.0, 0.0):
        residual = cost + multipliers @ rows
        size = np.abs(cost) + multipliers @ abs(rows) + noise
        if (np.abs(residual) <= 0.1 * ROUNDING * size).all():
            break
        size[size == 0] = 1.0
        root = np.sqrt(multipliers)
        system = (rows * root[:, None] / size).T, -residual / size
        if isinstance(rows, np.ndarray):
            change = np.linalg.lstsq(*system, rcond=1e-15)[0]
        else:
            change = scipy.sparse.linalg.lsmr(*system, atol=1e-10, btol=1e-10, conlim=0)[0]
        multipliers = np.maximum(multipliers + root * change, floor * multipliers)
    return multipliers


def dual_bound(
    cost: Array,
    rows: Array,
    limits: Array,
    multipliers: Array,
    lower: Array,
    upper: Array,
    free: Array,
    noise: Array | float = 0.0,
) -> float:
    """A lower bound on `cost @ y` where `rows @ y <= limits` and `lower <= y <= upper`, for any multipliers.

    `free` marks the entries that the minimiser does not press against a bound. `noise` is, for each entry, the size
    of the terms that were summed to make its coefficients.
    """
    used = multipliers > 0
    rows, limits, noise = rows[used], limits[used], np.broadcast_to(noise, cost.shape)
    multipliers = rebalance(rows[:, free], multipliers[used], cost[free], noise[free])
    residual = cost + multipliers @ rows
    pressed = np.abs(residual) > ROUNDING * (np.abs(cost) + multipliers @ np.abs(rows) + noise)
    worst = np.where(residual > 0, lower, upper)
    # A residual that is only rounding is charged at the origin, which callers keep near the minimiser.
    worst = np.where(pressed, worst, np.clip(0.0, lower, upper))
    return float(residual @ worst - multipliers @ limits)


class LinearProgram:
    """Minimise `cost @ y` over rows that may be added, and a box that may change, between warm-started solves.

    The caller scales the columns, so that steps and costs of about 1 matter.
    """

    def __init__(self, size: int) -> None:
        import highspy

        self.rows, self.limits = np.empty((0, size)), np.empty(0)
        self._columns = np.arange(size, dtype=np.int32)
        self._status = highspy.HighsModelStatus
        self._highs = highspy.Highs()
        for option in _OPTIONS.items():
            self._highs.setOptionValue(*option)
        self._highs.addVars(size, np.zeros(size), np.zeros(size))

    def add(self, rows: Array, limits: Array) -> None:
        """Require `rows @ y <= limits`."""
        if not len(rows):
            return
        norms = np.abs(rows).max(axis=1, initial=np.finfo(float).tiny)
        rows, limits = rows / norms[:, None], limits / norms
        row, column = np.nonzero(rows)
        starts = np.searchsorted(row, np.arange(len(rows)))
        self._highs.addRows(len(rows), np.full(len(rows), -np.inf), limits, len(row), starts, column, rows[row, column])
        self.rows, self.limits = np.concatenate([self.rows, rows]), np.concatenate([self.limits, limits])

    def solve(self, cost: Array, lower: Array, upper: Array) -> Array | None:
        """A minimiser, or None if the program is empty, unbounded or too hard."""
        self._cost = cost
        self._highs.changeColsCost(len(cost), self._columns, cost)
        self._highs.changeColsBounds(len(cost), self._columns, lower, upper)
        self._highs.run()
        if self._highs.getModelStatus() not in (self._status.kOptimal, self._status.kInfeasible):
            # The basis left by earlier solves can defeat it.
            self._highs.clearSolver()
            self._highs.run()
        if self._highs.getModelStatus() != self._status.kOptimal:
            return None
        return np.array(self._highs.getSolution().col_value)

    def bound(self, lower: Array, upper: Array, noise: Array | float = 0.0) -> float:
        """What the last solve proves about the minimum over a box: inf if the program is empty, -inf if nothing."""
        status, box = self._highs.getModelStatus(), (lower, upper)
        if status == self._status.kOptimal:
            solution = self._highs.getSolution()
            point = np.array(solution.col_value)
            free = (lower < point) & (point < upper)
            return dual_bound(self._cost, self.rows, self.limits, -np.array(solution.row_dual), *box, free, noise)
        if status == self._status.kInfeasible:
            ray, free = -np.array(self._highs.getDualRay()[2]), np.isinf(lower) & np.isinf(upper)
            if dual_bound(np.zeros_like(self._cost), self.rows, self.limits, ray, *box, free) > 0:
                return np.inf
        return -np.inf


def least_distance(rows: Array, limits: Array) -> tuple[Array, Array] | None:
    """The shortest y with `rows @ y <= limits` and its multipliers; None if there is none.

    This is Lawson and Hanson's reduction to non-negative least squares. It is accurate when y is about 1 long.
    """
    # The margin keeps rounding from making the two sides of an equality contradict each other.
    margin = 0.1 * ROUNDING * np.sqrt(np.einsum("ij,ij->i", rows, rows))
    columns = np.column_stack([rows, limits + margin])
    norms = np.sqrt(np.einsum("ij,ij->i", columns, columns))
    norms[norms == 0] = 1.0
    columns /= norms[:, None]
    if not np.isfinite(norms).all():
        return None
    try:
        weights, distance = scipy.optimize.nnls(
            columns.T, np.append(np.zeros(rows.shape[1]), -1.0), maxiter=20 * sum(columns.shape)
        )
    except RuntimeError:
        return None
    if distance < 1e-9:
        return None
    # Summing the rows would cancel badly when they nearly oppose, so the active ones are solved as equalities.
    active, point = weights > 0, np.zeros(rows.shape[1])
    if active.any():
        values = limits[active] / norms[active]
        point = scipy.linalg.lstsq(columns[active, :-1], values, cond=1e-15, lapack_driver="gelsy", check_finite=False)[
            0
        ]
    return point, weights / norms / distance**2

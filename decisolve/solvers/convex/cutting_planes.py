"""Minimise a convex risk over vectors, or under constraints, with a lower bound from its tangent planes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from decisolve.arrays import Array, leaves
from decisolve.constraints import FeasibleSet, feasible_sets
from decisolve.errors import DecisionError
from decisolve.solvers.convex.bundle import EPSILON, Bundle
from decisolve.solvers.convex.entrywise import bisect_entries
from decisolve.solvers.convex.lifting import lift
from decisolve.solvers.convex.newton import solve_by_newton, suits_newton
from decisolve.solvers.convex.outer_approximation import WholeSearch, solve_piecewise
from decisolve.solvers.convex.tangents import Tangents
from decisolve.solvers.failures import no_finite_risk
from decisolve.solvers.objective import Objective
from decisolve.solvers.scalar.descent import solve_convex_scalar
from decisolve.solvers.separable import solve_entrywise, splits_by_entry
from decisolve.solvers.solution import Solution
from decisolve.spaces import Intervals, Region
from decisolve.threads import one_blas_thread

# One problem with more entries than this is solved sooner with all of them at once.
_SHORT = 12


def solve_convex_vector(objective: Objective, region: Region, tol: float) -> Solution:
    """Solve each problem of a block whose loss is proven convex over the region's bounds.

    Two methods take the whole block at once: one for short sums over the entries, one for small smooth problems.
    Each problem that they leave unproven is then solved on its own, by the bundle method and linear programs.
    """
    sets = feasible_sets(region)
    with np.errstate(all="ignore"):
        if region.lower[0].size <= _SHORT and splits_by_entry(objective, region):
            quick = solve_entrywise(solve_convex_scalar, objective, region, tol)
            if isinstance(region.space, Intervals):
                quick = replace(quick, risk=np.where(quick.action[:, 0] <= quick.action[:, 1], quick.risk, np.inf))
        else:
            first = next(sets)
            sets = itertools.chain([first], sets)
            if not suits_newton(objective, region, first):
                return _solve_each(objective, region, enumerate(sets), tol)
            quick = solve_by_newton(objective, region, first, tol)
        left = ~quick.certified(tol)
        if not left.any():
            return quick
        problems = itertools.compress(enumerate(sets), left)
        return quick.improved(np.flatnonzero(left), _solve_each(objective, region, problems, tol))


def _solve_each(objective: Objective, region: Region, sets: Iterable[tuple[int, FeasibleSet]], tol: float) -> Solution:
    with one_blas_thread():
        return Solution.join([_solve(objective.rows([i]), region.rows([i]), feasible, tol) for i, feasible in sets])


def _solve(objective: Objective, region: Region, feasible: FeasibleSet, tol: float) -> Solution:
    def spread_at(point: Array) -> float:
        return float(objective.spread(point.reshape(1, *feasible.shape), region)[0])

    tangents = Tangents(objective, feasible)
    is_box = not (len(feasible.rows) or feasible.cones or feasible.whole)
    if not (is_box and tangents.separable) and (lifted := _solve_lifted(tangents, objective, region, feasible, tol)):
        return lifted
    start = _start(tangents, feasible, objective)
    if start is None:
        point, bound, method = feasible.point, -np.inf, "convex loss: no action has a finite slope"
    elif is_box and tangents.separable and tangents.has_kinks and (found := bisect_entries(tangents, feasible, start)):
        point = _snap(tangents, feasible, objective, found[0], 1e-300)
        method = "convex loss: bracketed the zero of its slope, entry by entry"
        bound = objective.risk(point.reshape(1, *feasible.shape))[0] - found[1]
    else:
        bundle = Bundle(tangents, feasible, start)
        bound = _minimize(bundle, tol, spread_at)
        point, method = bundle.centre, "convex loss: tangent planes"
        if feasible.whole:
            search = WholeSearch(bundle, tol * spread_at(point))
            bound, point, method = search.run(bound), search.best, "convex loss: branch and bound on tangent planes"
        elif tangents.has_kinks:
            point = _snap(tangents, feasible, objective, point, 1e-9 * bundle.reach)
    actions = point.reshape(1, *feasible.shape) + 0.0
    risk, spread = objective.assess(actions, region)
    if not np.isfinite(risk[0]):
        raise no_finite_risk(objective, actions)
    return Solution(actions, risk, np.minimum(bound, risk), spread, method)


def _solve_lifted(
    tangents: Tangents, objective: Objective, region: Region, feasible: FeasibleSet, tol: float
) -> Solution | None:
    """The solution by way of `lift`, if that applies and proves it."""
    try:
        found = (lifted := lift(objective, feasible)) and _solve(*lifted, tol)
    except DecisionError:
        return None  # It may be the lifted problem alone that has no minimum.
    if not found:
        return None
    point = found.action[0, : len(feasible.lower)]
    point = _snap(tangents, feasible, objective, point, 1e-12 * np.abs(point).max())
    actions = point.reshape(1, *feasible.shape)
    risk, spread = objective.assess(actions, region)
    solution = Solution(actions, risk, np.minimum(found.lower_bound, risk), spread, found.method)
    return solution if solution.certified(tol)[0] else None


def _minimize(bundle: Bundle, tol: float, spread_at: Callable[[Array], float]) -> float:
    """Move the bundle's centre to the minimum over real actions. Returns a proven bound on the risk."""
    tangents, bound = bundle.tangents, -np.inf
    if tangents.separable and tangents.piecewise_linear and bundle.feasible.cones is None:
        bundle.descend(enough=1e-2)
        vertex, bound = solve_piecewise(bundle)
        bundle.offer(vertex)
        if bundle.risk - bound <= max(1e-3 * tol * bundle.unit, 4 * bundle.noise):
            return bound
    bundle.descend()
    bundle.polish()
    return max(bound, bundle.lower_bound(0.1 * tol * spread_at(bundle.centre)))


def _start(tangents: Tangents, feasible: FeasibleSet, objective: Objective) -> Array | None:
    """A feasible action at which the risk and its slope are finite."""
    for guesses in _guesses(feasible, objective):
        # A slope of exactly 0 may have underflowed, on the way to a minimum that does not exist. It comes last.
        ranks = [(risk == np.inf, not np.any(slope), risk) for risk, slope in map(tangents.at, guesses)]
        if min(ranks)[2] < np.inf:
            return guesses[ranks.index(min(ranks))]
    return None


def _guesses(feasible: FeasibleSet, objective: Objective) -> Iterator[list[Array]]:
    """The likely starts, then ever wilder ones for a loss with a small domain."""
    size = len(feasible.lower)
    means = [np.nanmean(draws, axis=0) * np.ones(size) for draws in draws_like_action(objective, size)]
    inside = feasible.interior if feasible.has_interior else feasible.point
    likely = [inside, *(feasible.nearest(mean) for mean in means[:3] if np.isfinite(mean).all())]
    # A loss often has an infinite slope on the bounds, so the search starts off them.
    on_bound = lambda point: ((point == feasible.lower) | (point == feasible.upper)).any()
    yield [point + 0.01 * (inside - point) if on_bound(point) else point for point in likely]
    random = np.random.default_rng(0)
    for power in sorted(range(-15, 16), key=abs):
        directions = np.array([np.zeros(size), np.ones(size), np.arange(size), *random.normal(size=(3, size))])
        wild = [centre + sign * 10.0**power * directions for centre in (0.0, likely[-1]) for sign in (1, -1)]
        points = [feasible.nearest(point) for point in np.concatenate(wild)]
        yield [point + share * (inside - point) for point in points for share in (1e-3, 1e-3 * 10.0 ** -abs(power))]


def draws_like_action(objective: Objective, size: int) -> list[Array]:
    """The parts of the state that the action may be compared with, each (draws, 1 or size)."""
    flat = [leaf[0].reshape(leaf.shape[1], -1) for leaf in leaves(objective.states) if leaf.dtype.kind in "iuf"]
    return [draws for draws in flat if draws.shape[1] in (1, size)]


def _snap(tangents: Tangents, feasible: FeasibleSet, objective: Objective, centre: Array, reach: Any) -> Array:
    """`centre` with each entry that is within `reach` of a draw, or of 0, moved exactly onto it if that is no worse."""
    point, reach = centre.copy(), reach + 8 * np.spacing(np.abs(centre))
    for draws in [np.zeros((1, 1)), *draws_like_action(objective, len(centre))]:
        draws = np.broadcast_to(draws, (len(draws), len(centre)))
        rows, entries = np.nonzero((draws >= centre - reach) & (draws <= centre + reach))
        order = np.argsort(-np.abs(draws[rows, entries] - centre[entries]))
        point[entries[order]] = draws[rows[order], entries[order]]
    if (point == centre).all() or not feasible.holds(point):
        return centre
    risk, slope = tangents.at(centre)
    losses = objective.losses(centre.reshape(1, *feasible.shape))
    noise = 8 * EPSILON * (objective.mean(np.abs(losses))[0] + np.abs(slope) @ np.abs(centre))
    return point if tangents.risk(point) <= risk + noise else centre

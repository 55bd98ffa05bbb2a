"""Pick the method for a block of problems."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from decisolve.constraints.feasible import feasible_sets
from decisolve.losses.analysis.pieces import has_pieces
from decisolve.losses.analysis.symmetries import period, split_offset
from decisolve.solvers.black_box.global_search import search_globally
from decisolve.solvers.black_box.line_search import search_line
from decisolve.solvers.branching.branch_and_bound import MAX_DIMENSIONS, branch_and_bound
from decisolve.solvers.chords.search import search_chords
from decisolve.solvers.convex.cutting_planes import solve_convex_vector
from decisolve.solvers.enumeration import compare_options, count_integers, enumerate_integers
from decisolve.solvers.interval_scan import read_charges, scan_intervals
from decisolve.solvers.objective import Objective
from decisolve.solvers.scalar.descent import solve_convex_scalar
from decisolve.solvers.scalar.sweep import MAX_SWEPT_DRAWS, sweep
from decisolve.solvers.separable import solve_entrywise, splits_by_entry
from decisolve.solvers.solution import Solution
from decisolve.spaces import Finite, Integers, Intervals, Reals, Region

Method = Callable[[Objective, Region, float], Solution]


def solve(objective: Objective, region: Region, tol: float) -> Solution:
    """Minimise each risk over its region."""
    space = region.space
    if isinstance(space, Finite):
        return compare_options(objective, region, tol)
    if isinstance(space, Integers) and _can_enumerate(objective, region):
        return enumerate_integers(objective, region, tol)
    if not objective.loss.traced:
        return (search_globally if space.shape or region.constrained else search_line)(objective, region, tol)
    if isinstance(space, Intervals) and (charges := read_charges(objective)):
        return scan_intervals(charges, objective, region, tol)
    return _without_offset(_solve_traced, objective, region, tol)


def _solve_traced(objective: Objective, region: Region, tol: float) -> Solution:
    """A problem that one method leaves unproven goes on to the next."""
    if not (convex := objective.is_convex(region)) and region.space.constraints:
        region = _tightened(region)
        convex = objective.is_convex(region)
    if isinstance(region.space, Reals) and not region.space.shape and not region.constrained:
        region = region.one_period(objective.location[0], period(objective.traced))
    first, *others = _methods(objective, region, convex)
    solution = first(objective, region, tol)
    for method in others:
        if not len(left := np.flatnonzero(~solution.certified(tol))):
            break
        solution = solution.improved(left, method(objective.rows(left), region.rows(left), tol))
    return solution


def _methods(objective: Objective, region: Region, convex: bool) -> list[Method]:
    """The methods that apply, the quickest first."""
    space, is_small = region.space, math.prod(region.space.shape) <= MAX_DIMENSIONS
    is_box = not region.constrained and not isinstance(space, Intervals)
    is_scalar = is_box and not space.shape
    is_line = is_scalar and isinstance(space, Reals)
    applies: dict[Method, bool] = {
        solve_convex_scalar: convex and is_scalar,
        solve_convex_vector: convex and not is_scalar,
        partial(solve_entrywise, solve): not convex and is_box and not is_scalar and splits_by_entry(objective, region),
        sweep: is_line and has_pieces(objective.traced.graph) and objective.count <= MAX_SWEPT_DRAWS,
        search_chords: not convex and is_box and is_small,
        # The chord search hands what it leaves open to branch and bound itself.
        branch_and_bound: is_small and (convex or not is_box),
    }
    return [method for method in applies if applies[method]] or [search_globally]


def _can_enumerate(objective: Objective, region: Region) -> bool:
    """For a black box it is the only proof, so it is worth much work. For a traced loss it is rarely the quickest."""
    count = count_integers(region)
    if not objective.loss.traced:
        return count <= 1000 or (count <= 1e6 and count * objective.count <= 2e7)
    return bool(region.space.shape) and count <= 1e6 and count * objective.count <= 5e6


def _tightened(region: Region) -> Region:
    """The region with the bounds that its constraints imply, within which a loss may be convex."""
    lower, upper = zip(*(feasible.box() for feasible in feasible_sets(region)))
    return replace(region, lower=np.array(lower), upper=np.array(upper))


def _without_offset(method: Method, objective: Objective, region: Region, tol: float) -> Solution:
    core, offset = split_offset(objective.traced)
    if core is objective.loss:
        return method(objective, region, tol)
    found = method(replace(objective, loss=core), region, tol)
    # The gap is carried over, not the bound: a large offset would round the two ends apart.
    with np.errstate(all="ignore"):
        risk = np.where(found.risk > -np.inf, found.risk + offset, np.inf)
        bound = np.fmax(risk - (found.risk - found.lower_bound), -np.inf)
    return replace(found, risk=risk, lower_bound=bound)

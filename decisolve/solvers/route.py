"""Pick the method for a block of problems."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from decisolve.constraints.feasible import feasible_sets
from decisolve.losses.loss import TracedLoss
from decisolve.losses.symmetries import split_offset
from decisolve.solvers.branch_and_bound import MAX_DIMENSIONS, branch_and_bound
from decisolve.solvers.cutting_planes import solve_convex_vector
from decisolve.solvers.descent import solve_convex_scalar
from decisolve.solvers.enumeration import compare_options, count_integers, enumerate_integers
from decisolve.solvers.global_search import search_globally
from decisolve.solvers.interval_scan import read_charges, scan_intervals
from decisolve.solvers.line_search import search_line
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Finite, Integers, Intervals, Region

Method = Callable[[Objective, Region, float], Solution]


def solve(objective: Objective, region: Region, tol: float) -> Solution:
    """Minimise each risk over its region, by the first of these that applies.

    1. Options, and few enough whole actions: compare them all.
    2. A black box: search, with no proof.
    3. An interval that pays for a miss and its width: scan the sorted draws.
    4. A loss proven convex: follow its slopes. What that leaves open goes on to the next step.
    5. Up to three dimensions: branch and bound.
    6. Otherwise: search, with no proof.
    """
    space, loss = region.space, objective.loss
    is_scalar = not space.shape and not region.constrained
    if isinstance(space, Finite):
        return compare_options(objective, region)
    if isinstance(space, Integers) and _can_enumerate(objective, region):
        return enumerate_integers(objective, region)
    if not isinstance(loss, TracedLoss):
        return search_line(objective, region) if is_scalar else search_globally(objective, region, tol)
    if isinstance(space, Intervals) and (charges := read_charges(objective)):
        return scan_intervals(objective, region, charges)
    is_small = math.prod(space.shape) <= MAX_DIMENSIONS
    if not (objective.is_convex(region) or (space.constraints and objective.is_convex(_tightened(region)))):
        return _without_offset(branch_and_bound if is_small else search_globally, objective, region, tol)
    if is_scalar:
        solution = solve_convex_scalar(objective, region)
    else:
        solution = _without_offset(solve_convex_vector, objective, region, tol)
    left = np.flatnonzero(~solution.certified(tol))
    if not (is_small and len(left)):
        return solution
    return solution.improved(left, _without_offset(branch_and_bound, objective.rows(left), region.rows(left), tol))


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
    found = method(objective if core is objective.loss else replace(objective, loss=core), region, tol)
    risk = found.risk + offset
    return replace(found, risk=risk, lower_bound=risk - (found.risk - found.lower_bound))

"""A loss that is a sum over the action's entries, under bounds alone, is one scalar problem for each entry."""

from dataclasses import replace

import numpy as np

from decisolve.losses.loss import TracedLoss
from decisolve.losses.separability import FACTORS, by_entry, one_entry
from decisolve.solvers.descent import solve_convex_scalar
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Reals, Region

# Each entry's search still runs the whole loss, so the work grows as the square of their number.
MAX_ENTRIES = 12


def splits_by_entry(objective: Objective, region: Region) -> bool:
    """Whether `solve_entrywise` applies."""
    is_small = region.lower[0].size <= MAX_ENTRIES
    return is_small and not region.constrained and by_entry(objective.traced.graph) is not None


def solve_entrywise(objective: Objective, region: Region) -> Solution:
    """Minimise a whole block of convex risks, one entry at a time. The order of an interval's ends is ignored."""
    loss, size = objective.traced, len(region.lower)
    space = Integers() if isinstance(region.space, Integers) else Reals()
    lower, upper = region.lower.reshape(size, -1), region.upper.reshape(size, -1)
    actions, gap = np.empty_like(lower), np.zeros(size)
    for entry, chosen in enumerate(np.eye(lower.shape[1])):
        part = TracedLoss(one_entry(loss.graph), loss.constants | {FACTORS: chosen}, ())
        found = solve_convex_scalar(replace(objective, loss=part), Region(space, lower[:, entry], upper[:, entry]))
        actions[:, entry] = found.action
        gap += found.risk - found.lower_bound
    actions = actions.reshape(region.lower.shape)
    risk, spread = objective.assess(actions, region)
    return Solution(actions, risk, risk - gap, spread, "convex loss: bracketed the zero of each entry's slope")

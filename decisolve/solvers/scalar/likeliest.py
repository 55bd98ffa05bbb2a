"""The best action of a loss that only asks whether the action equals the state: the likeliest draw."""

import numpy as np

from decisolve.losses.analysis.matching import matched_state
from decisolve.posteriors.atoms import Atoms
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Region


def choose_likeliest(objective: Objective, region: Region, tol: float) -> Solution:
    """Exact, unless a miss costs less than a match or no draw is an action. Then nothing is proven."""
    loss, shape = objective.traced, (len(region.lower), objective.count)
    draws = np.broadcast_to(loss.inputs(objective.states, objective.params)[matched_state(loss.graph) or ""], shape)
    weights = None if objective.weights is None else np.broadcast_to(objective.weights, shape)
    action, found = np.clip(0.0, region.lower, region.upper), np.zeros(len(draws), bool)
    for row, atoms in enumerate(Atoms.of_rows(draws, weights)):
        allowed = (atoms.values >= region.lower[row]) & (atoms.values <= region.upper[row])
        if isinstance(region.space, Integers):
            allowed &= atoms.values == np.floor(atoms.values)
        if allowed.any():
            action[row], found[row] = atoms.values[(atoms.probabilities * allowed).argmax()], True
    risk, spread = objective.assess(action, region)
    # NaN equals no draw.
    found &= risk < objective.risk(np.full(len(action), np.nan))
    return Solution(action, np.where(found, risk, np.inf), np.where(found, risk, -np.inf), spread, "the likeliest draw")

"""The best action of a loss that only asks whether the action equals the state: the likeliest draw."""

import numpy as np

from decisolve.losses.graph import ACTION, STATE, Graph
from decisolve.posteriors.atoms import Atoms
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Region


def matched_state(graph: Graph) -> str | None:
    """The key of a scalar state, if the loss reads states and the action only to test that the two are equal."""
    keys = {i: step.param for i, step in enumerate(graph.steps) if step.op == "input" and not step.shape}
    varying = {i for i, step in enumerate(graph.steps) if step.op == "input" and step.param.startswith((ACTION, STATE))}
    readers = [step for step in graph.steps if varying.intersection(step.args)]
    if len(readers) != 1 or readers[0].op != "eq" or not set(readers[0].args) <= varying & keys.keys():
        return None
    action, state = sorted(keys[i] for i in readers[0].args)
    return state if action == ACTION != state else None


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

"""Try every action: the options of a `Finite` space, or a small set of whole numbers."""

import numpy as np

from decisolve.arrays import Array
from decisolve.constraints.feasible import feasible_sets
from decisolve.errors import DecisionError, Unbounded
from decisolve.solvers.failures import no_finite_risk, no_minimum
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Finite, Region


def compare_options(objective: Objective, region: Region, tol: float) -> Solution:
    """The risk of every option, and how often each is best."""
    assert isinstance(region.space, Finite)
    options, size = region.space.options, len(region.lower)
    risks, deviations = np.empty((2, size, len(options)))
    least, winner = np.full((objective.size, objective.count), np.inf), np.zeros((objective.size, objective.count), int)
    for index, option in enumerate(options):
        losses = objective.losses(np.array([float(index)]))
        risk = risks[:, index] = objective.mean(losses)
        if np.isnan(risk).any():
            raise DecisionError(
                f"The loss of the option {option!r} is NaN for some draw, or both +inf and -inf. Look for a log, root "
                "or ratio outside its domain. To rule an option out, return np.inf."
            )
        if (risk == -np.inf).any():
            raise Unbounded(f"The loss of the option {option!r} is -inf for some draw. Make it finite.")
        with np.errstate(invalid="ignore"):
            deviations[:, index] = objective.mean(np.abs(losses - risk[:, None]))
        winner += (index - winner) * (losses < least)
        np.fmin(least, losses, out=least)
    if (risks.min(axis=1) == np.inf).any():
        raise Unbounded("Every option has an infinite risk. Add an option, or give a finite penalty instead of inf.")
    best, rows = _first_best(risks, np.abs(risks) + deviations), np.arange(size)
    cells = winner + len(options) * np.arange(objective.size)[:, None]
    weights = None if objective.weights is None else np.broadcast_to(objective.weights, cells.shape).ravel()
    wins = np.bincount(cells.ravel(), weights, objective.size * len(options)).reshape(objective.size, -1)
    prob_best = np.broadcast_to(wins / wins.sum(axis=1, keepdims=True), risks.shape)
    risk = risks[rows, best]
    return Solution(best.astype(float), risk, risk, deviations[rows, best], "compared every option", risks, prob_best)


def count_integers(region: Region) -> float:
    """The most whole actions between the bounds of any problem."""
    with np.errstate(over="ignore"):
        return float((region.upper - region.lower + 1).reshape(len(region.lower), -1).prod(axis=1).max())


def enumerate_integers(objective: Objective, region: Region, tol: float) -> Solution:
    """The best of all feasible whole actions. Where the loss is NaN is outside its domain."""
    actions = []
    for row, feasible in enumerate(feasible_sets(region)):
        axes = [np.arange(low, high + 1) for low, high in zip(feasible.lower, feasible.upper)]
        every = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, *region.space.shape)
        every, problem = every[feasible.contains(every)], objective.rows([row])
        risks = np.nan_to_num(problem.risks(every), nan=np.inf, posinf=np.inf, neginf=-np.inf)
        if risks.min() == np.inf:
            raise no_finite_risk(problem, every)
        if risks.min() == -np.inf:
            raise no_minimum(every[risks.argmin()])
        actions.append(every[_first_best(risks[None], np.abs(risks[None]))[0]])
    action = np.array(actions)
    risk, spread = objective.assess(action, region)
    return Solution(action, risk, risk, spread, "compared every whole action")


def _first_best(risks: Array, magnitudes: Array) -> Array:
    """The first action whose risk is the least, up to the rounding of a sum of terms of these magnitudes."""
    rows, best = np.arange(len(risks)), risks.argmin(axis=1)
    return (risks <= (risks[rows, best] + 4e-16 * magnitudes[rows, best])[:, None]).argmax(axis=1)

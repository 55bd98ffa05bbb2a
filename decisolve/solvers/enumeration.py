"""Try every action: the options of a `Finite` space, or a small set of whole numbers."""

from collections.abc import Iterator

import numpy as np

from decisolve.arrays import Array
from decisolve.constraints.feasible import feasible_sets
from decisolve.errors import DecisionError, Unbounded
from decisolve.losses.loss import PIECE
from decisolve.solvers.failures import no_finite_risk, no_minimum
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Finite, Region


def compare_options(objective: Objective, region: Region, tol: float) -> Solution:
    """The risk of every option, and how often each is best."""
    assert isinstance(region.space, Finite)
    options, size = region.space.options, len(region.lower)
    risks, shape = np.empty((size, len(options))), (objective.size, objective.count)
    least, winner = np.full(shape, np.inf), np.zeros(shape, np.min_scalar_type(len(options)))
    for index, (losses, risk) in enumerate(_each_option(objective, len(options))):
        risks[:, index] = risk
        # Indices only rise, so a maximum records the newest winner without a branch for each draw.
        np.maximum(winner, (losses < least) * winner.dtype.type(index), out=winner)
        np.fmin(least, losses, out=least)
    for index in np.flatnonzero(np.isnan(risks).any(axis=0))[:1]:
        raise DecisionError(
            f"The loss of the option {options[index]!r} is NaN for some draw, or both +inf and -inf. Look for a log, "
            "root or ratio outside its domain. To rule an option out, return np.inf."
        )
    for index in np.flatnonzero((risks == -np.inf).any(axis=0))[:1]:
        raise Unbounded(f"The loss of the option {options[index]!r} is -inf for some draw. Make it finite.")
    if (risks.min(axis=1) == np.inf).any():
        raise Unbounded("Every option has an infinite risk. Add an option, or give a finite penalty instead of inf.")
    # The gap is 0, so the spread only sizes the rounding of a sum. The least loss gives that without another pass.
    spread = np.broadcast_to(np.nan_to_num(objective.mean(np.abs(least)), posinf=0.0), size)
    best = _first_best(risks, np.abs(risks) + spread[:, None])
    weights = [None] * len(winner) if objective.weights is None else np.broadcast_to(objective.weights, shape)
    wins = np.array([np.bincount(row, weight, len(options)) for row, weight in zip(winner, weights)])
    prob_best = np.broadcast_to(wins / wins.sum(axis=1, keepdims=True), risks.shape)
    risk = risks[np.arange(size), best]
    return Solution(best.astype(float), risk, risk, spread, "compared every option", risks, prob_best)


def _each_option(objective: Objective, count: int) -> Iterator[tuple[Array, Array]]:
    """The losses and risks of each option. A single small problem computes several options at a time."""
    step = max(1, PIECE // objective.count) if objective.size == 1 else 1
    for start in range(0, count, step):
        losses = objective.losses(np.arange(start, min(start + step, count), dtype=np.float64))
        yield from zip(losses, objective.mean(losses)) if objective.size == 1 else [(losses, objective.mean(losses))]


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

"""Recognise a risk that has a minimum only in floating point: beside a pole, or where it has faded to a constant.

exp(-a) is 0 beyond 745, and so looks like a loss that is truly flat far away. Its slope shows the difference once exp
and its kin are kept from saturating.
"""

from functools import partial
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.constraints.feasible import FeasibleSet
from decisolve.losses.analysis.switches import degrees
from decisolve.losses.analysis.symmetries import WAVES
from decisolve.losses.evaluation import Backend, evaluate
from decisolve.losses.graph import ACTION
from decisolve.losses.primitives import NUMPY_OPS
from decisolve.losses.slopes import with_slopes
from decisolve.solvers.branching.boxes import Boxes
from decisolve.solvers.branching.plateau import least_risk
from decisolve.solvers.failures import no_minimum
from decisolve.solvers.objective import Objective


def _unsaturated(op: str, limit: float, x: Any) -> Any:
    return NUMPY_OPS[op](np.clip(x, -limit, limit))


def _unsaturated_pow(base: Any, exponent: Any) -> Any:
    found = np.power(base, exponent)
    return np.where((base > 1e-100) & (found == 0), 1e-100, found)


_LIMITS = {"exp": 30.0, "expm1": 30.0, "logistic": 30.0, "tanh": 15.0}
_UNSATURATED = Backend(
    np, NUMPY_OPS | {op: partial(_unsaturated, op, limit) for op, limit in _LIMITS.items()} | {"pow": _unsaturated_pow}
)

# Boxes looked into for each problem.
_MOST = 8


def refuse_pole(objective: Objective, actions: Array, risks: Array) -> None:
    """Raise Unbounded if an action lies a few roundings from where the risk falls to -inf."""
    loss = objective.traced
    if degrees(loss.graph)[loss.graph.outputs[0]] < np.inf or not (risks < 0).any():
        return
    hair = 1e-14 * (np.abs(actions) + objective.location[1].reshape(-1, *[1] * len(loss.shape)))
    steep = np.fmin(objective.risk(actions - 100 * hair), objective.risk(actions + 100 * hair)) > 0.5 * risks
    for row in np.flatnonzero(steep & (risks < 0)):
        if least_risk(objective.rows([row]), (actions - hair)[row], (actions + hair)[row]) == -np.inf:
            raise no_minimum(actions[row])


def refuse_endless_descent(
    objective: Objective, actions: Array, risks: Array, boxes: Boxes, feasible: FeasibleSet | None
) -> None:
    """Raise Unbounded if the risk is as low as `risks`, and still falling, far out in one of `boxes`."""
    loss = objective.traced
    if loss.graph.action_ops & WAVES:
        return  # A risk that repeats comes back to its least value, and is still moving there.
    outward = (boxes.hi == np.inf) * 1.0 - (boxes.lo == -np.inf)
    endless = np.flatnonzero(outward.any(axis=1))
    for box in endless[np.argsort(boxes.bound[endless])][: _MOST * len(risks)]:
        row = boxes.problem[box]
        problem, action = objective.rows([row]), actions[row].ravel()
        near = np.where(outward[box] != 0, action, np.clip(action, boxes.lo[box], boxes.hi[box]))
        size = np.abs(problem.location[0]) + problem.location[1]
        far = (near + 1e3 * (np.abs(near) + size) * outward[box]).reshape(1, *loss.shape)
        if not problem.risk(far) <= risks[row] or (feasible is not None and not feasible.contains(far)[0]):
            continue
        # Further out than this, a slope that fades as a power would underflow.
        probe = np.clip(far[0], -1e12 * size, 1e12 * size).reshape(*loss.shape, 1, 1)
        inputs = loss.inputs(problem.states, problem.params) | {ACTION: probe}
        _, *slopes = evaluate(with_slopes(loss.graph, loss.shape), inputs, 2, _UNSATURATED)
        along = sum(slope * sign for slope, sign in zip(slopes, outward[box]) if sign) + np.zeros((1, problem.count))
        if -problem.mean(along) > 1e-9 * problem.mean(np.abs(along)):
            raise no_minimum(np.where(outward[box] != 0, outward[box] * np.inf, near).reshape(loss.shape))

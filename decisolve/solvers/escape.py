"""Tell a risk that fades towards a limit without reaching it from one that is truly flat far away.

In floating point both become constant: exp(-a) is 0 beyond 745. The slope shows the difference once exp and its kin are
kept from saturating.
"""

from functools import partial
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.constraints.feasible import FeasibleSet
from decisolve.losses.evaluation import Backend, evaluate
from decisolve.losses.graph import ACTION
from decisolve.losses.primitives import NUMPY_OPS
from decisolve.losses.slopes import with_slopes
from decisolve.solvers.boxes import Boxes
from decisolve.solvers.failures import no_minimum
from decisolve.solvers.objective import Objective


def _unsaturated(op: str, limit: float, x: Any) -> Any:
    return NUMPY_OPS[op](np.clip(x, -limit, limit))


_LIMITS = {"exp": 30.0, "expm1": 30.0, "logistic": 30.0, "tanh": 15.0}
_UNSATURATED = Backend(np, NUMPY_OPS | {op: partial(_unsaturated, op, limit) for op, limit in _LIMITS.items()})

# Boxes looked into for each problem.
_MOST = 8


def refuse_endless_descent(
    objective: Objective, actions: Array, risks: Array, boxes: Boxes, feasible: FeasibleSet | None
) -> None:
    """Raise Unbounded if the risk is as low as `risks`, and still moving, far out in one of `boxes`."""
    loss = objective.traced
    outward = (boxes.hi == np.inf) * 1.0 - (boxes.lo == -np.inf)
    endless = np.flatnonzero(outward.any(axis=1))
    for box in endless[np.argsort(boxes.bound[endless])][: _MOST * len(risks)]:
        row = boxes.problem[box]
        problem, near = objective.rows([row]), np.clip(actions[row].ravel(), boxes.lo[box], boxes.hi[box])
        reach = 1e3 * (np.abs(near) + np.abs(actions[row].ravel()) + problem.location[1])
        far = (near + reach * outward[box]).reshape(1, *loss.shape)
        if not problem.risk(far) <= risks[row] or (feasible is not None and not feasible.contains(far)[0]):
            continue
        inputs = loss.inputs(problem.states, problem.params) | {ACTION: far[0][..., None, None]}
        _, *slopes = evaluate(with_slopes(loss.graph, loss.shape), inputs, 2, _UNSATURATED)
        along = sum(slope * sign for slope, sign in zip(slopes, outward[box]) if sign) + np.zeros((1, problem.count))
        if np.abs(problem.mean(along)) > 1e-9 * problem.mean(np.abs(along)):
            raise no_minimum(np.where(outward[box] != 0, outward[box] * np.inf, near).reshape(loss.shape))

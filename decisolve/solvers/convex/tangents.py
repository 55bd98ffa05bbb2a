"""What the vector solvers ask of one problem's risk at a flat action, compiled by jax."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decisolve.arrays import Array
from decisolve.constraints import FeasibleSet
from decisolve.losses.analysis.separability import FACTORS, by_entry, is_piecewise_linear
from decisolve.losses.compiling import call_compiled
from decisolve.losses.evaluation import evaluate
from decisolve.losses.graph import ACTION, Graph
from decisolve.losses.slopes import reverse_backend
from decisolve.solvers.failures import no_minimum
from decisolve.solvers.objective import Objective

# A slope beyond this stands for an infinite one, as that of a root at 0.
STEEPEST = 1e100


class Tangents:
    """The risk of a single problem with a traced loss, and its derivatives."""

    def __init__(self, objective: Objective, feasible: FeasibleSet) -> None:
        self._objective, self._shape, self._graph = objective, feasible.shape, objective.traced.graph
        self._pinned = feasible.lower == feasible.upper
        self.separable = by_entry(self._graph) is not None
        self.piecewise_linear = is_piecewise_linear(self._graph)
        self.has_kinks = objective.loss.has_kinks

    def risk(self, point: Array) -> float:
        """The risk alone."""
        return self._objective.risk_and_slope(point.reshape(self._shape))[0]

    def at(self, point: Array) -> tuple[float, Array]:
        """The risk and its slope. The risk is inf where either is not finite, since no plane touches it there."""
        risk, slope = self._objective.risk_and_slope(point.reshape(self._shape))
        if risk == -np.inf:
            raise no_minimum(point)
        slope = np.where(self._pinned, 0.0, slope.ravel())
        return (risk if risk < np.inf and np.abs(slope).max() < STEEPEST else np.inf), slope

    def by_entry(self, point: Array) -> tuple[Array, Array]:
        """Each entry's part of a separable risk, up to a constant, and its slope."""
        parts, slopes = call_compiled(_by_entry, by_entry(self._graph), *self._arguments(point))
        return parts, np.where(self._pinned, 0.0, slopes.ravel())

    def curvature(self, point: Array) -> Array:
        """The Hessian of the risk, with zeros where it does not exist."""
        if self.piecewise_linear:
            return np.zeros((len(point), len(point)))
        if self.separable:
            curvature = np.diag(call_compiled(_own_curvatures, self._graph, *self._arguments(point)).ravel())
        else:
            curvature = self._objective.curvature(point.reshape(self._shape))
        known = (np.diag(curvature) > 0) & (np.diag(curvature) < STEEPEST) & ~self._pinned
        return np.where(known & known[:, None] & np.isfinite(curvature), curvature, 0.0)

    def moments(self, point: Array) -> tuple[float, Array]:
        """The mean absolute deviation of the draws' losses, and the second moment of their slopes."""
        deviation, slopes = call_compiled(_by_draw, self._graph, *self._arguments(point))
        slopes = slopes.reshape(len(point), -1)
        moment = np.diag(np.einsum("ij,ij->i", slopes, slopes)) if self.separable else slopes @ slopes.T
        return float(deviation), np.where(self._pinned | self._pinned[:, None], 0.0, moment)

    def _arguments(self, point: Array) -> tuple[Any, ...]:
        return point.reshape(self._shape), *self._objective.padded


def _losses(graph: Graph, actions: Any, inputs: dict[str, Any], weights: Any) -> Any:
    (losses,) = evaluate(graph, {**inputs, ACTION: actions}, 1, reverse_backend(graph))
    return jnp.where(weights > 0, losses, 0.0)


def _by_entry(graph: Graph, action: Any, inputs: dict[str, Any], weights: Any) -> Any:
    def risk(factors: Any, action: Any) -> Any:
        return _losses(graph, action[..., None], {**inputs, FACTORS: factors[:, None]}, weights) @ weights

    return jax.grad(risk, argnums=(0, 1))(jnp.ones(action.size), action)


def _own_curvatures(graph: Graph, action: Any, inputs: dict[str, Any], weights: Any) -> Any:
    slope = jax.grad(lambda action: _losses(graph, action[..., None], inputs, weights) @ weights)
    return jax.grad(lambda action: slope(action).sum())(action)


def _by_draw(graph: Graph, action: Any, inputs: dict[str, Any], weights: Any) -> Any:
    # Giving each draw its own copy of the action yields all their slopes in one backward pass.
    actions = jnp.broadcast_to(action[..., None], (*action.shape, len(weights)))
    losses, backward = jax.vjp(lambda actions: _losses(graph, actions, inputs, weights), actions)
    return jnp.abs(losses - losses @ weights) @ weights, backward(jnp.sqrt(weights))[0]

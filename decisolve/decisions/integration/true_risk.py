"""The risk under a batch of distributions, integrated at any action or laid out on nodes for the solvers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from decisolve.arrays import Array, Params, take_rows
from decisolve.errors import DecisionError
from decisolve.losses.loss import Loss
from decisolve.losses.reading import read_loss
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.distributions.mesh import Mesh
from decisolve.posteriors.distributions.panels import ORDER
from decisolve.posteriors.distributions.quadrature import TOLERANCE, Integral, integrate, mesh_of
from decisolve.solvers.objective import Objective
from decisolve.spaces import Space

# The solvers do not see a tail that holds less than this share of the mass, and of the loss.
_TAIL_SHARE = 1e-14
_PANELS_AT_ONCE = 2**12


@dataclass(frozen=True)
class TrueRisk:
    """A loss with a block of distributions.

    Attributes:
        loss: The loss.
        distribution: The distributions.
        params: One number a problem.
        mesh: Panels that resolve the densities, from which every integral starts.
        whole: Whether the loss is handed integers, as it would be for draws.
        examples: (1, n) typical states of the first problem.
        tolerance: The relative error allowed to one panel.
    """

    loss: Loss
    distribution: Distribution
    params: Params
    mesh: Mesh
    whole: bool
    examples: Array
    tolerance: float = field(default=TOLERANCE, kw_only=True)

    @staticmethod
    def read(function: Any, space: Space, distribution: Distribution, params: Params, traced: bool = True) -> TrueRisk:
        """Read the loss, with typical values of the distributions as example states."""
        mesh = mesh_of(distribution)
        below = np.cumsum(mesh.weights) / (mesh.masses.sum() / mesh.size)
        places = np.searchsorted(below, np.arange(mesh.size)[:, None] + (np.arange(32) + 0.5) / 32)
        places = np.clip(places, mesh.starts[:-1, None] * ORDER, mesh.starts[1:, None] * ORDER - 1)
        examples = distribution.from_integers(mesh.nodes.ravel()[places])
        whole = distribution.discrete
        if whole:
            # Beyond this size the square of an integer would overflow.
            states = distribution.rows(mesh.owner).from_integers(mesh.nodes)
            whole = bool(((states % 1 == 0) & (np.abs(states) < 2**31)).all())
        examples = examples[:1].astype(np.int64) if whole else examples[:1]
        loss = read_loss(function, space, examples, params, traced=traced)
        if loss.is_zero_one and not distribution.discrete:
            raise DecisionError(
                "Under a continuous posterior every action misses, so a zero-one loss cannot tell them apart. "
                "Use ds.posterior_mode, or a loss that tolerates a small miss."
            )
        return TrueRisk(loss, distribution, params, mesh, whole, examples)

    @property
    def is_smooth(self) -> bool:
        """Whether the loss is known to have no kink or jump in the action."""
        return self.loss.traced and not self.loss.has_kinks

    def rows(self, rows: Array) -> Self:
        """Some of the problems, which may repeat."""
        distribution, mesh = self.distribution.rows(rows), self.mesh.rows(rows)
        return replace(self, distribution=distribution, params=self.params_of(rows), mesh=mesh)

    def integral(self, actions: Array) -> Integral:
        """The risk of one action a problem, with its error."""
        return integrate(
            self.mesh, partial(self.losses, actions), partial(self.switches, actions), tolerance=self.tolerance
        )

    def spread(self, integral: Integral) -> Array:
        """The mean absolute deviation of the loss in one of its integrals."""
        return integral.spread

    def losses(self, actions: Array, rows: Array, points: Array) -> Array:
        """The loss of each problem's action, for the problems `rows` at points (r, n) of the mesh."""
        return self.loss.values(take_rows(actions, rows)[:, None], self.states(rows, points), self.params_of(rows))

    def switches(self, actions: Array, rows: Array, points: Array) -> Array:
        """Its switches (m, r, n), in the same way."""
        return self.loss.switches(take_rows(actions, rows)[:, None], self.states(rows, points), self.params_of(rows))

    def risks(self, rows: Array, actions: Array) -> Array:
        """The risks (r, k) of several actions (r, k, *shape) for each of `rows`; inf where there is none."""
        owner, flat = np.repeat(rows, actions.shape[1]), actions.reshape((-1, *actions.shape[2:]))
        step = max(1, _PANELS_AT_ONCE * self.mesh.size // len(self.mesh.owner))
        chunks = [slice(start, start + step) for start in range(0, len(owner), step)]
        values = np.concatenate([self.rows(owner[chunk]).integral(flat[chunk]).value for chunk in chunks])
        return np.where(np.isfinite(values), values, np.inf).reshape(actions.shape[:2])

    def on_nodes(self, mesh: Mesh, reach: Array, *, thin: bool = False) -> Objective:
        """The problems as weighted draws: the nodes, or if `thin` four, of the panels that overlap `reach`."""
        mesh = mesh.within(reach)
        nodes, weights = mesh.nodes, np.maximum(mesh.weights, 0.0)
        if thin:
            nodes, weights = nodes[:, [2, 6, 9, 13]], weights.reshape(-1, 4, ORDER // 4).sum(axis=2)
        nodes, weights = mesh.table(nodes, 0.0), mesh.table(weights, 0.0)
        each = np.arange(mesh.size)
        nodes = np.where(weights > 0, nodes, nodes[each, weights.argmax(axis=1), None])
        return Objective(self.loss, self.states(each, nodes), weights / weights.sum(axis=1, keepdims=True), self.params)

    def states(self, rows: Array, points: Array) -> Array:
        """The states at points (r, n) of the mesh."""
        if not self.distribution.discrete:
            return points
        states = self.distribution.rows(rows).from_integers(points)
        return states.astype(np.int64) if self.whole else states

    def params_of(self, rows: Array) -> Params:
        """The parameters of some of the problems."""
        return {name: take_rows(values, rows) for name, values in self.params.items()}


def reach_of(mesh: Mesh, amounts: Array, share: float = _TAIL_SHARE) -> Array:
    """(problems, 2): the stretch outside which each tail holds under `share` of some amount, given for each panel."""
    table = mesh.table(amounts[:, None], 0.0)
    least = share * table.sum(axis=1, keepdims=True)
    first = (np.cumsum(table, axis=1) <= least).sum(axis=1)
    last = (np.cumsum(table[:, ::-1], axis=1) > least).sum(axis=1) - 1
    starts, some = mesh.starts[:-1], last >= first
    ends = np.c_[mesh.left[starts + first * some], mesh.right[starts + last * some]]
    return np.where(some[:, None], ends, [np.inf, -np.inf])


def defined(risks: Array) -> Array:
    """The risks, unless one is NaN."""
    if np.isnan(risks).any():
        raise DecisionError(
            "The loss is NaN at states that the posterior can take. Define it there, or use a posterior whose "
            "support lies within its domain."
        )
    return risks

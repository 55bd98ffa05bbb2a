"""Integrate an exponential loss whose risk lies so far into a tail that the loss overflows and the density underflows.

LINEX on a normal has its risk `c * sigma` standard deviations out. So the integral is taken under a carrier that has
mass there too, as in importance sampling, and the log of each state's weight is added inside the exponentials.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from decisolve.arrays import Array, take_rows
from decisolve.decisions.integration.true_risk import TrueRisk
from decisolve.losses.builder import Builder
from decisolve.losses.graph import CACHE_SIZE, STATE, Graph, state_key
from decisolve.losses.loss import TracedLoss
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.distributions.landmarks import find_landmarks
from decisolve.posteriors.distributions.quadrature import Integral, mesh_of
from decisolve.posteriors.distributions.tabulated import Tabulated

_EXPONENTIALS = frozenset({"exp", "expm1", "cosh", "sinh", "pow"})
# A positive factor can be taken inside these, to every argument.
_HOMOGENEOUS = frozenset({"add", "sub", "neg", "sum", "take", "abs", "max", "min"})
# Distances from the center, in spans.
_LADDER = np.r_[-(2.0 ** np.arange(30, -2, -0.5)), 0.0, 2.0 ** np.arange(-1.5, 30.5, 0.5)]
# A log density below this is within a rung of the ladder from underflow.
_FAR = -350.0
# So far below its top, in logs, an integrand has died away.
_FADED = 45.0


@dataclass(frozen=True)
class TiltedRisk(TrueRisk):
    """The same risk: `distribution` is the carrier, and `loss` includes the ratio of the `posterior` to it."""

    posterior: Distribution

    def rows(self, rows: Array) -> TiltedRisk:
        return replace(super().rows(rows), posterior=self.posterior.rows(rows))

    def states(self, rows: Array, points: Array) -> Any:
        with np.errstate(invalid="ignore"):
            ratio = self.posterior.rows(rows).log_density(points) - self.distribution.rows(rows).log_density(points)
        return {"state": points, "log_weight": np.fmax(ratio, -np.inf)}

    def spread(self, integral: Integral) -> Array:
        """That of the loss under the posterior, rather than of its weighted form under the carrier."""
        mesh, values = integral.panels
        with np.errstate(invalid="ignore"):
            means = np.exp(self.states(mesh.owner, mesh.nodes)["log_weight"]) * integral.value[mesh.owner, None]
            return mesh.total((mesh.weights * np.abs(values - means)).sum(axis=1))


def has_exponentials(true_risk: TrueRisk) -> bool:
    """Whether the loss has a term that tilting could help."""
    loss, posterior = true_risk.loss, true_risk.distribution
    on_integers = not posterior.discrete or posterior.on_integers() is posterior
    return isinstance(loss, TracedLoss) and bool(_weighted(loss.graph)[1].outputs) and on_integers


def tilted(true_risk: TrueRisk, actions: Array) -> TrueRisk:
    """The risk in a form that float64 can integrate near `actions`; unchanged if it has that form, or none does."""
    if not has_exponentials(true_risk):
        return true_risk
    terms, posterior = _Terms(true_risk, actions), true_risk.distribution
    with np.errstate(all="ignore"):
        wanted = terms.lie_far()
        if not wanted.any():
            return true_risk
        marks = [terms.landmarks(np.where(used, term, 0)) for term, used in enumerate(wanted)]
        # An exponential may be capped, or in a branch that is not taken out there.
        shares = np.array([terms.greatest_share(points) for points in marks])
        wanted &= (shares > 1e-14 * shares[0]) | np.isinf(shares)
        if not wanted.any():
            return true_risk
        wanted[0] = True
        tops = np.array([terms.heights(terms.each, points)[term].max(axis=1) for term, points in enumerate(marks)])

    def mixed(rows: Array, x: Array) -> Array:
        heights = terms.heights(rows, x) - tops[:, rows, None]
        return np.asarray(np.logaddexp.reduce(np.where(wanted[:, rows, None], heights, -np.inf)))

    landmarks, shape = np.hstack([posterior.landmarks(), *marks]), (posterior.size,)
    carrier = Tabulated(mixed, landmarks, posterior.lower, posterior.upper, shape, discrete=posterior.discrete)
    return TiltedRisk(terms.weighted, carrier, true_risk.params, mesh_of(carrier), False, true_risk.examples, posterior)


class _Terms:
    """The density, as term 0, and the density times each exponential in the loss at given actions."""

    def __init__(self, true_risk: TrueRisk, actions: Array) -> None:
        self.true_risk, self.actions, self.posterior = true_risk, actions, true_risk.distribution
        loss, frame = true_risk.loss, true_risk.mesh.frame
        assert isinstance(loss, TracedLoss)
        graph, self.exponents = _weighted(loss.graph)
        self.weighted, self.each = TracedLoss(graph, loss.constants, loss.shape), np.arange(self.posterior.size)
        ends = frame.first[:, None], frame.last[:, None]
        self.grid = np.clip(frame.center[:, None] + frame.span[:, None] * _LADDER, *ends)
        bounded = np.isfinite([self.posterior.lower, self.posterior.upper])[..., None]
        self.at_end = ((self.grid == np.array(ends)) & bounded).any(axis=0)

    def heights(self, rows: Array, x: Array) -> Array:
        """(terms, r, n), their logs."""
        x, actions = self._on_support(x), take_rows(self.actions, rows)[:, None]
        found = self.weighted.run(self.exponents, actions, {"state": x}, self.true_risk.params_of(rows))
        found = [np.zeros((1, *x.shape)), *(part.reshape(-1, *x.shape) for part in found)]
        return np.fmax(np.concatenate(found) + self.posterior.rows(rows).log_density(x), -np.inf)

    def lie_far(self) -> Array:
        """(terms, problems): those that still matter where the density is about to underflow, and then die away."""
        heights = self.heights(self.each, self.grid)
        heights -= heights.max(axis=2, keepdims=True)
        matters, finite = heights > -_FADED, np.pad(np.isfinite(heights), ((0, 0), (0, 0), (1, 1)))
        # A term may diverge, or the family's own log density may underflow before the term has died away.
        cut_short = matters & ~self.at_end & ~(finite[..., 2:] & finite[..., :-2])
        return (matters & (heights[0] < _FAR)).any(axis=2) & ~cut_short.any(axis=2)

    def landmarks(self, terms: Array) -> Array:
        """Points across the mass of one term for each problem."""
        own = lambda rows, x: self.heights(rows, x)[terms[rows], np.arange(len(rows))]
        lower, upper = self.posterior.lower, self.posterior.upper
        return self._on_support(find_landmarks(own, self.grid, own(self.each, self.grid), lower, upper))

    def greatest_share(self, points: Array) -> Array:
        """The greatest size of the loss times the density, over points (problems, m)."""
        log_weights = self.posterior.log_density(points) + np.log(self.true_risk.mesh.frame.span[:, None])
        states = {"state": points, "log_weight": log_weights}
        return np.abs(self.weighted.values(self.actions[:, None], states, self.true_risk.params)).max(axis=1)

    def _on_support(self, x: Array) -> Array:
        return np.round(x) if self.posterior.discrete else x


@lru_cache(CACHE_SIZE)
def _weighted(graph: Graph) -> tuple[Graph, Graph]:
    """The loss times a weight that is given by its log, and the exponents to which that log is added."""
    builder, exponents = Builder(), []
    apply, state = builder.apply, builder.input(state_key("state"), ())
    is_state = lambda step: step.op == "input" and step.param == STATE
    moved = builder.copy(graph, {index: state for index, step in enumerate(graph.steps) if is_state(step)})
    grows: list[bool] = []
    for step in graph.steps:
        from_state = [graph.on_state[i] for i in step.args]
        is_exponential = step.op in _EXPONENTIALS and from_state in ([True], [False, True])
        grows.append(is_exponential or any(grows[i] for i in step.args))

    def log_weight(root: int) -> int:
        return apply("div", builder.input(state_key("log_weight"), ()), builder.literal(root))

    def exponential(exponent: int, root: int) -> int:
        exponents.append(apply("mul", builder.literal(root), exponent))
        return apply("exp", apply("add", exponent, log_weight(root)))

    @lru_cache(None)
    def times_weight(index: int, root: int) -> int:
        """A step times that root of the weight."""
        step, weight = graph.steps[index], apply("exp", log_weight(root))
        args = [moved[i] for i in step.args]
        op = step.op if grows[index] else None
        if op in ("exp", "expm1"):
            rising = exponential(args[0], root)
            return rising if op == "exp" else apply("sub", rising, weight)
        if op in ("cosh", "sinh"):
            halves = exponential(args[0], root), exponential(apply("neg", args[0]), root)
            return apply("mul", builder.literal(0.5), apply("add" if op == "cosh" else "sub", *halves))
        if op == "pow" and not graph.on_state[step.args[0]]:
            return exponential(apply("mul", args[1], apply("log", args[0])), root)
        if op == "power" and step.param > 0:
            return apply("power", times_weight(step.args[0], root * step.param), param=step.param)
        if op in _HOMOGENEOUS:
            places = list(range(len(args)))
        elif op in ("where", "div", "mul"):
            places = {"where": [1, 2], "div": [0], "mul": [int(grows[step.args[1]])]}[op]
        else:
            return apply("mul", weight, moved[index])
        for place in places:
            args[place] = times_weight(step.args[place], root)
        return builder.add(step._replace(args=tuple(args)))

    # A long chain of steps would pass Python's limit on recursion.
    output = times_weight(graph.outputs[0], 1) if sum(grows) < 200 else moved[graph.outputs[0]]
    return builder.finish([output]), builder.finish(dict.fromkeys(exponents))

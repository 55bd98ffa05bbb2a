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
from decisolve.losses.graph import CACHE_SIZE, STATE, Builder, Graph
from decisolve.losses.loss import TracedLoss, state_key
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.distributions.landmarks import find_landmarks
from decisolve.posteriors.distributions.quadrature import Integral, mesh_of
from decisolve.posteriors.distributions.tabulated import Tabulated

_EXPONENTIALS = frozenset({"exp", "expm1", "cosh", "sinh"})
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


def tilted(true_risk: TrueRisk, actions: Array) -> TrueRisk:
    """The risk in a form that float64 can integrate near `actions`; unchanged if it has that form, or none does."""
    loss, posterior, frame = true_risk.loss, true_risk.distribution, true_risk.mesh.frame
    if not isinstance(loss, TracedLoss) or (posterior.discrete and posterior.on_integers() is not posterior):
        return true_risk
    graph, exponents = _weighted(loss.graph)
    if not exponents.outputs:
        return true_risk
    weighted = TracedLoss(graph, loss.constants, loss.shape)

    def heights(rows: Array, x: Array) -> Array:
        """(terms, r, n): the log of the density, and of the density times each exponential."""
        x = np.round(x) if posterior.discrete else x
        found = weighted.run(exponents, take_rows(actions, rows)[:, None], {"state": x}, true_risk.params_of(rows))
        found = [np.zeros((1, *x.shape)), *(part.reshape(-1, *x.shape) for part in found)]
        return np.fmax(np.concatenate(found) + posterior.rows(rows).log_density(x), -np.inf)

    each, lower, upper = np.arange(posterior.size), posterior.lower, posterior.upper
    grid = np.clip(frame.center[:, None] + frame.span[:, None] * _LADDER, frame.first[:, None], frame.last[:, None])
    with np.errstate(all="ignore"):
        values = heights(each, grid)
        matters = values > values.max(axis=2, keepdims=True) - _FADED
        # A term may diverge, or the family's own log density may underflow before the term has died away.
        goes_on = np.pad(np.isfinite(values), ((0, 0), (0, 0), (1, 1)))
        ends = (grid == np.where(lower > -np.inf, frame.first, lower)[:, None]) | (
            grid == np.where(upper < np.inf, frame.last, upper)[:, None]
        )
        fades = ~(matters & ~ends & ~(goes_on[..., 2:] & goes_on[..., :-2])).any(axis=2)
        wanted = fades & (matters & (values[0] - values[0].max(axis=1, keepdims=True) < _FAR)).any(axis=2)
        wanted[0] = False
        if not wanted.any():
            return true_risk
        wanted[0] = True
        marks, tops = [frame.distribution.landmarks()], []
        for term, used in enumerate(wanted):
            own = lambda rows, x, term=term, used=used: heights(rows, x)[term * used[rows], np.arange(len(rows))]
            marks.append(find_landmarks(own, grid, own(each, grid), lower, upper))
            tops.append(own(each, marks[-1]).max(axis=1))
    offsets = np.where(wanted, tops, np.inf)[..., None]
    mixed = lambda rows, x: np.logaddexp.reduce(
        np.where(wanted[:, rows, None], heights(rows, x) - offsets[:, rows], -np.inf)
    )
    landmarks = np.round(np.hstack(marks)) if posterior.discrete else np.hstack(marks)
    carrier = Tabulated(mixed, landmarks, lower, upper, (len(each),), discrete=posterior.discrete)
    return TiltedRisk(weighted, carrier, true_risk.params, mesh_of(carrier), False, true_risk.examples, posterior)


@lru_cache(CACHE_SIZE)
def _weighted(graph: Graph) -> tuple[Graph, Graph]:
    """The loss times a weight that is given by its log, and the exponents to which that log is added."""
    builder, exponents = Builder(), []
    apply, state = builder.apply, builder.input(state_key("state"), ())
    is_state = lambda step: step.op == "input" and step.param == STATE
    moved = builder.copy(graph, {index: state for index, step in enumerate(graph.steps) if is_state(step)})
    grows: list[bool] = []
    for step, on_state in zip(graph.steps, graph.on_state):
        grows.append(on_state and (step.op in _EXPONENTIALS or any(grows[i] for i in step.args)))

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
        if grows[index] and step.op in ("exp", "expm1"):
            rising = exponential(args[0], root)
            return rising if step.op == "exp" else apply("sub", rising, weight)
        if grows[index] and step.op in ("cosh", "sinh"):
            halves = exponential(args[0], root), exponential(apply("neg", args[0]), root)
            return apply("mul", builder.literal(0.5), apply("add" if step.op == "cosh" else "sub", *halves))
        if grows[index] and step.op == "power" and step.param > 0:
            return apply("power", times_weight(step.args[0], root * step.param), param=step.param)
        places = (
            {"where": [1, 2], "div": [0], "mul": [int(grows[step.args[-1]])]}.get(step.op) if grows[index] else None
        )
        if grows[index] and step.op in _HOMOGENEOUS:
            places = list(range(len(args)))
        if places is None:
            return apply("mul", weight, moved[index])
        for place in places:
            args[place] = times_weight(step.args[place], root)
        return builder.add(step._replace(args=tuple(args)))

    # A long chain of steps would pass Python's limit on recursion.
    output = times_weight(graph.outputs[0], 1) if sum(grows) < 200 else moved[graph.outputs[0]]
    return builder.finish([output]), builder.finish(dict.fromkeys(exponents))

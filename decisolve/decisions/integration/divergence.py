"""Tell a risk that is infinite from one that float64 cannot integrate. Only evidence raises `Unbounded`."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.decisions.integration.true_risk import TrueRisk
from decisolve.errors import DecisionError, Unbounded
from decisolve.posteriors.distributions.quadrature import Integral
from decisolve.posteriors.distributions.roots import roundest
from decisolve.solvers.objective import Objective
from decisolve.solvers.route import solve
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Region

# Distances into a tail, in spans, out to where float64 ends.
_DOUBLINGS = 2.0 ** np.arange(-20, 1000)
_FAR = 2.0**35

_POLE = (
    "The expected loss is not finite: the loss has a pole at the state {:.6g}, where the posterior has mass. Keep the "
    "divisor away from 0, or use a posterior whose support stays clear of that state."
)
_TAIL = (
    "The expected loss is not finite: far into a tail the loss grows faster than the density falls. Use a loss that "
    "grows more slowly, or a posterior with lighter or bounded tails."
)
_OUT_OF_RANGE = (
    "The expected loss seems to be finite, but float64 cannot integrate it: much of it lies beside a pole, or so far "
    "into a tail that the loss overflows or the density underflows. Write an exponential as np.exp of one expression "
    "and a density by its logarithm, or bound the posterior."
)


class Divergence(NamedTuple):
    """Whether the risk of one action a problem can be had.

    Attributes:
        fails: Where it is infinite, or cannot be integrated.
        sign: Where it is seen to be infinite, the sign of that: NaN if it has both. Elsewhere 0.
        error: What to raise, if it fails anywhere.
    """

    fails: Array
    sign: Array
    error: DecisionError | None

    @staticmethod
    def of(true_risk: TrueRisk, actions: Array, integral: Integral) -> Divergence:
        """Look for evidence at the poles that the `integral` met, and far into the tails."""
        with np.errstate(all="ignore"):
            poles, tails = _at_pole(true_risk, actions, integral.pole), _in_tail(true_risk, actions, integral.diverges)
            sign = np.sign(poles + tails)
        error: DecisionError | None = None
        if poles.any():
            error = Unbounded(_POLE.format(integral.pole[poles != 0][0]))
        elif tails.any():
            error = Unbounded(_TAIL)
        elif integral.diverges.any():
            error = DecisionError(_OUT_OF_RANGE)
        return Divergence(integral.diverges | (sign != 0), sign, error)


def lone_finite_action(
    true_risk: TrueRisk, region: Region, near: Array, poles: Array, convex: bool
) -> tuple[Solution, Array] | None:
    """The actions, if any, that cancel what diverges, as 0 does for a relative error; and their risks' errors."""
    actions = _cancelling(true_risk, region, near, poles)
    if actions is None:
        return None
    integral, whole = true_risk.integral(actions), isinstance(region.space, Integers)

    def is_wall(sign: int) -> Array:
        """Whether the risk rises on that side. Right beside the action, a pole is too faint to be seen."""
        near, far = (actions + sign * (1.0 if whole else share * true_risk.mesh.frame.span) for share in (1e-7, 1e-3))
        at_near, at_far = true_risk.integral(near), replace(true_risk.integral(far), pole=poles)
        rises = ~at_near.diverges & (at_near.value >= integral.value)
        return (near < region.lower) | (near > region.upper) | rises | (Divergence.of(true_risk, far, at_far).sign > 0)

    if region.space.shape or region.constrained or not (is_wall(-1) & is_wall(1)).all():
        raise DecisionError(
            f"The expected loss is finite at the action {np.array2string(actions[0], precision=6, threshold=6)}, but "
            "infinite or beyond float64 at others that the search needs. Keep any divisor away from 0, use a loss "
            "that grows more slowly, or bound the actions to where the risk is finite."
        )
    # A convex risk that is higher on both sides of an action is higher everywhere else.
    bound, spread = integral.value - (0 if convex else np.inf), np.maximum(integral.spread, np.abs(integral.value))
    return Solution(actions, integral.value, bound, spread, "the one action with a finite risk"), integral.error


def _cancelling(true_risk: TrueRisk, region: Region, near: Array, poles: Array) -> Array | None:
    """For each problem a round action with a finite risk, if there is one at 0, `near`, or where its pole asks."""
    frame, each = true_risk.mesh.frame, np.arange(len(poles))
    center, span = (part.reshape(-1, *(1 for _ in region.space.shape)) for part in (frame.center, frame.span))
    candidates, found = [np.zeros_like(near), near], np.full(near.shape, np.nan)
    if not np.isnan(poles).all():
        states = np.where(np.isnan(poles), frame.center, poles + 1e-12 * np.copysign(frame.span, frame.center - poles))
        beside = Objective(true_risk.loss, true_risk.states(each, states[:, None]), None, true_risk.params)
        with contextlib.suppress(DecisionError):
            candidates.append(solve(beside, region, 1e-6).action)
    for actions in candidates:
        # Far out, an action can pass the last node and so look finite.
        actions = np.where(np.abs(actions - center) < 1e3 * span, actions, 0.0)
        actions = np.clip(roundest(actions - 1e-9 * span, actions + 1e-9 * span), region.lower, region.upper)
        integral = true_risk.integral(actions)
        finite = np.isfinite(integral.value) & ~Divergence.of(true_risk, actions, integral).fails
        found[finite] = actions[finite]
    return None if np.isnan(found).any() else found


def _at_pole(true_risk: TrueRisk, actions: Array, poles: Array) -> Array:
    """An infinite risk where each halving of the distance to a pole adds as much to it as the last; else 0."""
    found, frame = np.zeros(len(poles)), true_risk.mesh.frame
    (rows,) = np.nonzero(~np.isnan(poles))
    for sign in (-1, 1) if len(rows) else ():
        distances = np.maximum(1e-12 * frame.span[rows], 1e5 * np.spacing(np.abs(poles[rows])))[:, None] * [100, 1]
        points = poles[rows, None] + sign * distances
        heights = frame.distribution.rows(rows).log_density(points)
        points = np.where(heights > -np.inf, points, frame.center[rows, None])
        losses = true_risk.losses(actions, rows, points)
        shares = np.log(np.abs(losses) * distances) + heights
        grows = (shares[:, 1] > shares[:, 0] - 0.02) & (np.abs(losses[:, 1]) > 1.01 * np.abs(losses[:, 0]))
        found[rows] += np.where(grows, losses[:, 1] * np.inf, 0.0)
    return found


def _in_tail(true_risk: TrueRisk, actions: Array, suspected: Array) -> Array:
    """Likewise for each doubling of the distance into a tail, however far out."""
    mesh, frame = true_risk.mesh, true_risk.mesh.frame
    found, distribution = np.zeros(mesh.size), frame.distribution
    for sign, end in ((-1, distribution.lower), (1, distribution.upper)):
        if not len(rows := np.flatnonzero(np.isinf(end))):
            continue
        # An exponential loss overtakes a slower tail in the end, perhaps long after the density has underflowed.
        far = np.round(frame.center + sign * frame.span * _FAR)[:, None]
        slow = rows[distribution.rows(rows).log_density(far[rows])[:, 0] > -1e-4 * _FAR]
        overflows = slow[~np.isfinite(true_risk.losses(actions, slow, far[slow])[:, 0])] if len(slow) else slow
        if not len(rows := np.union1d(rows[suspected[rows]], overflows)):
            continue
        points = frame.center[rows, None] + sign * frame.span[rows, None] * _DOUBLINGS
        usable = np.abs(points) < (2.0**52 if distribution.discrete else 1e300)
        points = np.where(usable, np.round(points) if distribution.discrete else points, frame.center[rows, None])
        heights = _continued(np.where(usable, distribution.rows(rows).log_density(points), np.nan))
        # A function of whole numbers, such as 2**x, may take for ever where a float would overflow.
        if true_risk.whole:
            usable &= np.abs(points) < 2**20 + 8 * np.abs(points[:, :21]).max(axis=1, keepdims=True)
        losses = true_risk.losses(actions, rows, np.where(usable, points, frame.center[rows, None]))
        sizes = np.where(usable, np.log(np.abs(losses)), np.nan)
        shares = _continued(sizes) + heights + np.log(_DOUBLINGS)
        last = np.where(np.isfinite(shares), np.arange(len(_DOUBLINGS)), 8).max(axis=1)
        each, largest = np.arange(len(rows)), np.where(np.isfinite(sizes), sizes, -np.inf).argmax(axis=1)
        rising = shares[each, last] > shares[each, last - 8] - 5e-4 - 1e-9 * np.abs(heights[each, last])
        found[rows] += np.where(rising, losses[each, largest] * np.inf, 0.0)
    return found


def _continued(logs: Array) -> Array:
    """Logs at doubling distances, carried on past the last finite one as a power, an exponential or a Gaussian."""
    places = np.arange(logs.shape[1])
    last = np.where(np.isfinite(logs), places, 2).max(axis=1, keepdims=True).clip(min=2)
    known = np.take_along_axis(logs, last + np.array([-2, -1, 0]), axis=1)
    before, step = np.hsplit(np.diff(known, axis=1), 2)
    ratio = 2.0 ** np.round(np.log2(np.fmax(step / before, 1.0)))
    further = known[:, 2:] + np.cumsum(np.where(places > last, step * ratio ** (places - last), 0.0), axis=1)
    return np.where(places > last, further, logs)

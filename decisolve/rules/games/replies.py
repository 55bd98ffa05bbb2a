"""Bayes rules for a sequence of nearby priors, each found by Newton steps from the last."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from decisolve.arrays import Array
from decisolve.rules.games.table import Table
from decisolve.spaces import Region

_MAX_STEPS = 12


@dataclass(frozen=True)
class Expansion:
    """The loss to second order around flat `actions` (points, d), times the probability of each point.

    `losses` is (points, thetas), `slopes` (points, d, thetas) and `bends` (points, d, d, thetas).
    """

    actions: Array
    losses: Array
    slopes: Array
    bends: Array


@dataclass(frozen=True)
class Reply:
    """A Bayes rule, its risk at each theta, and `root`: the Bayes risk has Hessian `-root.T @ root` in the prior."""

    actions: Array
    risks: Array
    root: Array
    expansion: Expansion | Array


class Replies:
    """The Bayes rules of one table. Callers silence NumPy's floating-point warnings."""

    def __init__(self, table: Table) -> None:
        self.table, self.shape = table, table.scorer.space.shape
        region = Region.of(table.scorer.space, 1)
        self.lower, self.upper = region.lower.reshape(1, -1), region.upper.reshape(1, -1)
        self.bounded = np.isfinite([self.lower, self.upper]).any()

    def is_curved(self, actions: Array, prior: Array, spread: float) -> bool:
        """Whether the posterior risk bends upwards, for most of the data."""
        near, marginal = self.expand(actions), self.table.probabilities @ prior
        steep = (np.abs(near.slopes) @ prior).sum(axis=1) ** 2 / (marginal * spread)
        return bool(marginal @ (np.einsum("yii->y", near.bends @ prior) > 1e-4 * steep) > 0.5)

    def __call__(self, prior: Array, start: Expansion | Array, accuracy: float) -> Reply:
        """The Bayes rule for `prior`, from an earlier rule; near enough that its risks are within `accuracy`."""
        near = start if isinstance(start, Expansion) else self.expand(start)
        probabilities = self.table.probabilities
        marginal = probabilities @ prior + 1e-300
        last, last_risk, step = near.actions, near.losses @ prior, self._step(near, prior)[0]
        actions = last + np.where(np.isfinite(step), step, 0.0)
        for attempt in range(_MAX_STEPS + 1):
            if attempt == _MAX_STEPS:
                actions = self.table.reply(prior)[0].reshape(actions.shape)
            near = self.expand(actions)
            risk, (step, half, gain) = near.losses @ prior, self._step(near, prior)
            worse = ~(risk - last_risk <= 1e-13 * np.abs(last_risk) + accuracy * marginal) | ~np.isfinite(gain)
            if attempt == _MAX_STEPS or (not worse.any() and ((gain / marginal) @ probabilities).max() <= accuracy):
                break
            last, last_risk = np.where(worse[:, None], last, actions), np.where(worse, last_risk, risk)
            actions = np.where(worse[:, None], last + (actions - last) / 4, actions + step)
        risks = near.losses.sum(axis=0) + step.ravel() @ near.slopes.reshape(step.size, -1) - self.table.offsets
        root = half * near.slopes if step.shape[1] == 1 else half @ near.slopes
        return Reply((actions + step).reshape(-1, *self.shape), risks, root.reshape(step.size, -1), near)

    def expand(self, actions: Array) -> Expansion:
        """The expansion around one action at each point."""
        loss, probabilities, size = self.table.scorer.loss, self.table.probabilities, math.prod(self.shape)
        actions, (points, count) = actions.reshape(-1, size), probabilities.shape
        if loss.traced:
            parts = loss.derivatives(actions.reshape(-1, 1, *self.shape), self.table.thetas.shared, {}, 2)
        else:
            parts = self._differences(actions[:, 0])
        parts = [part.reshape(points, count, -1).transpose(0, 2, 1) * probabilities[:, None] for part in parts]
        if np.isnan(parts[1].sum() + parts[0].sum()):
            parts = [np.where(probabilities[:, None] > 0, part, 0.0) for part in parts]
        return Expansion(actions, parts[0][:, 0], parts[1], parts[2].reshape(points, size, size, count))

    def _step(self, near: Expansion, prior: Array) -> tuple[Array, Array, Array]:
        """The Newton step at each point, a root of the inverse curvature, and twice the risk that the step saves."""
        points, size, count = near.slopes.shape
        slope = (near.slopes.reshape(-1, count) @ prior).reshape(points, size)
        bend = (near.bends.reshape(-1, count) @ prior).reshape(points, size, size)
        if self.bounded:
            held = ((near.actions <= self.lower) & (slope > 0)) | ((near.actions >= self.upper) & (slope < 0))
            bend = np.where(held[:, :, None] | held[:, None, :], 0.0, bend)
        half = _inverse_root(bend)
        pull = (half * slope[:, None]).sum(axis=2)
        step = -(half * pull[:, :, None]).sum(axis=1)
        if self.bounded:
            step = np.clip(near.actions + step, self.lower, self.upper) - near.actions
        return step, half, (pull**2).sum(axis=1)

    def _differences(self, actions: Array) -> list[Array]:
        """Central differences for a black box, taken just inside any bound."""
        width = np.ptp(actions) or abs(actions[0]) or 1.0
        room = np.minimum(actions - self.lower[0], self.upper[0] - actions)
        step = 2e-5 * np.where(room > 0, np.minimum(width, 10 * room), width)
        centre = np.clip(actions, self.lower[0] + step, self.upper[0] - step)
        left, middle, right = (self.table.scorer.table(centre + side * step, self.table.thetas) for side in (-1, 0, 1))
        step, back = step[:, None], (actions - centre)[:, None]
        slope, bend = (right - left) / (2 * step), (right - 2 * middle + left) / step**2
        return [middle + back * (slope + back * bend / 2), slope + back * bend, bend]


def _inverse_root(bends: Array) -> Array:
    """Matrices `half` whose `half.T @ half` invert `bends` in the directions in which they are not flat."""
    if bends.shape[1] == 1:
        return np.where(bends == 0, 0.0, 1 / np.sqrt(np.abs(bends)))
    unit = np.sqrt(np.abs(np.einsum("yii->yi", bends)))
    unit = np.where(unit > 0, unit, 1.0)[:, None, :]
    values, vectors = np.linalg.eigh(np.nan_to_num(bends / unit / unit.transpose(0, 2, 1), posinf=0.0, neginf=0.0))
    inverse = np.where(np.abs(values) > 1e-12, 1 / np.sqrt(np.abs(values)), 0.0)
    return inverse[:, :, None] * vectors.transpose(0, 2, 1) / unit

"""The risk of one problem at many actions, and the window of actions that is worth a look."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.constraints.feasible import FeasibleSet, feasible_set
from decisolve.decisions.decision import Decision
from decisolve.decisions.posterior_risk import block_risks, posterior_risk
from decisolve.decisions.problems import Problems
from decisolve.decisions.sets.estimates import credible_interval
from decisolve.errors import DecisionError
from decisolve.posteriors.reading import as_posterior
from decisolve.spaces import Integers, Intervals, Region, Simplex, Space

# Distances from the optimum at which the risk is tried. The action's units are not known, so they span all likely ones.
_LADDER = 2.0 ** np.arange(-44, 48)


def dimensions(space: Space) -> int:
    """How many numbers are free in an action. The last share of a simplex follows from the others."""
    return math.prod(space.shape) - isinstance(space, Simplex)


@dataclass(frozen=True)
class Landscape:
    """A solved problem. Its points are (count, dimensions) arrays of the free numbers of actions."""

    loss: Callable[..., Any]
    posterior: Any
    space: Space
    params: Mapping[str, Any] | None
    decision: Decision

    @property
    def optimum(self) -> Array:
        """The point of the Bayes action."""
        return np.ravel(self.decision.action)[: dimensions(self.space)].astype(float)

    def risks(self, points: Array) -> Array:
        """The risk at each point; NaN where the action is not allowed, or has no finite risk."""
        if isinstance(self.space, Simplex):
            points = np.column_stack([points, self.space.total - points.sum(axis=1)])
            points[np.abs(points) < 1e-12 * self.space.total] = 0
        actions, risks = points.reshape(-1, *self.space.shape), np.full(len(points), np.nan)
        allowed = self._feasible.contains(actions)
        if isinstance(self.space, Intervals):
            allowed &= points[:, 0] <= points[:, 1]
        risks[allowed] = self._risks(actions[allowed]) if allowed.any() else []
        return np.where(np.isfinite(risks), risks, np.nan)

    def window(self) -> Array:
        """The (dimensions, 2) limits within which the risk stays about one spread of the loss above its least."""
        lower, upper = (np.ravel(side)[: len(self.optimum)] for side in self._feasible.box())
        if isinstance(self.space, Simplex):
            return np.column_stack([lower, upper])
        reach = np.array([[self._reach(axis, sign) for sign in (-1, 1)] for axis in range(len(self.optimum))])
        # Room is left on a side where the search was stopped at once, as by a constraint.
        reach = np.maximum(reach, reach.max(axis=1, keepdims=True) / 4)
        reach = np.maximum(reach, 3) if isinstance(self.space, Integers) else np.where(reach > 0, reach, 1.0)
        bounds = np.column_stack([lower, upper])
        limits = np.clip(self.optimum[:, None] + reach * [-1, 1], bounds[:, :1], bounds[:, 1:])
        if isinstance(self.space, Intervals):
            limits[0, 1], limits[1, 0] = min(limits[:, 1]), max(limits[:, 0])
        return np.where(np.diff(limits) >= np.diff(bounds) / 4, bounds, limits)

    def _reach(self, axis: int, sign: int) -> float:
        """How far to look along one axis: past the last good action, or to where the risk levels off."""
        start = self.optimum[axis]
        steps = _LADDER[1e6 * max(abs(start), np.ptp(self._states), 1.0) >= _LADDER]
        # Rival optima tend to lie among the states, where the ladder alone could step over them.
        steps = np.append(steps, sign * (self._states - start))
        for _ in range(2):
            steps = np.unique(np.ceil(steps) if isinstance(self.space, Integers) else steps)
            steps = steps[steps > 0]
            points = self.optimum + sign * np.outer(steps, np.eye(len(self.optimum))[axis])
            rises = self.risks(points) - self.decision.risk
            if not (rises > 0).any():
                return 0.0
            good = np.flatnonzero(rises < min(self._spread, 0.98 * np.nanmax(rises)))
            reach = steps[min(good[-1] + 1, len(steps) - 1) if len(good) else 0]
            steps = np.linspace(reach / 2, reach, 9)
        return 1.1 * float(reach)

    @cached_property
    def _feasible(self) -> FeasibleSet:
        return feasible_set(Region.of(self.space, 1))

    @cached_property
    def _states(self) -> Array:
        """Points across the bulk of a univariate posterior, if the optimum lies there too."""
        with contextlib.suppress(DecisionError):
            lower, upper = map(float, credible_interval(self.posterior, 0.99, kind="equal_tailed"))
            if lower <= self.optimum[0] <= upper:
                return np.linspace(lower, upper, 33)
        return self.optimum[:1]

    @cached_property
    def _spread(self) -> float:
        loss, risk = self.loss, self.decision.risk
        deviation = lambda action, state, **params: abs(loss(action, state, **params) - risk)
        spread = posterior_risk(deviation, self.posterior, self.decision.action, params=self.params)
        return spread if spread > 1e-9 * abs(risk) else abs(risk) or 1.0

    def _risks(self, actions: Array) -> Array:
        each = {"action": np.arange(len(actions))}
        problems = Problems.line_up(as_posterior(self.posterior), self.space, self.params, each)[0]
        try:
            return np.concatenate(block_risks(self.loss, problems, actions))
        except DecisionError:
            # The problem has been solved, so the fault lies with some of these actions, such as a divergent integral.
            halves = np.array_split(actions, 2)
            return np.concatenate([self._risks(half) for half in halves]) if len(actions) > 1 else np.array([np.nan])

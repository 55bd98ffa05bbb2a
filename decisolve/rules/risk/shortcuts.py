"""Fewer solves of a costly rule while its risk is summed or integrated. Each lasts for one call."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import chebyshev

from decisolve.arrays import Array
from decisolve.rules.bayes.policies import cost_of
from decisolve.rules.bayes.priors import Impossible
from decisolve.rules.model.choices import Choice, Policy

_NODES = chebyshev.chebpts2(18)
_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
_CHECKS = 6
# An action is found less sharply for a kinked loss or a black box, and no polynomial should follow that noise.
_TOL, _ROUGH_TOL = 2e-9, 4e-7


class Remembering:
    """A policy that is solved once at each point."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.cost = policy, cost_of(policy)
        self._rows: dict[bytes, int] = {}
        self._choices: list[Choice] = []

    def __call__(self, points: Array) -> Choice:
        keys = [point.tobytes() for point in points]
        new = {key: row for row, key in enumerate(keys) if key not in self._rows}
        if new:
            self._choices = [Choice.join([*self._choices, self.policy(points[list(new.values())])])]
            self._rows.update(zip(new, range(len(self._rows), len(self._rows) + len(new))))
        return self._choices[0].rows([self._rows[key] for key in keys])


class Fitting:
    """A pure policy of one number, read off polynomials on the stretches where they are seen to match it.

    The match is relative to how far the action moves over `step`, the scale of the data.
    """

    def __init__(self, policy: Policy, shape: tuple[int, ...], step: float, rough: bool) -> None:
        self.policy, self.cost, self.shape, self.step = Remembering(policy), cost_of(policy), shape, step
        self.tol = _ROUGH_TOL if rough else _TOL
        self._fits: list[tuple[float, float, Array]] = []

    def __call__(self, points: Array) -> Choice:
        y, which = np.unique(points[:, 0], return_inverse=True)
        actions, known = np.empty((len(y), int(np.prod(self.shape)))), np.zeros(len(y), bool)

        def read(fits: list[tuple[float, float, Array]]) -> None:
            for low, high, coefficients in fits:
                at = slice(np.searchsorted(y, low), np.searchsorted(y, high, side="right"))
                if at.stop > at.start:
                    actions[at], known[at] = _value(y[at], low, high, coefficients), True

        read(self._fits)
        runs = [y[~known]]
        # A fit costs about as much as two dozen points, so a short run is solved point by point.
        while runs := [run for run in runs if len(run) > 2 * (len(_NODES) + _CHECKS)]:
            fits = self._fit(runs)
            read([fit for fit in fits if fit])
            self._fits += [fit for fit in fits if fit]
            runs = [half for run, fit in zip(runs, fits) if not fit for half in np.array_split(run, 2)]
        if not known.all():
            actions[~known] = self.policy(y[~known, None]).actions.reshape((~known).sum(), -1)
        return Choice.pure(actions[which].reshape(-1, *self.shape))

    def _fit(self, runs: list[Array]) -> list[tuple[float, float, Array] | None]:
        checks = np.array([run[len(run) * np.arange(1, 2 * _CHECKS, 2) // (2 * _CHECKS)] for run in runs])
        lows, highs = (np.array([run[end] for run in runs])[:, None] for end in (0, -1))
        points = np.hstack([np.clip((lows + highs) / 2 + (highs - lows) / 2 * _NODES, lows, highs), checks])
        try:
            values = self.policy(points.reshape(-1, 1)).actions.reshape(*points.shape, -1)
        except Impossible:
            return [None] * len(runs)
        fits: list[tuple[float, float, Array] | None] = []
        for low, high, places, found in zip(lows[:, 0], highs[:, 0], checks, values):
            coefficients = _COEFFICIENTS @ found[: len(_NODES)]
            errors = np.vstack([coefficients[-3:], _value(places, low, high, coefficients) - found[len(_NODES) :]])
            allowed = (
                self.tol * np.ptp(found, axis=0) * min(1.0, self.step / (high - low)) + 1e-14 * np.abs(found).max()
            )
            fits.append((low, high, coefficients) if (np.abs(errors) <= allowed).all() else None)
        return fits


def _value(y: Array, low: float, high: float, coefficients: Array) -> Array:
    return chebyshev.chebval((2 * y - low - high) / (high - low), coefficients).T

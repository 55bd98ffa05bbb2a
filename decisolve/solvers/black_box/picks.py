"""A few draws that stand for all those of each problem: quantiles of their anchors, and the extremes of each entry."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array, leaves, map_states
from decisolve.solvers.objective import Objective

# The draws that are sorted to find the quantiles, and the entries of a state whose extremes join them.
SORTED = 4096
MAX_ENTRIES = 8
# One share of the weight in each of SORTED equal parts. Steps of the golden ratio fall in with no period of the draws.
_SHARES = (np.arange(SORTED) + np.arange(SORTED) * 0.6180339887498949 % 1) / SORTED


class Picks(NamedTuple):
    """The problems on their few draws, the places and anchors of those, and the weight between each two."""

    objective: Objective
    places: Array
    anchors: Array
    between: Array

    def rows(self, rows: Array) -> Picks:
        return Picks(self.objective.rows(rows), self.places[rows], self.anchors[rows], self.between)


class Quantiles:
    """The draws of `size` problems, evenly thinned by weight and sorted by their anchors."""

    def __init__(self, objective: Objective, size: int) -> None:
        self._objective, self._rows, count = objective, np.arange(size)[:, None], objective.count
        self._live = None if objective.weights is None else objective.weights > 0
        anchors = objective.anchors()
        self._anchors = np.zeros((1, count)) if anchors is None else np.asarray(anchors, float)
        if objective.weights is not None:
            totals = np.cumsum(objective.weights, axis=1)
            thinned = np.array([np.searchsorted(total, _SHARES * total[-1], side="right") for total in totals])
        else:
            thinned = (np.arange(count) if count <= SORTED else (_SHARES * count).astype(int))[None]
        self._order = self._take(thinned, self._take(self._anchors, thinned).argsort(axis=1))
        self._order[:, [0, -1]] = self._extremes(self._anchors)
        self._outliers = self._find_outliers()

    def anchors(self, levels: list[float]) -> Array:
        """The (problems, levels) quantiles."""
        return self._take(self._anchors, self._at(np.array(levels)))

    def pick(self, count: int) -> Picks:
        """About `count` draws of each problem, closer together in the tails."""
        objective = self._objective
        if objective.count <= count:
            anchors = np.where(True if self._live is None else self._live, self._anchors, self.anchors([0.5]))
            places = np.broadcast_to(np.arange(objective.count), anchors.shape)
            return Picks(objective, places, anchors, np.zeros(objective.count - 1))
        levels = (1 - np.cos(np.linspace(0, np.pi, count))) / 2 if count > 1 else np.array([0.5])
        chosen, shares = np.hstack([self._at(levels), *self._outliers]), np.diff(levels)
        # An outlier may stand for rare draws of another kind. It adds to the error of a risk, but not to the risk.
        extra = np.ones(2 * len(self._outliers))
        weights = np.append(np.convolve(shares, [0.5, 0.5]) if count > 1 else 1.0, 1e-300 * extra)[None]
        states = map_states(lambda leaf: self._take(leaf, chosen), objective.states)
        few = replace(objective, states=states, weights=weights)
        own = 1 / objective.count if objective.weights is None else self._take(objective.weights, chosen).max()
        return Picks(few, chosen, self._take(self._anchors, chosen), np.append(shares, (0.5 / count + 2 * own) * extra))

    def _at(self, levels: Array) -> Array:
        return self._order[:, np.round(levels * (self._order.shape[1] - 1)).astype(int)]

    def _find_outliers(self) -> list[Array]:
        """The extremes of the entries whose range is widest beside their deviation, as that of a rare flag is."""
        numeric = [leaf for leaf in leaves(self._objective.states) if leaf.dtype.kind in "biuf"]
        entries = [entry for leaf in numeric for entry in np.moveaxis(leaf.reshape(*leaf.shape[:2], -1), 2, 0)]
        if len(entries) > MAX_ENTRIES:
            entries.sort(key=lambda entry: np.abs(entry - entry.mean()).mean() / np.ptp(1.0 * entry).clip(1e-300) or 1)
        return [self._extremes(entry) for entry in entries[:MAX_ENTRIES] if len(entries) > 1]

    def _extremes(self, values: Array) -> Array:
        masked = lambda fill: values if self._live is None else np.where(self._live, values, fill)
        found = np.column_stack([masked(np.inf).argmin(axis=1), masked(-np.inf).argmax(axis=1)])
        return np.broadcast_to(found, (len(self._rows), 2))

    def _take(self, array: Array, columns: Array) -> Array:
        return np.asarray(array)[self._rows % len(array), columns]

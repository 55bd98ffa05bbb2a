"""Cells of actions, the groups of draws that each is still looking at, and how a cell is cut.

Unlike the boxes of branch and bound, neighbouring cells share their corners, so that one risk serves them all.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.solvers.branching.boxes import TINY
from decisolve.solvers.chords.trials import Trials


class Cells(NamedTuple):
    """The last axis of each field has one entry a cell.

    Attributes:
        problem: The problem that it belongs to.
        lo: (sides, cells); likewise `hi`.
        risks: (2 ** sides, cells), at the corners.
        bend: (sides, cells), a bound on the second derivatives of the settled groups' part of the risk.
        floor: The least that this part can be.
        full_bend: Like `bend`, for the whole risk; inf unless that is smooth.
        bound: No action in the cell has a lower risk.
    """

    problem: Array
    lo: Array
    hi: Array
    risks: Array
    bend: Array
    floor: Array
    full_bend: Array
    bound: Array

    @staticmethod
    def of_grid(edges: Array) -> Cells:
        """The cells between (sides, edges, problems) edges, of which nothing is known yet."""
        lo, hi, real = _between(edges)
        nothing = np.zeros((len(edges) + 1, real.sum()))
        problem = np.nonzero(real)[1]
        return Cells(problem, lo, hi, nothing[:0], nothing[1:], nothing[0], nothing[1:] + np.inf, nothing[0] - np.inf)

    def pick(self, which: Array) -> Cells:
        return Cells(*(field.compress(which, -1) if which.dtype == bool else field.take(which, -1) for field in self))

    def corners(self) -> Array:
        """(sides, 2 ** sides, cells)."""
        return _points(np.stack([self.lo, self.hi], axis=1))


class Pairs(NamedTuple):
    """The groups that are not settled in each cell, and how far the bend of each was in doubt when last bounded."""

    cell: Array
    group: Array
    doubt: Array

    @staticmethod
    def of(cells: Array, groups: Array, mass: Array) -> Pairs:
        """Each cell with those in its row of `groups` that have weight."""
        rows, places = np.nonzero(mass[groups])
        return Pairs(cells[rows], groups[rows, places], np.full(len(rows), np.inf))

    def pick(self, which: Array) -> Pairs:
        return Pairs(*(field[which] for field in self))


def least_between(risks: Array, sags: Array) -> Array:
    """The least of a function with these values at the corners, which sags by at most `sags * t * (1 - t)` a side.

    NaN unless all of those are finite.
    """
    for sag in sags:
        first, second = risks[: len(risks) // 2], risks[len(risks) // 2 :]
        share = np.fmin(np.fmax(0.5 - 0.5 * (second - first) / sag, 0.0), 1.0)
        risks = (1 - share) * (first - sag * share) + share * second
    return np.where(np.isfinite(risks[0]), risks[0], np.nan)


def cut(cells: Cells, pairs: Pairs, edges: Array, trials: Trials) -> tuple[Cells, Pairs]:
    """Cut each cell along (sides, edges, cells) edges, which run from its `lo` to its `hi` and may repeat.

    Parts that the bend of their whole already shows to be no better than the best action are left out.
    """
    (_, is_old, corners), points = _layout(*edges.shape[:2]), _points(edges)
    risks, new = np.empty(points.shape[1:]), points[:, ~is_old]
    risks[is_old] = cells.risks
    found = trials.risks_at(np.tile(cells.problem, new.shape[1]), new.reshape(len(new), -1))
    risks[~is_old] = found.reshape(new.shape[1:])

    lo, hi, real = _between(edges)
    part, parent = np.nonzero(real)
    parts = cells.pick(parent)._replace(lo=lo, hi=hi, risks=risks[corners[:, part], parent])
    if np.isfinite(cells.full_bend).any():
        least = least_between(parts.risks, 0.5 * np.maximum(parts.full_bend, 0.0) * (hi - lo) ** 2)
        real[part, parent] = needed = ~(least >= trials.risk[parts.problem])
        parts = parts._replace(bound=np.fmax(parts.bound, least)).pick(needed)
    part, pair = np.nonzero(real[:, pairs.cell])
    numbers = np.cumsum(real).reshape(real.shape) - 1
    return parts, Pairs(numbers[part, pairs.cell[pair]], pairs.group[pair], pairs.doubt[pair])


@lru_cache(128)
def _layout(sides: int, edges: int) -> tuple[Array, Array, Array]:
    """A grid's points as (sides, points) edge numbers; which are outermost corners; and which are each cell's."""
    steps = np.indices([edges] * sides).reshape(sides, -1)
    corners = np.flatnonzero((steps <= 1).all(axis=0))[:, None] + np.flatnonzero((steps < edges - 1).all(axis=0))
    return steps, (steps % (edges - 1) == 0).all(axis=0), corners


def _points(edges: Array) -> Array:
    """The (sides, points, grids) points of the grids with (sides, edges, grids) edges."""
    return edges[np.arange(len(edges))[:, None], _layout(*edges.shape[:2])[0]]


def _between(edges: Array) -> tuple[Array, Array, Array]:
    """The two ends of the real cells, and which of the (cells, grids) those are: repeated edges make empty ones."""
    is_real = np.diff(edges, axis=1) > TINY
    is_real[:, 0] |= edges[:, 0] == edges[:, -1]
    real = np.logical_and.reduce(_points(is_real))
    return _points(edges[:, :-1])[:, real], _points(edges[:, 1:])[:, real], real

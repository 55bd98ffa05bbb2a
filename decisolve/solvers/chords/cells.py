"""Cells of actions, the groups of draws that each is still looking at, and how a cell is cut.

Unlike the boxes of branch and bound, neighbouring cells share their corners, so that one risk serves them all.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.solvers.branching.boxes import TINY

# From (points,) problems and (sides, points) actions to their risks.
Risks = Callable[[Array, Array], Array]


class Cells(NamedTuple):
    """The last axis of each field has one entry a cell.

    Attributes:
        problem: The problem that it belongs to.
        lo: (sides, cells); likewise `hi`.
        risks: (2 ** sides, cells), at the corners.
        bend: (sides, cells), a bound on the second derivatives of the settled groups' part of the risk.
        floor: The least that this part can be.
        bound: No action in the cell has a lower risk.
    """

    problem: Array
    lo: Array
    hi: Array
    risks: Array
    bend: Array
    floor: Array
    bound: Array

    @staticmethod
    def of_grid(edges: Array) -> Cells:
        """The cells between (sides, edges, problems) edges, of which nothing is known yet."""
        lo, hi, real = _between(edges)
        nothing = np.zeros((len(edges) + 1, real.sum()))
        return Cells(np.nonzero(real)[1], lo, hi, nothing[:0], nothing[1:], nothing[0], nothing[0] - np.inf)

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


def cut(cells: Cells, pairs: Pairs, edges: Array, risks_at: Risks) -> tuple[Cells, Pairs]:
    """Cut each cell along (sides, edges, cells) edges, which run from its `lo` to its `hi` and may repeat."""
    (_, is_old, corners), points = _layout(*edges.shape[:2]), _points(edges)
    risks, new = np.empty(points.shape[1:]), points[:, ~is_old]
    risks[is_old] = cells.risks
    risks[~is_old] = risks_at(np.tile(cells.problem, new.shape[1]), new.reshape(len(new), -1)).reshape(new.shape[1:])

    lo, hi, real = _between(edges)
    part, parent = np.nonzero(real)
    parts = cells.pick(parent)._replace(lo=lo, hi=hi, risks=risks[corners[:, part], parent])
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

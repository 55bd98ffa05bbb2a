"""A lower bound on the risk in a cell of actions, from the risks at its corners.

Along an edge, a function whose second derivative is at most M lies above its chord less M/2 (a - lo)(hi - a). M need
not be tight, so it comes from interval arithmetic on groups of draws. Across a kink, the range of the slope limits the
sag in the same way. A group that has a jump in the cell is taken out of the corners' risks and counted at its least
loss instead. Groups that are smooth in a cell are soon settled; the rest are looked at more closely when it is cut.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.analysis.ranges import Range, either, step_ranges
from decisolve.losses.analysis.ridges import has_only_ridges
from decisolve.losses.analysis.switches import switches
from decisolve.losses.graph import ACTION, Graph
from decisolve.losses.slopes import with_bends
from decisolve.solvers.chords.cells import Cells, Pairs
from decisolve.solvers.chords.groups import Groups
from decisolve.solvers.objective import Objective

# Ranges taken at a time, so that those of every step stay in the cache.
_PIECE = 2**13


class Bounded(NamedTuple):
    """Cells with their bounds, the pairs to look at once they are cut, and the slack that each side accounts for."""

    cells: Cells
    pairs: Pairs
    slack: Array

    def pick(self, which: Array) -> "Bounded":
        pairs = self.pairs.pick(which[self.pairs.cell])
        pairs = pairs._replace(cell=(np.cumsum(which) - 1)[pairs.cell])
        return Bounded(self.cells.pick(which), pairs, self.slack[:, which])


class Bounder:
    """Bounds the cells of a few problems."""

    def __init__(self, objective: Objective, size: int) -> None:
        self.loss, self.groups = objective.traced, Groups(objective, size)
        self.only_ridges = self.loss.has_kinks and has_only_ridges(self.loss.graph, self.groups.inputs)
        self.switches_move = any(switches(self.loss.graph).on_state)

    def first_pairs(self, cells: Cells) -> Pairs:
        return Pairs.of(np.arange(len(cells.problem)), self.groups.roots[cells.problem], self.groups.mass)

    def least_risks(self, cells: Cells) -> Array:
        """A rough bound on each cell, which needs no corners and holds in one without end."""
        pairs = self.first_pairs(cells)
        least = self._loss_ranges(cells, pairs, cells.lo[:, None], cells.hi[:, None])[0, 0]
        return np.fmax(np.bincount(pairs.cell, self.groups.mass[pairs.group] * least, len(cells.problem)), -np.inf)

    def bound(self, cells: Cells, pairs: Pairs, target: Array) -> Bounded:
        """Bound each cell, settle the groups that need no closer look, and divide those that keep it from `target`."""
        count, width, mass = len(cells.problem), cells.hi - cells.lo, self.groups.mass[pairs.group]

        def total(which: Array, rows: Array) -> Array:
            return np.array([np.bincount(pairs.cell[which], row, count) for row in mass[which] * rows])

        least, most, turn, low, high = self._derivative_ranges(cells, pairs)
        smooth, own_width = np.isfinite(high).all(axis=0), width[:, pairs.cell]
        sags = np.where(np.isfinite(high), 0.5 * high * own_width, turn) * own_width
        # Beside a cusp the derivatives are finite, but bound the loss worse than its range does.
        curved = (np.maximum(sags, 0.0).sum(axis=0) <= 4 * (most - least)) & np.isfinite(sags).all(axis=0)
        curved &= np.isfinite(cells.risks.sum(axis=0))[pairs.cell]
        sag = np.maximum(0.5 * cells.bend * width**2 + total(curved, sags[:, curved]), 0.0)
        risks, slack, blur = cells.risks, sag / 4, np.zeros(len(mass))
        if (rough := ~(smooth & curved)).any():
            corners = cells.corners()
            at_least, at_most = self._loss_ranges(cells, pairs.pick(rough), corners, corners)
            excess = total(~curved, at_most[:, ~curved[rough]] - least[~curved])
            # A vast penalty cancels here, and leaves its rounding behind.
            risks, slack = risks - excess * (1 + 1e-13), slack + excess.max(axis=0)
            blur[rough] = (at_most - at_least).max(axis=0)
        for side in sag:
            risks = _least_on_edge(risks[: len(risks) // 2], risks[len(risks) // 2 :], side)
        floor = cells.floor + np.bincount(pairs.cell, mass * least, count)
        bound = np.fmax(np.fmax(cells.bound, floor), risks[0])

        # A group is too coarse if its own width accounts for much of its range, of the cell's shortfall, or of the sag.
        is_blurred = np.bincount(pairs.cell, mass * blur * ~curved, count) > 0.5 * (target - bound)
        coarse = ~smooth & (self.switches_move | ~curved) & ~(blur <= 0.25 * (most - least))
        coarse |= ~curved & (blur > 0) & is_blurred[pairs.cell] & (~smooth | self.groups.is_sorted)
        doubt = np.where(rough, np.inf, (high - low).sum(axis=0))
        stalled = ~rough & (doubt > 0.4 * pairs.doubt)
        coarse |= stalled & self.groups.is_sorted & (mass * sags.sum(axis=0) > 0.05 * sag.sum(axis=0)[pairs.cell])
        coarse &= pairs.group < self.groups.first_single
        # It is settled once its bend is known well, or narrower cells have stopped telling more.
        settled = ~rough & ~coarse & (stalled | (doubt <= 0.5 * np.abs(high).sum(axis=0)))
        sums = total(settled, np.vstack([least, high])[:, settled])
        cells = cells._replace(bend=cells.bend + sums[1:], floor=cells.floor + sums[0], bound=bound)
        parts = Pairs.of(pairs.cell[coarse], self.groups.parts(pairs.group[coarse]), self.groups.mass)
        kept = pairs._replace(doubt=doubt).pick(~settled & ~coarse)
        return Bounded(cells, Pairs(*map(np.concatenate, zip(kept, parts))), slack)

    def _loss_ranges(self, cells: Cells, pairs: Pairs, lo: Array, hi: Array) -> Array:
        """The (2, boxes, pairs) least and greatest loss in each of (sides, boxes, cells) boxes."""
        found = np.empty((2, lo.shape[1], len(pairs.cell)))
        for some, (loss,) in self._ranges(self.loss.graph, cells, pairs, lo, hi):
            found[0, :, some], found[1, :, some] = _least(loss), loss.hi
        return found

    def _derivative_ranges(self, cells: Cells, pairs: Pairs) -> tuple[Array, ...]:
        """The loss's two ends; then, as (sides, pairs), how far its slope may turn and its second derivative's ends.

        The turn is NaN across a jump, and the second derivative's upper end across a kink as well.
        """
        sides, graph = len(cells.lo), with_bends(self.loss.graph, self.loss.shape)
        ends, derivatives = np.empty((2, 1, len(pairs.cell))), np.empty((3, sides, 1, len(pairs.cell)))
        for some, (loss, *rest) in self._ranges(graph, cells, pairs, cells.lo[:, None], cells.hi[:, None]):
            ends[0, :, some], ends[1, :, some] = _least(loss), loss.hi
            for side, (slope, bend) in enumerate(zip(rest, rest[sides:])):
                broken = either(loss.jumps, loss.holes, slope.holes)
                kinked = either(broken, bend.holes, False if self.only_ridges else slope.jumps)
                turn, low, high = derivatives[:, side, :, some]
                turn[:], low[:] = np.where(broken, np.nan, slope.hi - slope.lo), bend.lo
                high[:] = np.where(kinked, np.nan, bend.hi)
        return *ends[:, 0], *derivatives[:, :, 0]

    def _ranges(
        self, graph: Graph, cells: Cells, pairs: Pairs, lo: Array, hi: Array
    ) -> Iterator[tuple[slice, list[Range]]]:
        step = _PIECE // lo.shape[1]
        for start in range(0, len(pairs.cell), step):
            some = slice(start, start + step)
            cell, group = pairs.cell[some], pairs.group[some]
            box = Range(*(end.take(cell, -1).reshape(*self.loss.shape, -1, len(cell)) for end in (lo, hi)))
            action = box.lo if lo is hi else box
            inputs = self.groups.inputs_of(group, cells.problem[cell]) | {ACTION: action}
            ranges = step_ranges(graph, inputs, 2)
            yield some, [ranges[i] for i in graph.outputs]


def _least(loss: Range) -> Array:
    return loss.lo if loss.void is False else np.where(loss.void, np.inf, loss.lo)


def _least_on_edge(first: Array, second: Array, sag: Array) -> Array:
    """The least of the chord between two risks less `sag * t * (1 - t)`; NaN unless both are finite."""
    share = np.fmin(np.fmax(0.5 - 0.5 * (second - first) / sag, 0.0), 1.0)
    least = (1 - share) * (first - sag * share) + share * second
    return np.where(np.isfinite(least), least, np.nan)

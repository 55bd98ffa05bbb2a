"""The draws of one univariate posterior as sorted distinct values, and what kind of variable they come from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisolve.arrays import Array

# Repeated or weighted floats with no more distinct values than this are outcomes, not roundings of a continuum.
FEW_VALUES = 12
FEW_WHOLE_VALUES = 32


@dataclass(frozen=True, eq=False)
class Atoms:
    """Distinct values in increasing order, each with positive probability.

    Attributes:
        values: The values.
        probabilities: Their total weights.
        repeats: How many draws each stands for.
        squares: The sum of the squared weights of those draws.
        weighted: Whether the draws' weights differ.
    """

    values: Array
    probabilities: Array
    repeats: Array
    squares: Array
    weighted: bool

    @staticmethod
    def of(draws: Array, weights: Array | None) -> Atoms:
        """Merge the equal ones among `draws`, whose `weights` sum to 1."""
        if weights is not None and not weights.all():
            draws, weights = draws[weights > 0], weights[weights > 0]
        if weights is None or weights.min() == weights.max():
            values, repeats = np.unique(draws, return_counts=True)
            return Atoms(values, repeats / len(draws), repeats, repeats / len(draws) ** 2, weighted=False)
        order = np.argsort(draws)
        draws, weights = draws[order], weights[order]
        starts = np.flatnonzero(np.append(True, draws[1:] != draws[:-1]))
        sums, squares = np.add.reduceat(weights, starts), np.add.reduceat(weights**2, starts)
        return Atoms(draws[starts], sums, np.diff(starts, append=len(draws)), squares, weighted=True)

    @staticmethod
    def of_rows(draws: Array, weights: Array | None) -> Iterator[Atoms]:
        """The atoms of each problem of a block."""
        return (Atoms.of(draws[row], None if weights is None else weights[row]) for row in range(len(draws)))

    @cached_property
    def count(self) -> int:
        """The number of draws."""
        return int(self.repeats.sum())

    @property
    def rounding(self) -> float:
        """How far rounding can move a running sum of the probabilities."""
        return 1e-15 * (8 + len(self.values) / 8)

    @cached_property
    def whole(self) -> bool:
        """Whether every value is a whole number."""
        kind = self.values.dtype.kind
        return kind in "bi" or (kind == "f" and bool((self.values == np.floor(self.values)).all()))

    @cached_property
    def discrete(self) -> bool:
        """Whether the values are the posterior's outcomes, rather than draws from a density."""
        size = len(self.values)
        if self.values.dtype.kind != "f" or size == 1:
            return True
        if self.count < 2 * size and not self.weighted:
            return False
        return size <= FEW_VALUES or (size <= max(FEW_WHOLE_VALUES, self.count**0.5) and self.whole)

    @cached_property
    def step(self) -> float:
        """The spacing of the even grid that most neighbouring values lie on, or 0 if there is none."""
        gaps = np.diff(self.values)
        # The slack allows for grids that were stored in float32.
        least = gaps <= 1.05 * gaps.min()
        return float(gaps[least].mean()) if least.mean() > 0.5 else 0.0

"""A rule that is a table of choices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisolve.arrays import Array
from decisolve.rules.model.choices import Choice, Policy
from decisolve.rules.model.grids import Grid


@dataclass(frozen=True)
class Lookup:
    """The `choice` at each point of `grid` that is `known`; elsewhere, what `fallback` does.

    The actions are `numerical` unless they are the indexes of options.
    """

    grid: Grid
    choice: Choice
    known: Array
    fallback: Policy
    numerical: bool

    @cached_property
    def options(self) -> Array:
        """The distinct actions of the table."""
        return self.choice.rows(self.known).distinct()

    @cached_property
    def randomized(self) -> bool:
        """Whether some choice is a mix."""
        return bool(self.choice.mixed[self.known].any())

    def __call__(self, points: Array) -> Choice:
        rows = self.grid.locate(points)
        missing = (rows < 0) | ~self.known[rows]
        choice = self.choice.rows(rows)
        if not missing.any():
            return choice
        beyond = self.fallback(points[missing])
        if self.randomized and self.numerical:
            # A randomized rule is described by its options, so even at data beyond the table it takes one of them.
            distances = np.abs(beyond.actions[:, :1] - self.options).reshape(missing.sum(), len(self.options), -1)
            beyond = Choice.pure(self.options[distances.max(axis=2).argmin(axis=1)])
        return choice.replaced(missing, beyond)

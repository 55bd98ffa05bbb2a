"""What a solver returns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from decisolve.arrays import Array


@dataclass(frozen=True)
class Solution:
    """The best actions found for a block of problems. Each array has one row a problem.

    Attributes:
        action: (problems, *shape), in float64; the option's index in a `Finite` space.
        risk: The expected loss that `action` attains.
        lower_bound: A proven bound on the risk of every action in the region; -inf where nothing is proven.
        spread: What the gap is measured against, as `Objective.spread` defines it.
        method: The route taken, in words.
    """

    action: Array
    risk: Array
    lower_bound: Array
    spread: Array
    method: str

    def certified(self, tol: float, error: Array | float = 0.0) -> Array:
        """Where the gap, and the `error` of any integration, are within `tol` times the spread."""
        with np.errstate(invalid="ignore"):
            return np.isfinite(self.risk) & (np.maximum(self.risk - self.lower_bound, error) <= tol * self.spread)

    @staticmethod
    def join(parts: list[Solution]) -> Solution:
        """The solutions of consecutive blocks, as one."""
        if len(parts) == 1:
            return parts[0]
        fields = ("action", "risk", "lower_bound", "spread")
        action, risk, lower_bound, spread = (np.concatenate([getattr(part, name) for part in parts]) for name in fields)
        return Solution(action, risk, lower_bound, spread, "; ".join(dict.fromkeys(part.method for part in parts)))

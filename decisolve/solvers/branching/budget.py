"""How many boxes each problem may still examine."""

import numpy as np

from decisolve.arrays import Array
from decisolve.solvers.branching.boxes import Boxes


class Budget:
    """A search is also cut short if four times the work has neither narrowed its gap nor found a better action."""

    def __init__(self, size: int, most: float) -> None:
        self.spent, self.most = np.zeros(size), np.full(size, float(most))
        self.next_review = np.full(size, max(most / 64, 1500.0))
        self.last_gap, self.last_risk = np.full((2, size), np.nan)

    def allows(self, boxes: Boxes, risk: Array, margin: Array) -> Array:
        """Which problems may go on, given the open boxes, the best risks and the gaps that are aimed at."""
        if (due := self.spent >= self.next_review).any():
            gap = np.zeros(len(due))
            np.fmax.at(gap, boxes.problem, risk[boxes.problem] - boxes.bound)
            # A gap of a million spreads will not close, however fast it shrinks.
            stuck = (gap >= 0.9 * self.last_gap) | ((gap > 1e12 * margin) & (margin > 0))
            self.most[due & stuck & (risk >= self.last_risk - 10 * margin)] = 0
            self.next_review[due], self.last_gap[due], self.last_risk[due] = 4 * self.spent[due], gap[due], risk[due]
        return self.spent < self.most

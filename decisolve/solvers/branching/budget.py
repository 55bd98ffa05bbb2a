"""How many boxes each problem may still examine."""

import math

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.slopes import with_slopes
from decisolve.solvers.branching.boxes import Boxes
from decisolve.solvers.objective import Objective

# The most boxes for one problem, by its dimension, which bounds the memory.
MAX_BOXES = {1: 30_000, 2: 600_000, 3: 1_500_000}

# In ranges of simple operations, about a nanosecond each: the most work, and the work before a search is judged.
MAX_WORK, PATIENCE = 5e10, 5e8
_DEAR = {"sin": 70, "cos": 70, "pow": 20}


class Budget:
    """A search is cut short if four times the work has not raised its bound. A `hasty` one wants no proof."""

    def __init__(self, objective: Objective, size: int, hasty: bool) -> None:
        loss = objective.traced
        graph = with_slopes(loss.graph, loss.shape)
        moving = (step for step, on_action in zip(graph.steps, graph.on_action) if on_action)
        work = objective.count * (1 + sum(math.prod(step.shape) * _DEAR.get(step.op, 1) for step in moving))
        most = np.clip(MAX_WORK / work, 4000, MAX_BOXES[math.prod(loss.shape)])
        self.patience = max(min(PATIENCE / work, most / 16), 4000)
        self.spent, self.most = np.zeros(size), np.full(size, self.patience if hasty else most, float)
        self.history: list[Array] = []

    def allows(self, boxes: Boxes, risk: Array, margin: Array) -> Array:
        """Which problems may go on, given the open boxes, the best risks and the gaps that are aimed at."""
        gap, shortfall = np.zeros(len(risk)), risk[boxes.problem] - boxes.bound
        np.fmax.at(gap, boxes.problem, shortfall)
        count = np.bincount(boxes.problem, shortfall > margin[boxes.problem], len(risk))
        self.history.append(np.array([self.spent, gap, count, risk]))
        if (due := self.spent >= self.patience).any():
            past = np.array(self.history)
            then = np.maximum((4 * past[:, 0] <= self.spent).sum(axis=0) - 1, 0)
            spent, last_gap, last_count, last_risk = past[then, :, np.arange(len(risk))].T
            has_risen = (risk - gap) - (last_risk - last_gap) > 0.1 * gap
            # A gap of a million spreads will not close, however fast it shrinks.
            stuck = ~has_risen | ((gap > 1e12 * margin) & (margin > 0))
            # It gets longer while it finds better actions, or its open boxes grow more slowly than the work.
            hopeful = (risk < last_risk - 300 * margin) | (count * spent < 0.7 * last_count * self.spent)
            self.most[due & stuck & ~(hopeful & (self.spent < 3 * self.patience))] = 0
        return self.spent < self.most

"""A tree of ever smaller groups of similar draws, so that interval arithmetic can treat a whole group at once."""

import math
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.analysis.ranges import Range
from decisolve.losses.graph import STATE
from decisolve.solvers.objective import Objective

# How many parts each group has.
FAN = 4


class Groups:
    """Groups are numbered level by level, as in a heap. Those of the last level are single draws.

    Attributes:
        roots: (problems, groups), the largest groups.
        mass: The weight of each group. Some that only pad the tree have none.
        first_single: The number of the first group of the last level.
        is_rough: Whether the loss may have a kink or a cusp.
        is_sorted: Whether the parts of a root are of similar draws too.
    """

    def __init__(self, objective: Objective, size: int) -> None:
        self.inputs, count = objective.traced.inputs(objective.states, objective.params), objective.count
        flat = lambda value: np.broadcast_to(value, (*value.shape[:-2], size, count)).reshape(*value.shape[:-2], -1)
        states = {key: flat(value) for key, value in self.inputs.items() if key.startswith(STATE)}
        columns = [column for value in states.values() for column in value.reshape(-1, size * count)]
        # More roots cost more ranges, and save risks. That pays where a group is wide and a risk is dear.
        width, most_roots = 1 << (count - 1).bit_length(), 256 if len(columns) > 1 and count > 2**13 else 64
        levels = max(0, math.ceil(math.log2(width / most_roots) / math.log2(FAN)))
        self.roots = np.arange(size * width // FAN**levels).reshape(size, -1)

        order = np.argsort(columns[0].reshape(size, count)) if columns else np.tile(np.arange(count), (size, 1))
        # Spare places repeat a draw, at no weight.
        ranks = np.arange(width) * count // width
        draws = (order.take(ranks, 1) + count * np.arange(size)[:, None]).ravel()
        weights = 1 / count if objective.weights is None else flat(objective.weights)[draws]
        weights = weights * np.tile(np.diff(ranks, prepend=-1) > 0, size)
        # A loss with no kink or cusp needs only the roots, so what they hold may stay in any order.
        self.is_rough = objective.traced.has_kinks or bool(objective.traced.graph.action_ops & {"sqrt", "pow"})
        self.is_sorted = self.is_rough or len(columns) == 1
        for column, slabs in _further_sorts(columns, self.roots.shape, levels if self.is_rough else 0):
            moves = (
                np.argsort(column[draws].reshape(slabs, -1)) + np.arange(0, len(draws), len(draws) // slabs)[:, None]
            )
            draws, weights = draws[moves.ravel()], weights[moves.ravel()]

        self.mass = _pyramid(np.add, weights, levels)
        self.first_single = len(self.mass) - len(draws)
        self._ranges = {
            key: [_pyramid(extreme, ordered, levels) for extreme in (np.minimum, np.maximum)]
            for key, value in states.items()
            for ordered in [value.take(draws, -1)]
        }

    def parts(self, groups: Array) -> Array:
        """The (groups, FAN) groups that make up these."""
        return self.roots.size + FAN * groups[:, None] + np.arange(FAN)

    def inputs_of(self, groups: Array, problems: Array) -> dict[str, Any]:
        """The inputs of the loss but the action, with batch axes (1, groups) and a range for each state."""
        inputs: dict[str, Any] = {}
        for key, value in self.inputs.items():
            if key in self._ranges:
                inputs[key] = Range(*(end.take(groups[None], -1) for end in self._ranges[key]))
            else:
                inputs[key] = value[..., problems[None], 0] if value.ndim and value.shape[-2] > 1 else value
        return inputs


def _further_sorts(columns: list[Array], roots: tuple[int, ...], levels: int) -> list[tuple[Array, int]]:
    """Each column in turn sorts within the slabs that the sorts before it made, down to `levels` below the roots.

    With two columns and 64 roots, the first is cut into 8 slabs and the second cuts each of those into 8. Below the
    roots each sort makes `FAN` parts. This returns every sort but the first, as its column and its number of slabs.
    """
    (size, per_problem), count = roots, len(columns)
    halvings = per_problem.bit_length() - 1
    fans = [2 ** len(range(i, halvings, count)) for i in range(min(count, halvings))] + [FAN] * levels * (count > 1)
    return [(columns[turn % count], size * math.prod(fans[:turn])) for turn in range(1, len(fans))]


def _pyramid(combine: np.ufunc, values: Array, levels: int) -> Array:
    found = [values]
    for _ in range(levels):
        halved = combine(found[-1][..., ::2], found[-1][..., 1::2])
        found.append(combine(halved[..., ::2], halved[..., 1::2]))
    return np.concatenate(found[::-1], axis=-1)

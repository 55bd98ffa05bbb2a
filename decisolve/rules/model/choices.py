"""What a rule chooses: one action or a mix of them, at each of many data points."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from decisolve.arrays import Array
from decisolve.errors import DecisionError


class Mix:
    """A random choice among options, for a rule to return.

    Args:
        probabilities: Each option's probability; they sum to 1. Options that cannot be dict keys go in a list of
            (option, probability) pairs.

    Examples:
        >>> Mix({"treat": 0.5, "wait": 0.5})
        Mix({'treat': 0.5, 'wait': 0.5})
    """

    def __init__(self, probabilities: Mapping[Any, float] | list[tuple[Any, float]]) -> None:
        try:
            pairs = list(probabilities.items() if hasattr(probabilities, "items") else probabilities)
            self.options = tuple(option for option, _ in pairs)
            self.probabilities = tuple(float(probability) for _, probability in pairs)
        except (TypeError, ValueError):
            raise DecisionError(f"Mix takes a dict from options to probabilities, but got {probabilities!r}.") from None
        if not abs(sum(self.probabilities) - 1) <= 1e-6 or min(self.probabilities) < 0:
            raise DecisionError(
                f"The probabilities of a Mix must be non-negative and sum to 1, but they are {self.probabilities}."
            )

    def __repr__(self) -> str:
        pairs = (f"{option!r}: {probability:g}" for option, probability in zip(self.options, self.probabilities))
        return f"Mix({{{', '.join(pairs)}}})"


@dataclass(frozen=True)
class Choice:
    """Actions (points, k, *shape) and their probabilities (points, k). A `Finite` action is its option's index."""

    actions: Array
    weights: Array

    @staticmethod
    def pure(actions: Array) -> Choice:
        """One action at each point."""
        return Choice(actions[:, None], np.ones((len(actions), 1)))

    @staticmethod
    def join(parts: list[Choice]) -> Choice:
        """The choices at consecutive points, as one."""
        width = max(part.width for part in parts)
        parts = [part.widened(width) for part in parts]
        return Choice(np.concatenate([p.actions for p in parts]), np.concatenate([p.weights for p in parts]))

    @property
    def width(self) -> int:
        """The number of actions held for each point."""
        return self.weights.shape[1]

    @property
    def mixed(self) -> Array:
        """Where more than one action is possible."""
        return (self.weights > 0).sum(axis=1) > 1

    def rows(self, rows: Any) -> Choice:
        """The choices at some of the points."""
        return Choice(self.actions[rows], self.weights[rows])

    def replaced(self, rows: Array, other: Choice) -> Choice:
        """The same choices, with `other` at `rows`."""
        source = np.arange(len(self.weights))
        source[rows] = len(source) + np.arange(len(other.weights))
        return Choice.join([self, other]).rows(source)

    def widened(self, width: int) -> Choice:
        """The same choices, padded with actions of probability 0."""
        columns = np.arange(width)
        held = np.minimum(columns, self.width - 1)
        return Choice(self.actions[:, held], self.weights[:, held] * (columns < self.width))

    def compact(self) -> Choice:
        """The same choices, likeliest action first, without the columns that no point uses."""
        weights = self.weights / self.weights.sum(axis=1, keepdims=True)
        order = np.argsort(-weights, axis=1, kind="stable")[:, : (weights > 0).sum(axis=1).max()]
        rows = np.arange(len(order))[:, None]
        weights = weights[rows, order]
        return Choice(self.actions[rows, np.where(weights > 0, order, order[:, :1])], weights)

    def mean(self) -> Array:
        """The average action at each point, kept within its actions despite rounding."""
        mean = np.einsum("yk,yk...->y...", self.weights, self.actions)
        return np.clip(mean, self.actions.min(axis=1), self.actions.max(axis=1))

    def distinct(self) -> Array:
        """Each action that is taken at some point, once."""
        return np.unique(self.actions[self.weights > 0], axis=0)

    def shares(self, options: Array) -> Array:
        """The probability (points, options) of each of `options`."""
        same = self.actions[:, :, None] == options
        return np.einsum("yk,yko->yo", self.weights, same.reshape(*same.shape[:3], -1).all(axis=3))

    def distance(self, other: Choice) -> Array:
        """The probability that one choice puts on an action beyond what the other does, at each point."""

        def share(choice: Choice) -> Array:
            same = self.actions[:, :, None] == choice.actions[:, None]
            return np.einsum("ykj,yj->yk", same.reshape(*same.shape[:3], -1).all(axis=3), choice.weights)

        return (share(self) - share(other)).max(axis=1)


# A rule as the solvers see it: from flat data points (points, numbers) to the choices there.
Policy: TypeAlias = Callable[[Array], Choice]


def cost_of(policy: Policy) -> int:
    """The work that `policy` does for one data point, counted in atoms of a prior."""
    return getattr(policy, "cost", 1)


def is_noisy(policy: Policy) -> bool:
    """Whether the actions of `policy` have a fine grain that no integral should try to resolve."""
    return getattr(policy, "noisy", False)

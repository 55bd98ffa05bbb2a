"""The result of choosing one action."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.posteriors.batch import Batch
from decisolve.solvers.solution import Solution
from decisolve.spaces import Finite, Integers, Intervals, Space

ERRORS = ("mcse", "risk_mcse", "margin_mcse")


@dataclass(frozen=True, eq=False, repr=False)
class Decision:
    """The best action found, and the evidence for it.

    For a batch each field is an array with the batch's axes first, or a DataArray if the batch is labelled.

    Attributes:
        action: A number, an array, a pair of interval ends, or one of the options.
        risk: The expected loss of `action` under the posterior as given.
        lower_bound: No action in the space has a lower risk; -inf where nothing is proven.
        gap: `risk - lower_bound`.
        certified: Whether the gap, and the error of any integration, are within `tol` times the loss's spread.
        method: The route taken, in words.
        options: The options of a `Finite` space; else None, as are the next two.
        risks: The risk of each option.
        prob_best: The chance that each option has the least loss.
    """

    action: Any
    risk: Any
    lower_bound: Any
    gap: Any
    certified: Any
    method: str
    options: tuple[Any, ...] | None = None
    risks: Any = None
    prob_best: Any = None
    _error: Callable[[str], Any] | None = field(default=None, repr=False)

    @staticmethod
    def of(
        solution: Solution, certified: Array, space: Space, batch: Batch, error: Callable[[str], Array] | None = None
    ) -> Decision:
        """Give a solution the batch's shape. `error` computes a Monte Carlo error by name; without it each is 0."""
        dims = ["end"] if isinstance(space, Intervals) else []
        options = space.options if isinstance(space, Finite) else None

        def wrapped_error(name: str) -> Any:
            if name == "margin_mcse" and options is None:
                return None
            shape = solution.action.shape if name == "mcse" else solution.risk.shape
            return batch.wrap(np.zeros(shape) if error is None else error(name), dims if name == "mcse" else [])

        if options is not None and not batch.shape:
            action = options[int(solution.action[0])]
        else:
            action = batch.wrap(as_given(solution.action, space), dims)
        fields = map(batch.wrap, (solution.risk, solution.lower_bound, solution.risk - solution.lower_bound, certified))
        tables = (_by_option(table, options, batch) for table in (solution.risks, solution.prob_best))
        return Decision(action, *fields, solution.method, options, *tables, wrapped_error)  # type: ignore[call-arg]

    @cached_property
    def mcse(self) -> Any:
        """The Monte Carlo standard error of `action`: 0 for an integrated posterior, NaN where none is valid."""
        return self._error and self._error("mcse")

    @cached_property
    def risk_mcse(self) -> Any:
        """The Monte Carlo standard error of `risk`."""
        return self._error and self._error("risk_mcse")

    @cached_property
    def margin_mcse(self) -> Any:
        """In a `Finite` space, the paired Monte Carlo standard error of the best option's lead over the next."""
        return self._error and self._error("margin_mcse")

    def __getstate__(self) -> dict[str, Any]:
        # The draws and the user's function stay behind, so what needs them is computed now.
        return vars(self) | {name: getattr(self, name) for name in ERRORS} | {"_error": None}

    def __repr__(self) -> str:
        return f"Decision(action={self.action!r}, risk={self.risk!r}, certified={self.certified!r}, method={self.method!r})"


def as_given(actions: Array, space: Space) -> Array:
    """Actions in the user's terms: options rather than their indices, and integers where they are whole."""
    if isinstance(space, Finite):
        return _option_array(space.options)[actions.astype(int)]
    return actions.astype(np.int64) if isinstance(space, Integers) and np.abs(actions).max() < 2.0**63 else actions


def _option_array(options: tuple[Any, ...]) -> Array:
    kinds = {type(option) for option in options}
    if len(kinds) == 1 and np.isscalar(options[0]):
        return np.array(options)
    return np.fromiter(options, dtype=object, count=len(options))


def _by_option(table: Array | None, options: tuple[Any, ...] | None, batch: Batch) -> Any:
    if table is None or options is None:
        return None
    wrapped = batch.wrap(np.array(table), ["option"])
    return (
        wrapped
        if isinstance(wrapped, np.ndarray)
        else wrapped.assign_coords({wrapped.dims[-1]: _option_array(options)})
    )

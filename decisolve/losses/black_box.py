"""Call the user's function as it is written: to check a trace against it, and to solve a loss that has no trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from decisolve.arrays import Array, Params, States, leaves, map_states
from decisolve.errors import DecisionError
from decisolve.losses.loss import Loss, table_shape

Function = Callable[..., Any]


@dataclass(frozen=True)
class BlackBox(Loss):
    """A loss that can only be called.

    Attributes:
        function: Takes an action, a state and the params by keyword.
        whole: Whether actions are passed as integers.
        reason: Why it has no trace, in words.
        over_draws: `function` for one action and all draws at once, along their last axis, if that is known to work.
    """

    function: Function
    whole: bool
    reason: str = ""
    over_draws: Function | None = None

    def values(self, actions: Array, states: States, params: Params) -> Array:
        result = np.empty(table_shape(actions, states, params))
        with jax.enable_x64(True), jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
            for row, out in enumerate(result):
                own = lambda array, row=row: array[row if len(array) > 1 else 0]
                keywords = {name: own(value).item() for name, value in params.items()}
                out[:] = self._row(own(actions), map_states(own, states), keywords)
        return result

    def call(self, action: Any, state: Any, keywords: dict[str, Any]) -> float:
        """The loss at one action and state, as the function receives them."""
        value = self.function(action, state, **keywords)
        return value if type(value) is float else as_number(value, action, state)

    def arguments(self, actions: Array, states: States) -> list[tuple[Any, Any]]:
        """Each draw's action and state as plain Python numbers, or as arrays that the function may change freely."""
        count = max(len(actions), *map(len, leaves(states)))

        def each(array: Array) -> list[Any]:
            array = np.broadcast_to(array, (count, *array.shape[1:]))
            return array.tolist() if array.ndim == 1 else list(array.copy())

        columns = map_states(each, states)
        if isinstance(columns, dict):
            columns = [dict(zip(columns, draw)) for draw in zip(*columns.values())]
        return list(zip(each(self._typed(actions)), columns))

    def _typed(self, actions: Array) -> Array:
        return np.clip(actions, -(2.0**62), 2.0**62).astype(np.int64) if self.whole else actions.astype(np.float64)

    def _row(self, actions: Array, states: States, keywords: dict[str, Any]) -> Any:
        if self.over_draws is not None and len(actions) == 1:
            action = self._typed(actions)[0]
            draws = map_states(lambda leaf: np.moveaxis(leaf, 0, -1).copy(), states)
            try:
                return self.over_draws(action if action.ndim else action.item(), draws, **keywords)
            except (ArithmeticError, ValueError, TypeError) as error:
                return _strayed(error)
        found = []
        for action, state in self.arguments(actions, states):
            try:
                found.append(self.call(action, state, keywords))
            except (ArithmeticError, ValueError, TypeError) as error:
                found.append(_strayed(error))
        return found


def as_number(value: Any, action: Any, state: Any) -> float:
    """What a loss returned, as a float."""
    array = np.asarray(value)
    if array.dtype.kind == "c":
        # Python's power of a negative number.
        array = np.where(array.imag == 0, array.real, np.nan)
    if value is None or array.dtype.kind not in "biufO":
        raise DecisionError(f"The loss returned {value!r}. It must return a number on every path.")
    if array.size != 1:
        raise not_a_number(array.shape, np.shape(action), map_states(np.shape, state))
    return float(array.item())


def not_a_number(shape: tuple[int, ...] | None, action_shape: tuple[int, ...], state_shape: Any) -> DecisionError:
    """The error for a loss that gives an array, or that fails because each draw is one."""
    cause = "fails when a state is an array" if shape is None else f"returned an array of shape {shape}"
    message = f"The loss must return one number for one action and one state, but it {cause}. "
    shapes = [each for each in leaves(state_shape) if each]
    if shapes and not action_shape:
        return DecisionError(
            f"{message}Draws run along axis 0, so each state here has shape {shapes[0]}. If the array is chains by "
            "draws, pass ds.Draws(values, axis=(0, 1)). If an axis holds separate problems, name it, as in "
            "ds.Draws(values, batch=0). If the state really is a vector, sum the loss over its entries."
        )
    return DecisionError(f"{message}Sum it over its entries, or pass values that differ by problem through params=.")


def _strayed(error: Exception) -> float:
    """NaN if the error is how Python's `math` reports a point outside the domain. Any other error is the user's."""
    in_math = type(error) is ValueError and str(error).startswith(("math domain error", "expected a"))
    # A fractional power of a negative number is complex, which fails only when it is next used.
    is_complex = isinstance(error, TypeError) and "complex" in str(error)
    if in_math or is_complex or isinstance(error, OverflowError | ZeroDivisionError):
        return np.nan
    raise error

"""Type names for the arrays that pass between the layers, and small operations on them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# Each array is (problems, draws, *state shape). A first axis of length 1 is shared by every problem.
States: TypeAlias = Array | dict[str, Array]

# One number a problem: each array is (problems,), or (1,) when shared.
Params: TypeAlias = dict[str, Array]


def leaves(states: States) -> list[Array]:
    """The arrays that make up `states`."""
    return list(states.values()) if isinstance(states, dict) else [states]


def map_states(function: Callable[[Array], Any], states: States) -> Any:
    """Apply `function` to each array of `states`, keeping the names."""
    return {name: function(leaf) for name, leaf in states.items()} if isinstance(states, dict) else function(states)


def take_rows(array: Array, rows: Any) -> Array:
    """Select problems along the first axis, which stays as it is when shared."""
    return array if len(array) == 1 else array[rows]


def polynomial(terms: Sequence[Any], x: Any) -> Any:
    """`terms[0] + terms[1] x + ...` by Horner's rule, in the arithmetic of its arguments: NumPy, jax or symbols."""
    total = terms[-1]
    for term in terms[-2::-1]:
        total = total * x + term
    return total

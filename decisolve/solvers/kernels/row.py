"""The view of one problem that a kernel is written against, so that one piece of code runs in NumPy and compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from decisolve.losses.evaluation import JAX, Backend, evaluate
from decisolve.losses.graph import ACTION, Graph

# kernel(row, static, *numbers) returns a list of numbers. `static` is hashable, and is part of what is compiled.
Kernel = Callable[..., list[Any]]


def unfused_backend(zero: Any) -> Backend:
    """jax, rounding as the user's function does. `zero` is a 0 whose value the compiler cannot see.

    Adding it stops a multiply from fusing into the next add. At the edge of a jump, or of overflow, that different
    rounding would be a different loss.
    """
    return Backend(JAX.xp, JAX.ops | {"mul": lambda p, q: p * q + zero, "power": lambda p, k: p**k + zero})


class Row(NamedTuple):
    """One problem as a kernel sees it. In NumPy or on a GPU it may be several, and each number is then a column.

    Attributes:
        inputs: The inputs of the loss's graph but the action, with `depth` batch axes of which draws are the last.
        mean: The weighted mean over the draws.
        least: The least value over the draws that have weight.
        apart: Calls a function that returns arrays over the draws, and has them computed in a pass of their own.
        where: Chooses between two numbers.
        loop: As `jax.lax.while_loop`, on a named tuple.
        when: As `jax.lax.cond`.
    """

    inputs: dict[str, Any]
    depth: int
    backend: Backend
    mean: Callable[[Any], Any]
    least: Callable[[Any], Any]
    apart: Callable[[Callable[[], Any]], Any]
    where: Callable[..., Any]
    loop: Callable[..., Any]
    when: Callable[..., Any]

    def action(self, shape: tuple[int, ...], entries: Sequence[Any]) -> Any:
        """The action of this shape whose entries are some of a line's numbers."""
        return self.backend.xp.stack(entries).reshape(shape + (np.shape(entries[0]) or (1,))) if shape else entries[0]

    def evaluate(self, graph: Graph, action: Any) -> list[Any]:
        """The outputs of `graph` at each draw."""
        return evaluate(graph, {**self.inputs, ACTION: action}, self.depth, self.backend)

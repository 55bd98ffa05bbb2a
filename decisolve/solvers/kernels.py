"""Run a solver's inner work on the draws of one problem at a time: compiled for bulk, with NumPy for a few.

A kernel is written once, as `kernel(row, static, *numbers) -> list of numbers`, against the `Row` below. Compiled, it
finishes with one problem before the next, so the draws stay in the cache and no problem waits for the slowest.
"""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import BLOCK_NUMBERS
from decisolve.losses.compiling import aligned_empty, call_compiled, padded_size
from decisolve.losses.evaluation import JAX, NUMPY, Backend
from decisolve.losses.graph import CONSTANT, STATE
from decisolve.solvers.objective import Objective

Kernel = Callable[..., list[Any]]

# XLA vectorises a sum poorly, but sums of whole slices well, so the draws are first folded this many times over.
FOLDS = 8


class Row(NamedTuple):
    """One problem as a kernel sees it.

    Attributes:
        inputs: The inputs of the loss's graph but the action, with `depth` batch axes of which draws are the last.
        mean: The weighted mean over the draws.
        least: The least value over the draws that have weight.
        where: Chooses between two numbers.
        loop: As `jax.lax.while_loop`.
        when: As `jax.lax.cond`.
    """

    inputs: dict[str, Any]
    depth: int
    backend: Backend
    mean: Callable[[Any], Any]
    least: Callable[[Any], Any]
    where: Callable[..., Any]
    loop: Callable[..., Any]
    when: Callable[..., Any]


class Runner:
    """Runs kernels on the problems of an objective."""

    def __init__(self, objective: Objective, *, compiled: bool) -> None:
        self.objective, self.compiled = objective, compiled
        self.inputs = objective.traced.inputs(objective.states, objective.params)

    def run(self, kernel: Kernel, static: Hashable, problems: Array, numbers: Array, *, loops: bool) -> Array:
        """One line of results for each of `problems`, given its line of `numbers`.

        A kernel without `loops` may be given many lines at once, as columns.
        """
        if self.compiled:
            return self._run_compiled(kernel, static, problems, numbers)
        with np.errstate(all="ignore"):
            if loops:
                return np.array([kernel(self._row(p, 1), static, *line) for p, line in zip(problems, numbers)])
            parts, step = [], max(1, 2**14 // (self.objective.count * self.objective.traced.graph.width))
            for problem in np.unique(problems):
                mine = np.flatnonzero(problems == problem)
                for lines in np.split(mine, range(step, len(mine), step)):
                    found = kernel(self._row(problem, 2), static, *numbers[lines].T[..., None])
                    parts.append((lines, np.stack(np.broadcast_arrays(lines, *found)[1:], axis=1)))
        order, results = map(np.concatenate, zip(*parts))
        return results[np.argsort(order)]

    def _row(self, problem: int, depth: int) -> Row:
        weights, count = self.objective.weights, self.objective.count
        weights = None if weights is None else weights[problem % len(weights)]
        live = slice(None) if weights is None else np.flatnonzero(weights)
        inputs = dict(self.inputs)
        for key, value in self.inputs.items():
            if value.ndim:
                value = value[..., problem % value.shape[-2], :]
                value = value[..., live] if key.startswith(STATE) else value
                inputs[key] = value if depth == 1 else value[..., None, :]

        def mean(values: Any) -> Any:
            if np.shape(values)[-1:] in ((), (1,)):
                return values[..., 0][()] if np.ndim(values) else values
            return np.add.reduce(values, -1) / count if weights is None else np.add.reduce(values * weights[live], -1)

        return Row(inputs, depth, NUMPY, mean, np.min, _choose, _loop, _when)

    def _run_compiled(self, kernel: Kernel, static: Hashable, problems: Array, numbers: Array) -> Array:
        layout, constants, tables = self._packed
        capacity = max(256, *map(len, tables.values()))
        results = []
        for start in range(0, len(problems), capacity):
            count = min(capacity, len(problems) - start)
            # The few small arguments travel as one, because each transfer costs more than its contents.
            lines = aligned_empty((capacity + 1, 1 + numbers.shape[1]))
            lines[:count, 0], lines[:count, 1:] = problems[start : start + count], numbers[start : start + count]
            lines[-1, :2] = count, self.objective.count
            key = (kernel, static, layout, self.objective.traced.has_jumps)
            results.append(call_compiled(_each_line, key, lines, constants, tables)[:count])
        return np.concatenate(results)

    @cached_property
    def _packed(self) -> tuple[Hashable, Array, dict[str, Array]]:
        """The constants as one vector, and the rest as (problems, ..., draws) tables of sizes that others share."""
        constants = {key: value for key, value in self.inputs.items() if key.startswith(CONSTANT)}
        layout = tuple((key, self.objective.traced.graph.inputs.get(key, ())) for key in constants)
        count = self.objective.count
        width = padded_size(count)
        rest = {key: value for key, value in self.inputs.items() if key not in constants}
        if self.objective.weights is not None:
            rest["weights"] = self.objective.weights
        # Rows that are never written take no memory, and let one compiled function serve blocks of every size.
        widest = max((math.prod(value.shape[:-2]) for value in rest.values()), default=1)
        capacity = 1 << (max(self.objective.size, BLOCK_NUMBERS // (count * widest)) - 1).bit_length()
        tables = {"size": np.empty((0, width))}
        for key, value in rest.items():
            value, drawn = np.moveaxis(value, -2, 0), key.startswith((STATE, "weights"))
            tables[key] = table = aligned_empty((capacity, *value.shape[1:-1], width if drawn else 1))
            table[: len(value), ..., : value.shape[-1]] = value
            table[: len(value), ..., value.shape[-1] :] = 0.0 if key == "weights" else value[..., :1]
        last_rows = [
            len(self.objective.weights if key == "weights" else np.moveaxis(rest[key], -2, 0)) - 1
            for key in sorted(rest)
        ]
        return layout, np.concatenate([[0.0], last_rows, *map(np.ravel, constants.values())]), tables


def _choose(condition: Any, yes: Any, no: Any) -> Any:
    return yes if condition else no


def _when(condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    return yes() if condition else no()


def _loop(going: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    while going(state):
        state = step(state)
    return state


def _each_line(key: Any, lines: Any, constants: Any, tables: dict[str, Any]) -> Any:
    kernel, static, layout, has_jumps = key
    width = tables.pop("size").shape[1]
    zero, last_rows, position, fixed = constants[0], constants[1 : 1 + len(tables)], 1 + len(tables), {}
    for name, shape in layout:
        fixed[name] = constants[position : (position := position + math.prod(shape))].reshape(
            (*shape, 1)[: len(shape) * 9]
        )
    count = lines[-1, 1]
    # Adding a zero that the compiler cannot see stops it from fusing a multiply into the next add. That would round
    # differently from the user's function, which at the edge of a jump is a different loss.
    backend = Backend(jnp, JAX.ops | {"mul": lambda p, q: p * q + zero}) if has_jumps else JAX

    def run_line(line: Any) -> Any:
        own = {
            name: tables[name][jnp.minimum(line[0], last).astype(int)] for name, last in zip(sorted(tables), last_rows)
        }
        weights = own.pop("weights", None)
        live = jnp.arange(width, dtype=np.int32) < count.astype(np.int32) if weights is None else weights > 0

        def mean(values: Any) -> Any:
            total = _fold(jnp.add, jnp.where(live, values if weights is None else values * weights, 0.0)).sum()
            return total / count if weights is None else total

        least = lambda values: _fold(jnp.minimum, jnp.where(live, values, jnp.inf)).min()
        row = Row(fixed | own, 1, backend, mean, least, jnp.where, jax.lax.while_loop, jax.lax.cond)
        return jnp.stack(kernel(row, static, *line[1:]))

    run_line = jax.jit(run_line)
    results = jnp.zeros((len(lines) - 1, *jax.eval_shape(run_line, lines[0]).shape))
    store = lambda i, results: results.at[i].set(run_line(lines[i]))
    return jax.lax.fori_loop(0, lines[-1, 0].astype(int), store, results)


def _fold(combine: Any, values: Any) -> Any:
    parts = list(values.reshape(FOLDS, -1))
    while len(parts) > 1:
        parts = list(map(combine, parts[::2], parts[1::2]))
    return parts[0]

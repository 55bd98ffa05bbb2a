"""Run a solver's inner work over the draws, compiled for the CPU.

One line is finished before the next begins, so its draws stay in the cache and no problem waits for the slowest.
Constants are arguments and sizes are padded, so one compiled function serves every loss of the same structure.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import BLOCK_NUMBERS, checkpoint
from decisolve.losses.analysis.switches import switches
from decisolve.losses.compiling import aligned_empty, call_compiled, padded_size
from decisolve.losses.evaluation import with_batch_axes
from decisolve.losses.fast_math import FAST_OPS
from decisolve.losses.graph import CONSTANT, STATE
from decisolve.solvers.kernels.row import Kernel, Row, unfused_backend
from decisolve.solvers.objective import Objective

LINES_PER_CALL = 512

# XLA vectorises a sum poorly, but sums of whole slices well, so the draws are first folded this many times over.
FOLDS = 8

# Over more draws than this, storing a result between two passes costs more than it saves.
APART_WIDTH = 2**16

_WEIGHTS = "weights"


class _Layout(NamedTuple):
    """What a compiled function is specialised to, besides its kernel."""

    constants: tuple[tuple[str, tuple[int, ...]], ...]
    width: int
    fast: frozenset[str]


class CompiledRunner:
    """Holds the objective in the form that compiled kernels read in place."""

    def __init__(self, objective: Objective) -> None:
        self.objective, loss = objective, objective.traced
        width = padded_size(objective.count)
        fast = frozenset(FAST_OPS) - switches(loss.graph).action_ops
        self.layout = _Layout(tuple((key, value.shape) for key, value in loss.constants.items()), width, fast)
        # The small arguments travel as one, because each transfer costs more than its contents.
        self.constants = np.concatenate([[0.0, objective.count], *map(np.ravel, loss.constants.values())])
        inputs = loss.inputs(objective.states, objective.params)
        tables = {key: np.moveaxis(value, -2, 0) for key, value in inputs.items() if not key.startswith(CONSTANT)}
        if objective.weights is not None:
            tables[_WEIGHTS] = objective.weights
        # Rows that are never written take no memory, and let one compiled function serve blocks of every size.
        per_problem = width * max((math.prod(table.shape[1:-1]) for table in tables.values()), default=1)
        rows = 1 << (max(objective.size, 2 * BLOCK_NUMBERS // per_problem) - 1).bit_length()
        self.tables = {}
        for key, table in tables.items():
            size, *shape, count = table.shape
            drawn = key.startswith((STATE, _WEIGHTS))
            self.tables[key] = padded = aligned_empty((rows if size > 1 else 1, *shape, width if drawn else 1))
            padded[:size, ..., :count], padded[:size, ..., count:] = table, 0.0 if key == _WEIGHTS else table[..., :1]

    def run(self, kernel: Kernel, static: Hashable, problems: Array, numbers: Array) -> Array:
        results = []
        # Ctrl-C cannot stop a compiled call, so many draws get few lines.
        step = min(LINES_PER_CALL, max(1, 4 * BLOCK_NUMBERS // self.layout.width))
        for start in range(0, len(problems), step):
            checkpoint()
            some = slice(start, start + step)
            count, lines = len(problems[some]), aligned_empty((LINES_PER_CALL + 1, 1 + numbers.shape[1]))
            lines[:count, 0], lines[:count, 1:], lines[-1, 0] = problems[some], numbers[some], count
            args = lines, self.constants, self.tables
            found = call_compiled(_each_line, (kernel, static, self.layout), *args, exact=True)
            results.append(found[:count])
        return np.concatenate(results)


def _each_line(key: tuple[Kernel, Hashable, _Layout], lines: Any, constants: Any, tables: dict[str, Any]) -> Any:
    kernel, static, layout = key
    zero, count, start, fixed = constants[0], constants[1], 2, {}
    for name, shape in layout.constants:
        fixed[name] = with_batch_axes(constants[start : start + math.prod(shape)].reshape(shape), 1)
        start += math.prod(shape)
    backend = unfused_backend(zero)
    backend = backend._replace(ops=backend.ops | {op: FAST_OPS[op] for op in layout.fast})

    def apart(compute: Callable[[], Any]) -> Any:
        # XLA fuses nothing across a branch. Left alone it would fold index arithmetic into the loop over the draws and
        # copy that loop for each fold, and then fail to vectorise it.
        if layout.width > APART_WIDTH:
            return compute()
        compute = jax.jit(compute)
        return jax.lax.cond(zero == 0, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute)))

    @jax.jit
    def run_line(line: Any) -> Any:
        own = {name: table[line[0].astype(int) if len(table) > 1 else 0] for name, table in tables.items()}
        weights = own.pop(_WEIGHTS, None)
        live = jnp.arange(layout.width, dtype=np.float64) < count if weights is None else weights > 0

        def mean(values: Any) -> Any:
            total = _reduce(jnp.add, jnp.sum, jnp.where(live, values if weights is None else values * weights, 0.0))
            return total / count if weights is None else total

        lesser = lambda p, q: jnp.where(p < q, p, q)
        least = lambda values: _reduce(lesser, jnp.min, jnp.where(live, values, jnp.inf))
        row = Row(fixed | own, 1, backend, mean, least, apart, jnp.where, _loop, jax.lax.cond)
        return jnp.stack(kernel(row, static, *line[1:]))

    results = jnp.zeros((len(lines) - 1, *jax.eval_shape(run_line, lines[0]).shape))
    store = lambda i, results: jax.lax.dynamic_update_index_in_dim(results, run_line(lines[i]), i, 0)
    return jax.lax.fori_loop(0, lines[-1, 0].astype(int), store, results)


def _loop(going: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """A loop whose numbers travel as one vector: XLA runs a separate piece of code for each array it carries."""
    places, dtypes = jnp.arange(len(state)), [jnp.result_type(field) for field in state]
    unpack = lambda packed: type(state)(*(packed[place].astype(dtype) for place, dtype in enumerate(dtypes)))

    def pack(fields: Any) -> Any:
        packed = jnp.zeros(len(fields))
        for place, field in enumerate(fields):
            packed = jnp.where(places == place, field, packed)
        return packed

    return unpack(jax.lax.while_loop(lambda p: going(unpack(p)), lambda p: pack(step(unpack(p))), pack(state)))


def _reduce(combine: Callable[[Any, Any], Any], finish: Callable[[Any], Any], values: Any) -> Any:
    values = _fold(combine, values)
    return finish(_fold(combine, values) if finish is jnp.min or values.size > 2048 else values)


def _fold(combine: Callable[[Any, Any], Any], values: Any) -> Any:
    parts = list(values.reshape(FOLDS, -1))
    while len(parts) > 1:
        parts = list(map(combine, parts[::2], parts[1::2]))
    return parts[0]

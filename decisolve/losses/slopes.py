"""Derivatives of a graph in the action, by jax's automatic differentiation."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decisolve.losses.evaluation import JAX, Backend, evaluate
from decisolve.losses.graph import ACTION, CACHE_SIZE, Graph
from decisolve.losses.tracer.jaxprs import replay
from decisolve.losses.tracer.symbols import Recorder, Symbol, as_symbol


@lru_cache(CACHE_SIZE)
def differentiate(graph: Graph, direction: str | int | None = None) -> Graph:
    """The graph of each output's slope, which NumPy can run with no compiling, and whose range can be bounded.

    The slope is along the input named `direction`, along that flat entry of the action, or by default along all ones.
    """
    recorder = Recorder(fold=True)
    inputs = {key: Symbol(recorder, recorder.input(key, shape)) for key, shape in graph.inputs.items()}
    if ACTION not in inputs:
        return recorder.finish(recorder.literal(np.zeros(graph.steps[i].shape)) for i in graph.outputs)
    shape = inputs[ACTION].shape
    if isinstance(direction, str):
        inputs[direction] = Symbol(recorder, recorder.input(direction, shape))

    def slopes(values: dict[str, Any]) -> Any:
        if isinstance(direction, str):
            tangent = values[direction]
        else:
            tangent = np.ones(shape) if direction is None else np.eye(1, np.prod(shape, dtype=int), direction)
        along = lambda action: evaluate(graph, {**values, ACTION: action}, 0, JAX)
        return jax.jvp(along, (values[ACTION],), (tangent.reshape(shape),))[1]

    return recorder.finish([as_symbol(recorder, slope).index for slope in replay(slopes, inputs)])


@lru_cache(CACHE_SIZE)
def combine(*graphs: Graph) -> Graph:
    """One graph with the outputs of all of `graphs`, which computes what they share once."""
    recorder = Recorder()
    return recorder.finish([moved[i] for graph in graphs for moved in [recorder.copy(graph)] for i in graph.outputs])


@lru_cache(CACHE_SIZE)
def with_slopes(graph: Graph, shape: tuple[int, ...]) -> Graph:
    """The outputs of `graph`, followed by their slopes in each entry of an action of this shape."""
    return combine(graph, *(differentiate(graph, side) for side in _sides(shape)))


@lru_cache(CACHE_SIZE)
def with_derivatives(graph: Graph, order: int, shape: tuple[int, ...] = ()) -> Graph:
    """The outputs of `graph`, followed by every partial derivative of each order up to `order`, in C order."""
    partials = (each for rank in range(order + 1) for each in itertools.product(_sides(shape), repeat=rank))
    return combine(*(reduce(differentiate, sorted(sides) if shape else sides, graph) for sides in partials))


@lru_cache(CACHE_SIZE)
def with_bends(graph: Graph, shape: tuple[int, ...]) -> Graph:
    """The outputs of `with_slopes`, followed by the second derivatives in each entry."""
    bends = (differentiate(differentiate(graph, side), side) for side in _sides(shape))
    return combine(with_slopes(graph, shape), *bends)


def _sides(shape: tuple[int, ...]) -> Sequence[Any]:
    return range(math.prod(shape)) if shape else [None]


@jax.custom_vjp
def _shield(x: Any) -> Any:
    return x


_shield.defvjp(lambda x: (x, None), lambda _, slope: (jnp.where(jnp.isnan(slope), 0.0, slope),))


def _shielded(op: Any) -> Any:
    return lambda *args: op(*map(_shield, jnp.broadcast_arrays(*args)))


_LINEAR = ("add", "sub", "neg", "where", "max", "min", "abs", "power")
_SHIELDED = Backend(jnp, {name: op if name in _LINEAR else _shielded(op) for name, op in JAX.ops.items()})


def reverse_backend(graph: Graph) -> Backend:
    """The backend for `jax.grad`, which must not carry 0 * NaN back out of a branch that was not taken."""
    return _SHIELDED if graph.action_ops & {"where", "max", "min"} else JAX

"""Read a jaxpr by replaying it with NumPy calls on symbols. This is the only module that knows jax's primitives."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from jax.extend.core import Literal

from decisolve.losses.graph import Untraceable
from decisolve.losses.primitives import CURVES
from decisolve.losses.tracer import numpy_rules  # noqa: F401  (teaches symbols the NumPy functions)
from decisolve.losses.tracer.symbols import Symbol, rearrange


def replay(function: Callable[..., Any], *args: Any) -> Any:
    """Call a jax function on pytrees of symbols."""
    symbols = jax.tree.leaves(args)
    abstract = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, bool if s.boolean else np.float64), args)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        # A new lambda defeats jax's cache of traces, which would not see a changed global.
        jaxpr, shapes = jax.make_jaxpr(lambda *inner: function(*inner), return_shape=True)(*abstract)
        with jax.ensure_compile_time_eval():
            return jax.tree.unflatten(jax.tree.structure(shapes), _run(jaxpr, symbols))


def _run(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    consts = [np.array(const) for const in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(variable: Any) -> Any:
        return np.array(variable.val)[()] if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        result = _equation(equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, result if equation.primitive.multiple_results else [result]))
    return [read(variable) for variable in jaxpr.outvars]


def _equation(equation: Any, args: list[Any]) -> Any:
    name, params = equation.primitive.name, equation.params
    traced = [isinstance(arg, Symbol) for arg in args]
    if name.startswith(("random_", "threefry", "rng_")):
        raise Untraceable("it uses jax.random")
    if name in ("jit", "custom_jvp_call", "custom_vjp_call", "closed_call", "checkpoint", "remat2"):
        inner = params.get("jaxpr", params.get("call_jaxpr"))
        called = getattr(inner, "jaxpr", inner).debug_info.func_name
        known = _LIBRARY.get((called, len(args), len(equation.outvars)))
        return [known(*args)] if known else _run(inner, args)
    if name == "cond" and len(params["branches"]) == 2:
        return [np.where(args[0], yes, no) for no, yes in zip(*(_run(side, args[1:]) for side in params["branches"]))]
    whole = np.dtype(equation.outvars[0].aval.dtype).kind in "iu"
    if name in _UFUNCS and not (whole and name in ("div", "rem")):
        return _UFUNCS[name](*args)
    if name in _RULES:
        return _RULES[name](*args, **params)
    if not any(traced):
        return jax.tree.map(np.array, equation.primitive.bind(*args, **params))
    moved = _MOVED_ARGUMENTS.get(name, ())
    if any(is_traced and i not in moved for i, is_traced in enumerate(traced)):
        raise Untraceable(f"it uses jax's {name}")

    def move(*positions: Any) -> Any:
        operands = [positions[moved.index(i)] if i in moved else arg for i, arg in enumerate(args)]
        fill = {"fill_value": 0} if name == "gather" else {}
        return jax.tree.map(np.array, equation.primitive.bind(*operands, **{**params, **fill}))

    return rearrange(move, *(args[i] for i in moved))


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * len(start_indices)))]


def _dot_general(p: Any, q: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    (p_summed, q_summed), (p_batch, q_batch) = dimension_numbers
    left, right = list(string.ascii_lowercase[: p.ndim]), list(string.ascii_uppercase[: q.ndim])
    for i, j in zip((*p_summed, *p_batch), (*q_summed, *q_batch)):
        right[j] = left[i]
    kept = [left[i] for i in p_batch] + [letter for letter in left + right if (letter in left) != (letter in right)]
    return np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", p, q)


def _select(which: Any, *cases: Any) -> Any:
    if len(cases) != 2:
        raise Untraceable("it selects among more than two cases")
    return np.where(which, cases[1], cases[0])


def _round(x: Any, *, rounding_method: Any) -> Any:
    to_even = rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return np.rint(x) if to_even else np.sign(x) * np.floor(abs(x) + 0.5)


def _cumulative(function: Any) -> Callable[..., Any]:
    return lambda x, *, axis, reverse: np.flip(function(np.flip(x, axis), axis), axis) if reverse else function(x, axis)


def _reduction(function: Any) -> Callable[..., Any]:
    return lambda x, *, axes, **_: function(x, axis=tuple(axes))


_UFUNCS: dict[str, Any] = {
    **{name: curve.numpy for name, curve in CURVES.items() if name != "round"},
    **{name: getattr(np, name) for name in ("add", "sin", "cos", "tan", "ceil", "exp2", "log2", "square")},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "rem": np.fmod, "is_finite": np.isfinite},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal},
    **{"ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **dict.fromkeys(("copy", "stop_gradient", "real", "conj"), lambda x: x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "one_minus_square": lambda x: 1 - x**2,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": _select,
}

_RULES: dict[str, Callable[..., Any]] = {
    "integer_pow": lambda x, *, y: x**y,
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "round": _round,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: np.squeeze(x, tuple(dimensions)),
    "reshape": lambda x, *, new_sizes, dimensions, **_: (np.transpose(x, dimensions) if dimensions else x).reshape(
        new_sizes
    ),
    "transpose": lambda x, *, permutation: np.transpose(x, permutation),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "dot_general": _dot_general,
    "cumsum": _cumulative(np.cumsum),
    "cumprod": _cumulative(np.cumprod),
    "reduce_sum": _reduction(np.sum),
    "reduce_prod": _reduction(np.prod),
    "reduce_max": _reduction(np.max),
    "reduce_min": _reduction(np.min),
    "reduce_or": _reduction(np.any),
    "reduce_and": _reduction(np.all),
}

# Primitives that move the elements of these arguments about, as their other arguments direct.
_MOVED_ARGUMENTS = {
    "gather": (0,),
    "dynamic_slice": (0,),
    "tile": (0,),
    "dynamic_update_slice": (0, 1),
    "pad": (0, 1),
    "scatter": (0, 2),
}

# jax.numpy functions, by name and numbers of inputs and outputs, whose insides would hide their shape.
_LIBRARY: dict[tuple[Any, int, int], Any] = {
    ("logaddexp", 2, 1): np.logaddexp,
    ("xlogx", 1, 1): CURVES["xlogx"].numpy,
    ("_xlogx", 1, 1): CURVES["xlogx"].numpy,
    ("_rel_entr", 2, 1): scipy.special.rel_entr,
    ("ndtr", 1, 1): scipy.special.ndtr,
    ("log_ndtr", 1, 1): scipy.special.log_ndtr,
    ("xlogy", 2, 1): scipy.special.xlogy,
    ("remainder", 2, 1): np.remainder,
    ("floor_divide", 2, 1): np.floor_divide,
    ("hypot", 2, 1): np.hypot,
    ("_interp", 3, 1): np.interp,
    ("polyval", 2, 1): np.polyval,
}

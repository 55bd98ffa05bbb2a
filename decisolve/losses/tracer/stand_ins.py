"""Copies of a user's function that see other values under some names. The function itself is never changed."""

import builtins
import types
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from decisolve.losses.graph import CACHE_SIZE
from decisolve.losses.tracer.symbols import as_symbols, find_recorder

Swap = Callable[[Any], Any]


def for_symbols(function: Any) -> Any:
    """The function with `jax.numpy` read as NumPy, so that it can be traced on symbols and may use Python's `if`."""
    return _copy(function, _symbol_swap, {})


def for_jax(function: Any) -> Any:
    """The function with a `max` and `min` that jax can trace."""
    return _copy(function, _builtin_swap, {})


def with_own_arrays(function: Any) -> Any:
    """The function with its own copies of the NumPy arrays that it reads, if it also uses jax.

    jax keeps one conversion of each array. If the user's float32 code has made it, float64 code silently gets that.
    """
    seen: list[Any] = []
    _copy(function, lambda value: seen.append(value) or value, {})  # type: ignore[func-returns-value]
    homes = (
        value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "") for value in seen
    )
    if not any(str(home).startswith("jax") for home in homes):
        return function
    return _copy(function, lambda value: value.copy() if type(value) is np.ndarray else value, {})


def _copy(value: Any, swap: Swap, done: dict[int, Any], home: Any = None) -> Any:
    """Swap what a function's globals, closure and defaults hold, and do the same in the helpers of its own module."""
    if isinstance(value, partial):
        inner = partial(_copy, swap=swap, done=done, home=home)
        return partial(inner(value.func), *map(inner, value.args), **{k: inner(v) for k, v in value.keywords.items()})
    if home is None and type(method := _method(value)) is types.MethodType:
        inner = _copy(method.__func__, swap, done)
        return swap(value) if inner is method.__func__ else types.MethodType(inner, method.__self__)
    if type(value) is not types.FunctionType or (home is not None and value.__globals__ is not home):
        return swap(value)
    if id(value) in done:
        return done[id(value)]
    done[id(value)], scope, changed = value, value.__globals__, False

    def replaced(old: Any, home: Any = scope) -> Any:
        nonlocal changed
        new = _copy(old, swap, done, home)
        changed |= new is not old
        return new

    known = {name: scope.get(name, _BUILTINS.get(name)) for name in _names(value.__code__)}
    names = {name: replaced(old) for name, old in known.items() if old is not None}
    cells = []
    for cell in value.__closure__ or ():
        # A function that is closed over is the user's own, wrapped by them or by us, wherever it was defined.
        old = _contents(cell)
        new = replaced(old, scope if str(getattr(old, "__module__", "")).startswith(_LIBRARIES) else None)
        cells.append(cell if new is old else types.CellType(new))
    defaults = tuple(map(replaced, value.__defaults__ or ()))
    if changed:
        done[id(value)] = copy = types.FunctionType(
            value.__code__, scope | names, value.__name__, defaults, tuple(cells)
        )
        copy.__kwdefaults__ = value.__kwdefaults__
    return done[id(value)]


def _method(value: Any) -> Any:
    """What calling an object runs, unless it is one of jax's own or a class."""
    is_users = not isinstance(value, type) and not str(type(value).__module__).startswith(_LIBRARIES)
    return value if type(value) is types.MethodType else getattr(value, "__call__", None) if is_users else None  # noqa: B004


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The name is not bound yet.
        return None


@lru_cache(CACHE_SIZE)
def _names(code: types.CodeType) -> frozenset[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*nested)


def _extreme(builtin: Any, numpy_ufunc: Any, jax_function: Any, *args: Any, **options: Any) -> Any:
    """`max` or `min` as one operation. As a comparison, each would double the paths through the loss."""
    values = list(args[0]) if len(args) == 1 else list(args)
    if not options and not any(isinstance(value, tuple | list) for value in values):
        if find_recorder(values) is not None:
            return reduce(
                lambda p, q: numpy_ufunc(*as_symbols(p, q)) if find_recorder((p, q)) else builtin(p, q), values
            )
        if any(isinstance(value, jax.core.Tracer) for value in values):
            return reduce(jax_function, values)
    return builtin(values, **options)


class _NumPy:
    """NumPy, except that an array of symbols is one symbol rather than an array of objects."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def array(value: Any, dtype: Any = None) -> Any:
        if find_recorder(value) is None:
            return np.array(value, dtype)
        return as_symbols(value)[0] if dtype is None else as_symbols(value)[0].astype(dtype)

    asarray = array


class _SciPy:
    """`scipy` or `scipy.special`, with the functions that are not ufuncs written in terms of those that are."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _symbol_swap(getattr(self._module, name))


def _logsumexp(a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    return np.logaddexp.reduce(_NumPy.array(a), axis=axis, keepdims=keepdims)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    return _NumPy.array(x) - _logsumexp(x, axis, keepdims=True)


def _builtin_swap(value: Any) -> Any:
    return _MAX if value is builtins.max else _MIN if value is builtins.min else value


def _symbol_swap(value: Any) -> Any:
    if value is np or value is jnp:
        return _NUMPY
    if value is scipy or value is scipy.special:
        return _SciPy(value)
    if type(value) is types.FunctionType and value in _SPECIAL:
        return _SPECIAL[value]
    return np.asarray(value) if isinstance(value, jax.Array) else _builtin_swap(value)


_NUMPY = _NumPy()
_MAX, _MIN = partial(_extreme, max, np.maximum, jnp.maximum), partial(_extreme, min, np.minimum, jnp.minimum)
_SPECIAL = {
    scipy.special.logsumexp: _logsumexp,
    scipy.special.log_softmax: _log_softmax,
    scipy.special.softmax: lambda x, axis=None: np.exp(_log_softmax(x, axis)),
    scipy.special.softplus: partial(np.logaddexp, 0.0),
}
_BUILTINS = {"max": max, "min": min}
_LIBRARIES = ("jax", "numpy", "scipy")

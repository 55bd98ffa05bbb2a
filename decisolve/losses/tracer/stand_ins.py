"""What a user's function sees, while it is traced, in place of the libraries, builtins and tables that it names."""

import builtins
import inspect
import sysconfig
import types
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.linalg
import scipy.special

from decisolve.losses.graph import Untraceable
from decisolve.losses.tracer.copies import Swap, library_of, swapped
from decisolve.losses.tracer.jaxprs import replay
from decisolve.losses.tracer.ordering import look_up, look_up_key
from decisolve.losses.tracer.symbols import MAX_CHOICES, Recorder, Symbol, as_symbol, as_symbols, find_recorder

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def for_jax(value: Any) -> Any:
    """A `max` and `min` that jax can trace."""
    return _MAX if value is builtins.max else _MIN if value is builtins.min else value


def for_symbols(value: Any) -> Any:
    """`jax.numpy` read as NumPy, so that a function written in either can run on symbols and use Python's `if`."""
    if value is np or value is jnp:
        return _NUMPY
    if isinstance(value, types.ModuleType) and value in _MODULES:
        return _Seen(value, for_symbols)
    if callable(value) and id(value) in _REWRITTEN:
        return _REWRITTEN[id(value)]
    return np.asarray(value) if isinstance(value, jax.Array) else for_jax(value)


class Thorough:
    """`for_symbols` and more, for a function on which that fails.

    Arrays become symbols, which can be assigned to and indexed by symbols; lists and dicts can be indexed by them too.
    jax's functions take symbols. The user's other modules and the methods of a callable object are followed.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.followed: dict[Any, Any] = {}

    def __call__(self, value: Any) -> Any:
        if value is int or value is float:
            return _Cast(value.__name__, (value,), {"dtype": np.dtype(value)})
        if isinstance(value, np.ndarray | jax.Array):
            return self.array(value)
        if type(value) in (list, tuple) and len(value) <= MAX_CHOICES:
            return (_List if type(value) is list else _Tuple)(map(self, value))
        if type(value) is dict and len(value) <= MAX_CHOICES:
            return _Dict(zip(value, map(self, value.values())))
        if any(value is maker for maker in _MAKERS):
            return lambda *args, **kwargs: self.array(for_symbols(value)(*args, **kwargs))
        if isinstance(value, types.ModuleType):
            return _Seen(np if value is jnp else value, self) if library_of(value) or _is_users(value) else value
        if isinstance(value, types.MethodType) and _is_users(value.__func__):
            return types.MethodType(self(value.__func__), _Seen(value.__self__, self))
        if isinstance(value, types.FunctionType) and _is_users(value):
            # The entry is made first, as modules may name each other's functions.
            if value not in self.followed:
                self.followed[value] = value
                self.followed[value] = swapped(value, self)
            return self.followed[value]
        if library_of(value) == "jax" and callable(value) and not isinstance(value, type):
            return lambda *args, **kwargs: self.array(replay(value, *args, **kwargs))
        if callable(value) and not isinstance(value, type) and _is_users(type(value).__call__):
            return _Seen(value, self)
        return for_symbols(value)

    def array(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | jax.Array) or not value.ndim or value.dtype.kind not in "iuf":
            return np.asarray(value) if isinstance(value, jax.Array) else value
        symbol = as_symbol(self.recorder, np.asarray(value))
        return symbol if value.dtype.kind == "f" else symbol.as_whole(int(value.max()) + 1 if value.min() >= 0 else 0)


def _is_users(value: Any) -> bool:
    """Whether a module or a function is the user's own, rather than installed."""
    path = value.__code__.co_filename if inspect.isfunction(value) else getattr(value, "__file__", None)
    return isinstance(path, str) and not path.startswith((*_INSTALLED, "<frozen"))


class _Seen:
    """A module or an object, whose attributes are swapped as they are read."""

    def __init__(self, target: Any, swap: Swap) -> None:
        self._target, self._swap = target, swap

    def __getattr__(self, name: str) -> Any:
        return self._swap(getattr(self._target, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._swap(self._target.__call__)(*args, **kwargs)


class _Indexed:
    def __getitem__(self: Any, key: Any) -> Any:
        if not isinstance(key, Symbol):
            return super().__getitem__(key)  # type: ignore[misc]
        return (look_up_key if isinstance(self, dict) else look_up)(self, key)


_List, _Tuple, _Dict = (type(kind.__name__, (_Indexed, kind), {}) for kind in (list, tuple, dict))


class _Cast(type):
    """`int` or `float`, which also take a traced truth or integer, and still serve in `isinstance` and as a dtype."""

    def __call__(cls, value: Any = 0, *args: Any) -> Any:
        if not isinstance(value, Symbol):
            return cls.__bases__[0](value, *args)
        if value.kind is float:
            raise Untraceable(f"it calls {cls.__name__}() on a traced number")
        return value.astype(cls.__bases__[0])

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__[0])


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


def _array(value: Any, dtype: Any = None) -> Any:
    """An array of symbols is one symbol, rather than an array of objects."""
    if find_recorder(value) is None:
        return np.asarray(value, dtype)
    return as_symbols(value)[0] if dtype is None else as_symbols(value)[0].astype(dtype)


def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: Any = False) -> Any:
    return np.logaddexp.reduce(_array(a) if b is None else _array(a) + np.log(b), axis=axis, keepdims=keepdims)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    return _array(x) - _logsumexp(x, axis, keepdims=True)


_NUMPY = _Seen(np, lambda value: _REWRITTEN.get(id(value), value))
_MAX, _MIN = partial(_extreme, max, np.maximum, jnp.maximum), partial(_extreme, min, np.minimum, jnp.minimum)
_MODULES = {scipy, scipy.special, scipy.linalg, jax, jax.nn, jax.scipy, jax.scipy.special}
_MAKERS = (np.array, np.asarray, np.zeros, np.ones, np.empty, np.full)

# Functions that do not defer to their arguments, as ufuncs do. They go by identity, as not every value has a hash.
_REWRITTEN: dict[int, Any] = {
    id(np.array): lambda value, dtype=None: _array(value, dtype).copy(),
    id(np.asarray): _array,
    id(np.empty): np.zeros,
    id(np.isscalar): lambda value: not value.shape if isinstance(value, Symbol) else np.isscalar(value),
    id(scipy.linalg.norm): np.linalg.norm,
    id(scipy.linalg.solve): np.linalg.solve,
    id(scipy.special.logsumexp): _logsumexp,
    id(scipy.special.log_softmax): _log_softmax,
    id(scipy.special.softmax): lambda x, axis=None: np.exp(_log_softmax(x, axis)),
    id(scipy.special.softplus): partial(np.logaddexp, 0.0),
    id(jax.nn.relu): lambda x: np.maximum(x, 0.0),
    id(jax.nn.softplus): partial(np.logaddexp, 0.0),
    id(jax.nn.sigmoid): scipy.special.expit,
    id(jax.nn.log_sigmoid): scipy.special.log_expit,
    id(jax.scipy.special.logsumexp): _logsumexp,
}
# Reading jax's most common functions as scipy's is several times quicker than asking jax what they do.
for _name in ("expit", "logit", "erf", "erfc", "ndtr", "log_ndtr", "gammaln", "xlogy"):
    _REWRITTEN[id(getattr(jax.scipy.special, _name))] = getattr(scipy.special, _name)

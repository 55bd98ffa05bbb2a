"""A stand-in for an array that records what NumPy, `scipy.special` and Python's operators do to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from decisolve.losses.graph import Builder, Step, Untraceable

# Filled in by `numpy_rules`, which writes each NumPy function in terms of symbols.
UFUNCS: dict[Any, Callable[..., Any]] = {}
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

# The longest array that a traced index may pick from.
MAX_CHOICES = 64

_ARRAY_METHODS = {"sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "cumsum", "cumprod", "dot", "clip"}
_ARRAY_METHODS |= {"round", "ravel", "squeeze", "take", "repeat", "diagonal", "trace", "copy"}


class Recorder(Builder):
    """A builder that also answers Python's `if`, following a planned path through the branches."""

    def __init__(self, *, fold: bool = False) -> None:
        super().__init__(fold=fold)
        self.plan: list[bool] = []
        self.path: dict[int, bool] = {}

    def decide(self, condition: int) -> bool:
        if condition not in self.path:
            if len(self.path) > 256:
                raise Untraceable("it loops for as long as a traced value says")
            self.path[condition] = self.plan[len(self.path)] if len(self.path) < len(self.plan) else True
        return self.path[condition]


def _operator(ufunc: Any) -> tuple[Any, Any]:
    return lambda self, other: UFUNCS[ufunc](self, other), lambda self, other: UFUNCS[ufunc](other, self)


class Symbol:
    """One step of a graph under construction. `boolean` marks a truth, on which `&`, `|` and `~` are logic."""

    __slots__ = ("boolean", "index", "recorder")

    def __init__(self, recorder: Recorder, index: int, boolean: bool = False) -> None:
        self.recorder, self.index, self.boolean = recorder, index, boolean

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recorder.steps[self.index].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return np.transpose(self)  # type: ignore[call-overload]

    __add__, __radd__ = _operator(np.add)
    __sub__, __rsub__ = _operator(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide)
    __mod__, __rmod__ = _operator(np.remainder)
    __pow__, __rpow__ = _operator(np.power)
    __matmul__, __rmatmul__ = _operator(np.matmul)
    __and__, __rand__ = _operator(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor)
    __lt__, __gt__ = _operator(np.less)
    __le__, __ge__ = _operator(np.less_equal)
    __eq__ = _operator(np.equal)[0]
    __ne__ = _operator(np.not_equal)[0]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Symbol:
        return apply("neg", self)

    def __pos__(self) -> Symbol:
        return self

    def __abs__(self) -> Symbol:
        return apply("abs", self)

    def __invert__(self) -> Any:
        return UFUNCS[np.invert](self)

    def __round__(self, digits: int | None = None) -> Any:
        return FUNCTIONS[np.round](self, digits or 0)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise Untraceable("it asks whether a whole array is true")
        return self.recorder.decide(truth(self.reshape(()) if self.shape else self).index)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a number has no len()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Symbol]:
        return iter([self[i] for i in range(len(self))])

    def __getitem__(self, key: Any) -> Symbol:
        if isinstance(key, Symbol) and not key.shape and not key.boolean and len(self) <= MAX_CHOICES:
            # A traced index picks by comparison. Out of range it gives NaN, where the function itself would fail.
            found = np.nan * np.ones(self.shape[1:])
            for index, entry in enumerate(self):
                found = np.where((key == index) | (key == index - len(self)), entry, found)  # type: ignore[call-overload]
            return found  # type: ignore[return-value]
        return rearrange(lambda positions: positions[key], self)

    def __setitem__(self, key: Any, value: Any) -> None:
        def assign(positions: Any, new: Any) -> Any:
            positions[key] = new
            return positions

        if isinstance(key, Symbol) and key.boolean and key.shape == self.shape and not np.shape(value):
            self.index = FUNCTIONS[np.where](key, value, self).index
        else:
            self.index = rearrange(assign, self, value).index

    def reshape(self, *shape: Any) -> Symbol:
        return rearrange(lambda positions: positions.reshape(*shape), self)

    def flatten(self) -> Symbol:
        return self.reshape(-1)

    def item(self) -> Symbol:
        return self.reshape(())

    def astype(self, dtype: Any) -> Any:
        kind = np.dtype(dtype).kind
        if kind == "b":
            return truth(self)
        return Symbol(self.recorder, self.index) if self.boolean or kind == "f" else UFUNCS[np.trunc](self)

    def __getattr__(self, name: str) -> Any:
        # np.exp on an array of objects, such as np.array([a, b]), calls each element's method of that name.
        function = getattr(np, name, None) if not name.startswith("_") else None
        if name not in _ARRAY_METHODS and not isinstance(function, np.ufunc):
            raise AttributeError(name)
        return lambda *args, **kwargs: function(self, *args, **kwargs)  # type: ignore[misc]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and ufunc in UFUNCS and not kwargs:
            return UFUNCS[ufunc](*args)
        if method == "reduce" and ufunc in UFUNCS:
            return reduce(UFUNCS[ufunc], *args, **{"axis": 0, **kwargs})
        raise Untraceable(f"it calls {ufunc.__name__}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            raise Untraceable(f"it calls numpy.{function.__name__}")
        return FUNCTIONS[function](*args, **kwargs)


def find_recorder(value: Any) -> Recorder | None:
    """The recorder of the first symbol in `value`, which may be nested."""
    if isinstance(value, Symbol):
        return value.recorder
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        return next((recorder for recorder in map(find_recorder, value) if recorder is not None), None)
    return None


def as_symbol(recorder: Recorder, value: Any) -> Symbol:
    """`value` as a symbol: a constant, a symbol, or a nested sequence of them."""
    if isinstance(value, Symbol):
        if value.recorder is not recorder:
            raise Untraceable("it keeps a value from an earlier call")
        return value
    if type(value) in (int, float):
        return Symbol(recorder, recorder.literal(value))
    if find_recorder(value) is None:
        return Symbol(recorder, recorder.literal(value), np.asarray(value).dtype == bool)
    if isinstance(value, np.ndarray) and not value.ndim:
        return as_symbol(recorder, value.item())
    return rearrange(lambda *parts: np.stack(parts), *value)


def as_symbols(*values: Any) -> list[Symbol]:
    """Operands as symbols of one recorder. At least one must already be traced."""
    recorder = find_recorder(values)
    assert recorder is not None
    return [as_symbol(recorder, value) for value in values]


def apply(op: str, *operands: Any, param: Any = None, boolean: bool = False) -> Symbol:
    """Record an elementwise operation."""
    symbols = as_symbols(*operands)
    recorder = symbols[0].recorder
    return Symbol(recorder, recorder.apply(op, *[symbol.index for symbol in symbols], param=param), boolean)


def truth(value: Any) -> Any:
    """1 where `value` is not 0."""
    if not isinstance(value, Symbol):
        return truth(*as_symbols(value)) if find_recorder(value) else np.asarray(value) != 0
    return value if value.boolean else apply("sub", 1.0, apply("eq", value, 0.0), boolean=True)


def rearrange(function: Callable[..., Any], *operands: Any) -> Any:
    """Record a function that only moves elements about, by running it on their positions. It may fill in zeros."""
    symbols = as_symbols(*operands)
    recorder = symbols[0].recorder
    starts = np.cumsum([1] + [symbol.size for symbol in symbols])
    moved = function(*(start + np.arange(symbol.size).reshape(symbol.shape) for start, symbol in zip(starts, symbols)))
    sources = [recorder.literal(0.0)] + [symbol.index for symbol in symbols]
    boolean = all(symbol.boolean for symbol in symbols)

    def pick(positions: Any) -> Symbol:
        return Symbol(recorder, recorder.take(sources, np.asarray(positions)), boolean)

    return [pick(part) for part in moved] if isinstance(moved, list | tuple) else pick(moved)


def reduce(combine: Callable[..., Any], operand: Any, axis: Any = None, keepdims: bool = False) -> Symbol:
    """Record a reduction. All but sums become a tree of pairwise steps, so they need no rules of their own."""
    (symbol,) = as_symbols(operand)
    axes = tuple(range(symbol.ndim)) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, symbol.ndim)
    kept = tuple(size for i, size in enumerate(symbol.shape) if i not in axes)
    if combine is UFUNCS[np.add]:
        index = symbol.recorder.add(Step("sum", (symbol.index,), kept, tuple(sorted(axes)))) if axes else symbol.index
        result = Symbol(symbol.recorder, index)
    else:
        parts = rearrange(lambda p: np.moveaxis(p, axes, range(len(axes))).reshape(-1, *kept), symbol)
        odd = []
        while (count := len(parts)) > 1:
            odd += [parts[-1]] * (count % 2)
            parts = combine(parts[: count // 2], parts[count // 2 : count // 2 * 2])
        result = parts[0]
        for part in odd:
            result = combine(result, part)
    return result.reshape([1 if i in axes else size for i, size in enumerate(symbol.shape)]) if keepdims else result

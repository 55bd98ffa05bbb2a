"""NumPy and `scipy.special` functions, written in terms of the few operations that a graph has."""

import math
import string
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from decisolve.arrays import polynomial
from decisolve.losses.graph import Step, Untraceable
from decisolve.losses.primitives import CURVES
from decisolve.losses.tracer.symbols import (
    FUNCTIONS,
    UFUNCS,
    Symbol,
    apply,
    as_symbols,
    find_recorder,
    rearrange,
    reduce,
    truth,
)

MAX_KNOTS = 256
MAX_SORTED = 12


def _power(base: Any, exponent: Any) -> Any:
    # Small whole exponents and square roots are part of the structure: they are much faster, and keep their sign.
    if not isinstance(exponent, Symbol) and np.ndim(exponent) == 0:
        if exponent == 0.5:
            return apply("sqrt", base)
        if exponent == 1:
            return base
        if exponent != 0 and abs(exponent) <= 16 and exponent == int(exponent):
            return apply("power", base, param=int(exponent))
    return apply("pow", base, exponent)


def _not(p: Any) -> Any:
    return apply("sub", 1.0, truth(p), boolean=True) if find_recorder(p) else np.logical_not(p)


def _and(p: Any, q: Any) -> Symbol:
    return apply("mul", truth(p), truth(q), boolean=True)


def _or(p: Any, q: Any) -> Symbol:
    return _not(_and(_not(p), _not(q)))


def _xor(p: Any, q: Any) -> Symbol:
    return _or(_and(p, _not(q)), _and(_not(p), q))


def _on_truths(logic: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*operands: Any) -> Any:
        if not all(symbol.boolean for symbol in as_symbols(*operands)):
            raise Untraceable("it works on the bits of a number")
        return logic(*operands)

    return rule


def _where(condition: Any, yes: Any, no: Any) -> Symbol:
    condition, yes, no = as_symbols(condition, yes, no)
    return apply("where", truth(condition), yes, no, boolean=yes.boolean and no.boolean)


def _xlogy(x: Any, y: Any, log: Any = np.log) -> Any:
    x, y = as_symbols(x, y)
    if x.index == y.index and log is np.log:
        return apply("xlogx", x)
    # As a branch on the action it would hide that it is linear in x, and have the wrong slope at 0.
    if x.recorder.finish([x.index]).on_action[-1] and not y.recorder.finish([y.index]).on_action[-1]:
        return x * np.maximum(log(y), -1e300)
    return np.where(x == 0, 0.0, x * log(y))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, limit in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        a = a if bound is None else limit(a, bound)
    return a


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = np.where(condition, choice, default)
    return default


def _piecewise(x: Any, condlist: Any, funclist: Any) -> Any:
    conditions = list(condlist) if isinstance(condlist, list | tuple) else [condlist]
    pieces = [piece(x) if callable(piece) else piece for piece in funclist]
    return _select(conditions[::-1], pieces[: len(conditions)][::-1], *pieces[len(conditions) :])


def _sort(a: Symbol) -> Any:
    if a.ndim != 1 or len(a) > MAX_SORTED:
        raise Untraceable(f"it sorts a matrix, or more than {MAX_SORTED} numbers")
    entries: list[Any] = list(a)
    for end in range(len(entries) - 1, 0, -1):
        for i in range(end):
            entries[i : i + 2] = np.minimum(entries[i], entries[i + 1]), np.maximum(entries[i], entries[i + 1])
    return np.stack(entries)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    if len(xp) > MAX_KNOTS or (not find_recorder(xp) and not (np.diff(xp) > 0).all()):
        raise Untraceable(f"it interpolates over more than {MAX_KNOTS} knots, or knots that do not rise")
    xp, fp = list(xp), list(fp)
    total = fp[0]
    for x0, x1, f0, f1 in zip(xp, xp[1:], fp, fp[1:]):
        total = total + (f1 - f0) / (x1 - x0) * (_clip(x, x0, x1) - x0)
    total = total if left is None else np.where(x < xp[0], left, total)
    return total if right is None else np.where(x > xp[-1], right, total)


def _einsum(subscripts: str, *operands: Any, optimize: Any = None) -> Any:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    labels = given.split(",")
    if "." in subscripts or any(len(set(label)) < len(label) for label in labels):
        raise Untraceable("it calls einsum with an ellipsis or a diagonal")
    letters = sorted(set(given) - {","})
    wanted = wanted if arrow else "".join(letter for letter in letters if given.count(letter) == 1)
    order = wanted + "".join(letter for letter in letters if letter not in wanted)

    def aligned(label: str, symbol: Symbol) -> Symbol:
        present = "".join(letter for letter in order if letter in label)
        missing = [axis for axis, letter in enumerate(order) if letter not in label]
        return rearrange(lambda p: np.expand_dims(np.einsum(f"{label}->{present}", p), missing), symbol)

    *others, last = map(aligned, labels, as_symbols(*operands))
    axes = tuple(range(len(wanted), len(order)))
    if not others or not axes or others[-1].index == last.index:
        return reduce(UFUNCS[np.add], math.prod(others[1:] + others[:1], start=last), axes)
    rest = math.prod(others[1:], start=others[0])
    shape = np.broadcast_shapes(rest.shape, last.shape)[: len(wanted)]
    return Symbol(last.recorder, last.recorder.add(Step("dot", (rest.index, last.index), shape, axes)))


def _matmul(p: Any, q: Any) -> Any:
    p, q = as_symbols(p, q)
    if not (0 < p.ndim <= 8 and 0 < q.ndim <= 2) or p.shape[-1] != q.shape[0]:
        raise Untraceable("it multiplies matrices whose shapes do not match")
    rows, columns = string.ascii_lowercase[: p.ndim - 1], "z" * (q.ndim - 1)
    return _einsum(f"{rows}y,y{columns}->{rows}{columns}", p, q)


def _dot(p: Any, q: Any) -> Any:
    p, q = as_symbols(p, q)
    return _matmul(p, q) if p.ndim and q.ndim else p * q


def _mean(a: Symbol, axis: Any = None, keepdims: bool = False) -> Any:
    total = reduce(UFUNCS[np.add], a, axis, keepdims)
    return total / (a.size // total.size)


def _var(a: Symbol, axis: Any = None, ddof: int = 0) -> Any:
    total = reduce(UFUNCS[np.add], (a - _mean(a, axis, True)) ** 2, axis)
    return total / (a.size // total.size - ddof)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    if ord is not None and (ord < 1 or (axis is None and x.ndim > 1) or isinstance(axis, tuple)):
        raise Untraceable("it takes a matrix norm")
    if ord == np.inf:
        return np.max(abs(x), axis=axis, keepdims=keepdims)
    power = ord or 2
    return np.sum((x if power == 2 else abs(x)) ** power, axis=axis, keepdims=keepdims) ** (1 / power)


def _accumulate(combine: Any, a: Any, axis: int | None = None) -> Any:
    parts = list(a.flatten() if axis is None else np.moveaxis(a, axis, 0))
    for i in range(1, len(parts)):
        parts[i] = combine(parts[i - 1], parts[i])
    return np.stack(parts, axis=axis or 0)


def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        steps = np.arange(1, a.shape[axis])
        a = np.take(a, steps, axis) - np.take(a, steps - 1, axis)
    return a


def _move_one(function: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return rearrange(lambda positions: function(positions, *args, **kwargs), a)


def _move_many(function: Any, arrays: Any, *args: Any, **kwargs: Any) -> Any:
    return rearrange(lambda *positions: function(positions, *args, **kwargs), *arrays)


UFUNCS.update({curve.numpy: partial(apply, name) for name, curve in CURVES.items()})
_COMPOSED: dict[Any, Any] = {
    np.add: partial(apply, "add"),
    np.subtract: partial(apply, "sub"),
    np.multiply: partial(apply, "mul"),
    np.divide: partial(apply, "div"),
    np.negative: partial(apply, "neg"),
    np.maximum: partial(apply, "max"),
    np.minimum: partial(apply, "min"),
    np.fmax: partial(apply, "max"),
    np.fmin: partial(apply, "min"),
    np.fabs: partial(apply, "abs"),
    np.remainder: partial(apply, "mod"),
    np.logaddexp: partial(apply, "logaddexp"),
    np.sin: partial(apply, "sin"),
    np.cos: partial(apply, "cos"),
    np.less: partial(apply, "lt", boolean=True),
    np.less_equal: partial(apply, "le", boolean=True),
    np.equal: partial(apply, "eq", boolean=True),
    np.greater: lambda p, q: apply("lt", q, p, boolean=True),
    np.greater_equal: lambda p, q: apply("le", q, p, boolean=True),
    np.not_equal: lambda p, q: _not(apply("eq", p, q, boolean=True)),
    np.logical_not: _not,
    np.logical_and: _and,
    np.logical_or: _or,
    np.logical_xor: _xor,
    np.invert: _on_truths(_not),
    np.bitwise_and: _on_truths(_and),
    np.bitwise_or: _on_truths(_or),
    np.bitwise_xor: _on_truths(_xor),
    np.power: _power,
    np.float_power: _power,
    np.matmul: _matmul,
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.square: lambda x: x**2,
    np.reciprocal: lambda x: 1 / x,
    np.tan: lambda x: np.sin(x) / np.cos(x),
    np.exp2: lambda x: np.exp(x * math.log(2)),
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.ceil: lambda x: -np.floor(-x),
    np.trunc: lambda x: np.floor(np.maximum(x, 0.0)) + np.ceil(np.minimum(x, 0.0)),
    np.floor_divide: lambda p, q: np.floor(p / q),
    np.fmod: lambda p, q: np.sign(p) * (abs(p) % abs(q)),
    np.hypot: lambda p, q: np.sqrt(p**2 + q**2),
    np.copysign: lambda p, q: np.where(q < 0, -abs(p), abs(p)),
    np.heaviside: lambda x, at_zero: (x > 0) + (x == 0) * at_zero,
    np.deg2rad: lambda x: x * (np.pi / 180),
    np.radians: lambda x: x * (np.pi / 180),
    np.rad2deg: lambda x: x * (180 / np.pi),
    np.degrees: lambda x: x * (180 / np.pi),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    special.ndtr: lambda x: 0.5 * special.erfc(x * -math.sqrt(0.5)),
    special.log_ndtr: lambda x: np.log(special.ndtr(x)),
    special.logit: lambda p: np.log(p) - np.log1p(-p),
    special.log_expit: lambda x: -np.logaddexp(0.0, -x),
    special.betaln: lambda p, q: special.gammaln(p) + special.gammaln(q) - special.gammaln(p + q),
    special.ndtri: lambda p: math.sqrt(2) * special.erfinv(2 * p - 1),
    special.cbrt: np.cbrt,
    special.exp2: np.exp2,
    special.exp10: lambda x: np.exp(x * math.log(10)),
    special.expm1: np.expm1,
    special.log1p: np.log1p,
    special.xlogy: _xlogy,
    special.xlog1py: partial(_xlogy, log=np.log1p),
    special.entr: lambda x: -_xlogy(x, x),
    special.rel_entr: lambda x, y: _xlogy(x, x) - _xlogy(x, y),
    special.kl_div: lambda x, y: _xlogy(x, x) - _xlogy(x, y) - x + y,
    special.huber: lambda delta, r: np.where(abs(r) <= delta, 0.5 * r**2, delta * (abs(r) - 0.5 * delta)),
    special.pseudo_huber: lambda delta, r: delta**2 * (np.sqrt(1 + (r / delta) ** 2) - 1),
}
UFUNCS.update(_COMPOSED)

_FUNCTIONS: dict[Any, Any] = {
    np.where: _where,
    np.clip: _clip,
    np.select: _select,
    np.interp: _interp,
    np.einsum: _einsum,
    np.dot: _dot,
    np.mean: _mean,
    np.var: _var,
    np.diff: _diff,
    np.polyval: lambda p, x: polynomial([*p][::-1], x),
    np.linalg.norm: _norm,
    np.sum: partial(reduce, UFUNCS[np.add]),
    np.prod: partial(reduce, np.multiply),
    np.max: partial(reduce, np.maximum),
    np.amax: partial(reduce, np.maximum),
    np.min: partial(reduce, np.minimum),
    np.amin: partial(reduce, np.minimum),
    np.cumsum: partial(_accumulate, np.add),
    np.cumprod: partial(_accumulate, np.multiply),
    np.any: lambda a, axis=None: reduce(_or, truth(a), axis),
    np.all: lambda a, axis=None: reduce(_and, truth(a), axis),
    np.count_nonzero: lambda a, axis=None: np.sum(truth(a), axis),
    np.std: lambda a, axis=None, ddof=0: np.sqrt(_var(a, axis, ddof)),
    np.average: lambda a, weights=None: _mean(a) if weights is None else _dot(a, weights) / np.sum(weights),
    np.outer: lambda p, q: _einsum("i,j", p, q),
    np.inner: lambda p, q: _einsum("i,i", p, q),
    np.trace: lambda a: np.sum(np.diagonal(a)),
    np.round: lambda a, decimals=0: np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a),
    np.isclose: lambda a, b, rtol=1e-5, atol=1e-8: abs(a - b) <= atol + rtol * abs(b),
    np.append: lambda a, b: rearrange(np.append, a, b),
    np.zeros_like: lambda a: as_symbols(a, np.zeros(a.shape))[1],
    np.ones_like: lambda a: as_symbols(a, np.ones(a.shape))[1],
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a: a.size,
    np.copy: lambda a: Symbol(a.recorder, a.index, a.boolean),
    np.full_like: lambda a, fill_value: fill_value + np.zeros(a.shape),
    np.vdot: lambda p, q: _dot(np.ravel(p), np.ravel(q)),
    np.piecewise: _piecewise,
    np.sort: _sort,
    np.median: lambda a: np.mean(_sort(a.flatten())[(a.size - 1) // 2 : a.size // 2 + 1]),
    np.ptp: lambda a: a.max() - a.min(),
}
FUNCTIONS.update(_FUNCTIONS)
for _name in ("concatenate", "stack", "hstack", "vstack", "column_stack"):
    FUNCTIONS[getattr(np, _name)] = partial(_move_many, getattr(np, _name))
for _name in (
    *("reshape", "ravel", "squeeze", "expand_dims", "atleast_1d", "broadcast_to", "transpose", "moveaxis", "swapaxes"),
    *("take", "flip", "roll", "tile", "repeat", "split", "delete", "diag", "diagonal", "tril", "triu"),
):
    FUNCTIONS[getattr(np, _name)] = partial(_move_one, getattr(np, _name))

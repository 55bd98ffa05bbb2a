"""Functions that XLA computes one number at a time on the CPU, in forms that it vectorises: 2 to 6 times faster.

They are good to a few roundings, so they serve wherever the result does not decide a kink or a jump.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decisolve.arrays import polynomial
from decisolve.losses.primitives import Ops

_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD  # The bits of sqrt(1 / 2).


def log(x: Any) -> Any:
    # x = m 2^k with m within a factor sqrt(2) of 1, where the series of 2 atanh((m - 1) / (m + 1)) converges quickly.
    bits: Any = jnp.asarray(x).view(np.int64)
    k = (bits - _ROOT_HALF_BITS) >> 52
    m = (bits - (k << 52)).view(np.float64)
    s = (m - 1) / (m + 1)
    found = k.astype(np.int32) * math.log(2) + 2 * s * polynomial([1 / n for n in range(1, 22, 2)], s * s)
    return jnp.where(x > 0, jnp.where(x < np.inf, found, np.inf), jnp.where(x == 0, -np.inf, np.nan))


def log1p(x: Any) -> Any:
    small = x * polynomial([(-1.0) ** n / (n + 1) for n in range(9)], x)
    return jnp.where(jnp.abs(x) < 2**-6, small, log(1 + x))


def expm1(x: Any) -> Any:
    return jnp.where(
        jnp.abs(x) < 0.25, x * polynomial([1 / math.factorial(n) for n in range(1, 13)], x), jnp.exp(x) - 1
    )


def cosh(x: Any) -> Any:
    grown = jnp.exp(jnp.abs(x))
    return 0.5 * grown + 0.5 / grown


def logcosh(x: Any) -> Any:
    size = jnp.abs(x)
    return jnp.where(size < 1e-4, 0.5 * x * x, size + log(0.5 + 0.5 * jnp.exp(-2 * size)))


def sinh(x: Any) -> Any:
    grown = jnp.exp(jnp.abs(x))
    small = x * polynomial([1 / math.factorial(n) for n in range(1, 13, 2)], x * x)
    large = 0.5 * grown - 0.5 / grown
    return jnp.where(jnp.abs(x) < 0.25, small, jnp.where(x < 0, -large, large))


def power(x: Any, y: Any) -> Any:
    if jnp.size(y) > 1:
        return _any_power(x, y)
    # The power 1.5 and its slope need only a root. The choice is made at run time, so no exponent compiles again.
    x, y = x * jnp.ones_like(y), jnp.reshape(y, ())
    forms = [lambda: _any_power(x, y), lambda: jnp.sqrt(x), lambda: x * jnp.sqrt(x)]
    return jax.lax.switch(1 * (y == 0.5) + 2 * (y == 1.5), forms)


def _any_power(x: Any, y: Any) -> Any:
    size = jnp.where((y == 0) | (x == 1), 1.0, jnp.exp(y * log(jnp.abs(x))))
    sign = jnp.where(jnp.floor(y) != y, np.nan, jnp.where(jnp.floor(y / 2) * 2 == y, 1.0, -1.0))
    return jnp.where((x < 0) | (jnp.signbit(x) & (sign < 0)), sign * size, size)


def logaddexp(p: Any, q: Any) -> Any:
    return jnp.maximum(p, q) + log1p(jnp.exp(jnp.where(p == q, 0.0, -jnp.abs(p - q))))


FAST_OPS: Ops = {
    "log": log,
    "log1p": log1p,
    "expm1": expm1,
    "cosh": cosh,
    "sinh": sinh,
    "logcosh": logcosh,
    "logaddexp": logaddexp,
    "pow": power,
}

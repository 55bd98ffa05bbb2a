"""Every supported function traces, in each spelling, to a graph with the right values and slopes."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import jax.scipy.stats
import numpy as np
import pytest
import scipy.special

import decisolve as ds
from decisolve.losses.fast_math import FAST_OPS
from decisolve.losses.primitives import CURVES, NUMPY_OPS
from decisolve.losses.reading import read_loss

RNG = np.random.default_rng(0)
MATRIX, ORDER = RNG.normal(size=(3, 3)), np.array([2, 0, 0])

# `e` is a vector of three entries between 0.1 and 0.9.
SHARED = [
    "xp.sum(e**2) ** 0.5 + xp.linalg.norm(e, 1) + xp.linalg.norm(e, xp.inf)",
    "xp.prod(e) + xp.max(e) - xp.min(e) + xp.mean(e) + xp.var(e)",
    "e @ MATRIX @ e + xp.dot(MATRIX, e)[1] + xp.einsum('i,ij->j', e, MATRIX)[2] + xp.outer(e, e).T[0, 1]",
    "xp.cumsum(e)[1] * xp.cumprod(e)[2] + xp.diff(e).sum() + e[::-1][0] + e[ORDER].sum()",
    "xp.concatenate([e, 2 * e]).reshape(2, 3).sum(axis=0)[1] + xp.stack([e[0], e[2]]).max() + xp.roll(e, 1)[0]",
    "xp.array([e[0], 2 * e[1]]).sum() + xp.asarray(e)[2]",
    "xp.sum(xp.where((e > 0.3) & ~(e > 0.6) | (e < 0.2), e, -e)) + xp.any(e > 0.5) + 2.0 * xp.all(e > 0.2)",
    "xp.sum(xp.clip(e, 0.3, 0.6) + xp.floor(9 * e) + xp.ceil(9 * e) + xp.round(9 * e) + (9 * e) % 2 + (9 * e) // 2)",
    "xp.sum(xp.sin(e) + xp.cos(e) * xp.tan(e) + xp.log10(e) + xp.exp2(e) + xp.hypot(e, 2) + xp.sign(e - 0.5) + 3**e)",
    "xp.interp(e[0], xp.array([0, 0.5, 1]), xp.array([1, -2, 4])) + xp.logaddexp(e[1], e[2]) + e[0] ** e[1]",
    "(sp.expit(e) + sp.ndtr(e) + sp.logit(e) + sp.xlogy(e, e) + sp.xlogy(2.0, e) + sp.gammaln(e) + sp.erf(e)).sum()",
]
JAX_ONLY = [
    "(jax.nn.relu(e - 0.5) + jax.nn.softplus(e) + jax.nn.sigmoid(e) + jax.nn.log_sigmoid(e)).sum()",
    "jax.nn.logsumexp(e) + jax.nn.softmax(e)[0] + jax.scipy.stats.norm.cdf(e[0]) + jax.scipy.stats.norm.pdf(e[1])",
    "e.at[0].set(e[1] ** 2).sum() + jax.lax.cond(e[0] > 0.5, lambda: e[1], lambda: e[2])",
]


def check(function, shape):
    """Values against the function, and two orders of slopes against central differences."""
    states, actions = RNG.uniform(0, 0.4, (1, 12, *shape)), RNG.uniform(0.1, 0.5, (1, 12, *shape))
    loss = read_loss(function, ds.Reals(shape), states)
    assert loss.traced, loss.reason
    values, slopes, bends = loss.derivatives(actions, states, {}, 2)
    with jax.enable_x64(True):
        np.testing.assert_allclose(values[0], [function(a, x) for a, x in zip(actions[0], states[0])], rtol=1e-12)
    step = 1e-6 * (np.eye(3)[1] if shape else 1)
    above, below = (loss.derivatives(actions + side * step, states, {}, 1) for side in (1, -1))
    for found, high, low in zip((slopes, bends), above, below):
        np.testing.assert_allclose(found[..., 1] if shape else found, (high - low) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CURVES)
def test_each_curve(name):
    check(lambda a, x: CURVES[name].numpy(a + x), ())


@pytest.mark.parametrize("body", SHARED)
def test_numpy_spelling(body):
    check(eval(f"lambda a, x: (lambda e: {body})(a + x)", globals() | {"xp": np, "sp": scipy.special}), (3,))


@pytest.mark.parametrize("body", SHARED + JAX_ONLY)
def test_jax_spelling(body):
    # Under jit the function can only be read through its jaxpr.
    inner = jax.jit(eval(f"lambda e: {body}", globals() | {"xp": jnp, "sp": jax.scipy.special}))
    check(lambda a, x: inner(a + x), (3,))


def test_an_unknown_primitive_is_solved_but_not_proven():
    draws = RNG.normal(size=(200, 3))
    decision = ds.bayes_action(lambda a, x: (a - x[jnp.argsort(x)[1]]) ** 2, draws)
    assert decision.action == pytest.approx(np.median(draws, axis=1).mean(), abs=1e-7)
    assert not decision.certified


def test_a_trace_that_differs_from_the_function_is_not_used():
    decision = ds.bayes_action(lambda a, x: (a - x - isinstance(x, float)) ** 2, [1.0, 2.0])
    assert (decision.action, decision.certified) == (pytest.approx(2.5), False)


@pytest.mark.parametrize("name", FAST_OPS)
def test_vectorised_functions_match_numpy(name):
    sizes = np.concatenate([np.logspace(-300, 300, 601), RNG.uniform(0, 3, 3000), [0, 1, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes])
    args = [x] if name not in ("pow", "logaddexp") else [x[np.isfinite(x), None], np.array([-3, -0.5, 0, 1.5, 2])]
    with jax.enable_x64(True), np.errstate(all="ignore"):
        found, expected = FAST_OPS[name](*map(jnp.asarray, args)), NUMPY_OPS[name](*args)
    # A power multiplies the log's rounding by up to 700, and the other two cancel where they come near 0.
    rtol, atol = {"pow": (3e-13, 1e-307), "logaddexp": (2e-14, 3e-16), "logcosh": (2e-14, 3e-16)}.get(
        name, (2e-14, 1e-307)
    )
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol)

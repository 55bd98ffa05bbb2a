"""A solve sees the loss as it is now, and leaves the user's arrays, jax settings and random state alone."""

import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import decisolve as ds

RNG = np.random.default_rng(5)
X = RNG.normal(size=1000)
BATCH = RNG.normal(size=(200, 1000))
SHIFT = 1.0


@pytest.mark.parametrize("absolute", [abs, jnp.abs])
def test_a_changed_global_or_closure_is_seen(absolute, monkeypatch):
    table = np.array([1.0])
    loss = lambda a, x: absolute(a - x - SHIFT - table[0]) ** 2
    assert ds.bayes_action(loss, X).action == pytest.approx(X.mean() + 2)
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    table[0] = 3.0
    assert ds.bayes_action(loss, X).action == pytest.approx(X.mean() + 8)


def test_a_changed_constant_or_batch_size_does_not_recompile():
    compiles = []
    listen = lambda event, *_, **__: compiles.append(event) if event.endswith("backend_compile_duration") else None
    solve = lambda c, rows: ds.bayes_action(lambda a, x: np.exp(c * (a - x)) - a * c, ds.Draws(BATCH[:rows], batch=0))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        solve(0.3, 200)
        assert compiles
        compiles.clear()
        for c, rows in [(1, 200), (2.0, 170), (-0.5, 150)]:
            np.testing.assert_allclose(solve(c, rows).action, -np.log(np.exp(-c * BATCH[:rows]).mean(axis=1)) / c)
        assert not compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_the_users_float32_jax_code_works_before_and_after():
    costs = np.array([0.1, 0.2, 123456789.0])
    theirs = jax.jit(lambda v: jnp.sum(v * costs))
    before = theirs(1.0)
    decision = ds.bayes_action(lambda a, x: (a - x - jnp.sum(jnp.asarray(costs))) ** 2, X)
    assert decision.action == pytest.approx(X.mean() + costs.sum(), abs=1e-6)
    assert theirs(1.0) == before == jax.jit(lambda v: jnp.sum(costs * v))(1.0)
    assert before.dtype == jnp.ones(1).dtype == np.float32


def test_draws_and_random_state_are_untouched_even_by_a_loss_that_writes():
    def loss(a, x):
        x -= a
        return float(np.sum(x**2))

    draws, state = BATCH[:20, :2].copy(), np.random.get_state()[1:3]
    first, second = (ds.bayes_action(loss, draws, ds.Reals(2)) for _ in range(2))
    np.testing.assert_array_equal(draws, BATCH[:20, :2])
    np.testing.assert_array_equal(first.action, second.action)
    np.testing.assert_equal(np.random.get_state()[1:3], state)


def test_calls_from_several_threads():
    def solve(i):
        q, draws = (i + 1.03) / 18.1, BATCH if i % 2 else BATCH[i : i + 1]
        maximum = jnp.maximum if i % 3 else max
        found = ds.bayes_action(lambda a, x: maximum(q * (x - a), (1 - q) * (a - x)), ds.Draws(draws, batch=0))
        return (found.action == np.quantile(draws, q, axis=1, method="inverted_cdf")).all()

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(solve, range(16)))


def test_fresh_lambdas_leave_nothing_behind():
    def solve(count):
        for c in RNG.uniform(1, 9, count):
            ds.bayes_action(lambda a, x, c=c: max(c * (x - a), a - x), X)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = solve(20)
        assert solve(200) - before < 20_000
    finally:
        tracemalloc.stop()


def test_a_decision_is_frozen_and_travels_with_its_errors():
    draws = X.copy()
    decision = ds.bayes_action(lambda a, x: (a - x) ** 2, draws)
    draws[:] = 0
    copy = pickle.loads(pickle.dumps(decision))
    assert (copy.action, copy.mcse) == (decision.action, pytest.approx(X.std() / len(X) ** 0.5, rel=0.2))
    with pytest.raises(AttributeError):
        decision.action = 0


@pytest.mark.parametrize("actions", [ds.Reals(), [0.0, 1.0]])
def test_a_rare_state_outside_a_table_raises_the_users_own_error(actions):
    costs, states = np.array([1.0, 2.0, 4.0]), np.arange(500) % 3
    states[123] = 7
    with pytest.raises(IndexError):
        ds.bayes_action(lambda a, x: abs(a - costs[x]), states, actions)


def test_a_batch_is_solved_while_the_user_has_turned_jit_off():
    draws = np.random.default_rng(1).normal(size=(200, 1000))
    with jax.disable_jit():
        assert ds.bayes_action(ds.losses.squared, ds.Draws(draws, batch=0)).action == pytest.approx(draws.mean(axis=1))


def test_tails_may_underflow_while_the_user_has_numpy_raise():
    coin = ds.Problem(ds.losses.squared, lambda p: stats.binom(100, p))
    with np.errstate(all="raise"):
        assert ds.bayes_action(ds.losses.absolute, stats.norm(3)).action == pytest.approx(3)
        assert ds.credible_set(stats.norm(), 0.95).intervals.max() == pytest.approx(1.959964)
        assert coin.minimax(ds.Reals(lower=0, upper=1)).risk == pytest.approx(1 / (4 * 11**2))
        assert coin.bayes_rule(stats.beta(2, 2))(30) == pytest.approx(32 / 104)

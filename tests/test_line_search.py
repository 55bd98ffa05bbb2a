"""A black box over one number: the global minimum, in few passes over the draws where the risk allows it."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import decisolve as ds

RANDOM = np.random.default_rng(3)
X = RANDOM.normal(size=3000)
MODES = np.where(np.arange(3000) % 10 < 3, 6 + 0.2 * X, X)
FLAG = (np.arange(3000) == 1234) * 1.0


def hidden(number):
    """The same number or array, by a way that cannot be traced."""
    return np.frombuffer(np.asarray(number, float).tobytes()).reshape(np.shape(number))


@pytest.mark.parametrize(
    ("formula", "most_passes"),
    [
        (lambda miss: math.exp(miss) - miss, 8),
        (lambda miss: math.fabs(miss), 16),
        (lambda miss: math.log1p(miss * miss), 10),
    ],
    ids=["smooth", "kinked", "not convex"],
)
def test_one_clear_dip_takes_few_passes_over_the_draws(formula, most_passes):
    calls = []
    decision = ds.bayes_action(lambda a, x: calls.append(a) or formula(a - x), X)
    assert len(calls) < most_passes * len(X)
    nearby = [np.mean([formula(decision.action + step - x) for x in X]) for step in (-1e-6, 1e-6)]
    assert decision.risk <= min(nearby) + 1e-15


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.integers(1, 400), st.floats(0.02, 0.98), st.integers(-9, 12), st.booleans())
def test_a_pinball_loss_ends_on_the_exact_draw(count, level, power, weighted):
    draws, weights = X[:count] * 10.0**power, np.exp(X[-count:]) if weighted else np.ones(count)
    loss = lambda a, x: np.maximum(level * (x - hidden(a)), (1 - level) * (a - x))
    decision = ds.bayes_action(loss, ds.Draws(draws, weights=weights))
    risks = np.average(loss(draws[:, None], draws), axis=1, weights=weights)
    assert decision.risk <= risks.min() * (1 + 1e-13)
    assert decision.action == draws[risks.argmin()] or np.sort(risks)[1] <= risks.min() * (1 + 1e-12)


HARD = {
    "a narrow better mode": (lambda a, x, flag: 1 - np.exp(-8 * (a - x) ** 2), MODES),
    "a window in the action": (lambda a, x, flag: (a - x) ** 2 - 3 * (abs(a - 1.3) < 0.03), X),
    "a small jump": (lambda a, x, flag: (a - x) ** 2 + 0.05 * (x > a), X[:60]),
    "a rare loss": (lambda a, x, flag: (a - x) ** 2 + 2e4 * flag * (a < 1.5), X),
    "a rare gain": (lambda a, x, flag: (a - x) ** 2 - 3e4 * flag * np.exp(-8 * (a - 2.5) ** 2), X),
    "a rare draw among the others": (lambda a, x, flag: (a - x) ** 2 + 2e4 * (x == X[7]) * (a < 1.5), X),
}


@pytest.mark.parametrize("name", HARD)
def test_what_a_few_draws_could_hide_is_found(name):
    formula, x = HARD[name]
    flag = FLAG[: len(x)]
    decision = ds.bayes_action(lambda a, s: formula(hidden(a), s["x"], s["flag"]), {"x": x, "flag": flag})
    assert decision.risk <= min(formula(a, x, flag).mean() for a in [*np.linspace(-4, 8, 2401), *x[:60]]) + 1e-12


def test_each_problem_of_a_batch_keeps_its_own_params_bounds_and_weights():
    draws, weights = X[:2800].reshape(70, 40), RANDOM.exponential(size=(70, 40)) * (np.arange(40) > 2)
    shifts, upper = np.linspace(-3, 300, 70), np.where(np.arange(70) % 3, np.inf, 5.0)
    posterior, means = ds.Draws(draws, weights=weights, batch=0), np.average(draws, axis=1, weights=weights)
    for loss in (lambda a, x, c: -stats.norm.logpdf(a, x + c), lambda a, x, c: math.pow(a - x - c, 2)):
        real = ds.bayes_action(loss, posterior, ds.Reals(upper=upper), params={"c": shifts})
        np.testing.assert_allclose(real.action, np.minimum(means + shifts, upper), atol=1e-7)
        whole = ds.bayes_action(loss, posterior, ds.Integers(upper=upper), params={"c": shifts})
        np.testing.assert_array_equal(whole.action, np.minimum(np.round(means + shifts), upper))


def test_a_function_that_pools_its_arguments_is_called_one_draw_at_a_time():
    loss = lambda a, x: hidden(a) + 3 * np.max(np.append(x - a, 0))
    assert ds.bayes_action(loss, X[:100]).action == np.sort(X[:100])[66]


JOINT = {
    "a gain far away": lambda a, x, y, z: (
        (a - x) ** 2 - 3e3 * (abs(z - 0.5) + abs(y) < 0.2) * np.exp(-4 * (a - 2.5) ** 2)
    ),
    "a small jump": lambda a, x, y, z: (a - x) ** 2 + 5 * (abs(z - 0.5) + abs(y) < 0.3) * (a < 0.2),
    "a loss in the tails": lambda a, x, y, z: (a - x) ** 2 + 1500 * (z - y > 3.5) * (1 - np.tanh(2.5 * (a - 2))),
}


@pytest.mark.parametrize("name", JOINT)
@pytest.mark.parametrize("hide", [hidden, lambda a: math.fsum([a])], ids=["on arrays", "one action at a time"])
def test_a_rare_joint_event_is_not_overlooked(name, hide):
    states = dict(zip("xyz", np.random.default_rng(12).normal(size=(3, 2000))))
    decision = ds.bayes_action(lambda a, s: JOINT[name](hide(a), **s), states)
    assert decision.risk <= min(JOINT[name](a, **states).mean() for a in np.linspace(-4, 4, 801)) + 1e-9


def test_a_rare_flag_is_seen_among_many_entries():
    states = {f"z{i}": np.roll(X, i) for i in range(12)} | {"flag": FLAG}
    loss = lambda a, s: math.pow(a - s["z0"], 2) - 3e4 * s["flag"] * math.exp(-8 * (a - 2.5) ** 2)
    assert ds.bayes_action(loss, states).action == pytest.approx(2.47, abs=0.02)


def test_a_window_ends_on_its_best_step():
    for seed in range(15):
        x = np.sort(np.random.default_rng(seed).normal(size=2000))
        most = (np.searchsorted(x, x + 0.8, side="right") - np.arange(2000)).max()
        assert ds.bayes_action(lambda a, x: abs(hidden(a) - x) > 0.4, x).risk == pytest.approx(1 - most / 2000)

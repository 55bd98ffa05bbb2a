"""Bayes actions of convex losses on draws, against closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import decisolve as ds

RNG = np.random.default_rng(7)
X = RNG.gamma(3.0, 2.0, 2001)


def quantile(x, q, weights=None):
    return np.quantile(x, q, method="inverted_cdf", weights=weights)


def root(slope):
    return scipy.optimize.brentq(lambda a: slope(a - X).mean(), 0, 50, xtol=1e-14)


def huber_with_if(a, x):
    miss = abs(a - x)
    if miss < 1.5:
        return 0.5 * miss * miss
    return 1.5 * (miss - 0.75)


HUBER = root(lambda e: np.clip(e, -1.5, 1.5))
SMOOTH = {
    "squared": (ds.losses.squared, X.mean()),
    "expanded square": (lambda a, x: a * a - 2 * a * x + x * x, X.mean()),
    "linex": (ds.losses.linex(0.7), -np.log(np.mean(np.exp(-0.7 * X))) / 0.7),
    "steep linex": (ds.losses.linex(-9), scipy.special.logsumexp(9 * X, b=1 / len(X)) / 9),
    "huber": (ds.losses.huber(1.5), HUBER),
    "huber with if": (huber_with_if, HUBER),
    "huber from scipy": (lambda a, x: scipy.special.huber(1.5, a - x), HUBER),
    "huber in jax": (lambda a, x: jnp.where(abs(a - x) < 1.5, (a - x) ** 2 / 2, 1.5 * abs(a - x) - 1.125), HUBER),
    "expectile": (lambda a, x: np.where(a > x, 1, 3) * (a - x) ** 2, root(lambda e: np.where(e > 0, e, 3 * e))),
    "log cosh": (lambda a, x: np.log(np.cosh(a - x)), root(np.tanh)),
    "pseudo-huber": (lambda a, x: np.sqrt(1 + (a - x) ** 2), root(lambda e: e / np.sqrt(1 + e**2))),
    "softplus": (lambda a, x: jax.nn.softplus(a - x) - 0.3 * (a - x), root(lambda e: scipy.special.expit(e) - 0.3)),
    "power": (lambda a, x: abs(a - x) ** 1.5, root(lambda e: np.sign(e) * abs(e) ** 0.5)),
    "deviance": (lambda a, x: a - x * np.log(a), X.mean()),
    "stein": (lambda a, x: a / x - np.log(a / x) - 1, 1 / np.mean(1 / X)),
    "entropy": (lambda a, x: a * np.log(a / x) - a + x, np.exp(np.log(X).mean())),
    "entropy from scipy": (lambda a, x: scipy.special.kl_div(a, x), np.exp(np.log(X).mean())),
    "relative": (lambda a, x: (a - x) ** 2 / x, 1 / np.mean(1 / X)),
    "other units": (lambda a, x: (1e9 * a - x) ** 2, X.mean() / 1e9),
}
PINBALL = {
    "builtins": lambda a, x: max(4 * (x - a), a - x),
    "if": lambda a, x: 4 * (x - a) if x > a else a - x,
    "two maxima": lambda a, x: 4 * max(x - a, 0) + max(a - x, 0),
    "numpy": lambda a, x: np.maximum(4 * (x - a), a - x),
    "indicator": lambda a, x: 5 * (x - a) * (0.8 - (x < a)),
    "masks": lambda a, x: 4 * (x - a) * (x > a) + (a - x) * (x <= a),
    "profit": lambda a, x: a - 5 * min(a, x) + 4 * x,
    "jax": lambda a, x: jnp.maximum(4 * (x - a), a - x),
    "jax with builtins": lambda a, x: max(4 * (x - a), jnp.abs(a - x)),
    "catalogue": lambda a, x: 5 * ds.losses.pinball(0.8)(a, x),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_losses_are_proven_convex_and_polished(name):
    loss, expected = SMOOTH[name]
    decision = ds.bayes_action(loss, X)
    assert decision.action == pytest.approx(expected, rel=1e-8)
    assert decision.certified
    assert decision.method.startswith("convex")
    assert decision.gap == decision.risk - decision.lower_bound >= 0


@pytest.mark.parametrize("name", PINBALL)
def test_every_spelling_gives_the_exact_draw(name):
    decision = ds.bayes_action(PINBALL[name], X)
    assert decision.action == quantile(X, 0.8)
    assert decision.risk == pytest.approx(np.maximum(4 * (X - decision.action), decision.action - X).mean())
    assert decision.certified


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 999), st.integers(1, 300), st.integers(-9, 12), st.sampled_from([0, 1, -1e6]), st.booleans())
def test_units_offsets_ties_and_weights(seed, count, power, offset, tied):
    rng = np.random.default_rng(seed)
    plain = rng.poisson(3, count) if tied else rng.standard_t(2, count)
    draws, weights, q = (plain + offset) * 10.0**power, rng.exponential(size=count), rng.uniform(0.05, 0.95)
    kinked, smooth = (
        ds.bayes_action(f, ds.Draws(draws, weights=weights)) for f in (ds.losses.pinball(q), ds.losses.squared)
    )
    assert kinked.action == quantile(draws, q, weights)
    assert smooth.action == pytest.approx(np.average(draws, weights=weights), abs=1e-7 * 10.0**power)
    assert kinked.certified
    assert smooth.certified


def test_float32_draws_give_their_mean():
    draws = RNG.normal(3, 0.1, 1000).astype(np.float32)
    assert ds.bayes_action(ds.losses.squared, draws).action == pytest.approx(draws.astype(float).mean(), abs=1e-12)


@pytest.mark.parametrize("factor", [1, 1e6])
def test_weights_of_very_different_sizes(factor):
    draws = ds.Draws(np.arange(10), weights=factor * np.array([1e-9] * 7 + [1] * 3))
    assert ds.bayes_action(ds.losses.squared, draws).action == pytest.approx(8, abs=1e-7)


def test_a_draw_of_weight_zero_is_ignored_where_the_loss_is_nan():
    decision = ds.bayes_action(lambda a, x: (a - np.log(x)) ** 2, ds.Draws([-1, 1, np.e**2], weights=[0, 1, 1]))
    assert decision.action == pytest.approx(1)


@pytest.mark.parametrize("constant", [0, 1e9])
def test_an_added_constant_changes_nothing(constant):
    decision = ds.bayes_action(lambda a, x: abs(a - x) + constant, X)
    assert (decision.action, decision.certified) == (np.median(X), True)


@pytest.mark.parametrize("draws", [[2.5], [0.0] * 5, [1.0, 3.0]])
def test_a_loss_that_does_not_vary_over_the_draws_is_still_certified(draws):
    decision = ds.bayes_action(ds.losses.squared, draws)
    assert (decision.action, decision.certified) == (pytest.approx(np.mean(draws)), True)


def test_a_batch_large_enough_to_be_compiled():
    draws = RNG.normal(RNG.normal(0, 100, (300, 1)), RNG.lognormal(0, 3, (300, 1)), (300, 2003))
    q = RNG.uniform(0.1, 0.9, 300)
    decision = ds.bayes_action(
        lambda a, x, q: max(q * (x - a), (1 - q) * (a - x)), ds.Draws(draws, batch=0), params={"q": q}
    )
    np.testing.assert_array_equal(decision.action, [quantile(row, each) for row, each in zip(draws, q)])
    assert decision.certified.all()


def test_bounds_broadcast_like_params():
    decision = ds.bayes_action(ds.losses.squared, X, ds.Reals(lower=[0, 0, 9], upper=[2, 20, 20]))
    np.testing.assert_allclose(decision.action, [2, X.mean(), 9])
    assert decision.certified.all()


def test_an_infinite_slope_on_a_bound_is_not_mistaken_for_a_minimum():
    for xlogx in (lambda a: scipy.special.xlogy(a, a), lambda a: np.where(a == 0, 0, a * np.log(a))):
        decision = ds.bayes_action(lambda a, x, f=xlogx: f(a) + a * x, [0.0, 0.0, 0.0, 9.0], ds.Reals(lower=0))
        assert (decision.action, decision.certified) == (pytest.approx(np.exp(-3.25)), True)


def test_whole_numbers():
    loss = lambda a, x: np.exp(0.5 * (x - a)) + 0.2 * a
    decision = ds.bayes_action(loss, X, ds.Integers())
    assert decision.action == np.argmin([loss(a, X).mean() for a in range(60)])
    assert isinstance(decision.action, int)
    assert decision.gap == 0


def test_a_flat_floor_is_a_minimum_near_the_draws():
    decision = ds.bayes_action(lambda a, x: max(x - a, 0), [1.0, 2.0, 4.0])
    assert (decision.risk, decision.certified) == (0, True)
    assert 4 <= decision.action < 20


def test_joint_draws_and_vector_actions():
    draws = {"x": RNG.normal(size=500), "noise": RNG.normal(size=500)}
    y = 1 + 2 * draws["x"] + draws["noise"]
    line = ds.bayes_action(lambda a, s: (1 + 2 * s["x"] + s["noise"] - a[0] - a[1] * s["x"]) ** 2, draws, ds.Reals(2))
    np.testing.assert_allclose(line.action, np.polyfit(draws["x"], y, 1)[::-1], atol=1e-7)
    assert line.certified


def test_a_quadratic_form_is_proven_convex():
    root = RNG.normal(size=(5, 5))
    matrix, draws = root @ root.T, RNG.normal(size=(200, 5))
    decision = ds.bayes_action(lambda a, x: a @ matrix @ a - 2 * x @ a, draws, ds.Reals(5))
    np.testing.assert_allclose(decision.action, np.linalg.solve(matrix, draws.mean(axis=0)), rtol=1e-6)
    assert decision.certified


def test_options_of_any_type():
    options = [None, "treat", {"dose": 2}, "again"]
    loss = lambda a, x: x if a is None else 5.0 if isinstance(a, str) else a["dose"] * max(x - 4, 0) + 3
    decision = ds.bayes_action(loss, X, options)
    table = np.array([[loss(option, x) for x in X] for option in options])
    assert decision.action == "treat"
    np.testing.assert_allclose(decision.risks, table.mean(axis=1))
    np.testing.assert_allclose(decision.prob_best, np.bincount(table.argmin(axis=0), minlength=4) / len(X))
    assert (decision.gap, decision.certified) == (0, True)


@pytest.mark.parametrize("loss", [lambda a, x: abs(a - x) + 2 * (a % 3 == 0), lambda a, x: abs([*range(40)][a] - x)])
def test_many_numeric_options(loss):
    decision = ds.bayes_action(loss, X, range(40))
    table = np.array([loss(option, X) for option in range(40)])
    assert (decision.action, decision.certified) == (table.mean(axis=1).argmin(), True)
    np.testing.assert_allclose(decision.risks, table.mean(axis=1))
    np.testing.assert_allclose(decision.prob_best, np.bincount(table.argmin(axis=0), minlength=40) / len(X))


def test_an_infinite_loss_rules_an_option_out():
    assert ds.bayes_action(lambda a, x: np.inf if a < x else a, [1, 2, 3], [1, 2, 3, 4]).action == 3


def test_a_lookup_table_is_proven_by_enumeration():
    table = [[0, 5, 9], [2, 0, 4], [7, 1, 0]]
    for actions in ([0, 1, 2], ds.Integers(lower=0, upper=2)):
        decision = ds.bayes_action(lambda a, x: table[a][x], [0, 0, 1, 2, 2], actions)
        assert (decision.action, decision.risk, decision.certified) == (1, 2.4, True)


def test_states_may_be_text():
    decision = ds.bayes_action(ds.losses.zero_one, ["ill", "well", "well"], ["ill", "well"])
    assert (decision.action, decision.risk) == ("well", pytest.approx(1 / 3))


BLACK_BOXES = {
    "math": (lambda a, x: math.exp(0.7 * (a - x)) - 0.7 * (a - x), SMOOTH["linex"][1]),
    "domain": (lambda a, x: a - x * math.log(a), X.mean()),
    "far away": (lambda a, x: math.fabs(a - 1e7 * x), 1e7 * np.median(X)),
    "scipy.stats": (lambda a, x: -scipy.stats.norm.logpdf(a, x), X.mean()),
}


@pytest.mark.parametrize("name", BLACK_BOXES)
def test_a_black_box_is_solved_but_not_certified(name):
    loss, expected = BLACK_BOXES[name]
    decision = ds.bayes_action(loss, X)
    assert decision.action == pytest.approx(expected, rel=5e-8)
    assert (decision.certified, decision.lower_bound) == (False, -np.inf)
    assert "black box" in decision.method


def test_python_and_jax_disagree_on_adding_truths_and_python_wins():
    draws = np.linspace(1, 3, 21)
    plain = ds.bayes_action(lambda a, x: (a > x) + (a > 2 * x) - a / 2, draws, ds.Reals(lower=0, upper=9))
    mixed = ds.bayes_action(lambda a, x: (a > x) + (a > 2 * x) - jnp.abs(a) / 2, draws, ds.Reals(lower=0, upper=9))
    assert (plain.action, plain.risk) == (mixed.action, mixed.risk) == (9, -2.5)


def test_many_python_maxima_are_still_traced():
    draws = RNG.gamma(3, 2, (101, 12))
    loss = lambda a, x: sum(max(4 * (x[i] - a[i]), a[i] - x[i]) for i in range(12))
    decision = ds.bayes_action(loss, draws, ds.Reals(12))
    np.testing.assert_allclose(decision.action, np.quantile(draws, 0.8, axis=0, method="inverted_cdf"))
    assert decision.certified


def test_posterior_risk():
    assert ds.posterior_risk(ds.losses.squared, X, 2) == pytest.approx(np.mean((2 - X) ** 2))
    assert ds.posterior_risk(ds.losses.interval(0.1), [1, 2, 3, 4], (1.5, 4)) == pytest.approx(0.5)
    assert ds.posterior_risk(lambda a, x: x if a == "go" else 0, [1, 2], "go") == 1.5
    batch = ds.Draws(X[:2000].reshape(4, 500), batch=0)
    for loss, actions in [(ds.losses.absolute, ds.Reals()), (ds.losses.interval(0.05), ds.Intervals())]:
        decision = ds.bayes_action(loss, batch, actions)
        np.testing.assert_allclose(ds.posterior_risk(loss, batch, decision.action), decision.risk)
    loss = lambda a, x: x if a == "go" else 6.0
    decision = ds.bayes_action(loss, batch, ["go", "stay"])
    np.testing.assert_allclose(ds.posterior_risk(loss, batch, decision.action), decision.risk)


@pytest.mark.parametrize("order", [np.asarray, np.sort])
def test_enough_draws_to_start_from_a_subsample(order):
    draws = order(np.random.default_rng(1).lognormal(0, 2, 200_003))
    kinked, smooth = (ds.bayes_action(loss, draws) for loss in (ds.losses.pinball(0.999), ds.losses.squared))
    assert (kinked.action, kinked.certified) == (quantile(draws, 0.999), True)
    assert (smooth.action, smooth.certified) == (pytest.approx(draws.mean(), rel=1e-10), True)


@pytest.mark.parametrize(("draws", "count"), [(70_000, 3), (3000, 700)])
def test_many_draws_or_options_give_the_risks_and_wins_of_a_plain_table(draws, count):
    rng = np.random.default_rng(count)
    x, weights = rng.integers(0, 40, draws) / 2, rng.exponential(size=draws) * (np.arange(draws) > draws / 2)
    loss, options = lambda a, x: np.maximum(abs(a - x), 1), rng.uniform(0, 20, count).tolist()
    decision = ds.bayes_action(loss, ds.Draws(x, weights=weights), options)
    table, weights = loss(np.array(options)[:, None], x), weights / weights.sum()
    np.testing.assert_allclose(decision.risks, table @ weights)
    np.testing.assert_allclose(decision.prob_best, np.bincount(table.argmin(axis=0), weights, count), atol=1e-14)
    value = (table @ weights).min() - table.min(axis=0) @ weights
    assert ds.evpi(loss, ds.Draws(x, weights=weights), options) == pytest.approx(value)

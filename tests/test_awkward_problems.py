"""Legitimate problems that are awkward for one route or another: odd spellings, odd units and endless spaces."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import decisolve as ds

RNG = np.random.default_rng(0)
DRAWS, VECTORS = RNG.lognormal(1.5, 0.3, 41), RNG.normal([1, 2, 3], 1, (41, 3))


def risk(loss, action, draws=DRAWS):
    return np.mean([loss(action, x) for x in draws])


@pytest.mark.parametrize(
    ("loss", "lower"),
    [
        (lambda a, x: (x < a[0] or x > a[1]) + 0.1 * (a[1] - a[0]) ** 1.5, None),
        (lambda a, x: (2 * x < 2 * a[0] or 2 * x > 2 * a[1]) - 0.3 * (a[0] / 2 - a[1] / 2), None),
        (lambda a, x: (x < a[0] or x > a[1]) + 0.6 * (np.log(a[1]) - np.log(a[0])), 0),
        (lambda a, x: (x < a[0] or x > a[1]) + 0.6 * np.log(a[1] / a[0]), 0),
    ],
)
def test_an_interval_loss_is_proven_however_its_width_is_written(loss, lower):
    least = min(risk(loss, pair) for pair in itertools.combinations_with_replacement(np.sort(DRAWS), 2))
    decision = ds.bayes_action(loss, DRAWS, ds.Intervals(lower=lower))
    assert decision.certified
    assert decision.risk == pytest.approx(least, rel=1e-12)


def test_an_action_in_far_smaller_units_than_the_state():
    loss = lambda a, x: abs(a * 1e8 - x / 1e11) / (a * 1e8 + x / 1e11)
    least = min(risk(loss, x / 1e8, DRAWS * 1e11) for x in DRAWS)
    decision = ds.bayes_action(loss, DRAWS * 1e11, ds.Reals(lower=0))
    assert decision.certified
    assert decision.risk == pytest.approx(least, rel=1e-9)


def test_a_black_box_that_is_level_among_the_draws_is_searched_in_other_units():
    loss = lambda a, x: float(abs(float(a) * 1e6 - x) > 0.5)
    least = min(risk(loss, (x + 0.4999) / 1e6) for x in DRAWS)
    assert ds.bayes_action(loss, DRAWS).risk == pytest.approx(least)


def test_a_jitted_loss_may_ignore_a_column_of_text():
    decision = ds.bayes_action(jax.jit(lambda a, x: (a - x["mu"]) ** 2), pd.DataFrame({"mu": DRAWS, "site": "north"}))
    assert decision.certified
    assert decision.action == pytest.approx(DRAWS.mean())


def assigns(a, x):
    a[0] = 2 * a[0]
    errors = np.zeros_like(a)
    for i in range(3):
        errors[i] = a[i] - x[i] if a[i] > x[i] else 3 * (x[i] - a[i])
    return errors.sum()


class Pinball:
    def __call__(self, a, x):
        return jnp.sum(jnp.array([max(e, -3 * e) for e in a - x]))


@pytest.mark.parametrize(
    ("loss", "factors"),
    [
        (assigns, [0.5, 1, 1]),
        (Pinball(), 1),
        (lambda a, x: np.piecewise(a - x, [a > x], [lambda e: e, lambda e: -3 * e]).sum(), 1),
        (lambda a, x: sum(np.sort((a[i] - x[i]) * np.array([1, -3]))[-1] for i in range(3)), 1),
    ],
)
def test_spellings_of_the_upper_quartile(loss, factors):
    decision = ds.bayes_action(loss, VECTORS, ds.Reals(3))
    assert decision.certified
    np.testing.assert_allclose(decision.action, np.sort(VECTORS, axis=0)[30] * factors, rtol=1e-9)


def test_a_whole_draw_may_index_the_action():
    labels = np.array([0] * 5 + [1] * 2 + [2] * 3)
    decision = ds.bayes_action(lambda a, x: -np.log(a[x]), labels, ds.Simplex(3))
    assert decision.certified
    np.testing.assert_allclose(decision.action, [0.5, 0.2, 0.3], rtol=1e-7)


def test_special_functions_are_traced():
    smooth = ds.bayes_action(lambda a, x: special.logsumexp([a - x, x - a]), [1.0, 2.0, 4.0, 5.0])
    probit = ds.bayes_action(lambda a, x: (special.ndtri(a) - x) ** 2, [0.0, 1.0], ds.Reals(lower=0, upper=1))
    assert smooth.certified and probit.certified
    assert (smooth.action, probit.action) == pytest.approx((3, special.ndtr(0.5)))


def test_a_sum_of_jumps_is_solved_entry_by_entry():
    draws = np.hstack([VECTORS, VECTORS[::-1] * 2])
    least = sum(min(np.mean(abs(x + 0.4999999 - column) > 0.5) for x in column) for column in draws.T)
    decision = ds.bayes_action(lambda a, x: np.sum(abs(a - x) > 0.5), draws, ds.Reals(6))
    assert decision.certified
    assert decision.risk == pytest.approx(least)


def test_power_utility_is_convex_on_a_simplex_though_not_on_its_box():
    returns = 0.9 * np.eye(5) - 0.4
    decision = ds.bayes_action(lambda a, x: (1 + a @ x) ** -3, returns, ds.Simplex(5))
    assert decision.certified
    np.testing.assert_allclose(decision.action, 0.2, rtol=1e-7)


def test_a_vector_risk_that_underflows_at_the_draws_has_no_minimum():
    with pytest.raises(ds.Unbounded):
        ds.bayes_action(lambda a, x: np.sum(np.exp(-a * x)), VECTORS + 100, ds.Reals(3))


def test_an_added_constant_does_not_blunt_integration():
    decision = ds.bayes_action(lambda a, x: np.sqrt(abs(a - x)) + 1e6, stats.norm(3, 1))
    assert decision.action == pytest.approx(3, abs=1e-6)
    assert decision.risk - 1e6 == pytest.approx(2**0.25 * special.gamma(0.75) / np.pi**0.5, rel=1e-8)


def test_params_align_with_the_labels_of_a_distribution():
    posterior, costs = stats.norm(pd.Series({"a": 1.0, "b": 2.0}), 1), pd.Series({"b": 10.0, "a": 1.0})
    decision = ds.bayes_action(lambda a, x, cost: cost * (a - x) ** 2, posterior, params={"cost": costs})
    assert decision.risk.to_series().to_dict() == pytest.approx({"a": 1, "b": 10})


def test_labels_need_a_list_of_actions():
    with pytest.raises(ds.DecisionError, match="list them as the actions"):
        ds.bayes_action(ds.losses.zero_one, ["a", "b", "b"])


def test_a_periodic_loss_is_not_followed_to_where_the_state_rounds_away():
    decision = ds.bayes_action(lambda a, x: 1 - np.cos(a - x), stats.norm(1, 3))
    assert (np.cos(decision.action - 1), decision.risk) == pytest.approx((1, 1 - np.exp(-4.5)))


def test_a_window_narrower_than_the_nodes_finds_the_highest_mode():
    posterior = stats.Mixture([stats.Normal(mu=0, sigma=1), stats.Normal(mu=30, sigma=0.05)], weights=[0.9, 0.1])
    assert ds.bayes_action(lambda a, x: abs(a - x - 5) > 1e-4, posterior).action == pytest.approx(35)


def test_a_smooth_bump_narrower_than_the_nodes_is_integrated():
    loss, posterior = lambda a, x: -np.exp(-(((a - x) / 1e-5) ** 2)), stats.gamma(3)
    assert ds.posterior_risk(loss, posterior, 2.3) == pytest.approx(-1e-5 * np.pi**0.5 * posterior.pdf(2.3), rel=1e-8)
    assert ds.bayes_action(loss, posterior).action == pytest.approx(2, abs=1e-4)


@pytest.mark.filterwarnings("error")
def test_the_far_tail_of_a_beta_prior_is_quiet():
    coin = ds.Problem(ds.losses.squared, lambda p: stats.binom(50, p))
    assert ds.bayes_action(ds.losses.squared, coin.posterior(stats.beta(2, 5), 16)).action == pytest.approx(18 / 57)


def test_a_plateau_in_the_units_of_the_state_is_not_certified_for_an_action_in_others():
    loss = lambda a, x: (x < 1e14 * a[0] or x > 1e14 * a[1]) + 1e13 * (a[1] - a[0])
    pairs = itertools.combinations(np.sort(DRAWS) / 1e14, 2)
    least = min(risk(loss, (c * (1 - 1e-13), d * (1 + 1e-13))) for c, d in pairs)
    assert ds.bayes_action(loss, DRAWS, ds.Intervals()).risk == pytest.approx(least)


def test_an_added_constant_does_not_blunt_the_risk_of_an_option():
    decision = ds.bayes_action(lambda a, x: np.sqrt(abs(a - x)) - 1e5, stats.norm(3, 1), [3.0, 9.0])
    assert decision.risk + 1e5 == pytest.approx(2**0.25 * special.gamma(0.75) / np.pi**0.5, rel=1e-7)


def test_a_pole_inside_the_support_is_unbounded():
    with pytest.raises(ds.Unbounded):
        ds.bayes_action(lambda a, x: (a - 1 / x) ** 2, stats.norm(3, 1))


def test_whole_draws_that_float64_would_merge_are_refused():
    with pytest.raises(ds.DecisionError, match="offset"):
        ds.bayes_action(ds.losses.squared, 2**60 + np.arange(5))


def test_a_loss_that_repeats_unnoticed_is_answered_near_the_draws():
    loss = lambda a, x: np.minimum(abs(a - x) % 24, 24 - abs(a - x) % 24)
    draws = np.random.default_rng(0).normal(23, 2, 41) % 24
    decision = ds.bayes_action(loss, draws)
    assert abs(decision.action) < 1e4
    assert decision.risk == pytest.approx(loss(draws[:, None], draws).mean(axis=1).min(), abs=1e-9)


def test_a_search_cannot_gain_from_ends_that_cross_by_a_rounding():
    draws = np.random.default_rng(0).normal(1, 0.2, 40) * 1e-6
    decision = ds.bayes_action(lambda a, x: float(not a[0] <= x <= a[1]) + 3e5 * (a[1] - a[0]), draws, ds.Intervals())
    exact = ds.bayes_action(ds.losses.interval(3e5), draws, ds.Intervals())
    assert decision.action[0] <= decision.action[1]
    assert decision.risk >= exact.risk - 1e-12


def test_far_draws_of_little_weight_do_not_blur_the_best_interval():
    draws = np.r_[np.linspace(1, 2, 50), np.geomspace(1e17, 1e20, 200)]
    weights = np.r_[np.ones(50), np.full(200, 1e-14)]
    decision = ds.bayes_action(ds.losses.interval(0.3), ds.Draws(draws, weights=weights), ds.Intervals())
    assert decision.certified and decision.action.tolist() == [1, 2]


def test_a_search_starts_from_the_variable_that_the_action_meets():
    rng = np.random.default_rng(3)
    draws = {"weight": rng.uniform(1e5, 2e5, 300), "level": rng.normal(0, 1e-6, 300)}
    loss = lambda a, x: x["weight"] * np.log1p(((a - x["level"]) / 1e-6) ** 2)
    decision = ds.bayes_action(loss, draws)
    scanned = min(loss(a, draws).mean() for a in np.linspace(-3e-6, 3e-6, 2001))
    assert decision.certified and decision.risk <= scanned and decision.method.startswith("bounded the risk")


@pytest.mark.parametrize("edge", [200.0, 1e20])
def test_a_bound_far_from_the_posterior_is_searched_along(edge):
    rng = np.random.default_rng(0)
    draws = np.column_stack([rng.normal(size=200), rng.normal(rng.choice([3, -3], 200, p=[0.6, 0.4]), 0.3)])
    loss = lambda a, x: np.log1p((a[0] - x[0]) ** 2) * (2 - np.exp(-((a[1] - x[1]) ** 2)))
    decision = ds.bayes_action(loss, draws, ds.Reals(2, lower=[edge, -10], upper=[np.inf, 10]))
    assert decision.risk <= loss([edge, 3], draws.T).mean()


@pytest.mark.parametrize(("penalty", "count"), [(1e30, 100), (1e18, 3000)])
def test_a_vast_penalty_does_not_hide_the_window_beside_it(penalty, count):
    draws = np.random.default_rng(count).normal(size=count)
    decision = ds.bayes_action(lambda a, x: np.log1p((a - x) ** 2) if 0.3 < a < 0.35 or a > 1.5 else penalty, draws)
    assert decision.certified and 0.3 < decision.action < 0.35


def test_a_vast_charge_for_a_miss_does_not_hide_other_terms_of_an_interval_loss():
    loss = lambda a, x: 1e15 * (x < a[0]) + (x > a[1]) + 0.3 * a[1] - 0.1 * a[0]
    decision = ds.bayes_action(loss, np.random.default_rng(0).normal(size=200), ds.Intervals(lower=-5, upper=5))
    assert decision.lower_bound <= loss([-5, -5], 0) + 1e-12


def test_a_fractional_power_may_leave_its_domain_inside_another_function():
    decision = ds.bayes_action(lambda a, x: np.logaddexp(0, (a - x) ** 1.5), [1.0, 4.0, 2.0])
    assert decision.certified and decision.action == pytest.approx(4)


def test_a_dot_product_of_prices_and_sales_is_solved_entry_by_entry():
    demand = np.column_stack([VECTORS, 2 * VECTORS]) + 5
    decision = ds.bayes_action(lambda a, x: -(a - 1) @ np.maximum(x - a, 0), demand, ds.Reals(6, lower=0))
    prices = np.linspace(0, 20, 20_001)[:, None, None]
    best = (-(prices - 1) * np.maximum(demand - prices, 0)).mean(axis=1).min(axis=0).sum()
    assert decision.certified and decision.risk == pytest.approx(best, rel=1e-7)


def test_a_direction_in_two_angles_is_proven():
    unit = lambda a: np.array([np.sin(a[0]) * np.cos(a[1]), np.sin(a[0]) * np.sin(a[1]), np.cos(a[0])])
    decision = ds.bayes_action(lambda a, x: -unit(a) @ x, VECTORS, ds.Reals(2))
    mean = VECTORS.mean(axis=0)
    assert decision.certified
    np.testing.assert_allclose(unit(decision.action), mean / np.linalg.norm(mean), atol=1e-7)


def test_rounding_far_along_a_bounded_wave_is_no_sign_of_an_endless_fall():
    loss, space = (
        lambda a, x: -np.cos(a[0] - x[0]) * np.cos(a[1] - x[1]),
        ds.Reals(2, constraints=lambda a: a[0] <= a[1]),
    )
    decision = ds.bayes_action(loss, VECTORS[:9], space)
    assert decision.risk == pytest.approx(ds.bayes_action(loss, VECTORS[:9], ds.Reals(2)).risk)


def test_a_ratio_that_overflows_beside_zero_is_no_pole():
    decision = ds.bayes_action(lambda a, x: -np.sqrt(a) * np.log(x / a), DRAWS, ds.Reals(lower=0))
    assert decision.certified and decision.action == pytest.approx(np.exp(np.log(DRAWS).mean() - 2))


def test_a_decay_curve_is_proven_over_the_whole_plane():
    points = np.column_stack([DRAWS, 5 * np.exp(-0.3 * DRAWS) + 0.05 * (VECTORS[:, 0] - 1)])
    decision = ds.bayes_action(lambda a, x: (a[0] * np.exp(-a[1] * x[0]) - x[1]) ** 2, points, ds.Reals(2))
    fitted = optimize.curve_fit(lambda t, size, rate: size * np.exp(-rate * t), *points.T, (5, 0.3))[0]
    assert decision.certified
    np.testing.assert_allclose(decision.action, fitted, rtol=1e-5)


def test_the_spherical_score_is_proven_on_a_simplex_of_four():
    outcomes = np.repeat(np.eye(4), [1, 2, 3, 4], axis=0)
    decision = ds.bayes_action(lambda a, x: -a @ x / np.linalg.norm(a), outcomes, ds.Simplex(4))
    assert decision.certified
    np.testing.assert_allclose(decision.action, [0.1, 0.2, 0.3, 0.4], atol=1e-7)

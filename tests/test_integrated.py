"""Bayes actions under distributions: actions to 1e-6 of the posterior's spread, and risks to 1e-8."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import decisolve as ds

NORMAL = stats.norm()


def check(decision, action, risk, spread=1.0, certified=True):
    np.testing.assert_allclose((decision.action - np.asarray(action)) / spread, 0, atol=1e-6)
    np.testing.assert_allclose(decision.risk, risk, rtol=1e-8)
    assert np.all(decision.lower_bound <= risk + 1e-9 * np.abs(risk))
    assert np.all(decision.certified == certified)


def root(function, low, high):
    return optimize.brentq(function, low, high, xtol=1e-14)


@pytest.mark.parametrize(
    "posterior",
    [
        stats.norm(1e6, 1e-2),
        stats.norm([0, 1e-9, 5e12], [1, 1e-9, 1e12]),
        stats.beta(0.5, 0.3),
        stats.lognorm(2),
        stats.t(2.5, loc=3),
        stats.pareto(2.02),
        stats.poisson(3.3),
        stats.geom(1e-5),
        stats.zipf(3.5),
    ],
    ids=lambda posterior: posterior.dist.name,
)
def test_squared_loss_gives_the_mean_and_variance(posterior):
    decision = ds.bayes_action(ds.losses.squared, posterior)
    check(decision, posterior.mean(), posterior.var(), posterior.std())
    assert np.all(decision.mcse == 0)


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.floats(0.3, 30), st.floats(0.001, 0.999), st.sampled_from([1e-9, 1.0, 1e12]))
def test_pinball_loss_gives_the_quantile(shape, q, scale):
    posterior = stats.gamma(shape, scale=scale)
    action = posterior.ppf(q)
    risk = shape * scale * (q - special.gammainc(shape + 1, action / scale))
    check(ds.bayes_action(ds.losses.pinball(q), posterior), action, risk, posterior.std())


def test_each_problem_has_its_own_parameter_and_bound():
    cost, upper = np.array([1.0, 4.0, 9.0]), np.array([5.0, 5.0, 1.0])
    loss = lambda a, x, cost: max(cost * (x - a), a - x)
    decision = ds.bayes_action(loss, NORMAL, ds.Reals(upper=upper), params={"cost": cost})
    action = np.minimum(NORMAL.ppf(cost / (1 + cost)), upper)
    check(decision, action, action + (1 + cost) * (NORMAL.pdf(action) - action * NORMAL.sf(action)))


@pytest.mark.parametrize("c", [0.5, -8.0, 25.0])
def test_linex_loss_may_weigh_a_far_tail(c):
    check(ds.bayes_action(ds.losses.linex(c), stats.norm(2, 1)), 2 - c / 2, c**2 / 2)


def test_distant_modes():
    posterior = stats.Mixture([stats.Normal(), stats.Normal(mu=1e4, sigma=0.1)], weights=[0.3, 0.7])
    decision = ds.bayes_action(lambda a, x: abs(a - x) > 0.1, posterior)
    check(decision, 1e4, 1 - 0.7 * special.erf(0.5**0.5), 0.1)


@pytest.mark.parametrize("spelling", ["traced", "black box"])
def test_a_bid_whose_cliffs_move_with_it(spelling):
    def loss(a, x):
        x = x if spelling == "traced" else math.fsum([x])
        return 30000 if x < a else -2 * x if x - a <= 250 else x - a

    mu, sigma = 19899.329, 3712.056
    posterior = stats.norm(mu, sigma)
    f, above = posterior.pdf, posterior.sf
    mean_above = lambda t: mu * above(t) + sigma**2 * f(t)
    action = root(lambda a: (30000 + 2 * a) * f(a) - (2 * a + 750) * f(a + 250) - above(a + 250), 12000, 17000)
    risk = 30000 * (1 - above(action)) - 2 * mean_above(action) + 3 * mean_above(action + 250)
    risk -= action * above(action + 250)
    assert (action, risk) == pytest.approx((14354.86, 7414.60), abs=0.01)
    check(ds.bayes_action(loss, posterior), action, risk, sigma, certified=spelling == "traced")


@pytest.mark.parametrize("loss", [ds.losses.interval(0.05), lambda a, x: (x < a[0] or x > a[1]) + 0.05 * (a[1] - a[0])])
def test_interval_loss_cuts_the_density_at_k(loss):
    posterior = stats.gamma(3)
    c, d = (root(lambda x: posterior.pdf(x) - 0.05, *bracket) for bracket in [(0, 2), (2, 20)])
    check(ds.bayes_action(loss, posterior, ds.Intervals()), [c, d], posterior.cdf(c) + posterior.sf(d) + 0.05 * (d - c))
    check(ds.bayes_action(loss, stats.expon(), ds.Intervals()), [0, math.log(20)], 0.05 + 0.05 * math.log(20))


@pytest.mark.parametrize("lead", [-2e-5, 2e-5])
def test_a_rival_at_a_bound_is_not_hidden_by_the_nodes(lead):
    """The window at the bound holds `lead` more mass than the one around the inner mode."""
    edge = NORMAL.cdf(0.13) - NORMAL.cdf(-0.87)
    inner = special.erf(0.5 / 2**0.5)
    weight = (inner + lead) / (inner + edge)
    posterior = stats.Mixture([stats.Normal(), stats.Normal(mu=20.37, sigma=1)], weights=[1 - weight, weight])
    decision = ds.bayes_action(lambda a, x: abs(a - x) > 0.5, posterior, ds.Reals(upper=20))
    check(decision, 20 if lead > 0 else 0, 1 - max(weight * edge, (1 - weight) * inner))


def test_a_kink_in_the_action_alone_is_met_exactly():
    decision = ds.bayes_action(lambda a, x: abs(a - x) + 0.9 * abs(a - 0.7), NORMAL)
    check(decision, 0.7, 2 * NORMAL.pdf(0.7) + 0.7 * (2 * NORMAL.cdf(0.7) - 1))


def test_a_smooth_loss_narrower_than_the_nodes():
    decision = ds.bayes_action(lambda a, x: -np.exp(-((a - x) ** 2) / (2 * 0.05**2)), stats.norm(1, 1))
    check(decision, 1, -0.05 / math.hypot(1, 0.05))


def test_whole_actions():
    posterior = stats.norm(20.3, 4)
    orders = np.arange(40)
    z = (orders - 20.3) / 4
    risks = 4 * (z + 5 * (NORMAL.pdf(z) - z * NORMAL.sf(z)))
    loss = lambda a, x: max(4 * (x - a), a - x)
    check(ds.bayes_action(loss, posterior, ds.Integers()), risks.argmin(), risks.min())
    demand = np.arange(200)
    risks = np.maximum(4 * (demand - orders[:, None]), orders[:, None] - demand) @ stats.poisson(20).pmf(demand)
    check(ds.bayes_action(loss, stats.poisson(20), ds.Integers()), risks.argmin(), risks.min())


def test_vector_actions():
    levels = np.array([0.1, 0.3, 0.5, 0.8, 0.95])
    loss = lambda a, x: np.sum(np.maximum(levels * (x - a), (levels - 1) * (x - a)))
    check(ds.bayes_action(loss, NORMAL, ds.Reals(5)), NORMAL.ppf(levels), NORMAL.pdf(NORMAL.ppf(levels)).sum())
    tail = NORMAL.isf(0.05)
    check(ds.bayes_action(ds.losses.interval_score(0.1), NORMAL, ds.Intervals()), [-tail, tail], 40 * NORMAL.pdf(tail))


def test_options():
    loss = lambda a, x: {"ship": 10.0 * (x < 0.3), "wait": 1.0, "hedge": x**2}[a]
    decision = ds.bayes_action(loss, stats.norm(2, 1), ["wait", "ship", "hedge"])
    assert decision.action == "ship"
    assert decision.certified
    np.testing.assert_allclose(decision.risks, [1, 10 * NORMAL.cdf(-1.7), 5], rtol=1e-9)


def test_options_whose_losses_are_all_but_sure_and_tied():
    decision = ds.bayes_action(lambda a, x: 1 - max(1 - (a - x) ** 2, 0) ** 3, NORMAL, [7.5, -7.5, 9.0])
    assert decision.action == 7.5
    assert decision.certified


def test_a_black_box_may_index_by_a_discrete_state():
    costs = [5.0, 1.0, 2.0, 9.0]
    risk = ds.posterior_risk(lambda a, x: a * costs[x], stats.binom(3, 0.5), 2.0)
    assert risk == pytest.approx(2 * (5 + 3 + 6 + 9) / 8)


def test_a_narrow_window_and_a_rare_event_are_not_stepped_over():
    window = ds.posterior_risk(lambda a, x: (a - x) ** 2 < 1e-8, NORMAL, 0.3)
    assert window == pytest.approx(2e-4 * NORMAL.pdf(0.3), rel=1e-8)
    assert ds.posterior_risk(lambda a, x: x > a, NORMAL, 9.0) == pytest.approx(NORMAL.sf(9), rel=1e-8, abs=0)


def test_a_loss_that_stops_depending_on_the_action_has_a_minimum():
    decision = ds.bayes_action(lambda a, x: abs(min(a, 0) - x), stats.norm(3))
    assert decision.action >= 0
    assert decision.risk == pytest.approx(stats.foldnorm(3).mean(), rel=1e-8)


def test_a_small_step_in_the_action_alone_is_not_missed():
    decision = ds.bayes_action(lambda a, x: 1.0 * (abs(a - x) > 1) + 2e-5 * (a > -0.005), NORMAL)
    check(decision, -0.005, NORMAL.cdf(-1.005) + NORMAL.sf(0.995))


def test_an_added_constant_changes_nothing():
    decision = ds.bayes_action(lambda a, x: max(4 * (x - a), a - x) + 1e7, NORMAL)
    check(decision, NORMAL.ppf(0.8), 1e7 + 5 * NORMAL.pdf(NORMAL.ppf(0.8)))


def test_constrained_actions():
    best = NORMAL.ppf(0.8)
    decision = ds.bayes_action(lambda a, x: max(4 * (x - a[0]), a[0] - x), NORMAL, ds.Simplex(2))
    check(decision, [best, 1 - best], 5 * NORMAL.pdf(best))
    decision = ds.bayes_action(lambda a, x: abs(a[0] - x) > 0.1, stats.norm(0.4, 0.2), ds.Simplex(2))
    np.testing.assert_allclose([*decision.action, decision.risk], [0.4, 0.6, 2 * NORMAL.sf(0.5)], atol=2e-7)
    assert decision.lower_bound <= 2 * NORMAL.sf(0.5)
    assert decision.certified


def test_the_chance_that_each_option_is_best():
    decision = ds.bayes_action(ds.losses.absolute, NORMAL, [-1.0, 0.2, 3.0])
    np.testing.assert_allclose(decision.prob_best, np.diff(NORMAL.cdf([-np.inf, -0.4, 1.6, np.inf])), atol=1e-9)


def test_a_bounded_loss_is_fine_on_a_cauchy():
    check(ds.bayes_action(lambda a, x: abs(a - x) > 1, stats.cauchy(3)), 3, 0.5)


def test_zero_one_loss_needs_a_discrete_posterior():
    with pytest.raises(ds.DecisionError, match="posterior_mode"):
        ds.bayes_action(ds.losses.zero_one, NORMAL)
    check(ds.bayes_action(ds.losses.zero_one, stats.poisson(4.5)), 4, 1 - stats.poisson(4.5).pmf(4))


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.floats(0, 8), st.floats(0.2, 2), st.floats(0.2, 0.8), st.floats(0.02, 2), st.floats(-1, 9))
def test_a_window_on_two_modes_matches_brute_force(mu, sigma, weight, half, upper):
    posterior = stats.Mixture([stats.Normal(), stats.Normal(mu=mu, sigma=sigma)], weights=[1 - weight, weight])
    risk = lambda a: 1 - posterior.cdf(a + half) + posterior.cdf(a - half)
    least = risk(np.linspace(-2, upper, 100_001)).min()
    decision = ds.bayes_action(lambda a, x: abs(a - x) > half, posterior, ds.Reals(upper=upper))
    assert decision.certified
    assert decision.risk == pytest.approx(risk(decision.action), rel=1e-9)
    assert decision.lower_bound <= decision.risk <= least + 1e-12


@pytest.mark.parametrize(
    "posterior",
    [
        # A pole or an edge that is only some millions of floats from the bulk.
        stats.beta(1e4, 0.5),
        stats.beta(1e6, 0.5),
        stats.beta(1e7, 1),
        stats.beta(1e4, 0.5, loc=3, scale=7),
        # Counts so large that logs of factorials cancel.
        stats.beta(1e8, 3e9),
        stats.gamma(1e10, loc=2, scale=1e-9),
        stats.binom(10**10, 0.3),
        stats.poisson([3, 2e5, 1e12]),
    ],
)
def test_the_mean_and_variance_after_very_much_data(posterior):
    decision = ds.bayes_action(ds.losses.squared, posterior)
    assert np.all(decision.certified)
    np.testing.assert_allclose((decision.action - posterior.mean()) / posterior.std(), 0, atol=1e-6)
    np.testing.assert_allclose(decision.risk, posterior.var(), rtol=1e-7)


def test_the_quantiles_of_a_huge_poisson():
    posterior = stats.poisson(2e9)
    interval = ds.credible_interval(posterior, 0.9, kind="equal_tailed")
    assert posterior.cdf(interval.lower - 1) < 0.05 <= posterior.cdf(interval.lower)
    assert posterior.sf(interval.upper) <= 0.05 < posterior.sf(interval.upper - 1)

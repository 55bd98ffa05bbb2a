"""Posteriors from data, Bayes rules, Bayes risk and the value of data, against conjugate formulas."""

import pickle

import numpy as np
import pytest
from scipy import stats

import decisolve as ds

squared = lambda a, theta: (a - theta) ** 2
coin = ds.Problem(squared, lambda p: stats.binom(10, p))


def normal(theta):
    return stats.norm(theta, 1)


BOTTLES = [11.7, 11.9, 12.1, 11.8, 11.9]
WAYS = {
    "five bottles": (ds.Problem(squared, lambda mu: stats.norm(mu, 0.05**0.5), n=5), BOTTLES),
    "their mean": (ds.Problem(squared, lambda mu: stats.norm(mu, 0.1)), 11.88),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_bottling_machine(way):
    (problem, y), prior, mu = WAYS[way], stats.norm(12, 0.1), np.array([11.7, 12.0, 12.2])
    decision = ds.bayes_action(squared, problem.posterior(prior, y))
    assert (decision.action, decision.risk) == (pytest.approx(11.94, abs=1e-8), pytest.approx(0.005))
    rule = problem.bayes_rule(prior)
    assert rule(y) == pytest.approx(11.94, abs=1e-8)
    np.testing.assert_allclose(problem.risk(np.mean, mu), 0.01)
    np.testing.assert_allclose(problem.risk(rule, mu), 0.25 * (mu - 12) ** 2 + 0.0025)
    np.testing.assert_allclose(problem.risk(lambda y: 5, mu), (mu - 5) ** 2)
    assert rule.bayes_risk == pytest.approx(0.005)
    assert problem.bayes_risk(np.mean, prior) == pytest.approx(0.01)
    assert problem.admissibility(lambda y: 5, np.arange(4, 13.1, 0.5)).admissible is True
    assert problem.admissibility(lambda y: np.mean(y) + 0.05, np.linspace(11.5, 12.5, 21)).admissible is False


def test_beta_binomial():
    prior, y = stats.beta(2, 3), np.arange(11)
    rule = coin.bayes_rule(prior)
    np.testing.assert_allclose(rule(y), (y + 2) / 15)
    assert rule.bayes_risk == pytest.approx(prior.var() / 3)
    assert coin.evsi(prior) == pytest.approx(prior.var() * 2 / 3)
    median = ds.Problem(lambda a, p: abs(a - p), coin.sampling).bayes_rule(prior)
    np.testing.assert_allclose(median(y), stats.beta(y + 2, 13 - y).median())


def test_a_rule_solves_far_from_the_prior():
    linex = ds.Problem(ds.losses.linex(2), normal).bayes_rule(stats.norm(0, 1))
    np.testing.assert_allclose(linex([-3.0, 0.5, 100.0]), np.array([-3, 0.5, 100]) / 2 - 0.5)
    counts = ds.Problem(squared, stats.poisson, n=4).bayes_rule(stats.gamma(3))
    assert counts([0, 7, 2, 900]) == pytest.approx(912 / 5)


def test_bayes_risk_under_a_kinked_loss():
    rule = ds.Problem(lambda a, theta: abs(a - theta), normal).bayes_rule(stats.norm(0, 1))
    assert rule.bayes_risk == pytest.approx(np.pi**-0.5, rel=1e-8)


def test_a_support_that_depends_on_theta():
    problem = ds.Problem(squared, lambda t: stats.uniform(0, t), n=3)
    assert problem.bayes_rule(stats.pareto(2))([0.5, 4.0, 2.0]) == pytest.approx(4 * 5 / 4)


def test_a_posterior_can_be_the_next_prior():
    twice = coin.posterior(coin.posterior(stats.beta(1, 1), 7), 4)
    interval = ds.credible_interval(twice, kind="equal_tailed")
    np.testing.assert_allclose([interval.lower, interval.upper], stats.beta(12, 10).interval(0.95), rtol=1e-7)


def test_priors_of_draws_and_of_whole_numbers():
    posterior = coin.posterior(ds.Draws([0.2, 0.6], weights=[3, 1]), 5)
    joint = np.array([3, 1]) * stats.binom.pmf(5, 10, [0.2, 0.6])
    np.testing.assert_allclose(posterior.weights, joint / joint.sum())
    thinned = ds.Problem(squared, lambda k: stats.binom(k, 0.25)).bayes_rule(stats.poisson(8))
    np.testing.assert_allclose(thinned([0, 3]), [6, 9])


def test_named_states_and_options():
    problem = ds.Problem(
        lambda a, x: x["cost"] if a == "treat" else 10 * x["ill"],
        lambda x: stats.bernoulli(0.9 if x["ill"] else 0.2),
        ["treat", "wait"],
    )
    prior = ds.Draws({"ill": [0, 1], "cost": [2.0, 2.0]}, weights=[0.9, 0.1])
    rule = problem.bayes_rule(prior)
    assert rule([0, 1]).tolist() == ["wait", "treat"] and rule.probabilities(1).tolist() == [1, 0]
    assert problem.evsi(prior) == pytest.approx(1 - (2 * 0.27 + 10 * 0.01))


def test_the_value_of_a_trial():
    problem = ds.Problem(lambda a, effect: -a * effect, normal, [0, 1], n=4)
    assert problem.evsi(stats.norm(0, 1)) == pytest.approx(0.8**0.5 * stats.norm.pdf(0))


def test_the_value_of_data_with_no_summary_is_sampled():
    problem = ds.Problem(lambda a, t: float(a != t), lambda t: stats.norm(t * np.ones(4), 2), [0, 1])
    value, error = problem.evsi([0, 1], return_error=True)
    assert 0 < error < 1e-3 and abs(value - (0.5 - stats.norm.cdf(-0.5))) < 4 * error


def test_a_rule_survives_pickling():
    rule = pickle.loads(pickle.dumps(ds.Problem(ds.losses.squared, normal, n=2).bayes_rule(stats.norm(0, 1))))
    assert rule([1.0, 2.0]) == pytest.approx(1.0)


@pytest.mark.parametrize("prior", [stats.beta(2, 2), [0.3, 0.6]])
@pytest.mark.parametrize(("y", "message"), [(11, "impossible"), (2.5, "impossible"), (np.nan, "NaN"), ("a", "number")])
def test_bad_data_are_refused(prior, y, message):
    for call in (coin.bayes_rule(prior), lambda y: coin.posterior(prior, y)):
        with pytest.raises(ds.DecisionError, match=message):
            call(y)


def test_a_summary_does_not_hide_bad_observations():
    rule = ds.Problem(squared, stats.poisson, n=3).bayes_rule([1.0, 2.0])
    with pytest.raises(ds.DecisionError, match="impossible"):
        rule([3, -1, 2])
    with pytest.raises(ds.DecisionError, match="n=3"):
        rule([3, 1])
    with pytest.raises(ds.DecisionError, match="one y"):
        coin.posterior([0.3, 0.6], [3, 1])


def test_a_loss_with_poles_leaves_only_the_ends_as_actions():
    weighted = ds.Problem(lambda a, p: (a - p) ** 2 / (p * (1 - p)), lambda p: stats.binom(6, p))
    rule = weighted.bayes_rule(stats.uniform())
    np.testing.assert_allclose(rule(np.arange(7)), np.arange(7) / 6, atol=1e-9)
    assert rule.bayes_risk == pytest.approx(1 / 6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shapes", [(2, 5), (0.5, 2), (2, 0.5), (0.1, 0.1)])
def test_beta_priors_with_poles_and_hard_quantiles(shapes):
    assert coin.evsi(stats.beta(*shapes)) == pytest.approx(stats.beta.var(*shapes) * 10 / (10 + sum(shapes)), rel=1e-8)


@pytest.mark.parametrize("y", [100.0, 1e4])
def test_observations_far_beyond_the_prior(y):
    posterior = ds.Problem(squared, normal, n=3).posterior(stats.norm(), [y] * 3)
    assert ds.bayes_action(squared, posterior).action == pytest.approx(0.75 * y)


def test_equal_observations_are_possible():
    problem = ds.Problem(lambda a, theta: (a - theta[1]) ** 2, lambda theta: stats.norm(*theta), n=4)
    thetas = np.array([[0.0, 1.0], [1.0, 2.0], [2.0, 0.5]])
    weights = stats.norm.pdf(1.0, *thetas.T) ** 4
    assert problem.bayes_rule(thetas)(np.ones(4)) == pytest.approx(weights @ thetas[:, 1] / weights.sum())


def test_the_bayes_risk_of_a_quantile():
    risk = ds.Problem(ds.losses.pinball(0.9), normal).bayes_rule(stats.norm()).bayes_risk
    assert risk == pytest.approx(0.5**0.5 * stats.norm.pdf(stats.norm.ppf(0.9)), rel=1e-8)


def test_a_heavy_tailed_prior():
    problem = ds.Problem(squared, normal)
    assert problem.bayes_risk(lambda y: y / 3 * 3 + 1, stats.cauchy()) == pytest.approx(2, rel=1e-9)
    assert problem.bayes_risk(lambda y: y / 2, stats.cauchy()) == np.inf


def test_counts_without_bound_in_a_tail_of_the_prior():
    problem, y = ds.Problem(squared, stats.geom), np.arange(1, 1e5)
    marginal, variances = 1 / (y * (y + 1)), stats.beta.var(2, y)
    assert problem.bayes_rule(stats.uniform()).bayes_risk == pytest.approx(marginal @ variances, rel=1e-7)
    expected = marginal @ (variances + (2 / (2 + y) - 1 / y) ** 2)
    assert problem.bayes_risk(lambda y: 1 / y, stats.uniform()) == pytest.approx(expected, rel=1e-7)


def test_a_prior_with_a_density_and_no_sufficient_statistic():
    problem = ds.Problem(squared, lambda theta: (stats.norm(theta, 1), stats.norm(theta, 2), stats.norm(theta, 2)))
    assert problem.evsi(stats.norm()) == pytest.approx(1 - 1 / 2.5, rel=1e-6)


def test_the_error_under_a_multivariate_prior_includes_its_draws():
    problem = ds.Problem(lambda a, theta: np.sum((a - theta) ** 2), normal, ds.Reals(3))
    value, error = problem.bayes_risk(lambda y: 0 * y, stats.multivariate_normal(np.zeros(3)), return_error=True)
    assert abs(value - 3) < 3 * error < 0.02


def test_a_dirichlet_prior():
    problem = ds.Problem(lambda a, p: (a - p[0]) ** 2, lambda p: stats.binom(5, p[0]))
    assert problem.bayes_rule(stats.dirichlet([1, 1, 1]))(3) == pytest.approx(0.5, abs=1e-3)


def test_a_sampling_function_for_one_theta_under_a_prior_with_a_density():
    problem = ds.Problem(squared, lambda theta: stats.norm(float(theta), 1))
    assert problem.bayes_rule(stats.norm()).bayes_risk == pytest.approx(0.5, rel=1e-9)


@pytest.mark.parametrize("prior", [stats.t(0.5), stats.t(0.2), stats.levy()])
def test_a_level_risk_is_followed_into_a_tail_where_theta_rounds_the_data_away(prior):
    assert ds.Problem(squared, normal).bayes_risk(lambda y: y + 1, prior) == pytest.approx(2, rel=1e-8)


def test_a_growing_risk_is_not_held_level():
    problem, shrunk = ds.Problem(squared, normal), lambda y: 0.9 * y
    assert problem.bayes_risk(shrunk, stats.t(2.2)) == pytest.approx(0.81 + 0.01 * 11, rel=1e-7)
    assert problem.bayes_risk(shrunk, stats.t(0.5)) == np.inf


def test_a_prior_whose_bulk_rounds_the_data_away_is_refused():
    with pytest.raises(ds.DecisionError, match="rounding"):
        ds.Problem(squared, normal).bayes_risk(lambda y: y, stats.norm(0, 1e16))
    with pytest.raises(ds.DecisionError, match="rounding"):
        ds.Problem(squared, normal, n=3).bayes_risk(np.median, stats.t(0.1))


def test_a_vague_prior_with_mass_below_the_smallest_float():
    relative = ds.Problem(lambda a, scale: (a / scale - 1) ** 2, lambda scale: stats.expon(scale=scale))
    assert relative.bayes_risk(lambda y: y, stats.gamma(0.01, scale=100)) == pytest.approx(1, rel=1e-8)


def test_huge_counts_in_a_tail_of_the_prior_keep_their_share():
    problem = ds.Problem(lambda a, rate: (a - rate) ** 2 / rate, stats.poisson)
    assert problem.bayes_risk(lambda y: y, stats.pareto(1.5)) == pytest.approx(1, rel=1e-7)


def test_a_peak_of_the_risk_far_narrower_than_the_prior():
    problem, sd, spot = ds.Problem(squared, lambda theta: stats.norm(theta, 1e-3)), 1e-3, 0.1234
    hodges = lambda y: np.where(abs(y - spot) > 5 * sd, y, spot)
    # The rule adds the squared distance from the posterior mean, wherever it does not take that mean.
    shrink, marginal = 1 / (1 + sd**2), stats.norm(0, np.hypot(1, sd))
    extra = lambda y: (spot - shrink * y) ** 2 - (y - shrink * y) ** 2
    expected = sd**2 + marginal.expect(extra, lb=spot - 5 * sd, ub=spot + 5 * sd, epsabs=1e-18)
    assert problem.bayes_risk(hodges, stats.norm()) == pytest.approx(expected, rel=1e-7)


def test_a_narrow_option_between_two_others():
    problem = ds.Problem(lambda a, theta: 0.49 if a == 2 else float(a != (theta > 0)), normal, [0, 1, 2])
    # The posterior probability of a positive theta is uniform before the data.
    assert problem.bayes_rule(stats.norm()).bayes_risk == pytest.approx(0.49 * 0.51, rel=1e-9)


def test_whole_actions_under_a_density():
    rule = ds.Problem(squared, normal, ds.Integers()).bayes_rule(stats.norm())
    means = stats.norm(0, 0.5**0.5)
    rounding = sum(means.expect(lambda m, k=k: (m - k) ** 2, lb=k - 0.5, ub=k + 0.5) for k in range(-6, 7))
    assert rule.bayes_risk == pytest.approx(0.5 + rounding, rel=1e-9)


def test_whole_actions_with_a_kinked_loss_under_a_density():
    y, whole = np.linspace(-9, 9, 37) + 0.01, np.arange(-3, 4)
    rule = ds.Problem(lambda a, t: abs(a - t), normal, ds.Integers(lower=-3, upper=3)).bayes_rule(stats.norm())
    risks = stats.foldnorm.mean(np.abs(whole - y[:, None] / 2) * 2**0.5)
    np.testing.assert_array_equal(rule(y), whole[risks.argmin(axis=1)])


def test_a_kinked_loss_under_thousands_of_draws():
    draws = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    rule = ds.Problem(lambda a, theta: abs(a - theta), normal).bayes_rule(draws)
    assert rule.bayes_risk == pytest.approx(np.pi**-0.5, rel=3e-4)


def test_a_bayes_rule_for_many_counts():
    rule = ds.Problem(squared, lambda p: stats.binom(5000, p)).bayes_rule(stats.beta(2, 2))
    assert rule.bayes_risk == pytest.approx(0.05 * 4 / 5004, rel=1e-8)


def test_a_black_box_under_a_density():
    rule = ds.Problem(lambda a, p: stats.norm.logpdf(0) - stats.norm.logpdf(a - p), coin.sampling).bayes_rule(
        stats.beta(2, 2)
    )
    assert rule.bayes_risk == pytest.approx(0.05 * 4 / 14 / 2, rel=1e-7)


@pytest.mark.parametrize("sd", [0.3, 200.0])
def test_a_whole_action_is_the_rounded_centre_of_a_symmetric_posterior(sd):
    problem = ds.Problem(lambda a, t: abs(a - t), lambda t: stats.norm(t, sd), ds.Integers(upper=40))
    y = np.array([-31.3, 0.9, 1.1, 7.2, 500.0])
    assert problem.bayes_rule(stats.norm(0, sd))(y).tolist() == np.minimum(np.round(y / 2), 40).tolist()


def test_the_value_of_a_large_count_matches_the_sum_over_its_values():
    n, y = 3000, np.arange(3001)
    gains = stats.betabinom.pmf(y, n, 3, 7) @ np.maximum((3 + y) / (10 + n) - 0.3, 0)
    problem = ds.Problem(lambda a, p: a * (0.3 - p), lambda p: stats.binom(n, p), [0, 1])
    assert problem.evsi(stats.beta(3, 7)) == pytest.approx(gains, rel=1e-8)


def test_vague_conjugate_priors_whose_quantiles_leave_floating_point():
    mean = lambda sampling, prior, y, n=None: ds.Problem(lambda a, t: (a - t) ** 2, sampling, n=n).bayes_rule(prior)(y)
    gamma, ones = stats.gamma(0.001, scale=1000), np.ones(6)
    assert mean(stats.poisson, gamma, [0, 3]) == pytest.approx(np.array([0.001, 3.001]) / 1.001)
    assert mean(lambda precision: stats.norm(0, precision**-0.5), gamma, ones, 6) == pytest.approx(1)
    inverse = stats.invgamma(0.001, scale=0.001)
    assert mean(lambda variance: stats.norm(0, variance**0.5), inverse, ones, 6) == pytest.approx(3.001 / 2.001)


def test_independent_priors_for_two_arms():
    arms = ds.Problem(lambda arm, p: -p[arm], lambda p: (stats.binom(10, p[0]), stats.binom(10, p[1])), [0, 1])
    prior = (stats.uniform(), stats.beta(1, 1))
    assert arms.evsi(prior) == pytest.approx(10 / 66, abs=1e-5)
    posterior = arms.posterior(prior, (3, 7))
    assert np.average(posterior.values, axis=0, weights=posterior.weights) == pytest.approx([1 / 3, 2 / 3], abs=2e-4)
    with pytest.raises(ds.DecisionError, match="one number"):
        arms.evsi((stats.uniform(), 0.5))


def test_named_independent_priors():
    problem = ds.Problem(lambda a, t: (a - t["mu"]) ** 2, lambda t: stats.norm(t["mu"], t["sd"]), n=20)
    rule = problem.bayes_rule({"mu": stats.norm(0, 1000), "sd": stats.halfcauchy()})
    assert rule(np.linspace(2, 4, 20)) == pytest.approx(3, abs=2e-3)


def test_data_that_are_much_sharper_than_a_multivariate_prior():
    problem = ds.Problem(lambda a, theta: np.sum((a - theta) ** 2), normal, ds.Reals(2))
    rule, shrink = problem.bayes_rule(stats.multivariate_normal([0, 0], 1e4)), 1e4 / (1 + 1e4)
    assert rule([100.0, -700.0]) == pytest.approx([100 * shrink, -700 * shrink], abs=5e-3)
    assert rule.bayes_risk == pytest.approx(2 * shrink, rel=5e-3)


def test_counts_that_surprise_a_dirichlet_prior():
    problem = ds.Problem(lambda a, p: np.sum((a - p) ** 2), lambda p: stats.multinomial(200, p), ds.Reals(3))
    action = problem.bayes_rule(stats.dirichlet([10, 10, 10]))([140, 58, 2])
    assert action == pytest.approx(np.array([150, 68, 12]) / 230, abs=3e-4)


def test_a_posterior_that_the_draws_of_a_prior_cannot_resolve_is_refused():
    problem = ds.Problem(lambda a, t: (a - t[0]) ** 2, lambda t: stats.norm(t[0], 1e-5))
    with pytest.raises(ds.DecisionError, match="too narrow"):
        problem.bayes_rule(stats.uniform_direction(2))(0.3)


def test_an_average_over_the_heavy_tail_of_a_prior():
    problem = ds.Problem(squared, lambda theta: stats.binom(3, 1 / (1 + theta)))
    assert problem.bayes_risk(lambda y: 0, stats.zipf(3)) == np.inf
    assert problem.bayes_risk(lambda y: 0, stats.zipf(3.5)) == pytest.approx(stats.zipf(3.5).moment(2), rel=1e-5)
    vector = ds.Problem(lambda a, theta: np.sum((a - theta) ** 2), normal, ds.Reals(2))
    with pytest.raises(ds.DecisionError, match="infinite"):
        vector.evsi(stats.multivariate_t([0, 0], df=1))


@pytest.mark.parametrize(("prior", "y"), [(stats.poisson(3), 2000), (stats.binom(5000, 0.5), -2000)])
def test_data_beyond_all_of_a_counts_prior_are_refused(prior, y):
    problem = ds.Problem(ds.losses.squared, lambda theta: stats.norm(theta, 3))
    for call in (problem.bayes_rule(prior), lambda y: problem.posterior(prior, y)):
        with pytest.raises(ds.DecisionError, match="log_weights"):
            call(y)


@pytest.mark.parametrize(("prior", "mean"), [(stats.bernoulli(1.0), 1), (stats.poisson(0), 0)])
def test_a_counts_prior_that_gives_its_ends_no_probability(prior, mean):
    assert ds.Problem(squared, normal).bayes_rule(prior)(0.4) == pytest.approx(mean)


def test_data_far_into_the_tail_of_independent_priors():
    problem = ds.Problem(lambda a, t: (a - t[0]) ** 2, normal)
    rule, counts = problem.bayes_rule((stats.poisson(3), stats.norm())), np.arange(100)
    weights = stats.poisson(3).pmf(counts) * stats.norm.pdf(counts - 40)
    assert rule([40.0, 0.0]) == pytest.approx(np.average(counts, weights=weights), abs=0.02)
    with pytest.raises(ds.DecisionError, match="widen the prior"):
        rule([3.0, 100.0])


def test_finite_means_over_a_multivariate_prior_are_not_taken_to_diverge():
    prior = stats.multivariate_normal([0, 0])
    excess = ds.Problem(lambda a, t: np.maximum(t[0] - a, 0), normal)
    value, error = excess.bayes_risk(lambda y: 2.5, prior, return_error=True)
    assert abs(value - (stats.norm.pdf(2.5) - 2.5 * stats.norm.sf(2.5))) < 3 * error < 0.2 * value
    value, error = ds.Problem(lambda a, t: (a - np.exp(t[0])) ** 2, normal).evsi(prior, return_error=True)
    assert abs(value - (np.exp(1.5) - np.e)) < 3 * error < 0.1 * value


def test_data_beyond_the_quantiles_that_scipy_has_are_refused():
    problem = ds.Problem(lambda a, theta: (a - theta[0]) ** 2, lambda theta: stats.norm(theta, 1))
    rule = problem.bayes_rule((stats.rice(1), stats.norm()))
    with pytest.raises(ds.DecisionError, match="cannot be followed"):
        rule([25.0, 0.0])
    theta = np.linspace(0, 12, 4001)
    assert rule([8.0, 0.0]) == pytest.approx(
        np.average(theta, weights=stats.rice(1).pdf(theta) * stats.norm.pdf(8 - theta)), abs=0.02
    )

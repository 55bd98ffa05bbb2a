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

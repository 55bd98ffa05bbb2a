"""Risks in far tails and at poles: solved where float64 allows, and `Unbounded` only where they are infinite."""

import math

import numpy as np
import pytest
from scipy import stats

import decisolve as ds


def relative(a, x):
    return abs(a - x) / abs(x)


@pytest.mark.parametrize(
    ("c", "posterior", "log_mgf"),
    [
        (1, stats.norm(100, [1, 36, 1000]), -100 + np.array([1, 36, 1000]) ** 2 / 2),
        (-2e-9, stats.norm(0, 5e10), 5000),
        (-0.99, stats.expon(), -math.log(0.01)),
        (0.9, stats.gamma(1e4), -1e4 * math.log(1.9)),
        (-1, stats.poisson(1e4), 1e4 * (math.e - 1)),
        (1, stats.uniform(0, 5000), -math.log(5000)),
    ],
)
def test_linex_loss_whose_terms_overflow(c, posterior, log_mgf):
    decision = ds.bayes_action(ds.losses.linex(c), posterior)
    np.testing.assert_allclose((decision.action + log_mgf / c) / posterior.std(), 0, atol=1e-6)
    np.testing.assert_allclose(decision.risk, log_mgf + c * posterior.mean(), rtol=1e-8)
    assert np.all(decision.certified)


def test_an_exponential_that_needs_no_far_tail():
    decision = ds.bayes_action(lambda a, x: np.exp(-a * x), stats.norm(1e4, 5e3), ds.Reals(lower=0))
    assert (decision.action, decision.risk) == pytest.approx((4e-4, math.exp(-2)))
    assert ds.bayes_action(lambda a, x: min(np.exp(a - x) - (a - x), 100), stats.norm(0, 50)).certified


def test_given_actions_and_options_in_a_far_tail():
    loss, posterior = ds.losses.linex(1), stats.norm(0, 50)
    assert ds.posterior_risk(loss, posterior, -1249.0) == pytest.approx(math.e + 1248, rel=1e-9)
    assert ds.bayes_action(loss, posterior, ds.Reals(upper=-1249.5)).action == pytest.approx(-1250)
    decision = ds.bayes_action(loss, posterior, [0.0, -1300.0, -1250.0])
    np.testing.assert_allclose(decision.risks, [np.inf, 1299, 1250], rtol=1e-9)


@pytest.mark.parametrize(
    ("loss", "posterior"),
    [
        (lambda a, x: math.exp(math.fsum([a, -x])) - (a - x), stats.norm(0, 50)),
        (ds.losses.squared, stats.lognorm(15)),
        (lambda a, x: np.exp(a) * np.exp(-x) - (a - x), stats.norm(0, 50)),
    ],
)
def test_a_finite_risk_beyond_float64_is_not_called_unbounded(loss, posterior):
    with pytest.raises(ds.DecisionError, match="float64") as caught:
        ds.bayes_action(loss, posterior)
    assert not isinstance(caught.value, ds.Unbounded)


def test_the_action_that_cancels_a_pole_is_found():
    decision = ds.bayes_action(relative, stats.norm([1, 20, 5]))
    np.testing.assert_array_equal(decision.action[[0, 2]], 0)
    np.testing.assert_allclose(decision.risk[[0, 2]], 1)
    assert decision.action[1] == pytest.approx(19.95, abs=1e-3)
    assert decision.certified.all()
    assert ds.bayes_action(lambda a, x: ((a - x) / (x - 2.5)) ** 2, stats.norm(2)).action == 2.5
    assert ds.bayes_action(lambda a, p: (a - p) ** 2 / (p * (1 - p)), stats.beta([7, 1], [1, 7])).action.tolist() == [
        1,
        0,
    ]
    assert ds.bayes_action(relative, stats.norm(2), [1.0, 0.0]).action == 0


def test_the_action_that_cancels_a_tail_is_found():
    decision = ds.bayes_action(lambda a, x: np.exp(-a * x), stats.t(4, 1))
    assert (decision.action, decision.risk) == pytest.approx((0, 1))


@pytest.mark.parametrize("mean", [7.5, 8, 10])
def test_a_pole_far_into_a_tail_is_left_out(mean):
    states = np.linspace(mean - 6.5, mean + 6.5, 2001)
    weights = stats.norm(mean).pdf(states) / states**2
    decision = ds.bayes_action(lambda a, x: ((a - x) / x) ** 2, stats.norm(mean))
    assert decision.action == pytest.approx(np.average(states, weights=weights), abs=1e-4)


def test_a_pole_that_no_action_cancels_is_unbounded():
    with pytest.raises(ds.Unbounded, match="pole at the state 0"):
        ds.bayes_action(relative, stats.norm(2), ds.Reals(lower=1))
    with pytest.raises(ds.Unbounded, match="pole at the state 0"):
        ds.posterior_risk(relative, stats.norm(2), 1.0)


def test_a_weak_pole_has_a_finite_risk():
    risk = ds.posterior_risk(lambda a, x: abs(x - a) ** -0.5, stats.uniform(), 0.25)
    assert risk == pytest.approx(2 * (0.5 + 0.75**0.5), rel=1e-6)


@pytest.mark.parametrize(
    ("loss", "posterior"),
    [
        (ds.losses.squared, stats.cauchy()),
        (ds.losses.absolute, stats.cauchy()),
        (ds.losses.squared, stats.t(2)),
        (ds.losses.squared, stats.zipf(2.5)),
        (ds.losses.linex(1), stats.t(3)),
        (ds.losses.linex(0.1), stats.t(30)),
        (ds.losses.linex(1), stats.t(5, 10, 3)),
        (ds.losses.linex(1), stats.t(1000)),
        (ds.losses.linex(-1), stats.t(1.15)),
        (ds.losses.linex(-1), stats.pareto(1.05)),
        (ds.losses.linex(-1), stats.expon()),
        (ds.losses.linex(2), stats.laplace()),
        (ds.losses.linex(-2), stats.expon()),
        (ds.losses.linex(-1), stats.lognorm(0.5)),
        (ds.losses.linex(-1), stats.lognorm(2)),
    ],
)
def test_a_divergent_risk_is_unbounded(loss, posterior):
    with pytest.raises(ds.Unbounded):
        ds.bayes_action(loss, posterior)
    with pytest.raises(ds.Unbounded):
        ds.posterior_risk(loss, posterior, 0.0)


@pytest.mark.parametrize("loss", [lambda a, x: x > a, lambda a, x: max(x - a, 0), lambda a, x: np.inf if x > a else a])
def test_an_endless_tail_cannot_be_left_behind(loss):
    with pytest.raises(ds.Unbounded):
        ds.bayes_action(loss, stats.norm())
    assert ds.bayes_action(loss, stats.uniform()).action >= 1 - 1e-9

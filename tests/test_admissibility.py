"""Admissibility: each verdict comes with evidence, which is checked here from outside."""

import numpy as np
import pytest
from scipy import stats

import decisolve as ds

squared = lambda a, theta: (a - theta) ** 2
coin = ds.Problem(squared, lambda p: stats.binom(5, p))
mean = ds.Problem(squared, lambda theta: stats.norm(theta, 1))
test = ds.Problem(lambda reject, p: float(reject != (p > 0.5)), coin.sampling, [False, True])
trial = ds.Problem(lambda a, effect: -a * effect, mean.sampling, [0, 1])
P, THETAS = np.linspace(0, 1, 21), np.linspace(-2, 2, 9)
INNER = P[2:-2]


@pytest.mark.parametrize(
    ("problem", "rule", "thetas"),
    [
        (coin, lambda y: 1 - y / 5, P),
        (coin, lambda y: y / 5, INNER),
        (coin, lambda y: [0, 0.6, 0.2, 0.8, 0.4, 1][y], P),
        (coin, lambda y: ds.Mix({0.4: 0.5, 0.6: 0.5}), P),
        (mean, lambda y: y, THETAS),
        (mean, lambda y: 1.2 * y + 1, ds.Reals(lower=-2, upper=2)),
        (ds.Problem(squared, mean.sampling, n=3), lambda y: np.tanh(y[0]), [-1.0, 1.0]),
        (ds.Problem(squared, stats.cauchy), lambda y: y, THETAS),
        (ds.Problem(lambda a, p: abs(a - p), coin.sampling), lambda y: y / 4, P),
        (test, lambda y: y in (2, 4, 5), INNER),
        (trial, lambda y: int(0 < y < 2), THETAS),
    ],
)
def test_a_dominated_rule_is_shown_its_better(problem, rule, thetas):
    verdict = problem.admissibility(rule, thetas)
    assert verdict.admissible is False and verdict.prior is None
    gains = problem.risk(rule, verdict.thetas) - problem.risk(verdict.better, verdict.thetas)
    assert gains.min() > -1e-10 and gains.max() > 1e-4


@pytest.mark.parametrize(
    ("problem", "rule", "thetas"),
    [
        (coin, lambda y: 0.25, P),
        (coin, lambda y: (y + 2) / 9, P),
        (mean, np.tanh, THETAS),
        (mean, mean.bayes_rule(ds.Draws(THETAS, weights=np.arange(1, 10))), THETAS),
        (ds.Problem(lambda a, p: abs(a - p), coin.sampling), lambda y: 0.25, P),
        (test, lambda y: y >= 4, INNER),
        (test, lambda y: ds.Mix({True: 0.3, False: 0.7}) if y == 3 else y > 3, INNER),
        (trial, lambda y: int(y > 0.37), THETAS),
    ],
)
def test_an_admissible_rule_is_shown_its_prior(problem, rule, thetas):
    verdict = problem.admissibility(rule, thetas)
    assert verdict.admissible is True and verdict.better is None and "between" in repr(verdict)
    least = problem.bayes_rule(verdict.prior).bayes_risk
    assert problem.bayes_risk(rule, verdict.prior) == pytest.approx(least, abs=1e-9)


def test_a_limit_of_bayes_rules_is_not_called_inadmissible():
    assert coin.admissibility(lambda y: y / 5, P).admissible is not False


def test_weights_that_are_lost_in_rounding_prove_nothing():
    losses = np.array(
        [[0.44278889, 0.20928104, 0.90500257, 0.01682729], [0.30350893, 0.99902588, 0.2621468, 0.84904452]]
    )
    chances, choices = np.array([1.0, 0.806035708, 0.806035708, 0.605683149]), [0, 0, 1, 0]
    problem = ds.Problem(lambda a, k: 1e9 * losses[a, k], lambda k: stats.binom(3, chances[k]), [0, 1])
    rule, thetas = lambda y: choices[y], np.arange(4)
    verdict = problem.admissibility(rule, thetas)
    assert verdict.admissible is False
    gains = problem.risk(rule, thetas) - problem.risk(verdict.better, thetas)
    assert gains.min() > -1e-2
    assert gains.max() > 1e6


def test_a_rule_that_wastes_observations_is_dominated_even_with_certain_thetas():
    assert ds.Problem(squared, stats.bernoulli, n=3).admissibility(lambda y: y[0], P).admissible is False


@pytest.mark.parametrize("power", [1, 2])
def test_a_constant_is_admissible_on_a_range_whose_grid_misses_it(power):
    problem = ds.Problem(lambda a, p: abs(a - p) if power == 1 else (a - p) ** 2, lambda p: stats.binom(4, p))
    verdict = problem.admissibility(lambda y: 0.3, ds.Reals(lower=0, upper=1))
    assert verdict.admissible and verdict.prior.values == pytest.approx([0.3])

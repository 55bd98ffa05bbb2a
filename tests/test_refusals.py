"""Input that cannot be solved gets an error that names the cause and the fix."""

import math
import random

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import decisolve as ds

RNG = np.random.default_rng(3)
X = RNG.normal(1, 1, 100)
CHAINS = RNG.normal(size=(4, 1000))


@pytest.mark.parametrize(
    "loss",
    [
        ds.losses.squared,
        lambda a, x: max(4 * (x - a), a - x),
        lambda a, x: jnp.abs(a - x),
        lambda a, x: math.exp(a - x) - a,
        lambda a, x: 1 if a > x else 0,
    ],
)
def test_chains_by_draws_is_not_guessed_at(loss):
    with pytest.raises(ds.DecisionError, match=r"axis=\(0, 1\).*batch=0"):
        ds.bayes_action(loss, CHAINS)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda theta, a: (a - theta) ** 2, "state first"),
        (lambda mu, mu_hat: (mu - mu_hat) ** 2, "state first"),
        (lambda y_true, y_pred: abs(y_true - y_pred), "state first"),
        (lambda a, x: (a - x - np.random.normal()) ** 2, "random"),
        (lambda a, x: (a - x) ** 2 + (random.random() < 0.05), "random"),
        (lambda a, x: (a - x - RNG.standard_t(3)) ** 2, "random"),
        (lambda a, x: [a - x, x - a], "one number"),
        (lambda a, x: np.array([1, 2]) * (a - x), "one number"),
        (lambda a, x: a - x if a > x else None, "every path"),
        (lambda a, x: (a - np.log(x - 5)) ** 2, "NaN"),
        (lambda a, x, cost: cost * a, "params"),
        (ds.losses.pinball, "factory"),
        (ds.losses.zero_one, "posterior_mode"),
        (ds.losses.interval(0.1), "Intervals"),
        ([1, 2, 3], "comes first"),
    ],
)
def test_bad_losses(loss, message):
    with pytest.raises(ds.DecisionError, match=message):
        ds.bayes_action(loss, X)


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, x: a * x,
        lambda a, x: -((a - x) ** 2),
        lambda a, x: np.exp(x - a),
        lambda a, x: 2.0 ** (x - a),
        lambda a, x: 1 + scipy.special.expit(a - x),
        lambda a, x: np.arctan(a - x),
        lambda a, x: -np.log(a) * x**2,
        lambda a, x: 1 / (a - x),
        lambda a, x: np.log(abs(a - x)),
        lambda a, x: math.fabs(x) * math.floor(a),
        lambda a, x: math.exp(x - a),
        lambda a, x: np.inf + a * 0,
    ],
)
def test_a_risk_with_no_minimum(loss):
    with pytest.raises(ds.Unbounded):
        ds.bayes_action(loss, X)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ds.Reals(lower=2, upper=1), ds.Infeasible, "lower=2"),
        (lambda: ds.Reals(lower=[0, 2], upper=[1, 1]), ds.Infeasible, "lower=2"),
        (lambda: ds.Integers(lower=0.2, upper=0.8), ds.Infeasible, "whole number"),
        (lambda: ds.Reals(0, 1), TypeError, "positional"),
        (lambda: ds.Reals(lower=np.nan), ds.DecisionError, "NaN"),
        (lambda: ds.Reals(3, lower=[0, 1]), ds.DecisionError, "shape"),
        (lambda: ds.Reals, ds.DecisionError, "class"),
        (lambda: [], ds.Infeasible, "no options"),
        (lambda: {1, 2}, ds.DecisionError, "order"),
        (lambda: "reals", ds.DecisionError, "must be"),
    ],
)
def test_bad_spaces(make, error, message):
    with pytest.raises(error, match=message):
        ds.bayes_action(ds.losses.squared, X, make())


@pytest.mark.parametrize(
    "make", [lambda: ds.losses.pinball(1), lambda: ds.losses.linex(0), lambda: ds.losses.huber([1])]
)
def test_bad_catalogue_arguments(make):
    with pytest.raises(ds.DecisionError, match="must be one number"):
        make()


def test_a_nan_option_is_not_skipped():
    with pytest.raises(ds.DecisionError, match="'log' is NaN"):
        ds.bayes_action(lambda a, x: np.log(x) if a == "log" else 0, X, ["log", "none"])


def test_a_nan_risk_is_not_returned():
    with pytest.raises(ds.DecisionError, match="NaN"):
        ds.posterior_risk(lambda a, x: np.sqrt(a - x), X, 1.0)


@pytest.mark.parametrize("error", [KeyError, ValueError, TypeError, ZeroDivisionError])
def test_an_error_in_the_loss_surfaces_with_its_traceback(error):
    def broken(a, x):
        raise error("mine")

    with pytest.raises(error, match="mine") as caught:
        ds.bayes_action(broken, X)
    assert caught.traceback[-1].name == "broken"


@pytest.mark.parametrize("bad", [0, 1, 4, 6])
def test_the_problem_of_a_batch_that_fails_is_named(bad):
    cost = np.where(np.arange(7) == bad, -1.0, 1.0)
    with pytest.raises(ds.Unbounded, match=f"first for problem {bad}"):
        ds.bayes_action(lambda a, x, cost: cost * a + 4 * max(x - a, 0), X, params={"cost": cost})
    with pytest.raises(ds.Unbounded, match=f"first for problem {bad}"):
        ds.bayes_action(ds.losses.squared, scipy.stats.t(3 + 2 * cost))
    loss, draws = lambda a, x: (a - np.log(x)) ** 2, ds.Draws(cost[:, None] * np.exp(X), batch=0)
    with pytest.raises(ds.DecisionError, match=f"NaN.*first for problem {bad}"):
        ds.bayes_action(loss, draws, [0, 1])
    with pytest.raises(ds.DecisionError, match=f"NaN.*of problem {bad}"):
        ds.posterior_risk(loss, draws, 1.0)

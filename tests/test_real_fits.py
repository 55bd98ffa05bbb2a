"""Decisions on the output of real samplers."""

import math
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS

import decisolve as ds

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz as az


@pytest.fixture(scope="module")
def schools():
    return az.load_arviz_data("centered_eight")


def test_an_arviz_result_is_its_posterior_group(schools):
    theta, mu = schools.posterior["theta"].values, schools.posterior["mu"].values
    for draws in (schools, schools.posterior, az.extract(schools)):
        decision = ds.bayes_action(lambda a, x: (a - (x["theta"][0] - x["mu"])) ** 2, draws)
        assert decision.action == pytest.approx((theta[..., 0] - mu).mean())


@pytest.mark.parametrize("name", ["mu", "tau"])
def test_errors_of_sticky_chains_agree_with_arviz(schools, name):
    decision = ds.bayes_action(lambda a, x: (a - x[name]) ** 2, schools)
    assert decision.mcse == pytest.approx(float(az.mcse(schools, var_names=[name])[name]), rel=0.2)


def test_each_school_is_a_problem(schools):
    theta = schools.posterior["theta"]
    cost = pd.Series(np.arange(8.0), index=theta.school.values)
    loss = lambda coach, x, cost: coach * (cost - x["theta"])
    decision = ds.bayes_action(loss, ds.Draws(schools, batch="school"), [False, True], params={"cost": cost[::-1]})
    assert decision.action.to_series().to_dict() == (theta.mean(("chain", "draw")).to_series() > cost).to_dict()
    interval = ds.credible_interval(ds.Draws(theta, batch="school"), 0.9)
    assert (interval.contains(theta).mean(("chain", "draw")) >= 0.9).all()


def test_the_set_of_a_scale_stays_positive(schools):
    found = ds.credible_set(schools.posterior["tau"], 0.9)
    np.testing.assert_allclose(found.intervals, [list(ds.credible_interval(schools.posterior["tau"], 0.9))], rtol=0.05)


@pytest.mark.parametrize("square", [lambda miss: miss**2, lambda miss: math.pow(miss, 2)], ids=["traced", "black box"])
def test_variables_that_the_loss_never_reads_may_hold_anything(square):
    draws = {"broken": [np.nan, np.inf, 0], "mu": [1.0, 2.0, 6.0], "note": list("abc"), "wide": np.ones((3, 500))}
    assert ds.bayes_action(lambda a, x: square(a - x["mu"]), draws).action == pytest.approx(3)
    assert ds.posterior_risk(lambda a, x: square(a - x["mu"]), draws, 2.0) == pytest.approx(17 / 3)
    with pytest.raises(ds.DecisionError, match="'broken' hold NaN"):
        ds.bayes_action(lambda a, x: square(a - x["mu"]) + (x["broken"] > 0), draws)


def test_a_loss_that_reads_no_variable():
    assert ds.bayes_action(lambda a, x: (a - 2) ** 2, {"u": [np.nan, 1], "v": [0, 1]}).action == pytest.approx(2)


def test_a_numpyro_fit_gives_the_conjugate_answer():
    counts = np.array([3, 7, 4, 6, 5])

    def model():
        numpyro.sample("counts", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=counts)

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    for draws in (mcmc.get_samples(), ds.Draws(mcmc.get_samples(group_by_chain=True), axis=(0, 1))):
        decision = ds.bayes_action(lambda a, x: (a - x["rate"]) ** 2, draws)
        assert abs(decision.action - 27 / 6) < 4 * decision.mcse < 0.2
        assert abs(decision.risk - 27 / 36) < 4 * decision.risk_mcse < 0.25

"""Modes, intervals and sets of distributions."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import decisolve as ds

Z = stats.norm.isf(0.025)
TWO_MODES = stats.Mixture([stats.Normal(), stats.Normal(mu=300, sigma=1)])


@pytest.mark.parametrize(
    ("posterior", "lower", "upper", "k", "mode"),
    [
        (stats.norm(), -Z, Z, stats.norm.pdf(Z), 0),
        (ds.Density(lambda x: -((x - 50) ** 2) / 2), 50 - Z, 50 + Z, stats.norm.pdf(Z), 50),
        (stats.expon(), 0, math.log(20), 0.05, 0),
        (ds.Density(lambda x: -x if x > 1 else -math.inf), 1, 1 + math.log(20), 0.05, 1),
        (stats.chi2(1), 0, Z**2, stats.chi2(1).pdf(Z**2), 0),
        (stats.beta(4, 1), 0.05**0.25, 1, 4 * 0.05**0.75, 1),
        (stats.laplace(1), 1 - math.log(20), 1 + math.log(20), 0.025, 1),
        (stats.triang(0.3), 0.3 * 0.05**0.5, 1 - 0.7 * 0.05**0.5, 2 * 0.05**0.5, 0.3),
        (stats.uniform(), 0.025, 0.975, 1, 0.5),
        (stats.rv_histogram(([1, 0, 30, 2], np.arange(5.0))), 2, 3.675, 2 / 33, 2.5),
    ],
)
def test_the_shortest_interval_is_the_smallest_set(posterior, lower, upper, k, mode):
    interval, region = ds.credible_interval(posterior), ds.credible_set(posterior)
    expected = pytest.approx([lower, upper, 0.95, k], abs=1e-10)
    assert [interval.lower, interval.upper, interval.mass, interval.k] == expected
    assert [*region.intervals.ravel(), region.mass, region.k] == expected
    assert ds.posterior_mode(posterior) == pytest.approx(mode, abs=1e-10)


def test_sets_split_between_modes():
    np.testing.assert_allclose(ds.credible_set(TWO_MODES).intervals, [[-Z, Z], [300 - Z, 300 + Z]], atol=1e-10)
    edge = stats.beta(0.5, 0.5).ppf(0.4)
    np.testing.assert_allclose(ds.credible_set(stats.beta(0.5, 0.5), 0.8).intervals, [[0, edge], [1 - edge, 1]])


def test_the_shortest_interval_picks_the_narrow_mode():
    posterior = stats.Mixture([stats.Normal(), stats.Normal(mu=300, sigma=0.01)], weights=[0.9, 0.1])
    assert tuple(ds.credible_interval(posterior, 0.095)) == pytest.approx((300 - 0.01 * Z, 300 + 0.01 * Z), abs=1e-10)
    assert ds.posterior_mode(posterior) == pytest.approx(300, abs=1e-10)


@pytest.mark.parametrize("posterior", [stats.alpha(3.57), stats.norminvgauss(1.25, 0.5)], ids=["alpha", "nig"])
def test_families_with_fragile_quantiles(posterior):
    interval = ds.credible_interval(posterior, 0.9)
    np.testing.assert_allclose(posterior.pdf([interval.lower, interval.upper]), interval.k, rtol=1e-9)
    assert posterior.cdf(interval.upper) - posterior.cdf(interval.lower) == pytest.approx(0.9, abs=1e-8)


def test_equal_tails_have_no_level():
    interval = ds.credible_interval(stats.gamma([2, 5]), 0.9, kind="equal_tailed")
    np.testing.assert_allclose([interval.lower, interval.upper], stats.gamma([2, 5]).interval(0.9))
    assert np.isnan(interval.k).all()


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(st.floats(1.5, 200), st.floats(0.01, 0.999), st.sampled_from([1e-9, 1.0, 1e12]))
def test_a_skewed_interval_has_equal_density_at_its_ends(shape, mass, scale):
    posterior = stats.gamma(shape, scale=scale)
    interval = ds.credible_interval(posterior, mass)
    np.testing.assert_allclose(posterior.pdf([interval.lower, interval.upper]), interval.k, rtol=1e-9)
    assert posterior.cdf(interval.upper) - posterior.cdf(interval.lower) == pytest.approx(mass, abs=1e-12)
    assert ds.posterior_mode(posterior) == pytest.approx((shape - 1) * scale, rel=1e-9)


@pytest.mark.parametrize(
    "posterior", [stats.poisson(4.5), stats.binom(30, 0.9), stats.zipf(2), stats.betabinom(9, 0.4, 0.5)]
)
@pytest.mark.parametrize("mass", [0.3, 0.9])
def test_discrete_results_match_enumeration(posterior, mass):
    values = np.arange(200)
    masses = posterior.pmf(values)
    order = np.argsort(-masses)
    likeliest = order[: np.searchsorted(np.cumsum(masses[order]), mass) + 1]
    region = ds.credible_set(posterior, mass)
    assert set(values[region.contains(values)]) == set(likeliest)
    assert region.mass == pytest.approx(masses[likeliest].sum())
    assert ds.posterior_mode(posterior) == order[0]
    interval = ds.credible_interval(posterior, mass)
    holds = lambda width: np.convolve(masses, np.ones(width)).max()
    width = int(interval.upper - interval.lower) + 1
    assert interval.mass == pytest.approx(holds(width))
    assert interval.mass >= mass > (holds(width - 1) if width > 1 else 0)


def test_listed_values_keep_their_gaps():
    posterior = stats.rv_discrete(values=([0, 1, 2, 50], [0.45, 0.05, 0.05, 0.45]))
    assert ds.credible_set(posterior, 0.85).intervals.tolist() == [[0, 0], [50, 50]]

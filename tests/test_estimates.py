"""Modes, credible intervals and credible sets of draws."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import decisolve as ds

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def quantiles(distribution, n):
    return distribution.ppf((np.arange(n) + 0.5) / n)


NORMAL = quantiles(stats.norm(), 500)


def test_an_outlier_stays_outside():
    for draws in ([*range(9), 100], np.r_[:9.0, 100]):
        assert tuple(ds.credible_interval(draws, 0.9)) == (0, 8)


@pytest.mark.parametrize("mass", [0.07, 0.55, 0.28, np.float32(0.07), 1.0])
@pytest.mark.parametrize("weights", [None, np.full(100, 0.1)])
def test_rounding_adds_no_draw(mass, weights):
    draws = np.random.default_rng(0).normal(size=100)
    interval = ds.credible_interval(ds.Draws(draws, weights=weights), mass)
    assert interval.contains(draws).sum() == round(100 * mass) == round(100 * interval.mass)


@pytest.mark.parametrize("draws", [np.zeros(100), [0], [0.0]])
def test_a_point_mass(draws):
    assert tuple(ds.credible_interval(draws)) == tuple(ds.credible_interval(draws, kind="equal_tailed")) == (0, 0)
    assert ds.credible_set(draws).intervals.tolist() == [[0, 0]]
    assert ds.posterior_mode(draws) == 0


@repeatable
@given(
    st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 5)), min_size=1, max_size=25).filter(
        lambda pairs: any(weight for _, weight in pairs)
    ),
    st.integers(1, 100),
    st.sampled_from([1, 0.25]),
)
def test_shortest_interval_against_brute_force(pairs, percent, unit):
    values, weights = (np.array(column) for column in zip(*pairs))
    values = values * unit

    def held(low, high):
        return Fraction(int(weights[(low <= values) & (values <= high)].sum()), int(weights.sum()))

    ends = values[weights > 0]
    width, most = min((d - c, -held(c, d)) for c in ends for d in ends if held(c, d) >= Fraction(percent, 100))
    for draws in (ds.Draws(values, weights=weights), np.repeat(values, weights)):
        found = ds.credible_interval(draws, percent / 100)
        assert (found.upper - found.lower, held(*found)) == (width, -most)
        assert found.mass == pytest.approx(float(-most))
        low, high = ds.credible_interval(draws, percent / 100, kind="equal_tailed")
        tail = Fraction(100 - percent, 200)
        assert 1 - held(low, np.inf) <= tail < held(-np.inf, low)
        assert 1 - held(-np.inf, high) <= tail < held(high, np.inf)


@pytest.mark.parametrize("mass", [0.3, 0.8, 0.95, 0.999])
def test_large_batches_agree_with_a_full_sort(mass):
    random = np.random.default_rng(1)
    draws = random.lognormal(size=(40, 6000))
    draws[1].sort()
    draws[2] = draws[2].round(1)
    draws[3, ::13] += 50
    draws[4, :3000] = 0
    inside = math.ceil(round(mass * 6000, 6))
    ordered = np.sort(draws)
    found = ds.credible_interval(ds.Draws(draws.T, batch=1), mass)
    np.testing.assert_array_equal(
        found.upper - found.lower, (ordered[:, inside - 1 :] - ordered[:, : 1 - inside]).min(1)
    )
    np.testing.assert_array_equal(found.mass, found.contains(draws.T).mean(axis=0))
    tails = ds.credible_interval(ds.Draws(draws, batch=0), mass, kind="equal_tailed")
    np.testing.assert_array_equal(tails.lower, ordered[:, (6000 - inside) // 2])
    assert np.isnan(tails.k).all()


@pytest.mark.parametrize(
    ("distribution", "mass", "ends"),
    [
        (stats.norm(), 0.95, (-1.959964, 1.959964)),
        (stats.cauchy(), 0.9, (-6.313752, 6.313752)),
        (stats.expon(), 0.95, (0, -math.log(0.05))),
        (stats.lognorm(3), 0.5, (0, 1)),
    ],
)
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1e12, 0), (1, 1e6)])
def test_ends_and_level_of_one_mode(distribution, mass, ends, unit, offset):
    draws = quantiles(distribution, 10000) * unit + offset
    interval, smallest = ds.credible_interval(draws, mass), ds.credible_set(draws, mass)
    for found, level in ((tuple(interval), interval.k), (smallest.intervals.ravel(), smallest.k)):
        np.testing.assert_allclose((np.array(found) - offset) / unit, ends, atol=0.01 * ends[1])
        assert found[0] >= draws.min()
        assert level * unit == pytest.approx(distribution.pdf(ends[1]), rel=0.03)


def test_distant_modes_get_a_piece_each():
    found = ds.credible_set(np.r_[NORMAL, NORMAL + 300], 0.9)
    np.testing.assert_allclose(found.intervals, [[-1.645, 1.645], [298.355, 301.645]], atol=0.02)
    assert (found.mass, 300 in found, 150 in found) == (0.9, True, False)
    assert found.k == pytest.approx(stats.norm.pdf(1.645) / 2, rel=0.05)


def test_modes_of_unlike_widths_share_one_level():
    draws = np.r_[NORMAL * 0.01, NORMAL + 1e6]
    found = ds.credible_set(draws, 0.8)
    narrow, wide = np.diff(found.intervals).ravel() / 2
    assert wide == pytest.approx(stats.norm.ppf(0.8), abs=0.03)
    assert narrow > 0.025
    assert ds.posterior_mode(draws) == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("dtype", [int, float])
def test_a_discrete_set_is_its_likeliest_values(dtype):
    values, counts = np.array([0, 1, 2, 50], dtype=dtype), [45, 5, 5, 45]
    for draws in (np.repeat(values, counts), ds.Draws(values, weights=counts)):
        found = ds.credible_set(draws, 0.85)
        assert found.intervals.tolist() == [[0, 0], [50, 50]]
        assert (found.mass, found.k) == pytest.approx((0.9, 0.45))
    everything = ds.credible_set(np.repeat(values, counts), 0.99)
    assert everything.intervals.tolist() == [[0, 2], [50, 50]]
    assert everything.contains(np.array([1, 1.5, 3])).tolist() == [True, False, False]


def test_strings_and_booleans():
    found = ds.credible_set(list("aaaaabccc"), 0.8)
    assert ("a" in found, "b" in found, "c" in found) == (True, False, True)
    assert ds.posterior_mode(list("abb")) == "b"
    assert ds.posterior_mode([True, False, True]) is True
    assert tuple(ds.credible_interval([True] * 99 + [False])) == (True, True)


def test_rounded_draws_give_one_piece():
    draws = np.round(quantiles(stats.beta(4, 1), 10000) * 999) / 999
    np.testing.assert_allclose(ds.credible_set(draws).intervals, [[0.05**0.25, 1]], atol=0.003)


def test_a_spike_is_a_piece_of_its_own():
    draws = np.r_[np.zeros(300), NORMAL + 5]
    half = stats.norm.ppf(0.5 + (0.9 * 800 - 300) / 1000)
    np.testing.assert_allclose(ds.credible_set(draws, 0.9).intervals, [[0, 0], [5 - half, 5 + half]], atol=0.02)
    assert ds.posterior_mode(draws) == 0


@pytest.mark.parametrize("distribution", [stats.norm(), stats.t(2), stats.expon(), stats.lognorm(1), stats.beta(4, 1)])
def test_noise_does_not_break_one_mode_into_pieces(distribution):
    draws = distribution.rvs((20, 2000), random_state=3)
    found = ds.credible_set(ds.Draws(draws, batch=0), 0.9)
    assert found.intervals.shape == (20, 1, 2)
    np.testing.assert_allclose(np.diff(distribution.cdf(found.intervals[:, 0])), 0.9, atol=0.025)


@pytest.mark.parametrize(
    ("draws", "mode", "slack"),
    [
        ([0, 10, 10.1, 10.2, 50], 10.1, 0.05),
        ([0, 100, 101, 102, 500], 101, 0),
        (quantiles(stats.gamma(3), 4000), 2, 0.04),
        (quantiles(stats.expon(), 4000), 0, 0.03),
        (np.r_[NORMAL, 1e9, -1e5], 0, 0.03),
        (np.r_[NORMAL, quantiles(stats.norm(300), 600)], 300, 0.03),
        (ds.Draws(np.linspace(0, 12, 601), weights=stats.gamma(3).pdf(np.linspace(0, 12, 601))), 2, 1e-9),
    ],
)
def test_mode(draws, mode, slack):
    assert ds.posterior_mode(draws) == pytest.approx(mode, abs=slack)


def test_importance_weights():
    draws = 3 * np.random.default_rng(4).normal(size=50000)
    posterior = ds.Draws(draws, log_weights=draws**2 / 18 - (draws - 1) ** 2 / 2)
    for found in (ds.credible_set(posterior).intervals[0], ds.credible_interval(posterior, kind="equal_tailed")):
        np.testing.assert_allclose(list(found), [-0.96, 2.96], atol=0.05)
    assert ds.credible_interval(posterior).k == pytest.approx(0.058445, rel=0.1)
    assert ds.posterior_mode(posterior) == pytest.approx(1, abs=0.05)


@repeatable
@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=60), st.floats(0.01, 1), st.booleans())
def test_a_set_holds_the_mass_that_it_reports(values, mass, weighted):
    values = np.array(values)
    draws = ds.Draws(values, log_weights=-(np.arange(len(values)) ** 1.5) if weighted else None)
    found = ds.credible_set(draws, mass)
    assert draws.weights @ found.contains(values) == pytest.approx(found.mass)
    assert found.mass >= mass - 1e-12
    assert ds.posterior_mode(draws) in found


def test_labels_survive_and_ragged_sets_are_padded():
    rows = [np.r_[NORMAL, NORMAL + 30], quantiles(stats.norm(7), 1000)]
    draws = ds.Draws(xr.DataArray(rows, dims=("shop", "draw"), coords={"shop": ["a", "b"]}), batch="shop")
    found = pickle.loads(pickle.dumps(ds.credible_set(draws)))
    assert found.intervals.count(("piece", "end")).to_series().to_dict() == {"a": 4, "b": 2}
    assert found.contains(7).to_series().to_dict() == {"a": False, "b": True}
    assert ds.posterior_mode(draws).sel(shop="b") == pytest.approx(7, abs=0.02)
    assert ds.credible_interval(draws).upper.sel(shop="b") == pytest.approx(8.96, abs=0.02)


def test_results_print_compactly_at_any_size():
    draws = ds.Draws(np.random.default_rng(5).poisson(3, size=(500, 50)), batch=0)
    for result in (ds.credible_interval(draws), ds.credible_set(draws), ds.credible_set(np.arange(0, 2000, 2))):
        assert len(repr(result)) < 1000


def test_distributions_take_the_same_calls():
    interval = ds.credible_interval(stats.norm())
    assert (*interval, interval.k) == pytest.approx((-1.959964, 1.959964, 0.058445), abs=1e-6)
    assert ds.posterior_mode(stats.gamma([3, 5])) == pytest.approx([2, 4])
    assert (3 in ds.credible_set(stats.poisson(3)), 2.5 in ds.credible_set(stats.poisson(3))) == (True, False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ds.credible_interval(NORMAL, 95), "mass"),
        (lambda: ds.credible_set(NORMAL, 0), "mass"),
        (lambda: ds.credible_set(NORMAL, np.nan), "mass"),
        (lambda: ds.credible_interval(NORMAL, kind="hdi"), "kind"),
        (lambda: ds.credible_interval(NORMAL.reshape(4, -1)), "axis"),
        (lambda: ds.posterior_mode({"u": NORMAL, "v": NORMAL}), "one variable"),
        (lambda: ds.credible_interval(["a", "b"]), "credible_set"),
        (lambda: ds.credible_interval([1, np.nan]), "NaN"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises(ds.DecisionError, match=message):
        call()


@pytest.mark.parametrize("power", [1022, -1030])
def test_a_set_at_either_end_of_the_range_of_floats(power):
    draws = quantiles(stats.norm(), 1000)
    found = ds.credible_set(np.ldexp(draws, power))
    np.testing.assert_allclose(np.ldexp(found.intervals, -power), [[-1.96, 1.96]], atol=0.03)
    assert "CredibleSet" in str(found)


@pytest.mark.parametrize("estimate", [ds.credible_interval, ds.credible_set])
def test_a_series_is_tested_against_the_problem_of_its_label(estimate):
    means = pd.Series([10.0, 20.0, 30.0], index=pd.MultiIndex.from_product([["north"], [2020, 2021, 2022]]))
    found = estimate(stats.norm(means))
    assert found.contains(means.replace(30.0, 35.0)[::-1]).values.tolist() == [True, True, False]
    assert "('north', 2020)" in str(found)
    with pytest.raises(ds.DecisionError, match="labels"):
        found.contains(means[1:])

"""The expected value of perfect information."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import decisolve as ds

DRAWS = np.random.default_rng(0).normal(size=(200, 3))


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(arrays(int, (6, 3), elements=st.integers(-9, 9)), arrays(int, 6, elements=st.integers(0, 4)).filter(np.any))
def test_options_against_the_definition(table, weights):
    expected = np.average(table, axis=0, weights=weights).min() - np.average(table.min(axis=1), weights=weights)
    found = ds.evpi(lambda option, x: x[option], ds.Draws(table, weights=weights), [0, 1, 2])
    assert found == pytest.approx(expected, abs=1e-12)


def test_a_labelled_sweep():
    prices = pd.Series({"low": 0.5, "high": 2.0})
    loss = lambda option, x, price: x["cost"] - price * x["effect"] if option == "new" else 0
    draws = {"cost": DRAWS[:, 0] + 1, "effect": DRAWS[:, 1] + 1}
    found = ds.evpi(loss, draws, ["old", "new"], params={"price": prices})
    for name, price in prices.items():
        net = draws["cost"] - price * draws["effect"]
        assert found.sel(index=name) == pytest.approx(min(net.mean(), 0) - np.minimum(net, 0).mean())


def test_squared_loss_in_a_batch_with_its_own_bounds():
    lower = np.array([-np.inf, 0, 1])
    found = ds.evpi(ds.losses.squared, ds.Draws(DRAWS, batch=1), ds.Reals(lower=lower))
    now, informed = np.maximum(DRAWS.mean(axis=0), lower), np.maximum(DRAWS, lower)
    np.testing.assert_allclose(found, ((now - DRAWS) ** 2 - (informed - DRAWS) ** 2).mean(axis=0), rtol=1e-8)


@pytest.mark.parametrize(
    ("loss", "draws", "space", "expected"),
    [
        (ds.losses.squared, [0, 0, 1, 5], ds.Integers(), 4.5),
        (lambda a, x: 1.0 * (abs(a - x) > 0.25), [0, 0.1, 0.2, 5, 5.1, 5.2, 5.3], ds.Reals(), 3 / 7),
        (lambda a, x: math.fabs(a - x), [1.0, 2.0, 6.0], ds.Reals(), 5 / 3),
        (ds.losses.interval(0.1), [0.0, 1.0, 50.0], ds.Intervals(), 0.1 + 1 / 3),
        (lambda a, x: np.sum((a - x) ** 2), DRAWS[:20], ds.Reals(3), DRAWS[:20].var(axis=0).sum()),
        (lambda a, x: a @ x, DRAWS[:20], ds.Simplex(3), DRAWS[:20].mean(axis=0).min() - DRAWS[:20].min(axis=1).mean()),
        (lambda a, x: 1.0 * (a != x), list("aab"), ["a", "b"], 1 / 3),
    ],
    ids=["whole", "jump", "black box", "interval", "vector", "simplex", "strings"],
)
def test_every_space(loss, draws, space, expected):
    assert ds.evpi(loss, draws, space) == pytest.approx(expected, rel=1e-6)


def test_distributions():
    means = np.array([0.0, 1.0, 3.0])
    unit_normal_loss = stats.norm.pdf(means) - means * stats.norm.sf(means)
    np.testing.assert_allclose(ds.evpi(lambda a, x: -a * x, stats.norm(means), [0, 1]), unit_normal_loss, rtol=1e-8)
    assert ds.evpi(ds.losses.absolute, stats.t(3)) == pytest.approx(2 * math.sqrt(3) / math.pi, rel=1e-8)
    assert ds.evpi(ds.losses.squared, stats.poisson(3), ds.Integers()) == pytest.approx(3, rel=1e-8)


def test_information_without_a_finite_value_is_refused():
    with pytest.raises(ds.Unbounded, match="state known"):
        ds.evpi(lambda a, x: x * a**2 - a, [0.0, 1.0, 2.0])
    with pytest.raises(ds.Unbounded):
        ds.evpi(lambda a, x: -a * x, stats.cauchy(), [0, 1])


def test_the_value_of_information_survives_a_loss_that_overflows_in_the_tails():
    assert ds.evpi(ds.losses.linex(1), stats.norm(0, 50)) == pytest.approx(50**2 / 2, rel=1e-6)


def test_a_loss_that_only_levels_off_once_the_state_is_known():
    logistic = lambda a, x: np.logaddexp(0, a) - a * x
    for posterior in (stats.bernoulli(0.25), [0, 0, 0, 1]):
        assert ds.evpi(logistic, posterior) == pytest.approx(stats.bernoulli(0.25).entropy(), rel=1e-8)


def test_a_bounded_loss_on_states_that_come_near_zero():
    loss = lambda a, x: 1 - np.exp(-((a - x) ** 2))
    assert ds.evpi(loss, [1e-20, 0.5]) == pytest.approx(1 - math.exp(-1 / 16), rel=1e-8)


def test_a_large_common_cost_does_not_hide_a_loss_without_a_lower_bound():
    with pytest.raises(ds.Unbounded, match="state known"):
        ds.evpi(lambda stake, x: 1e8 - np.log1p(stake * x), [-1.0, 1.0, 1.0], ds.Reals(lower=0))

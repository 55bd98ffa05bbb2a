"""Losses with jumps, plateaus and several minima: the global optimum, with its proof."""

import itertools

import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import decisolve as ds
from decisolve.losses.compiling import call_compiled

RNG = np.random.default_rng(11)
X = np.concatenate([RNG.normal(-4, 1, 150), RNG.normal(1, 0.2, 100), RNG.normal(6, 2, 150)])
WEIGHTS = RNG.exponential(size=len(X))


def scan(loss, actions, draws=X, weights=None):
    return np.average(loss(np.asarray(actions)[:, None], draws), axis=1, weights=weights)


def edges(*shifts):
    points = np.concatenate([X + shift for shift in shifts])
    return np.concatenate([points, points - 1e-12, points + 1e-12, np.linspace(-12, 15, 5001)])


LOSSES = {
    "window": (lambda a, x: 1.0 * (abs(a - x) > 0.25), edges(-0.25, 0.25)),
    "bid": (lambda a, x: np.where(a > x, a - 9, 0.0), edges(0)),
    "deadline": (lambda a, x: 10.0 * (x > a) + np.maximum(a - x, 0), edges(0)),
    "capped": (lambda a, x: np.minimum((a - x) ** 2, 2), edges(0)),
    "welsch": (lambda a, x: 1 - np.exp(-((a - x) ** 2)), edges(0)),
    "saturating": (lambda a, x: (a - x) ** 2 / (1 + (a - x) ** 2), edges(0)),
    "cusp": (lambda a, x: np.sqrt(abs(a - x)), edges(0)),
    "circular": (lambda a, x: 1 - np.cos(a - x), edges(0)),
    "wrapped": (lambda a, x: abs((a - x + np.pi) % (2 * np.pi) - np.pi), edges(0)),
    "batches": (lambda a, x: 0.6 * np.ceil(a / 2) + np.maximum(x - a, 0), np.arange(-20.0, 20)),
    "polynomial": (lambda a, x: a**4 - 3 * a**2 + a * x / 4, edges(0)),
    "probit": (lambda a, x: (a - 9) * scipy.special.ndtr(a - x), edges(0)),
    "table": (lambda a, x: np.interp(a - x, [-1, 0, 2], [3, 0, 1]), edges(-1, 0, 2)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_global_optimum_on_three_modes(name):
    loss, grid = LOSSES[name]
    decision = ds.bayes_action(loss, ds.Draws(X, weights=WEIGHTS))
    least = scan(loss, grid, weights=WEIGHTS).min()
    assert decision.certified
    assert decision.lower_bound <= least + 1e-12
    assert decision.risk <= least + 1e-10
    assert scan(loss, [decision.action], weights=WEIGHTS)[0] == pytest.approx(decision.risk, abs=1e-12)


def test_the_larger_cluster_wins():
    decision = ds.bayes_action(lambda a, x: 1 if abs(a - x) > 0.25 else 0, [0, 0.1, 0.2, 5, 5.1, 5.2, 5.3])
    assert (decision.risk, decision.certified) == (pytest.approx(3 / 7), True)


def test_an_optimum_that_is_a_single_point():
    decision = ds.bayes_action(lambda a, x: abs(a - x) > 0.25, [0, 0.5, 7])
    assert (decision.action, decision.risk, decision.certified) == (0.25, pytest.approx(1 / 3), True)


def test_zero_one_gives_the_mode_of_discrete_draws():
    draws = RNG.poisson(4.5, 300)
    for actions in (ds.Reals(), ds.Integers()):
        decision = ds.bayes_action(ds.losses.zero_one, draws, actions)
        assert (decision.action, decision.certified) == (np.bincount(draws).argmax(), True)


@pytest.mark.parametrize("place", [3.3, -7e5, 4e9])
def test_a_needle_far_from_the_draws(place):
    loss = lambda a, x: np.tanh(a - x) ** 2 - 3 * np.exp(-(((a - place) / (1e-9 * abs(place))) ** 2))
    decision = ds.bayes_action(loss, X[:100])
    assert (decision.action, decision.certified) == (pytest.approx(place, rel=1e-12), True)


@pytest.mark.parametrize(("scale", "offset", "constant"), [(1e-9, 0, 0), (1e12, 0, 0), (1, 1e6, 0), (1, 0, 1e9)])
def test_units_offsets_and_added_constants(scale, offset, constant):
    draws = X[::4]
    slope = lambda a: np.mean((a - draws) * np.exp(-((a - draws) ** 2)))
    loss = lambda a, x: constant - np.exp(-(((a - x) / scale) ** 2))
    decision = ds.bayes_action(loss, draws * scale + offset)
    assert (decision.action - offset) / scale == pytest.approx(scipy.optimize.brentq(slope, 0, 2), abs=1e-8)
    assert decision.certified


def test_jax_spelling_with_a_batch_and_params():
    draws, values = RNG.normal(5, 1, (20, 300)), np.linspace(6, 9, 20)
    loss = lambda a, x, value: jnp.where(a >= x, a - value, 0.0)
    decision = ds.bayes_action(loss, ds.Draws(draws, batch=0), params={"value": values})
    ordered = np.sort(draws)
    best = ((ordered - values[:, None]) * np.arange(1, 301)).argmin(axis=1)
    np.testing.assert_array_equal(decision.action, ordered[np.arange(20), best])
    assert decision.certified.all()


def test_jax_normal_cdf_is_bounded_too():
    decision = ds.bayes_action(lambda a, x: (a - 9) * jax.scipy.stats.norm.cdf(a - x), X[:60])
    assert decision.certified
    assert decision.risk == pytest.approx(scan(LOSSES["probit"][0], np.linspace(-5, 5, 20001), X[:60]).min(), abs=1e-6)


def test_unbounded_whole_numbers():
    loss = lambda a, x: abs(a - 50 * x) ** 0.5 + 3 * (a % 7 != 0)
    decision = ds.bayes_action(loss, X[::4], ds.Integers())
    actions = np.arange(-1000, 1000)
    assert (decision.action, decision.certified) == (actions[scan(loss, actions, X[::4]).argmin()], True)


INTERVAL_LOSSES = {
    "catalogue": ds.losses.interval(0.08),
    "chained": lambda a, x: (0 if a[0] <= x <= a[1] else 1) + 0.08 * (a[1] - a[0]),
    "lopsided": lambda a, x: 3.0 * (x < a[0]) + 0.5 * (x > a[1]) + 0.2 * (a[1] - a[0]),
    "squared width": lambda a, x: ((x < a[0]) | (x > a[1])) + 0.01 * (a[1] - a[0]) ** 2,
    "score": ds.losses.interval_score(0.25),
}


@pytest.mark.parametrize("upper", [None, 0.9])
@pytest.mark.parametrize("name", INTERVAL_LOSSES)
def test_intervals_against_every_pair_of_draws(name, upper):
    loss, draws, weights = INTERVAL_LOSSES[name], np.round(X[::16], 1), WEIGHTS[::16]
    risk = lambda a: np.average([loss(a, x) for x in draws], weights=weights)
    ends = np.unique(np.minimum([-99, *draws], upper or np.inf))
    decision = ds.bayes_action(loss, ds.Draws(draws, weights=weights), ds.Intervals(upper=upper))
    assert decision.risk == pytest.approx(min(map(risk, itertools.combinations_with_replacement(ends, 2))), abs=1e-12)
    assert risk(decision.action) == pytest.approx(decision.risk, abs=1e-12)
    assert decision.certified


@pytest.mark.parametrize("size", [2, 3])
def test_the_higher_of_two_bumps_in_several_dimensions(size):
    draws = np.concatenate([RNG.normal(-3, 0.3, (25, size)), RNG.normal(2, 0.3, (35, size))])
    loss = lambda a, x: -np.exp(-np.sum((a - x) ** 2))
    kernel = lambda a: np.exp(-np.sum((a - draws) ** 2, axis=1))
    peak = scipy.optimize.fixed_point(
        lambda a: np.average(draws, axis=0, weights=kernel(a)), np.full(size, 2.0), xtol=1e-13, method="iteration"
    )
    decision = ds.bayes_action(loss, draws, ds.Reals(size))
    np.testing.assert_allclose(decision.action, peak, atol=1e-8)
    assert decision.certified


def test_a_rough_loss_on_a_simplex():
    draws = RNG.normal([1.0, 1.2, 0.9], [0.1, 0.5, 0.2], (40, 3))
    loss = lambda a, x: scipy.special.expit(20 * (1.02 - x @ a))
    grid = np.array([(i, j, 200 - i - j) for i in range(201) for j in range(201 - i)]) / 200
    decision = ds.bayes_action(loss, draws, ds.Simplex(3))
    assert decision.lower_bound <= decision.risk <= loss(grid.T, draws).mean(axis=0).min() + 1e-12
    assert (decision.action.sum(), decision.certified) == (pytest.approx(1, abs=1e-12), True)


def test_higher_dimensions_are_searched_but_not_certified():
    draws = np.concatenate([RNG.normal(-1, 0.1, (20, 5)), RNG.normal(1, 0.1, (40, 5))])
    decision = ds.bayes_action(lambda a, x: np.log1p(np.sum((a - x) ** 2)), draws, ds.Reals(5))
    np.testing.assert_allclose(decision.action, 1, atol=0.15)
    assert not decision.certified


@pytest.mark.parametrize("name", ["window", "capped", "welsch", "probit", "cusp"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_weighted_batch_with_its_own_bounds(name, shared):
    loss, rng = LOSSES[name][0], np.random.default_rng(1)
    draws = np.broadcast_to(X[::8], (6, 50)) if shared else rng.choice(X, (6, 50))
    weights, upper = rng.exponential(size=(6, 50)) * (rng.random((6, 50)) > 0.2), np.array([-5, 0, 0.9, 3, 20, np.inf])
    weights = np.broadcast_to(weights[0], weights.shape) if shared else weights
    posterior = ds.Draws(draws[0], weights=weights[0]) if shared else ds.Draws(draws, weights=weights, batch=0)
    decision = ds.bayes_action(loss, posterior, ds.Reals(upper=upper))
    grid = edges(-0.25, 0, 0.25)
    least = [scan(loss, np.minimum(grid, top), x, w).min() for top, x, w in zip(upper, draws, weights)]
    assert (decision.risk <= np.add(least, 1e-10)).all()
    assert (decision.action <= upper).all()
    assert decision.certified.all()


def test_many_independent_bids_are_each_the_best_of_their_own_draws():
    rng = np.random.default_rng(8)
    rivals, values = rng.normal(30, 4, (300, 20)), rng.uniform(40, 60, 20)
    loss = lambda a, x, fee: np.sum((a + fee - values) * (a >= x)) + 3
    decision = ds.bayes_action(loss, rivals, ds.Reals(20), params={"fee": [0.0, 2.0]})
    for row, fee in enumerate([0.0, 2.0]):
        risks = (rivals + fee - values) * (rivals[:, None] >= rivals).mean(axis=1)
        np.testing.assert_array_equal(decision.action[row], rivals[risks.argmin(axis=0), np.arange(20)])
    assert decision.certified.all()


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, x: np.minimum((a[0] - x[0]) ** 2 + (a[1] - x[1]) ** 2, 1.5),
        lambda a, x: -np.exp(-((a[0] - x[0]) ** 2) - (a[1] - x[1]) ** 2),
        lambda a, x: np.log1p((a[0] - x[0]) ** 2 + (a[1] - x[1]) ** 2) + 0.4 * abs(a[0]),
        lambda a, x: np.sqrt(np.hypot(a[0] - x[0], a[1] - x[1])),
        lambda a, x: (a[0] - 6) * (a[0] > x[0]) + (a[1] - 5) * (a[1] > x[1]) - 1.0 * (a[0] > x[0]) * (a[1] > x[1]),
        lambda a, x: np.minimum(abs(a[0] - x[0]), abs(a[1] - x[0])),
    ],
)
def test_a_rough_pair_of_actions_beats_a_fine_grid(loss):
    rng = np.random.default_rng(9)
    draws = rng.normal(0, 0.6, (200, 2)) + rng.choice([0, 3], (200, 1))
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 5, 141)] * 2)).reshape(2, -1, 1)
    decision, least = ds.bayes_action(loss, draws, ds.Reals(2)), loss(grid, draws.T).mean(axis=1).min()
    assert decision.certified and decision.lower_bound <= least and decision.risk <= least + 1e-6
    assert decision.risk == pytest.approx(loss(decision.action, draws.T).mean())


def test_entries_are_solved_where_a_function_of_the_state_is_infinite_or_undefined():
    counts = np.random.default_rng(0).poisson(3, size=(100, 2))
    capped = lambda a, x: np.minimum((a - np.log(x)) ** 2, 1).sum(axis=-1)
    grid = np.linspace(0, 2, 2001)[:, None, None]
    with np.errstate(divide="ignore"):
        least = np.minimum((grid - np.log(counts)) ** 2, 1).mean(axis=1).min(axis=0).sum()
    decision = ds.bayes_action(capped, counts, ds.Reals(2))
    assert decision.certified and decision.risk == pytest.approx(least, abs=1e-6)

    shifted = counts - 1.5
    kept = (shifted > 0).all(axis=1)
    weighted = ds.bayes_action(capped, ds.Draws(shifted, weights=kept * 1.0), ds.Reals(2))
    assert weighted.risk == pytest.approx(ds.bayes_action(capped, shifted[kept], ds.Reals(2)).risk)
    with pytest.raises(ds.DecisionError, match=r"NaN.*entry 0"):
        ds.bayes_action(capped, shifted, ds.Reals(2))


@pytest.mark.parametrize("unit", [1e-9, 1e-3, 1e9])
def test_two_linked_bids_in_other_units_than_the_rivals(unit):
    rivals = np.random.default_rng(4).normal(5, 1, (60, 2))
    loss = lambda a, x: np.where(a / unit >= x, a / unit - 8, 0.0).sum(-1) - 2.0 * (a / unit >= x).all(-1)
    bids = np.stack(np.meshgrid(*rivals.T), axis=-1).reshape(-1, 1, 2) * (1 + 1e-15) * unit
    decision = ds.bayes_action(loss, rivals, ds.Reals(2, lower=0))
    assert decision.certified and decision.risk == pytest.approx(loss(bids, rivals).mean(axis=1).min(), abs=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, x: abs(a - x) / (abs(a) + x),
        lambda a, x: ((a - x) / a) ** 2,
        lambda a, x: (a - x) ** 2 / (2 * a) ** 2,
        lambda a, x: (a - x) ** 2 / (a**2 + x**2),
    ],
)
def test_an_error_relative_to_the_action_levels_off_far_away(loss):
    draws = np.random.default_rng(2).gamma(3, 7, 300)
    decision, least = ds.bayes_action(loss, draws), scan(loss, np.append(draws, np.arange(1, 99, 0.01)), draws).min()
    assert decision.certified and least - 1e-6 <= decision.risk <= least + 1e-12


def test_a_better_action_far_along_a_level_tail_is_found():
    loss = lambda a, x: abs(a - x) / a - 2.0 * (abs(a / 1e9 - 1) < 0.01)
    decision = ds.bayes_action(loss, [3.0, 5.0, 8.0], ds.Reals(lower=0))
    assert decision.risk == pytest.approx(-1)


def test_compiled_code_divides_as_written():
    # 49 * (1 / 49) is just under 1, and 1 / 1e308 is flushed to 0.
    divisors = np.array([49.0, 1e308])[:, None]
    draws = divisors * np.ones(64)
    assert (call_compiled(lambda _, x, a: x / a, None, draws, divisors, exact=True) == 1).all()


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, x: a + (min(10 * x / (a - x), 200) if a > x else 200),
        lambda a, x: a + (200 if x / a >= 1 else min(10 * (x / a) / (1 - x / a), 200)),
    ],
)
def test_a_queue_is_certified_although_its_wait_has_a_pole_at_each_draw(loss):
    arrivals = np.random.default_rng(6).lognormal(3, 0.4, 200)
    least = scan(np.vectorize(loss, otypes=[float]), np.arange(30, 80, 0.1), arrivals).min()
    decision = ds.bayes_action(loss, arrivals, ds.Reals(lower=1))
    assert decision.certified and least - 1e-2 <= decision.risk <= least + 1e-9


def test_a_divisor_that_overflows_first_is_no_descent():
    draws = np.random.default_rng(2).gamma(3, 7, 50)
    decision = ds.bayes_action(lambda a, x: (a - x) ** 2 / (2 * a) ** 2, draws, ds.Reals(constraints=lambda a: a >= 1))
    assert decision.certified and decision.action == pytest.approx((draws**2).mean() / draws.mean())


def test_a_loss_that_rounds_to_zero_around_the_draws_has_a_minimum():
    decision = ds.bayes_action(lambda a, x: 1 - np.exp(-((a - x) ** 2)), [1e-12])
    assert decision.risk == 0 and abs(decision.action) < 1e-7


@pytest.mark.parametrize("space", [ds.Reals(), ds.Integers(), ds.Reals(lower=31_000)])
def test_zero_one_takes_the_likeliest_of_many_values(space):
    draws = np.random.default_rng(0).negative_binomial(30, 0.001, 20_000)
    counts = np.bincount(draws[draws >= max(space.lower or 0, 0)])
    decision = ds.bayes_action(ds.losses.zero_one, draws, space)
    assert decision.certified and decision.action == counts.argmax()
    assert decision.risk == pytest.approx(1 - counts.max() / len(draws))


def test_a_match_that_costs_more_than_a_miss_is_avoided():
    decision = ds.bayes_action(lambda a, x: 1.0 * (a == x), [0, 0, 1, 2, 2], ds.Integers(lower=0, upper=2))
    assert (decision.action, decision.risk, decision.certified) == (1, pytest.approx(0.2), True)


def test_a_narrow_kernel_whose_divisor_overflows_at_an_outlier_keeps_its_best_action():
    draws = np.append(np.random.default_rng(0).normal(0, 0.1, 200), -6.0)
    loss = lambda a, x: -np.exp(100 * (a - x)) / (1 + np.exp(100 * (a - x))) ** 2
    with np.errstate(over="ignore"):
        least = loss(np.linspace(-0.3, 0.3, 6001)[:, None], draws).mean(axis=1).min()
    decision = ds.bayes_action(loss, draws)
    assert decision.certified and decision.risk <= least


def test_a_divisor_that_overflows_under_a_root_is_no_descent():
    draws = np.random.default_rng(2).lognormal(0, 0.3, 30)
    loss = lambda a, x: abs(a - x) / np.sqrt(a * a + x * x)
    decision = ds.bayes_action(loss, draws)
    assert decision.certified and decision.risk == pytest.approx(loss(draws[:, None], draws).mean(axis=1).min())


def test_an_exponential_divisor_that_overflows_first_is_no_minimum():
    draws = np.random.default_rng(2).gamma(3, 7, 50)
    decision = ds.bayes_action(lambda a, x: (np.exp(a) - x) ** 2 / (3 * np.exp(a) ** 2), draws)
    assert decision.action == pytest.approx(np.log((draws**2).mean() / draws.mean()))

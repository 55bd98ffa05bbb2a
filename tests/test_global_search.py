import math

import cvxpy as cp
import numpy as np
import pytest

import decisolve as ds

DRAWS = np.random.default_rng(0).normal(size=(15, 4))


def black_box(a, x):
    return math.fsum(math.pow(u - v, 2) for u, v in zip(a, x))


@pytest.mark.parametrize(
    ("unit", "offset", "bound"), [(1, 0, np.inf), (1e-9, 0, np.inf), (1e12, 0, np.inf), (1, 1e6, np.inf), (1, 0, 1e9)]
)
def test_a_smooth_black_box_is_accurate_but_not_certified(unit, offset, bound):
    draws = offset + unit * DRAWS[:, :2]
    decision = ds.bayes_action(black_box, draws, ds.Reals(2, lower=-bound, upper=bound))
    np.testing.assert_allclose(decision.action, draws.mean(axis=0), atol=1e-7 * unit, rtol=0)
    assert not decision.certified
    assert decision.lower_bound == -np.inf


def test_the_search_widens_far_beyond_the_draws():
    decision = ds.bayes_action(lambda a, x: black_box(a - [5e3, -7e4], x), DRAWS[:, :2], ds.Reals(2))
    np.testing.assert_allclose(decision.action - [5e3, -7e4], DRAWS[:, :2].mean(axis=0), atol=1e-6)


def test_constraints_are_honoured():
    draws = DRAWS[:, :2] + 3
    on_disc = ds.bayes_action(black_box, draws, ds.Reals(2, constraints=lambda a: cp.norm(a) <= 1))
    np.testing.assert_allclose(on_disc.action, draws.mean(axis=0) / np.linalg.norm(draws.mean(axis=0)), atol=1e-6)
    roots = lambda a, c: -sum(k * math.sqrt(u / 1e6) for k, u in zip(c, a))
    shares = ds.bayes_action(roots, [[1.0, 2.0, 3.0]], ds.Simplex(3, total=1e6))
    np.testing.assert_allclose(shares.action / 1e6, np.array([1, 4, 9]) / 14, atol=1e-7)


def test_whole_numbers_with_a_total():
    draws = DRAWS[:, :3] + np.array([900, 20, -300])
    decision = ds.bayes_action(black_box, draws, ds.Integers(3, constraints=lambda a: cp.sum(a) == 500))
    relaxed = draws.mean(axis=0) + (500 - draws.mean(axis=0).sum()) / 3
    near = np.round(relaxed) + np.indices([5] * 3).reshape(3, -1).T - 2
    near = near[near.sum(axis=1) == 500]
    np.testing.assert_array_equal(decision.action, near[((near - relaxed) ** 2).sum(axis=1).argmin()])


def test_the_narrow_better_mode_is_found_in_five_dimensions():
    random = np.random.default_rng(1)
    draws = np.concatenate([0.5 * random.normal(size=(180, 5)), 6 + 0.2 * random.normal(size=(120, 5))])
    loss = lambda a, x: 1 - np.exp(-np.sum((a - x) ** 2))
    decision = ds.bayes_action(loss, draws, ds.Reals(5))
    # Mean shift climbs to the mode of this kernel.
    mode = np.full(5, 6.0)
    for _ in range(100):
        mode = np.average(draws, axis=0, weights=np.exp(-((draws - mode) ** 2).sum(axis=1)))
    np.testing.assert_allclose(decision.action, mode, atol=1e-7)
    np.testing.assert_array_equal(ds.bayes_action(loss, draws, ds.Reals(5)).action, decision.action)


def test_a_falling_black_box_is_unbounded():
    with pytest.raises(ds.Unbounded):
        ds.bayes_action(lambda a, x: math.fabs(a[0] - x[0]) - a[1], DRAWS, ds.Reals(2))


def test_an_error_inside_the_loss_surfaces():
    calls = []

    def loss(a, x):
        value = black_box(a, x)
        calls.append(value)
        if len(calls) > 3000:
            raise TypeError("the model run failed")
        return value

    with pytest.raises(TypeError, match="model run"):
        ds.bayes_action(loss, DRAWS, ds.Reals(4))


@pytest.mark.parametrize("unit", [3e-7, 4e9])
def test_a_narrow_window_is_found_in_the_actions_own_units(unit):
    draws = np.concatenate([3 + 0.1 * DRAWS[:6, :2], 8 + 0.1 * DRAWS[6:, :2]])
    missed = lambda a, x: math.ceil(min(max(abs(a / unit - x).max() - 0.4, 0), 1))
    assert ds.bayes_action(missed, draws, ds.Reals(2)).risk == pytest.approx(6 / 15)


def test_each_entry_may_have_units_of_its_own():
    loss = lambda a, x: -math.exp(-math.pow(a[0] / 1e8 - 4, 2) / 9 - math.pow(a[1] / 1e-6 - 7 - x, 2) / 30)
    decision = ds.bayes_action(loss, [-1.0, 1.0], ds.Reals(2))
    np.testing.assert_allclose(decision.action, [4e8, 7e-6], rtol=1e-6)

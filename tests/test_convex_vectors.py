import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import xlogy

import decisolve as ds

DRAWS = np.random.default_rng(0).normal(size=(201, 4))


def squared(a, x):
    return np.sum((a - x) ** 2)


def exponential(a, x):
    return np.exp(-a @ x)


def certified(loss, draws, actions, **options):
    decision = ds.bayes_action(loss, draws, actions, **options)
    assert np.all(decision.certified)
    return decision


@pytest.mark.parametrize("budget", [1, 1e3, 1e6, 1e9])
def test_roots_share_a_budget_in_any_units(budget):
    loss = lambda a, c: -np.sum(c * np.sqrt(a / budget))
    for actions in (ds.Simplex(3, total=budget), ds.Reals(3, lower=0, constraints=lambda a: cp.sum(a) == budget)):
        decision = certified(loss, [[1.0, 2.0, 3.0]], actions)
        np.testing.assert_allclose(decision.action / budget, np.array([1, 4, 9]) / 14, rtol=1e-9)
        assert decision.risk == pytest.approx(-np.sqrt(14), rel=1e-12)


def test_lower_bounds_beyond_the_budget_are_infeasible():
    with pytest.raises(ds.Infeasible):
        ds.bayes_action(squared, DRAWS, ds.Reals(4, lower=30, constraints=lambda a: [cp.sum(a) <= 100]))


@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e12, 0), (1, 1e7), (np.array([1e-6, 1, 1e3, 1e6]), 0)])
def test_units_and_offsets_do_not_matter(unit, offset):
    unit = unit * np.ones(4)
    draws = offset + unit * DRAWS
    loss = lambda a, x: np.sum(((a - x) / unit) ** 2)
    mean = draws.mean(axis=0)
    for constraints, shift in [
        (None, 0.0),
        (lambda a: cp.sum((a - mean) / unit) >= 4, 1.0),
        (lambda a: cp.sum_squares((a - mean) / unit - 2) <= 1, 1.5),
    ]:
        decision = certified(loss, draws, ds.Reals(4, constraints=constraints))
        np.testing.assert_allclose((decision.action - mean) / unit, shift, atol=1e-7)
    medians = certified(lambda a, x: np.sum(np.abs(a - x)), draws, ds.Reals(4))
    np.testing.assert_array_equal(medians.action, np.median(draws, axis=0))


def test_a_hundred_quantiles_are_exact_draws():
    draws = np.random.default_rng(1).lognormal(size=(201, 100)) * np.geomspace(1e-9, 1e12, 100)
    decision = certified(lambda a, x: np.sum(np.maximum(4 * (x - a), a - x)), draws, ds.Reals(100))
    np.testing.assert_array_equal(decision.action, np.sort(draws, axis=0)[160])


def test_a_slack_budget_leaves_forty_exact_quantiles():
    draws = np.random.default_rng(1).lognormal(size=(201, 40))
    actions = ds.Reals(40, constraints=lambda a: cp.sum(a) <= 1000)
    decision = certified(lambda a, x: np.sum(np.maximum(4 * (x - a), a - x)), draws, actions)
    np.testing.assert_array_equal(decision.action, np.sort(draws, axis=0)[160])


def test_weighted_least_squares_in_a_hundred_dimensions():
    random = np.random.default_rng(2)
    draws, weights = random.normal(size=(400, 101)), random.uniform(size=400) * (np.arange(400) % 9 > 0)
    decision = certified(lambda a, x: (a @ x[1:] - x[0]) ** 2, ds.Draws(draws, weights=weights), ds.Reals(100))
    rooted = draws * np.sqrt(weights)[:, None]
    np.testing.assert_allclose(decision.action, np.linalg.lstsq(rooted[:, 1:], rooted[:, 0])[0], atol=1e-9)


def test_a_flat_direction_is_still_certified():
    decision = certified(lambda a, x: (a[0] + 3 * a[1] - x[0]) ** 2, DRAWS, ds.Reals(4))
    assert decision.action[0] + 3 * decision.action[1] == pytest.approx(DRAWS[:, 0].mean(), abs=1e-9)


def test_entropy_has_no_tangent_at_zero():
    draws = DRAWS + np.array([0, 1, 4, 9])
    decision = certified(lambda a, x: np.sum(xlogy(a, a) + a * x), draws, ds.Simplex(4))
    shares = np.exp(-draws.mean(axis=0))
    np.testing.assert_allclose(decision.action, shares / shares.sum(), rtol=1e-7)


def test_a_linear_loss_over_an_open_cone():
    draws = DRAWS + 1
    actions = ds.Reals(4, constraints=lambda a: cp.sum_squares(a[1:]) <= a[0])
    decision = certified(lambda a, x: a[0] + a[1:] @ x[1:], draws, actions)
    np.testing.assert_allclose(decision.action[1:], -draws.mean(axis=0)[1:] / 2, atol=1e-6)


def test_a_scalar_action_takes_constraints():
    decision = certified(ds.losses.squared, DRAWS[:, 0] + 3, ds.Reals(constraints=lambda a: a**2 <= 2))
    assert decision.action == pytest.approx(np.sqrt(2), rel=1e-9)
    assert decision.action**2 <= 2 + 1e-12


def test_the_ends_of_an_interval_stay_in_order():
    decision = certified(lambda a, x: (a[0] - x - 1) ** 2 + (a[1] - x + 1) ** 2, DRAWS[:, 0], ds.Intervals())
    np.testing.assert_allclose(decision.action, DRAWS[:, 0].mean(), atol=1e-9)


def test_interval_scores_give_quantiles_for_a_batch():
    draws = np.random.default_rng(3).normal(size=(400, 201))
    decision = certified(ds.losses.interval_score(0.1), ds.Draws(draws, batch=0), ds.Intervals())
    np.testing.assert_array_equal(decision.action, np.sort(draws)[:, [10, 190]])


@pytest.mark.parametrize("count", [2, 12])
def test_params_sweep_a_constrained_problem(count):
    draws, aversion = DRAWS + np.array([0, 0.5, 1, 1.5]), np.geomspace(0.05, 5, count)
    loss = lambda a, x, k: k * np.sum(a**2) - a @ x
    free = certified(loss, draws, ds.Reals(4, constraints=lambda a: cp.sum(a) == 1), params={"k": aversion})
    centred = draws.mean(axis=0) - draws.mean()
    np.testing.assert_allclose(free.action, 0.25 + centred / (2 * aversion[:, None]), atol=1e-9)

    # On a simplex the answer is the projection of that point, which is found by its threshold.
    ordered = -np.sort(-free.action)
    threshold = ((ordered.cumsum(axis=1) - 1) / np.arange(1, 5)).max(axis=1, keepdims=True)
    shares = certified(loss, draws, ds.Simplex(4), params={"k": aversion})
    np.testing.assert_allclose(shares.action, np.maximum(free.action - threshold, 0), atol=1e-9)


@pytest.mark.parametrize(
    ("loss", "draws", "actions"),
    [
        (lambda a, x: a @ x, DRAWS + np.arange(4), ds.Reals(4, constraints=lambda a: cp.sum(a) == 1)),
        (exponential, np.abs(DRAWS), ds.Reals(4)),
        (exponential, ds.Draws(np.abs(DRAWS[:200]).reshape(4, 50, 4), batch=0), ds.Reals(4)),
        (lambda a, x: np.exp(-a[0] - a[1]) + (a[0] - a[1] - x[0]) ** 2, DRAWS, ds.Reals(4)),
    ],
)
def test_a_risk_with_no_minimum_is_unbounded(loss, draws, actions):
    with pytest.raises(ds.Unbounded):
        ds.bayes_action(loss, draws, actions)


def rows(a):
    return cp.reshape(a, (1, 4), order="C")


# Each loss beside the total over the draws in cvxpy. The first three are piecewise linear.
LOSSES = [
    (
        lambda a, x: np.sum(np.maximum(3 * (x - a), a - x)),
        lambda a, x: cp.sum(cp.maximum(3 * (x - rows(a)), rows(a) - x)),
    ),
    (lambda a, x: np.max(np.abs(a - x)), lambda a, x: cp.sum(cp.max(cp.abs(rows(a) - x), axis=1))),
    (lambda a, x: np.abs(a @ x - 5), lambda a, x: cp.norm1(x @ a - 5)),
    (lambda a, x: np.linalg.norm(a - x), lambda a, x: cp.sum(cp.norm(rows(a) - x, axis=1))),
    (lambda a, x: (a @ x - 5) ** 2 + np.sum(np.abs(a)), lambda a, x: cp.sum_squares(x @ a - 5) + len(x) * cp.norm1(a)),
]
CONSTRAINTS = [
    lambda a: [],
    lambda a: [a >= 0, cp.sum(a) == 3],
    lambda a: [np.array([[1, 2, -1, 0.5], [0.3, 1, 1, 2]]) @ a <= -1.5],
    lambda a: [cp.norm1(a - 0.5) <= 3.2],
    lambda a: [cp.norm(a) <= 2, a[0] == a[1]],
]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.integers(0, 4), st.integers(0, 4), st.booleans())
def test_against_the_scenario_form(seed, loss_index, constraint_index, whole):
    random = np.random.default_rng(seed)
    draws = np.round(3 * random.standard_t(5, (30, 4)) + 3 * random.normal(size=4), seed % 3)
    (loss, total), constraints = LOSSES[loss_index], CONSTRAINTS[constraint_index]
    is_linear = loss_index < 3 and constraint_index < 4
    whole = whole and is_linear
    a = cp.Variable(4, integer=whole)
    problem = cp.Problem(cp.Minimize(total(a, draws) / 30), constraints(a))
    with np.errstate(invalid="ignore"):
        least = problem.solve(**{"solver": cp.HIGHS, "mip_rel_gap": 0} if is_linear else {"solver": cp.CLARABEL})

    decision = certified(loss, draws, (ds.Integers if whole else ds.Reals)(4, constraints=constraints))
    peer_error = (1e-10 if is_linear else 1e-7) * least
    assert decision.lower_bound <= least + peer_error
    assert decision.risk == pytest.approx(least, abs=peer_error)
    assert decision.risk == pytest.approx(np.mean([loss(decision.action, x) for x in draws]), rel=1e-12)
    a.value = decision.action
    assert all(np.max(np.abs(constraint.violation())) <= 1e-11 for constraint in constraints(a))


def test_whole_numbers_in_a_ball():
    draws = DRAWS + np.array([9, -4, 2, 7])
    decision = certified(squared, draws, ds.Integers(4, constraints=lambda a: cp.norm(a) <= 5.3))
    grid = np.indices([11] * 4).reshape(4, -1).T - 5
    grid = grid[np.linalg.norm(grid, axis=1) <= 5.3]
    np.testing.assert_array_equal(decision.action, grid[((grid - draws.mean(axis=0)) ** 2).sum(axis=1).argmin()])


def test_whole_stock_under_a_budget_matches_dynamic_programming():
    random = np.random.default_rng(4)
    demand, cost, budget = random.poisson(random.uniform(3, 15, 20), (200, 20)), random.integers(2, 9, 20), 501
    price = cost * random.uniform(1.5, 3, 20)
    actions = ds.Integers(20, lower=0, constraints=lambda a: cost @ a <= budget)
    decision = certified(lambda a, x: cost @ a - price @ np.minimum(a, x), demand, actions)

    least = np.zeros(budget + 1)
    for each, gain, wanted in zip(cost, price, demand.T):
        before = least.copy()
        for stock in range(1, 40):
            spent = each * stock
            least[spent:] = np.minimum(least[spent:], before[:-spent] + spent - gain * np.minimum(stock, wanted).mean())
    assert decision.risk == pytest.approx(least[-1], rel=1e-12)
    assert cost @ decision.action <= budget


@pytest.mark.parametrize("total", [None, 11])
def test_a_coupled_quadratic_over_whole_numbers_matches_enumeration(total):
    random = np.random.default_rng(7)
    root, draws = random.normal(size=(4, 4)) * [0.2, 1, 3, 8], random.normal(3, 2, (30, 4))
    loss = lambda a, x: np.sum(((a - x) @ root) ** 2, axis=-1)
    every = np.indices([12] * 4).reshape(4, -1).T
    every = every if total is None else every[every.sum(axis=1) == total]
    limits = None if total is None else lambda a: a.sum() == total
    decision = ds.bayes_action(loss, draws, ds.Integers(4, lower=0, constraints=limits))
    assert decision.certified
    np.testing.assert_array_equal(decision.action, every[loss(every[:, None], draws).mean(axis=1).argmin()])


def test_twenty_coupled_whole_numbers_are_proven():
    # A unimodular change of variables maps whole numbers onto themselves, and makes the answer a rounding.
    random = np.random.default_rng(8)
    mixing, draws = np.eye(20) + np.diag(random.choice([-1, 1], 19), 1), random.normal(5, 9, (50, 20))
    decision = ds.bayes_action(lambda a, x: np.sum((mixing @ a - x) ** 2), draws, ds.Integers(20))
    assert decision.certified
    np.testing.assert_array_equal(mixing @ decision.action, np.round(draws.mean(axis=0)))


SIZES = np.exp(DRAWS / 4)
POWERS = np.array([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("loss", "shares"),
    [
        (lambda a, x: -x[0] * a[0] ** 0.1 * a[1] ** 0.2 * a[2] ** 0.3 * a[3] ** 0.4, POWERS),
        (lambda a, x: -(np.prod(a * x) ** 0.25), np.ones(4)),
        (lambda a, x: np.sum((a - x) ** 2 / a), np.sqrt(np.mean(SIZES**2, axis=0))),
        (lambda a, x: np.sqrt(np.sum(x[0] * POWERS / a)), np.sqrt(POWERS)),
        (lambda a, x: -a @ np.log(x / a), np.exp(np.log(SIZES).mean(axis=0))),
    ],
)
def test_products_and_ratios_are_proven_convex(loss, shares):
    decision = certified(loss, SIZES, ds.Simplex(4))
    assert "convex" in decision.method
    np.testing.assert_allclose(decision.action, shares / shares.sum(), atol=1e-6)


def test_power_utility_is_convex_within_a_budget_though_not_on_its_box():
    loss, returns = lambda a, x: (1 + a @ x) ** -3, 0.01 + 0.2 * DRAWS
    with_cash = certified(loss, returns, ds.Reals(4, lower=0, constraints=lambda a: cp.sum(a) <= 1))
    shares = certified(loss, np.column_stack([returns, np.zeros(len(returns))]), ds.Simplex(5))
    np.testing.assert_allclose(with_cash.action, shares.action[:4], atol=1e-6)


WIDE = np.random.default_rng(1).normal(np.linspace(-1, 1, 40), size=(50, 40))


@pytest.mark.parametrize("unit", [1e-6, 1.0])
def test_a_penalty_on_differences_matches_cvxpy(unit):
    loss = lambda a, x: squared(a, x) + unit * np.abs(np.diff(a)).sum() + 0.4 * unit * np.maximum(a, 0).sum()
    a = cp.Variable(40)
    cp.Problem(cp.Minimize(cp.sum_squares(a - WIDE.mean(axis=0)) + cp.tv(a) + 0.4 * cp.sum(cp.pos(a)))).solve(
        cp.CLARABEL
    )
    action = certified(loss, unit * WIDE, ds.Reals(40)).action
    np.testing.assert_allclose(action / unit, a.value, atol=1e-5)
    np.testing.assert_array_equal(action == 0, np.abs(a.value) < 1e-5)


def test_many_constraints_that_meet_at_zero_are_feasible():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(150, 60))
    draws = np.column_stack([design, design[:, :5].sum(axis=1) + rng.normal(size=150)])
    error = lambda a, x: (a[:60] @ x[:60] - x[60]) ** 2
    bounded = ds.Reals(120, constraints=lambda a: [a[:60] <= a[60:], -a[:60] <= a[60:]])
    lifted = certified(lambda a, x: error(a, x) + 0.1 * a[60:].sum(), draws, bounded)
    plain = certified(lambda a, x: error(a, x) + 0.1 * np.abs(a).sum(), draws, ds.Reals(60))
    np.testing.assert_allclose(lifted.action[:60], plain.action, atol=1e-7)


def test_limits_on_the_size_of_each_change_hold_exactly():
    ramp = lambda a: cp.abs(cp.diff(a)) <= 1e-8
    action = certified(squared, 1e-5 * WIDE, ds.Reals(40, constraints=ramp)).action
    np.testing.assert_allclose(np.diff(action), 1e-8, rtol=1e-12)
    assert action.mean() == pytest.approx(1e-5 * WIDE.mean())


def test_an_entry_with_no_slope_at_the_start_still_moves():
    loss = lambda a, x: np.abs(a - x).max() + np.abs(np.diff(a)).sum()
    space = ds.Reals(6, constraints=lambda a: cp.norm1(a) <= 6e-5)
    np.testing.assert_allclose(certified(loss, 1e-5 * np.array([[2, 2, 2, 3, 2, 2]]), space).action, 1e-5, rtol=1e-6)


def test_a_start_that_is_a_rounding_away_from_a_draw_does_not_hold_the_median():
    points = np.array([0.0, 1, 1, 1, -3])[:, None] * [1, -1, 2, 0]
    points[0, 3] = 1e-18
    decision = certified(lambda a, x: np.linalg.norm(a - x), points, ds.Reals(4))
    np.testing.assert_allclose(decision.action, points[1], atol=1e-6)


def test_the_root_of_a_quadratic_form_is_a_norm_only_if_its_matrix_allows():
    rng = np.random.default_rng(8)
    draws, root = rng.normal(size=(60, 4)), rng.normal(size=(4, 4))
    matrix = root.T @ root
    decision = ds.bayes_action(lambda a, x: np.sqrt((a - x) @ matrix @ (a - x)), draws, ds.Reals(4))
    whitened = ds.bayes_action(lambda a, x: np.linalg.norm(a - root @ x), draws, ds.Reals(4))
    assert decision.certified and decision.risk == pytest.approx(whitened.risk)

    box, saddle = ds.Reals(4, lower=-1, upper=1), np.diag([1.0, 1.0, 1.0, -1.0])
    for loss in (
        lambda a, x: np.sqrt(100 + (a - x) @ saddle @ (a - x)),
        lambda a, x: np.sqrt((a + 3) @ matrix @ (a + 3) - 0.01) + a @ x,
    ):
        assert "convex" not in ds.bayes_action(loss, draws[:5], box).method

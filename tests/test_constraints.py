import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest

import decisolve as ds
from decisolve.constraints import feasible_set
from decisolve.spaces import Region


def feasible(space):
    return feasible_set(Region.of(space, 1), 0)


@pytest.mark.parametrize("radius", [1e-9, 1.0, 1e12])
@pytest.mark.parametrize("ball", [lambda a, r: cp.norm(a) <= r, lambda a, r: [cp.sum_squares(a) <= r**2]])
def test_a_ball_in_any_units(ball, radius):
    disc = feasible(ds.Reals(2, constraints=lambda a: ball(a, radius)))
    points = np.random.default_rng(0).uniform(-2, 2, (200, 2))
    assert (disc.contains(radius * points) == (np.linalg.norm(points, axis=1) <= 1)).all()
    np.testing.assert_allclose(np.array(disc.box()) / radius, [[-1, -1], [1, 1]], rtol=1e-7)
    near = disc.project(radius * np.array([3.0, 4.0]))
    assert disc.contains(near[None])[0]
    np.testing.assert_allclose(near / radius, [0.6, 0.8], rtol=1e-5)

    distance = np.linalg.norm(np.clip(0, points - 0.05, points + 0.05), axis=1)
    meets = disc.may_meet(radius * (points - 0.05), radius * (points + 0.05))
    assert meets[distance <= 1].all()
    assert not meets[distance > 1.2].any()


@pytest.mark.parametrize("budget", [1e-9, 1.0, 1e12])
def test_a_budget_bounds_each_entry(budget):
    cost = np.array([1e-3, 1.0, 1e4])
    plans = feasible(ds.Reals(3, constraints=lambda a: [cost @ a <= budget, a >= 0]))
    np.testing.assert_allclose(plans.box(), [np.zeros(3), budget / cost], rtol=1e-12)
    near = plans.project(budget * np.array([5.0, -1.0, 3.0]))
    assert cost @ near == pytest.approx(budget, rel=1e-12)
    assert (near >= 0).all()


def test_spaces_bring_their_own_rows():
    shares = feasible(ds.Simplex(3, total=2))
    np.testing.assert_allclose(shares.project(np.array([2.0, 1.0, 0.0])), [1.5, 0.5, 0])
    assert shares.contains(np.array([[1, 1, 0], [1, 0.5, 0], [3, -1, 0]])).tolist() == [True, False, False]
    pairs = feasible(ds.Intervals(lower=0))
    assert pairs.may_meet(np.array([[2, 0], [2, 0]]), np.array([[np.inf, 1], [3, np.inf]])).tolist() == [False, True]
    np.testing.assert_array_equal(pairs.box(), [[0, 0], [np.inf, np.inf]])


def test_matrix_actions_keep_their_layout():
    plans = feasible(ds.Reals((2, 3), lower=0, constraints=lambda a: cp.sum(a, axis=1) <= np.array([1, 5])))
    np.testing.assert_allclose(plans.box()[1], [[1, 1, 1], [5, 5, 5]])


def test_projection_onto_whole_numbers():
    plans = feasible(ds.Integers(2, lower=0, constraints=lambda a: 7 * a[0] + 11 * a[1] == 47))
    np.testing.assert_array_equal(plans.project(np.array([6.0, 0.2])), [2, 3])


def test_a_set_of_one_point_survives_rounding():
    only = feasible(ds.Reals(2, lower=[0.1, 0.2], constraints=lambda a: cp.sum(a) <= 0.3))
    np.testing.assert_allclose(only.point, [0.1, 0.2])


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e12])
@pytest.mark.parametrize(
    "space",
    [
        lambda u: ds.Reals(3, lower=0.34 * u, constraints=lambda a: [cp.sum(a) <= u]),
        lambda u: ds.Reals(3, constraints=lambda a: [cp.norm(a) <= u, cp.sum(a) >= 1.8 * u]),
        lambda u: ds.Reals(constraints=lambda a: [a <= u, a >= 2 * u]),
        lambda u: ds.Integers(2, lower=0, upper=9, constraints=lambda a: [2 * u * cp.sum(a) == 3 * u]),
    ],
)
def test_an_empty_set_is_infeasible(space, unit):
    with pytest.raises(ds.Infeasible):
        feasible(space(unit))


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (lambda a: [cp.norm(a) >= 1], "convex"),
        (lambda a: [True], "must return cvxpy constraints"),
        (lambda a: None, "must return cvxpy constraints"),
        (lambda a: [0 <= a[0] <= 1], "cvxpy's syntax"),
        (lambda a: [np.abs(a) <= 1], "cvxpy's syntax"),
        (lambda a: [np.sum(a) <= 1], "cvxpy's syntax"),
        (lambda a: [a[0] < 1], "cvxpy's syntax"),
        (lambda a: [np.array([1, np.nan]) @ a <= 1], "NaN"),
    ],
)
def test_bad_constraints_are_explained(constraints, message):
    with pytest.raises(ds.DecisionError, match=message):
        feasible(ds.Reals(2, constraints=constraints))


def test_an_error_of_the_users_own_surfaces():
    with pytest.raises(KeyError):
        feasible(ds.Reals(2, constraints=lambda a: [a <= {}["budget"]]))


def test_constraints_are_read_again_on_each_call():
    budget = [1.0]
    space = ds.Reals(2, lower=0, constraints=lambda a: [cp.sum(a) <= budget[0]])
    assert feasible(space).box()[1] == pytest.approx(1)
    budget[0] = 3.0
    assert feasible(space).box()[1] == pytest.approx(3)


def test_a_simplex_needs_no_cvxpy():
    code = "import sys, numpy as np, decisolve as ds; ds.bayes_action(lambda a, x: a @ x, np.eye(3), ds.Simplex(3))"
    subprocess.run([sys.executable, "-c", code + "; assert 'cvxpy' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    "constraint",
    [
        lambda a: cp.sum(cp.inv_pos(a)) <= 1,
        lambda a: cp.ExpCone(a[0], a[1], a[2]),
        lambda a: cp.PowCone3D(a[2], a[1], a[0], 0.3),
        lambda a: cp.PowConeND(a[1:], a[0], np.array([0.4, 0.6])),
    ],
    ids=["a function with values outside its domain", "exponential", "power", "general power"],
)
def test_cones_and_domains_agree_with_cvxpy(constraint):
    draws, action = np.random.default_rng(2).normal([3, 1, -0.5], 1, (40, 3)), cp.Variable(3)
    expected = cp.Problem(cp.Minimize(cp.sum(cp.abs(action[None] - draws)) / 40), [constraint(action)]).solve(
        cp.CLARABEL
    )
    decision = ds.bayes_action(lambda a, x: np.sum(np.abs(a - x)), draws, ds.Reals(3, constraints=constraint))
    assert decision.risk == pytest.approx(expected, rel=1e-6)


def test_constraints_may_keep_a_rough_action_far_from_the_draws():
    space = ds.Reals(2, lower=0, constraints=lambda a: [cp.sum(a) == 1e15])
    decision = ds.bayes_action(lambda a, x: np.log1p(np.sum((a - x) ** 2)), [[1.0, 2.0], [3.0, 1.0]], space)
    assert decision.action == pytest.approx([5e14, 5e14], rel=1e-2)

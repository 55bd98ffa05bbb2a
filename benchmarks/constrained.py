"""Convex vector decisions under constraints, beside cvxpy's form with one variable for each draw."""

import time
import tracemalloc
import warnings
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.optimize

import decisolve as ds
from benchmarks.timing import best_time, geometric_mean, print_table

# A peer that has not finished by now is credited with this time.
PATIENCE = 40.0


class Case(NamedTuple):
    loss: object
    draws: np.ndarray
    actions: object
    scenario_form: object
    solvers: tuple[str, ...]


def newsvendor(count=4000, items=30):
    random = np.random.default_rng(0)
    demand = random.lognormal(random.normal(3, 0.5, items), 0.4, (count, items))
    cost = random.uniform(1, 3, items)
    price, budget = cost * random.uniform(1.3, 3, items), 0.7 * cost @ demand.mean(axis=0)

    def scenario_form():
        a = cp.Variable(items, nonneg=True)
        sold = cp.minimum(cp.reshape(a, (1, items), order="C"), demand)
        return a, cp.Problem(cp.Minimize(cost @ a - cp.sum(sold @ price) / count), [cost @ a <= budget])

    actions = ds.Reals(items, lower=0, constraints=lambda a: [cost @ a <= budget])
    loss = lambda a, x: cost @ a - price @ np.minimum(a, x)
    return Case(loss, demand, actions, scenario_form, ("CLARABEL", "HIGHS"))


def returns(count, assets):
    """Three common factors and heavy-tailed noise."""
    random = np.random.default_rng(1)
    common = 0.01 * random.normal(size=(count, 3)) @ random.normal(0.5, 0.7, (3, assets))
    own = random.standard_t(5, (count, assets)) * random.uniform(0.01, 0.03, assets)
    return common + own + random.uniform(0, 0.004, assets)


def cvar(count=20_000, assets=50):
    draws = returns(count, assets)

    def scenario_form():
        a = cp.Variable(assets + 1)
        risk = a[-1] + cp.sum(cp.pos(-draws @ a[:-1] - a[-1])) / (0.05 * count)
        return a, cp.Problem(cp.Minimize(risk), [a[:-1] >= 0, cp.sum(a[:-1]) == 1])

    actions = ds.Reals(assets + 1, constraints=lambda a: [a[:-1] >= 0, cp.sum(a[:-1]) == 1])
    loss = lambda a, x: a[-1] + np.maximum(-a[:-1] @ x - a[-1], 0) / 0.05
    return Case(loss, draws, actions, scenario_form, ("CLARABEL", "HIGHS"))


def exponential_utility(count=4000, assets=50):
    draws = returns(count, assets)

    def scenario_form():
        a = cp.Variable(assets, nonneg=True)
        return a, cp.Problem(cp.Minimize(cp.sum(cp.exp(-10 * draws @ a)) / count), [cp.sum(a) == 1])

    return Case(lambda a, x: np.exp(-10 * a @ x), draws, ds.Simplex(assets), scenario_form, ("CLARABEL", "SCS"))


def media_budget(count=4000, channels=8, budget=10.0):
    """Each channel saturates, and both its ceiling and its rate are uncertain."""
    random = np.random.default_rng(2)
    ceiling = random.lognormal(random.normal(1, 0.4, channels), 0.3, (count, channels))
    rate = random.lognormal(random.normal(-0.5, 0.5, channels), 0.3, (count, channels))

    def scenario_form():
        a = cp.Variable(channels, nonneg=True)
        left = cp.exp(-cp.multiply(rate, cp.reshape(a, (1, channels), order="C")))
        return a, cp.Problem(cp.Minimize(cp.sum(cp.multiply(ceiling, left - 1)) / count), [cp.sum(a) == budget])

    loss = lambda a, x: -np.sum(x[0] * (1 - np.exp(-x[1] * a)))
    draws = np.stack([ceiling, rate], axis=1)
    return Case(loss, draws, ds.Simplex(channels, total=budget), scenario_form, ("CLARABEL", "SCS"))


def best_peer(case):
    """The quickest of the shipped solvers that suit the problem: seconds, name and the risk of its action."""
    best = PATIENCE, "none in time", np.nan
    for solver in case.solvers:
        start = time.perf_counter()
        a, problem = case.scenario_form()
        try:
            with warnings.catch_warnings(action="ignore"):
                problem.solve(solver=solver, **{"time_limit_secs" if solver == "SCS" else "time_limit": best[0]})
        except cp.SolverError:
            continue
        seconds = time.perf_counter() - start
        if problem.status == cp.OPTIMAL and seconds < best[0]:
            best = seconds, solver, ds.posterior_risk(case.loss, case.draws, a.value)
    return best


def solve(case):
    return ds.bayes_action(case.loss, case.draws, case.actions)


def against_cvxpy():
    rows = []
    for make in (newsvendor, cvar, exponential_utility, media_budget):
        case = make()
        first, _ = best_time(lambda case=case: solve(case), repeats=1)
        ours, decision = best_time(lambda case=case: solve(case))
        peer, solver, risk = best_peer(case)
        name = f"{make.__name__.replace('_', ' ')}, {case.actions.shape[0]} entries, {len(case.draws):,} draws"
        rows.append(
            [name, first, ours, decision.gap, decision.certified, peer, solver, risk - decision.risk, peer / ours]
        )
    rows.append(["geometric mean (target 20, none under 3)", *[""] * 7, geometric_mean([row[-1] for row in rows])])
    header = ["Problem", "First call, s", "Warm, s", "Gap", "Certified", "cvxpy, s", "Its solver", "Its excess risk"]
    print_table("Against cvxpy's scenario form", [*header, "Speed-up"], rows)


def growth():
    rows = []
    for count in (20_000, 200_000):
        case = cvar(count)
        seconds, decision = best_time(lambda case=case: solve(case), repeats=2)
        tracemalloc.start()
        solve(case)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append([f"{count:,}", seconds, decision.certified, peak / case.draws.nbytes])
    print_table("CVaR as the draws grow", ["Draws", "Warm, s", "Certified", "Peak NumPy memory / input"], rows)


def batches(problems=200, count=1000):
    draws = np.random.default_rng(3).normal([0.05, 0.1, 0.15], [0.1, 0.2, 0.4], (problems, count, 3))

    def slsqp(x):
        def risk(a):
            utility = np.exp(-3 * x @ a)
            return utility.mean(), -3 * utility @ x / count

        total = {"type": "eq", "fun": lambda a: a.sum() - 1, "jac": lambda a: np.ones(3)}
        found = scipy.optimize.minimize(
            risk, np.ones(3) / 3, jac=True, bounds=[(0, 1)] * 3, constraints=total, tol=1e-12
        )
        return found.x

    loss = lambda a, x: np.exp(-3 * a @ x)
    ours, decision = best_time(lambda: ds.bayes_action(loss, ds.Draws(draws, batch=0), ds.Simplex(3)), repeats=3)
    peer, actions = best_time(lambda: np.array([slsqp(x) for x in draws]), repeats=3)
    row = [problems, 1e3 * ours / problems, decision.certified.mean(), 1e3 * peer / problems]
    header = ["Problems", "Each, ms", "Share certified", "SLSQP with a written gradient, ms", "Largest difference"]
    print_table("A batch of three-asset portfolios", header, [[*row, np.abs(actions - decision.action).max()]])


def main() -> None:
    against_cvxpy()
    growth()
    batches()

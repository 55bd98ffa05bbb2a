"""Every public call at a small size, the usual size and ten times that, beside what a user would write by hand.

Each row runs in a process of its own, so that the cold time and the peak memory are its alone.
"""

import json
import sys

import numpy as np
from scipy import integrate, optimize, stats

import decisolve as ds
from benchmarks.timing import best_time, peak_memory, print_row, print_table, run_fresh

CASES = {}


def case(*sizes):
    """Register a function from a size to our call and the hand-written one, which return comparable numbers."""
    return lambda make: CASES.setdefault(make.__name__.replace("_", " "), (make, sizes)) and make


def skewed(*shape):
    return np.random.default_rng(41).weibull(1.7, shape) * 30 + 5


def overtime(a, x):
    return 2 * a + 7 * np.maximum(x - a, 0) + 0.05 * np.maximum(x - a - 10, 0) ** 2


def penalty(a, x):
    return 0.4 * a + np.where(x > a, 25 + 0.6 * (x - a), 0)


def brent(loss, x):
    return optimize.minimize_scalar(lambda a: loss(a, x).mean(), bounds=(x.min(), x.max())).fun


def scan(loss, x, actions):
    return min(loss(a, x).mean() for a in actions)


@case(100, 4000, 40_000)
def convex_by_draws(n):
    x = skewed(n)
    return lambda: ds.bayes_action(overtime, x).risk, lambda: brent(overtime, x)


@case(10, 500, 5000)
def convex_by_problems(rows):
    x = skewed(rows, 2000).astype(np.float32)
    return lambda: ds.bayes_action(overtime, ds.Draws(x, batch=0)).risk, lambda: [
        brent(overtime, r) for r in x.astype(float)
    ]


@case(10, 200, 2000)
def price_sweep(rows):
    x, prices = skewed(4000), np.linspace(1.5, 9, rows)
    loss = lambda a, x, price: a - price * np.minimum(a, x)
    by_hand = lambda: [brent(lambda a, x, price=price: loss(a, x, price), x) for price in prices]
    return lambda: ds.bayes_action(loss, x, params={"price": prices}).risk, by_hand


@case(10, 500, 5000)
def whole_numbers_by_problems(rows):
    x = np.round(skewed(rows, 2000))
    by_hand = lambda: np.min([overtime(a, x).mean(axis=1) for a in range(30, 60)], axis=0)
    return lambda: ds.bayes_action(overtime, ds.Draws(x, batch=0), ds.Integers()).risk, by_hand


@case(100, 4000, 40_000)
def cliff_by_draws(n):
    x = skewed(n)
    return lambda: ds.bayes_action(penalty, x).risk, lambda: scan(penalty, x, np.linspace(x.min(), x.max(), 1000))


@case(100, 4000, 40_000)
def cliff_and_curve_by_draws(n):
    x, loss = skewed(n), lambda a, x: np.exp(a / 30) + 25 * (x > a)
    return lambda: ds.bayes_action(loss, x).risk, lambda: scan(loss, x, np.linspace(x.min(), x.max(), 1000))


@case(100, 4000, 40_000)
def relative_error_by_draws(n):
    x, loss = skewed(n), lambda a, x: abs(a - x) / (abs(a) + x)
    return lambda: ds.bayes_action(loss, x).risk, lambda: scan(loss, x, np.linspace(x.min(), x.max(), 1000))


@case(100, 4000, 40_000)
def two_dimensions_by_draws(n):
    x, loss = skewed(n, 2), lambda a, x: -np.exp(-((a[0] - x[0]) ** 2 + (a[1] - x[1]) ** 2) / 200)
    by_hand = lambda: optimize.differential_evolution(lambda a: loss(a, x.T).mean(), [(5, 100)] * 2, rng=0).fun
    return lambda: ds.bayes_action(loss, x, ds.Reals(2)).risk, by_hand


@case(100, 4000, 40_000)
def black_box_by_draws(n):
    x, loss = skewed(n), lambda a, x: -stats.t.logpdf((a - x) / 40, 5)
    return lambda: ds.bayes_action(loss, x).risk, lambda: brent(loss, x)


@case(3, 200, 2000)
def options_by_count(count):
    x, options = skewed(4000), np.linspace(10, 80, count).tolist()
    return lambda: ds.bayes_action(overtime, x, options).risk, lambda: scan(overtime, x, options)


@case(10, 500, 5000)
def options_by_problems(rows):
    x, options = skewed(rows, 2000), [20.0, 35.0, 50.0]
    by_hand = lambda: np.min([overtime(a, x).mean(axis=1) for a in options], axis=0)
    return lambda: ds.bayes_action(overtime, ds.Draws(x, batch=0), options).risk, by_hand


@case(3, 20, 200)
def budget_by_items(items):
    x, loss = skewed(1000, items), lambda a, x: np.sum(np.exp((x - a) / 25) + 0.01 * a, axis=-1)
    space, limit = ds.Simplex(items, total=30 * items), {"type": "eq", "fun": lambda a: a.sum() - 30 * items}
    slope = lambda a: 0.01 - np.exp((x - a) / 25).mean(axis=0) / 25
    by_hand = lambda: (
        optimize.minimize(lambda a: loss(a, x).mean(), np.full(items, 30.0), jac=slope, constraints=limit).fun
    )
    return lambda: ds.bayes_action(loss, x, space).risk, by_hand


@case(1, 20, 200)
def distributions_by_problems(rows):
    shapes = np.linspace(3, 9, rows)

    def by_hand(shape):
        risk = lambda a: integrate.quad(lambda x: overtime(a, x) * stats.gamma.pdf(x, shape, scale=6), 0, np.inf)[0]
        return optimize.minimize_scalar(risk, bounds=(0, 150)).fun

    # The loop is timed on one problem; the others take as long.
    return lambda: ds.bayes_action(overtime, stats.gamma(shapes, scale=6)).risk[0], lambda: by_hand(shapes[0]), rows


@case(10, 500, 5000)
def posterior_risk(rows):
    x = skewed(rows, 2000)
    return lambda: ds.posterior_risk(overtime, ds.Draws(x, batch=0), 40.0), lambda: overtime(40.0, x).mean(axis=1)


@case(100, 4000, 40_000)
def mcse(n):
    x = skewed(n)
    solve = lambda x: optimize.minimize_scalar(lambda a: overtime(a, x).mean(), bounds=(5, 100)).x
    bootstrap = lambda: np.std([solve(np.random.default_rng(seed).choice(x, n)) for seed in range(100)])
    return lambda: ds.bayes_action(overtime, x).mcse, bootstrap


@case(100, 100_000, 1_000_000)
def evpi(n):
    x, options = skewed(n), [20.0, 35.0, 50.0]

    def by_hand():
        table = np.array([overtime(a, x) for a in options])
        return table.mean(axis=1).min() - table.min(axis=0).mean()

    return lambda: ds.evpi(overtime, x, options), by_hand


@case(10, 500, 5000)
def credible_interval(rows):
    x = skewed(rows, 2000)

    def by_hand():
        ordered = np.sort(x)
        return ordered[np.arange(rows), (ordered[:, 1799:] - ordered[:, :201]).argmin(axis=1)]

    return lambda: ds.credible_interval(ds.Draws(x, batch=0), 0.9).lower, by_hand


@case(100, 4000, 40_000)
def credible_set(n):
    x = skewed(n)

    def by_hand():
        grid = np.linspace(x.min(), x.max(), 500)
        density = stats.gaussian_kde(x)(grid)
        return grid[density >= np.quantile(np.interp(x, grid, density), 0.1)].max()

    return lambda: ds.credible_set(x, 0.9).intervals.max(), by_hand


@case(100, 4000, 40_000)
def posterior_mode(n):
    x = skewed(n)
    grid = np.linspace(x.min(), x.max(), 500)
    return lambda: ds.posterior_mode(x), lambda: grid[stats.gaussian_kde(x)(grid).argmax()]


def linex(a, p):
    return np.exp(2 * (a - p)) - 2 * (a - p) - 1


def trial(n):
    """A binomial problem, and its likelihood as a (thetas, data) table."""
    return ds.Problem(linex, lambda p: stats.binom(n, p)), lambda p: stats.binom.pmf(np.arange(n + 1), n, p[:, None])


def quadrature_prior():
    nodes, weights = np.polynomial.legendre.leggauss(400)
    return (nodes + 1) / 2, weights / 2 * stats.beta.pdf((nodes + 1) / 2, 2, 5)


def bayes_risk_by_hand(table):
    p, prior = quadrature_prior()
    joint = table(p).T * prior
    return sum(optimize.minimize_scalar(lambda a, w=w: w @ linex(a, p), bounds=(0, 1)).fun for w in joint)


@case(10, 200, 2000)
def risk_by_thetas(count):
    problem, thetas = ds.Problem(overtime, lambda mean: stats.norm(mean, 4)), np.linspace(10, 60, count)
    rule = lambda y: max(0.9 * y + 6, 20)
    by_hand = lambda: integrate.quad(lambda y: overtime(rule(y), 10) * stats.norm.pdf(y, 10, 4), -30, 50)[0]
    return lambda: problem.risk(rule, thetas)[0], by_hand, count


@case(5, 50, 500)
def worst_case(n):
    (problem, table), rule, p = trial(n), lambda y: (y + 1) / (n + 3), np.linspace(0, 1, 2001)
    by_hand = lambda: (table(p) * linex(rule(np.arange(n + 1)), p[:, None])).sum(axis=1).max()
    return lambda: problem.worst_case(rule, ds.Reals(lower=0, upper=1)).risk, by_hand


@case(5, 50, 500)
def bayes_risk(n):
    (problem, table), rule = trial(n), lambda y: (y + 1) / (n + 3)
    risk = lambda p: (table(np.array([p])) @ linex(rule(np.arange(n + 1)), p))[0]
    return lambda: problem.bayes_risk(rule, stats.beta(2, 5)), lambda: stats.beta(2, 5).expect(risk)


@case(5, 50, 500)
def bayes_rule(n):
    problem, table = trial(n)
    return lambda: problem.bayes_rule(stats.beta(2, 5)).bayes_risk, lambda: bayes_risk_by_hand(table)


@case(5, 50, 500)
def evsi(n):
    problem, table = trial(n)
    return lambda: problem.evsi(stats.beta(2, 5)), lambda: bayes_risk_by_hand(trial(0)[1]) - bayes_risk_by_hand(table)


@case(5, 50, 500)
def posterior(n):
    (problem, _), y, prior = trial(n), n // 3, stats.beta(2, 5)

    def by_hand():
        expect = lambda f: prior.expect(lambda p: f(p) * stats.binom.pmf(y, n, p))
        return expect(lambda p: linex(0.3, p)) / expect(lambda p: 1)

    return lambda: ds.posterior_risk(linex, problem.posterior(prior, y), 0.3), by_hand


def epigraph(risks, start, objective=lambda z: z[-1]):
    """min t subject to risks(a) <= t, by SLSQP."""
    limit = {"type": "ineq", "fun": lambda z: z[-1] - risks(z[:-1])}
    return optimize.minimize(objective, [*start, 1.0], constraints=limit, tol=1e-12, options={"maxiter": 300}).fun


@case(2, 5, 50)
def minimax(n):
    (problem, table), p = trial(n), np.linspace(0, 1, 201)

    def by_hand():
        likelihood = table(p)
        return epigraph(lambda a: (likelihood * linex(a, p[:, None])).sum(axis=1), np.linspace(0, 1, n + 1))

    return lambda: problem.minimax(p).risk, by_hand


@case(2, 5, 50)
def admissibility(n):
    (problem, table), p, rule = trial(n), np.linspace(0, 1, 51), lambda y: 1.2 * y / n - 0.1

    def by_hand():
        risks = lambda a, likelihood=table(p): (likelihood * linex(a, p[:, None])).sum(axis=1)  # noqa: B008
        own = risks(rule(np.arange(n + 1)))
        return epigraph(lambda a: risks(a) - own, rule(np.arange(n + 1))) >= -1e-9

    return lambda: problem.admissibility(rule, p).admissible, by_hand


@case(10, 1000, 10_000)
def minimax_action(count):
    thetas = skewed(count)
    by_hand = lambda: optimize.minimize_scalar(lambda a: overtime(a, thetas).max(), bounds=(0, 200)).fun
    return lambda: ds.minimax_action(overtime, thetas).risk, by_hand


def measure(name, size):
    ours, by_hand, *loops = CASES[name][0](size)
    before = peak_memory()
    (cold, _), (warm, found) = best_time(ours, 1), best_time(ours, 5, 1.0)
    memory, (hand, expected) = peak_memory() - before, best_time(by_hand, 5, 1.0)
    hand *= loops[0] if loops else 1
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    difference = float(np.max(np.abs(found - expected) / np.maximum(np.abs(expected), 1e-300)))
    print(json.dumps([name, size, 1e3 * cold, 1e3 * warm, 1e3 * hand, hand / warm, memory, difference]))


def main(names=()) -> None:
    runs = [(name, size) for name, (_, sizes) in CASES.items() for size in sizes if not names or name in names]
    rows = []
    header = ["call", "size", "cold ms", "warm ms", "by hand ms", "speed-up", "peak MiB", "answers differ by"]
    print_table("Every public call", header, [])
    for run in runs:
        rows.append(json.loads(run_fresh(f"from benchmarks.width import measure; measure{run!r}")))
        print_row(rows[-1])
    for when, column in (("warm", 3), ("cold", 2)):
        slower = [f"{row[0]} at {row[1]:,} ({row[4] / row[column]:.2f}x)" for row in rows if 10 < row[4] < row[column]]
        print(f"\nSlower, {when}, than hand-written work of over 10 ms: {', '.join(slower) or 'none'}.")


if __name__ == "__main__":
    main(sys.argv[1:])

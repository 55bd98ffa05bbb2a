"""Minimax rules and risk curves, through the public calls, beside programs written for each problem.

Every time includes building the likelihood table. A peer's gap is its rule's worst risk over our proven lower bound.
"""

import math
import time
import warnings

import cvxpy as cp
import numpy as np
from scipy import integrate, optimize, sparse, stats

import decisolve as ds
from benchmarks.timing import best_time, first_call, print_table

LOSS = "lambda a, theta: (a - theta) ** 2"
LP_SECONDS = 40.0


def normal_table(thetas):
    nodes, weights = np.polynomial.legendre.leggauss(140)
    return nodes * 12, stats.norm.pdf(12 * nodes[:, None], thetas) * 12 * weights[:, None]


def binomial_table(thetas, n=100):
    return np.arange(n + 1) / n, stats.binom.pmf(np.arange(n + 1)[:, None], n, thetas)


def poisson_table(thetas):
    return np.arange(121.0), stats.poisson.pmf(np.arange(121)[:, None], thetas)


# The sampling function, the range of the 1,001 thetas, and a plain estimate and the likelihood table for the peers.
SMOOTH = {
    "normal, abs(theta) <= 4": ("lambda theta: stats.norm(theta, 1)", (-4, 4), normal_table),
    "binomial(100)": ("lambda p: stats.binom(100, p)", (0, 1), binomial_table),
    "Poisson, rate <= 50": ("lambda rate: stats.poisson(rate)", (0, 50), poisson_table),
}


def squared_risks(table, thetas, rule):
    return rule**2 @ table - 2 * thetas * (rule @ table) + thetas**2


def by_cvxpy(tabulate, thetas):
    table, unit = tabulate(thetas)[1], thetas.max()
    rule, squares, worst = cp.Variable(len(table)), cp.Variable(len(table)), cp.Variable()
    scaled, kept = thetas / unit, sparse.csr_array(np.where(table > 1e-14, table, 0).T)
    risks = kept @ squares - 2 * cp.multiply(scaled, kept @ rule) + scaled**2
    cp.Problem(cp.Minimize(worst), [risks <= worst, cp.square(rule) <= squares]).solve(solver=cp.CLARABEL)
    return squared_risks(table, thetas, rule.value * unit).max()


def by_slsqp(tabulate, thetas):
    start, table = tabulate(thetas)
    start = np.clip(start, thetas[0], thetas[-1])
    unit = squared_risks(table, thetas, start).max()
    root, slope = math.sqrt(unit), np.eye(1, len(start) + 1, len(start))[0]
    constraint = {
        "type": "ineq",
        "fun": lambda x: x[-1] - squared_risks(table, thetas, x[:-1] * root) / unit,
        "jac": lambda x: np.c_[-2 * (table * (x[:-1, None] - thetas / root)).T, np.ones(len(thetas))],
    }
    found = optimize.minimize(
        lambda x: (x[-1], slope),
        np.append(start / root, 1.0),
        jac=True,
        method="SLSQP",
        constraints=constraint,
        options={"ftol": 1e-10, "maxiter": 500},
    )
    return squared_risks(table, thetas, found.x[:-1] * root).max()


def by_multiplicative_weights(tabulate, thetas, seconds):
    stop, table = time.perf_counter() + seconds, tabulate(thetas)[1]
    prior, best = np.ones(len(thetas)), np.inf
    while best == np.inf or time.perf_counter() < stop:
        risks = squared_risks(table, thetas, table @ (prior * thetas) / (table @ prior))
        best, prior = min(best, risks.max()), prior * np.exp(risks / risks.max() - 1)
        prior /= prior.sum()
    return best


def smooth_losses():
    rows = []
    for name, (sampling, ends, tabulate) in SMOOTH.items():
        thetas, call = np.linspace(*ends, 1001), f"ds.Problem({LOSS}, {sampling}).minimax(np.linspace(*{ends}, 1001))"
        ours, m = best_time(lambda call=call: eval(call), repeats=9)
        first = first_call("from scipy import stats", call)
        peers = [best_time(lambda f=f, t=tabulate, x=thetas: f(t, x), 2, 3.0) for f in (by_cvxpy, by_slsqp)]
        weights = by_multiplicative_weights(tabulate, thetas, ours)
        fastest = min(seconds for seconds, _ in peers)
        cells = [f"{seconds:.3g} ({risk / m.lower_bound - 1:.0e})" for seconds, risk in [(ours, m.risk), *peers]]
        rows.append([name, *cells, f"{weights / m.lower_bound - 1:.0e}", fastest / ours, first, fastest / first])
    header = ["problem", "decisolve", "cvxpy", "SLSQP", "gap of multiplicative weights in our time"]
    header += ["warm speed-up (target 20)", "first call, s", "first-call speed-up (target 3)"]
    print_table("Minimax on 1,001 thetas, squared loss: seconds (relative gap; target 1e-8)", header, rows)


def solve_lp(cost, matrix, limits, bounds):
    return optimize.linprog(cost, matrix, limits, bounds=bounds, options={"time_limit": LP_SECONDS}).fun


def absolute_by_highs(thetas, n):
    """Variables: the rule, the size of its error at each y and theta, and the worst risk."""
    table = binomial_table(thetas, n)[1]
    y, column = np.nonzero(table > 1e-12)
    count, pairs = len(y), np.arange(len(y))
    picks, errors = sparse.coo_array((np.ones(count), (pairs, y))), -sparse.eye_array(count)
    risks = sparse.coo_array((table[y, column], (column, pairs)))
    matrix = sparse.block_array(
        [[picks, errors, None], [-picks, errors, None], [None, risks, -np.ones((len(thetas), 1))]]
    )
    cost = np.eye(1, matrix.shape[1], matrix.shape[1] - 1)[0]
    return solve_lp(cost, matrix, np.r_[thetas[column], -thetas[column], np.zeros(len(thetas))], (0, None))


def arms_by_highs(thetas, n):
    """Variables: the chance of picking the second arm at each y, and the worst regret."""
    first, second = (binomial_table(p, n)[1] for p in thetas.T)
    lead = thetas[:, 0] - thetas[:, 1]
    matrix = (first[:, None] * second).reshape(-1, len(thetas)).T * lead[:, None]
    matrix = sparse.hstack([sparse.csr_array(np.where(np.abs(matrix) > 1e-9, matrix, 0)), -np.ones((len(thetas), 1))])
    return solve_lp(np.eye(1, matrix.shape[1], matrix.shape[1] - 1)[0], matrix, -np.maximum(-lead, 0), (0, 1))


def linear_programs():
    line, side = np.linspace(0, 1, 1001), np.linspace(0, 1, 101)
    square = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    coin = ds.Problem(lambda a, p: abs(a - p), lambda p: stats.binom(20, p))
    arms = ds.Problem(lambda a, p: -p[a], lambda p: (stats.binom(50, p[0]), stats.binom(50, p[1])), [0, 1])
    cases = {
        "absolute loss, binomial(20), 1,001 thetas": (lambda: coin.minimax(line), lambda: absolute_by_highs(line, 20)),
        "two arms of 50, 101 x 101 thetas": (
            lambda: arms.minimax(square, criterion="regret"),
            lambda: arms_by_highs(square, 50),
        ),
    }
    rows = []
    for name, (solve, peer) in cases.items():
        (ours, m), (theirs, value) = best_time(solve, 3), best_time(peer, 1)
        agreement = f"stopped at {LP_SECONDS:.0f} s" if value is None else f"{value / m.risk - 1:.0e}"
        rows.append([name, ours, m.gap / m.risk, theirs, agreement, f"{'>' * (value is None)}{theirs / ours:.3g}"])
    header = ["problem", "decisolve, s", "relative gap", "HiGHS, s", "HiGHS differs by", "speed-up (target 5)"]
    print_table("Minimax beside one linear program over the whole grid", header, rows)


def continuous_range():
    problem = ds.Problem(lambda a, theta: (a - theta) ** 2, lambda theta: stats.norm(theta, 1))
    seconds, m = best_time(lambda: problem.minimax(ds.Reals(lower=-4, upper=4)))
    header = ["seconds (target 2)", "worst risk", "lower bound", "relative gap (target 1e-8)"]
    row = [seconds, f"{m.risk:.10f}", f"{m.lower_bound:.10f}", m.gap / m.risk]
    print_table("Normal mean with abs(theta) <= 4, theta continuous", header, [row])


def risk_curves():
    # quad warns at the jump; its error is in the table.
    warnings.filterwarnings("ignore", category=integrate.IntegrationWarning)
    thetas, rows = np.linspace(-4, 4, 1000), []
    problem = ds.Problem(lambda a, theta: (a - theta) ** 2, lambda theta: stats.norm(theta, 1))
    rules = {"2 tanh(y / 2)": lambda y: 2 * np.tanh(y / 2), "y if abs(y) > 1.3 else 0": lambda y: y * (abs(y) > 1.3)}
    densities = (stats.norm.pdf, lambda y, theta: math.exp(-((y - theta) ** 2) / 2) / math.sqrt(2 * math.pi))
    for name, rule in rules.items():
        ours, risks = best_time(lambda rule=rule: problem.risk(rule, thetas), repeats=9)

        def by_quad(density, rule=rule, **options):
            integrand = lambda y, theta: (rule(y) - theta) ** 2 * density(y, theta)
            return np.array([integrate.quad(integrand, t - 10, t + 10, args=(t,), **options)[0] for t in thetas[::10]])

        exact = by_quad(densities[1], points=[-1.3, 1.3], epsabs=1e-12, epsrel=1e-12)
        (slow, found), (fast, _) = (best_time(lambda d=density, f=by_quad: f(d), 1) for density in densities)
        errors = [float(np.abs(values / exact - 1).max()) for values in (risks[::10], found)]
        rows.append([name, ours, errors[0], 10 * slow, errors[1], 10 * slow / ours, 10 * fast / ours])
    header = ["rule", "decisolve, s", "error", "quad, s", "error", "speed-up (target 100)"]
    title = "A risk curve at 1,000 thetas (quad is timed on every tenth, with scipy.stats' density)"
    print_table(title, [*header, "speed-up over quad with a hand-written density"], rows)


def main() -> None:
    smooth_losses()
    linear_programs()
    continuous_range()
    risk_curves()

"""Custom losses under distributions, against `minimize_scalar` around `scipy.integrate.quad`."""

from itertools import pairwise

import numpy as np
from scipy import integrate, optimize, stats

import decisolve as ds
from benchmarks.timing import best_time, first_call, geometric_mean, print_table

BATCH = 1000
PEER_SAMPLE = 2


def late_fee(a, x):
    return 3.0 if x > a else 0.4 * (a - x)


# Each case: the loss, a family with one parameter, and the states at which the loss switches, which quad is told.
CASES = {
    "newsvendor, gamma": (lambda a, x: max(4 * (x - a), a - x), lambda s: stats.gamma(3 * s), lambda a: [a]),
    "LINEX, normal": (lambda a, x: np.exp(a - x) - (a - x) - 1, lambda s: stats.norm(2, s), lambda a: []),
    "asymmetric square, lognormal": (
        lambda a, x: (a - x) ** 2 * (5 if x > a else 1),
        lambda s: stats.lognorm(0.5 * s),
        lambda a: [a],
    ),
    "dead zone, Student t": (
        lambda a, x: max(x - a - 0.3, 0) + 2 * max(a - x - 0.3, 0),
        lambda s: stats.t(5 * s),
        lambda a: [a - 0.3, a + 0.3],
    ),
    "pseudo-Huber, beta": (lambda a, x: np.sqrt(0.01 + (a - x) ** 2), lambda s: stats.beta(2 * s, 5), lambda a: []),
    "cliff (not convex), gamma": (late_fee, lambda s: stats.gamma(4 * s), lambda a: [a]),
}


def quad_risk(loss, posterior, switches, action, tolerance=1e-9):
    lower, upper = posterior.ppf(1e-30), posterior.isf(1e-30)
    lower, upper = (end if abs(end) < 100 else np.copysign(np.inf, end) for end in (lower, upper))
    edges = [lower, *(point for point in switches(action) if lower < point < upper), upper]
    integrand = lambda x: loss(action, x) * posterior.pdf(x)
    return sum(integrate.quad(integrand, *ends, epsabs=0, epsrel=tolerance, limit=200)[0] for ends in pairwise(edges))


def peer(loss, posterior, switches):
    risk = lambda action: quad_risk(loss, posterior, switches, action)
    options = {"xatol": 1e-6 * posterior.std()}
    return optimize.minimize_scalar(risk, bounds=posterior.interval(0.998), method="bounded", options=options).x


def action_error(loss, posterior, switches, action):
    """The distance to the optimum in standard deviations: one Newton step on differences of a tight quad."""
    step = 3e-3 * posterior.std()
    risks = np.array([quad_risk(loss, posterior, switches, action + k * step, 1e-12) for k in range(-2, 3)])
    return float(abs(3e-3 * (risks @ [1, -8, 0, 8, -1]) / (risks @ [-1, 16, -30, 16, -1])))


def compare(loss, family, switches):
    """One row for a single distribution, and one for a batch."""
    posterior, shapes = family(1.0), np.linspace(0.8, 1.25, BATCH)
    ours, decision = best_time(lambda: ds.bayes_action(loss, posterior))
    theirs, action = best_time(lambda: peer(loss, posterior, switches), repeats=3)
    errors = [action_error(loss, posterior, switches, found) for found in (decision.action, action)]
    risk_error = abs(decision.risk / quad_risk(loss, posterior, switches, decision.action, 1e-12) - 1)
    single = [1e3 * ours, 1e3 * theirs, *errors, risk_error, bool(decision.certified), theirs / ours]
    ours, decision = best_time(lambda: ds.bayes_action(loss, family(shapes)), repeats=2)
    sample = np.linspace(0, BATCH - 1, PEER_SAMPLE).astype(int)
    theirs, _ = best_time(lambda: [peer(loss, family(shapes[i]), switches) for i in sample], repeats=1)
    theirs *= BATCH / PEER_SAMPLE
    error = max(action_error(loss, family(shapes[i]), switches, decision.action[i]) for i in sample)
    return single, [ours, theirs, error, int(decision.certified.sum()), theirs / ours]


def main() -> None:
    singles, batches = zip(*(compare(*case) for case in CASES.values()))
    for title, header, rows, target in [
        (
            "One distribution, warm",
            ["ms", "scipy ms", "action error", "scipy's", "risk error", "certified"],
            singles,
            5,
        ),
        (
            f"{BATCH:,} distributions, warm (scipy scaled up from {PEER_SAMPLE})",
            ["s", "scipy s", "action error", "certified"],
            batches,
            100,
        ),
    ]:
        mean = [f"geometric mean (target {target})", *[""] * len(header), geometric_mean([row[-1] for row in rows])]
        print_table(title, ["Case", *header, "speed-up"], [*([name, *row] for name, row in zip(CASES, rows)), mean])
    cold = first_call(
        "from scipy import stats", "ds.bayes_action(lambda a, x: max(4 * (x - a), a - x), stats.gamma(3))"
    )
    print_table("First call on a distribution", ["s"], [[cold]])

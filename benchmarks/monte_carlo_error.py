"""Reported Monte Carlo errors against the true spread of each result over many fresh sets of draws."""

import math
import time

import numpy as np
from scipy import signal, special

import decisolve as ds
from benchmarks.timing import print_table

CHAINS, LENGTH = 4, 1000
COSTS = np.array([1.0, 2.0, 3.0])


def independent(random, shape):
    return random.normal(size=shape), None


def weighted(random, shape):
    """Importance sampling from a wider, shifted normal in the first variable."""
    draws = random.normal(size=shape)
    proposed = draws[..., 0].copy()
    draws[..., 0] = 0.5 + 1.5 * proposed
    return draws, (proposed**2 - draws[..., 0] ** 2) / 2


def autocorrelated(random, shape, correlation=0.9):
    noise = random.normal(size=shape)
    noise[:, :, 1:] *= math.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=2), None


def newsvendors(a, x):
    return np.sum(np.maximum(COSTS * (x + 5 - a), a - x - 5))


def black_box(a, x):
    return special.gammaln(2 + np.asarray(a - x) ** 2) + 0.5 * np.abs(a - x)


def options(a, x):
    return {"hold": 0.2 * x, "sell": 0.3 - x, "hedge": np.abs(x)}[a]


# Each is a loss, the number of variables in a state, a space, and the number of fresh sets of draws to solve.
PROBLEMS = {
    "squared": (ds.losses.squared, 1, ds.Reals(), 400),
    "LINEX": (ds.losses.linex(0.7), 1, ds.Reals(), 400),
    "absolute": (ds.losses.absolute, 1, ds.Reals(), 400),
    "pinball(0.95)": (ds.losses.pinball(0.95), 1, ds.Reals(), 400),
    "bound at the optimum": (ds.losses.squared, 1, ds.Reals(lower=0), 400),
    "whole numbers": (lambda a, x: (a - 100 * x) ** 2, 1, ds.Integers(), 400),
    "whole numbers, kinked": (lambda a, x: max(4 * (200 * x - a), a - 200 * x), 1, ds.Integers(), 400),
    "black box": (black_box, 1, ds.Reals(), 100),
    "window (jump)": (lambda a, x: 1.0 * (abs(a - x) > 0.5), 1, ds.Reals(), 150),
    "interval(0.1) (jump)": (ds.losses.interval(0.1), 1, ds.Intervals(), 300),
    "vector, smooth": (lambda a, x: np.sum((a - x) ** 2) + (a[0] + a[1] - 2 * x[2]) ** 2, 3, ds.Reals(3), 150),
    "vector, kinked": (newsvendors, 3, ds.Reals(3), 150),
    "budget, kinked": (newsvendors, 3, ds.Reals(3, constraints=lambda a: [COSTS @ a <= 28]), 150),
    "three options": (options, 1, ["hold", "sell", "hedge"], 400),
}


def compare(problem, sampler, reported=12, seed=0):
    """For each error, the reported ones as ratios to the true spread; and the seconds that one problem's take."""
    loss, variables, space, repeats = problem
    draws, log_weights = sampler(np.random.default_rng(seed), (repeats, CHAINS, LENGTH, variables))
    draws = draws[..., 0] if variables == 1 else draws

    def solve(rows):
        weights = None if log_weights is None else log_weights[rows]
        return ds.bayes_action(loss, ds.Draws(draws[rows], log_weights=weights, batch=0, axis=(1, 2)), space)

    every, few = solve(slice(None)), solve(slice(reported))
    start = time.perf_counter()
    if isinstance(space, list):
        first, second = np.argsort(every.risks.mean(axis=0))[:2]
        lead = few.margin_mcse / np.std(every.risks[:, second] - every.risks[:, first], ddof=1)
    else:
        lead = few.mcse / np.std(every.action, axis=0, ddof=1)
    return lead, few.risk_mcse / np.std(every.risk, ddof=1), (time.perf_counter() - start) / reported


def main() -> None:
    rows = []
    for name, problem in PROBLEMS.items():
        for sampler in (independent, weighted, autocorrelated):
            lead, risk, seconds = compare(problem, sampler)
            scatter = float(np.mean(lead.std(axis=0) / lead.mean(axis=0)))
            rows.append([name, sampler.__name__, float(lead.mean()), scatter, float(risk.mean()), seconds])
    header = ["loss", "draws", "mcse or margin_mcse / truth", "its scatter", "risk_mcse / truth", "seconds"]
    print_table("Monte Carlo error on 4 chains x 1,000 draws (target: ratios from 0.8 to 1.2)", header, rows)

"""Non-convex losses on three-mode posteriors: time and misses, against a scan and scipy's optimisers."""

import time

import numpy as np
import scipy.optimize

import decisolve as ds
from benchmarks.timing import geometric_mean, print_table

CASES = 1000

# Each loss, with the offsets from a draw at which it has a kink or a jump.
LOSSES = {
    "tolerance window": (lambda a, x: 1.0 * (np.abs(a - x) > 0.25), [-0.25, 0.25]),
    "sealed bid": (lambda a, x: np.where(a >= x, a - 12, 0.0), [0]),
    "missed deadline": (lambda a, x: np.where(x > a, 8.0, a - x), [0]),
    "capped square": (lambda a, x: np.minimum((a - x) ** 2, 1.0), []),
    "capped absolute": (lambda a, x: np.minimum(np.abs(a - x), 1.5), [0]),
    "welsch": (lambda a, x: 1 - np.exp(-2 * (a - x) ** 2), []),
    "cauchy": (lambda a, x: np.log1p(10 * (a - x) ** 2), []),
    "soft bid": (lambda a, x: (a - 12) / (1 + np.exp(3 * (x - a))), []),
}


def three_modes(seed):
    rng = np.random.default_rng(seed)
    mode = rng.choice(3, 4000, p=rng.dirichlet([5, 5, 5]))
    return rng.normal((np.array([-6, 0, 6]) + rng.uniform(-2, 2, 3))[mode], rng.uniform(0.2, 1.2, 3)[mode])


def scan(risk, actions):
    return actions[np.argmin([risk(a) for a in actions])]


def reference(risk, draws, offsets):
    """Independent of decisolve: a fine scan, then every switch near its best points, and Brent around each."""
    grid = np.linspace(draws.min() - 1, draws.max() + 1, 2000)
    risks, step = np.array([risk(a) for a in grid]), grid[1] - grid[0]
    near = grid[np.argsort(risks)[:12]]
    switches = np.add.outer(draws, offsets).ravel()
    switches = switches[np.abs(switches[:, None] - near).min(axis=1) <= step]
    polished = [scipy.optimize.minimize_scalar(risk, bounds=(a - step, a + step)).fun for a in near[:3]]
    return min(risks.min(), *polished, *(risk(a + nudge) for a in switches for nudge in (-1e-12, 1e-12)))


PEERS = {
    "scan": lambda risk, x: scan(risk, np.linspace(x.min(), x.max(), 1000)),
    "Brent": lambda risk, x: scipy.optimize.minimize_scalar(risk, bounds=(x.min(), x.max())).x,
    "Nelder-Mead": lambda risk, x: scipy.optimize.minimize(risk, [x.mean()], method="Nelder-Mead").x[0],
    "evolution": lambda risk, x: scipy.optimize.differential_evolution(risk, [(x.min(), x.max())], rng=0).x[0],
}


def timed(call, *args):
    start = time.perf_counter()
    return call(*args), 1e3 * (time.perf_counter() - start)


def main() -> None:
    rows = []
    for number, (name, (loss, offsets)) in enumerate(LOSSES.items()):
        _, cold = timed(ds.bayes_action, loss, three_modes(CASES))
        times, misses, certified = {key: [] for key in ["ours", *PEERS]}, dict.fromkeys(["ours", *PEERS], 0), 0
        for seed in range(number, CASES, len(LOSSES)):
            draws = three_modes(seed)
            risk = lambda a, loss=loss, draws=draws: loss(a, draws).mean()
            decision, took = timed(ds.bayes_action, loss, draws)
            found = {"ours": (decision.action, took)} | {key: timed(peer, risk, draws) for key, peer in PEERS.items()}
            least = min(reference(risk, draws, offsets), *(risk(action) for action, _ in found.values()))
            losses = loss(decision.action, draws)
            for key, (action, took) in found.items():
                allowed = 1e-6 * np.abs(losses - losses.mean()).mean() if key == "ours" else 0.01 * abs(least)
                misses[key] += risk(action) > least + allowed
                times[key].append(took)
            certified += decision.certified
        mean = {key: float(np.mean(values)) for key, values in times.items()}
        peers = [f"{mean[key]:.3g} ({misses[key]})" for key in PEERS]
        rows.append([name, cold, mean["ours"], mean["scan"] / mean["ours"], misses["ours"], certified, *peers])
    header = ["loss", "cold ms", "warm ms", "speed-up", "misses", "certified", *(f"{key} ms (misses)" for key in PEERS)]
    print_table(f"{CASES:,} cases of 4,000 draws, {CASES // len(LOSSES)} a loss", header, rows)
    print("\nA miss is a risk over the minimum by 1e-6 of the loss's spread for decisolve, and by 1% for a peer.")
    print(f"Geometric mean {geometric_mean([row[3] for row in rows]):.1f}x the 1,000-point scan. Target: 2x, no miss.")

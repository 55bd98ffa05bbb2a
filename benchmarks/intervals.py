"""Shortest intervals, modes and sets of draws, beside arviz-stats."""

import numpy as np
from arviz_stats.base import array_stats
from scipy import stats

import decisolve as ds
from benchmarks.timing import best_time, print_table


def shortest_intervals(random):
    rows = []
    for shape, mass, target in [
        ((5000, 4000), 0.95, "2x"),
        ((10_000_000,), 0.95, "2x"),
        ((5000, 4000), 0.89, ""),
        ((5000, 4000), 0.5, ""),
        ((4000,), 0.95, ""),
    ]:
        draws = random.gamma(3, size=shape)
        posterior = ds.Draws(draws, batch=0) if len(shape) > 1 else draws
        ours, found = best_time(lambda posterior=posterior, mass=mass: ds.credible_interval(posterior, mass))
        peer, ends = best_time(lambda draws=draws, mass=mass: array_stats.hdi(draws, mass))
        inside, ordered = round(mass * shape[-1]), np.sort(draws)
        least = (ordered[..., inside - 1 :] - ordered[..., : 1 - inside]).min(axis=-1)
        excess = [float(np.max(width / least - 1)) for width in (found.upper - found.lower, np.diff(ends)[..., 0])]
        rows.append([" x ".join(f"{size:,}" for size in shape), mass, ours, peer, peer / ours, target, *excess])
    header = ["draws", "mass", "decisolve (s)", "arviz-stats (s)", "speed-up", "target"]
    print_table("Shortest intervals", [*header, "excess width", "excess width, arviz-stats"], rows)


def modes(random):
    rows = []
    for name, distribution, mode in [
        ("normal", stats.norm(), 0),
        ("gamma(3)", stats.gamma(3), 2),
        ("t(2)", stats.t(2), 0),
        ("lognormal", stats.lognorm(1), np.exp(-1)),
        ("exponential", stats.expon(), 0),
    ]:
        draws = distribution.rvs((200, 4000), random_state=random)
        ours, found = best_time(lambda draws=draws: ds.posterior_mode(ds.Draws(draws, batch=0)), repeats=2)
        peer, theirs = best_time(lambda draws=draws: array_stats.mode(draws), repeats=2)
        errors = [float(np.sqrt(np.mean((modes - mode) ** 2))) for modes in (found, theirs)]
        pieces = ds.credible_set(ds.Draws(draws, batch=0), 0.9).intervals
        rows.append([name, ours, peer, *errors, int(np.isfinite(pieces[:, 1:2, 0]).sum())])
    header = ["posterior", "decisolve (s)", "arviz-stats (s)", "RMS error", "RMS error, arviz-stats"]
    print_table("Modes of 200 x 4,000 draws", [*header, "90% sets wrongly split"], rows)


def main() -> None:
    random = np.random.default_rng(0)
    shortest_intervals(random)
    modes(random)

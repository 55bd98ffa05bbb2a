"""Convex losses written with NumPy, on draws, against the faster of two scipy recipes."""

import numpy as np
import scipy.optimize
from scipy.optimize import elementwise

import decisolve as ds
from benchmarks.timing import best_time, first_call, geometric_mean, print_table, run_fresh

# Each maps a constant near 1 to a loss, beside its slope in the error a - x, from which the exact answer is found.
LOSSES = {
    "newsvendor": (lambda c: lambda a, x: np.maximum(4 * c * (x - a), a - x), lambda e: np.where(e > 0, 1, -4)),
    "dead band": (lambda c: lambda a, x: np.maximum(np.abs(a - x) - c / 2, 0), lambda e: np.sign(e) * (abs(e) > 0.5)),
    "absolute + squared": (lambda c: lambda a, x: c * np.abs(a - x) + (a - x) ** 2, lambda e: np.sign(e) + 2 * e),
    "huber": (
        lambda c: lambda a, x: np.where(np.abs(a - x) < c, 0.5 * (a - x) ** 2, c * (np.abs(a - x) - c / 2)),
        lambda e: np.clip(e, -1, 1),
    ),
    "expectile": (lambda c: lambda a, x: np.where(a > x, 1, 3 * c) * (a - x) ** 2, lambda e: np.where(e > 0, e, 3 * e)),
    "linex": (lambda c: lambda a, x: np.exp(c * (a - x)) - c * (a - x) - 1, np.expm1),
    "log cosh": (lambda c: lambda a, x: np.log(np.cosh(c * (a - x))), np.tanh),
    "power 1.5": (lambda c: lambda a, x: c * np.abs(a - x) ** 1.5, lambda e: np.sign(e) * np.sqrt(abs(e))),
}


def posteriors(rows, count):
    rng = np.random.default_rng(0)
    return rng.normal(0, 3, (rows, 1)) + rng.uniform(0.3, 1, (rows, 1)) * rng.gamma(4, 0.5, (rows, count))


def brent_loop(loss, draws):
    return np.array([scipy.optimize.minimize_scalar(lambda a, x=x: loss(a, x).mean()).x for x in draws])


def scipy_elementwise(loss, draws):
    """In blocks that fit the cache, which is faster than all at once."""
    found = []
    for block in np.array_split(draws, max(1, draws.size // 2**17) if len(draws) > 1 else 1):
        risk = lambda a, rows, block=block: loss(a[..., None], block[rows]).mean(axis=-1)
        rows = (np.arange(len(block)),)
        bracket = elementwise.bracket_minimum(risk, block.mean(axis=1), args=rows)
        found.append(elementwise.find_minimum(risk, bracket.bracket, args=rows).x)
    return np.concatenate(found)


def excess(loss, slope, draws, actions):
    """The worst risk above the minimum, as a share of the loss's spread, over the first few problems."""
    worst = 0.0
    for x, action in zip(draws[:20], np.ravel(actions)):
        best = loss(scipy.optimize.bisect(lambda a, x=x: slope(a - x).mean(), x.min(), x.max(), xtol=1e-15), x)
        worst = max(worst, (loss(action, x) - best).mean() / np.abs(best - best.mean()).mean())
    return float(worst)


def compare(title, draws, target):
    rows = []
    for name, (make, slope) in LOSSES.items():
        loss = make(1.0)
        solve = lambda loss=loss: ds.bayes_action(loss, ds.Draws(draws, batch=0))
        cold, _ = best_time(solve, 1)
        warm, decision = best_time(solve, 7)
        peers = [best_time(lambda f=f, loss=loss: f(loss, draws), 3, 2.0) for f in (brent_loop, scipy_elementwise)]
        peer, actions = min(peers, key=lambda result: result[0])
        errors = [excess(loss, slope, draws, found) for found in (decision.action, actions)]
        times = [1e3 * seconds for seconds in (cold, warm, peers[0][0], peers[1][0])]
        rows.append([name, *times, peer / warm, *errors, bool(decision.certified.all())])
    header = [
        "loss",
        "cold ms",
        "warm ms",
        "Brent ms",
        "elementwise ms",
        "speed-up",
        "error",
        "peer error",
        "certified",
    ]
    print_table(title, header, rows)
    ratios = [row[5] for row in rows]
    print(f"\nGeometric mean {geometric_mean(ratios):.1f}x, least {min(ratios):.1f}x. Target: {target}.")


def fresh_lambdas():
    draws, constants, rows = posteriors(1, 4000), np.linspace(0.9, 1.1, 100).tolist(), []
    for name, (make, _) in LOSSES.items():
        ours, _ = best_time(lambda make=make: [ds.bayes_action(make(c), draws[0]) for c in constants])
        peer, _ = best_time(lambda make=make: [brent_loop(make(c), draws) for c in constants])
        rows.append([name, 1e3 * ours / len(constants), 1e3 * peer / len(constants), ours / peer])
    print_table("4,000 draws, a new lambda and constant on each call", ["loss", "ms", "Brent ms", "ratio"], rows)
    print(f"\nGeometric mean {geometric_mean([row[3] for row in rows]):.1f}x the peer's time. Target: at most 5x.")


def start_up():
    setup = "import jax.numpy as jnp; x = np.random.default_rng(0).normal(size=4000)"
    spellings = ["max(4 * (x - a), a - x)", "np.exp(a - x) - a", "jnp.maximum(4 * (x - a), a - x)"]
    rows = [[f"`{body}`", first_call(setup, f"ds.bayes_action(lambda a, x: {body}, x)")] for body in spellings]
    print_table("First call after import, 4,000 draws (target: under 0.5 s)", ["loss", "seconds"], rows)


def memory():
    code = """
import numpy as np, decisolve as ds
from benchmarks.timing import peak_memory
draws = np.random.default_rng(0).standard_normal((20_000, 4000), dtype=np.{})
before = peak_memory()
ds.bayes_action(lambda a, x: max(4 * (x - a), a - x), ds.Draws(draws, batch=0))
print(draws.nbytes / 2**20, peak_memory() - before)"""
    rows = [[dtype, *map(float, run_fresh(code.format(dtype)).split())] for dtype in ("float64", "float32")]
    title = "Peak memory above the input, 20,000 x 4,000, compiling included (target: under half the input)"
    print_table(title, ["draws", "input MiB", "above it MiB"], rows)


def many_calls():
    code = """
import numpy as np, decisolve as ds
from benchmarks.timing import peak_memory
x, peaks = np.random.default_rng(0).normal(size=1000), []
for i, c in enumerate(np.linspace(1, 2, 10_000), start=1):
    ds.bayes_action(lambda a, x: (a - x) ** 2 / 2 if abs(a - x) < c else c * (abs(a - x) - c / 2), x)
    peaks += [peak_memory()] * (i in (1000, 10_000))
print(*peaks)"""
    print_table(
        "Peak MiB over calls with new lambdas",
        ["after 1,000", "after 10,000"],
        [[*map(float, run_fresh(code).split())]],
    )


def main() -> None:
    compare("2,000 posteriors x 4,000 draws", posteriors(2000, 4000), "10x, none under 3x")
    compare("One posterior of 1,000,000 draws", posteriors(1, 1_000_000), "5x")
    fresh_lambdas()
    start_up()
    memory()
    many_calls()

"""LINEX on draws that are resident on a GPU. It needs a CUDA build of jax."""

import jax
import jax.numpy as jnp
import numpy as np

import decisolve as ds
from benchmarks.timing import best_time, print_table


def main() -> None:
    if jax.default_backend() == "cpu":
        print("\nNot measured: jax sees no accelerator.")
        return
    with jax.enable_x64(True):
        draws = jax.random.normal(jax.random.key(0), (100_000, 4000))
        exact = np.asarray(-jnp.log(jnp.exp(-draws).mean(axis=1)))
    solve = lambda: ds.bayes_action(ds.losses.linex(1.0), ds.Draws(draws, batch=0))
    (cold, _), (warm, decision) = best_time(solve, 1), best_time(solve, 10)
    row = [jax.devices()[0].device_kind, 1e3 * cold, 1e3 * warm, float(np.abs(decision.action - exact).max())]
    header = ["device", "cold ms", "warm ms", "action error", "certified"]
    print_table(
        "100,000 posteriors x 4,000 draws (target: 15 ms on an H100)", header, [[*row, decision.certified.all()]]
    )

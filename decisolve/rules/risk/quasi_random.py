"""Seeded quasi-Monte Carlo: the points, and the error of a mean over them."""

import functools
import math

import numpy as np

from decisolve.arrays import Array
from decisolve.errors import DecisionError

# Independent scramblings of the points, whose disagreement gives the error.
SCRAMBLINGS = 16
_MAX_SOBOL_WIDTH = 21_200


def sobol(width: int, count: int, seed: int = SCRAMBLINGS) -> Array:
    """One scrambling of `count` Sobol points, a power of two, strictly inside the unit cube."""
    from scipy.stats import qmc

    return qmc.Sobol(width, rng=seed).random(count) + 2.0**-31


def uniforms(width: int, cost: int) -> Array:
    """Seeded Sobol points (count, width), one scrambling after another; fewer if each one `cost`s much."""
    if width > _MAX_SOBOL_WIDTH:
        raise DecisionError(
            f"The data hold {width:,} numbers, and this rule reads more than a known summary of them; the limit is "
            f"{_MAX_SOBOL_WIDTH:,}. Let sampling describe the summary that the rule reads."
        )
    return _scramblings(width, int(np.clip(math.log2(min(2**22 / width, 2**26 / cost) / SCRAMBLINGS), 6, 14)))


@functools.lru_cache(1)
def _scramblings(width: int, power: int) -> Array:
    points = np.concatenate([sobol(width, 2**power, seed) for seed in range(SCRAMBLINGS)])
    points.flags.writeable = False
    return points


def mean_and_error(values: Array) -> tuple[float, float]:
    """The mean of values at `uniforms`, and its standard error."""
    with np.errstate(invalid="ignore", over="ignore"):
        means = values.reshape(SCRAMBLINGS, -1).mean(axis=1)
        mean, error = means.mean(), means.std(ddof=1) / math.sqrt(SCRAMBLINGS)
    return float(mean), float(error) if np.isfinite(mean) else 0.0

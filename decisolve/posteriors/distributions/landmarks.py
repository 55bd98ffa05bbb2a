"""Where the mass of an unnormalised density lies, found from its values on a grid."""

import numpy as np

from decisolve.arrays import Array
from decisolve.errors import DecisionError
from decisolve.posteriors.distributions.panels import ranges
from decisolve.posteriors.distributions.roots import find_peaks
from decisolve.posteriors.distributions.tabulated import LogDensity

_MAX_PEAKS = 256
# Distances from a peak, in its widths, at which to look for the extent of its mass.
_LADDER = 4.0 ** np.arange(110)


@np.errstate(all="ignore")
def find_landmarks(log_density: LogDensity, grid: Array, values: Array, lower: Array, upper: Array) -> Array:
    """Each mode, and points at growing distances from it across the range that holds its mass."""

    def finite(rows: Array, x: Array) -> Array:
        heights = log_density(rows, x)
        return np.where(heights < np.inf, heights, -np.inf)

    owner, left, here, right = _local_maxima(grid, np.where(values < np.inf, values, -np.inf))
    peak, height, width = find_peaks(lambda rows, x: finite(owner[rows], x), left, right, drop=0.5, start=here)
    width = np.maximum(width, 16 * np.spacing(np.abs(peak)))
    distances = width[:, None] * np.r_[_LADDER, _LADDER]
    points = peak[:, None] + distances * np.repeat([-1, 1], len(_LADDER))
    inside = (points > lower[owner, None]) & (points < upper[owner, None]) & (np.abs(points) < 1e60)
    points = np.where(inside, points, peak[:, None])
    shares = np.where(inside, finite(owner, points) + np.log(distances), -np.inf)
    mass = np.where(shares.max(axis=1) > -np.inf, shares.max(axis=1), height + np.log(width))
    best = np.full(len(grid), -np.inf)
    np.maximum.at(best, owner, mass)
    wanted = shares > mass[:, None] - 5
    # The first step beyond the mass closes it off, and the nearest steps frame the peak itself.
    wanted[:, 1:] |= wanted[:, :-1].copy()
    wanted[:, [0, 1, len(_LADDER), len(_LADDER) + 1]] = True
    wanted = np.c_[wanted & inside, np.ones(len(peak), dtype=bool)] & (mass >= best[owner] - 200)[:, None]
    owner, points = owner[np.nonzero(wanted)[0]], np.c_[points, peak][wanted]
    counts = np.bincount(owner, minlength=len(grid))
    starts = np.cumsum(counts) - counts
    return points[starts[:, None] + np.arange(counts.max()) * counts[:, None] // counts.max()]


def _local_maxima(grid: Array, values: Array) -> tuple[Array, Array, Array, Array]:
    """The problem, the point before, the place and the point after of each local maximum above rounding error."""
    if not (values > -np.inf).any(axis=1).all():
        raise DecisionError(
            "No state was found at which log_density is finite. Give Density lower and upper, or near, to say where "
            "the mass is; and compute the logarithm directly (logpdf, logaddexp), as a density itself underflows."
        )
    padded = np.pad(values, ((0, 0), (1, 1)), constant_values=-np.inf)
    before, after = padded[:, :-2], padded[:, 2:]
    peaks = (values > before) & (values >= after) & (values - np.minimum(before, after) > 1e-11 * (1 + np.abs(values)))
    peaks[np.arange(len(grid)), values.argmax(axis=1)] = True
    owner, place = np.nonzero(peaks)
    order = np.lexsort((-values[owner, place], owner))
    counts = np.bincount(owner)
    highest = order[ranges(np.cumsum(counts) - counts, np.minimum(counts, _MAX_PEAKS))]
    owner, place = owner[highest], place[highest]
    # Points of the grid may repeat, so the neighbours are the nearest that differ.
    here = grid[owner, place]
    below = np.where(np.diff(grid, axis=1, prepend=-np.inf) > 0, np.roll(grid, 1, axis=1), -np.inf)
    above = np.where(np.diff(grid, axis=1, append=np.inf) > 0, np.roll(grid, -1, axis=1), np.inf)
    below[:, 0], above[:, -1] = grid[:, 0], grid[:, -1]
    left = np.maximum.accumulate(below, axis=1)[owner, place]
    right = np.minimum.accumulate(above[:, ::-1], axis=1)[:, ::-1][owner, place]
    return owner, np.minimum(left, here), here, np.maximum(right, here)

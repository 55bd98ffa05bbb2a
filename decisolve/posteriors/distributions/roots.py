"""Roots and peaks of many functions at once, in few calls: each call has a fixed cost far above that of a point."""

from collections.abc import Callable

import numpy as np

from decisolve.arrays import Array

# Called with the numbers of some brackets (b,) and points in each (b, n).
Function = Callable[[Array, Array], Array]

# Points are tried at these shares of the bracket from the secant's root, so a straight line needs one call.
_OFFSETS = np.array([-0.1, -1e-3, -1e-6, -1e-10, -2e-15, 2e-15, 1e-10, 1e-6, 1e-3, 0.1])
_QUARTERS = np.array([0.25, 0.5, 0.75])
_ZOOM = np.linspace(-1.0, 1.0, 17)


def find_roots(function: Function, left: Array, right: Array, at_left: Array, at_right: Array) -> tuple[Array, Array]:
    """Shrink each bracket around the first point where the sign differs from that of `at_left`, jumps included."""
    left, right, at_left, at_right = (np.array(part, dtype=np.float64) for part in (left, right, at_left, at_right))
    sign, smallest = np.sign(at_left), 1e-14 * (right - left)
    for _ in range(30):
        gap = np.spacing(np.maximum(np.abs(left), np.abs(right)))
        (rows,) = np.nonzero(right - left > np.maximum(smallest, 2 * gap))
        if not len(rows):
            break
        low, high = left[rows, None], right[rows, None]
        with np.errstate(all="ignore"):
            share = at_left[rows] / (at_left[rows] - at_right[rows])
        guess = low + (high - low) * np.where(np.isfinite(share), share, 0.5)[:, None]
        steps = np.sign(_OFFSETS) * np.maximum(np.abs(_OFFSETS) * (high - low), gap[rows, None])
        points = np.sort(np.clip(np.hstack([guess + steps, low + (high - low) * _QUARTERS]), low, high), axis=1)
        values = np.hstack([at_left[rows, None], function(rows, points), at_right[rows, None]])
        points = np.hstack([low, points, high])
        crossed = np.sign(values) != sign[rows, None]
        crossed[:, 0], crossed[:, -1] = False, True
        each, first = np.arange(len(rows)), crossed.argmax(axis=1)
        left[rows], at_left[rows] = points[each, first - 1], values[each, first - 1]
        right[rows], at_right[rows] = points[each, first], values[each, first]
    return left, right


def find_peaks(
    function: Function, left: Array, right: Array, drop: float, start: Array | None = None
) -> tuple[Array, Array, Array]:
    """Zoom in on each bracket's greatest value until both neighbours are within `drop` of it.

    The best point so far is always among those tried, so a spike at `start` is kept however narrow it is.

    Returns:
        The peaks, their values, and the distance to those neighbours.
    """
    left, right = np.array(left), np.array(right)
    peak = left / 2 + right / 2 if start is None else np.array(start)
    height, rows = np.full(len(left), -np.inf), np.arange(len(left))
    for _ in range(18):
        if not len(rows):
            break
        low, high = left[rows, None], right[rows, None]
        middle = np.where((peak[rows, None] > low) & (peak[rows, None] < high), peak[rows, None], low / 2 + high / 2)
        points = np.clip(middle * (1 - np.abs(_ZOOM)) + np.where(_ZOOM < 0, low, high) * np.abs(_ZOOM), low, high)
        values = function(rows, points)
        each, best = np.arange(len(rows)), values.argmax(axis=1)
        before, after = np.maximum(best - 1, 0), np.minimum(best + 1, len(_ZOOM) - 1)
        peak[rows], height[rows] = points[each, best], values[each, best]
        left[rows], right[rows] = points[each, before], points[each, after]
        steep = np.minimum(values[each, before], values[each, after]) < height[rows] - drop
        rows = rows[steep & (right[rows] - left[rows] > 2 * np.spacing(np.abs(peak[rows])))]
    return peak, height, (right - left) / 2


def roundest(low: Array, high: Array) -> Array:
    """The number with the fewest digits in each bracket. Poles and thresholds are written as such numbers."""

    def within(low: float, high: float) -> float:
        rounded = (float(f"{low / 2 + high / 2:.{digits}e}") for digits in range(17))
        return next((number for number in (0.0, *rounded) if low <= number <= high), low)

    return np.reshape([within(*ends) for ends in zip(low.ravel().tolist(), high.ravel().tolist())], low.shape)

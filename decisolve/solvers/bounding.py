"""A lower bound on the risk over each box of actions.

Each draw gives whichever serves better: the least that its loss can be in the box, or its loss at the middle with the
range of its slope. Slopes of different draws cancel near a minimum, so there the bound's error shrinks with the square
of the box; the plain range is what holds across a jump, and on a box without end.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.evaluation import evaluate
from decisolve.losses.graph import ACTION, Graph
from decisolve.losses.ranges import Range, either, step_ranges
from decisolve.losses.slopes import with_slopes
from decisolve.solvers.boxes import Boxes
from decisolve.solvers.kernels import Row, Runner


class Estimates(NamedTuple):
    """What is known of each box.

    Attributes:
        risk: The risk at its middle.
        base: With the slopes: in a finite box, risk(a) >= base + g @ (a - middle) for some g between them. In an
            infinite box, risk(a) >= base, and the slopes bound the risk's own.
        slope_lo: (boxes, dimensions); likewise `slope_hi`.
        doubt: With several dimensions, how much of the loss's range each accounts for; last, how much jumps do.
    """

    risk: Array
    base: Array
    slope_lo: Array
    slope_hi: Array
    doubt: Array


def estimate(runner: Runner, boxes: Boxes, middles: Array) -> Estimates:
    loss, size = runner.objective.traced, middles.shape[1]
    numbers = np.hstack([boxes.lo, boxes.hi, middles])
    found = runner.run(_estimate, (loss.graph, loss.shape), boxes.problem, numbers, loops=False)
    # The sum is NaN only if some draw's loss is +inf throughout the box.
    base = np.where(np.isnan(found[:, 1]), np.inf, found[:, 1])
    slopes = found[:, 2 : 2 + 2 * size]
    slope_lo, slope_hi = np.fmax(slopes[:, :size], -np.inf), np.fmin(slopes[:, size:], np.inf)
    return Estimates(found[:, 0], base, slope_lo, slope_hi, found[:, 2 + 2 * size :])


def lower_bounds(boxes: Boxes, middles: Array, found: Estimates, linear: tuple[Array, Array] | None) -> Array:
    """The bound on each box, or on its part that satisfies the `linear` constraints `rows @ a <= limits`."""
    down, up = boxes.lo - middles, boxes.hi - middles
    finite = np.isfinite(up - down).all(axis=1)

    def least_change(tilt: Array | float) -> Array:
        slopes = found.slope_lo + tilt, found.slope_hi + tilt
        return np.fmin(np.fmin(slopes[0] * up, slopes[1] * down), 0.0).sum(axis=1)

    change = least_change(0.0)
    if linear is not None and len(linear[1]):
        # Adding any multiple of a constraint keeps the bound valid. Those that cancel a slope keep it tight.
        rows, limits = linear
        excess = middles @ rows.T - limits
        closeness = np.nan_to_num(excess / (np.maximum(up, -down) @ np.abs(rows).T), nan=-np.inf)
        for nearest in np.argsort(-closeness, axis=1)[:, :2].T:
            normals, over = rows[nearest], excess[np.arange(len(nearest)), nearest]
            for multiple in np.nan_to_num(-(found.slope_lo + found.slope_hi) / 2 / normals, posinf=0).clip(0).T:
                rounding = 1e-14 * multiple * np.abs(middles * normals).sum(axis=1)
                change = np.fmax(change, least_change(multiple[:, None] * normals) + multiple * over - rounding)
    return np.fmax(boxes.bound, np.where(finite & (found.base < np.inf), found.base + change, found.base))


def _estimate(row: Row, static: tuple[Graph, tuple[int, ...]], *numbers: Any) -> list[Any]:
    (graph, shape), xp = static, row.backend.xp
    size = math.prod(shape)
    los, his, middles = numbers[:size], numbers[size : 2 * size], numbers[2 * size :]

    def action(entries: Any) -> Any:
        return xp.stack(entries).reshape(shape + (np.shape(entries[0]) or (1,))) if shape else entries[0]

    both = with_slopes(graph, shape)
    ranges = step_ranges(both, {**row.inputs, ACTION: Range(action(los), action(his))}, row.depth, row.backend)
    loss, *slopes = (ranges[i] for i in both.outputs)
    (at_middle,) = evaluate(graph, {**row.inputs, ACTION: action(middles)}, row.depth, row.backend)
    least = xp.where(loss.lo != loss.lo, np.inf, loss.lo)
    least = least if loss.void is False else xp.where(loss.void, np.inf, least)

    widths = [hi - lo for lo, hi in zip(los, his)]
    endless = reduce(xp.maximum, widths) == np.inf
    slack = sum(xp.where(width > 0, (slope.hi - slope.lo) * width, 0.0) for slope, width in zip(slopes, widths))
    whole = xp.logical_not(either(loss.jumps, loss.holes, *(slope.holes for slope in slopes)))
    sloped = whole & (slack <= 4 * (at_middle - least)) & (xp.abs(at_middle) < np.inf) & ~endless
    counted = sloped | (whole & endless)
    unknown = xp.where(endless, np.inf, 0.0)
    results = [row.mean(at_middle), row.mean(xp.where(sloped, at_middle, least))]
    results += [row.mean(xp.where(counted, slope.lo, -unknown)) for slope in slopes]
    results += [row.mean(xp.where(counted, slope.hi, unknown)) for slope in slopes]
    if size > 1:
        extent = xp.fmin(loss.hi - loss.lo, 1e300)
        steepest = [xp.maximum(xp.abs(slope.lo), xp.abs(slope.hi)) for slope in slopes]
        results += [row.mean(xp.where(g > 0, xp.fmin(g * w, extent), 0.0)) for g, w in zip(steepest, widths)]
        results += [row.mean(xp.where(whole, 0.0, extent))]
    return results

"""The search of a range of thetas for the peaks of a risk curve."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from decisolve.arrays import Array
from decisolve.rules.model.laws import Model
from decisolve.rules.model.scoring import Scorer
from decisolve.rules.model.thetas import Box, Thetas, product

Curve = Callable[[Array], Array]

_MAX_ZOOMS = 60
# The most actions whose jumps are each visited. With more, each jump is small.
MAX_JUMPS = 4096
# The most grid points along one axis, and the most peaks to follow, by the number of dimensions.
_MAX_AXIS = {1: 20_000, 2: 129}
_MAX_PEAKS = {1: 256, 2: 48}


def grid_axes(box: Box, model: Model) -> list[Array]:
    """A grid over `box`, refined until the data at neighbouring thetas overlap: no peak of a risk is then narrower."""
    axes = box.axes()
    limit = _MAX_AXIS.get(sum(len(axis) > 1 for axis in axes), 0)
    for number, axis in enumerate(axes):
        while 1 < len(axis) < limit:
            line = np.repeat([(box.lower + box.upper) / 2], len(axis), axis=0)
            line[:, number] = axis
            shifts = model.at(box.thetas(line)).shifts() * (np.diff(axis) > 1e-9 * np.ptp(axis))
            wide = np.argsort(-shifts)[: min((shifts > 0.5).sum(), limit - len(axis))]
            if not len(wide):
                break
            axis = np.union1d(axis, (axis[wide] + axis[wide + 1]) / 2)
        axes[number] = axis
    return axes


def beside_jumps(scorer: Scorer, actions: Array, box: Box, axis: Array) -> Array:
    """The points (count, 1) of a range of one number that lie next to a jump in the loss of one of `actions`."""
    signs = scorer.loss.switches(actions[:, None], box.thetas(axis[:, None]).shared, {}) > 0
    rows, cells = np.nonzero((signs[:, :, 1:] != signs[:, :, :-1]).any(axis=0))
    if not len(rows):
        return axis[:1, None]
    loss = lambda at: scorer.loss.values(actions[rows, None], box.thetas(at[:, None]).separate, {})[:, 0]
    low, high = np.array([axis[cells], loss(axis[cells])]), np.array([axis[cells + 1], loss(axis[cells + 1])])
    for _ in range(56):
        middle = np.array([at := (low[0] + high[0]) / 2, loss(at)])
        with np.errstate(invalid="ignore"):
            left = np.abs(middle[1] - low[1]) > np.abs(high[1] - middle[1])
        low, high = np.where(left, low, middle), np.where(left, middle, high)
    return np.union1d(low[0], high[0])[:, None]


def worst_case(
    risks: Callable[[Thetas], Array], box: Box, axes: list[Array], error: float = 0.0, known: float = -np.inf
) -> tuple[Thetas, float]:
    """The theta in `box` at which `risks` is found highest, and that risk, to rounding or to within `error`.

    Peaks that cannot reach a height that is already `known` are not climbed.
    """
    values = risks(box.thetas(product(axes)))
    finite = values[np.isfinite(values)]
    if len(axes) == 1 and len(finite) and (finite >= finite.max() - 1e-6 * abs(finite.max())).sum() > 2:
        # The risk of a minimax rule can be level on the grid that it was solved on, and bulge in between.
        high = values >= finite.max() - 1e-3 * abs(finite.max())
        between = ((axes[0][:-1] + axes[0][1:]) / 2)[high[:-1] | high[1:]]
        axis, order = np.unique(np.append(axes[0], between), return_index=True)
        axes, values = [axis], np.append(values, risks(box.thetas(between[:, None])))[order]
    accuracy = max(error, 1e-11 * np.ptp(finite), 1e-14 * np.abs(finite).max()) if len(finite) else 0.0
    places, heights = peaks(lambda points: risks(box.thetas(points)), axes, values, max(values.max(), known), accuracy)
    return box.thetas(places[:1]), float(heights[0])


def peaks(curve: Curve, axes: list[Array], values: Array, level: float, accuracy: float) -> tuple[Array, Array]:
    """The places and heights of the local maxima of `curve` that may reach `level`, highest first.

    `values` is the curve on the product of `axes`. Each height is polished to about `accuracy`.
    """
    from scipy import ndimage

    heights = values.reshape([len(axis) for axis in axes])
    top = int(values.argmax())
    if not np.isfinite(values[top]) or len(values) == 1:
        return product(axes)[[top]], values[[top]]
    highest, lowest = (f(heights, size=3, mode="nearest") for f in (ndimage.maximum_filter, ndimage.minimum_filter))
    promise = np.where(heights == highest, 2 * heights - lowest, -np.inf).ravel()
    rows = np.argsort(-promise, kind="stable")[: min((promise >= level).sum(), _MAX_PEAKS.get(len(axes), 8))]
    rows = np.union1d(rows, top)
    where = np.unravel_index(rows, heights.shape)
    centres = np.stack([axis[index] for axis, index in zip(axes, where)], axis=1)
    gaps = [np.diff(axis, prepend=axis[0], append=axis[-1]) for axis in axes]
    radii = np.stack([np.maximum(gap[index], gap[index + 1]) for gap, index in zip(gaps, where)], axis=1)
    return zoom(curve, axes, centres, radii, accuracy)


def zoom(curve: Curve, axes: list[Array], centres: Array, radii: Array, accuracy: float) -> tuple[Array, Array]:
    """Climb from each of `centres` at once, on shrinking stencils and the vertices of parabolas through them."""
    lower, upper = (np.array([axis[end] for axis in axes]) for end in (0, -1))
    free = np.flatnonzero(lower < upper)
    side = {1: 9, 2: 5}.get(len(free), 3)
    stencil = np.zeros((side ** len(free), len(axes)))
    stencil[:, free] = product([np.linspace(-1, 1, side)] * len(free))
    centres, radii, guesses = centres.copy(), radii.copy(), centres.copy()
    heights, idle = np.full(len(centres), -np.inf), np.zeros(len(centres), int)
    active = np.arange(len(centres))
    for _ in range(_MAX_ZOOMS):
        low, high = np.maximum(centres - radii, lower)[active], np.minimum(centres + radii, upper)[active]
        middle, half = (low + high) / 2, (high - low) / 2
        points = np.concatenate([middle[:, None] + half[:, None] * stencil, guesses[active, None]], axis=1)
        points = np.clip(points, lower, upper)
        points[:, :-1] = np.where(stencil == -1, low[:, None], np.where(stencil == 1, high[:, None], points[:, :-1]))
        values = curve(points.reshape(-1, len(axes))).reshape(len(active), -1)
        best = values.argmax(axis=1)
        found, place = values.max(axis=1), points[np.arange(len(active)), best]
        gained = found > heights[active]
        idle[active] = np.where(found > heights[active] + accuracy, 0, idle[active] + 1)
        travelled = gained & (np.abs(place - centres[active]) > 0.99 * radii[active]).any(axis=1)
        centres[active[gained]], heights[active[gained]] = place[gained], found[gained]
        if not np.isfinite(values).all():
            break
        vertex, promised = _parabola(stencil[:, free], values[:, :-1] - heights[active, None])
        guesses[active] = middle
        guesses[active[:, None], free] += half[:, free] * vertex
        radii[active] *= np.where(travelled & (idle[active] == 0), 1.0, min(0.5, 2 / (side - 1)))[:, None]
        settled = (promised <= accuracy) | (idle[active] > 5) | (radii[active] <= 1e-14 * (upper - lower)).all(axis=1)
        active = active[~settled]
        if not len(active):
            break
    order = np.argsort(-heights, kind="stable")
    return centres[order], heights[order]


def _parabola(stencil: Array, values: Array) -> tuple[Array, Array]:
    """The vertex of the quadratic through each row of `values`, and how high the curve may still reach nearby."""
    size = stencil.shape[1]
    pairs = np.array(list(itertools.combinations_with_replacement(range(size), 2))).T
    design = np.column_stack([np.ones(len(stencil)), stencil, stencil[:, pairs[0]] * stencil[:, pairs[1]]])
    fit = values @ np.linalg.pinv(design).T
    misfit = np.abs(fit @ design.T - values).max(axis=1)
    slope, bend = fit[:, 1 : size + 1], np.zeros((len(values), size, size))
    bend[:, pairs[0], pairs[1]] = fit[:, size + 1 :]
    bend = bend + bend.transpose(0, 2, 1)
    curvatures, directions = np.linalg.eigh(-bend)
    along = np.einsum("kij,ki->kj", directions, slope)
    # Along a flat or rising direction, go a few stencils' widths uphill.
    vertex = np.einsum("kij,kj->ki", directions, along / np.maximum(curvatures, np.abs(along) / 4 + 1e-300))
    inside = np.clip(vertex, -1, 1)
    height = fit[:, 0] + (slope * inside).sum(axis=1) + np.einsum("ki,kij,kj->k", inside, bend, inside) / 2
    return vertex, np.maximum(height, 0) + 4 * misfit

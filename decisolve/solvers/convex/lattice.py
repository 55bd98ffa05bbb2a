"""List the whole actions inside an ellipsoid, where alone a quadratic risk can be lower than one already found."""

import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import checkpoint

# The most values that one entry takes on either side of its best.
WIDEST = 8


def whole_points(
    centre: Array, curvature: Array, radius: float, lower: Array, upper: Array, most: int
) -> tuple[Array, bool]:
    """The whole a between bounds with `(a - centre) @ curvature @ (a - centre) <= radius**2`, and whether that is all.

    This is Fincke and Pohst's enumeration, breadth first. Past `most` partial actions, the nearest are kept.
    """
    left = lower < upper
    scale, spread = np.diag(curvature)[left] ** -0.5, np.zeros_like(curvature)
    scaled = curvature[np.ix_(left, left)] * scale * scale[:, None]
    if not (left.any() and np.isfinite(scaled).all() and np.linalg.cond(scaled) < 1e8):
        return np.empty((0, len(centre))), False
    spread[np.ix_(left, left)] = np.linalg.inv(scaled) * scale * scale[:, None]
    points, costs, complete = centre[None], np.zeros(1), True
    while left.any() and len(points):
        checkpoint()
        # The entry with the least room comes first, and the others move to their best given its value.
        entry = np.where(left, np.diag(spread), np.inf).argmin()
        left[entry], best, room = False, points[:, entry], spread[entry, entry]
        reach = np.ceil(np.sqrt(room * (radius**2 - costs.min())))
        steps = np.arange(-min(reach, WIDEST), min(reach, WIDEST) + 1)
        values = np.clip(np.round(best), lower[entry], upper[entry])[:, None] + steps
        costs = costs[:, None] + (values - best[:, None]) ** 2 / room
        kept = np.flatnonzero((costs <= radius**2) & (values >= lower[entry]) & (values <= upper[entry]))
        complete &= reach <= WIDEST and len(kept) <= most
        if len(kept) > most:
            kept = kept[costs.flat[kept].argpartition(most)[:most]]
        points, values, costs = points[kept // len(steps)], values.flat[kept], costs.flat[kept]
        points += np.outer(values - points[:, entry], spread[entry] / room)
        points[:, entry] = values
        spread = (spread - np.outer(spread[entry], spread[entry]) / room) * left * left[:, None]
    return points, complete

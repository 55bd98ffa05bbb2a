"""Look among all draws for losses of a kind that the survey's few did not show, which would void its answer."""

from dataclasses import replace

import numpy as np

from decisolve.arrays import Array, leaves, map_states
from decisolve.losses.black_box import takes_arrays
from decisolve.solvers.black_box.survey import Dip
from decisolve.solvers.objective import Objective
from decisolve.spaces import Integers, Region

# The other actions that are tried, and the draws at each that cost little if the loss takes arrays.
RIVALS = 32
CHEAP = 4096


def has_surprises(objective: Objective, region: Region, dip: Dip, actions: Array, losses: Array) -> Array:
    """Which problems have a draw with a strange loss: among the `losses` at `actions`, or a low one elsewhere."""
    seen = np.take_along_axis(losses, dip.seen, axis=1)
    least, most = seen.min(axis=1, keepdims=True), seen.max(axis=1, keepdims=True)
    # Quantiles of a single number leave little room between them. Those of one entry say nothing of the others.
    is_number = sum(leaf[0, 0:1].size for leaf in leaves(objective.states)) == 1
    if not is_number:
        # A few draws cannot tell how common a huge loss is, which matters if there may be another dip.
        most = np.where(dip.convex[:, None], most, np.minimum(most, 9 * np.median(seen, axis=1)[:, None] - 8 * least))
    floors = 2 * least - most
    strange = (losses < floors) | (losses > 2 * most - least)
    if is_number:
        return objective.mean(strange) > 0

    # A convex loss stays above its chord from the action to a neighbour, everywhere but between the two.
    whole, reach = isinstance(region.space, Integers), np.abs(dip.body - actions).max(axis=0)
    left, right = (np.clip(actions + sign * reach, region.lower, region.upper) - actions for sign in (-1, 1))
    step = np.where(right > -left, right, left) / 4096
    step = np.copysign(1, step) if whole else (actions + step) - actions
    slopes = np.where(dip.convex[:, None], (objective.losses(actions + step) - losses) / step[:, None], 0)
    floors = np.where(dip.convex[:, None], losses - 1e-9 * (np.abs(losses) + most - least), floors)

    # The rivals share out the draws, so that all of them together cost two passes.
    stride = int(np.clip(losses.size // CHEAP if takes_arrays(objective.loss) else RIVALS, 1, RIVALS // 2))
    for index, place in enumerate(np.linspace(-1, 1, RIVALS)):
        some, move = slice(index % min(stride, objective.count), None, stride), np.where(place < 0, left, right)
        move = np.round(move * place**2) if whole else move * place**2
        part = replace(objective, states=map_states(lambda leaf, some=some: leaf[:, some], objective.states))
        rise = slopes[:, some] * move[:, None]
        below = part.losses(actions + move) < floors[:, some] + rise - 1e-6 * np.abs(rise)
        strange[:, some] |= below & (np.abs(move) >= np.abs(step))[:, None]
    return objective.mean(strange) > 0

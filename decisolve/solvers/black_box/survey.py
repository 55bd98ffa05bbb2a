"""Scan a line of actions on a few draws that stand for all, to learn whether a black box's risk has one clear dip.

The draws between two picks are taken to have losses between theirs, which gives each scanned risk an error. An action
is ruled out when it is worse than the best by more than that. A jump, a spike or a near tie leaves it without a dip.
The answer found in a dip stands only if `has_surprises` meets no loss of another kind among all the draws.
"""

from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from decisolve.arrays import Array, leaves, map_states
from decisolve.losses.black_box import takes_arrays
from decisolve.solvers.black_box.picks import Picks, Quantiles
from decisolve.solvers.objective import Objective
from decisolve.spaces import Integers, Region

EPSILON = np.finfo(float).eps
# Actions in the finest scan, and how far a loss may stray from a chord in one that follows it, as a share of its range.
FINE = 256
FOLLOWED = 0.03
WIDENINGS = 5
NARROWINGS = 3
# The rivals of an answer that are tried on all draws, and the draws at each that cost little on arrays.
RIVALS = 32
CHEAP = 1024
OTHER_UNITS = np.outer([-1, 1], np.logspace(-10, 14, 241)).ravel()


class Dip(NamedTuple):
    """What a survey expects of each problem.

    Attributes:
        found: Whether the risk has one dip, which is convex and lies between `lower` and `upper`.
        start: An action near its floor, which is about a `step` away.
        convex: Whether the loss is convex at each of the few draws on which this rests.
        seen: The places of those draws.
        body: The (2, problems) ends of the stretch in which the draws lie.
    """

    found: Array
    lower: Array
    upper: Array
    start: Array
    step: Array
    convex: Array
    seen: Array
    body: Array


def survey(objective: Objective, region: Region) -> Dip:
    """The dip of each problem: where every draw's loss is convex, or else where a smooth risk is least."""
    rows, count = np.arange(len(region.lower)), objective.count
    quantiles = Quantiles(objective, len(rows))
    centre, scale = (np.broadcast_to(part, len(rows)) for part in location(objective, region))
    body = (quantiles.anchors([0.005, 0.995]) + scale[:, None] * [-1, 1]).T
    stretches = [body, (region.lower, region.upper)][: 1 + np.isfinite(region.upper - region.lower).any()]

    # The detail of the loss, seen at a draw or three, tells how closely the risk must be scanned.
    fine = _Scan(quantiles.pick(1 if count < 4000 else 3), region, [_between(ends, FINE) for ends in stretches])
    roughness = fine.roughness()
    smooth = (roughness < FOLLOWED) & ~fine.has_corner(or_kink=count < 1000)
    points = FINE * np.sqrt(roughness.max(where=smooth, initial=0) / FOLLOWED)
    few = quantiles.pick(int(np.clip(count // 512, 10, 32)))
    marks = [wide_actions(centre, scale), few.anchors, fine.likeliest(3), region.lower[:, None], region.upper[:, None]]
    scan = _Scan(few, region, marks + [_between(ends, max(points, 12)) for ends in stretches])
    if (near := is_near_zero(scan.action(scan.best), centre, scale)).any():
        scan = _Scan(few, region, [scan.actions, np.where(near[:, None], OTHER_UNITS[::5], np.nan)])
    for _ in range(WIDENINGS):
        if not (beyond := scan.still_falls()).any():
            break
        reach = np.where(beyond, scan.action(scan.best) - centre, np.nan)
        scan = _Scan(few, region, [scan.actions, centre[:, None] + reach[:, None] * 4.0 ** np.arange(1, 5)])
    found = fine.each_is_convex() & scan.each_is_convex() & scan.is_closed()
    dip = Dip(
        found, scan.actions[:, 0].copy(), scan.actions[:, -1].copy(), *scan.start(), found.copy(), few.places, body
    )

    # A smooth loss that is not convex is scanned again on ever more draws, between the actions that remain.
    going = smooth & ~dip.found
    for narrowing in range(NARROWINGS):
        if not len(rows := rows[going]):
            break
        lower, upper = (end[going] for end in scan.remaining)
        needed = np.clip(points * np.max((upper - lower) / (body[1] - body[0])[rows]), 20, FINE)
        actions = [_between((lower, upper), needed), scan.likeliest(4)[going].clip(lower[:, None], upper[:, None])]
        more = quantiles.pick(int(np.clip(count // 256, 32, 128)) * 4**narrowing)
        scan = _Scan(more.rows(rows), region.rows(rows), actions)
        going = scan.roughness() < 3 * FOLLOWED
        found = going & scan.risk_is_convex() & scan.is_closed()
        for whole, part in zip(dip, (found, *scan.remaining, *scan.start())):
            whole[rows] = part
        going &= ~found
    return dip


def has_surprises(objective: Objective, region: Region, dip: Dip, actions: Array, losses: Array) -> Array:
    """Which problems have a draw with a strange loss: among the `losses` at `actions`, or a low one elsewhere."""
    seen = np.take_along_axis(losses, dip.seen, axis=1)
    least, most = seen.min(axis=1, keepdims=True), seen.max(axis=1, keepdims=True)
    floors = 2 * least - most
    strange = (losses < floors) | (losses > 2 * most - least)
    # Quantiles of a single number leave little room between them. Those of one entry say nothing of the others.
    if sum(leaf[0, 0:1].size for leaf in leaves(objective.states)) == 1:
        return objective.mean(strange) > 0

    # Nor can a few draws tell how common huge losses are, which matters if there may be another dip.
    huge = np.maximum(losses - least - 9 * (np.median(seen, axis=1)[:, None] - least), 0)
    strange[~dip.convex & (objective.mean(huge) > 0.1 * objective.mean(losses - least))] = True

    # A convex loss stays above its chord from the action to a neighbour, everywhere but between the two.
    whole, reach = isinstance(region.space, Integers), np.abs(dip.body - actions).max(axis=0)
    left, right = (np.clip(actions + sign * reach, region.lower, region.upper) - actions for sign in (-1, 1))
    step = np.where(right > -left, right, left) / 4096
    step = np.sign(step) if whole else (actions + step) - actions
    slopes = np.where(dip.convex[:, None], (objective.losses(actions + step) - losses) / step[:, None], 0)
    floors = np.where(dip.convex[:, None], losses - 1e-9 * (np.abs(losses) + most - least), floors)

    # The rivals share out the draws, so that all of them together cost two passes.
    stride = int(np.clip(losses.size // CHEAP if takes_arrays(objective.loss) else RIVALS, 1, RIVALS // 2))
    for index, place in enumerate(np.linspace(-1, 1, RIVALS)):
        some, move = slice(index % min(stride, objective.count), None, stride), np.where(place < 0, left, right)
        move = np.round(move * place**2) if whole else move * place**2
        part = replace(objective, states=map_states(itemgetter((slice(None), some)), objective.states))
        rise = slopes[:, some] * move[:, None]
        below = part.losses(actions + move) < floors[:, some] + rise - 1e-6 * np.abs(rise)
        strange[:, some] |= below & (np.abs(move) >= np.abs(step))[:, None]
    return objective.mean(strange) > 0


def location(objective: Objective, region: Region) -> tuple[Array, Array]:
    """The centre of the draws, and a scale of at least one action's width."""
    centre, scale = objective.location
    return centre, np.maximum(scale, isinstance(region.space, Integers))


def wide_actions(centre: Array, scale: Array) -> Array:
    """(problems, actions) far from the draws on both sides, and near 0."""
    centre, scale = centre[:, None], scale[:, None]
    spans, sizes = scale * 3.0 ** np.arange(1, 7), (scale + abs(centre)) * 4.0 ** np.arange(-6, 3)
    return np.hstack([centre - spans, centre + spans, sizes, -sizes, 0 * centre])


def is_near_zero(actions: Array, centre: Array | float, scale: Array | float) -> Array:
    """A risk that seems least at 0 may have its dip among `OTHER_UNITS`, if the action has units of its own."""
    return np.abs(actions) <= (scale + np.abs(centre)) * 4.0**-6


def humps(actions: Array, values: Array) -> Array:
    """How far each inner value along axis 1 stands above its neighbours' chord, beyond rounding."""
    width, rise, middle = actions[:, 2:] - actions[:, :-2], values[:, 2:] - values[:, :-2], values[:, 1:-1]
    share = (actions[:, 1:-1] - actions[:, :-2]) / width
    # The rounding of an action, or of a difference from it, moves the value along its slope.
    slack = 16 * EPSILON * (1 + np.abs(actions[:, 1:-1]) / width)
    return middle - values[:, :-2] - share * rise - slack * np.abs(rise) - 1e-13 * np.abs(middle)


def _between(ends: Any, count: float) -> Array:
    lower, upper = ends
    return lower[:, None] + (upper - lower)[:, None] * np.linspace(0, 1, int(count))


class _Scan:
    """The (problems, actions, picks) table of losses, inf for NaN. Actions rise, except that the last may repeat."""

    def __init__(self, picks: Picks, region: Region, parts: list[Array]) -> None:
        self.picks, self.region, self.rows = picks, region, np.arange(len(region.lower))
        actions = np.round(np.hstack(parts)) if isinstance(region.space, Integers) else np.hstack(parts)
        actions = np.sort(np.clip(actions, region.lower[:, None], region.upper[:, None]), axis=1)
        new = np.isfinite(actions) & (np.diff(actions, axis=1, prepend=np.nan) != 0)
        actions = np.sort(np.where(new, actions, np.nan), axis=1)[:, : max(3, new.sum(axis=1).max())]
        self.actions = np.fmax.accumulate(actions, axis=1)

        lines = picks.objective.rows(np.repeat(self.rows, actions.shape[1]))
        losses = lines.losses(self.actions.ravel())
        losses[np.isnan(losses)] = np.inf
        if lines.weights is not None and not lines.weights.all():
            losses = np.where(lines.weights > 0, losses, 0.0)
        self.risks, self.losses = lines.mean(losses).reshape(actions.shape), losses.reshape(*actions.shape, -1)
        self.best, self.humps = self.risks.argmin(axis=1), humps(self.actions[..., None], self.losses)

    def action(self, places: Array) -> Array:
        return self.actions[self.rows, np.clip(places, 0, self.actions.shape[1] - 1)]

    def each_is_convex(self) -> Array:
        return np.logical_not((self.humps > 0).any(axis=(1, 2)))

    def risk_is_convex(self) -> Array:
        """Whether the risk is convex over the actions that remain, even if each outlier stands for many draws."""
        inner, (lower, upper) = self.actions[:, 1:-1], self.remaining
        risks = self.risks + self.losses[..., 1:] @ self.picks.between
        return np.all(~(humps(self.actions, risks) > 0) | (inner <= lower[:, None]) | (inner >= upper[:, None]), axis=1)

    def roughness(self) -> Array:
        """The tallest hump of any pick's loss, as a share of the widest range of one; NaN if all are level."""
        finite = np.where(np.isfinite(self.losses), self.losses, np.nan)
        ranges = np.fmax.reduce(finite, axis=1) - np.fmin.reduce(finite, axis=1)
        return np.fmax.reduce(self.humps, axis=(1, 2), initial=0) / np.fmax.reduce(ranges, axis=1)

    def has_corner(self, or_kink: bool) -> Array:
        """Whether some pick's loss bends down at one spot, as at a jump however small, or else up.

        Upward kinks in a loss that is not convex make a dip of every draw, which matters only while they are few.
        """
        cells = np.diff(self.actions, axis=1)[..., None]
        bends = (np.abs(self.humps) if or_kink else self.humps) / (cells[:, 1:] * cells[:, :-1])
        return (bends[:, 2:-2] > 4 * np.maximum(np.maximum(bends[:, :-4], bends[:, 4:]), 0)).any(axis=(1, 2))

    def still_falls(self) -> Array:
        """Whether the risk is still falling at an outermost action that is not a bound."""
        best = self.action(self.best)
        at_first = (self.best == 0) & (self.risks[:, 0] < self.risks[:, 1]) & (best > self.region.lower)
        return at_first | ((best == self.actions[:, -1]) & (best < self.region.upper))

    @cached_property
    def leads(self) -> Array:
        """The least by which the true risk near each action exceeds that at the best."""
        changes = self.losses - self.losses[self.rows, self.best, None]
        errors = np.abs(np.diff(changes, axis=2)) @ self.picks.between / 2
        # A dip may go far deeper between the actions that were tried.
        rises = np.diff(self.risks, axis=1, prepend=np.inf, append=np.inf)
        rises[~np.isfinite(rises)] = 0.0
        depths = np.where((rises[:, :-1] <= 0) & (rises[:, 1:] >= 0), 2 * np.diff(rises, axis=1), 0)
        return np.fmin(self.risks - self.risks[self.rows, self.best, None] - errors - depths, np.inf)

    def likeliest(self, count: int) -> Array:
        return self.actions[self.rows[:, None], self.leads.argsort(axis=1)[:, :count]]

    @cached_property
    def remaining(self) -> tuple[Array, Array]:
        """The actions just outside those that are not ruled out."""
        remain = self.leads <= 0
        return self.action(remain.argmax(axis=1) - 1), self.action(remain.shape[1] - remain[:, ::-1].argmax(axis=1))

    def is_closed(self) -> Array:
        """Whether the best risk is finite, and is bettered by none towards an open end."""
        least = self.risks.min(axis=1)
        closed = np.isfinite(least) & (least < self.risks.max(axis=1))
        for end, bound in ((0, self.region.lower), (-1, self.region.upper)):
            closed &= (self.leads[:, end] > 0) | (self.actions[:, end] == bound)
        return closed

    def start(self) -> tuple[Array, Array]:
        """The best action, and about how far it is from the true one."""
        return self.action(self.best), (self.remaining[1] - self.remaining[0]) / 16

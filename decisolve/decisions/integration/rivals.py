"""Carry a bound that was proven on nodes over to the integrated risk, for a loss that is not convex.

On nodes the risk is off by up to a jump of the loss times the weight of a node. That error is measured. A box of
actions is ruled out once its proven bound on nodes, less three times the error, is above the best risk. What is left
is small neighbourhoods of near-optimal actions: each is scanned and polished on the integrated risk, and cut away.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.decisions.integration.polish import Landscape, polish
from decisolve.errors import DecisionError
from decisolve.losses.analysis.switches import offsets_to_switches, switches
from decisolve.losses.slopes import with_slopes
from decisolve.posteriors.distributions.panels import ORDER
from decisolve.posteriors.distributions.roots import find_roots
from decisolve.solvers.objective import Objective
from decisolve.solvers.route import solve
from decisolve.solvers.solution import Solution
from decisolve.spaces import Intervals, Region

SAFETY = 3.0
_MAX_ROUNDS = 8
_MAX_BOXES = 32
_RUNGS = 2.0 ** np.arange(8)
_MAX_LADDERS = 8
_MAX_DIPS = 4
_SWITCH_POINTS = 129
_SCAN_POINTS = {1: 17, 2: 7, 3: 5}


class _Boxes(NamedTuple):
    """Boxes of flat actions, each with its best action on nodes and a bound on the risk there."""

    owner: Array
    lower: Array
    upper: Array
    action: Array
    bound: Array

    def take(self, which: Array) -> _Boxes:
        return _Boxes(*(field[which] for field in self))


class RivalSearch:
    """The search for a block of problems. It improves flat `actions` and their `risks` in place."""

    def __init__(
        self, landscape: Landscape, nodes: Objective, actions: Array, risks: Array, steps: Array, tol: float
    ) -> None:
        self.landscape, self.nodes, self.tol = landscape, nodes, tol
        self.actions, self.risks, self.steps = actions, risks, steps
        self.error = np.zeros(len(risks))

    def run(self, first: Solution) -> Array:
        """A lower bound on each integrated risk, given the solution on nodes over the whole region."""
        size, landscape = len(self.risks), self.landscape
        boxes = _Boxes(
            np.arange(size), landscape.lower, landscape.upper, first.action.reshape(size, -1), first.lower_bound
        )
        finished = []
        for turn in range(_MAX_ROUNDS):
            low, high = self._neighbourhoods(boxes)
            unsettled = ~self._ruled_out(boxes)
            finished.append(boxes.take(~unsettled))
            boxes, low, high = boxes.take(unsettled), low[unsettled], high[unsettled]
            if len(boxes.owner):
                self._scan(boxes, low, high)
            # Where nothing is proven on nodes, one look at the rest of the region is all that can be gained.
            spent = (np.bincount(boxes.owner)[boxes.owner] > _MAX_BOXES) | (np.isinf(boxes.bound) & (turn > 0))
            finished.append(boxes.take(spent))
            boxes = self._solved(self._without(boxes.take(~spent), low[~spent], high[~spent]))
            settled = self._ruled_out(boxes)
            finished.append(boxes.take(settled))
            boxes = boxes.take(~settled)
            if not len(boxes.owner):
                break
        bound = np.where(np.isfinite(first.lower_bound), self.risks, -np.inf)
        for part in [*finished, boxes]:
            np.minimum.at(bound, part.owner, part.bound - SAFETY * self.error[part.owner])
        return np.maximum(bound, first.lower_bound - SAFETY * self.error)

    def _ruled_out(self, boxes: _Boxes) -> Array:
        needed = self.risks - self.tol * self.landscape.spread / 2 + SAFETY * self.error
        return boxes.bound >= needed[boxes.owner]

    def _measured(self, owner: Array, points: Array) -> Array:
        """The integrated risks at points (r, k, d). Those that come near the best also measure the error on nodes."""
        risks = self.landscape(owner, points)
        nodes, shape = self.nodes.rows(owner), (len(owner), *self.landscape.space.shape)
        on_nodes = np.stack([nodes.risk(points[:, k].reshape(shape)) for k in range(points.shape[1])], axis=1)
        with np.errstate(invalid="ignore"):
            errors = np.abs(on_nodes - risks)
        near = np.isfinite(errors) & (risks <= (self.risks + self.landscape.spread)[owner, None])
        np.maximum.at(self.error, owner, np.where(near, errors, 0.0).max(axis=1))
        return risks

    def _neighbourhoods(self, boxes: _Boxes) -> tuple[Array, Array]:
        """Around each box's action, the range along each axis in which the error on nodes could hide a better one."""
        count, size = boxes.action.shape
        # One ladder of doubling steps for each box, axis and direction.
        box, axis, sign = (part.ravel() for part in np.meshgrid(range(count), range(size), [-1, 1], indexing="ij"))
        owner, start = boxes.owner[box], boxes.action[box, axis]
        limit = np.where(sign < 0, boxes.lower[box, axis], boxes.upper[box, axis])
        first = np.maximum(self.steps[owner, axis] * (1 if self.landscape.whole else 32), 4 * np.spacing(np.abs(start)))
        distances = first[:, None] * np.ravel(_RUNGS * (2 * _RUNGS[-1]) ** np.arange(_MAX_LADDERS)[:, None])
        # Much further out the state is lost in the rounding of the action, and a low risk is an accident.
        frame = self.landscape.true_risk.mesh.frame
        distances = np.minimum(distances, 1e5 * (np.abs(start) + first + frame.span[owner])[:, None])
        places = np.clip(
            start[:, None] + sign[:, None] * distances, boxes.lower[box, axis, None], boxes.upper[box, axis, None]
        )
        risks, climbing = np.full(places.shape, -np.inf), np.arange(len(box))
        for rungs in np.split(np.arange(places.shape[1]), _MAX_LADDERS):
            points = np.repeat(boxes.action[box[climbing], None], len(rungs), axis=1)
            points[np.arange(len(climbing)), :, axis[climbing]] = places[climbing[:, None], rungs]
            risks[climbing[:, None], rungs] = found = self._measured(owner[climbing], points)
            self._consider(owner[climbing], points, found, always=False)
            enough = self.risks + np.maximum(self._margin(size), self.landscape.spread / 16)
            climbing = climbing[
                (found.max(axis=1) <= enough[owner[climbing]]) & (places[climbing, rungs[-1]] != limit[climbing])
            ]
            if not len(climbing):
                break
        risen = risks > (self.risks + self._margin(size))[owner, None]
        ends = np.where(risen.any(axis=1), places[np.arange(len(box)), risen.argmax(axis=1)], limit)
        return ends[0::2].reshape(count, size), ends[1::2].reshape(count, size)

    def _margin(self, size: int) -> Array:
        """How far the risk must rise for the rest to be ruled out; further with several axes, as valleys run aslant."""
        return 2 * SAFETY * size * self.error + self.tol * self.landscape.spread

    def _scan(self, boxes: _Boxes, low: Array, high: Array) -> None:
        size = low.shape[1]
        shares = np.array(list(itertools.product(np.linspace(0, 1, _SCAN_POINTS[size]), repeat=size)))
        if not self.landscape.space.shape:
            self._follow_mass(boxes, low[:, 0], high[:, 0])
        # A side that is flat for ever has been covered by its ladder.
        low, high = (np.where(np.isfinite(end), end, boxes.action) for end in (low, high))
        points = self.landscape.allowed(boxes.owner, low[:, None] + (high - low)[:, None] * shares)
        points = np.concatenate([boxes.action[:, None], points], axis=1)
        best = self.actions[boxes.owner]
        self._consider(
            boxes.owner, points, self._measured(boxes.owner, points), ((best < low) | (best > high)).any(axis=1)
        )

        for axis in range(size * (not self.landscape.whole)):
            self._try_switches(boxes.owner, np.clip(self.actions[boxes.owner], low, high), axis, low, high)

    def _follow_mass(self, boxes: _Boxes, low: Array, high: Array) -> None:
        """Where a neighbourhood is wide, an even scan may step over a narrow mode. Put a switch on every few nodes."""
        nodes = self.nodes.rows(boxes.owner)
        crossings = switches(nodes.traced.graph, in_state=True)
        if not crossings.outputs:
            return
        some = np.asarray(nodes.states)[:, :: ORDER // 2]
        with np.errstate(all="ignore"):
            offsets = offsets_to_switches(
                nodes.traced.run(with_slopes(crossings, ()), boxes.action, some, nodes.params)
            )
            places = boxes.action + np.hstack([row for part in offsets for row in part.reshape(-1, *part.shape[-2:])])
        inside = (places > low[:, None]) & (places < high[:, None])
        for row in np.flatnonzero(inside.sum(axis=1) > _SCAN_POINTS[1]):
            owner = boxes.owner[[row]]
            points = self.landscape.allowed(owner, np.unique(places[row, inside[row]])[None, :, None])
            risks = self.landscape(owner, points)[0]
            padded = np.pad(risks, 1, constant_values=np.inf)
            dips = np.flatnonzero((risks < padded[:-2]) & (risks <= padded[2:]))
            dips = dips[np.argsort(risks[dips])[:_MAX_DIPS]]
            self._consider(owner.repeat(len(dips)), points[0, dips, None], risks[dips, None], always=True)

    def _try_switches(self, owner: Array, center: Array, axis: int, low: Array, high: Array) -> None:
        """Try both sides of each switch in the action alone: integration does not smooth it, and a scan may miss it."""
        true_risk, shape = self.landscape.true_risk, self.landscape.space.shape

        def moved(rows: Array, places: Array) -> Array:
            points = np.repeat(center[rows, None], places.shape[1], axis=1)
            points[..., axis] = places
            return points

        def levels(rows: Array, places: Array) -> Array:
            """(switches, r, k, 2), at two states."""
            each, frame = np.repeat(owner[rows], places.shape[1]), true_risk.mesh.frame
            states = frame.center[each, None] + frame.span[each, None] * np.array([0.0, 0.37])
            actions = moved(rows, places).reshape((-1, 1, *shape))
            return true_risk.loss.switches(actions, states, true_risk.params_of(each)).reshape((-1, *places.shape, 2))

        places = np.linspace(low[:, axis], high[:, axis], _SWITCH_POINTS, axis=1)
        found = levels(np.arange(len(owner)), places)
        alone = (found[..., 0] == found[..., 1]).all(axis=2, keepdims=True)
        which, rows, place = np.nonzero(alone & (np.abs(np.diff(np.sign(found[..., 0]), axis=2)) > 0))
        if len(rows):
            sides = np.array([place, place + 1])
            level = lambda brackets, x: levels(rows[brackets], x)[which[brackets], np.arange(len(brackets)), :, 0]
            points = moved(rows, np.transpose(find_roots(level, *places[rows, sides], *found[which, rows, sides, 0])))
            # With several axes the others may have to adapt before the switch pays.
            self._consider(owner[rows], points, self.landscape(owner[rows], points), always=center.shape[1] > 1)

    def _consider(self, owner: Array, points: Array, risks: Array, always: Array | np.bool_ | bool) -> None:
        """Polish the best of each row of points if it beats the action in hand, or `always`."""
        beats = risks.min(axis=1) < (self.risks - self.landscape.noise)[owner]
        (rows,) = np.nonzero(beats | always)
        if not len(rows):
            return
        owner, best = owner[rows], risks[rows].argmin(axis=1)
        actions, risks, steps = polish(self.landscape, owner, points[rows, best], risks[rows, best])
        for row in np.flatnonzero(risks < (self.risks - self.landscape.noise)[owner]):
            if risks[row] < self.risks[owner[row]]:
                self.actions[owner[row]], self.risks[owner[row]], self.steps[owner[row]] = (
                    actions[row],
                    risks[row],
                    steps[row],
                )

    def _without(self, boxes: _Boxes, low: Array, high: Array) -> _Boxes:
        """What is left of each box, as up to two boxes an axis, once the part from `low` to `high` is cut away."""
        lower, upper, parts = boxes.lower.copy(), boxes.upper.copy(), []
        for axis in range(low.shape[1]):
            before, after = upper.copy(), lower.copy()
            before[:, axis], after[:, axis] = low[:, axis], high[:, axis]
            parts.append(boxes._replace(lower=lower, upper=before).take(low[:, axis] > lower[:, axis]))
            parts.append(boxes._replace(lower=after, upper=upper).take(high[:, axis] < upper[:, axis]))
            lower[:, axis], upper[:, axis] = low[:, axis], high[:, axis]
        rest = _Boxes(*(np.concatenate(field) for field in zip(*parts)))
        return rest.take(rest.lower[:, 0] <= rest.upper[:, 1]) if isinstance(self.landscape.space, Intervals) else rest

    def _solved(self, boxes: _Boxes) -> _Boxes:
        """The boxes with their own best actions and bounds on nodes, which need be no tighter than the error."""
        count, space = len(boxes.owner), self.landscape.space
        if not count:
            return boxes
        region = Region(space, boxes.lower.reshape((count, *space.shape)), boxes.upper.reshape((count, *space.shape)))
        tol = np.clip((self.error / self.landscape.spread)[boxes.owner].min(), self.tol / 4, 1e-2)
        try:
            solution = solve(self.nodes.rows(boxes.owner), region, tol)
        except DecisionError:
            # A part of the region need have no best action, or no finite risk. It then keeps the bound of the whole.
            if count == 1:
                return boxes._replace(action=np.clip(boxes.action, boxes.lower, boxes.upper))
            parts = [self._solved(boxes.take(half)) for half in np.array_split(np.arange(count), 2)]
            return _Boxes(*(np.concatenate(field) for field in zip(*parts)))
        return boxes._replace(
            action=solution.action.reshape(count, -1), bound=np.maximum(solution.lower_bound, boxes.bound)
        )

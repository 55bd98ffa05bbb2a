"""Move an action that is nearly best onto the minimum beside it: a zero of the slope, a kink, or the edge of a jump."""

import math

import numpy as np
import scipy.linalg

from decisolve.arrays import Array
from decisolve.constraints.feasible import FeasibleSet
from decisolve.losses.analysis.switches import degrees, offsets_to_switches, switches
from decisolve.losses.graph import Untraceable
from decisolve.losses.slopes import combine, differentiate
from decisolve.solvers.objective import Objective
from decisolve.solvers.scalar.descent import descend
from decisolve.spaces import Integers, Region

_EPS = np.finfo(np.float64).eps


def polish(objective: Objective, region: Region, actions: Array, feasible: FeasibleSet | None) -> Array:
    """Actions that are no worse. Vector actions come one problem at a time."""
    best = _Best(objective, region, actions, feasible)
    loss = objective.traced
    curved = degrees(loss.graph)[loss.graph.outputs[0]] > 1
    if isinstance(region.space, Integers):
        _step_to_neighbours(best)
        return best.actions
    for _ in range(3 if loss.shape and loss.has_kinks else 1):
        before = best.risks
        if loss.shape and curved:
            _newton(best)
        elif not loss.shape and (curved or not loss.has_jumps):
            step = 1e-4 * np.clip(np.abs(actions), 1e-2 * objective.location[1], objective.location[1])
            near = np.maximum(region.lower, actions - 3e3 * step), np.minimum(region.upper, actions + 3e3 * step)
            best.offer(descend(objective, Region(region.space, *near), actions, step).action, allowance=1)
        for entry in range(math.prod(loss.shape)):
            _snap(best, entry)
        if (best.risks == before).all():
            break
    return best.actions


class _Best:
    """The best action so far of each problem."""

    def __init__(self, objective: Objective, region: Region, actions: Array, feasible: FeasibleSet | None) -> None:
        self.objective, self.region, self.feasible = objective, region, feasible
        self.actions, self.risks = actions, objective.risk(actions)

    def offer(self, actions: Array, *, allowance: int = 0) -> bool:
        """Take those of `actions` that are better. An `allowance` of 1 forgives rounding; -1 distrusts it."""
        actions = np.clip(actions, self.region.lower, self.region.upper)
        new = (np.isfinite(actions) & (actions != self.actions)).reshape(len(actions), -1).any(axis=1)
        if not new.any() or (self.feasible is not None and not self.feasible.contains(actions)[0]):
            return False
        risks = self.objective.risk(actions)
        taken = new & (risks < self.risks + allowance * 16 * _EPS * np.abs(self.risks)) & np.isfinite(risks)
        self.actions = np.where(taken.reshape(-1, *[1] * (actions.ndim - 1)), actions, self.actions)
        self.risks = np.where(taken, risks, self.risks)
        return bool(taken.any())


def _with_entry(actions: Array, entry: int, values: Array) -> Array:
    changed = actions.reshape(len(actions), -1).copy()
    changed[:, entry] = values
    return changed.reshape(actions.shape)


def _snap(best: _Best, entry: int) -> None:
    """Try the nearest switch or bound on each side of one entry, and the numbers next to it."""
    objective, loss, start = best.objective, best.objective.traced, best.actions
    column = lambda actions: actions.reshape(len(actions), -1)[:, entry]
    kinks = switches(loss.graph)

    def offsets(actions: Array) -> Array:
        graph = combine(kinks, differentiate(kinks, entry if loss.shape else None))
        parts = offsets_to_switches(loss.run(graph, actions[:, None], objective.states, objective.params))
        found = np.concatenate([offset.reshape(-1, *offset.shape[-2:]) for offset in parts])
        return found if objective.weights is None else np.where(objective.weights > 0, found, np.nan)

    around = offsets(start) if kinks.outputs else None
    for sign, bound in ((-1, best.region.lower), (1, best.region.upper)):
        best.offer(_with_entry(start, entry, np.where(np.isfinite(column(bound)), column(bound), column(start))))
        if around is None:
            continue
        distances = np.where(sign * around > 0, sign * around, np.inf).transpose(1, 0, 2).reshape(len(start), -1)
        rows, which = np.arange(len(start)), distances.argmin(axis=1)
        found = distances[rows, which] < np.inf
        if not found.any():
            continue
        point = column(start) + sign * np.where(found, distances[rows, which], 0.0)
        # A second step removes the rounding of the first, and the error of a curved switch.
        again = offsets(_with_entry(start, entry, point))[which // objective.count, rows, which % objective.count]
        point = point + np.nan_to_num(again, posinf=0, neginf=0)
        short = 8 * _EPS * (np.abs(point) + np.abs(objective.location[0]) + objective.location[1])
        best.offer(_with_entry(start, entry, point))
        # The point itself may lie on the wrong side of a jump.
        for value in (np.nextafter(point, -sign * np.inf), point - sign * short) if loss.has_jumps else ():
            best.offer(_with_entry(start, entry, value), allowance=-1)


def _step_to_neighbours(best: _Best) -> None:
    """Walk downhill over whole numbers, where the tolerance has left a near tie."""
    size = best.actions[0].size
    for move in np.concatenate([np.eye(size), -np.eye(size)]).reshape(-1, *best.actions.shape[1:]):
        for _ in range(4):
            stride = 1
            while best.offer(best.actions + stride * move):
                stride *= 2
            if stride == 1:
                break


def _newton(best: _Best) -> None:
    """Newton's method along the bounds and constraints that the action is pressed against."""
    objective, region = best.objective, best.region
    size = best.actions.size
    rows: Array
    rows, limits = np.vstack([-np.eye(size), np.eye(size)]), np.append(-region.lower, region.upper)
    if best.feasible is not None:
        rows, limits = np.vstack([rows, best.feasible.rows]), np.append(limits, best.feasible.limits)
    for _ in range(8):
        point = best.actions.ravel()
        try:
            found = objective.loss.derivatives(best.actions[:, None], objective.states, objective.params, 2)
        except Untraceable:
            return
        slope, bend = (objective.mean(np.moveaxis(part[0], 0, -1).reshape(-1, objective.count)) for part in found[1:])
        if not (np.isfinite(slope).all() and np.isfinite(bend).all()):
            return
        bend = bend.reshape(size, size)
        held: list[int] = []
        unit = np.where(np.diag(bend) != 0, np.abs(np.diag(bend)) ** -0.5, objective.location[1])
        for _ in range(size + 1):
            # Go onto the constraints that are held, and to the minimum within them.
            onto = np.linalg.lstsq(rows[held] * unit, limits[held] - rows[held] @ point)[0] * unit
            free = unit[:, None] * (scipy.linalg.null_space(rows[held] * unit) if held else np.eye(size))
            move = onto - free @ np.linalg.lstsq(free.T @ bend @ free, free.T @ (slope + bend @ onto))[0]
            room = np.maximum(limits - rows @ point, 0.0)
            crossed = (rows @ move - room > 1e-12 * (np.abs(rows) @ np.abs(point))) & ~np.isin(range(len(rows)), held)
            if not crossed.any():
                break
            held.append(int(np.where(crossed, room / (rows @ move), np.inf).argmin()))
        # The next step would be about the square of this one.
        is_last = (np.abs(move) <= 1e-5 * np.minimum(objective.location[1], np.abs(point))).all()
        if not best.offer((point + move).reshape(best.actions.shape), allowance=1) or is_last:
            return

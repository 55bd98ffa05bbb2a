"""Follow the slope of a scalar action to where it changes sign: the minimum of a convex risk, with its proof.

A bracket [lo, hi] with slopes of opposite signs holds the minimum, and no action in it is worse than the minimum by
more than the larger slope times the width. Secant steps narrow it. Where they stall on a kink, the next point is put
beside the nearest switch of the loss, so that the bracket closes on the exact draw.
"""

from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from decisolve.arrays import Array, leaves, map_states
from decisolve.losses.analysis.switches import offsets_to_switches, switches
from decisolve.losses.builder import subgraph
from decisolve.losses.graph import CACHE_SIZE, Graph
from decisolve.losses.slopes import combine, differentiate, with_slopes
from decisolve.solvers.kernels.row import Row
from decisolve.solvers.kernels.runners import runner_for
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Region

MAX_STEPS = 200

# The width of the final bracket, as a share of the posterior's scale or of the action, whichever is less. Without
# kinks it may be wider, since interpolating within it then doubles the digits.
PRECISION, SMOOTH_PRECISION = 1e-10, 1e-8

# Past this many draws, a descent on a few thousand of them first is worth the passes that it saves.
MANY_DRAWS = 2**16

INF, NAN, ZERO = np.array([np.inf, np.nan, 0.0])


class Descent(NamedTuple):
    """Where each descent ended. For a convex risk, no action is better than `action` by more than `gap`."""

    action: Array
    risk: Array
    deviation: Array
    gap: Array
    width: Array
    bend: Array


def solve_convex_scalar(objective: Objective, region: Region, tol: float) -> Solution:
    """Minimise convex risks over a real or whole number. The bound is -inf where no bracket was found."""
    found = descend(objective, region, *_first_move(objective, region))
    # With no bracket the descent ran off, and where it stopped means nothing.
    closed = np.isfinite(found.risk) & (found.gap < np.inf)
    if not closed.all():
        start = np.clip(objective.location[0], region.lower, region.upper)
        found = found._replace(action=np.where(closed, found.action, start), risk=np.where(closed, found.risk, np.inf))
    bound = np.subtract(found.risk, found.gap, where=closed, out=np.full(len(closed), -np.inf))
    if not isinstance(region.space, Integers):
        spread = objective.spread_from(found.deviation, found.risk, found.action, region)
        return Solution(found.action, found.risk, bound, spread, "convex loss: bracketed the zero of its slope")
    # A convex risk has its best whole number on one side or the other of its best real one.
    near = np.clip(np.round(found.action) + np.arange(-1, 2)[:, None], region.lower, region.upper)
    risks = np.nan_to_num([objective.risk(action) for action in near], nan=np.inf, posinf=np.inf, neginf=-np.inf)
    action = near[risks.argmin(axis=0), np.arange(near.shape[1])]
    risk, spread = objective.assess(action, region)
    bound = np.where((found.width <= 0.5) & np.isfinite(bound), risk, np.minimum(bound, risk))
    return Solution(action, risk, bound, spread, "convex loss: the whole numbers beside the zero of its slope")


def _first_move(objective: Objective, region: Region) -> tuple[Any, ...]:
    centre, scale = objective.location
    # Off centre, since a slope of exactly 0 at the start would not say which way to go.
    start, step = centre - 0.37 * scale, scale
    if objective.count <= MANY_DRAWS or objective.weights is not None or objective.resident:
        return start, step
    few = map_states(lambda leaf: leaf[:, :: objective.count // 4096].copy(), objective.states)
    rough = descend(replace(objective, states=few), region, start, step, steps=4)
    found = np.isfinite(rough.risk) & np.isfinite(rough.bend)
    return np.where(found, rough.action, start), np.where(found, 0.05 * scale, step), np.where(found, rough.bend, NAN)


def descend(
    objective: Objective, region: Region, start: Array, step: Array, bend: Any = NAN, steps: int = MAX_STEPS
) -> Descent:
    """Go downhill from `start` to a local minimum of each problem. The first move is `step`, unless `bend` is known."""
    size, graph = len(region.lower), objective.traced.graph
    numbers = np.empty((size, 7))
    for column, values in enumerate((start, step, bend, steps, objective.location[1], region.lower, region.upper)):
        numbers[:, column] = values
    # Problems that share their states, as those of a rule do, come in many sizes, each of which would be compiled.
    shared = size > 1 and all(len(leaf) == 1 for leaf in leaves(objective.states)) and objective.weights is not None
    runner = runner_for(objective, size, most_in_numpy=2**20 if shared else 2**17)
    return Descent(*runner.run(_descend, graph, np.arange(size), numbers).T)


class _State(NamedTuple):
    point: Any  # where the slope is taken next
    lo: Any  # the slope is negative here; NaN as its slope means that it is still the region's bound
    slope_lo: Any
    hi: Any  # the slope is not negative here
    slope_hi: Any
    last: Any  # the latest point with a finite slope
    slope_last: Any
    bend: Any  # the latest usable estimate of the second derivative
    move: Any  # the lengths of the last two moves
    earlier_move: Any
    reach: Any  # how far the next blind move goes
    flat_to: Any  # the furthest point tried, until some slope is positive; then inf
    steepest: Any
    steps: Any
    done: Any


def _descend(row: Row, graph: Graph, *numbers: Any) -> list[Any]:
    start, step, first_bend, max_steps, scale, lower, upper = numbers
    where, (slope_graph, kinks) = row.where, _parts(graph)
    most = lambda p, q: where(p > q, p, q)
    least = lambda p, q: where(p < q, p, q)
    precision = SMOOTH_PRECISION if kinks is None else PRECISION
    resolution = lambda a: most(precision * least(scale, most(abs(a), 1e-6 * scale)), 2.3e-16 * abs(a))

    def slope_at(action: Any) -> Any:
        slopes, *guards = row.evaluate(slope_graph, action)
        for guard in guards:
            slopes = row.backend.xp.where(guard < 0, NAN, slopes)
        return row.mean(slopes)

    def advance(s: _State) -> _State:
        point, slope = s.point, slope_at(s.point)
        # NaN is a wall: the domain lies back towards the last good point.
        slope = where(slope != slope, where(point > s.last, INF, -INF), slope)
        falls, finite = slope < 0, abs(slope) < INF
        lowers = ~falls & (point <= s.hi)
        lo, slope_lo = where(falls, point, s.lo), where(falls, slope, s.slope_lo)
        hi, slope_hi = where(lowers, point, s.hi), where(lowers, slope, s.slope_hi)
        # A slope of 0 may be a minimum, or a risk that fades without end. Only a rise beyond it tells them apart.
        flat_to = where((slope > 0) | (point >= upper), INF, most(s.flat_to, point))
        secant = (slope - s.slope_last) / (point - s.last)
        bend = where((secant > 0) & (secant < INF), secant, s.bend)
        from_lo = (slope_hi != slope_hi) | (abs(slope_lo) < abs(slope_hi))
        best, slope_best = where(from_lo, lo, hi), where(from_lo, slope_lo, slope_hi)
        tiny = resolution(best)
        wanted = most(abs(slope_best / bend), tiny)
        stalled = ~(abs(slope) < 0.3 * abs(s.slope_last))
        slow = (bend != bend) | ~(wanted < 0.6 * s.earlier_move)

        open_above, open_below = flat_to < INF, (slope_lo != slope_lo) & (hi > lower)
        blind = (open_above & (slope_hi == 0)) | slow
        outward = where(blind, most(s.reach, least(2 * wanted, 1e3 * s.reach)), least(1.02 * wanted, 1e3 * s.reach))
        outward = most(where(bend != bend, s.reach, outward), tiny)
        inward = where(from_lo, best + wanted, best - wanted)
        inward = where(slow | ~((inward > lo) & (inward < hi)), 0.5 * lo + 0.5 * hi, inward)
        is_open = open_above | open_below
        closed = ~is_open & ((hi - lo <= 2.5 * tiny) | (lo >= upper))

        def beside_switch() -> Any:
            switch, toward = _nearest_switch(row, kinks, inward, lo, hi), where(from_lo, tiny, -tiny)
            beyond, before = switch + toward, switch - toward
            return where((beyond > lo) & (beyond < hi), beyond, where((before > lo) & (before < hi), before, inward))

        if kinks is not None:
            inward = row.when(stalled & ~is_open & ~closed & (s.steps > 2), beside_switch, lambda: inward)
        following = where(
            open_above, least(flat_to + outward, upper), where(open_below, most(hi - outward, lower), inward)
        )
        reach = where(is_open & blind, outward * (2 + s.steps), s.reach)
        last, slope_last = where(finite, point, s.last), where(finite, slope, s.slope_last)
        steepest = most(abs(slope_last), s.steepest)
        done = closed | ~(abs(following) < 1e300) | (s.steps >= max_steps)
        moves = abs(following - best), s.move
        return _State(
            following,
            lo,
            slope_lo,
            hi,
            slope_hi,
            last,
            slope_last,
            bend,
            *moves,
            reach,
            flat_to,
            steepest,
            s.steps + 1,
            done,
        )

    first = least(most(start, lower), upper)
    state = _State(first, lower, NAN, upper, NAN, NAN, NAN, first_bend, INF, INF, step, -INF, ZERO, ZERO, np.False_)
    s = row.loop(lambda s: ~s.done, advance, state)

    width = s.hi - s.lo
    gap = where(width == 0, 0.0, most(-s.slope_lo, s.slope_hi) * width)
    gap = where((gap == gap) & (s.flat_to == INF) & ((width == 0) | (s.slope_lo == s.slope_lo)), gap, INF)
    action = s.lo - s.slope_lo * (width / (s.slope_hi - s.slope_lo))
    action = where((action >= s.lo) & (action <= s.hi), action, where(s.slope_hi == s.slope_hi, s.hi, s.lo))
    if kinks is not None:
        origin = where((s.lo <= 0) & (s.hi >= 0), ZERO, action)
        margin = 0.5 * resolution(action)
        # A slope that hardly changes across the bracket leaves no kink to land on.
        is_kink = s.slope_hi - s.slope_lo > 2e-9 * s.steepest
        switch = row.when(
            is_kink, lambda: _nearest_switch(row, kinks, origin, s.lo - margin, s.hi + margin), lambda: action
        )
        action = where((switch >= lower) & (switch <= upper) & (width > 0), switch, action)
        gap = gap * (1 + where(width > 0, margin / width, 0.0))
    (losses,) = row.apart(lambda: row.evaluate(graph, action))
    risk = row.mean(losses)
    return [action, risk, row.mean(abs(losses - risk)), gap, width, s.bend]


def _nearest_switch(row: Row, kinks: Any, point: Any, lo: Any, hi: Any) -> Any:
    """The switch nearest to `point` over all draws, of those strictly between `lo` and `hi`; NaN if there is none."""
    xp = row.backend.xp

    def distances() -> Any:
        found = []
        for offset in offsets_to_switches(row.evaluate(kinks, point)):
            # The side is kept in the last bit of the distance, so that one pass finds both.
            marked = ((abs(offset).view(np.int64) & -2) | (offset < 0)).view(np.float64)
            distance = xp.where((offset > lo - point) & (offset < hi - point), marked, INF)
            found.append(
                distance.min(axis=tuple(range(distance.ndim - row.depth))) if distance.ndim > row.depth else distance
            )
        return reduce(lambda p, q: xp.where(p < q, p, q), found)

    bits = row.least(row.apart(distances)).view(np.int64)
    distance = (bits & -2).view(np.float64)
    return point + row.where(distance < INF, row.where(bits & 1 == 1, -distance, distance), NAN)


@lru_cache(CACHE_SIZE)
def _parts(graph: Graph) -> tuple[Graph, Graph | None]:
    """The graph of the slope, followed by what must not be negative; and of the switches and their slopes, if any."""
    # A log has a finite slope outside its domain, which would lead the descent astray. In a branch it may not apply.
    logs = [step for step, moves in zip(graph.steps, graph.on_action) if moves and step.op == "log" and not step.shape]
    guards = subgraph(graph, tuple(step.args[0] for step in logs if "where" not in graph.action_ops))
    kinks = switches(graph)
    return combine(differentiate(graph), guards), with_slopes(kinks, ()) if kinks.outputs else None

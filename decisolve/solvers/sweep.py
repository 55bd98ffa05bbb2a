"""The exact minimum of a piecewise quadratic loss in a scalar action, by sweeping across its sorted knots.

Between two neighbouring knots of all draws the risk is one polynomial, whose coefficients are running sums. Each jump
down is placed a rounding early and each jump up a rounding late, so the least value found is a true lower bound.
"""

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.graph import STATE
from decisolve.losses.loss import PIECE
from decisolve.losses.pieces import Pieces, find_pieces
from decisolve.losses.slopes import with_slopes
from decisolve.losses.switches import offsets_to_switches, switches
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Region

# A sweep holds some hundreds of bytes for each draw.
MAX_SWEPT_DRAWS = 2**21

_EPS = np.finfo(np.float64).eps
_METHOD = "swept the knots of a piecewise polynomial loss"


def sweep(objective: Objective, region: Region, tol: float) -> Solution:
    """Solve every problem. One that rounding or an infinite loss defeats is left with a gap."""
    step = max(1, PIECE // objective.count)
    groups = [slice(start, start + step) for start in range(0, len(region.lower), step)]
    with np.errstate(all="ignore"):
        return Solution.join([_sweep(objective.rows(rows), region.rows(rows)) for rows in groups])


def _sweep(objective: Objective, region: Region) -> Solution:
    loss, size = objective.traced, len(region.lower)
    inputs = loss.inputs(objective.states, objective.params)
    origin, scale = (np.broadcast_to(part, size)[:, None] for part in objective.location)
    own = [value for key, value in inputs.items() if key.startswith(STATE) and value.ndim == 2]
    anchor = np.broadcast_to(own[0] if own else origin, (size, objective.count))
    pieces = find_pieces(loss.graph, inputs, anchor, origin, scale)
    if pieces is None or not len(pieces.knots):
        nothing = np.full(size, np.inf)
        return Solution(np.clip(origin[:, 0], region.lower, region.upper), nothing, -nothing, np.zeros(size), _METHOD)
    bound, best, ends, knot, blur = _least_cell(pieces, objective, origin, region)
    action = _attain(objective, region, best, ends, knot, blur, scale)
    risk, spread = objective.assess(action, region)
    return Solution(action, np.where(np.isnan(risk), np.inf, risk), np.fmin(bound, risk), spread, _METHOD)


def _least_cell(pieces: Pieces, objective: Objective, origin: Array, region: Region) -> tuple[Array, ...]:
    """The lower bound, where it is reached, the ends of that cell, and the nearer end's knot with its blur."""
    weights = 1 / objective.count if objective.weights is None else objective.weights
    terms = [
        term * weights if objective.weights is None else np.where(weights > 0, term * weights, 0.0)
        for term in pieces.terms
    ]
    changes, places = [term[1:] - term[:-1] for term in terms], pieces.knots - origin
    if objective.traced.has_jumps:
        places = places + np.copysign(pieces.blur, _polynomial(changes, places))
    size, rows = len(origin), np.arange(len(origin))
    flat = lambda array: array.transpose(1, 0, 2).reshape(size, -1)
    order = np.argsort(flat(places), axis=1)
    count, picks = order.shape[1], order + order.shape[1] * rows[:, None]

    edges = np.empty((size, count + 2))
    edges[:, 0], edges[:, 1:-1], edges[:, -1] = -np.inf, flat(places).take(picks), np.inf
    sums, rounding = [], []
    for term, change in zip(terms, changes):
        running = np.empty((size, count + 1))
        running[:, 0], running[:, 1:] = term[0].sum(axis=1), flat(change).take(picks)
        rounding.append(_EPS * (8 + count**0.5) * np.abs(running).sum(axis=1, keepdims=True))
        np.cumsum(running, axis=1, out=running)
        # The last cell has no end, so what rounding left in its running sums would grow without limit.
        running[:, -1] = term[-1].sum(axis=1)
        sums.append(running)

    lower, upper = region.lower[:, None] - origin, region.upper[:, None] - origin
    outside = (edges[:, 1:] < lower) | (edges[:, :-1] > upper)
    ends = np.clip(edges, np.maximum(lower, -1e150), np.minimum(upper, 1e150))
    left, right = ends[:, :-1], ends[:, 1:]
    if len(sums) == 1:
        where = left
    elif len(sums) == 2:
        where = np.where(sums[1] < 0, right, left)
    else:
        slope_at_middle = sums[1] + sums[2] * (left + right)
        vertex = np.minimum(np.maximum(-0.5 * sums[1] / sums[2], left), right)
        where = np.where(sums[2] > 0, vertex, np.where(slope_at_middle < 0, right, left))
    reach = np.minimum(np.abs(where), np.abs(edges[:, [1, -2]]).max(axis=1, keepdims=True))
    values = np.where(outside, np.inf, _polynomial(sums, where) - _polynomial(rounding, reach))
    cell = values.argmin(axis=1)
    bound, best = values[rows, cell], where[rows, cell]
    event = order[rows, np.clip(cell - (best - left[rows, cell] <= right[rows, cell] - best), 0, count - 1)]
    knot = event // objective.count, rows, event % objective.count
    cell_ends = np.stack([left[rows, cell], right[rows, cell]], axis=1) + origin
    return (
        np.where(np.isnan(bound), -np.inf, bound),
        best + origin[:, 0],
        cell_ends,
        pieces.knots[knot],
        pieces.blur[knot],
    )


def _polynomial(terms: list[Array], x: Array) -> Array:
    total = terms[-1]
    for term in terms[-2::-1]:
        total = total * x + term
    return total


def _attain(
    objective: Objective, region: Region, best: Array, ends: Array, knot: Array, blur: Array, scale: Array
) -> Array:
    """An action that really has the least risk: within its cell, on its knot, or just to one side of that."""
    loss = objective.traced
    # One Newton step from so near removes the knot's rounding.
    offsets = offsets_to_switches(
        loss.run(with_slopes(switches(loss.graph), ()), knot[:, None], objective.states, objective.params)
    )
    offsets = np.nan_to_num(np.concatenate(offsets, axis=1), nan=np.inf)
    offset = offsets[np.arange(len(knot)), np.abs(offsets).argmin(axis=1)]
    knot = knot + np.where(np.abs(offset) <= blur, offset, 0.0)
    # On a plateau the middle is the safest action; on one without end, a point near its edge.
    middle = np.clip(ends, knot[:, None] - 2 * scale, knot[:, None] + 2 * scale).mean(axis=1)
    near = np.abs(best - knot) <= 2 * blur
    tried = [middle, np.where(near | (np.abs(best) > 1e149), knot, best)]
    if loss.has_jumps:
        tried += [np.nextafter(knot, -np.inf), np.nextafter(knot, np.inf), knot - blur, knot + blur]
    actions = np.clip(tried, region.lower, region.upper)
    risks = np.nan_to_num(
        [objective.risk(action) for action in actions] if len(knot) > 1 else objective.risks(actions[:, 0])[:, None],
        nan=np.inf,
    )
    least = risks.min(axis=0)
    return actions[(risks <= least + 16 * _EPS * np.abs(least)).argmax(axis=0), np.arange(len(knot))]

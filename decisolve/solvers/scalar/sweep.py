"""The exact minimum of a piecewise quadratic loss in a scalar action, by sweeping across its sorted knots.

Between two neighbouring knots of all draws the risk is one polynomial, whose coefficients are running sums. Each jump
down is placed a rounding early and each jump up a rounding late, so the least value found is a true lower bound.
"""

from typing import NamedTuple

import numpy as np

from decisolve.arrays import Array, polynomial
from decisolve.losses.analysis.pieces import Pieces, find_pieces
from decisolve.losses.analysis.switches import offsets_to_switches, switches
from decisolve.losses.loss import PIECE
from decisolve.losses.slopes import with_slopes
from decisolve.solvers.objective import Objective
from decisolve.solvers.solution import Solution
from decisolve.spaces import Region

# A sweep holds some hundreds of bytes for each draw.
MAX_SWEPT_DRAWS = 2**21

# Stands for infinity, and can still be squared.
_ENDLESS = 1e150

_EPS = np.finfo(np.float64).eps
_METHOD = "swept the knots of a piecewise polynomial loss"


def sweep(objective: Objective, region: Region, tol: float) -> Solution:
    """Solve every problem. One that rounding or an infinite loss defeats is left with a gap."""
    step = max(1, PIECE // objective.count)
    groups = [slice(start, start + step) for start in range(0, len(region.lower), step)]
    with np.errstate(all="ignore"):
        return Solution.join([_sweep(objective.rows(rows), region.rows(rows)) for rows in groups])


class _Cells(NamedTuple):
    """The risk between neighbouring knots of all draws. Each array has one row a problem, and is relative to an origin.

    Attributes:
        edges: From -inf, through the sorted knots, to inf.
        order: Which of the flattened knots each inner edge is.
        terms: For each power of the action, its coefficient in each cell.
        rounding: For each power, how far rounding may have moved those coefficients.
    """

    edges: Array
    order: Array
    terms: list[Array]
    rounding: list[Array]


def _sweep(objective: Objective, region: Region) -> Solution:
    loss, size, rows = objective.traced, len(region.lower), np.arange(len(region.lower))
    origin, scale = (np.broadcast_to(part, size)[:, None] for part in objective.location)
    anchors = objective.anchors()
    anchors = np.broadcast_to(origin if anchors is None else np.asarray(anchors, float), (size, objective.count))
    pieces = find_pieces(loss.graph, loss.inputs(objective.states, objective.params), anchors, origin, scale)
    if pieces is None or not len(pieces.knots):
        nothing = np.full(size, np.inf)
        return Solution(np.clip(origin[:, 0], region.lower, region.upper), nothing, -nothing, np.zeros(size), _METHOD)
    cells = _sum_pieces(pieces, objective, origin)
    ends, places, values = _minimise_cells(cells, region.lower[:, None] - origin, region.upper[:, None] - origin)

    cell = values.argmin(axis=1)
    best, left, right = places[rows, cell], ends[rows, cell], ends[rows, cell + 1]
    nearer = cells.order[rows, np.clip(cell - (best - left <= right - best), 0, cells.order.shape[1] - 1)]
    knot = nearer // objective.count, rows, nearer % objective.count
    best, left, right = np.array([best, left, right]) + origin[:, 0]
    action = _attain(objective, region, best, (left, right), pieces.knots[knot], pieces.blur[knot])
    risk, spread = objective.assess(action, region)
    # Knots that rounding cannot tell apart may hide whole pieces. That happens if the action's units were misjudged.
    extent = np.maximum(np.abs(cells.edges[:, [1, -2]] + origin).max(axis=1), cells.edges[:, -2] - cells.edges[:, 1])
    resolved = (extent > 1e6 * pieces.blur[knot]) | ~np.any(switches(loss.graph).on_state)
    bound = np.where(resolved & ~np.isnan(values[rows, cell]), np.fmin(values[rows, cell], risk), -np.inf)
    return Solution(action, np.where(np.isnan(risk), np.inf, risk), bound, spread, _METHOD)


def _sum_pieces(pieces: Pieces, objective: Objective, origin: Array) -> _Cells:
    weights, size = objective.weights, len(origin)
    weighted = [
        term / objective.count if weights is None else np.where(weights > 0, term * weights, 0.0)
        for term in pieces.terms
    ]
    changes, places = [term[1:] - term[:-1] for term in weighted], pieces.knots - origin
    if objective.traced.has_jumps:
        places = places + np.copysign(pieces.blur, polynomial(changes, places))
    by_problem = lambda array: array.transpose(1, 0, 2).reshape(size, -1)
    order = np.argsort(by_problem(places), axis=1)
    count = order.shape[1]
    picks = order + count * np.arange(size)[:, None]

    edges = np.empty((size, count + 2))
    edges[:, 0], edges[:, 1:-1], edges[:, -1] = -np.inf, by_problem(places).take(picks), np.inf
    terms, rounding = [], []
    for term, change in zip(weighted, changes):
        running = np.empty((size, count + 1))
        running[:, 0], running[:, 1:] = term[0].sum(axis=1), by_problem(change).take(picks)
        rounding.append(_EPS * (8 + count**0.5) * np.abs(running).sum(axis=1, keepdims=True))
        np.cumsum(running, axis=1, out=running)
        # The last cell has no end, so what rounding left in its running sums would grow without limit.
        running[:, -1] = term[-1].sum(axis=1)
        terms.append(running)
    return _Cells(edges, order, terms, rounding)


def _minimise_cells(cells: _Cells, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """The edges within the bounds, where in each cell the risk is least, and a lower bound on it there."""
    edges, terms = cells.edges, cells.terms
    ends = np.clip(edges, np.maximum(lower, -_ENDLESS), np.minimum(upper, _ENDLESS))
    left, right = ends[:, :-1], ends[:, 1:]
    if len(terms) == 1:
        places = left
    elif len(terms) == 2:
        places = np.where(terms[1] < 0, right, left)
    else:
        vertex = np.minimum(np.maximum(-0.5 * terms[1] / terms[2], left), right)
        places = np.where(terms[2] > 0, vertex, np.where(terms[1] + terms[2] * (left + right) < 0, right, left))
    reach = np.minimum(np.abs(places), np.abs(edges[:, [1, -2]]).max(axis=1, keepdims=True))
    outside = (edges[:, 1:] < lower) | (edges[:, :-1] > upper)
    return ends, places, np.where(outside, np.inf, polynomial(terms, places) - polynomial(cells.rounding, reach))


def _attain(
    objective: Objective, region: Region, best: Array, cell: tuple[Array, Array], knot: Array, blur: Array
) -> Array:
    """An action that really has the least risk: within its cell, on its knot, or just to one side of that."""
    loss, rows, reach = objective.traced, np.arange(len(knot)), 2 * objective.location[1]
    # One Newton step from so near removes the knot's rounding.
    found = loss.run(with_slopes(switches(loss.graph), ()), knot[:, None], objective.states, objective.params)
    offsets = np.nan_to_num(np.concatenate(offsets_to_switches(found), axis=1), nan=np.inf)
    offset = offsets[rows, np.abs(offsets).argmin(axis=1)]
    knot = knot + np.where(np.abs(offset) <= blur, offset, 0.0)
    # On a plateau the middle is the safest action; on one without end, a point near its edge.
    middle = np.clip(cell, knot - reach, knot + reach).mean(axis=0)
    tried = [middle, np.where((np.abs(best - knot) <= 2 * blur) | (np.abs(best) > _ENDLESS / 2), knot, best)]
    if loss.has_jumps:
        tried += [np.nextafter(knot, -np.inf), np.nextafter(knot, np.inf), knot - blur, knot + blur]
    actions = np.clip(tried, region.lower, region.upper)
    risks = np.array([*map(objective.risk, actions)]) if len(rows) > 1 else objective.risks(actions[:, 0])[:, None]
    least = np.fmin.reduce(risks)
    return actions[(risks <= least + 16 * _EPS * np.abs(least)).argmax(axis=0), rows]

"""The worst case of a rule over a range of thetas: where to look, given what its risk costs."""

from __future__ import annotations

import math

import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import map_blocks
from decisolve.rules.model.choices import cost_of
from decisolve.rules.model.factors import TABLE_DEPTH
from decisolve.rules.model.grids import MAX_POINTS, Grid, Values
from decisolve.rules.model.scoring import Offset
from decisolve.rules.model.thetas import Box, Thetas, grid_of
from decisolve.rules.risk.curve import RiskCurve
from decisolve.rules.risk.quasi_random import sobol
from decisolve.rules.risk.search import MAX_JUMPS, beside_jumps, grid_axes, worst_case, zoom

# So many draws of the data, at up to so many thetas, show where a costly risk is large.
_GLANCE, _MAX_GLANCES = 64, 2**12


def worst_on_range(curve: RiskCurve, offset: Offset, box: Box) -> tuple[Thetas, float]:
    """The theta at which the risk less `offset` is found highest, and that height."""
    risks = lambda thetas: curve(thetas)[0] - offset(thetas)
    given = curve.model.at(grid_of(box, coarse=True))
    if (laws := curve.simplest(given)[0]).n < given.n:
        # On a coarse grid, a test may only seem to read a summary.
        laws = curve.simplest(curve.model.at(grid_of(box)))[0]
    if laws.continuous > 1 or not laws.is_small(MAX_POINTS):
        rough = RiskCurve(curve.scorer, curve.model, curve.policy, rough=True)
        place = _roughly(rough, offset, box, laws.width)
        found = [(place, float(risks(place)[0]))]
        if not rough(place)[1][0]:
            # The loss never varied in the small sample of the search. The full one may see a rare event.
            grid = grid_of(box, coarse=True)
            found += [(grid[[row]], float(risks(grid[[row]])[0])) for row in grid.spread_out(9)]
        return max(found, key=lambda pair: pair[1])
    axes = grid_axes(box, curve.model)
    place, height = worst_case(risks, box, axes)
    if len(axes) == 1 and (actions := _actions_with_jumps(curve, grid_of(box))) is not None:
        edges = box.thetas(beside_jumps(curve.scorer, actions, box, axes[0]))
        if (values := risks(edges)).max() > height:
            return edges[[values.argmax()]], float(values.max())
    return place, height


def _actions_with_jumps(curve: RiskCurve, thetas: Thetas) -> Array | None:
    """The actions that the rule takes at these thetas, if they are few and each makes the risk jump somewhere."""
    if curve.scorer.options is not None or not curve.scorer.loss.has_jumps:
        return None
    laws, policy = curve.simplest(curve.model.at(thetas))
    if laws.continuous or math.prod(factor.count_values(TABLE_DEPTH)[1] for factor in laws.expanded) > MAX_JUMPS:
        return None
    grid = Grid(tuple(Values(factor.values(TABLE_DEPTH)) for factor in laws.expanded))
    return policy(grid.points[grid.probabilities(laws.expanded).any(axis=1)]).distinct()


def _roughly(curve: RiskCurve, offset: Offset, box: Box, width: int) -> Thetas:
    """Climb a costly risk from a coarse grid, and from the best of many glances, for peaks that the grid misses."""
    risks = lambda thetas: curve(thetas)[0] - offset(thetas)
    axes, widths, grid = box.axes(coarse=True), box.upper - box.lower, grid_of(box, coarse=True)
    count = min(_MAX_GLANCES, 2**22 // (_GLANCE * max(width, cost_of(curve.policy) // 16)))
    error = curve(grid[[len(grid) // 2]])[1][0] / 20
    if count < 32 or not widths.any():
        return worst_case(risks, box, axes, error)[0]
    points = box.lower + widths * sobol(len(widths), count := 2 ** int(math.log2(count)))
    glances = _glances(curve, box.thetas(points)) - offset(box.thetas(points))
    points = points[np.argsort(-glances, kind="stable")[:12]]
    values, errors = curve(box.thetas(points))
    best = np.argsort(offset(box.thetas(points)) - values, kind="stable")[:2]
    radii = np.tile(widths / count ** (1 / np.count_nonzero(widths)), (len(best), 1))
    accuracy = max(errors[best[0]] / 4, 1e-9 * abs(values[best[0]]))
    places, heights = zoom(lambda at: risks(box.thetas(at)), axes, points[best], radii, accuracy)
    place, height = worst_case(risks, box, axes, error, known=heights[0])
    return place if height >= heights[0] else box.thetas(places[:1])


def _glances(curve: RiskCurve, thetas: Thetas) -> Array:
    """The mean loss at a few draws of the data for each theta."""
    laws, policy = curve.simplest(curve.model.at(thetas))
    numbers, losses, rows = sobol(laws.width, _GLANCE), curve.scorer.paired(thetas), np.arange(len(thetas))

    def part(at: slice) -> Array:
        points = laws.rows(at).draw(np.broadcast_to(numbers, (len(rows[at]), *numbers.shape)))
        return losses(rows[at], policy(points.reshape(-1, laws.width))).mean(axis=1)

    return np.concatenate(map_blocks(part, len(thetas), numbers.size, parallel=False))

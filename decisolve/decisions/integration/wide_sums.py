"""The best scalar action on a discrete distribution with too many terms to sum, for a loss that is not convex.

The risk has a step or a kink for every term, so no polynomial can stand for it. Instead the ranges of the loss rule out
all but a short stretch of actions. Only the terms that a switch passes within that stretch need nodes of their own.
"""

import numpy as np

from decisolve.arrays import Array
from decisolve.decisions.integration.survey import Survey
from decisolve.decisions.integration.true_risk import TrueRisk
from decisolve.losses.loss import TracedLoss
from decisolve.posteriors.distributions.panels import ORDER
from decisolve.solvers.route import solve
from decisolve.spaces import Region

# A sum is taken term by term if it has no more than these.
MAX_TERMS = 2**18
_CELL_MASS = 2.0**-12
# The first cuts around the action in hand, in units of the stretch that matters.
_FIRST_CUTS = np.r_[-np.inf, np.sinh(np.linspace(-10, 10, 65)) / 32, np.inf]
_BOXES = 128


@np.errstate(all="ignore")
def narrow_down(
    true_risk: TrueRisk, region: Region, reach: Array, action: Array, unit: float, tol: float
) -> tuple[Array, Array, Array]:
    """For one problem with a good `action` (1,) in hand: the best action, its risk, and a bound on every risk."""
    assert isinstance(true_risk.loss, TracedLoss)
    survey, integral = Survey(true_risk, true_risk.loss, reach, _CELL_MASS), true_risk.integral(action)

    def open_boxes(cuts: Array) -> tuple[Array, Array, Array]:
        lo, hi = cuts[:-1], cuts[1:]
        bounds = survey.least(np.zeros(len(lo), dtype=np.intp), lo[:, None], hi[:, None])
        kept = (bounds < integral.value) | ((lo <= action) & (action <= hi))
        return lo[kept], hi[kept], bounds[kept]

    lo, hi, bounds = open_boxes(np.clip(action + unit * _FIRST_CUTS, region.lower, region.upper))
    if np.isfinite(hi[-1] - lo[0]):
        lo, hi, bounds = open_boxes(np.linspace(lo[0], hi[-1], _BOXES + 1))
    mesh = integral.panels[0].within(reach).with_masses_below(1 / 256)
    # Where that leaves too many terms, the best action nearby is still found.
    for half in (np.inf, *(unit * 0.5 ** np.arange(40))):
        start, stop = np.maximum(lo[:1], action - half), np.minimum(hi[-1:], action + half)
        terms = (mesh.right - mesh.left) * survey.passed(start, stop, mesh)
        if terms.sum() <= MAX_TERMS:
            break
        mesh = mesh.cut(*mesh.even_cuts(np.where(terms > MAX_TERMS / 16, 2, 1)))
    else:
        return action, integral.value, np.minimum(bounds.min(), integral.value)
    nodes = true_risk.on_nodes(mesh.cut(*mesh.even_cuts(np.ceil(terms / ORDER).clip(min=1).astype(np.intp))), reach)
    found = solve(nodes, Region.of(region.space, 1, {"lower": start, "upper": stop}), tol)
    risk = true_risk.integral(found.action).value
    mismatch = np.abs(found.risk - risk) + np.abs(nodes.risk(action) - integral.value)
    bound = np.minimum(found.lower_bound - mismatch, bounds[(lo < start) | (hi > stop)].min(initial=np.inf))
    return (found.action, risk, bound) if risk <= integral.value else (action, integral.value, bound)

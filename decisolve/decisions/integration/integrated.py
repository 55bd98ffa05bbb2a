"""The Bayes action and the posterior risk for a block of problems under univariate distributions."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from decisolve.arrays import Array, Params
from decisolve.decisions.integration.by_density import solve_by_density
from decisolve.decisions.integration.divergence import Divergence
from decisolve.decisions.integration.on_nodes import central_actions
from decisolve.decisions.integration.options import best_option, of_option
from decisolve.decisions.integration.refinement import Refinement
from decisolve.decisions.integration.tilting import has_exponentials, tilted
from decisolve.decisions.integration.true_risk import TrueRisk, defined
from decisolve.decisions.integration.wide_sums import MAX_TERMS
from decisolve.errors import DecisionError, Unbounded
from decisolve.losses.analysis.symmetries import period, split_offset
from decisolve.losses.loss import TracedLoss
from decisolve.losses.reading import agrees
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.distributions.mesh import Mesh
from decisolve.posteriors.distributions.panels import ORDER
from decisolve.solvers.solution import Solution
from decisolve.spaces import Finite, Reals, Region, Space

_MAX_NODES = 2**21


def solve_integrated(
    function: Any, distribution: Distribution, params: Params, region: Region, tol: float
) -> tuple[Solution, Array]:
    """The solution of a block of problems, and the estimated error of its risks."""
    for traced in (True, False):
        true_risk = TrueRisk.read(function, region.space, distribution, params, traced)
        results = [
            best_option(part, region.rows(rows))
            if isinstance(region.space, Finite)
            else _best_action(part, region.rows(rows), tol)
            for rows, part in _groups(true_risk)
        ]
        solution = Solution.join([solution for solution, _ in results])
        # A trace that the probes could not tell from the function may still differ where it matters.
        if agrees(true_risk.loss, function, region.space, solution.action[0], true_risk.examples, params):
            break
    if reason := getattr(true_risk.loss, "reason", ""):
        solution = replace(solution, method=f"{solution.method} (the loss is a black box: {reason})")
    return solution, np.concatenate([error for _, error in results])


def integrated_risk(function: Any, distribution: Distribution, params: Params, space: Space, actions: Array) -> Array:
    """The risk of one action a problem."""
    actions = np.broadcast_to(actions, (distribution.size, *space.shape))
    for traced in (True, False):
        true_risk = TrueRisk.read(function, space, distribution, params, traced)
        if agrees(true_risk.loss, function, space, actions[0], true_risk.examples, params):
            break
    risks = np.empty(distribution.size)
    for rows, part in _groups(true_risk):
        # The switches of a list of options differ from one to the next.
        kinds = actions[rows] if isinstance(space, Finite) else np.zeros(len(rows))
        for alike in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
            same, chosen = part.rows(alike), actions[rows[alike]]
            if isinstance(space, Finite):
                same, chosen = of_option(same, int(chosen[0]))
            same = tilted(same, chosen)
            integral = same.integral(chosen)
            if error := Divergence.of(same, chosen, integral).error:
                raise error
            risks[rows[alike]] = defined(integral.value)
    return risks


def _groups(true_risk: TrueRisk) -> Iterator[tuple[Array, TrueRisk]]:
    """Groups of problems, each small enough to hold its finest mesh in memory."""
    mesh = true_risk.mesh
    count = math.ceil(mesh.size * ORDER * (mesh.total(_terms(mesh)).max() + 128) / _MAX_NODES)
    for rows in np.array_split(np.arange(mesh.size), min(mesh.size, count)):
        part = true_risk if len(rows) == mesh.size else true_risk.rows(rows)
        if true_risk.distribution.discrete:
            part = replace(part, mesh=part.mesh.cut(*part.mesh.even_cuts(_terms(part.mesh))))
        yield rows, part


def _terms(mesh: Mesh) -> Array:
    """Into how many pieces to cut each panel of a discrete mesh, so that every value that matters is a node."""
    counts = np.where(mesh.masses > 1e-16, mesh.right - mesh.left, 0.0) * mesh.frame.distribution.discrete
    # A heavy tail, or a very wide bulk, keeps its long panels.
    few = (mesh.total(counts) <= MAX_TERMS)[mesh.owner] | (counts <= 2**10)
    return np.where(few, np.ceil(counts / ORDER), 1).clip(min=1).astype(np.intp)


def _best_action(true_risk: TrueRisk, region: Region, tol: float) -> tuple[Solution, Array]:
    """A constant added to the loss is set aside meanwhile, so that it does not blunt the integration."""
    loss, offset = split_offset(true_risk.loss) if isinstance(true_risk.loss, TracedLoss) else (true_risk.loss, 0.0)
    if isinstance(loss, TracedLoss) and isinstance(region.space, Reals) and not (loss.shape or region.constrained):
        region = region.one_period(true_risk.mesh.frame.center, period(loss))
    true_risk = replace(true_risk, loss=loss)
    found, error = solve_by_density(true_risk, region) or _tilting_if_needed(true_risk, region, tol)
    risk = found.risk + offset
    return replace(found, risk=risk, lower_bound=risk - (found.risk - found.lower_bound)), error


def _tilting_if_needed(true_risk: TrueRisk, region: Region, tol: float) -> tuple[Solution, Array]:
    """Solve; and again under a carrier, if an exponential in the loss took the risk out of float64's range."""
    try:
        found, error = Refinement(true_risk, region, tol).run()
        actions = found.action
        if (other := tilted(true_risk, actions)) is true_risk:
            return found, error
    except DecisionError:
        other = true_risk
        if has_exponentials(true_risk):
            with contextlib.suppress(DecisionError):
                other = tilted(true_risk, actions := central_actions(true_risk, region))
        if other is true_risk:
            raise
    try:
        return Refinement(other, region, tol).run()
    except Unbounded as refusal:
        # A solver cannot tell a loss that overflows at every action from one that is infinite.
        raise Divergence.of(other, actions, other.integral(actions)).error or refusal from None

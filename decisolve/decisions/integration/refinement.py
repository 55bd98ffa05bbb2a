"""The outer loop for numeric actions under a distribution: the solvers work on its nodes, and this refines them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.decisions.integration.polish import Landscape, polish, polish_constrained
from decisolve.decisions.integration.rivals import SAFETY, RivalSearch
from decisolve.decisions.integration.true_risk import DIVERGES, TrueRisk, defined, reach_of
from decisolve.errors import DecisionError, Unbounded
from decisolve.posteriors.distributions.mesh import Mesh
from decisolve.posteriors.distributions.quadrature import Integral
from decisolve.solvers.objective import Objective
from decisolve.solvers.route import solve
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Region

_MAX_ROUNDS = 12
_NUDGES = 10.0 ** np.arange(-10, 1)


class Refinement:
    """Solve on nodes, integrate at the answer, and carry the action and its bound over to the integrated risk.

    - Where nodes and integral agree, as for a smooth convex loss or a short sum, that is all.
    - Otherwise the action is polished on the integrated risk.
    - A convex risk is least where its slope is 0, so nodes that are right at that one action prove it.
    - Any other traced loss in a few dimensions gets a search for rival optima.
    """

    def __init__(self, true_risk: TrueRisk, region: Region, tol: float) -> None:
        self.true_risk, self.region, self.tol = true_risk, region, tol
        loss, mesh, space = true_risk.loss, true_risk.mesh, region.space
        self.reach = reach_of(mesh, mesh.masses)
        self.discrete, self.whole = true_risk.distribution.discrete, isinstance(space, Integers)
        # Whole actions are compared with their neighbours, at which nodes must be right too, as they are in a sum.
        local = not self.whole or (self.discrete and not space.shape)
        self.convex = local and true_risk.on_nodes(mesh, self.reach).is_convex(region)
        self.small = not self.discrete and not region.constrained and math.prod(space.shape) <= 3
        self.rough = loss.has_kinks or not loss.traced
        self.has_rivals = self.small and loss.traced and not self.convex
        # Polishing makes up for coarse nodes, and no search need be more exact than the nodes are.
        panels = 1 if self.convex and self.small else 128 if loss.has_kinks and not self.small else 32
        self.first_tol = 1e-2 if self.has_rivals and loss.has_jumps else tol / 4
        self.mesh = mesh.with_masses_below(1 / panels)

    def run(self) -> tuple[Solution, Array]:
        """The solution, and the estimated error of its risks."""
        nodes, first, integral = self._first_solution()
        self._refuse_retreat(nodes, first)
        spread, each = _spread(integral, first), np.arange(len(first.risk))
        landscape = Landscape(self.true_risk, self.region, spread + 1e-300, self._noise(integral, spread) + 1e-300)
        actions: Array
        actions, risks = first.action.reshape(len(each), -1).copy(), integral.value.copy()
        mismatch = np.abs(first.risk - integral.value)
        summed = not (self.mesh.divisible & (self.mesh.masses > 1e-11)).any()
        agree = (mismatch <= 1e-12 * spread + landscape.noise).all() and (summed or not self.rough)
        method, bound = first.method + ", on quadrature nodes", first.lower_bound - SAFETY * mismatch
        if self.has_rivals:
            actions, risks, steps = polish(landscape, each, actions, risks)
            bound = RivalSearch(landscape, nodes, actions, risks, steps, self.tol).run(first)
        elif agree:
            bound = first.lower_bound - mismatch
        elif self.small:
            actions, risks, _ = polish(landscape, each, actions, risks)
            bound = self._settle(landscape, actions, risks) if self.convex else bound
        elif self.convex or self.discrete:
            bound = np.minimum(self._settle(landscape, actions, risks), np.inf if self.convex else bound)
        elif not self.whole:
            actions, risks = polish_constrained(landscape, self.region, actions, risks)
        gap, actions = np.maximum(risks - bound, 0.0), actions.reshape(first.action.shape)
        if (actions != first.action).any():
            integral, method = self.true_risk.integral(actions), method + ", polished on the integrated risk"
        return Solution(actions, integral.value, integral.value - gap, _spread(integral, first), method), integral.error

    def _first_solution(self) -> tuple[Objective, Solution, Integral]:
        """Solve on nodes that reach as far into the tails as the loss at the answer turns out to matter."""
        diverged = False
        for turn in range(4):
            nodes = self.true_risk.on_nodes(self.mesh, self.reach)
            try:
                solution = solve(nodes, self.region, self.first_tol)
            except DecisionError:
                if diverged:
                    raise Unbounded(DIVERGES) from None
                raise
            integral = self.true_risk.integral(solution.action)
            diverged = bool(integral.diverges.any())
            with np.errstate(all="ignore"):
                if not self._reach_further(solution, integral, fully=turn >= 2):
                    break
        if (
            diverged
            or self.true_risk.outgrows_tails(solution.action).any()
            or self._rests_on_last_node(nodes, solution)
        ):
            raise Unbounded(DIVERGES)
        if not np.isfinite(defined(integral.value)).all():
            solution = self._off_the_barrier(solution, integral)
            integral = self.true_risk.integral(solution.action)
        return nodes, solution, integral

    def _reach_further(self, solution: Solution, integral: Integral, fully: bool) -> bool:
        """Widen the reach if the tails beyond it add to the risk, and say whether that was so."""
        finite = np.isfinite(integral.value)
        if finite.all() and (np.abs(solution.risk - integral.value) <= 1e-12 * integral.spread).all():
            return False
        mesh, values = integral.panels
        amounts = (mesh.weights * np.abs(values - np.where(finite, integral.value, 0.0)[mesh.owner, None])).sum(axis=1)
        needed = reach_of(mesh, amounts, 1e-11)
        short = ~finite | (needed[:, 0] < self.reach[:, 0]) | (needed[:, 1] > self.reach[:, 1])
        if not (short & np.isfinite(self.reach).any(axis=1)).any():
            return False
        wider = np.where((~finite | (short & fully))[:, None], [-np.inf, np.inf], reach_of(mesh, amounts))
        self.reach = np.c_[np.minimum(self.reach[:, 0], wider[:, 0]), np.maximum(self.reach[:, 1], wider[:, 1])]
        if self.convex and not self.rough and finite.all():
            self.mesh = mesh
        return True

    def _rests_on_last_node(self, nodes: Objective, solution: Solution) -> bool:
        """Whether an action escapes a divergent risk only because the nodes stop somewhere."""
        mesh, distribution = self.true_risk.mesh, self.mesh.frame.distribution
        losses = self.true_risk.losses(solution.action, mesh.owner, mesh.nodes)
        overflows = mesh.total((~np.isfinite(losses) & (mesh.weights > 0)).sum(axis=1)) > 0
        endless = (np.isinf(self.reach) | overflows[:, None]) & np.isinf(np.c_[distribution.lower, distribution.upper])
        if not endless.any() or nodes.weights is None:
            return False
        # Two nodes go at each end, as the last may have a twin across the edge of its panel.
        passed = np.cumsum(nodes.weights > 0, axis=1)
        dropped = (endless[:, :1] & (passed <= 2)) | (endless[:, 1:] & (passed > passed[:, -1:] - 2))
        weights = np.where(dropped, 0.0, nodes.weights)
        shorter = solve(replace(nodes, weights=weights), self.region, self.first_tol)
        return bool(
            (endless.any(axis=1) & ~(nodes.risk(shorter.action) <= solution.risk + 0.1 * solution.spread)).any()
        )

    def _off_the_barrier(self, solution: Solution, integral: Integral) -> Solution:
        """An action that just avoids an infinite loss at every node may meet one between them, or past the last."""
        size, space = len(solution.risk), self.region.space
        (rows,) = np.nonzero(~np.isfinite(integral.value))
        units = np.eye(math.prod(space.shape))
        moves = np.concatenate([k * np.vstack([units, -units, [units.sum(0)], [-units.sum(0)]]) for k in _NUDGES])
        landscape = Landscape(self.true_risk, self.region, np.ones(size), np.ones(size))
        actions, span = solution.action.reshape(size, -1).copy(), self.mesh.frame.span[rows, None, None]
        points = landscape.allowed(rows, actions[rows, None] + span * moves)
        risks = landscape(rows, points) if self.small else np.full(points.shape[:2], np.inf)
        # Where the support is endless, only underflow lets a barrier at its edge be passed.
        endless = self._far_losses(rows, actions[rows], actions[rows]) == np.inf
        if np.isinf(risks.min(axis=1)).any() or endless.any():
            raise Unbounded(
                "No action was found with a finite expected loss: the loss is infinite within the posterior's "
                "support. Use a large finite penalty, or a posterior with bounds."
            )
        actions[rows] = points[np.arange(len(rows)), risks.argmin(axis=1)]
        return replace(solution, action=actions.reshape(solution.action.shape))

    def _refuse_retreat(self, nodes: Objective, first: Solution) -> None:
        """Nodes have a last one, so an action can leave them all behind. It cannot leave an endless tail behind."""
        if self.region.space.shape or self.region.constrained or not self.rough:
            return
        frame = self.mesh.frame
        stride = 1e3 * np.ceil(np.abs(first.action - frame.center) + frame.span)
        for sign, bound in ((-1, self.region.lower), (1, self.region.upper)):
            (rows,) = np.nonzero(np.isinf(bound) & np.isinf(frame.distribution.upper - frame.distribution.lower))
            further = (first.action + sign * stride)[rows]
            no_worse: Any = (
                nodes.rows(rows).risk(further) <= (first.risk + 1e-14 * np.abs(first.risk))[rows] if len(rows) else []
            )
            if not np.any(no_worse):
                continue
            rows, further = rows[no_worse], further[no_worse]
            here, beyond = (
                self._far_losses(rows, further, actions) for actions in (further, further + 1e6 * sign * stride[rows])
            )
            if (beyond < here).any() and not (beyond > here).any():
                raise Unbounded(
                    "The risk keeps falling as the action follows the posterior's tail, so no action is best. "
                    "Bound the actions, or add a cost for going too far."
                )

    def _far_losses(self, rows: Array, passed: Array, actions: Array) -> Array:
        """The losses (r, 2) of `actions` at states far beyond the actions `passed`; NaN in a tail that ends."""
        part = self.true_risk.rows(rows)
        frame, sizes = part.mesh.frame, np.abs(passed).reshape(len(rows), -1).max(axis=1)
        far = 1e3 * np.ceil(sizes + np.abs(frame.center) + frame.span)[:, None] * [-1, 1]
        endless = np.isinf(np.c_[frame.distribution.lower, frame.distribution.upper])
        points = np.where(endless, np.clip(far, -1e18, 1e18) if self.discrete else far, frame.center[:, None])
        losses = part.losses(actions.reshape((-1, *self.region.space.shape)), np.arange(len(rows)), points)
        return np.where(endless, losses, np.nan)

    def _settle(self, landscape: Landscape, actions: Array, risks: Array) -> Array:
        """Solve again on nodes graded around the switches of the best actions, which are improved in place."""
        bound, rows = np.full(len(risks), -np.inf), np.arange(len(risks))
        shape = (-1, *self.region.space.shape)
        for _ in range(_MAX_ROUNDS):
            part, best = self.true_risk.rows(rows), actions[rows].reshape(shape)
            mesh = replace(part, mesh=self.mesh.rows(rows)).integral(best).panels[0]
            nodes = part.on_nodes(_graded(part, mesh, best, 2 if self.small else 10), self.reach[rows])
            solution = solve(nodes, self.region.rows(rows), self.tol / 4)
            on_nodes = nodes.risk(best)
            bound[rows] = solution.lower_bound + risks[rows] - on_nodes
            gains = on_nodes - solution.risk > landscape.noise[rows] + 1e-13 * landscape.spread[rows]
            tried = gains | (not self.small)
            rows, found, gains = rows[tried], solution.action.reshape(len(best), -1)[tried], gains[tried]
            if not len(rows):
                break
            values = landscape(rows, found[:, None])[:, 0]
            if self.small:
                found, values, _ = polish(landscape, rows, found, values)
            better = values <= risks[rows] + landscape.noise[rows]
            gains &= values < risks[rows]
            actions[rows[better]], risks[rows[better]] = found[better], values[better]
            rows = rows[gains]
            if not len(rows):
                break
        return bound

    def _noise(self, integral: Integral, spread: Array) -> Array:
        """How much rounding, and the search for a black box's switches, make the integrated risk jitter."""
        frame = self.true_risk.mesh.frame
        share = np.spacing(np.abs(frame.center)) / frame.span + (2e-15 if self.true_risk.loss.traced else 1e-11)
        return 2e-15 * np.abs(integral.value) + np.maximum(
            share * spread, np.where(integral.error > 1e-9 * spread, integral.error / 100, 0)
        )


def _spread(integral: Integral, on_nodes: Solution) -> Array:
    """The spread of the loss. A loss that is the same at every state and nearby action has only its rounding."""
    size = np.abs(integral.value)
    return np.where(integral.spread > 1e-14 * size, integral.spread, np.fmax(on_nodes.spread, 1e-8 * size))


def _graded(true_risk: TrueRisk, mesh: Mesh, actions: Array, depth: int) -> Mesh:
    """Cut the panels on both sides of each switch ever finer towards it."""
    signs = np.sign(true_risk.switches(actions, mesh.owner, mesh.nodes[:, [0, -1]]))
    (before,) = np.nonzero((signs[:, :-1, 1] != signs[:, 1:, 0]).any(axis=0) & (np.diff(mesh.owner) == 0))
    shares = 4.0 ** -np.arange(1, depth + 1)
    panels = np.repeat(np.r_[before, before + 1], depth)
    shares = np.r_[np.tile(1 - shares, len(before)), np.tile(shares, len(before))]
    wanted = mesh.divisible[panels] & (mesh.masses[panels] > 1e-30)
    return mesh.cut(panels[wanted], mesh.inside(panels[wanted], shares[wanted]))

"""The outer loop for numeric actions under a distribution: the solvers work on its nodes, and this refines them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from decisolve.arrays import Array
from decisolve.decisions.polish import Landscape, polish
from decisolve.decisions.rivals import SAFETY, RivalSearch
from decisolve.decisions.true_risk import DIVERGES, TrueRisk, defined, reach_of
from decisolve.errors import DecisionError, Unbounded
from decisolve.posteriors.mesh import Mesh
from decisolve.posteriors.quadrature import Integral
from decisolve.solvers.objective import Objective
from decisolve.solvers.route import solve
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Region

_MOST_ROUNDS = 12


class Refinement:
    """Solve on nodes, integrate at the answer, and lay better nodes around it, until the two agree."""

    def __init__(self, true_risk: TrueRisk, region: Region, tol: float) -> None:
        self.true_risk, self.region, self.tol = true_risk, region, tol
        loss, mesh, space = true_risk.loss, true_risk.mesh, region.space
        self.reach = reach_of(mesh, mesh.masses)
        discrete = true_risk.distribution.discrete
        # A convex risk is least where its slope is 0, so nodes that are right at that one action prove it.
        self.convex = (
            loss.traced and not isinstance(space, Integers) and true_risk.on_nodes(mesh, self.reach).is_convex(region)
        )
        self.polishes = not discrete and not region.constrained and math.prod(space.shape) <= 3
        self.rough = loss.has_kinks or not loss.traced
        panels = 1 if self.convex and self.polishes else 128 if loss.traced and self.rough else 16
        self.mesh = mesh.with_masses_below(1 / panels)

    def run(self) -> tuple[Solution, Array]:
        """The solution, and the estimated error of its risks."""
        nodes, first, integral = self._first_solution()
        size, shape = len(first.risk), first.action.shape
        spread = np.where(integral.spread > 1e-14 * np.abs(integral.value), integral.spread, first.spread)
        spread = np.where((spread > 0) & (spread < np.inf), spread, np.abs(integral.value) + 1e-300)
        noise = self._noise(integral, spread)
        actions, risks = first.action.reshape(size, -1).copy(), integral.value.copy()
        mismatch = np.abs(first.risk - integral.value)
        agree = (mismatch <= 1e-12 * spread + noise) & (not self.rough or not self._summarises())
        steps, method = np.ones_like(actions), first.method + ", on quadrature nodes"
        landscape = Landscape(self.true_risk, self.region, spread, noise)
        if self.polishes and not (self.convex and agree.all()):
            actions, risks, steps = polish(landscape, np.arange(size), actions, risks)
            method += ", polished on the integrated risk"
        if self.polishes and not self.convex and self.true_risk.loss.traced:
            bound = RivalSearch(landscape, nodes, actions, risks, steps, self.tol).run(first)
        elif agree.all() or (self.polishes and not self.convex):
            bound = first.lower_bound - mismatch
        else:
            bound, first_error = self._settle(landscape, actions, risks), SAFETY * mismatch
            bound = bound if self.convex else np.minimum(bound, risks) - first_error
        actions = actions.reshape(shape)
        if (actions != first.action).any():
            integral = self.true_risk.integral(actions)
            spread = np.where(integral.spread > 1e-14 * np.abs(integral.value), integral.spread, first.spread)
        return Solution(actions, integral.value, np.minimum(bound, integral.value), spread, method), integral.error

    def _first_solution(self) -> tuple[Objective, Solution, Integral]:
        """Solve on nodes that reach as far into the tails as the loss at the answer turns out to matter."""
        diverged = False
        for turn in range(4):
            nodes = self.true_risk.on_nodes(self.mesh, self.reach)
            try:
                solution = solve(nodes, self.region, self.tol / 4)
            except DecisionError:
                if diverged:
                    raise Unbounded(DIVERGES) from None
                raise
            integral = self.true_risk.integral(solution.action)
            if turn == 0:
                first_spread = integral.spread
            diverged, finite = bool(integral.diverges.any()), np.isfinite(integral.value)
            with np.errstate(all="ignore"):
                missed = ~(np.abs(solution.risk - integral.value) <= 1e-12 * integral.spread)
                if not missed.any():
                    break
                mesh, values = integral.panels
                amounts = (mesh.weights * np.abs(values - np.where(finite, integral.value, 0.0)[mesh.owner, None])).sum(
                    axis=1
                )
                needed = reach_of(mesh, amounts, 1e-11)
            short = ~finite | (needed[:, 0] < self.reach[:, 0]) | (needed[:, 1] > self.reach[:, 1])
            short &= np.isfinite(self.reach).any(axis=1)
            if not short.any():
                break
            with np.errstate(all="ignore"):
                wider = np.where(finite[:, None] & (turn < 2), reach_of(mesh, amounts), [-np.inf, np.inf])
            self.reach = np.c_[np.minimum(self.reach[:, 0], wider[:, 0]), np.maximum(self.reach[:, 1], wider[:, 1])]
            if self.convex and not self.rough and finite.all():
                self.mesh = mesh
        if diverged:
            raise Unbounded(DIVERGES)
        if not np.isfinite(defined(integral.value)).all():
            raise Unbounded(
                "No action was found with a finite expected loss: the loss is infinite within the posterior's support."
            )
        if (np.isinf(self.reach).all(axis=1) & (integral.spread < 1e-100 * first_spread)).any():
            raise Unbounded(
                "The risk keeps falling as the action follows the posterior's tail, so no action is best. "
                "Bound the actions, or add a cost for going too far."
            )
        return nodes, solution, integral

    def _settle(self, landscape: Landscape, actions: Array, risks: Array) -> Array:
        """Solve again on nodes graded around the switches of the best actions, which are improved in place."""
        bound, rows = np.full(len(risks), -np.inf), np.arange(len(risks))
        shape = (-1, *self.region.space.shape)
        for _ in range(_MOST_ROUNDS):
            part, best = self.true_risk.rows(rows), actions[rows].reshape(shape)
            mesh = replace(part, mesh=self.mesh.rows(rows)).integral(best).panels[0]
            nodes = part.on_nodes(_graded(part, mesh, best, 2 if self.polishes else 10), self.reach[rows])
            solution = solve(nodes, self.region.rows(rows), self.tol / 4)
            on_nodes = nodes.risk(best)
            bound[rows] = solution.lower_bound + risks[rows] - on_nodes
            gains = on_nodes - solution.risk > landscape.noise[rows] + 1e-13 * landscape.spread[rows]
            tried = gains | (not self.polishes)
            rows, found, gains = rows[tried], solution.action.reshape(len(best), -1)[tried], gains[tried]
            if not len(rows):
                break
            values = landscape(rows, found[:, None])[:, 0]
            if self.polishes:
                found, values, _ = polish(landscape, rows, found, values)
            better = values <= risks[rows] + landscape.noise[rows]
            gains &= values < risks[rows]
            actions[rows[better]], risks[rows[better]] = found[better], values[better]
            rows = rows[gains]
            if not len(rows):
                break
        return bound

    def _summarises(self) -> bool:
        """Whether some node within reach stands for more than its own value."""
        mesh = self.mesh
        return bool((mesh.divisible & (mesh.masses > 1e-11)).any())

    def _noise(self, integral: Integral, spread: Array) -> Array:
        """How much rounding, and the search for a black box's switches, make the integrated risk jitter."""
        frame = self.true_risk.mesh.frame
        share = np.spacing(np.abs(frame.center)) / frame.span + (2e-15 if self.true_risk.loss.traced else 1e-11)
        return 2e-15 * np.abs(integral.value) + np.maximum(
            share * spread, np.where(integral.error > 1e-9 * spread, integral.error / 100, 0)
        )


def _graded(true_risk: TrueRisk, mesh: Mesh, actions: Array, depth: int) -> Mesh:
    """Cut the panels on both sides of each switch ever finer towards it."""
    signs = np.sign(true_risk.switches(actions, mesh.owner, mesh.nodes[:, [0, -1]]))
    (before,) = np.nonzero((signs[:, :-1, 1] != signs[:, 1:, 0]).any(axis=0) & (np.diff(mesh.owner) == 0))
    shares = 4.0 ** -np.arange(1, depth + 1)
    panels = np.repeat(np.r_[before, before + 1], depth)
    shares = np.r_[np.tile(1 - shares, len(before)), np.tile(shares, len(before))]
    wanted = mesh.divisible[panels] & (mesh.masses[panels] > 1e-30)
    return mesh.cut(panels[wanted], mesh.inside(panels[wanted], shares[wanted]))

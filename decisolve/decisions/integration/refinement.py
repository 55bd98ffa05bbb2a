"""The outer loop for numeric actions under a distribution: the solvers work on its nodes, and this refines them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.decisions.integration.divergence import Divergence, lone_finite_action
from decisolve.decisions.integration.landscape import MAX_DIMENSIONS, Landscape
from decisolve.decisions.integration.level_intervals import best_intervals
from decisolve.decisions.integration.polish import least_neighbour, polish
from decisolve.decisions.integration.rivals import RivalSearch
from decisolve.decisions.integration.tilting import TiltedRisk
from decisolve.decisions.integration.true_risk import TrueRisk, defined, reach_of
from decisolve.errors import DecisionError, Unbounded
from decisolve.posteriors.distributions.mesh import Mesh
from decisolve.posteriors.distributions.quadrature import Integral
from decisolve.solvers.interval_scan import read_charges
from decisolve.solvers.objective import Objective
from decisolve.solvers.route import solve
from decisolve.solvers.solution import Solution
from decisolve.spaces import Integers, Intervals, Region

_MAX_ROUNDS = 12
# A bound on nodes is lowered by this many times their error at its action.
_SAFETY = 3.0
_NUDGES = 10.0 ** np.arange(-10, 1)
_FOLLOWS = (
    "The risk keeps falling as the action follows the posterior's tail, so no action is best. "
    "Bound the actions, or add a cost for going too far."
)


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
        self.reach, self.searched = reach_of(mesh, mesh.masses), False
        self._last: tuple[Array, Integral] | None = None
        self.discrete, self.whole = true_risk.distribution.discrete, isinstance(space, Integers)
        # Among whole numbers, only on a line is an action that beats its neighbours the best.
        local = not self.whole or not (space.shape or region.constrained)
        self.convex = local and true_risk.on_nodes(mesh, self.reach).is_convex(region)
        few = not self.discrete and math.prod(space.shape) <= MAX_DIMENSIONS
        self.small = few and not region.constrained
        self.rough = loss.has_kinks or not loss.traced
        self.has_rivals = few and loss.traced and not self.convex and not isinstance(true_risk, TiltedRisk)
        # Polishing makes up for coarse nodes, and no search need be more exact than the nodes are.
        panels = (
            1 if self.convex and self.small else 128 if loss.has_kinks and not (self.small or self.has_rivals) else 32
        )
        self.thin = self.has_rivals and self.rough
        self.first_tol = 0.1 if self.thin else tol / 4
        self.mesh = mesh.with_masses_below(1 / panels)

    def run(self) -> tuple[Solution, Array]:
        """The solution, and the estimated error of its risks."""
        if found := self._by_level():
            return found
        nodes, first, integral = self._first_solution()
        divergence = Divergence.of(self.true_risk, first.action, integral)
        if divergence.error:
            return self._despite(divergence, first, integral)
        self._refuse_last_node(nodes, first)
        if not np.isfinite(defined(integral.value)).all():
            first = self._off_the_barrier(first, integral)
            integral = self._integral(first.action)
        self._refuse_retreat(nodes, first)
        actions, risks, bound = self._carried_over(first, integral)
        method = first.method + ", on quadrature nodes"
        if self.searched:
            method = "branch and bound on the integrated risk"
        elif (actions != first.action).any():
            method += ", polished on the integrated risk"
        integral, gap = self._integral(actions), np.maximum(risks - bound, 0.0)
        return Solution(actions, integral.value, integral.value - gap, _spread(integral, first), method), integral.error

    def _carried_over(self, first: Solution, integral: Integral) -> tuple[Array, Array, Array]:
        """The best actions, their risks and the lower bounds, given those on nodes."""
        spread, each = _spread(integral, first), np.arange(len(first.risk))
        landscape = Landscape(self.true_risk, self.region, spread + 1e-300, self._noise(integral, spread) + 1e-300)
        actions, risks = first.action.reshape(len(each), -1).copy(), integral.value.copy()
        mismatch = np.abs(first.risk - integral.value)
        summed = not (self.mesh.divisible & (self.mesh.masses > 1e-11)).any()
        if (mismatch <= 1e-12 * spread + landscape.noise).all() and (summed or not self.rough):
            return first.action, risks, first.lower_bound - mismatch
        bound = first.lower_bound - _SAFETY * mismatch
        if self.discrete or (self.convex and not self.small):
            bound = np.minimum(self._settle(landscape, actions, risks), np.inf if self.convex else bound)
        else:
            actions, risks, units = polish(landscape, each, actions, risks)
            if self.has_rivals:
                landscape.spread = _spread(self._integral(actions.reshape(first.action.shape)), first) + 1e-300
                bound, self.searched = RivalSearch(landscape, self.reach, actions, risks, units, self.tol).run(), True
            elif self.convex and self.whole:
                bound = np.where(least_neighbour(landscape, each, actions) >= risks, risks, -np.inf)
            elif self.convex:
                bound = self._settle(landscape, actions, risks)
        return actions.reshape(first.action.shape), risks, bound

    def _integral(self, actions: Array) -> Integral:
        """The integral at one action a problem. The last is kept, as it is often the answer's."""
        if self._last is None or not np.array_equal(self._last[0], actions):
            self._last = actions.copy(), self.true_risk.integral(actions)
        return self._last[1]

    def _by_level(self) -> tuple[Solution, Array] | None:
        """The exact answer, if the loss only charges an interval for a miss and for its width."""
        if not (isinstance(self.region.space, Intervals) and self.has_rivals):
            return None
        nodes = self.true_risk.on_nodes(self.true_risk.mesh, self.reach)
        charges = read_charges(nodes)
        if charges is None or (charges.below != charges.above).any() or not (np.array(charges) > 0).all():
            return None
        actions = best_intervals(self.true_risk.distribution, charges.width / charges.below, self.region)
        integral = self._integral(actions)
        spread = np.where(
            actions[:, 0] < actions[:, 1], np.maximum(integral.spread, 1e-8 * charges.below), charges.below
        )
        method = "compared the intervals whose ends are at the density's level"
        return Solution(actions, integral.value, integral.value, spread, method), integral.error

    def _first_solution(self) -> tuple[Objective, Solution, Integral]:
        """Solve on nodes that reach as far into the tails as the loss at the answer turns out to matter."""
        nodes = self.true_risk.on_nodes(self.mesh, self.reach, thin=self.thin)
        solution = solve(nodes, self.region, self.first_tol)
        integral = self._integral(solution.action)
        for turn in range(3):
            with np.errstate(all="ignore"):
                if not self._reach_further(solution, integral, fully=turn == 2):
                    break
            nodes = self.true_risk.on_nodes(self.mesh, self.reach, thin=self.thin)
            try:
                solution = solve(nodes, self.region, self.first_tol)
            except DecisionError:
                if not integral.diverges.any():
                    raise
                break
            integral = self._integral(solution.action)
        return nodes, solution, integral

    def _despite(self, divergence: Divergence, first: Solution, integral: Integral) -> tuple[Solution, Array]:
        """Solve although the risk diverges at the best action on nodes: it may be finite at one special action."""
        rows, others = np.flatnonzero(divergence.fails), np.flatnonzero(~divergence.fails)
        part, region = self.true_risk.rows(rows), self.region.rows(rows)
        special = lone_finite_action(part, region, first.action[rows], integral.pole[rows], self.convex)
        if special is None:
            assert divergence.error is not None
            raise self._explained(divergence.error)
        found = [special]
        if len(others):
            found.append(Refinement(self.true_risk.rows(others), self.region.rows(others), self.tol).run())
        solutions, errors = zip(*found)
        order = np.argsort(np.r_[rows, others])
        return Solution.join(list(solutions)).rows(order), np.concatenate(errors)[order]

    def _explained(self, error: DecisionError) -> DecisionError:
        """A tail may drag the action so far that it hides the cause, which then shows at an action fit for the bulk."""
        mesh = self.true_risk.mesh
        central = solve(self.true_risk.on_nodes(mesh, reach_of(mesh, mesh.masses, 0.1)), self.region, 1e-2).action
        cause = Divergence.of(self.true_risk, central, self._integral(central)).error
        return cause if isinstance(cause, Unbounded) else error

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

    def _refuse_last_node(self, nodes: Objective, solution: Solution) -> None:
        """An action may escape a divergent risk only because the nodes stop somewhere."""
        mesh, distribution = self.true_risk.mesh, self.mesh.frame.distribution
        losses = self.true_risk.losses(solution.action, mesh.owner, mesh.nodes)
        overflows = mesh.total((~np.isfinite(losses) & (mesh.weights > 0)).sum(axis=1)) > 0
        endless = (np.isinf(self.reach) | overflows[:, None]) & np.isinf(np.c_[distribution.lower, distribution.upper])
        if not endless.any() or nodes.weights is None:
            return
        # Two nodes go at each end, as the last may have a twin across the edge of its panel.
        passed = np.cumsum(nodes.weights > 0, axis=1)
        dropped = (endless[:, :1] & (passed <= 2)) | (endless[:, 1:] & (passed > passed[:, -1:] - 2))
        weights = np.where(dropped, 0.0, nodes.weights)
        shorter = solve(replace(nodes, weights=weights), self.region, self.first_tol)
        if (endless.any(axis=1) & ~(nodes.risk(shorter.action) <= solution.risk + 0.1 * solution.spread)).any():
            raise self._explained(Unbounded(_FOLLOWS))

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
                raise Unbounded(_FOLLOWS)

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
            if len(rows) == len(risks) and self.mesh is self.true_risk.mesh:
                mesh = self._integral(best).panels[0]
            else:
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

"""The rules that the solvers produce: Bayes rules, solved wherever they are asked, and tables of choices."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import map_blocks
from decisolve.decisions.integration.integrated import solve_integrated
from decisolve.decisions.integration.true_risk import TrueRisk, defined
from decisolve.errors import DecisionError, Unbounded
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.rules.bayes.priors import Atoms, Continuous, Impossible, Prior
from decisolve.rules.model.choices import Choice, Policy
from decisolve.rules.model.grids import Grid
from decisolve.rules.model.sampling import Laws, Model
from decisolve.rules.model.scoring import Scorer, best_option, weighted
from decisolve.rules.model.summaries import without_summary
from decisolve.solvers.solution import Solution
from decisolve.spaces import Region

# What one integrated posterior costs, counted in atoms.
_INTEGRAL_COST = 2**12
_INTEGRAL_TOL = 1e-9
# The sizes and spans of the quadratures of a prior: a quick one, a fine one, and one for surprising data.
_QUADRATURES, _QUADRATURE_TOL = ((257, 9.5), (1281, 13.0), (1025, 30.0)), 1e-9
# Where the risk is sampled, a quadrature need only do this well.
ROUGH_TOL = 1e-2
# What a search of a black box costs. Its actions are also noisy, which no integral should try to resolve.
SEARCH_COST = 2**17


@dataclass(frozen=True)
class BayesOnAtoms:
    """The Bayes rule for `prior`. At data that it rules out, the rule is that for `reserve`, if there is one."""

    scorer: Scorer
    model: Model
    prior: Atoms
    reserve: BayesOnAtoms | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "laws"}

    @cached_property
    def laws(self) -> Laws:
        """The laws of the data at the prior's thetas."""
        return self.model.at(self.prior.thetas)

    @property
    def cost(self) -> int:
        """The work for one data point."""
        return len(self.prior.thetas) + _search_cost(self.scorer)

    def __call__(self, points: Array) -> Choice:
        likelihoods = self.laws.likelihoods(points)

        def part(rows: slice) -> Choice:
            posteriors, possible = self.prior.update(likelihoods(rows))
            choice = Choice.pure(self.scorer.best(self.prior.thetas, posteriors).action)
            if possible.all():
                return choice
            if self.reserve is None:
                raise Impossible(points[rows][~possible][0])
            return choice.replaced(~possible, self.reserve(points[rows][~possible]))

        return Choice.join(map_blocks(part, len(points), self.laws.size * self.laws.n, parallel=False))

    def solve(self, points: Array) -> Solution:
        """The Bayes action and its risk at each point. Impossible data leave the prior as it was."""

        def part(rows: slice) -> Solution:
            return self.scorer.best(self.prior.thetas, self.prior.posteriors(self.laws, points[rows])[0])

        return Solution.join(map_blocks(part, len(points), self.laws.size * self.laws.n, parallel=False))

    def least_risks(self, points: Array) -> Choice:
        """The posterior risk of the Bayes action at each point, held as an action so that it can be integrated."""
        return Choice.pure(self.solve(points).risk)


@dataclass(frozen=True)
class BayesOnDensity:
    """The Bayes rule for a prior with a density.

    Posteriors share a fixed quadrature wherever that is seen to be exact, or near enough for a `rough` rule, which
    is only sampled. Each of the others is integrated adaptively.
    """

    scorer: Scorer
    model: Model
    prior: Continuous
    reach: Array
    rough: bool = False
    _quadratures: dict[int, tuple[BayesOnAtoms, Array]] = field(default_factory=dict, compare=False)

    def quadrature(self, level: int) -> tuple[BayesOnAtoms, Array]:
        """The Bayes rule for one of the stand-ins for the prior, and the factors that check it."""
        if level not in self._quadratures:
            atoms, ratios = self.prior.quadrature(self.reach, *_QUADRATURES[level])
            self._quadratures[level] = BayesOnAtoms(self.scorer, self.model, atoms), ratios
        return self._quadratures[level]

    @property
    def cost(self) -> int:
        """The work for one data point."""
        return _INTEGRAL_COST + _search_cost(self.scorer)

    def __call__(self, points: Array) -> Choice:
        actions, left = np.empty((len(points), *self.scorer.space.shape)), np.arange(len(points))
        tol, levels = (ROUGH_TOL, [1]) if self.rough else (_QUADRATURE_TOL, [0, 1, 2])
        for level in levels if self.rough or self.scorer.is_smooth_and_convex() else ():
            # Whatever goes wrong on fixed nodes, such as a loss that overflows in a tail, is for the integrals.
            with contextlib.suppress(DecisionError):
                actions[left], exact = on_quadrature(*self.quadrature(level), points[left], tol)
                left = left[~exact]
            if not len(left):
                return Choice.pure(actions)
        actions[left] = self._integrated(points[left])
        return Choice.pure(actions)

    def _integrated(self, points: Array) -> Array:
        def part(rows: slice) -> Array:
            return self._best(self.prior.posteriors(self.model, self.reach, points[rows]))

        return np.concatenate(map_blocks(part, len(points), _INTEGRAL_COST // 4, parallel=False))

    def _best(self, posteriors: Distribution) -> Array:
        function, space, size = self.scorer.function, self.scorer.space, posteriors.size
        if self.scorer.options is not None:
            # Only the risks are needed, and they cost far less than each option's chance of being best.
            risk = TrueRisk.read(function, space, posteriors, {})
            risks = [risk.integral(option).value for option in self.scorer.options[:, None]]
            return best_option(defined(np.column_stack(risks)), tie=1e-13).action
        try:
            return solve_integrated(function, posteriors, {}, Region.of(space, size), _INTEGRAL_TOL)[0].action
        except Unbounded:
            if size > 1:
                return np.concatenate(
                    [self._best(posteriors.rows(half)) for half in np.array_split(np.arange(size), 2)]
                )
            if (end := self._only_finite_end(posteriors)) is None:
                raise
            return end

    def _only_finite_end(self, posterior: Distribution) -> Array | None:
        """A loss with a pole at an end of the support, such as (a - p)^2 / p, can leave only that end as an action."""
        if self.scorer.space.shape:
            return None
        risk, region = (
            TrueRisk.read(self.scorer.function, self.scorer.space, posterior, {}),
            Region.of(self.scorer.space, 1),
        )
        middle = posterior.quantile(np.array([[0.5]]))[0]
        for end in (posterior.lower, posterior.upper):
            if np.isfinite(end) and region.lower <= end <= region.upper:
                at, beside = risk.integral(end), risk.integral(end + 0.1 * (middle - end))
                if np.isfinite(at.value) and not at.diverges and beside.diverges:
                    return end
        return None


def on_quadrature(rule: BayesOnAtoms, ratios: Array, points: Array, tol: float) -> tuple[Array, Array]:
    """The actions of `rule`, and where reweighting its atoms by `ratios` changes no mass or risk by `tol`."""
    scorer, thetas, likelihoods = rule.scorer, rule.prior.thetas, rule.laws.likelihoods(points)

    def part(rows: slice) -> tuple[Array, Array]:
        posteriors, possible = rule.prior.update(likelihoods(rows))
        actions, exact = np.zeros((len(possible), *scorer.space.shape)), np.abs(posteriors @ ratios - 1) <= tol
        if (exact := exact & possible).any():
            posteriors = posteriors[exact]
            best = scorer.best(thetas, posteriors)
            actions[exact], agree = best.action, np.isfinite(best.risk)
            for rival in [best.action] if scorer.options is None else scorer.options[:, None]:
                with np.errstate(invalid="ignore", over="ignore"):
                    terms = weighted(posteriors, scorer.table(rival, thetas) - best.risk[:, None])
                    agree &= np.abs(terms @ (ratios - 1)) <= tol * np.abs(terms).sum(axis=1)
            exact[exact] = agree
        return actions, exact

    actions, exact = zip(*map_blocks(part, len(points), len(thetas) * rule.laws.n, parallel=False))
    return np.concatenate(actions), np.concatenate(exact)


def _search_cost(scorer: Scorer) -> int:
    return SEARCH_COST if scorer.options is None and not scorer.loss.traced else 0


def bayes_policy(scorer: Scorer, model: Model, prior: Prior) -> BayesOnAtoms | BayesOnDensity:
    """The Bayes rule for `prior`, on the data of `model`."""
    if isinstance(prior, Atoms):
        return BayesOnAtoms(scorer, model, prior)
    return BayesOnDensity(scorer, model, prior, prior.reach(model))


@dataclass(frozen=True)
class Lookup:
    """The `choice` at each point of `grid` that is `known`; elsewhere, what `fallback` does."""

    grid: Grid
    choice: Choice
    known: Array
    fallback: BayesOnAtoms

    @cached_property
    def options(self) -> Array:
        """The distinct actions of the table."""
        return np.unique(self.choice.actions[self.known][self.choice.weights[self.known] > 0], axis=0)

    @cached_property
    def randomized(self) -> bool:
        """Whether some choice is a mix."""
        return bool(self.choice.mixed[self.known].any())

    def __call__(self, points: Array) -> Choice:
        rows = self.grid.locate(points)
        missing = (rows < 0) | ~self.known[rows]
        choice = self.choice.rows(rows)
        if not missing.any():
            return choice
        beyond = self.fallback(points[missing])
        if self.randomized and self.fallback.scorer.options is None:
            # A randomized rule is described by its options, so even at data beyond the table it takes one of them.
            distances = np.abs(beyond.actions[:, :1] - self.options).reshape(missing.sum(), len(self.options), -1)
            beyond = Choice.pure(self.options[distances.max(axis=2).argmin(axis=1)])
        return choice.replaced(missing, beyond)


def cost_of(policy: Policy) -> int:
    """The work that `policy` does for one data point, counted in atoms of a prior."""
    return getattr(without_summary(policy), "cost", 1)

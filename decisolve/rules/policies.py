"""The rules that the solvers produce: Bayes rules, solved wherever they are asked, and tables of choices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import map_blocks
from decisolve.decisions.integrated import solve_integrated
from decisolve.decisions.true_risk import TrueRisk, defined
from decisolve.rules.choices import Choice, Policy
from decisolve.rules.grids import Grid
from decisolve.rules.priors import Atoms, Continuous, Impossible, Prior
from decisolve.rules.sampling import Laws, Model
from decisolve.rules.scoring import Scorer, best_option
from decisolve.rules.summaries import Summarised
from decisolve.solvers.solution import Solution
from decisolve.spaces import Region

# What one integrated posterior costs, counted in atoms.
_INTEGRAL_COST = 2**12
_INTEGRAL_TOL = 1e-9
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

    def least_risks(self, points: Array) -> Choice:
        """The posterior risk of the Bayes action at each point, held as an action so that it can be integrated."""

        def part(rows: slice) -> Array:
            return self.scorer.best(self.prior.thetas, self.prior.posteriors(self.laws, points[rows])[0]).risk

        return Choice.pure(np.concatenate(map_blocks(part, len(points), self.laws.size * self.laws.n, parallel=False)))


@dataclass(frozen=True)
class BayesOnDensity:
    """The Bayes rule for a prior with a density: one integrated posterior for each data point."""

    scorer: Scorer
    model: Model
    prior: Continuous
    reach: Array

    @property
    def cost(self) -> int:
        """The work for one data point."""
        return _INTEGRAL_COST + _search_cost(self.scorer)

    def __call__(self, points: Array) -> Choice:
        def part(rows: slice) -> Solution:
            posteriors = self.prior.posteriors(self.model, self.reach, points[rows])
            if self.scorer.options is not None:
                # Only the risks are needed, and they cost far less than each option's chance of being best.
                risk = TrueRisk.read(self.scorer.function, self.scorer.space, posteriors, {})
                risks = [risk.integral(option).value for option in self.scorer.options[:, None]]
                return best_option(defined(np.column_stack(risks)), tie=1e-13)
            region = Region.of(self.scorer.space, posteriors.size)
            return solve_integrated(self.scorer.function, posteriors, {}, region, _INTEGRAL_TOL)[0]

        return Choice.pure(Solution.join(map_blocks(part, len(points), _INTEGRAL_COST // 4, parallel=False)).action)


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
    return getattr(policy.inner if isinstance(policy, Summarised) else policy, "cost", 1)

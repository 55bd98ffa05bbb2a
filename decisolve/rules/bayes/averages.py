"""Bayes risk and the value of data: the risk of a rule, averaged over a prior.

The methods, in the order that they are tried:

1. One count that a tail of the prior makes huge: its first values are summed and the rest sampled.
2. Data that can be summed or integrated at every theta: the risk curve is summed or integrated over the prior.
3. Anything else: theta and the data are sampled together.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import map_blocks
from decisolve.decisions.integration.integrated import solve_integrated
from decisolve.errors import DecisionError
from decisolve.rules.bayes.policies import (
    ROUGH_TOL,
    SEARCH_COST,
    BayesOnAtoms,
    BayesOnDensity,
    bayes_policy,
    cost_of,
    on_quadrature,
)
from decisolve.rules.bayes.priors import Atoms, Continuous, Prior
from decisolve.rules.model.choices import Policy
from decisolve.rules.model.factors import TABLE_DEPTH, Coordinate
from decisolve.rules.model.grids import MAX_POINTS
from decisolve.rules.model.sampling import Laws, Model
from decisolve.rules.model.scoring import Scorer, checked, weighted
from decisolve.rules.model.summaries import Summarised, sufficient_summary
from decisolve.rules.model.thetas import Thetas
from decisolve.rules.risk.curve import RiskCurve
from decisolve.rules.risk.integration import integrate
from decisolve.rules.risk.quasi_random import SCRAMBLINGS, mean_and_error, uniforms
from decisolve.spaces import Region

# Evaluations of the loss that a sum or an integral over both theta and the data may take.
_MAX_WORK = 2**29
# Thetas of less weight than this share of the largest are left out of an average, unless the loss is infinite.
_NEGLIGIBLE = 1e-40
# How many counts are summed where the tail of a prior makes them too many to sum at each theta.
_HEAD = 2048


def bayes_rule(scorer: Scorer, model: Model, prior: Prior) -> Policy:
    """The Bayes rule for `prior`, which reads only a sufficient statistic where one is known."""
    summary = sufficient_summary(model, model.at(prior.thetas))
    return Summarised(summary, bayes_policy(scorer, summary, prior)) if summary else bayes_policy(scorer, model, prior)


def bayes_risk(scorer: Scorer, model: Model, policy: Policy, prior: Prior) -> tuple[float, float]:
    """The risk of `policy` averaged over `prior`, and its estimated error."""
    curve = RiskCurve(scorer, model, policy)
    return _without_sampling(curve, prior) or _sampled(curve, prior)


def _without_sampling(curve: RiskCurve, prior: Prior) -> tuple[float, float] | None:
    """The Bayes risk by sums and integrals; None where those would take too long."""
    if isinstance(prior, Continuous) and (found := _over_long_counts(curve, prior)):
        return found
    if not _is_exact(curve, prior):
        return None
    if isinstance(prior, Atoms):
        rows = np.flatnonzero(prior.weights > _NEGLIGIBLE * prior.weights.max())
        risks, errors = curve(prior.thetas if len(rows) == len(prior.thetas) else prior.thetas[rows])
        error = prior.weights[rows] @ errors + (mean_and_error(risks)[1] if prior.drawn else 0.0)
        return float(prior.weights[rows] @ risks), float(error)

    def risks_at(rows: Array, nodes: Array) -> tuple[Array, None]:
        return curve(Thetas(nodes.ravel()))[0].reshape(nodes.shape), None

    # Further into a heavy tail, the rounding of theta can exceed the spread of the data, and a risk is then noise.
    value, error = integrate(prior.law, risks_at, 1e-6 if cost_of(curve.policy) >= SEARCH_COST else 1e-9, tail=1e-11)
    return float(value[0]), float(error[0])


def evsi(scorer: Scorer, model: Model, prior: Prior) -> tuple[float, float]:
    """The least risk without data less the least Bayes risk with them, and its estimated error."""
    if isinstance(prior, Atoms):
        blind, blind_error = scorer.best(prior.thetas, prior.weights[None]), 0.0
    else:
        blind, errors = solve_integrated(scorer.function, prior.law, {}, Region.of(scorer.space, 1), 1e-9)
        blind_error = float(errors[0])
    curve = RiskCurve(scorer, model, bayes_rule(scorer, model, prior))
    found = _without_sampling(curve, prior)
    if found is None and (rule := _on_atoms(_on_summary(curve, prior)[1], prior)) is not None:
        return _sampled_gain(rule, blind.action)
    value, error = found or _sampled(curve, prior)
    if math.isinf(value):
        raise DecisionError("The Bayes risk is infinite with the data and without, so their value is undefined.")
    return max(float(blind.risk[0]) - value, 0.0), error + blind_error


def _is_exact(curve: RiskCurve, prior: Prior) -> bool:
    """Whether the risk at every theta of the prior can be summed or integrated in reasonable time."""
    given = curve.model.at(prior.thetas)
    laws, integrates = curve.simplest(given)[0], isinstance(_on_summary(curve, prior)[1], BayesOnDensity)
    if given.slow and laws.continuous and integrates and not curve.scorer.is_smooth_and_convex():
        # The rule would call the sampling function thousands of times at each of hundreds of points.
        return False
    count = len(prior.thetas) if isinstance(prior, Atoms) else 400
    limit = _MAX_WORK / max(count, cost_of(curve.policy) % SEARCH_COST)
    # Beside other data, a continuous number gets panels that few thetas share.
    limit /= 16 if laws.continuous and len(laws.expanded) > 1 else 1
    if not laws.is_small(min(MAX_POINTS, limit)):
        return False
    if isinstance(prior, Atoms) or not any(factor.discrete for factor in laws.factors):
        return True
    tails = prior.quadrature(prior.reach(curve.model), 3, 6.0)[0].thetas
    return curve.simplest(curve.model.at(tails))[0].is_small(MAX_POINTS)


def _over_long_counts(curve: RiskCurve, prior: Continuous) -> tuple[float, float] | None:
    """For one count that is usually small, but huge in a tail of the prior: sum its first values and sample the rest.

    None for any other data.
    """
    scorer, (model, policy) = curve.scorer, _on_summary(curve, prior)
    laws = model.at(prior.thetas)
    factor = laws.factors[0]
    if laws.width > 1 or not isinstance(factor, Coordinate) or not factor.discrete or factor.law.upper.max() < np.inf:
        return None
    first, half = factor.law.lower.min(), np.array([[0.5]])
    if factor.law.on_integers() is not factor.law or not factor.law.quantile(half).max() < first + _HEAD / 4 < np.inf:
        return None
    atoms, ratios = prior.quadrature(prior.reach(model), 1025, 7.5)
    laws, values = model.at(atoms.thetas), first + np.arange(_HEAD, dtype=np.float64)[:, None]
    ends = laws.rows([0, -1])
    if ends.factors[0].count_values(TABLE_DEPTH)[1] <= (_HEAD if cost_of(policy) > 1 else MAX_POINTS):
        return None
    risks = scorer.expected(policy(values), np.exp(laws.factors[0].log_likelihood(values)), atoms.thetas)
    thetas, points = _draw(model, prior, cost_of(policy))
    far, losses = np.flatnonzero(points[:, 0] > values[-1]), np.zeros(len(points))
    if len(far):
        losses[far] = checked(scorer.paired(thetas)(far, policy(points[far]))[:, 0], thetas[far])
    (tail, error), terms = mean_and_error(losses), weighted(atoms.weights, risks)
    head = float(terms.sum())
    return head + tail, error + (abs(float(terms @ ratios) - head) if math.isfinite(head) else 0.0)


def _on_summary(curve: RiskCurve, prior: Prior) -> tuple[Model, Policy]:
    """The model and the rule, on the summary that the rule reads if it has one."""
    model, policy = curve.model, curve.policy
    if isinstance(policy, Summarised) and policy.summary.fits(model.at(prior.thetas)):
        return policy.summary, policy.inner
    return model, policy


def _draw(model: Model, prior: Prior, cost: int) -> tuple[Thetas, Array]:
    """Quasi-Monte Carlo thetas from the prior, and one flat data point at each."""
    laws = model.at(prior.thetas)
    numbers = uniforms(1 + laws.width, cost)
    if isinstance(prior, Atoms):
        # Each scrambling takes its own run of drawn atoms, so that their error shows in that of the mean.
        runs = np.arange(len(prior.thetas)).reshape(SCRAMBLINGS if prior.drawn else 1, -1)
        places, picks = prior.thetas.coordinates()[:, 0], []
        for run, levels in zip(runs, numbers[:, 0].reshape(len(runs), -1)):
            order = run[np.argsort(places[run], kind="stable")]
            picks.append(order[np.searchsorted(np.cumsum(prior.weights[order])[:-1] * len(runs), levels)])
        rows = np.concatenate(picks)
        return prior.thetas[rows], _draw_at(laws, rows, numbers[:, 1:])
    thetas = Thetas(prior.law.quantile(numbers[None, :, 0])[0])
    return thetas, model.at(thetas).draw(numbers[:, None, 1:])[:, 0]


def _draw_at(laws: Laws, rows: Array, numbers: Array) -> Array:
    if laws.size > 64:
        return laws.rows(rows).draw(numbers[:, None])[:, 0]
    points = np.empty(numbers.shape)
    for row in np.unique(rows):
        points[rows == row] = laws.rows([row]).draw(numbers[None, rows == row])[0]
    return points


def _sampled(curve: RiskCurve, prior: Prior) -> tuple[float, float]:
    model, policy = _on_summary(curve, prior)
    if (own := _on_atoms(policy, prior)) is not None:
        return mean_and_error(own.solve(_marginal_draws(own)).risk)
    if isinstance(policy, BayesOnDensity):
        policy = replace(policy, rough=True)
    thetas, points = _draw(model, prior, cost_of(policy))
    losses = curve.scorer.paired(thetas)(np.arange(len(thetas)), policy(points))[:, 0]
    return mean_and_error(checked(losses, thetas))


def _on_atoms(policy: Policy, prior: Prior) -> BayesOnAtoms | None:
    """The Bayes rule for `prior` as one on atoms, if `policy` is that rule and atoms do well enough for sampling.

    Its posterior risks can then be averaged, and they vary less than the loss.
    """
    if not isinstance(policy, BayesOnAtoms | BayesOnDensity) or policy.prior is not prior:
        return None
    if isinstance(policy, BayesOnAtoms):
        return policy
    rule, ratios = policy.quadrature(1)
    points = _marginal_draws(rule)
    return rule if on_quadrature(rule, ratios, points[:: len(points) // 256], ROUGH_TOL)[1].all() else None


def _marginal_draws(rule: BayesOnAtoms) -> Array:
    """Data drawn from the rule's own prior."""
    cost = rule.cost * rule.laws.width // (1 if rule.scorer.options is None else 2) + 1
    return _draw(rule.model, rule.prior, cost)[1]


def _sampled_gain(rule: BayesOnAtoms, blind_action: Array) -> tuple[float, float]:
    """The better of two unbiased estimates: what the data gain at each y, or what risk they leave."""
    prior, points = rule.prior, _marginal_draws(rule)
    losses = rule.scorer.table(blind_action, prior.thetas)[0]

    def part(rows: slice) -> Array:
        posteriors = prior.posteriors(rule.laws, points[rows])[0]
        return np.stack([rule.scorer.best(prior.thetas, posteriors).risk, weighted(posteriors, losses).sum(axis=1)])

    least, blind = np.hstack(map_blocks(part, len(points), rule.laws.size * rule.laws.n, parallel=False))
    estimates = mean_and_error(blind - least), mean_and_error(prior.weights @ losses - least)
    value, error = min(estimates, key=lambda pair: pair[1])
    return max(value, 0.0), error

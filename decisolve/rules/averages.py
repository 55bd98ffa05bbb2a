"""Bayes risk and the value of data: the risk of a rule, averaged over a prior."""

from __future__ import annotations

import math

import numpy as np

from decisolve.arrays import Array
from decisolve.blocks import map_blocks
from decisolve.decisions.integrated import solve_integrated
from decisolve.errors import DecisionError
from decisolve.rules.choices import Policy
from decisolve.rules.grids import MAX_POINTS
from decisolve.rules.integration import integrate
from decisolve.rules.policies import SEARCH_COST, BayesOnAtoms, bayes_policy, cost_of
from decisolve.rules.priors import Atoms, Prior
from decisolve.rules.risk import RiskCurve, mean_and_error, uniforms
from decisolve.rules.sampling import Laws, Model
from decisolve.rules.scoring import Scorer, checked, weighted
from decisolve.rules.summaries import Summarised, summaries
from decisolve.rules.thetas import Thetas
from decisolve.spaces import Region

# Evaluations of the loss that a sum or an integral over both theta and the data may take.
_MAX_WORK = 2**29
# Thetas of less weight than this share of the largest are left out of an average, unless the loss is infinite.
_NEGLIGIBLE = 1e-40


def bayes_rule(scorer: Scorer, model: Model, prior: Prior) -> Policy:
    """The Bayes rule for `prior`, which reads only a sufficient statistic where one is known."""
    found = summaries(model, model.at(prior.thetas), sufficient=True)
    return Summarised(found[0], bayes_policy(scorer, found[0], prior)) if found else bayes_policy(scorer, model, prior)


def bayes_risk(scorer: Scorer, model: Model, policy: Policy, prior: Prior) -> tuple[float, float]:
    """The risk of `policy` averaged over `prior`, and its estimated error."""
    curve = RiskCurve(scorer, model, policy)
    if not _is_exact(curve, prior):
        return _sampled(curve, prior)
    if isinstance(prior, Atoms):
        rows = np.flatnonzero(prior.weights > _NEGLIGIBLE * prior.weights.max())
        risks, errors = curve(prior.thetas[rows])
        return float(prior.weights[rows] @ risks), float(prior.weights[rows] @ errors)

    def risks_at(rows: Array, nodes: Array) -> tuple[Array, None]:
        return curve(Thetas(nodes.ravel()))[0].reshape(nodes.shape), None

    value, error = integrate(prior.law, risks_at, 1e-9)
    return float(value[0]), float(error[0])


def evsi(scorer: Scorer, model: Model, prior: Prior) -> tuple[float, float]:
    """The least risk without data less the least Bayes risk with them, and its estimated error."""
    if isinstance(prior, Atoms):
        blind, blind_error = scorer.best(prior.thetas, prior.weights[None]), 0.0
    else:
        blind, errors = solve_integrated(scorer.function, prior.law, {}, Region.of(scorer.space, 1), 1e-9)
        blind_error = float(errors[0])
    policy = bayes_rule(scorer, model, prior)
    curve, inner = RiskCurve(scorer, model, policy), policy.inner if isinstance(policy, Summarised) else policy
    if isinstance(inner, BayesOnAtoms) and not _is_exact(curve, prior):
        return _sampled_gain(inner, blind.action, float(blind.risk[0]))
    value, error = bayes_risk(scorer, model, policy, prior)
    if math.isinf(value):
        raise DecisionError("The Bayes risk is infinite with the data and without, so their value is undefined.")
    return max(float(blind.risk[0]) - value, 0.0), error + blind_error


def _is_exact(curve: RiskCurve, prior: Prior) -> bool:
    """Whether the risk at every theta of the prior can be summed or integrated in reasonable time."""
    laws = curve.simplest(curve.model.at(prior.thetas))[0]
    count = len(prior.thetas) if isinstance(prior, Atoms) else 400
    limit = _MAX_WORK / max(count, cost_of(curve.policy) % SEARCH_COST) / 16 ** max(laws.continuous - 1, 0)
    return laws.is_small(min(MAX_POINTS, limit))


def _draw(model: Model, prior: Prior, cost: int) -> tuple[Thetas, Array]:
    """Quasi-Monte Carlo thetas from the prior, and one flat data point at each."""
    laws = model.at(prior.thetas)
    numbers = uniforms(1 + laws.width, cost)
    if isinstance(prior, Atoms):
        order = np.argsort(prior.thetas.coordinates()[:, 0], kind="stable")
        rows = order[np.searchsorted(np.cumsum(prior.weights[order])[:-1], numbers[:, 0])]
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
    model, policy = curve.model, curve.policy
    if isinstance(policy, Summarised) and policy.summary.fits(model.at(prior.thetas)):
        model, policy = policy.summary, policy.inner
    if isinstance(policy, BayesOnAtoms) and policy.prior is prior:
        return mean_and_error(_posterior_risks(policy, None)[0])
    thetas, points = _draw(model, prior, cost_of(policy))
    losses = curve.scorer.paired(thetas)(np.arange(len(thetas)), policy(points))[:, 0]
    return mean_and_error(checked(losses, thetas))


def _sampled_gain(policy: BayesOnAtoms, blind_action: Array, blind_risk: float) -> tuple[float, float]:
    """The better of two unbiased estimates: what the data gain at each y, or what risk they leave."""
    least, blind = _posterior_risks(policy, blind_action)
    value, error = min(mean_and_error(blind - least), mean_and_error(blind_risk - least), key=lambda pair: pair[1])
    return max(value, 0.0), error


def _posterior_risks(policy: BayesOnAtoms, rival: Array | None) -> Array:
    """At data drawn from the prior, the least posterior risk and that of `rival`; these vary less than the loss."""
    prior, scorer = policy.prior, policy.scorer
    points = _draw(policy.model, prior, policy.cost // (1 if scorer.options is None else 4) + 1)[1]
    losses = np.zeros(len(prior.thetas)) if rival is None else scorer.table(rival, prior.thetas)[0]

    def part(rows: slice) -> Array:
        posteriors = prior.posteriors(policy.laws, points[rows])[0]
        return np.stack([scorer.best(prior.thetas, posteriors).risk, weighted(posteriors, losses).sum(axis=1)])

    return np.hstack(map_blocks(part, len(points), policy.laws.size * policy.laws.n, parallel=False))

"""Bayes risk and the value of data by quasi-Monte Carlo, for data that cannot be summed or integrated."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from decisolve.arrays import Array
from decisolve.rules.bayes.policies import ROUGH_TOL, BayesOnAtoms, BayesOnDensity, on_quadrature
from decisolve.rules.bayes.priors import Atoms, Prior
from decisolve.rules.model.choices import Policy, cost_of
from decisolve.rules.model.laws import Laws, Model
from decisolve.rules.model.scoring import Scorer, checked, weighted
from decisolve.rules.model.thetas import Thetas
from decisolve.rules.risk.curve import lost_in_rounding
from decisolve.rules.risk.quasi_random import SCRAMBLINGS, mean_and_error, uniforms


def sampled_risk(scorer: Scorer, model: Model, policy: Policy, prior: Prior) -> tuple[float, float]:
    """The risk of `policy` averaged over `prior`, and its standard error."""
    if (own := on_atoms(policy, prior)) is not None:
        policy, prior = own, own.prior
    if isinstance(policy, BayesOnAtoms) and isinstance(prior, Atoms) and len(prior.thetas) <= policy.cost:
        return _sampled_posterior_risk(scorer, model, policy, prior)
    if isinstance(policy, BayesOnDensity):
        policy = replace(policy, rough=True)
    thetas, points = _draw(model, prior, cost_of(policy))
    losses = scorer.paired(thetas)(np.arange(len(thetas)), policy(points))[:, 0]
    return mean_and_error(checked(losses, thetas))


def sampled_gain(rule: BayesOnAtoms, blind_action: Array) -> tuple[float, float]:
    """The better of two unbiased estimates: what the data gain at each y, or what risk they leave."""
    prior, points = rule.prior, _marginal_draws(rule)
    losses = rule.scorer.table(blind_action, prior.thetas)[0]

    def risks(_: Array, posteriors: Array) -> Array:
        return np.stack([rule.scorer.best(prior.thetas, posteriors).risk, weighted(posteriors, losses).sum(axis=1)])

    least, blind = prior.map_posteriors(rule.laws, points, risks)
    estimates = mean_and_error(blind - least), mean_and_error(prior.weights @ losses - least)
    value, error = min(estimates, key=lambda pair: pair[1])
    return max(value, 0.0), error


def _sampled_posterior_risk(scorer: Scorer, model: Model, rule: BayesOnAtoms, prior: Atoms) -> tuple[float, float]:
    """The mean of a costly rule's posterior risk, which varies less than its loss. A few data are tried first."""
    laws, cost = model.at(prior.thetas), _sampling_cost(rule)

    def risks(points: Array, posteriors: Array) -> Array:
        is_own = rule.prior is prior and rule.model is model
        actions = rule.scorer.best(prior.thetas, posteriors).action if is_own else rule(points).actions[:, 0]
        return weighted(posteriors, scorer.table(actions, prior.thetas)).sum(axis=1)

    estimate = lambda cost: mean_and_error(prior.map_posteriors(laws, _draw(model, prior, cost)[1], risks))
    value, error = estimate(8 * cost)
    return (value, error) if error <= 1e-3 * abs(value) else estimate(cost)


def on_atoms(policy: Policy, prior: Prior) -> BayesOnAtoms | None:
    """The Bayes rule for `prior` as one on atoms, if `policy` is that rule and atoms do well enough for sampling."""
    if not isinstance(policy, BayesOnAtoms | BayesOnDensity) or policy.prior is not prior:
        return None
    if isinstance(policy, BayesOnAtoms):
        return policy
    rule, ratios = policy.quadrature(1)
    points = _marginal_draws(rule)
    return rule if on_quadrature(rule, ratios, points[:: len(points) // 256], ROUGH_TOL)[1].all() else None


def _marginal_draws(rule: BayesOnAtoms) -> Array:
    """Data drawn from the rule's own prior."""
    return _draw(rule.model, rule.prior, _sampling_cost(rule))[1]


def _sampling_cost(rule: BayesOnAtoms) -> int:
    return rule.cost * rule.laws.width // (1 if rule.scorer.options is None else 2) + 1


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
    laws = model.at(thetas)
    grains = laws.rows(slice(None, None, 64)).grains()
    if (grains > 1e-2).mean() > 1e-3:
        raise lost_in_rounding(thetas.one(64 * int(grains.argmax())))
    return thetas, laws.draw(numbers[:, None, 1:])[:, 0]


def _draw_at(laws: Laws, rows: Array, numbers: Array) -> Array:
    if laws.size > 64:
        return laws.rows(rows).draw(numbers[:, None])[:, 0]
    points = np.empty(numbers.shape)
    for row in np.unique(rows):
        points[rows == row] = laws.rows([row]).draw(numbers[None, rows == row])[0]
    return points

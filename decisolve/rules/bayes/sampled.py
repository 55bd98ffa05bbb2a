"""Bayes risk and the value of data by quasi-Monte Carlo, for data that cannot be summed or integrated."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from decisolve.arrays import Array
from decisolve.blocks import map_blocks
from decisolve.rules.bayes.joint import FEWEST_DRAWS, effective_draws, unresolved
from decisolve.rules.bayes.policies import ROUGH_TOL, BayesOnAtoms, BayesOnDensity, BayesOnDraws, on_quadrature
from decisolve.rules.bayes.priors import Atoms, Prior
from decisolve.rules.model.choices import Policy, cost_of
from decisolve.rules.model.laws import Laws, Model
from decisolve.rules.model.scoring import Scorer, checked, weighted
from decisolve.rules.model.thetas import Thetas
from decisolve.rules.risk.curve import lost_in_rounding
from decisolve.rules.risk.quasi_random import SCRAMBLINGS, mean_and_error, uniforms
from decisolve.rules.risk.tails import sampled_mean


def sampled_risk(scorer: Scorer, model: Model, policy: Policy, prior: Prior) -> tuple[float, float]:
    """The risk of `policy` averaged over `prior`, and its standard error."""
    if (own := on_atoms(policy, prior)) is not None:
        policy, prior = own, own.prior
    if isinstance(policy, BayesOnAtoms) and isinstance(prior, Atoms) and len(prior.thetas) <= policy.cost:
        return _sampled_posterior_risk(scorer, model, policy, prior)
    if isinstance(policy, BayesOnDensity):
        policy = replace(policy, rough=True)
    laws = model.at(prior.thetas)
    if isinstance(prior, Atoms) and prior.joint is not None and not laws.slow:
        return followed_risk(scorer, model, policy, prior)

    def losses(numbers: Array) -> Array:
        thetas, points = _draw(model, prior, numbers)
        return checked(scorer.paired(thetas)(np.arange(len(thetas)), policy(points))[:, 0], thetas)

    follow = laws.by_quantiles and not (isinstance(prior, Atoms) and prior.drawn)
    return sampled_mean(losses, uniforms(1 + laws.width, cost_of(policy)), follow=follow)


def followed_risk(scorer: Scorer, model: Model, policy: Policy, prior: Atoms) -> tuple[float, float]:
    """The same under a multivariate prior, out to the tails that its draws leave out."""
    laws, joint = model.at(prior.thetas), prior.joint
    assert joint is not None

    def losses(numbers: Array) -> Array:
        thetas = joint.at(ndtri(numbers[:, : joint.width]), exact=False)
        points = model.at(thetas).draw(numbers[:, None, joint.width :])[:, 0]
        return checked(scorer.paired(thetas)(np.arange(len(thetas)), policy(points))[:, 0], thetas)

    return sampled_mean(losses, uniforms(joint.width + laws.width, cost_of(policy)), follow=laws.by_quantiles)


def covers_tail(scorer: Scorer, action: Array, prior: Atoms, losses: Array) -> bool:
    """Whether the mean of an action's `losses` at the prior's draws holds up when its tail is followed."""
    if (joint := prior.joint) is None:
        return False
    sampler = lambda numbers: scorer.table(action, joint.at(ndtri(numbers), exact=False))[0]
    mean = sampled_mean(sampler, uniforms(joint.width, 2**10), follow=True)[0]
    return bool(abs(mean - losses.mean()) <= 0.15 * np.abs(losses - np.median(losses)).mean())


def draws_suffice(rule: BayesOnDraws) -> bool:
    """Whether the prior's draws can stand in for it. A rule that picks out the true draw would look too good."""
    atoms = rule.coarse
    points = _marginal_draws(atoms)
    points = points[:: len(points) // 128 + 1]
    bias = atoms.prior.map_posteriors(atoms.laws, points, lambda _, weights: 1 / effective_draws(weights)).mean()
    if atoms.prior.joint is not None and not atoms.laws.slow:
        return bool(bias <= 2e-3)
    if bias > 1 / FEWEST_DRAWS / 2:
        raise unresolved()
    return True


def refitted_risk(rule: BayesOnDraws, blind_action: Array | None = None) -> tuple[float, float]:
    """The Bayes risk and its error, from fresh draws at each sampled y; or the gain on `blind_action`, if given."""
    scorer, model, joint, laws = rule.scorer, rule.model, rule.prior.joint, rule.coarse.laws
    assert joint is not None

    def risks(seed: int, points: Array, rows: slice) -> Array:
        thetas, weights = joint.posteriors(model, points[rows], joint.count // 2, seed)
        least = scorer.best_of_own(thetas, weights).risk
        if blind_action is None:
            return least[None]
        return np.stack(
            [least, weighted(weights, scorer.table(blind_action, thetas).reshape(weights.shape)).sum(axis=1)]
        )

    def sample(cost: int) -> Array:
        numbers = uniforms(joint.width + laws.width, cost)
        points = model.at(joint.at(ndtri(numbers[:, : joint.width]))).draw(numbers[:, None, joint.width :])[:, 0]
        # Each scrambling has its own draws of the posteriors too, so that their error shows in that of the mean.
        runs = enumerate(np.split(points, SCRAMBLINGS))
        parts = (
            map_blocks(partial(risks, *run), len(run[1]), joint.count * laws.width, parallel=False) for run in runs
        )
        return np.hstack([block for part in parts for block in part])

    least, *blind = sample(16 * joint.count)
    if blind_action is None:
        return mean_and_error(least)
    losses = scorer.table(blind_action, rule.prior.thetas)[0]
    (prior_risk, prior_error), (risk, error) = mean_and_error(losses), mean_and_error(least)
    return min(
        mean_and_error(blind[0] - least), (prior_risk - risk, math.hypot(prior_error, error)), key=lambda x: x[1]
    )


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

    estimate = lambda cost: mean_and_error(prior.map_posteriors(laws, _data(model, prior, cost), risks))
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
    return _data(rule.model, rule.prior, _sampling_cost(rule))


def _sampling_cost(rule: BayesOnAtoms) -> int:
    return rule.cost * rule.laws.width // (1 if rule.scorer.options is None else 2) + 1


def _data(model: Model, prior: Atoms, cost: int) -> Array:
    return _draw(model, prior, uniforms(1 + model.at(prior.thetas).width, cost))[1]


def _draw(model: Model, prior: Prior, numbers: Array) -> tuple[Thetas, Array]:
    """The thetas from the prior that `numbers` stand for, and one flat data point at each."""
    laws = model.at(prior.thetas)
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

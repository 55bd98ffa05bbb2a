"""A finite game against nature: a likelihood table, and the thetas that a solution must still be tried on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.errors import Unbounded
from decisolve.rules.model.choices import Choice
from decisolve.rules.model.scoring import Scorer, average, best_option, checked, weighted
from decisolve.rules.model.thetas import Thetas
from decisolve.spaces import Region

# The linear system of an interior-point step has a row for each working theta.
MAX_WORKING = 1500


@dataclass(frozen=True)
class Play:
    """A rule and a prior for a table, and what they show.

    Attributes:
        choice: The rule, at each data point.
        risks: Its risk at each theta, less the offsets.
        prior: A weight for each theta.
        bayes_risk: The least average of `risks` under `prior` that any rule was found to have.
        lower_bound: The same, as far as it is proven.
        spread: The scale of the loss, which gaps are measured against.
        smooth: Whether Newton's method found it, so that the Bayes rule is unique.
    """

    choice: Choice
    risks: Array
    prior: Array
    bayes_risk: float
    lower_bound: float
    spread: float
    smooth: bool

    @property
    def gap(self) -> float:
        """How far the worst risk is from the Bayes risk."""
        return float(self.risks.max() - self.bayes_risk)

    def with_best_prior(self, *plays: Play) -> Play:
        """This rule, with the highest bound among `plays`, whose tables may lack the last thetas of this one."""
        best = max(plays, key=lambda play: play.bayes_risk)
        prior = np.pad(best.prior, (0, len(self.risks) - len(best.prior)))
        return replace(self, prior=prior, bayes_risk=best.bayes_risk, lower_bound=best.lower_bound)

    def at_more_thetas(self, risks: Array) -> Play:
        """The same play on a table that was extended by thetas at which the rule has `risks`."""
        return replace(self, risks=np.append(self.risks, risks), prior=np.pad(self.prior, (0, len(risks))))

    def goal(self, tol: float) -> float:
        """The gap to work towards."""
        return goal(tol, self.spread, self.bayes_risk)


def heaviest(prior: Array, count: int, least: float = 1e-13) -> Array:
    """The rows of up to `count` of the largest weights, among those above the share `least` of the largest."""
    return np.sort(np.argsort(-prior)[: min(count, (prior > least * prior.max()).sum())])


def goal(tol: float, spread: float, value: float) -> float:
    """A gap that is within `tol` of both the loss's spread and the game's value, as far as rounding allows."""
    return max(tol / 4 * min(spread, max(abs(value), 1e-3 * spread)), 1e-13 * spread, 4e-15 * abs(value))


@dataclass(frozen=True)
class Table:
    """The probability (points, thetas) of each data point, and what is taken off the risk at each theta."""

    scorer: Scorer
    thetas: Thetas
    probabilities: Array
    offsets: Array

    def columns(self, rows: Array) -> Table:
        """The game on some of the thetas."""
        probabilities = np.take(self.probabilities, rows, axis=1)
        return replace(self, thetas=self.thetas[rows], probabilities=probabilities, offsets=self.offsets[rows])

    def extended(self, other: Table) -> Table:
        """The game on these thetas, and then those of `other`."""
        thetas, offsets = self.thetas.joined(other.thetas), np.append(self.offsets, other.offsets)
        return Table(self.scorer, thetas, np.hstack([self.probabilities, other.probabilities]), offsets)

    def risks(self, choice: Choice) -> Array:
        """The risk of a rule at each theta, less the offsets."""
        return self.scorer.expected(choice, self.probabilities, self.thetas) - self.offsets

    def reply(self, prior: Array) -> tuple[Array, float, float]:
        """The Bayes action at each data point, the Bayes risk less the offsets, and a proven bound on that."""
        if self.scorer.options is not None:
            losses = weighted(prior, checked(self.scorer.table(self.scorer.options, self.thetas), self.thetas))
            best = best_option(average(self.probabilities, losses))
            value = float(best.risk.sum() - prior @ self.offsets)
            return best.action, value, value
        posteriors = self.probabilities * prior
        marginal = posteriors.sum(axis=1)
        unseen = marginal < 1e-290
        posteriors[unseen] = prior
        posteriors /= np.where(unseen, prior.sum(), marginal)[:, None]
        best, offset = self.scorer.best(self.thetas, posteriors), prior @ self.offsets
        found, proven = (float(weighted(marginal, risk).sum() - offset) for risk in (best.risk, best.lower_bound))
        return best.action, found, proven

    def spread(self, actions: Array, prior: Array) -> float:
        """The mean absolute deviation of a rule's loss; where that vanishes, how much the loss can vary."""
        losses = self.scorer.table(actions, self.thetas)
        finite = np.isfinite(losses)
        joint, losses = self.probabilities * prior * finite, np.where(finite, losses, 0.0)
        spread = np.vdot(joint, np.abs(losses - np.vdot(joint, losses)))
        if self.scorer.options is not None:
            losses = self.scorer.table(self.scorer.options, self.thetas)
            finite = np.isfinite(losses)
        width = np.ptp(losses[finite]) if finite.any() else 0.0
        if width == 0:
            return float(self.scorer.best(self.thetas, prior[None]).spread[0])
        return float(spread if spread > 1e-12 * width else width)

    @np.errstate(all="ignore")
    def knots(self) -> Array | None:
        """For each theta, the actions (thetas, k) at which a scalar loss is least or seems to have a kink or a jump."""
        scorer = self.scorer
        if scorer.options is not None or scorer.space.shape or not scorer.loss.traced:
            return None
        try:
            ideals = scorer.ideal(self.thetas).action[:, None]
        except Unbounded:
            return None
        if scorer.is_discrete:
            return ideals
        # Well to each side of the ideal a switch is usually straight, and its root lies on that line.
        width = np.ptp(ideals) or 1.0
        near, far = (ideals + width * np.array([-side, side]) for side in (1.0, 2.0))
        at_near, at_far = (scorer.loss.switches(actions, self.thetas.separate, {}) for actions in (near, far))
        roots = np.hstack([ideals, *(near - at_near * (far - near) / (at_far - at_near))])
        region = Region.of(scorer.space, 1)
        distinct = np.isfinite(roots) & (np.abs(roots - ideals) > 1e-9 * width + 1e-14 * np.abs(ideals))
        return np.where(distinct, np.clip(roots, region.lower, region.upper), ideals)

    def first_rows(self, count: int) -> Array:
        """About `count` thetas to start from, and any more that it takes to make every data point likely."""
        rows = self.thetas.spread_out(count)
        peak = self.probabilities.max(axis=1)
        missed = np.flatnonzero((self.probabilities[:, rows].max(axis=1) < 1e-4 * peak) & (peak > 1e-4 * peak.max()))
        while len(missed) and len(rows) < MAX_WORKING // 2:
            rows = np.append(rows, self.probabilities[missed[0]].argmax())
            missed = missed[self.probabilities[missed, rows[-1]] < 1e-2 * peak[missed]]
        return np.unique(rows)

    def violators(self, risks: Array, level: float, working: Array) -> Array:
        """Thetas to add to `working`: the peaks of `risks` above `level`, and a fan of neighbours around each."""
        above = np.setdiff1d(np.flatnonzero(risks > level), working)
        room = min(max(48, len(working) // 2), MAX_WORKING - len(working))
        if len(above) <= min(room, 8) or room <= 0:
            return above[: max(room, 0)]
        tree = self._tree
        near = tree.query(tree.data[above], k=min(3 ** min(tree.m, 3), tree.n))[1]
        peaks = above[risks[above] >= np.where(np.isin(near, working), -np.inf, risks[near]).max(axis=1)]
        peaks = np.union1d(peaks, above[risks[above].argmax()])
        peaks = peaks[np.argsort(-risks[peaks], kind="stable")[:room]]
        ranks = [rank for rank in (1, 2, 3, 4, 5, 8, 9, 16, 17) if rank <= tree.n]
        fan = np.concatenate([peaks, tree.query(tree.data[peaks], k=ranks)[1].T.ravel()])
        fan = fan[np.sort(np.unique(fan, return_index=True)[1])]
        return fan[~np.isin(fan, working)][:room]

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.thetas.coordinates())

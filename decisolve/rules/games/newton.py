"""Minimax for smooth losses: Newton's method on the prior, whose Bayes rule is then unique and so minimax."""

from __future__ import annotations

import numpy as np

from decisolve.arrays import Array
from decisolve.rules.games.interior import prior_step, reach
from decisolve.rules.games.replies import Replies
from decisolve.rules.games.table import Play, Table, goal
from decisolve.rules.games.thresholds import Thresholds
from decisolve.rules.model.choices import Choice
from decisolve.rules.model.grids import Cells
from decisolve.spaces import Reals

_MAX_STEPS = 300
_MAX_SETTLING = 80
_SETTLING_THETAS = 1100
# How much of an earlier prior is spread evenly, to go on from it.
_FRESH_SHARE = 1e-5


@np.errstate(all="ignore")
def newton_play(table: Table, working: Array, tol: float, *, discrete: bool, start: Play | None = None) -> Play | None:
    """Solve `table` from the thetas `working`, and the prior of `start`. None if the loss has no curvature."""
    space = table.scorer.space
    if not isinstance(space, Reals) or space.constraints is not None or (space.shape and not table.scorer.loss.traced):
        return None
    replies = Replies(table.columns(working))
    # On discrete data the rule rests on the smallest weights too, which only the whole path gets right.
    climb = _Climb(table, working, replies, None if discrete or start is None else start.prior[working])
    if not climb.spread > 0 or not replies.is_curved(climb.reply.actions, climb.prior, climb.spread):
        return None
    # The rule at unlikely data, and the prior's support, settle long after the risk does: go well past the goal.
    prior = climb.run(tol / 200)
    if discrete:
        play = _play(table, prior, climb.spread)
        if play.gap > play.goal(tol) or not climb.is_unsettled():
            return play
        # The least favourable prior can span dozens of orders of magnitude, and its tails need many thetas.
        working = np.union1d(climb.working, table.thetas.spread_out(_SETTLING_THETAS))
        found = _Climb(table, working, Replies(table.columns(working))).settle(tol)
        settled = play if found is None else _play(table, found, climb.spread)
        return settled if settled.gap <= play.goal(tol) else play
    # Integrals take the rule at many points, so it pays to drop the traces of weight on thetas that do not count.
    play = _play(table, prior * (prior > 1e-10 * prior.max()), climb.spread)
    return play if play.gap <= play.goal(tol) else min(play, _play(table, prior, climb.spread), key=lambda p: p.gap)


@np.errstate(all="ignore")
def threshold_play(replies: Thresholds, tol: float) -> tuple[Cells, Play]:
    """Solve the table of `replies` on all its thetas. The rule is one on the cells between its thresholds."""
    table = replies.table
    climb = _Climb(table, np.arange(len(table.thetas)), replies)
    prior = climb.run(tol)
    (cells, choice), risks = replies.rule(prior), replies(prior).risks
    return cells, Play(choice, risks, prior, float(prior @ risks), -np.inf, climb.spread, smooth=True)


def _play(table: Table, prior: Array, spread: float) -> Play:
    """The Bayes rule for `prior`, solved afresh and with a proof."""
    prior, rows = prior / prior.sum(), np.flatnonzero(prior)
    actions, bayes_risk, lower_bound = table.columns(rows).reply(prior[rows])
    choice = Choice.pure(actions)
    return Play(choice, table.risks(choice), prior, bayes_risk, lower_bound, spread, smooth=True)


class _Climb:
    """A primal-dual ascent of the Bayes risk. `slack` is how far each working theta's risk is below the worst."""

    def __init__(self, table: Table, working: Array, replies: Replies | Thresholds, near: Array | None = None) -> None:
        self.table, self.working, self.replies = table, working, replies
        prior, share = np.full(len(working), 1 / len(working)), 1.0 if near is None else _FRESH_SHARE
        prior = prior if near is None else share * prior + (1 - share) * near / near.sum()
        actions = self.replies.table.reply(prior)[0]
        self.spread, self.barrier = self.replies.table.spread(actions, prior), np.inf
        self._start(prior, actions, 1e-3 * share * self.spread)

    def _start(self, prior: Array, actions: Array, accuracy: float) -> None:
        self.prior, self.reply = prior, self.replies(prior, actions, accuracy)
        risks = self.reply.risks
        self.slack = risks.max() - risks + max(risks.max() - self.value, accuracy) / 10

    @property
    def value(self) -> float:
        return float(self.prior @ self.reply.risks)

    @property
    def whole_prior(self) -> Array:
        return np.bincount(self.working, self.prior, len(self.table.thetas))

    def run(self, tol: float) -> Array:
        """The least favourable prior. Other thetas join along the way, each time the gap has fallen well."""
        best, best_gap, stalled, checked = self.whole_prior, np.inf, 0, 0.03 * self.spread
        for _ in range(_MAX_STEPS):
            gap, target = self.reply.risks.max() - self.value, goal(tol / 50, self.spread, self.value)
            if gap <= max(checked / 100, target):
                checked = gap
                if self._admit(max(gap, target) / 3):
                    gap = checked = self.reply.risks.max() - self.value
                    best_gap = np.inf
            stalled = 0 if gap < 0.9 * best_gap else stalled + 1
            if gap < best_gap:
                best, best_gap = self.whole_prior, gap
            if not gap > target or stalled > (3 if best_gap < 30 * target else 10) or not self._advance(gap, target):
                break
        self.spread = self.replies.table.spread(self.reply.actions, self.prior)
        return best

    def is_unsettled(self) -> bool:
        """Whether the action at some plausible data rests on thetas whose weight is only the barrier's."""
        probabilities = self.replies.table.probabilities
        slacks = probabilities @ (self.prior * self.slack) / (probabilities @ self.prior)
        return bool((slacks[probabilities.max(axis=1) > 1e-3] > 1e-4 * self.spread).any())

    def settle(self, tol: float) -> Array | None:
        """The prior once the rule has stopped moving at data too unlikely to show in the gap; None if it does not."""
        self.run(tol)
        target = goal(tol / 50, self.spread, self.value)
        for count in range(_MAX_SETTLING):
            before = self.reply.actions
            if not self._advance(target, target, settling=True):
                break
            still = np.abs(self.reply.actions - before).max() <= 1e-6 * np.ptp(before)
            if still and count > 8 and self.reply.risks.max() - self.value <= 10 * target:
                return self.whole_prior
        return None

    def _admit(self, margin: float) -> bool:
        """Take in thetas whose risk is worse than that of any working one by `margin`; whether there were any."""
        if len(self.working) == len(self.table.thetas):
            return False
        risks, level = self.table.risks(Choice.pure(self.reply.actions)), self.reply.risks.max()
        added = self.table.violators(risks, level + margin, self.working)
        if not len(added):
            return False
        # The worse they are, the further back towards an even prior the path is rejoined.
        share = min(1.0, (risks[added].max() - self.value) / self.spread)
        self.working = np.append(self.working, added)
        self.replies = Replies(self.table.columns(self.working))
        prior = (1 - share) * np.append(self.prior, np.zeros(len(added))) + share / len(self.working)
        actions = self.reply.actions if np.isfinite(risks).all() else self.replies.table.reply(prior)[0]
        self._start(prior, actions, 1e-3 * share * self.spread)
        return True

    def _advance(self, gap: float, target: float, *, settling: bool = False) -> bool:
        """One predictor-corrector step; False if the derivatives have broken down."""
        prior, slack, reply, value = self.prior, self.slack, self.reply, self.value
        if not np.isfinite(reply.root.sum()):
            return False
        step, products = prior_step(reply.root, prior, slack), prior @ slack
        if settling:
            # The barrier falls until it follows the local level of the prior, leaving a slack near the rounding.
            probabilities = self.replies.table.probabilities
            level = (probabilities @ prior / (probabilities.sum(axis=1) + 1e-300)) @ probabilities
            self.barrier = 0.05 * min(self.barrier, products / len(prior))
            barrier = np.maximum(self.barrier, target * level)
            correction = np.zeros(len(prior))
        else:
            d_prior = step(reply.risks - value)[0]
            d_slack = -slack * (1 + d_prior / prior)
            length = reach((prior, d_prior), (slack, d_slack))
            left = (prior + length * d_prior) @ (slack + length * d_slack)
            centre = max((left / products) ** 2 * products, min(1e-2 * gap, products))
            barrier = np.full(len(prior), centre / len(prior))
            correction = -d_prior * d_slack
        uphill = reply.risks - value + barrier / prior
        d_prior = step(uphill + correction / prior)[0]
        if not d_prior @ uphill > 0 and not settling:
            correction, d_prior = np.zeros(len(prior)), step(uphill)[0]
        d_slack = (barrier + correction - slack * d_prior) / prior - slack
        length, merit = 0.95 * reach((prior, d_prior)), value + barrier @ np.log(prior)
        accuracy = max(1e-3 * min(gap, products), target / 10)
        for _ in range(8):
            moved = prior + length * d_prior
            moved /= moved.sum()
            self.prior, self.reply = moved, self.replies(moved, reply.expansion, accuracy)
            if self.value + barrier @ np.log(moved) >= merit - 1e-2 * gap - target:
                break
            length /= 3
        self.slack = slack + 0.95 * reach((slack, d_slack)) * d_slack
        return True

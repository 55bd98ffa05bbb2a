"""Minimax for any loss: a linear program over mixes of candidate actions, grown by Bayes actions and by thetas."""

from __future__ import annotations

import numpy as np

from decisolve.arrays import Array
from decisolve.errors import DecisionError, Unbounded
from decisolve.rules.games.interior import solve_mixed_game
from decisolve.rules.games.table import Play, Table, goal, heaviest
from decisolve.rules.model.choices import Choice
from decisolve.rules.model.scoring import Scorer, average, weighted

MAX_ROUNDS = 60
MAX_PAYOFFS = 2**26
_MANY_POINTS = 500
# How many of the knots of the loss are offered at each data point, and how many old ones stay.
_KNOTS, _KEPT = 12, 10


class Budget:
    """The arithmetic that the linear programs of one search may take, counted so that results are repeatable."""

    def __init__(self, scorer: Scorer, *, jumps: bool = False) -> None:
        # The programs for a list of options take fewer steps, and can be solved to the end. Under a loss that jumps,
        # the best rule mixes dozens of actions at each point, and each round finds only a few.
        self.left = 3e10 if scorer.options is not None else 1e10 if jumps else 2e9

    @property
    def spent(self) -> bool:
        """Whether the search must stop and report its open gap."""
        return self.left <= 0


def mixed_play(table: Table, working: Array, tol: float, budget: Budget, floor: Array, start: Play | None) -> Play:
    """Solve `table`, starting from the thetas `working` and the actions of `start`.

    The prior gives each theta at least the weight `floor`. Where that is positive throughout, no other rule
    dominates the one found.
    """
    prior = floor.copy()
    prior[working] += (1 - floor.sum()) / len(working)
    reply, value, _, spread = _reply(table, prior)
    pool = reply[:, None] if start is None else np.concatenate([reply[:, None], start.choice.actions], axis=1)
    knots = table.knots()
    # A reply by branch and bound, or by search, takes about as long as this much arithmetic.
    is_quick = table.scorer.options is not None or (knots is not None and table.scorer.is_convex(table.thetas))
    reply_cost = 0 if is_quick else 3e7 + 1e6 * len(reply)
    best, best_gap, stalled, offered = None, np.inf, 0, None
    for _ in range(MAX_ROUNDS):
        pool = _candidates(table, pool, None if knots is None else knots[working], len(working))
        restricted = _Restricted(table, working, pool, floor, value, spread or 1.0)
        mixes, prior = restricted.solve(goal(tol * 1e-3, spread, value), offered)
        columns = np.count_nonzero(mixes) - len(pool) + len(working)
        budget.left -= reply_cost + columns * len(working) * (len(working) + 200)
        reply, value, lower_bound, spread = _reply(table, prior)
        target = goal(tol, spread, value)
        choice = restricted.simplest(mixes, prior, reply, target / 4)
        risks = table.risks(choice)
        play = Play(choice, risks, prior, value, lower_bound, spread, smooth=False)
        if best is not None:
            better = min(best, play, key=lambda found: _objective(found.risks, floor))
            play = better.with_best_prior(play, best)
        gap = _objective(play.risks, floor) - play.bayes_risk
        best, best_gap, stalled = play, gap, 0 if gap < 0.97 * best_gap else stalled + 1
        added = table.violators(risks, risks[working].max() + target / 4, working)
        complete = table.scorer.options is not None and mixes[np.arange(len(reply)), reply.astype(np.intp)].all()
        if gap <= target or budget.spent or (not len(added) and (stalled > 7 or complete)):
            break
        working = np.append(working, added)
        if table.scorer.options is None:
            pool = restricted.next_pool(mixes, prior, reply)
        elif len(pool) > _MANY_POINTS:
            offered = restricted.close_calls(prior, reply, offered)
    assert best is not None
    return best


def _objective(risks: Array, floor: Array, working: Array | slice = slice(None)) -> float:
    """What the game minimises."""
    return float((1 - floor.sum()) * risks[working].max() + weighted(floor, risks).sum())


def _reply(table: Table, prior: Array) -> tuple[Array, float, float, float]:
    """The Bayes actions for `prior`, the Bayes risk as found and as proven, and the spread of the loss."""
    support = np.flatnonzero(prior)
    part = table if len(support) == len(prior) else table.columns(support)
    actions, value, lower_bound = part.reply(prior[support])
    if value == np.inf:
        raise Unbounded("Every rule has infinite risk at some theta. Allow an action whose loss is finite at them all.")
    # The traces of weight that an interior solution leaves would pass for the spread of a loss that has none.
    heavy = heaviest(prior, 256, 1e-9)
    weights = prior[heavy] / prior[heavy].sum()
    spread = table.columns(heavy).spread(actions, weights)
    return actions, value, lower_bound, spread or table.spread(actions, np.bincount(heavy, weights, len(prior)))


def _candidates(table: Table, pool: Array, knots: Array | None, thetas: int) -> Array:
    """The actions (points, k, *shape) on offer: every option, or the pool and the knots nearest to its first."""
    options = table.scorer.options
    if options is not None:
        return np.broadcast_to(options, (len(pool), len(options)))
    if knots is None:
        return pool
    knots = np.unique(knots)
    count = min(len(knots), 600, max(_KNOTS, 2**17 // (len(pool) * thetas)))
    first = np.clip(np.searchsorted(knots, pool[:, 0]) - count // 2, 0, len(knots) - count)
    return np.concatenate([pool, knots[first[:, None] + np.arange(count)]], axis=1)


class _Restricted:
    """The game on the working thetas and the candidate actions, with risks measured from `value` in `unit`s."""

    def __init__(self, table: Table, working: Array, pool: Array, floor: Array, value: float, unit: float) -> None:
        self.table, self.working, self.pool = table, working, pool
        self.floor, self.value, self.unit = floor, value, unit
        if pool.shape[0] * pool.shape[1] * len(working) > MAX_PAYOFFS:
            raise DecisionError(
                f"The linear program for {pool.shape[0]:,} data points, {pool.shape[1]:,} actions and "
                f"{len(working):,} thetas is too large for memory. Use fewer options, or summarise the data."
            )
        self.part = table.columns(working)
        self.payoffs, self.costs = self._price(pool)
        self.allowed = np.isfinite(self.payoffs).all(axis=2) & np.isfinite(self.costs)
        if table.scorer.options is None:
            # Of candidates with the same payoffs the first stands for all.
            with np.errstate(invalid="ignore"):
                keys = (self.payoffs * np.sqrt(np.arange(2, len(working) + 2))).sum(axis=2) + self.costs
            self.allowed &= ~np.tril(keys[:, :, None] == keys[:, None], -1).any(axis=2)
        stuck = ~self.allowed.any(axis=1)
        if stuck.any():
            # The last Bayes action is infinite at a theta that has just joined: take one that is finite at them all.
            even = floor + np.bincount(working, minlength=len(floor)) / len(working)
            self.pool = pool.copy()
            self.pool[stuck, 0] = _reply(table, even / even.sum())[0][stuck]
            self.payoffs, self.costs = self._price(self.pool)
            self.allowed[stuck, 0] = True

    def solve(self, gap: float, offered: Array | None) -> tuple[Array, Array]:
        """The mixes (points, k), and the least favourable prior on all of the table's thetas."""
        share = 1 - self.floor.sum()
        allowed = self.allowed if offered is None else self.allowed & offered
        allowed = np.where(allowed.any(axis=1, keepdims=True), allowed, self.allowed)
        mixes, weights = solve_mixed_game(self.payoffs, self.costs / share, allowed, gap / self.unit)
        prior = self.floor.copy()
        prior[self.working] += share * weights
        return mixes, prior

    def simplest(self, mixes: Array, prior: Array, reply: Array, slack: float) -> Choice:
        """The least randomised form of `mixes` that is as good, within `slack`.

        An interior solution leaves a trace of every action, and is arbitrary at data too unlikely to matter.
        """
        regrets = self._regrets(prior)
        forms = []
        for limit in (0.0, 1e-9, 1e-6, 1e-3, np.inf):
            kept = np.where((regrets <= limit) & (mixes > (1e-6 if limit < 1e-6 else 1e-12)), mixes, 0.0)
            empty = np.flatnonzero(~kept.any(axis=1))
            kept[empty, regrets[empty].argmin(axis=1)] = 1.0
            forms.append(Choice(self.pool, kept).compact())
        if not self.table.scorer.is_discrete:
            forms = [Choice.pure(form.mean()) for form in (forms[1], forms[-1])] + forms
        forms.insert(0, Choice.pure(reply))
        scores = [self._score(form) for form in forms]
        return next(form for form, score in zip(forms, scores) if score <= min(scores) + slack)

    def next_pool(self, mixes: Array, prior: Array, reply: Array) -> Array:
        """The actions worth offering again, with the mean of each mix and the Bayes actions `reply`."""
        used = (mixes > 1e-7).sum(axis=1).max()
        order = np.lexsort((self._regrets(prior), np.where(mixes > 1e-7, -mixes, 0.0)), axis=1)
        kept = self.pool[np.arange(len(order))[:, None], order[:, : min(max(_KEPT, used + 2), 4 * _KEPT)]]
        fresh = [reply]
        if not self.table.scorer.is_discrete:
            mean = Choice(self.pool, mixes).mean()
            fresh = [mean, reply, (mean + reply) / 2, mean + (reply - mean) / 8]
        return np.concatenate([np.stack(fresh, axis=1), kept], axis=1)

    def close_calls(self, prior: Array, reply: Array, offered: Array | None) -> Array:
        """The options to offer next. At most points one is far ahead, and offering only that saves most work."""
        regrets = self._regrets(prior)
        close = (regrets <= np.quantile(regrets[regrets > 0], 0.1, method="lower")) if regrets.any() else self.allowed
        close[np.arange(len(reply)), reply.astype(np.intp)] = True
        return close if offered is None else close | offered

    def _score(self, choice: Choice) -> float:
        if not self.floor.any():
            return float(self.part.risks(choice).max())
        return _objective(self.table.risks(choice), self.floor, self.working)

    def _regrets(self, prior: Array) -> Array:
        """How far each candidate's posterior risk is above the least."""
        weights = (prior - self.floor)[self.working]
        with np.errstate(invalid="ignore"):
            prices = np.where(self.allowed, self.payoffs @ weights + self.costs, np.inf)
        marginal = self.table.probabilities @ prior if self.floor.any() else self.part.probabilities @ weights
        return (prices - prices.min(axis=1, keepdims=True)) / (marginal + 1e-300)[:, None]

    def _price(self, pool: Array) -> tuple[Array, Array]:
        """Each candidate's share of the risk at each working theta, and of the risk averaged over the floor."""
        part, scorer = self.part, self.table.scorer

        def losses(table: Table, actions: Array) -> Array:
            shared = actions[:1] if scorer.options is not None else actions
            values = scorer.table(shared.reshape(-1, *pool.shape[2:]), table.thetas).reshape(*shared.shape[:2], -1)
            return (np.where(np.isnan(values), np.inf, values) - (table.offsets + self.value)) / self.unit

        payoffs = weighted(part.probabilities[:, None], losses(part, pool))
        costs = np.zeros(pool.shape[:2])
        if self.floor.any():
            floored = self.table if self.floor.all() else self.table.columns(np.flatnonzero(self.floor))
            if scorer.options is not None:
                return payoffs, average(floored.probabilities, losses(floored, pool)[0] * self.floor[self.floor > 0])
            for column in range(pool.shape[1]):
                terms = weighted(floored.probabilities, losses(floored, pool[:, column : column + 1])[:, 0])
                costs[:, column] = terms @ self.floor[self.floor > 0]
        return payoffs, costs

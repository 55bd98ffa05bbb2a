"""The primal-dual interior-point step on a prior, and the game over mixed actions that it solves.

Both minimax methods maximise the Bayes risk over priors. Its gradient is the risk curve of the best reply and its
Hessian is minus a Gram matrix, so they share one linear system with a row for each theta.
"""

from collections.abc import Callable

import numpy as np

from decisolve.arrays import Array

MAX_STEPS = 100


def prior_step(root: Array, prior: Array, slack: Array) -> Callable[[Array], tuple[Array, float]]:
    """A solver of `(root.T @ root + diag(slack / prior)) @ step + shift = target` with `sum(step) == 0`."""
    from scipy.linalg import lapack

    matrix = root.T @ root
    diagonal = matrix.diagonal() + slack / prior
    unit = 1 / np.sqrt(diagonal)
    matrix *= unit
    matrix *= unit[:, None]
    # Where the least favourable prior is not unique the matrix is singular but for rounding.
    for ridge in (1e-15, 1e-13, 1e-11, 1e-8, 1e-4, 1.0):
        np.fill_diagonal(matrix, 1 + ridge)
        factor, failed = lapack.dpotrf(matrix, lower=True, clean=False)
        if not failed:
            break

    def divide(vector: Array) -> Array:
        return unit * lapack.dpotrs(factor, unit * vector, lower=True)[0]

    level = divide(np.ones(len(prior)))

    def step(target: Array) -> tuple[Array, float]:
        free = divide(target)
        shift = free.sum() / level.sum()
        return free - shift * level, shift

    return step


def reach(*pairs: tuple[Array, Array]) -> float:
    """The longest step, up to 1, that keeps each positive array non-negative when moved along its direction."""
    return 1 / max(1.0, *(-float((direction / point).min()) for point, direction in pairs))


class _Differences:
    """The payoffs of each y's other actions less those of its leader, which stay exact when the leader has it all."""

    def __init__(self, columns: Array, starts: Array, owner: Array) -> None:
        self.columns, self.starts, self.owner, self.leaders = columns, starts, owner, starts
        self.others = np.delete(np.arange(len(owner)), starts)
        self.groups = owner[self.others]
        self.table = columns[self.others] - columns[starts[self.groups]]

    def follow(self, share: Array) -> None:
        """Make the action with the largest share the leader, wherever the leader has fallen well behind."""
        top = np.maximum.reduceat(share, self.starts)
        changed = share[self.leaders] < top / 4
        if changed.any():
            first = np.flatnonzero(share == top[self.owner])
            self.leaders = np.where(changed, first[np.searchsorted(first, self.starts)], self.leaders)
            self.others, rows = np.delete(np.arange(len(share)), self.leaders), np.flatnonzero(changed[self.groups])
            self.table[rows] = self.columns[self.others[rows]] - self.columns[self.leaders[self.groups[rows]]]

    def root(self, ease: Array, share: Array) -> Array:
        """A root of the sum over y of the covariance of its payoffs, weighted by `ease`."""
        from scipy.sparse import csr_array

        roots, shares = np.sqrt(ease[self.others]), share[self.others] / (1 + np.sqrt(share[self.leaders]))[self.groups]
        if len(self.others) == len(self.starts) and (self.groups == np.arange(len(self.starts))).all():
            return self.table * (roots * (1 - shares))[:, None]
        ends = np.searchsorted(self.groups, np.arange(len(self.starts) + 1))
        means = csr_array((shares, np.arange(len(shares)), ends), shape=(len(self.starts), len(shares))) @ self.table
        root = self.table - means[self.groups]
        root *= roots[:, None]
        return root


def solve_mixed_game(payoffs: Array, costs: Array, allowed: Array, tol: float) -> tuple[Array, Array]:
    """Choose a mix of actions at each y to minimise the largest expected payoff plus the expected cost.

    A general LP solver sees a dense matrix with a column for each y and action. Eliminating each y's mix leaves one
    row a theta, and the interior solution splits ties evenly where a vertex would break them arbitrarily.

    Args:
        payoffs: (y, actions, thetas), of order 1 once summed over y.
        costs: (y, actions).
        allowed: (y, actions); every y has an allowed action.
        tol: The duality gap to stop at.

    Returns:
        The mixes (y, actions) and the least favourable prior (thetas,).
    """
    count, mixes = payoffs.shape[2], allowed.astype(float)
    free = allowed.sum(axis=1) > 1
    free[0] |= not free.any()
    # The points with one action add a constant to each theta's payoff, which the first free point can carry.
    fixed, allowed = payoffs[allowed & ~free[:, None]].sum(axis=0), allowed & free[:, None]
    sizes = allowed[free].sum(axis=1)
    starts = np.cumsum(sizes) - sizes
    owner = np.repeat(np.arange(len(sizes)), sizes)
    columns, cost = payoffs[allowed], costs[allowed]
    columns[: sizes[0]] += fixed

    def total(values: Array) -> Array:
        return np.add.reduceat(values, starts)

    def least(values: Array) -> Array:
        return np.minimum.reduceat(values, starts)

    mix, prior = 1 / sizes[owner], np.full(count, 1 / count)
    risks, prices = mix @ columns, columns @ prior + cost
    excess = prices - least(prices)[owner]
    start = max(np.ptp(risks), mix @ excess, 1e-3)
    value = risks.max() + start
    slack, excess = value - risks, excess + start * sizes[owner] / min(count, len(cost))
    differences = _Differences(columns, starts, owner)
    best, best_gap, stalled = (mix, prior), np.inf, 0
    for _ in range(MAX_STEPS):
        risks, prices = mix @ columns, columns @ prior + cost
        gap = risks.max() + mix @ cost - least(prices).sum()
        products = mix @ excess + prior @ slack
        stalled = 0 if gap < 0.9 * best_gap or products > 0.1 * gap else stalled + 1
        if gap < best_gap:
            best, best_gap = (mix, prior), gap
        if not gap > tol or stalled > 2:
            break
        ease = mix / excess
        share = ease / total(ease)[owner]
        differences.follow(share)
        step = prior_step(differences.root(ease, share), prior, slack)
        mix_goal, prior_goal = -mix * excess, -prior * slack
        for corrected in (False, True):
            pull = mix_goal / excess
            push = (pull - share * total(pull)[owner])[differences.others] @ differences.table
            d_prior, d_value = step(push + prior_goal / prior + risks + slack - value)
            d_excess = np.zeros(len(mix))
            d_excess[differences.others] = differences.table @ d_prior
            d_excess += (total(pull) / total(ease) - total(share * d_excess))[owner]
            d_mix = pull - ease * d_excess
            d_mix[differences.leaders] -= total(d_mix)
            d_slack = (prior_goal - slack * d_prior) / prior
            primal, dual = reach((mix, d_mix), (slack, d_slack)), reach((prior, d_prior), (excess, d_excess))
            if not corrected:
                left = (mix + primal * d_mix) @ (excess + dual * d_excess)
                left += (prior + dual * d_prior) @ (slack + primal * d_slack)
                centre = (left / products) ** 2 * products / (len(cost) + count)
                mix_goal, prior_goal = mix_goal + centre - d_mix * d_excess, prior_goal + centre - d_prior * d_slack
        primal, dual = 0.995 * primal, 0.995 * dual
        mix, slack, value = mix + primal * d_mix, slack + primal * d_slack, value + primal * d_value
        prior, excess = prior + dual * d_prior, excess + dual * d_excess
        mix, prior = mix / total(mix)[owner], prior / prior.sum()
    mixes[allowed] = best[0]
    return mixes, best[1]

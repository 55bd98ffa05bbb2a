"""Bayes rules that step through a ladder of actions as one continuous number varies.

With finitely many thetas and a convex, piecewise-linear loss, the Bayes action is one of finitely many, and each rung
of that ladder is taken wherever it beats the one below. The thresholds move smoothly with the prior, so Newton's
method applies although the loss has no curvature.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial import legendre

from decisolve.arrays import Array
from decisolve.posteriors.distributions.roots import find_roots
from decisolve.rules.games.replies import Reply
from decisolve.rules.games.table import Table
from decisolve.rules.model.choices import Choice
from decisolve.rules.model.grids import Cells, Nodes, gauss


class Thresholds:
    """The Bayes rules of a table on `nodes`, among the rising actions `ladder`.

    Between nodes the densities are polynomials, so a rule's risk is exact wherever its thresholds lie.
    """

    def __init__(self, table: Table, nodes: Nodes, ladder: Array) -> None:
        self.table, self.ladder, self.edges, self.y = table, ladder, nodes.edges, nodes.points[:, 0]
        self.weights = np.tile(gauss(nodes.order)[1], len(nodes.edges) - 1)
        losses = table.scorer.table(ladder, table.thetas)
        self.bottom, self.rises = losses[0] - table.offsets, np.diff(losses, axis=0)
        self.order = order = nodes.order
        # The Legendre coefficients of a density on a panel, from the probabilities of its nodes.
        self.to_series = legendre.legvander(gauss(order)[0], order - 1).T * (np.arange(order) + 0.5)[:, None]
        self.series = self.to_series @ table.probabilities.reshape(-1, order, len(table.thetas))
        self.before = np.cumsum(2 * self.series[:, 0], axis=0) - 2 * self.series[:, 0]

    def __call__(self, prior: Array, near: object = None, accuracy: float = 0.0) -> Reply:
        """The Bayes rule for `prior`. It is exact, so it needs neither a start nor an accuracy."""
        taken, rungs, moves, places, slopes = self._steps(prior)
        panels, shares = self._locate(places)
        rises, rows = self.rises[rungs], np.searchsorted(panels, np.arange(len(self.edges)))
        basis = legendre.legvander(shares, self.order - 1)
        integrals = legendre.legval(shares, legendre.legint(np.eye(self.order), lbnd=-1)).T
        below, density = self.before[panels], np.empty(rises.shape)
        for panel in np.unique(panels):
            at = slice(rows[panel], rows[panel + 1])
            below[at] += integrals[at] @ self.series[panel]
            density[at] = basis[at] @ self.series[panel]
        # A rung that is taken at the end counts throughout, less the data before each step up to it, plus those before
        # each step down.
        risks = self.bottom + taken[-1] @ self.rises - moves @ (rises * below)
        root = rises * density / np.sqrt(np.abs(slopes) + 1e-300)[:, None]
        actions = self.ladder[taken.sum(axis=1)]
        return Reply(actions, risks, root, actions)

    def rule(self, prior: Array) -> tuple[Cells, Choice]:
        """The Bayes rule for `prior`, as an action for each cell between its thresholds."""
        taken, _, moves, places, _ = self._steps(prior)
        actions = self.ladder[taken[0].sum() + np.cumsum([0, *moves, 0])]
        return Cells(np.append(places, self.edges[-1])), Choice.pure(actions)

    def _steps(self, prior: Array) -> tuple[Array, ...]:
        """Which rungs are taken (nodes, rungs); and each step's rung, direction, place and steepness, in order."""
        costs = self.table.probabilities @ (self.rises * prior).T
        taken = costs < 0
        nodes, rungs = np.nonzero(taken[1:] != taken[:-1])
        series = self.to_series @ costs.reshape(-1, self.order, len(self.rises))

        def cost(steps: Array, y: Array, series: Array = series) -> Array:
            panels, shares = self._locate(y)
            own = np.moveaxis(series[panels, :, rungs[steps, None]], -1, 0)
            return legendre.legval(shares, own, tensor=False)

        ends = [costs[at, rungs] / self.weights[at] for at in (nodes, nodes + 1)]
        places = find_roots(cost, self.y[nodes], self.y[nodes + 1], *ends)[1]
        slopes = cost(np.arange(len(rungs)), places[:, None], legendre.legder(series, axis=1))[:, 0]
        order = np.argsort(places, kind="stable")
        moves = np.where(taken[nodes, rungs], -1, 1)
        return taken, rungs[order], moves[order], places[order], slopes[order]

    def _locate(self, y: Array) -> tuple[Array, Array]:
        """The panel of each point, and its place there between -1 and 1."""
        panels = np.searchsorted(self.edges[1:-1], y)
        low, high = self.edges[panels], self.edges[panels + 1]
        return panels, (2 * y - low - high) / (high - low)

"""Newton's method for games on one continuous number whose Bayes rules are staircases.

Over a range their least favourable priors are often continuous, so adding the worst thetas would never end. They are
solved once, on the grid, which leaves a gap of the order of its spacing squared.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from decisolve.rules.games.game import Game, Stage
from decisolve.rules.games.newton import threshold_play
from decisolve.rules.games.table import MAX_WORKING, Play
from decisolve.rules.games.thresholds import Thresholds
from decisolve.rules.model.factors import Coordinate
from decisolve.rules.model.grids import Grid, Nodes, data_grid
from decisolve.rules.risk.search import worst_case


def solve_staircase(game: Game) -> Stage | None:
    """The solution if the support of the data moves over a range, or if a convex loss has kinks; otherwise None."""
    factor, scorer = game.laws.factors[0], game.scorer
    is_one_number = game.laws.width == game.laws.continuous == 1
    if not is_one_number or not isinstance(factor, Coordinate) or scorer.is_discrete or len(game.axes) > 1:
        return None
    if factor.support_moves:
        # A density jumps at the end of its support, so nodes would not serve between the thetas of the grid.
        return solve_on_cells(game) if game.box else None
    if not scorer.loss.has_kinks or len(game.thetas) > MAX_WORKING or not scorer.is_convex(game.thetas):
        return None
    return _on_thresholds(game)


def solve_on_cells(game: Game, halvings: int = 0) -> Stage | None:
    """The best rule that is constant on cells, whose risk is exact at any theta; None if the loss has no curvature."""
    stage = game.smooth_once(game.tol, cells=True, halvings=halvings)
    return None if stage is None else _checked(game, stage.grid, stage.play)


def _on_thresholds(game: Game) -> Stage | None:
    grid = data_grid(game.laws, cells=False, halvings=1)
    table, nodes = game.table(grid), grid.axes[0]
    assert isinstance(nodes, Nodes)
    if (knots := table.knots()) is None or not 1 < len(ladder := np.unique(knots)) <= 2 * MAX_WORKING:
        return None
    ladder = ladder[np.append(True, np.diff(ladder) > 1e-11 * np.ptp(ladder))]
    # With any curvature, the Bayes actions lie between the rungs.
    between = (ladder[:-1, None] + ladder[1:, None]) / 2
    if game.scorer.loss.derivatives(between, game.scorer.examples.shared, {}, 2)[2].any():
        return None
    cells, play = threshold_play(Thresholds(table, nodes, ladder), game.tol)
    return _checked(game, Grid((cells,)), play)


def _checked(game: Game, grid: Grid, play: Play) -> Stage:
    """The exact risks of a rule on cells, its worst case over any range, and a bound for rules that see more."""
    table, choice, prior = game.table(grid), play.choice, play.prior
    risks = table.risks(choice)
    fine, rows = data_grid(game.laws, cells=False), np.flatnonzero(prior)
    nodes = game.table(fine).columns(rows)
    own = prior[rows] @ nodes.risks(choice.rows(grid.locate(fine.points)))
    # What a Bayes action gains on the rule is not smooth in the data, so its quadrature is given a wide margin.
    found, proven = (prior @ risks - 2 * max(own - value, 0.0) for value in nodes.reply(prior[rows])[1:])
    doubt = np.abs(risks - play.risks).max()
    play = replace(play, risks=risks, bayes_risk=found - doubt, lower_bound=proven - doubt)
    if game.box is None:
        return Stage(grid, table, play)
    place, height = worst_case(lambda at: game.risks(grid, choice, at), game.box, game.axes, play.goal(game.tol) / 20)
    return Stage(grid, table.extended(game.table_at(grid, place)), play.at_more_thetas(np.array([height])))

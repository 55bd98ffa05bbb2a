"""Minimax over a range for a numerical action whose loss jumps, on discrete data.

A rule that is fitted to some thetas leaves holes between them. With the actions on a lattice, the risk is smooth
between finitely many jumps, so thetas beside those stand for the whole range, at a cost of the order of the spacing.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from decisolve.rules.games.game import Game, Stage
from decisolve.rules.games.mixing import Budget, mixed_play
from decisolve.rules.model.choices import Choice
from decisolve.rules.model.scoring import Scorer
from decisolve.rules.risk.search import beside_jumps
from decisolve.spaces import Finite

_MAX_ACTIONS, _MAX_CANDIDATES = 256, 2**15


def on_lattice(game: Game, stage: Stage) -> Stage:
    """`stage`, with the best rule on a lattice of actions if that is better."""
    scorer, grid, box, old = game.scorer, stage.grid, game.box, stage.play
    count = min(_MAX_ACTIONS, _MAX_CANDIDATES // grid.size)
    if box is None or len(game.axes) > 1 or not game.jumps or count < 128 or old.gap < 1e-3 * old.spread:
        return stage
    if scorer.space.constraints or (knots := game.table(grid).knots()) is None:
        return stage
    actions = np.linspace(knots.min(), knots.max(), count)
    actions = np.unique(actions.round() if scorer.is_discrete else actions)
    table = stage.table.extended(game.table_at(grid, box.thetas(beside_jumps(scorer, actions, box, game.axes[0]))))
    options = Scorer(scorer.function, Finite(actions.tolist()), scorer.examples)
    budget, floor = Budget(scorer, jumps=True), np.zeros(len(table.thetas))
    found = mixed_play(replace(table, scorer=options), table.first_rows(64), 1e-3, budget, floor, None).choice
    choice = Choice(actions[found.actions.astype(np.intp)], found.weights)
    table, play = game.search(grid, table, replace(old, choice=choice, risks=table.risks(choice)).with_best_prior(old))
    return Stage(grid, table, play) if play.gap < old.gap else stage

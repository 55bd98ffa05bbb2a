"""A minimax rule: pick the method, turn its table into a rule, and check that rule afresh."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from decisolve.arrays import Array
from decisolve.rules.choices import Choice, Policy
from decisolve.rules.game import Game, Stage
from decisolve.rules.grids import Cells, Grid, Nodes
from decisolve.rules.mixing import Budget, mixed_play
from decisolve.rules.policies import BayesOnAtoms, Lookup
from decisolve.rules.priors import Atoms
from decisolve.rules.risk import RiskCurve
from decisolve.rules.search import worst_case
from decisolve.rules.steps import purified
from decisolve.rules.table import Play, Table
from decisolve.rules.thetas import Thetas


@dataclass(frozen=True)
class Outcome:
    """A stage whose risks and bounds hold for the real data; its rule; and the error of their integration."""

    stage: Stage
    policy: Policy
    error: float = 0.0

    @property
    def play(self) -> Play:
        """The rule's risks, the prior and the bounds."""
        return self.stage.play

    @property
    def doubt(self) -> float:
        """How far the rule may be from minimax."""
        return self.play.gap + self.error


def solve_game(game: Game, grid: Grid | None = None) -> Outcome:
    """Newton's method where it closes the gap, and otherwise linear programs, on `grid` if it is given."""
    smooth = _by_newton(game)
    if smooth is not None:
        # On continuous data, a rule that is constant on cells cannot improve on a nearly closed gap.
        enough = 1e-4 * smooth.play.spread if game.laws.continuous else 0.0
        if smooth.doubt <= max(4 * smooth.play.goal(game.tol), enough):
            return smooth
    mixed = _by_mixing(game, grid)
    return mixed if smooth is None or mixed.doubt < smooth.doubt else smooth


def policy_of(game: Game, stage: Stage) -> Policy:
    """The rule that a stage stands for, at any data."""
    reserve = BayesOnAtoms(game.scorer, game.model, Atoms.of(game.thetas, np.ones(len(game.thetas))))
    bayes = BayesOnAtoms(game.scorer, game.model, Atoms.of(stage.table.thetas, stage.play.prior), reserve)
    if any(isinstance(axis, Nodes) for axis in stage.grid.axes):
        return bayes
    return Lookup(stage.grid, stage.play.choice, stage.table.probabilities.max(axis=1) > 1e-250, bayes)


def _by_newton(game: Game) -> Outcome | None:
    best, known = None, None
    for halvings in range(3 if game.laws.continuous < 2 else 1):
        stage = game.smooth(halvings, known)
        if stage is None:
            return best
        if not game.laws.continuous:
            return Outcome(stage, policy_of(game, stage))
        if stage.play.gap > 1e-3 * stage.play.spread:
            return best
        outcome = _integrated_afresh(game, stage)
        best = outcome if best is None or outcome.doubt < best.doubt else best
        if outcome.doubt <= max(4 * stage.play.goal(game.tol), 2 * stage.play.gap):
            break
        known = None if game.box is None else stage.table.thetas[_heaviest(stage.play.prior, 256)]
    return best


def _integrated_afresh(game: Game, stage: Stage) -> Outcome:
    """Check the fixed quadrature of a table against adaptive integration, and use that wherever they differ."""
    table, play, policy = stage.table, stage.play, policy_of(game, stage)
    curve = RiskCurve(game.scorer, game.model, policy)
    count = 12 if game.laws.continuous == 1 else 4
    rows = np.unique([*_heaviest(play.prior, count), *table.thetas.spread_out(count), play.risks.argmax()])
    values, errors = curve(table.thetas[rows])
    mismatch = float(np.abs(values - table.offsets[rows] - play.risks[rows]).max())
    if mismatch <= play.goal(game.tol) or game.laws.continuous > 1:
        risks = play.risks.copy()
        risks[rows] = values - table.offsets[rows]
        play = replace(play, risks=risks, lower_bound=play.lower_bound - mismatch)
        return Outcome(replace(stage, play=play), policy, max(mismatch, errors.max()))
    values, errors = curve(table.thetas)
    risks = values - table.offsets
    shift = play.prior @ (risks - play.risks)
    play = replace(play, risks=risks, bayes_risk=play.bayes_risk + shift, lower_bound=play.lower_bound + shift)
    play = replace(play, lower_bound=play.lower_bound - play.prior @ errors)
    if game.box is not None:
        place, height = worst_case(lambda thetas: curve(thetas)[0] - game.offset(thetas), game.box, game.axes)
        table = table.extended(game.table_at(stage.grid, place))
        play = replace(play, risks=np.append(risks, height), prior=np.append(play.prior, 0.0))
    return Outcome(Stage(stage.grid, table, play), policy, errors.max())


def _by_mixing(game: Game, grid: Grid | None) -> Outcome:
    stage = game.undominated(game.mixed(grid))
    if not game.laws.continuous:
        stage = _with_even_ties(game, stage)
        return Outcome(stage, policy_of(game, stage))
    # The risks of a rule that is constant on cells are exact. But other rules see more, so the bound is integrated.
    play, thetas = stage.play, stage.table.thetas
    rows = _heaviest(play.prior, 2048 if game.laws.continuous == 1 else 16)
    prior = Atoms.of(thetas[rows], play.prior[rows])
    risks, errors = RiskCurve(game.scorer, game.model, BayesOnAtoms(game.scorer, game.model, prior))(prior.thetas)
    bayes_risk = float(prior.weights @ (risks - stage.table.offsets[rows]))
    lower_bound = bayes_risk - (play.bayes_risk - play.lower_bound) - prior.weights @ errors
    weights = np.bincount(rows, prior.weights, len(thetas))
    stage = _without_mixing(
        game, replace(stage, play=replace(play, prior=weights, bayes_risk=bayes_risk, lower_bound=lower_bound))
    )
    return Outcome(stage, policy_of(game, stage), float(prior.weights @ errors))


def _without_mixing(game: Game, stage: Stage) -> Stage:
    """The same rule with thresholds in place of its mixed cells, if that is as good."""
    cells = stage.grid.axes[0]
    if len(stage.grid.axes) > 1 or not isinstance(cells, Cells) or not stage.play.choice.mixed.any():
        return stage
    cells, choice = purified(cells, stage.play.choice)
    grid = Grid((cells,))
    table = replace(stage.table, probabilities=grid.probabilities(game.model.at(stage.table.thetas).expanded))
    return _if_as_good(game, stage, grid, table, choice)


def _with_even_ties(game: Game, stage: Stage) -> Stage:
    """The same rule with equal chances for the actions that it mixes, if that is as good."""
    choice = stage.play.choice
    if not choice.mixed.any():
        return stage
    even = Choice(choice.actions, 1.0 * (choice.weights > 1e-3)).compact()
    return _if_as_good(game, stage, stage.grid, stage.table, even, undominated=True)


def _if_as_good(game: Game, stage: Stage, grid: Grid, table: Table, choice: Choice, undominated: bool = False) -> Stage:
    old = stage.play
    new, allowed = replace(old, choice=choice, risks=table.risks(choice)), max(old.goal(game.tol), 1.5 * old.gap)
    changes = new.risks - old.risks
    if new.gap > allowed or (undominated and changes.min() > -allowed and changes.max() > 1e-6 * old.spread):
        return stage
    if game.box is not None:
        table, new = game.search(grid, table, new)
    return Stage(grid, table, new) if new.gap <= 2 * allowed else stage


def least_favourable(game: Game, stage: Stage) -> Atoms:
    """The prior without the traces that an interior solution leaves, and with each cluster of a range made one atom."""
    play, thetas = stage.play, stage.table.thetas
    full = Atoms.of(thetas, play.prior)
    if game.box is None and play.smooth:
        idle = (play.prior < 1e-9 * play.prior.max()) & (play.risks < play.bayes_risk - 1e-7 * play.spread)
        return Atoms.of(thetas, play.prior * ~idle)

    def value(atoms: Atoms) -> float:
        return game.table_at(stage.grid, atoms.thetas).reply(atoms.weights)[1]

    def reweighted(atoms: Atoms) -> Atoms:
        # Where the Bayes rule is not unique the Bayes risk has a ridge, which a small change of weight falls off.
        if len(atoms.thetas) > 32 or game.scorer.options is None:
            return atoms
        table = game.table_at(stage.grid, atoms.thetas)
        return Atoms.of(atoms.thetas, mixed_play(table, np.arange(len(atoms.thetas)), game.tol, Budget()).prior)

    forms = [Atoms.of(thetas, play.prior * (play.prior > least * play.prior.max())) for least in (1e-4, 1e-8, 1e-12)]
    if game.box is not None:
        forms = [_merged(form, radius) for form in forms[:2] for radius in (1e-2, 1e-3)] + forms
    forms = [form for form in forms if len(form.thetas) < len(full.thetas)]
    least = value(full) - play.goal(game.tol) / 2 if forms else 0.0
    return next((form for form in map(reweighted, forms) if value(form) >= least), full)


def _merged(atoms: Atoms, radius: float) -> Atoms:
    """Each group of atoms within `radius` of its heaviest, in the unit cube, at their centre of mass."""
    points, group = atoms.thetas.coordinates(), np.full(len(atoms.thetas), -1)
    for row in np.argsort(-atoms.weights):
        if group[row] < 0:
            group[(group < 0) & (np.abs(points - points[row]).max(axis=1) <= radius)] = row
    members = group == np.unique(group)[:, None]
    weights, values = members @ atoms.weights, atoms.thetas.array
    centres = np.tensordot(members * atoms.weights / weights[:, None], values, axes=1)
    return Atoms(Thetas(np.clip(centres, values.min(axis=0), values.max(axis=0))), weights)


def _heaviest(prior: Array, count: int) -> Array:
    return np.sort(np.argsort(-prior)[: min(count, (prior > 1e-13 * prior.max()).sum())])

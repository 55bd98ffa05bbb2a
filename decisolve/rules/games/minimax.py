"""A minimax rule: pick the method, turn its table into a rule, and check that rule afresh."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from decisolve.arrays import Array
from decisolve.rules.bayes.policies import BayesOnAtoms
from decisolve.rules.bayes.priors import Atoms
from decisolve.rules.games.game import Game, Stage
from decisolve.rules.games.lattice import on_lattice
from decisolve.rules.games.mixing import Budget, mixed_play
from decisolve.rules.games.staircases import solve_on_cells, solve_staircase
from decisolve.rules.games.steps import purified
from decisolve.rules.games.table import Play, Table, heaviest
from decisolve.rules.model.choices import Choice, Policy
from decisolve.rules.model.grids import MAX_TABLE, Cells, Grid, Nodes
from decisolve.rules.model.lookup import Lookup
from decisolve.rules.model.scoring import REALS, Scorer
from decisolve.rules.model.thetas import Thetas
from decisolve.rules.risk.curve import RiskCurve
from decisolve.rules.risk.search import peaks

_MAX_NODES, _MANY_ATOMS = 12_000, 100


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
    if grid is None and (stairs := solve_staircase(game)):
        smooth = _exact(game, stairs)
        enough = 1e-3 * stairs.play.spread if game.box else 4 * stairs.play.goal(game.tol)
    elif (found := _by_newton(game)) is not None:
        # On continuous data, a rule that is constant on cells cannot improve on a nearly closed gap.
        near = 1e-4 * found.play.spread if game.laws.continuous else 0.0
        smooth, enough = found, max(4 * found.play.goal(game.tol), near)
    else:
        return _by_mixing(game, grid)
    return smooth if smooth.doubt <= enough else min(smooth, _by_mixing(game, grid), key=lambda found: found.doubt)


def _exact(game: Game, stage: Stage) -> Outcome:
    """The outcome of a stage whose table is no approximation: one of values, or of cells."""
    return Outcome(stage, policy_of(game, stage))


def policy_of(game: Game, stage: Stage) -> Policy:
    """The rule that a stage stands for, at any data."""
    bayes = _bayes(game, Atoms.of(stage.table.thetas, stage.play.prior))
    if any(isinstance(axis, Nodes) for axis in stage.grid.axes):
        return bayes
    known = stage.table.probabilities.max(axis=1) > 1e-250
    return Lookup(stage.grid, stage.play.choice, known, bayes, numerical=game.scorer.options is None)


def _bayes(game: Game, prior: Atoms) -> BayesOnAtoms:
    reserve = BayesOnAtoms(game.scorer, game.model, Atoms.of(game.thetas, np.ones(len(game.thetas))))
    return BayesOnAtoms(game.scorer, game.model, prior, reserve)


def _by_newton(game: Game) -> Outcome | None:
    """On continuous data the table's quadrature is checked by another, and made finer if it fails."""
    stage, halvings = game.smooth(), 0
    if stage is None or not game.laws.continuous:
        return None if stage is None else _exact(game, stage)
    is_costly = game.laws.continuous > 1 or not game.scorer.loss.traced
    for last in (False, False, True):
        play = stage.play
        if play.gap > 1e-3 * play.spread:
            return None
        rows = np.unique([*heaviest(play.prior, 12), *stage.table.thetas.spread_out(8), play.risks.argmax()])
        # A range is never certified, so it needs less of a margin.
        allowed = max(play.goal(game.tol) * (1 if game.box is None else 2), play.gap)
        outcome = _integrated(game, stage, rows, adaptive=False)
        if is_costly or (game.scorer.is_smooth and outcome.error <= allowed):
            return outcome
        # Kinks can make the rule so steep that every integral of it is slow, and a search needs hundreds.
        # So can a least favourable prior that is continuous, as theirs is on a wide range.
        is_dense = (
            game.scorer.loss.has_kinks and not halvings and len(heaviest(play.prior, 2 * _MANY_ATOMS)) > _MANY_ATOMS
        )
        is_steep = is_dense or outcome.error > 1e-4 * play.spread
        if is_steep and len(game.axes) == game.laws.width == 1 and (stairs := solve_on_cells(game, 4)):
            return _exact(game, stairs)
        if (outcome := _integrated(game, stage, rows)).error <= allowed:
            return outcome
        # A kink in the loss or the rule leaves an error that falls with the cube of the panels' width.
        room = int(np.log2(min(_MAX_NODES, MAX_TABLE / 8 / len(play.prior)) / stage.grid.size))
        if last or room < 1:
            break
        halvings += min(room, 1 + int(np.log(outcome.error / allowed) / np.log(8)))
        finer = game.smooth(stage, halvings)
        if finer is None or finer.play.gap > outcome.doubt:
            break
        stage = finer
    return _integrated_throughout(game, stage, outcome.error)


def _integrated(game: Game, stage: Stage, rows: Array, *, adaptive: bool = True) -> Outcome:
    """The stage with better integrals at the thetas `rows`. How far they are from the table's is its error."""
    table, play, policy = stage.table, stage.play, policy_of(game, stage)
    thetas, risks, errors_at = table.thetas[rows], play.risks.copy(), np.zeros(len(play.risks))
    if adaptive:
        values, errors = RiskCurve(game.scorer, game.model, policy)(thetas)
    else:
        # A second fixed quadrature solves at far fewer points.
        grid = Grid(tuple(axis.halved() if isinstance(axis, Nodes) else axis for axis in stage.grid.axes))
        values, errors = game.scorer.on_grid(policy(grid.points), grid, game.model.at(thetas), thetas), 0.0 * rows
    risks[rows] = values - table.offsets[rows]
    mismatch = float(np.abs(risks - play.risks).max())
    errors_at[:], errors_at[rows] = mismatch, errors
    shift = play.prior @ (risks - play.risks)
    lower_bound = play.lower_bound + shift - play.prior @ errors_at
    play = replace(play, risks=risks, bayes_risk=play.bayes_risk + shift, lower_bound=lower_bound)
    return Outcome(replace(stage, play=play), policy, float(errors_at.max(initial=mismatch)))


def _integrated_throughout(game: Game, stage: Stage, mismatch: float) -> Outcome:
    """Adaptive integrals wherever a table that is off by `mismatch` could hide the worst case."""
    play = stage.play
    rows = np.union1d(np.flatnonzero(play.risks >= play.risks.max() - 10 * mismatch), heaviest(play.prior, 256))
    outcome = _integrated(game, stage, rows)
    table, play, curve = stage.table, outcome.play, RiskCurve(game.scorer, game.model, outcome.policy)
    if game.box is not None and mismatch > 1e-7 * play.spread:
        box, known = game.box, play.risks[: len(game.thetas)]
        risks = lambda points: curve(box.thetas(points))[0] - game.offset(box.thetas(points))
        places, heights = peaks(risks, game.axes, known, play.risks.max() - mismatch, mismatch / 10)
        table = table.extended(game.table_at(stage.grid, box.thetas(places[:1])))
        play = play.at_more_thetas(heights[:1])
    error = curve(table.thetas[[play.risks.argmax()]])[1][0]
    return Outcome(Stage(stage.grid, table, play), outcome.policy, error)


def _by_mixing(game: Game, grid: Grid | None) -> Outcome:
    stage = game.undominated(game.mixed(grid))
    if not game.laws.continuous:
        return _exact(game, _with_even_ties(game, on_lattice(game, stage)))
    # The risks of a rule that is constant on cells are exact. But other rules see more, so the bound is integrated.
    play, thetas = stage.play, stage.table.thetas
    rows = heaviest(play.prior, 2048 if game.laws.continuous == 1 else 16)
    prior = Atoms.of(thetas[rows], play.prior[rows])
    bayes = _bayes(game, prior)
    # Unlike the Bayes rule's loss, the least posterior risk has no jumps in the data, and it has the same average.
    risks, errors = RiskCurve(Scorer(lambda a, _: a, REALS, thetas), game.model, bayes.least_risks)(prior.thetas)
    bayes_risk = float(prior.weights @ (risks - stage.table.offsets[rows]))
    lower_bound = bayes_risk - (play.bayes_risk - play.lower_bound) - prior.weights @ errors
    weights = np.bincount(rows, prior.weights, len(thetas))
    play = replace(play, prior=weights, bayes_risk=bayes_risk, lower_bound=lower_bound)
    stage = _without_mixing(game, replace(stage, play=play))
    outcome = Outcome(stage, policy_of(game, stage), float(prior.weights @ errors))
    if game.laws.continuous == 1 or game.box is not None:
        return outcome
    # Cells are coarse in two dimensions, and the Bayes rule of their prior is often better than their own.
    play = stage.play
    risks = stage.table.risks(bayes(stage.grid.points))
    rows = np.flatnonzero(risks >= risks.max() - 20 * max(play.gap, risks.max() - play.bayes_risk))
    if len(rows) > 48:
        return outcome
    values, errors = RiskCurve(game.scorer, game.model, bayes)(thetas[rows])
    risks[rows] = values - stage.table.offsets[rows]
    other = Outcome(replace(stage, play=replace(play, risks=risks)), bayes, max(outcome.error, errors.max()))
    return min(outcome, other, key=lambda found: found.doubt)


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
    # A plainer rule is worth a little of a small gap, but none of a wide one.
    new, margin = replace(old, choice=choice, risks=table.risks(choice)), 1e-4 * old.spread
    allowed = max(old.goal(game.tol), old.gap + min(old.gap / 2, margin))
    changes = new.risks - old.risks
    if new.gap > allowed or (undominated and changes.min() > -allowed and changes.max() > 1e-6 * old.spread):
        return stage
    if game.box is not None:
        table, new = game.search(grid, table, new)
    return Stage(grid, table, new) if new.gap <= allowed + min(allowed, margin) else stage


def least_favourable(game: Game, stage: Stage) -> Atoms:
    """The prior without the traces that an interior solution leaves, and with each cluster of a range made one atom."""
    play, thetas = stage.play, stage.table.thetas
    full = Atoms.of(thetas, play.prior)
    if play.smooth and (game.box is None or isinstance(stage.grid.axes[0], Cells)):
        idle = (play.prior < 1e-9 * play.prior.max()) & (play.risks < play.bayes_risk - 1e-7 * play.spread)
        return Atoms.of(thetas, play.prior * ~idle)

    def value(atoms: Atoms) -> float:
        return game.table_at(stage.grid, atoms.thetas).reply(atoms.weights)[1]

    def reweighted(atoms: Atoms) -> Atoms:
        # Where the Bayes rule is not unique the Bayes risk has a ridge, which a small change of weight falls off.
        if len(atoms.thetas) > 32 or game.scorer.options is None:
            return atoms
        table, rows = game.table_at(stage.grid, atoms.thetas), np.arange(len(atoms.thetas))
        return Atoms.of(atoms.thetas, mixed_play(table, rows, game.tol, Budget(game.scorer), 0.0 * rows, None).prior)

    forms = [Atoms.of(thetas, play.prior, least) for least in (1e-4, 1e-8, 1e-12)]
    if game.box is not None:
        forms = [_merged(form, radius) for form in forms[:2] for radius in (3e-2, 5e-3, 5e-4)] + forms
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

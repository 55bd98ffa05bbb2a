"""Rules that step from one action to another as continuous data vary: where their steps are."""

from __future__ import annotations

import numpy as np

from decisolve.arrays import Array
from decisolve.rules.games.table import Play, Table
from decisolve.rules.model.choices import Choice, Policy
from decisolve.rules.model.grids import MAX_TABLE, Cells, Grid

# A step that is misplaced within a cell of this probability costs about its square.
_FINE_MASS = 1e-6
_MAX_CELLS = 6000


def finer_cells(grid: Grid, table: Table, play: Play) -> Grid | None:
    """The grid with the cells on both sides of each step cut up; None if they are fine enough, or too many."""
    along = [number for number, axis in enumerate(grid.axes) if isinstance(axis, Cells)]
    if len(along) != 1:
        return None
    axis = grid.axes[along[0]]
    assert isinstance(axis, Cells)
    lines = np.moveaxis(np.arange(grid.size).reshape(grid.shape), along[0], 0).reshape(len(axis.points), -1)
    steps = play.choice.rows(lines[:-1].ravel()).distance(play.choice.rows(lines[1:].ravel())) > 0.02
    beside = np.pad(steps.reshape(len(lines) - 1, -1), ((1, 1), (0, 0)))
    masses = (table.probabilities @ play.prior)[lines] * (beside[:-1] | beside[1:])
    cells = 1 + np.flatnonzero(masses.max(axis=1)[1:-1] > _FINE_MASS)
    # A numerical action has many candidates in each cell, so its linear programs are far larger.
    most = _MAX_CELLS if table.scorer.options is not None else max(500, 60_000 // int(np.count_nonzero(play.prior)))
    most = min(most, _MAX_CELLS, MAX_TABLE // len(table.thetas))
    room = most // lines.shape[1] - len(lines)
    if not len(cells) or room < len(cells) / 4:
        return None
    cells = cells[np.argsort(-masses.max(axis=1)[cells])[:room]]
    finer = axis.split(cells, min(12, 1 + room // len(cells)))
    if len(finer.edges) == len(axis.edges):
        return None
    return Grid((*grid.axes[: along[0]], finer, *grid.axes[along[0] + 1 :]))


def purified(cells: Cells, choice: Choice) -> tuple[Cells, Choice]:
    """A rule that does not randomise: each run of mixed cells is shared out among its actions, by width."""
    mixed = choice.mixed & (np.arange(len(cells.points)) % len(cells.edges) > 0)
    ends, actions, cell = [], [], 0
    while cell < len(mixed):
        if not mixed[cell]:
            ends.append(cells.edges[min(cell, len(cells.edges) - 1)])
            actions.append(choice.actions[cell, 0])
            cell += 1
            continue
        stop = cell + int(np.argmin(mixed[cell:]))
        run, widths = choice.rows(slice(cell, stop)), np.diff(cells.edges[cell - 1 : stop])
        options = run.distinct()
        shares = run.shares(options)
        # The action on the left goes on, and the one on the right begins early; others follow their centres of mass.
        centres = (np.cumsum(widths) * widths) @ shares / (widths @ shares)
        sides = Choice.pure(np.array([actions[-1], choice.actions[stop, 0]])).shares(options)
        order = np.lexsort((centres, sides[1] - sides[0]))
        ends += list(np.minimum(cells.edges[cell - 1] + np.cumsum((widths @ shares)[order]), cells.edges[stop - 1]))
        actions += list(options[order])
        cell = stop
    return Cells(np.array(ends[:-1])), Choice.pure(np.array(actions))


def around_steps(cells: Cells, policy: Policy) -> Cells:
    """The cells, with edges at the steps of a rule of one number, and closing in on them from both sides."""
    probes = cells.split(np.arange(len(cells.points)), 8).edges
    choice = policy(probes[:, None])
    steps = np.flatnonzero(choice.rows(slice(-1)).distance(choice.rows(slice(1, None))) > 0.02)
    if not 0 < len(steps) <= 64:
        return cells
    low, high, before = probes[steps], probes[steps + 1], choice.rows(steps)
    widths = high - low
    for _ in range(50):
        middle = (low + high) / 2
        same = before.distance(policy(middle[:, None])) <= 0.02
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    ladder: Array = np.outer([-1.0, 1.0], 8.0 ** -np.arange(8)).ravel()
    return Cells(np.union1d(cells.edges, np.append(low, low[:, None] + widths[:, None] * ladder)))

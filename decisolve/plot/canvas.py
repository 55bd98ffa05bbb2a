"""What the pictures share: their axes, their colours, and text that is shown as it was written."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.display.table import optional_module
from decisolve.display.text import brief
from decisolve.errors import DecisionError

MAIN, ACCENT, MUTED = "C0", "C3", "0.6"

# matplotlib would read what lies between two dollar signs as a formula.
PLAIN = {"parse_math": False, "usetex": False}


def one_axes(ax: Any) -> Any:
    """The user's axes, or those of a new figure."""
    return panels(ax, 1)[0]


def panels(ax: Any, count: int) -> Array:
    """The user's `count` axes, or a new figure's, side by side."""
    if ax is None:
        size = (6.4, 4) if count == 1 else (4.2 * count, 3.6)
        pyplot = optional_module("matplotlib.pyplot", "ds.plot")
        ax = pyplot.subplots(1, count, figsize=size, layout="constrained")[1]
    axes = np.array(ax, dtype=object).ravel()
    if len(axes) != count or not all(hasattr(each, "plot") for each in axes):
        raise DecisionError(f"This picture needs {count} matplotlib axes. Pass ax=plt.subplots(1, {count})[1].")
    return axes


def legend(ax: Any, entries: Sequence[tuple[Any, str]]) -> None:
    """Add (artist, label) pairs to the legend. A label may start with an underscore, which would otherwise hide it."""
    for artist, label in entries:
        artist.set_label(f"\N{ZERO WIDTH SPACE}{label}" if label.startswith("_") else label)
    for text in ax.legend(fontsize="small").get_texts():
        text.set(text=text.get_text().removeprefix("\N{ZERO WIDTH SPACE}"), **PLAIN)


def name_ticks(axis: Any, names: Sequence[Any]) -> None:
    """Label the positions 0, 1, ... with the user's own values."""
    axis.set_ticks(range(len(names)), [brief(name) for name in names], **PLAIN)


def whole_ticks(axis: Any) -> None:
    """Put ticks on whole numbers only."""
    axis.set_major_locator(optional_module("matplotlib.ticker", "ds.plot").MaxNLocator(integer=True))


def heat_map(ax: Any, points: Array, values: Array, label: str, *, fill: bool = False, **style: Any) -> None:
    """Colour (points, 2) by their values: as cells if they form a grid, else as dots unless they `fill` a range."""
    (xs, columns), (ys, rows) = (np.unique(side, return_inverse=True) for side in points.T)
    if min(len(xs), len(ys)) > 1 and len(xs) * len(ys) <= 4 * len(points):
        cells = np.full((len(ys), len(xs)), np.nan)
        cells[rows, columns] = values
        image = ax.pcolormesh(xs, ys, np.ma.masked_invalid(cells), shading="nearest", rasterized=True, **style)
    elif fill and min(len(xs), len(ys)) > 1:
        image = ax.tripcolor(*points.T, values, shading="gouraud", rasterized=True, **style)
        ax.margins(0)
    else:
        image = ax.scatter(*points.T, c=values, s=14, **style)
    ax.figure.colorbar(image, ax=ax).set_label(label, **PLAIN)

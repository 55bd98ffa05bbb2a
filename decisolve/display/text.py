"""Short text for any value, however large, and the layout of a summary as plain text and as HTML."""

import html
import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

SHOWN_ENTRIES = 8
LONGEST_TEXT = 48
LINE_WIDTH = 100


@dataclass(frozen=True)
class Summary:
    """What a result says of itself.

    Attributes:
        title: The kind of result.
        facts: A line of text under each name.
        grid: A few rows of cells, headings first.
    """

    title: str
    facts: dict[str, str]
    grid: Sequence[Sequence[str]] = ()

    def as_text(self) -> str:
        indent = 4 + max(map(len, self.facts), default=0)
        lines = [self.title]
        for name, fact in self.facts.items():
            lines += textwrap.wrap(
                fact or "''", LINE_WIDTH, initial_indent=f"  {name}".ljust(indent), subsequent_indent=" " * indent
            )
        widths = [max(map(len, column)) for column in zip(*self.grid)]
        lines += [""] * bool(self.grid and self.facts)
        for label, *cells in self.grid:
            lines.append("  ".join(["", label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip())
        return "\n".join(lines)

    def as_html(self) -> str:
        def cell(tag: str, text: str, side: str) -> str:
            # Notebooks typeset what lies between two dollar signs, unless an element comes between them.
            text = html.escape(text).replace("$", "<span>$</span>")
            return f'<{tag} style="text-align: {side}">{text}</{tag}>'

        facts = [cell("th", name, "left") + cell("td", fact, "left") for name, fact in self.facts.items()]
        grid = [
            cell("th", label, "left") + "".join(cell("td" if row else "th", text, "right") for text in cells)
            for row, (label, *cells) in enumerate(self.grid)
        ]
        tables = ("<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>" for rows in (facts, grid) if rows)
        title = f"<strong>{html.escape(self.title)}</strong>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{"".join(tables)}</div>'


def brief(value: Any, entries: int = SHOWN_ENTRIES) -> str:
    """One short line for a number, an array, a dict of them, or any object of the user's."""
    if isinstance(value, np.ndarray | np.generic) and not value.ndim and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, float):
        return number(value)
    if isinstance(value, dict):
        items = [f"{brief(key)}: {brief(entry, 3)}" for key, entry in itertools.islice(value.items(), entries)]
        return "{" + ", ".join(items + ["..."] * (len(value) > entries)) + "}"
    if type(value) is tuple:
        value = tuple(entry.item() if isinstance(entry, np.number) else entry for entry in value[:LONGEST_TEXT])
    if isinstance(value, np.ndarray) and value.ndim:
        if value.size <= entries:
            return f"[{', '.join(map(brief, value))}]"
        return f"[{', '.join(map(brief, value.flat[: entries - 1]))}, ...] of shape {value.shape}"
    text = str(getattr(value, "__name__", value) if callable(value) else value)
    text = "".join(letter if letter.isprintable() else " " for letter in text[: LONGEST_TEXT + 1])
    return text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 3]}..."


def number(value: float, digits: int = 6) -> str:
    """`digits` significant digits, and more rather than an exponent on a number of everyday size."""
    return f"{value:.0f}" if 10**digits <= abs(value) + 0.5 < 1e15 else f"{value + 0.0:.{digits}g}"


def span(lower: Any, upper: Any) -> str:
    """An interval, with enough digits to tell its ends apart however far from 0 they lie."""
    if lower == upper:
        return f"{{{brief(lower)}}}"
    if not isinstance(lower, float) or not math.isfinite(float(upper) - float(lower)):
        return f"[{brief(lower)}, {brief(upper)}]"
    digits = min(17, 5 + max(0, int(math.log10(max(abs(lower), abs(upper)) / (upper - lower)))))
    return f"[{number(lower, digits)}, {number(upper, digits)}]"


def counted(count: int, noun: str) -> str:
    """Such as "1 problem" or "2,000 problems"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"

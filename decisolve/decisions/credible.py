"""The results of `credible_interval` and `credible_set`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from decisolve.errors import DecisionError

SHOWN_PIECES = 6


@dataclass(frozen=True, eq=False, repr=False)
class CredibleInterval:
    """An interval, ends included. It unpacks as `lower, upper` and answers `x in interval`.

    For a batch, each number is an array with the batch's shape and labels.

    Attributes:
        lower: The lower end.
        upper: The upper end.
        mass: The probability that it does hold, which is at least what was asked for.
        k: The density level at its edge, for which it is the Bayes action of `losses.interval(k)`. NaN where no such
            level exists, as for an equal-tailed interval.
        kind: "shortest" or "equal_tailed".
    """

    lower: Any
    upper: Any
    mass: Any
    k: Any
    kind: str

    def contains(self, x: Any) -> Any:
        """Whether each `x` lies inside. It broadcasts against a batch."""
        return (self.lower <= x) & (self.upper >= x)

    def __contains__(self, x: Any) -> bool:
        return _one_answer(self.contains(x))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.lower, self.upper))

    def __repr__(self) -> str:
        if np.ndim(self.mass):
            ends = f"batch of shape {np.shape(self.mass)}, lower={_brief(self.lower)}, upper={_brief(self.upper)}"
        else:
            ends = _piece(self.lower, self.upper)
        return f"CredibleInterval({ends}, mass={_brief(self.mass)}, k={_brief(self.k)}, kind={self.kind!r})"


@dataclass(frozen=True, eq=False, repr=False)
class CredibleSet:
    """A union of intervals, ends included. It answers `x in s`.

    For a batch, each field has the batch's shape and labels in front.

    Attributes:
        intervals: Rows of (lower, upper), in increasing order. In a batch, sets with fewer pieces are padded with NaN.
        mass: The probability that it does hold, which is at least what was asked for.
        k: The density at its edge, or the probability of the least likely value in a discrete set.
        discrete: Whether the posterior is discrete. A row then stands for lower, lower + 1, ..., upper.
    """

    intervals: Any
    mass: Any
    k: Any
    discrete: Any

    def contains(self, x: Any) -> Any:
        """Whether each `x` lies inside. It broadcasts against a batch."""
        inside: Any = False
        for piece in range(self.intervals.shape[-2]):
            lower, upper = self.intervals[..., piece, 0], self.intervals[..., piece, 1]
            if self.intervals.dtype.kind in "USOb":
                inside = inside | (lower == x) | (upper == x)
                continue
            with np.errstate(invalid="ignore"):
                on_grid = np.logical_not(self.discrete) | ((lower - x) % 1 == 0)
            inside = inside | ((lower <= x) & (upper >= x) & on_grid)
        return inside

    def __contains__(self, x: Any) -> bool:
        return _one_answer(self.contains(x))

    def __repr__(self) -> str:
        count = self.intervals.shape[-2]
        if np.ndim(self.mass):
            pieces = f"batch of shape {np.shape(self.mass)}, at most {count} piece{'s' * (count > 1)} each"
        else:
            pieces = " U ".join(_piece(*ends) for ends in self.intervals[:SHOWN_PIECES].tolist())
            pieces += f" and {count - SHOWN_PIECES} more" * (count > SHOWN_PIECES)
        return f"CredibleSet({pieces}, mass={_brief(self.mass)}, k={_brief(self.k)})"


def _one_answer(inside: Any) -> bool:
    if np.ndim(inside):
        raise DecisionError("`in` gives one answer, but there are several values or problems. Use .contains(x).")
    return bool(inside)


def _piece(lower: Any, upper: Any) -> str:
    if lower == upper:
        return f"{{{lower!r}}}"
    if not isinstance(lower, float) or not np.isfinite(upper - lower):
        return f"[{lower:g}, {upper:g}]" if isinstance(lower, float) else f"[{lower}, {upper}]"
    # Enough digits to tell the ends apart, however far from 0 they lie.
    digits = min(17, 5 + max(0, int(np.log10(max(abs(lower), abs(upper)) / (upper - lower)))))
    return f"[{lower:.{digits}g}, {upper:.{digits}g}]"


def _brief(values: Any) -> str:
    flat = np.asarray(values, dtype=float).ravel()
    if (flat == flat[0]).all() or np.isnan(flat).all():
        return f"{flat[0]:.5g}"
    return f"[{', '.join(f'{value:.5g}' for value in flat[:3])}{', ...' * (len(flat) > 3)}]"

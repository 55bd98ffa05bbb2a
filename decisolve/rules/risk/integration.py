"""Expectations under many continuous distributions at once, of a function that may jump anywhere.

A rule can be costly, and is the same at every theta. So panels end on round binary numbers, which makes the panels of
neighbouring distributions coincide, and the rule is evaluated once on each.

SciPy's integrators take every theta at every node, or miss jumps; a posterior's mesh shares no nodes between thetas.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from decisolve.arrays import Array
from decisolve.posteriors.distributions.distribution import Distribution

# From the distributions `rows` (panels,) and nodes (panels, nodes) to the values there, and to the panels that are
# known to hold a jump.
Integrand = Callable[[Array, Array], tuple[Array, Array]]

_ORDER = 18
# The nodes reach the ends of a panel, so that no jump hides there, but stay off round numbers such as a pole at 0.
_NODES = -np.cos(np.linspace(0, np.pi, _ORDER)) * (1 - 1e-13)
_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, _ORDER - 1))
_WEIGHTS = np.array([0.0 if k % 2 else 2 / (1 - k * k) for k in range(_ORDER)]) @ _COEFFICIENTS
_TAIL = np.ascontiguousarray(_COEFFICIENTS[-3:].T)
_EPS = np.finfo(float).eps
_TINY = 1e-300
_CHUNK = 2**13
_MAX_PANELS = 40_000
_MAX_EXTENSIONS = 80


@np.errstate(all="ignore")
def integrate(
    law: Distribution, function: Integrand, tol: float, ulps: float = 2.0, tail: float = 1e-16
) -> tuple[Array, Array]:
    """The mean of `function` under each distribution of `law`, and its estimated error; +inf if it diverges.

    The function is taken to be as noisy as if its argument were off by `ulps` roundings. It is evaluated in the
    last `tail` of the mass only where it is seen to grow.
    """
    cuts = _cuts(law, np.array([[tail, 1e-9, 1e-4, 0.03]]))
    count, width = len(cuts), cuts.shape[1] - 1
    rows = np.repeat(np.arange(count), width)
    first = _Panels.of(law, function, rows, cuts[:, :-1].ravel(), cuts[:, 1:].ravel())
    # Measuring from a typical value makes the accuracy blind to a constant added to the loss.
    typical = np.median(first.values.reshape(count, width, -1)[:, width // 2 - 1 : width // 2 + 1, ::3], axis=(1, 2))
    sums = _Sums(np.where(np.isfinite(typical), typical, 0.0), tol, ulps, law, cuts[:, 4])
    sums.measure(first)
    stack = [first]
    for side in (0, -1):
        stack += _tail(law, function, sums, first.take(np.arange(count) * width + side % width), cuts, side)
    pending = [halves for panels in stack for halves in sums.absorb(panels)]
    while pending:
        batch = [pending.pop()]
        while pending and sum(len(part[0]) for part in batch) < _CHUNK:
            batch.append(pending.pop())
        panels = _Panels.of(law, function, *map(np.concatenate, zip(*batch)))
        _mark_poles(law, function, sums, panels, cuts[:, 5] - cuts[:, 3])
        pending += sums.absorb(panels)
    # A pole at an end holds mass within the rounding of that end, where the function has its outermost value.
    at_edge = np.abs(sums.edge) <= 1e3 * sums.scale
    total, mass = sums.total + np.where(at_edge, (1 - sums.mass) * sums.edge, 0.0), np.where(at_edge, 1.0, sums.mass)
    # A distribution that is narrower than the rounding of its position has no panels, and only its typical value.
    return sums.centre + total / np.where(mass > 0, mass, 1.0), np.where(np.isinf(total), 0.0, sums.error)


@dataclass(frozen=True)
class _Panels:
    rows: Array
    lower: Array
    upper: Array
    values: Array
    density: Array
    jumps: Array

    @staticmethod
    def of(law: Distribution, function: Integrand, rows: Array, lower: Array, upper: Array) -> _Panels:
        nodes = ((lower + upper) / 2)[:, None] + ((upper - lower) / 2)[:, None] * _NODES
        nodes = np.clip(nodes, lower[:, None], upper[:, None])
        logs = law.rows(rows).log_density(nodes)
        values, jumps = function(rows, nodes)
        density = np.exp(logs)
        if not np.isfinite(values.sum() + density.sum()):
            possible = np.isfinite(logs) & (lower < upper)[:, None]
            values, density = np.where(possible, values, 0.0), np.where(possible, np.maximum(density, 1e-320), 0.0)
            # An infinity at one point has no mass. It is a pole or a narrow window, and finer panels will tell.
            lost = np.isinf(values)
            alone = np.where(lost, nodes, np.inf).min(axis=1) == np.where(lost, nodes, -np.inf).max(axis=1)
            alone &= np.abs(nodes).min(axis=1) > _TINY**0.5
            values, jumps = np.where(lost & alone[:, None], 0.0, values), jumps | alone
        return _Panels(rows, lower, upper, values, density, jumps)

    def take(self, index: Array) -> _Panels:
        return _Panels(*(field[index] for field in vars(self).values()))


class _Sums:
    """The running integrals of each distribution, and the test of whether a panel is resolved."""

    def __init__(self, centre: Array, tol: float, ulps: float, law: Distribution, median: Array) -> None:
        self.centre, self.tol, self.ulps = centre, tol, ulps
        self.origins = np.stack([law.lower, median, law.upper])
        self.total, self.mass, self.error, self.spent = np.zeros((4, len(centre)))
        self.edge = np.full(len(centre), np.nan)
        # A function that is constant but for its noise, as the risk of an equaliser rule is, needs no resolving.
        self.scale = 1e-4 * np.abs(centre)

    def terms(self, panels: _Panels) -> Array:
        return (panels.values - self.centre[panels.rows, None]) * panels.density

    def measure(self, panels: _Panels) -> None:
        # The outer nodes are left out, as one may be next to a pole at a round number.
        sizes = np.abs(self.terms(panels))[:, 1:-1] @ _WEIGHTS[1:-1]
        self.scale += self._by_row(panels, sizes * (panels.upper - panels.lower) / 2)

    def absorb(self, panels: _Panels) -> list[tuple[Array, ...]]:
        """Add the resolved panels to the sums, and return the halves of the others."""
        rows, half, terms = panels.rows, (panels.upper - panels.lower) / 2, self.terms(panels)
        total, mass = terms @ _WEIGHTS * half, panels.density @ _WEIGHTS * half
        scale = self.scale[rows]
        scale = np.where(scale > 0, scale, np.abs(total))
        error = (np.abs(terms @ _TAIL).max(axis=1) + scale * np.abs(panels.density @ _TAIL).max(axis=1)) * half
        # Nothing is gained below the rounding of the nodes and of the values.
        place = np.abs(panels.lower) + half
        noise = place * (np.abs(terms).max(axis=1) + scale * panels.density.max(axis=1))
        noise = self.ulps * _EPS * (noise + 4 * np.abs(self.centre[rows]) * mass)
        split = (error > self.tol * scale + noise) | (panels.jumps & (mass > 1e-9) & (half > 4 * _EPS * place))
        self.spent += self._by_row(panels, np.ones(len(rows)))
        split &= np.isfinite(total + self.total[rows]) & (self.spent[rows] < _MAX_PANELS)
        for name, part in (("total", total), ("mass", mass), ("error", np.where(np.isfinite(error), error, 0.0))):
            getattr(self, name)[:] += self._by_row(panels, np.where(split, 0.0, part))
        self.scale = np.where(self.scale > 0, self.scale, self._by_row(panels, np.abs(total)))
        rows, lower, upper = rows[split], panels.lower[split], panels.upper[split]
        middle = _middle(lower, upper, self.origins[:, rows])
        halves = np.repeat(rows, 2), np.column_stack([lower, middle]).ravel(), np.column_stack([middle, upper]).ravel()
        return [tuple(part[at : at + _CHUNK] for part in halves) for at in range(0, 2 * len(rows), _CHUNK)]

    def _by_row(self, panels: _Panels, values: Array) -> Array:
        return np.bincount(panels.rows, values, len(self.centre))


def _mark_poles(law: Distribution, function: Integrand, sums: _Sums, panels: _Panels, spreads: Array) -> None:
    """Make an integral infinite where panels have closed in on a point near which each octave adds no less."""
    widths = panels.upper - panels.lower
    finest = 1e-11 * spreads[panels.rows] + 1e-13 * np.abs(panels.lower)
    if not len(at := np.flatnonzero((widths < finest) & (widths > finest / 8))):
        return
    sizes = np.abs(panels.values[at] - sums.centre[panels.rows[at], None])
    peaks = np.zeros(len(widths))
    peaks[at] = sizes.max(axis=1)
    at = at[peaks[at] > 2 * sizes.min(axis=1)]
    room = np.minimum(panels.lower - law.lower[panels.rows], law.upper[panels.rows] - panels.upper)
    if not len(at := at[room[at] > 1e7 * widths[at]]):
        return
    steps = widths[at, None] * np.array([-1e2, 1e2, -1e5, 1e5])
    ends = np.sort([(panels.lower[at, None] + share * steps).ravel() for share in (1, 2)], axis=0)
    octaves = _Panels.of(law, function, np.repeat(panels.rows[at], 4), *ends)
    parts = (sums.terms(octaves) @ _WEIGHTS * (ends[1] - ends[0])).reshape(-1, 2, 2)
    near, far = np.abs(parts).sum(axis=2).T
    steep = (near > 0.95 * far) & (near > 1e-13 * np.abs(sums.centre[panels.rows[at]]))
    # At the edge of a narrow window the values do not go on rising.
    heights = np.abs(octaves.values - sums.centre[octaves.rows, None]).reshape(len(at), 2, -1)[:, 0].max(axis=1)
    steep &= peaks[at] > 4 * heights
    sums.total[panels.rows[at[steep]]] = np.copysign(np.inf, parts[steep, 0].sum(axis=1))


def _middle(lower: Array, upper: Array, origins: Array) -> Array:
    """Where to cut each panel: the roundest number near its middle, so that different panels soon have equal halves."""
    unit = np.exp2(np.floor(np.log2(upper - lower) - 0.6))
    coarse, fine = (np.round((lower + upper) / (2 * step)) * step for step in (2 * unit, unit))
    middle = np.where(np.abs(2 * coarse - lower - upper) < 0.7 * (upper - lower), coarse, fine)
    for origin in origins:
        # A panel that spans orders of magnitude from an end or from the median is in a power tail.
        ratio = (upper - origin) / (lower - origin)
        if (wide := (ratio > 0) & (np.abs(np.log2(ratio)) > 4) & (ratio < np.inf)).any():
            distance = np.exp2(np.round(np.log2(np.abs(lower - origin)) + np.log2(ratio) / 2))
            middle = np.where(wide, origin + np.sign(lower - origin) * distance, middle)
    return middle


def _cuts(law: Distribution, levels: Array) -> Array:
    """Panel ends (distributions, 9): quantiles, rounded to as few binary digits as their spacing allows."""
    lower, upper = law.lower[:, None], law.upper[:, None]
    cuts = np.hstack([law.quantile(np.append(levels, [[0.5]], axis=1)), law.upper_quantile(levels[:, ::-1])])
    for outer, inner in ((1, 2), (0, 1), (-2, -3), (-1, -2)):
        # Some families cannot invert so far into a tail.
        cuts[:, outer] = np.where(np.isfinite(cuts[:, outer]), cuts[:, outer], 2 * cuts[:, inner] - cuts[:, 4])
    first, last = np.nextafter(lower, np.inf), np.nextafter(upper, -np.inf)
    cuts = np.sort(np.clip(cuts, np.maximum(first, lower + _TINY), np.minimum(last, upper - _TINY)), axis=1)
    gaps = np.diff(np.hstack([lower, cuts, upper]), axis=1)
    unit = np.exp2(np.floor(np.log2(np.minimum(gaps[:, :-1], gaps[:, 1:]) / 1.2)))
    rounded = np.round(cuts / unit) * unit
    return np.where(np.isfinite(rounded), rounded, cuts)


def _tail(law: Distribution, function: Integrand, sums: _Sums, last: _Panels, cuts: Array, side: int) -> list[_Panels]:
    """Panels beyond `last`, for as long as a growing integrand makes up for the falling density."""
    found: list[_Panels] = []
    before = np.full(len(last.rows), np.inf)
    for extension in range(_MAX_EXTENSIONS + 1):
        rows, end = last.rows, last.upper if side else last.lower
        bound, median = (law.upper if side else law.lower)[rows], cuts[rows, 4]
        beyond = np.abs(sums.terms(last)[:, side]) * np.minimum(np.abs(end - median), np.abs(bound - end))
        growth = 1.2 if extension == 0 else 2.0 if extension < 8 else 8.0
        further = median + growth * (end - median)
        further = np.where(np.abs(further - median) < np.abs(bound - median), further, bound + (end - bound) / 16)
        matters = beyond > 0.1 * sums.tol * sums.scale[rows]
        stuck = matters & ((further == bound) | (further == end) | (extension == _MAX_EXTENSIONS))
        sums.error[rows[stuck]] += beyond[stuck]
        outermost = last.values[:, side] - sums.centre[rows]
        at_pole = np.isfinite(bound) & (last.density[:, side] * np.abs(bound - end) > 1e-10) & (stuck | ~matters)
        sums.edge[rows[at_pole]] = outermost[at_pole]
        # A remainder that does not shrink at all adds up to a logarithm, however small it is.
        diverges = stuck & (beyond > np.minimum(2e-3 * sums.scale[rows], 0.999 * before))
        diverges &= np.abs(outermost) > 1e3 * sums.scale[rows]
        # A distribution that is as narrow as its rounding has no tail to speak of.
        diverges &= np.abs(end - median) > 1e-13 * np.abs(median)
        sums.total[rows[diverges]] += np.copysign(np.inf, sums.terms(last)[diverges, side])
        go = matters & ~stuck
        before = beyond[go]
        if not go.any():
            break
        last = _Panels.of(law, function, rows[go], np.minimum(end, further)[go], np.maximum(end, further)[go])
        sums.measure(last)
        found.append(last)
    return found

"""Adaptive expectations over a batch of distributions, with an error estimate and a test for divergence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisolve.arrays import Array
from decisolve.errors import DecisionError
from decisolve.posteriors.distribution import Distribution
from decisolve.posteriors.mesh import Mesh
from decisolve.posteriors.panels import ORDER, remainder
from decisolve.posteriors.roots import find_roots

# Called with a problem for each row (r,) and points (r, n). An integrand returns (r, n), and switches (m, r, n).
Integrand = Callable[[Array, Array], Array]

# The error allowed to one panel, relative to the size and to the spread of the integrand.
_TOLERANCE = 2e-11
# Less mass than this is far into a tail, where inf and NaN are put down to overflow in the integrand's formula.
_NEGLIGIBLE_MASS = 1e-13
# No cost is this large: an integrand that grows past it is on its way to overflow.
_HUGE = 1e100
_MOST_ROUNDS = 60
_MOST_PANELS = 2**15
_MOST_PANELS_IN_ALL = 2**19


@dataclass(frozen=True)
class Integral:
    """One expectation a problem. Each array is (problems,).

    Attributes:
        value: The expectation; inf or NaN if the integrand is so where there is mass, or if it diverges.
        error: An estimate of its absolute error, which is usually far too cautious.
        spread: The mean absolute deviation of the integrand.
        diverges: Whether the tail's share does not die away, or overflows before it does.
        refined: Whether the mesh had to be cut.
    """

    value: Array
    error: Array
    spread: Array
    diverges: Array
    refined: Array
    _parts: list[tuple[Mesh, Array, Array]]

    @cached_property
    def panels(self) -> tuple[Mesh, Array]:
        """The mesh that gave the result, and the integrand at its nodes, with 0 where that is not finite."""
        mesh, order = Mesh.join([part.take(kept) for part, _, kept in self._parts])
        return mesh, np.concatenate([values[kept] for _, values, kept in self._parts])[order]


def resolve(distribution: Distribution, landmarks: Array) -> Mesh:
    """A mesh that resolves a density, which need not be normalised."""
    mesh = Mesh.around(distribution, landmarks)
    if np.isfinite(mesh.masses).all() and (mesh.total(mesh.masses) > 0).all():
        integral = integrate(mesh, lambda rows, x: np.ones(x.shape))
        if not integral.diverges.any():
            return integral.panels[0] if integral.refined.any() else mesh
    raise DecisionError(
        "The density has infinite mass: it does not fall off fast enough towards an end of its range. "
        "Give it lower and upper bounds, or a proper prior, and check that it is a log density."
    )


def mesh_of(distribution: Distribution) -> Mesh:
    """A mesh that holds all the mass of a normalised distribution; of `on_integers()`, if it is discrete."""
    distribution = distribution.on_integers()
    mesh = resolve(distribution, distribution.landmarks())
    if (np.abs(mesh.total(mesh.masses) - 1) > 1e-6).any() and not distribution.discrete:
        tail = np.geomspace(1e-7, 2e-3, 20)
        mesh = resolve(distribution, distribution.quantile(np.r_[tail, np.linspace(0.005, 0.995, 199), 1 - tail][None]))
    found = mesh.total(mesh.masses)
    if not (np.abs(found - 1) < 1e-3).all():
        raise DecisionError(
            f"The distribution's density integrates to {found[np.abs(found - 1).argmax()]:.6g} rather than 1. "
            "Check its parameters; pass an unnormalised density as ds.Density."
        )
    return mesh


def expectation(distribution: Distribution, function: Integrand, switches: Integrand | None = None) -> Integral:
    """E[function(X)] for each problem. See `integrate`."""

    def on_mesh(given: Integrand) -> Integrand:
        return lambda rows, points: given(rows, distribution.rows(rows).from_integers(points))

    return integrate(mesh_of(distribution), on_mesh(function), switches and on_mesh(switches))


def integrate(mesh: Mesh, integrand: Integrand, switches: Integrand | None = None) -> Integral:
    """The mean of `integrand` over each problem of a whole mesh, which is cut until each panel's error is small.

    Panels are also cut wherever one of the `switches` changes sign. Without them, kinks and jumps are closed in on.
    """
    with np.errstate(all="ignore"):
        return _Integration(mesh, integrand, switches).run()


class _Integration:
    def __init__(self, mesh: Mesh, integrand: Integrand, switches: Integrand | None) -> None:
        self.whole, self.integrand, self.switches = mesh, integrand, switches
        self.value, self.error, self.mass = np.zeros((3, mesh.size))
        # The sum of the values that are not finite, where they count.
        self.infinite = np.zeros(mesh.size)
        self.diverges = np.zeros(mesh.size, dtype=bool)
        self.allowance = np.full(mesh.size, np.clip(_MOST_PANELS_IN_ALL // mesh.size, 2**9, _MOST_PANELS), dtype=float)

    def run(self) -> Integral:
        mesh, parts = self.whole, []
        source, inherited = np.arange(len(mesh.owner)), np.full(len(mesh.owner), np.inf)
        refined = np.zeros(mesh.size, dtype=bool)
        for turn in range(_MOST_ROUNDS + 1):
            raw = np.asarray(self.integrand(mesh.owner, mesh.nodes), dtype=np.float64)
            values = self._finite_part(mesh, raw)
            sums = np.einsum("prn,pn->pr", mesh.rules, values)
            sizes = np.einsum("pn,pn->p", mesh.weights, np.abs(values))
            errors = np.abs(sums[:, 1]) + np.abs(sums[:, 2])
            if turn == 0:
                self._follow_tails(raw, mesh.total(sizes))
                allowed = _TOLERANCE * _scale(mesh, values, sums[:, 0])
            rounding = np.clip(1e4 * mesh.grain**2, 1e-13, 1e-4)
            rough = errors > np.maximum(allowed[mesh.owner], rounding * sizes)
            # A kink or a jump spoils one piece of a panel. If all are as rough as it was, that is rounding error.
            roughness = errors / sizes
            improved = np.bincount(source, ~(roughness > inherited / 20) | (roughness > 1e-5))
            rough &= improved[source] > 0
            live = (self.infinite == 0) & ~self.diverges & (self.allowance > 0) & (turn < _MOST_ROUNDS)
            panels, points = self._cuts(mesh, raw, rough, live[mesh.owner] & mesh.divisible)
            kept = np.ones(len(mesh.owner), dtype=bool)
            kept[panels] = False
            parts.append((mesh, values, kept))
            self.value += mesh.total(np.where(kept, sums[:, 0], 0.0))
            self.error += mesh.total(np.where(kept, errors + 1e-16 * sizes, 0.0))
            self.mass += mesh.total(mesh.masses * kept)
            if not len(panels):
                break
            refined[mesh.owner[panels]] = True
            mesh, source = mesh.pieces(panels, points)
            inherited = roughness[source]
            self.allowance -= np.bincount(mesh.owner, minlength=mesh.size)
        mean = self.value / self.mass
        spread = sum(part.total(np.where(kept, _deviations(part, values, mean), 0.0)) for part, values, kept in parts)
        value = np.where(self.infinite == 0, mean, self.infinite)
        return Integral(value, self.error / self.mass, spread / self.mass, self.diverges, refined, parts)

    def _finite_part(self, mesh: Mesh, raw: Array) -> Array:
        finite = np.isfinite(raw)
        if finite.all():
            return raw
        exact = mesh.frame.distribution.discrete & np.isfinite(mesh.frame.distribution.upper[mesh.owner, None])
        counts = ~finite & (mesh.weights > np.where(exact, 0.0, _NEGLIGIBLE_MASS))
        self.infinite += mesh.total(np.where(counts, raw, 0.0).sum(axis=1))
        return np.where(finite, raw, 0.0)

    def _follow_tails(self, raw: Array, size: Array) -> None:
        """Extrapolate past the outermost nodes at which both the density and the integrand are in range."""
        mesh = self.whole
        raw, nodes, density, weights = raw.ravel(), mesh.nodes.ravel(), mesh.density.ravel(), mesh.weights.ravel()
        (usable,) = np.nonzero(np.isfinite(raw) & (weights > 0))
        if not len(usable):
            return
        bounds = np.searchsorted(usable, mesh.starts * ORDER)
        for side, place, inwards in ((0, bounds[:-1], 1), (-1, bounds[1:] - 1, -1)):
            outer, inner = usable.take(place, mode="clip"), usable.take(place + 3 * inwards, mode="clip")
            at_limit = outer == (mesh.starts[1:] * ORDER - 1 if side else mesh.starts[:-1] * ORDER)
            overflows = ~at_limit & ~np.isfinite(raw.take(outer - inwards, mode="clip"))
            # Otherwise the density stops short, and nothing lies beyond.
            goes_on = (at_limit | overflows | (weights[outer] < 1e-150)) & (np.diff(bounds) > 3)
            if mesh.frame.distribution.discrete:
                goes_on &= np.isinf(mesh.frame.distribution.upper if side else mesh.frame.distribution.lower)
            anchor = mesh.frame.tail_anchor(side)
            distances = np.abs(nodes[outer] - anchor), np.abs(nodes[inner] - anchor)
            beyond = remainder(raw[outer] * density[outer], raw[inner] * density[inner], *distances)
            huge = (np.abs(raw[outer]) > _HUGE) & (np.abs(raw[outer]) > np.abs(raw[inner]))
            matters = np.abs(raw[outer]) * density[outer] * distances[0] > 1e-9 * size
            diverges = goes_on & ~np.isfinite(beyond) & (huge | (matters & (self.infinite == 0)))
            self.diverges |= diverges
            self.infinite += np.where(diverges, raw[outer] * np.inf, 0.0)
            # The outermost weight of a continuous mesh already holds the mass beyond it.
            held = remainder(density[outer], density[inner], *distances) * (not mesh.frame.distribution.discrete)
            extra = beyond - np.where(at_limit, raw[outer] * held, 0.0)
            extra = np.where(goes_on & np.isfinite(extra), extra, 0.0)
            self.value += np.where(at_limit, extra, 0.0)
            self.error += np.abs(extra) * np.where(at_limit, 0.1, 1.0)

    def _cuts(self, mesh: Mesh, raw: Array, rough: Array, open_: Array) -> tuple[Array, Array]:
        """Where to cut the `open_` panels: at the roots of the switches, or else into four if they are rough."""
        panels, points = np.zeros(0, dtype=np.intp), np.zeros(0)
        if self.switches is not None:
            panels, points = self._roots(self.switches, mesh, raw, rough, open_)
        quartered = rough & open_
        quartered[panels] = False
        if not quartered.any():
            return panels, points
        more = mesh.even_cuts(np.where(quartered, 4, 1))
        return np.concatenate([panels, more[0]]), np.concatenate([points, more[1]])

    def _roots(self, switches: Integrand, mesh: Mesh, raw: Array, rough: Array, open_: Array) -> tuple[Array, Array]:
        levels = switches(mesh.owner, mesh.nodes)
        changes = np.abs(np.diff(np.sign(levels), axis=2)) > 0
        # A switch that repeats for ever, as that of floor does, is followed only as far as it matters.
        wanted = open_ & (rough | (mesh.masses > _NEGLIGIBLE_MASS) | (changes.sum(axis=2).max(axis=0, initial=0) <= 2))
        wanted &= mesh.right - mesh.left > 1e-13 * np.minimum(mesh.frame.span[mesh.owner], np.abs(mesh.left))
        which, panels, place = np.nonzero(changes & wanted[:, None])
        owner, sides = mesh.owner[panels], (place, place + 1)
        # An infinite value that a switch turns on is meant, however little mass it has.
        ends = raw[panels, place] + raw[panels, place + 1]
        meant = np.isinf(ends) & (np.isfinite(raw[panels, place]) | np.isfinite(raw[panels, place + 1]))
        meant &= (mesh.weights[panels, place] > 0) & (mesh.weights[panels, place + 1] > 0)
        np.add.at(self.infinite, owner[meant], ends[meant])

        def level(brackets: Array, x: Array) -> Array:
            x = np.round(x) if mesh.frame.distribution.discrete else x
            return switches(owner[brackets], x)[which[brackets], np.arange(len(brackets))]

        left, right = (mesh.nodes[panels, side] for side in sides)
        _, roots = find_roots(level, left, right, *(levels[which, panels, side] for side in sides))
        dips, bottoms = _dips(mesh.nodes, levels, wanted & (mesh.masses > _NEGLIGIBLE_MASS))
        return np.concatenate([panels, dips]), np.concatenate([roots, bottoms])


def _dips(nodes: Array, levels: Array, wanted: Array) -> tuple[Array, Array]:
    """Where a parabola through three values of a switch suggests two roots between neighbouring nodes."""
    sizes = np.abs(levels)
    lowest = sizes.argmin(axis=2)
    # A switch that falls all the way to a panel's edge has at most one root nearby, which its neighbour sees.
    which, panels = np.nonzero(wanted & (np.abs(np.sign(levels).sum(axis=2)) == ORDER))
    place = np.clip(lowest[which, panels], 1, ORDER - 2)[:, None] + np.arange(-1, 2)
    x, y = nodes[panels[:, None], place], sizes[which[:, None], panels[:, None], place]
    slopes = np.diff(y, axis=1) / np.diff(x, axis=1)
    bend = (slopes[:, 1] - slopes[:, 0]) / (x[:, 2] - x[:, 0])
    bottom = (x[:, 0] + x[:, 1]) / 2 - slopes[:, 0] / (2 * bend)
    depth = y[:, 1] - bend * (x[:, 1] - bottom) ** 2
    margin = 1e-6 * (x[:, 2] - x[:, 0])
    found = (bend > 0) & (bottom > x[:, 0] + margin) & (bottom < x[:, 2] - margin) & (depth < y.min(axis=1) / 2)
    return panels[found], bottom[found]


def _deviations(mesh: Mesh, values: Array, mean: Array) -> Array:
    return np.einsum("pn,pn->p", mesh.weights, np.abs(values - mean[mesh.owner, None]))


def _scale(mesh: Mesh, values: Array, sums: Array) -> Array:
    """What errors are measured against: the integral or its spread, whichever is less, unless that is next to 0."""
    total = mesh.total(sums)
    spread = mesh.total(_deviations(mesh, values, total / mesh.total(mesh.masses)))
    least, most = np.minimum(np.abs(total), spread), np.maximum(np.abs(total), spread)
    return np.maximum(least, 1e-2 * most)

"""Distributions known only by a density: the constant, the cdf and the quantiles all come from a mesh."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.distributions.mesh import Mesh
from decisolve.posteriors.distributions.quadrature import resolve
from decisolve.posteriors.distributions.roots import find_roots

# Called with a problem for each row (r,) and points (r, n).
LogDensity = Callable[[Array, Array], Array]


class Tabulated(Distribution):
    """A batch of unnormalised log densities, with landmarks (problems, m) that include their highest points.

    Attributes:
        log_mass: The log of each one's integral, for the batch as first read.
    """

    def __init__(
        self, function: LogDensity, landmarks: Array, lower: Array, upper: Array, shape: Any, *, discrete: bool = False
    ) -> None:
        super().__init__(shape, np.reshape(lower, shape), np.reshape(upper, shape), discrete=discrete)
        self._function, self.log_mass, self._landmarks = function, np.zeros(self.size), landmarks
        heights = self.log_density(landmarks)
        self.log_mass = np.where(np.isfinite(heights), heights, -np.inf).max(axis=1)
        # The mesh keeps a copy with this first constant, and its masses are divided by their total.
        self._mesh = mesh = resolve(self.rows(slice(None)), landmarks)
        self._total = mesh.total(mesh.masses)
        self.log_mass = self.log_mass + np.log(self._total)
        masses = mesh.table(mesh.masses[:, None], 0.0) / self._total[:, None]
        place = mesh.owner, np.arange(len(mesh.owner)) - mesh.starts[mesh.owner]
        padded = np.pad(masses, ((0, 0), (1, 1)))
        self._before = np.cumsum(padded, axis=1)[:, :-2][place]
        self._after = np.cumsum(padded[:, ::-1], axis=1)[:, ::-1][:, 2:][place]

    def landmarks(self) -> Array:
        return self._landmarks[self._origin]

    def known_mesh(self) -> Mesh:
        mesh = self._mesh.rows(self._origin)
        frame = replace(mesh.frame, distribution=self, beyond=mesh.frame.beyond / self._total[self._origin, None])
        total = self._total[self._origin][mesh.owner, None]
        return replace(mesh, frame=frame, density=mesh.density / total, rules=mesh.rules / total[..., None])

    def _evaluate(self, method: str, points: Array) -> Array:
        points = np.broadcast_to(points, (self.size, points.shape[1]))
        if method == "log_density":
            lower, upper = self.lower[:, None], self.upper[:, None]
            values = self._function(self._origin, np.clip(points, lower, upper)) - self.log_mass[self._origin, None]
            return np.where((points < lower) | (points > upper) | np.isnan(values), -np.inf, values)
        owner, flat = np.repeat(self._origin, points.shape[1]), points.ravel()
        if method in ("cdf", "sf"):
            edges = np.floor(flat) + 1 if self.discrete else flat
            values = self._tail(self._mesh.locate(owner, edges, self._mesh.left), edges, method == "sf")
        else:
            values = self._invert(owner, flat, method == "upper_quantile")
        return values.reshape(points.shape)

    def _tail(self, panels: Array, edges: Array, upper: bool) -> Array:
        """The mass below, or above, an edge within each of `panels`."""
        mesh = self._mesh
        owner, left, right = mesh.owner[panels], mesh.left[panels], mesh.right[panels]
        edges = np.clip(edges, left, right)
        part = mesh.frame.panels(owner, *((edges, right) if upper else (left, edges)))
        return np.clip((self._after if upper else self._before)[panels] + part.masses / self._total[owner], 0.0, 1.0)

    def _invert(self, owner: Array, levels: Array, upper: bool) -> Array:
        mesh, sign = self._mesh, -1.0 if upper else 1.0
        masses = mesh.masses / self._total[mesh.owner]
        keys = -(self._after + masses) if upper else self._before
        # A level that a sum reaches exactly must not be missed for rounding.
        targets = sign * levels - self.discrete * 1e-13 * levels
        panels = mesh.locate(owner, targets, keys)

        def excess(rows: Array, x: Array) -> Array:
            edges = np.floor(x.ravel()) if self.discrete else x.ravel()
            tails = self._tail(np.repeat(panels[rows], x.shape[1]), edges, upper)
            return sign * tails.reshape(x.shape) - targets[rows, None]

        short = np.minimum(keys[panels] - targets, -1e-300)
        _, roots = find_roots(excess, mesh.left[panels], mesh.right[panels], short, short + masses[panels])
        roots = np.floor(roots) - 1 if self.discrete else roots
        return np.where(levels <= 0, -sign * np.inf, np.where(levels >= 1, sign * np.inf, roots))

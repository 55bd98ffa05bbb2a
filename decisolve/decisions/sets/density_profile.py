"""The outline of a batch of continuous densities: their peaks, and the sets on which they exceed a level."""

import numpy as np

from decisolve.arrays import Array
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.distributions.quadrature import mesh_of
from decisolve.posteriors.distributions.roots import find_peaks, find_roots


class Profile:
    """Rising points (problems, n) and their log densities, which are monotone between neighbours."""

    def __init__(self, distribution: Distribution) -> None:
        mesh = mesh_of(distribution)
        self.distribution, self.span = distribution, mesh.frame.span
        self.points = mesh.table(mesh.nodes, mesh.nodes[mesh.starts[1:] - 1, -1])
        self.heights = self.log_density(np.arange(distribution.size), self.points)
        for sign in (1.0, -1.0):
            self._sharpen(sign)

    def log_density(self, rows: Array, x: Array) -> Array:
        """The log density of the problems `rows`, kept finite so that levels can be averaged."""
        return np.clip(np.nan_to_num(self.distribution.rows(rows).log_density(x), nan=-1e4), -1e4, 1e4)

    def pieces(self, rows: Array, levels: Array) -> tuple[Array, Array]:
        """The intervals (m, 2) on which each log density exceeds its level, and which of `rows` each belongs to."""
        above = np.pad(self.heights[rows] > levels[:, None], ((0, 0), (1, 1)))
        which, place = np.nonzero(np.diff(above, axis=1))
        owner, rising = rows[which], np.arange(len(which)) % 2 == 0
        ends = np.where(rising, self.distribution.lower[owner], self.distribution.upper[owner])
        (inner,) = np.nonzero((place > 0) & (place < self.points.shape[1]))
        owner, place, level = owner[inner], place[inner], levels[which[inner], None]

        def excess(heights: Array, brackets: Array | slice) -> Array:
            return np.where(heights == level[brackets], -1e-300, heights - level[brackets])

        sides = np.c_[place - 1, place]
        left, right = find_roots(
            lambda brackets, x: excess(self.log_density(owner[brackets], x), brackets),
            *self.points[owner[:, None], sides].T,
            *excess(self.heights[owner[:, None], sides], slice(None)).T,
        )
        ends[inner] = np.where(rising[inner], right, left)
        return ends.reshape(-1, 2), which[::2]

    def mass(self, rows: Array, pieces: Array) -> Array:
        """The mass of each interval (m, 2) under the problem in `rows`."""
        return np.diff(self.distribution.rows(rows).cdf(pieces), axis=1)[:, 0] if len(rows) else np.zeros(0)

    def mass_above(self, rows: Array, levels: Array) -> Array:
        """The mass of the set on which each log density exceeds its level."""
        pieces, which = self.pieces(rows, levels)
        return np.bincount(which, self.mass(rows[which], pieces), len(rows))

    def _sharpen(self, sign: float) -> None:
        """Move the node at each peak (or, with a negative sign, each trough) onto the true one."""
        heights = sign * self.heights
        here = heights[:, 1:-1]
        rise, fall = here - heights[:, :-2], here - heights[:, 2:]
        owner, place = np.nonzero((rise > 0) & (fall >= 0) & (np.maximum(rise, fall) > 1e-10) & (np.abs(here) < 700))
        # Panels meet in two nodes that all but coincide, so the bracket reaches one node further.
        left = self.points[owner, np.maximum(place - 1, 0)]
        right = self.points[owner, np.minimum(place + 3, heights.shape[1] - 1)]
        peaks, tops, _ = find_peaks(lambda rows, x: sign * self.log_density(owner[rows], x), left, right, drop=1e-15)
        better = tops > here[owner, place]
        moved = owner[better], place[better] + 1
        self.points[moved], self.heights[moved] = peaks[better], sign * tops[better]
        order = np.argsort(self.points, axis=1, kind="stable")
        self.points, self.heights = (np.take_along_axis(part, order, axis=1) for part in (self.points, self.heights))

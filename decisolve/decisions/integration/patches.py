"""Polynomials through a function's values on boxes: how far they may be off, and how low they go.

A patch is the (n, ..., n) values at Chebyshev points along each axis of a box, and patches are stacked along axis 0.
"""

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import comb

from decisolve.arrays import Array

# The points along each axis, by the number of axes.
_POINTS = {1: 9, 2: 7, 3: 5}
_FINE_POINTS = {1: 1025, 2: 65, 3: 17}


class Patches:
    """The arithmetic of patches with this many axes.

    Attributes:
        shape: The shape of one patch.
        shares: (points, axes), where in its box each value of a flattened patch lies.
    """

    def __init__(self, axes: int) -> None:
        count = _POINTS[axes]
        self.shape = (count,) * axes
        self._line = (1 + chebyshev.chebpts2(count)) / 2
        self.shares, self._net = (self._grid(line) for line in (self._line, np.linspace(0, 1, count)))
        self._to_chebyshev = np.linalg.inv(self._basis(self._line))
        fine = np.linspace(0, 1, _FINE_POINTS[axes])
        self._fine, self._to_fine = self._grid(fine), self._basis(fine) @ self._to_chebyshev
        powers, line = np.arange(count), self._line[:, None]
        self._to_bernstein = np.linalg.inv(comb(count - 1, powers) * line**powers * (1 - line) ** powers[::-1])

    def errors(self, patches: Array) -> Array:
        """(boxes, axes): the size of the two highest terms along each axis, which estimates the error there."""
        return self._largest(self._to_chebyshev[-2:], patches)

    def bends(self, patches: Array) -> Array:
        """(boxes, axes): how far each is from straight along each axis."""
        return self._largest(self._to_chebyshev[2:], patches)

    def least(self, patches: Array, rows: Array, excess: Array) -> Array:
        """A bound on each polynomial over the shares s of its box with `rows @ s + excess <= 0`.

        A polynomial is a weighted mean of its Bernstein coefficients. `rows` is (boxes, constraints, axes).
        """
        net = self._transformed(self._to_bernstein, patches)
        bound = net.min(axis=1)
        if len(self.shape) == 1:
            # On a line the fine grid is so close that what can sag between its points seldom matters.
            fine = self._transformed(self._to_fine, patches)
            bound = np.fmax(bound, fine.min(axis=1) - np.abs(np.diff(fine, 2)).max(axis=1) / 4)
        for row, over in zip(rows.swapaxes(0, 1), excess.T):
            # Adding any multiple of a constraint keeps the bound valid. One that cancels a slope keeps it tight.
            slopes, broken = net @ np.linalg.pinv(self._net - 0.5).T, row @ self._net.T + over[:, None]
            for multiple in np.nan_to_num(-slopes / row, posinf=0.0).clip(min=0).T:
                bound = np.fmax(bound, (net + multiple[:, None] * broken).min(axis=1))
        return bound

    def lowest(self, patches: Array) -> tuple[Array, Array]:
        """The least value of each polynomial on a fine grid, and the shares (boxes, axes) at which that lies."""
        values = self._transformed(self._to_fine, patches)
        return values.min(axis=1), self._fine[values.argmin(axis=1)]

    def within(self, patches: Array, start: Array, stop: Array) -> Array:
        """The same polynomials on the parts of their boxes between the shares `start` and `stop` (boxes, axes)."""
        for axis, (low, high) in enumerate(zip(start.T, stop.T)):
            line = low[:, None] + (high - low)[:, None] * self._line
            patches = _along(axis, self._basis(line) @ self._to_chebyshev, patches)
        return patches

    def _transformed(self, matrix: Array, patches: Array) -> Array:
        for axis in range(len(self.shape)):
            patches = _along(axis, matrix, patches)
        return patches.reshape(len(patches), -1)

    def _basis(self, line: Array) -> Array:
        return chebyshev.chebvander(2 * line - 1, self.shape[0] - 1)

    def _grid(self, line: Array) -> Array:
        return np.stack(np.meshgrid(*[line] * len(self.shape), indexing="ij"), axis=-1).reshape(-1, len(self.shape))

    def _largest(self, terms: Array, patches: Array) -> Array:
        sizes = [np.abs(_along(axis, terms, patches)).sum(axis=axis + 1) for axis in range(len(self.shape))]
        return np.stack([size.reshape(len(patches), -1).max(axis=1) for size in sizes], axis=1)


def _along(axis: int, matrix: Array, patches: Array) -> Array:
    """Apply a matrix, or one for each patch, along an axis."""
    moved = np.moveaxis(patches, axis + 1, 1)
    product = matrix @ moved.reshape(*moved.shape[:2], -1)
    return np.moveaxis(product.reshape(*product.shape[:2], *moved.shape[2:]), 1, axis + 1)

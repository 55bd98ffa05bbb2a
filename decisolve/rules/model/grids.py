"""Finite stand-ins for a sample space: its values, quadrature nodes or cells, along each factor of the data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.polynomial.legendre import leggauss

from decisolve.arrays import Array
from decisolve.errors import DecisionError
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.rules.model.factors import TABLE_DEPTH, Coordinate, Factor
from decisolve.rules.model.laws import Laws

# Entries of one likelihood table: 1 GiB of float64.
MAX_TABLE = 2**27
MAX_POINTS = 2**20
_MAX_PANELS = 2048
gauss = cache(leggauss)
_TEST_NODES, _TEST_WEIGHTS = gauss(8)


@dataclass(frozen=True)
class Values:
    """The values (count, width) of a discrete factor."""

    points: Array

    def probabilities(self, factor: Factor) -> Array:
        """The probability (count, thetas) of each."""
        logs = factor.log_likelihood(self.points)
        return np.exp(logs, out=logs)

    def locate(self, points: Array) -> Array:
        """The row of each point; -1 for one that is not here."""
        return np.array([self._rows.get(point, -1) for point in map(tuple, points.tolist())], dtype=np.intp)

    @cached_property
    def _rows(self) -> dict[tuple[float, ...], int]:
        return {tuple(point): row for row, point in enumerate(self.points.tolist())}


@dataclass(frozen=True)
class Nodes:
    """`order` Gauss-Legendre nodes on each panel between `edges`, for rules that are smooth in a continuous factor."""

    edges: Array
    order: int

    @property
    def points(self) -> Array:
        """The nodes (count, 1)."""
        return (self.edges[:-1, None] + np.diff(self.edges)[:, None] / 2 * (1 + gauss(self.order)[0])).reshape(-1, 1)

    def halved(self) -> Nodes:
        """Twice as many."""
        return Nodes(_divided(self.edges, 2), self.order)

    def probabilities(self, factor: Factor) -> Array:
        """The probability (count, thetas) that each stands for."""
        table = factor.log_likelihood(self.points)
        np.exp(table, out=table)
        table *= np.outer(np.diff(self.edges) / 2, gauss(self.order)[1]).reshape(-1, 1)
        table /= np.maximum(table.sum(axis=0), 1e-300)
        return table


@dataclass(frozen=True)
class Cells:
    """The intervals that `edges` cut the line into, for rules that step. The outer two are unbounded."""

    edges: Array

    @property
    def points(self) -> Array:
        """A point (count, 1) in each."""
        edges = self.edges
        return np.concatenate([edges[:1], (edges[:-1] + edges[1:]) / 2, np.nextafter(edges[-1:], np.inf)])[:, None]

    def probabilities(self, factor: Factor) -> Array:
        """The probability (count, thetas) of each."""
        assert isinstance(factor, Coordinate)
        return np.ascontiguousarray(_masses(factor.law, self.edges).T)

    def locate(self, points: Array) -> Array:
        """The cell that holds each point."""
        return np.searchsorted(self.edges, points[:, 0])

    def split(self, cells: Array, pieces: int) -> Cells:
        """The same cells, with the bounded ones among `cells` cut into equal pieces."""
        return Cells(_divided(self.edges, pieces, cells[(cells > 0) & (cells < len(self.edges))] - 1))


Axis = Values | Nodes | Cells


@dataclass(frozen=True)
class Grid:
    """The product of one axis for each factor of the data, the last varying fastest."""

    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of points along each axis."""
        return tuple(len(axis.points) for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of points."""
        return math.prod(self.shape)

    @property
    def points(self) -> Array:
        """The flat data points (size, numbers)."""
        where = np.unravel_index(np.arange(self.size), self.shape)
        return np.hstack([axis.points[index] for axis, index in zip(self.axes, where)])

    def probabilities(self, factors: list[Factor]) -> Array:
        """The likelihood table (size, thetas)."""
        if self.size * factors[0].size > MAX_TABLE:
            raise too_large(self.size, factors[0].size)
        table = self.axes[0].probabilities(factors[0])
        for axis, factor in zip(self.axes[1:], factors[1:]):
            table = (table[:, None] * axis.probabilities(factor)).reshape(-1, factor.size)
        return table

    def suits(self, laws: Laws) -> bool:
        """Whether `laws` are discrete and continuous along the same axes as this grid."""
        kinds = [(factor.discrete, factor.width) for factor in laws.expanded if factor.exact]
        return kinds == [(isinstance(axis, Values), axis.points.shape[1]) for axis in self.axes]

    def locate(self, points: Array) -> Array:
        """The row of the grid that stands for each point; -1 where none does."""
        rows, start = np.zeros(len(points), np.intp), 0
        for axis, count in zip(self.axes, self.shape):
            assert not isinstance(axis, Nodes)
            width = axis.points.shape[1]
            index = axis.locate(points[:, start : start + width])
            rows, start = np.where((rows < 0) | (index < 0), -1, rows * count + index), start + width
        return rows


def too_large(points: float, thetas: int) -> DecisionError:
    """The refusal of a likelihood table that would not fit in memory."""
    return DecisionError(
        f"A table of {points:,.0f} data points by {thetas:,} thetas is too large for memory (the limits are "
        f"{MAX_POINTS:,} points and {MAX_TABLE:,} entries). Use fewer thetas, or let sampling describe a summary of "
        "the data."
    )


def check_size(laws: Laws) -> None:
    """Refuse data whose discrete factors alone make the table too large."""
    factors = [factor for factor in laws.expanded if factor.discrete and factor.exact]
    size = math.prod(factor.count_values(TABLE_DEPTH)[1] for factor in factors)
    if size > MAX_POINTS or size * laws.size > MAX_TABLE:
        raise too_large(size, laws.size)


def data_grid(laws: Laws, *, cells: bool, halvings: int = 0) -> Grid:
    """A grid for the data of all `laws`, with cells or with nodes along each continuous factor."""
    check_size(laws)
    factors = laws.expanded
    alone = sum(not factor.discrete for factor in factors) == 1
    axes: list[Axis] = []
    for factor in factors:
        if factor.discrete:
            axes.append(Values(factor.values(TABLE_DEPTH)))
            continue
        assert isinstance(factor, Coordinate)
        edges = _mesh(factor.law, 1e-11 if alone else 1e-7 if cells else 1e-8)
        if cells:
            pieces = int(np.clip((96 if alone else 64) // len(edges), 1, 8)) * 2**halvings
            axes.append(Cells(_divided(edges, pieces)))
        else:
            edges = _divided(edges, 2**halvings)
            axes.append(Nodes(edges, int(np.clip(2400 * 2**halvings // len(edges), 3, 12))))
    return Grid(tuple(axes))


def _divided(edges: Array, pieces: int, panels: Array | slice = slice(None)) -> Array:
    """The edges, with `panels` cut into equal pieces."""
    return np.union1d(edges, edges[:-1][panels, None] + np.diff(edges)[panels, None] * np.arange(1, pieces) / pieces)


def _masses(law: Distribution, edges: Array) -> Array:
    """The probability (thetas, edges + 1) below, between and above `edges`, accurate in both tails."""
    below, above = law.cdf(edges[None]), law.sf(edges[None])
    inner = np.where(below[:, 1:] <= 0.5, np.diff(below, axis=1), -np.diff(above, axis=1))
    return np.hstack([below[:, :1], np.maximum(inner, 0.0), above[:, -1:]])


def _mesh(law: Distribution, tol: float) -> Array:
    """Panel edges on which a low-order rule integrates every density of `law`."""
    medians = law.quantile(np.array([[0.5]]))[:, 0]
    lower, upper = law.lower, law.upper
    spans = np.hstack([law.quantile(np.array([[1e-5 * tol]])), law.upper_quantile(np.array([[1e-5 * tol]]))])
    ends = np.concatenate([lower, upper])
    span = np.min(spans, where=np.isfinite(spans), initial=np.inf), np.max(spans[np.isfinite(spans)])
    breaks = np.concatenate([span, ends[(ends > span[0]) & (ends < span[1])]])
    if _has_corner(law.rows(np.array([0, law.size - 1])), medians[[0, -1]]):
        breaks = np.append(breaks, medians)
    edges = np.unique(breaks)
    if len(edges) > _MAX_PANELS:
        edges = edges[np.linspace(0, len(edges) - 1, _MAX_PANELS).astype(int)]
    # Both ends of each span and the middle are represented, so that no density is missed or too narrow.
    picks = np.linspace(0, law.size - 1, min(law.size, 25)).astype(int)
    widths = np.diff(spans, axis=1)[:, 0]
    order = np.argsort(medians)
    travel = np.concatenate([[0.0], np.cumsum(np.diff(medians[order]) / np.fmin(widths[order][1:], 1e300))])
    steps = order[np.unique(np.floor(8 * travel), return_index=True)[1]]
    probes = law.rows(np.unique(np.concatenate([order[picks], np.argsort(widths)[picks[::3]], steps[:512]])))
    low, high = edges[:-1], edges[1:]
    while len(low) and len(edges) < _MAX_PANELS:
        half = (high - low) / 2
        nodes = (low + half)[:, None] + half[:, None] * _TEST_NODES
        density = np.exp(probes.log_density(nodes.reshape(1, -1))).reshape(probes.size, len(low), -1)
        ends = probes.cdf(np.concatenate([low, high])[None])
        error = np.abs(density @ _TEST_WEIGHTS * half - ends[:, len(low) :] + ends[:, : len(low)])
        rounding = 1e-15 * (np.abs(low) + half) * density.max(axis=2)
        split = (error > tol + rounding).any(axis=0) & (half > 1e-14 * np.abs(low))
        middle = (low + half)[split]
        edges = np.union1d(edges, middle)
        low, high = np.append(low[split], middle), np.append(middle, high[split])
    return edges


def _has_corner(law: Distribution, medians: Array) -> bool:
    """Whether the density has a corner at its median, as Laplace's does."""
    step = 1e-3 * np.diff(law.quantile(np.array([[0.25, 0.75]])), axis=1)
    logs = law.log_density(medians[:, None] + step * np.array([-1.0, 0.0, 1.0]))
    return bool((np.abs(np.diff(logs, 2, axis=1)) > 1e-4).any())

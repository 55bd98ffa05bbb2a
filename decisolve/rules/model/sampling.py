"""The user's sampling function, read for many thetas at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import jax
import numpy as np

from decisolve.arrays import Array, map_states
from decisolve.errors import DecisionError
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.distributions.families import Multivariate, named_family, read_family
from decisolve.rules.model.factors import TABLE_DEPTH, Coordinate, Counts, Factor, Gaussian, Sampled, stack
from decisolve.rules.model.layout import Layout
from decisolve.rules.model.thetas import Thetas

_Part = tuple[tuple[int, ...], list[Factor]]


@dataclass(frozen=True)
class Laws:
    """The distribution of the data at each of some thetas: `n` independent copies of independent `factors`.

    They are `slow` if the user's function had to be called for each theta.
    """

    factors: list[Factor]
    n: int = 1
    slow: bool = False

    @property
    def size(self) -> int:
        """The number of thetas."""
        return self.factors[0].size

    @property
    def width(self) -> int:
        """The length of a flat data point, which holds one observation after another."""
        return self.n * sum(factor.width for factor in self.factors)

    @property
    def expanded(self) -> list[Factor]:
        """The factors of all the observations, in the order of a flat data point."""
        return self.factors * self.n

    @property
    def continuous(self) -> int:
        """The number of continuous factors of all the observations."""
        return self.n * sum(not factor.discrete for factor in self.factors)

    def rows(self, rows: Any) -> Laws:
        """The laws at some of the thetas."""
        return Laws([factor.rows(rows) for factor in self.factors], self.n)

    def split(self, points: Array) -> list[Array]:
        """Each factor's numbers (..., n, width) of flat points (..., numbers)."""
        observations = points.reshape(*points.shape[:-1], self.n, -1)
        return np.split(observations, np.cumsum([factor.width for factor in self.factors])[:-1], axis=-1)

    def log_density(self, points: Array) -> Array:
        """The log density (thetas, m) of flat points (thetas | 1, m, numbers)."""
        total = np.zeros((self.size, points.shape[1]))
        for factor, part in zip(self.factors, self.split(points)):
            logs = factor.log_density(part.reshape(len(part), -1, factor.width))
            with np.errstate(invalid="ignore"):
                total += logs if self.n == 1 else logs.reshape(self.size, -1, self.n).sum(axis=2)
        total[np.isnan(total)] = -np.inf
        return total

    def likelihoods(self, points: Array) -> Callable[[slice], Array]:
        """A function from a block of flat `points` to their log likelihoods (block, thetas)."""
        if self.n == 1 and len(self.factors) > 1 and all(factor.discrete for factor in self.factors):
            # The points of a product share few values along each factor, so each is looked up.
            distinct = [np.unique(part[:, 0], axis=0, return_inverse=True) for part in self.split(points)]
            if sum(len(values) for values, _ in distinct) * self.size <= 2**24:
                tables = [factor.log_likelihood(values) for factor, (values, _) in zip(self.factors, distinct)]
                return lambda rows: reduce(
                    np.add, (table[at.ravel()[rows]] for table, (_, at) in zip(tables, distinct))
                )

        def block(rows: slice) -> Array:
            parts = zip(self.factors, self.split(points[rows]))
            logs = [factor.log_likelihood(part.reshape(-1, factor.width)) for factor, part in parts]
            with np.errstate(invalid="ignore"):
                total = reduce(np.add, logs)
                total = total if self.n == 1 else total.reshape(-1, self.n, self.size).sum(axis=1)
            return np.fmax(total, -np.inf, out=total)

        return block

    def draw(self, uniforms: Array) -> Array:
        """The flat points (thetas, m, numbers) that uniforms of that shape stand for."""
        parts = [
            factor.draw(part.reshape(len(part), -1, factor.width)).reshape(part.shape)
            for factor, part in zip(self.factors, self.split(uniforms))
        ]
        return np.concatenate(parts, axis=-1).reshape(uniforms.shape)

    def is_small(self, limit: float) -> bool:
        """Whether the data can be integrated in at most two dimensions and summed over at most `limit` values."""
        if self.continuous > 2 or not all(factor.exact for factor in self.factors):
            return False
        logs = [math.log(factor.count_values(TABLE_DEPTH)[0]) for factor in self.factors if factor.discrete]
        return self.n * sum(logs) + self.continuous * math.log(200) <= math.log(limit)

    def shifts(self) -> Array:
        """How far the data move from each theta to the next, in units of their own spread."""
        shifts = np.zeros(self.size - 1)
        for factor in self.factors:
            if isinstance(factor, Coordinate):
                quartiles = factor.law.quantile(np.array([[0.25, 0.75]]))
                spread = np.diff(quartiles, axis=1)[:, 0] + 3 * factor.discrete * math.sqrt(self.n)
                moves = np.abs(np.diff(quartiles, axis=0)).max(axis=1) * math.sqrt(self.n)
                shifts = np.maximum(shifts, moves / np.maximum(np.minimum(spread[:-1], spread[1:]), 1e-300))
        return shifts


class Model(Protocol):
    """Anything that gives the distribution of some data at any thetas."""

    def at(self, thetas: Thetas) -> Laws:
        """The laws of the data."""


class Sampling:
    """A user's sampling function. It is given all the thetas at once if that agrees with one at a time."""

    def __init__(self, function: Callable[[Any], Any], n: int | None, example: Thetas) -> None:
        self.function, self.n = function, n
        is_tuple, parts = self._read_one(example.one(0))
        discrete = tuple(all(factor.discrete for factor in factors) for _, factors in parts)
        self.layout = Layout(tuple(shape for shape, _ in parts), discrete, is_tuple, n)
        self._takes_arrays: bool | None = None
        self._last: tuple[Thetas, list[Factor]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}

    def at(self, thetas: Thetas) -> Laws:
        """The laws of the data."""
        factors = self._at_once(thetas) if len(thetas) > 2 and self._takes_arrays is not False else None
        return Laws(factors or self._one_by_one(thetas), self.n or 1, slow=factors is None)

    def _call(self, theta: Any) -> Any:
        given = self.function(theta)
        members = given if isinstance(given, tuple | list) else [given]
        if not any(
            type(member).__name__ == "Binomial" and np.isnan(getattr(member, "p", 0)).any() for member in members
        ):
            return given
        # SciPy's new Binomial erases a p of 0 or 1, the ends of every range of probabilities. Their neighbours serve.
        return self.function(map_states(lambda p: np.where(p == 0, 1e-100, np.where(p == 1, 1 - 2**-53, p))[()], theta))

    def _one_by_one(self, thetas: Thetas) -> list[Factor]:
        # This is slow, and several steps of one call ask for the thetas of its prior.
        if (last := self._last) is not None and last[0] is thetas:
            return last[1]
        singles = [self._single(thetas.one(row)) for row in range(len(thetas))]
        factors = [stack(list(column)) for column in zip(*_alike(singles))]
        if last is None or len(thetas) >= len(last[0]):
            self._last = thetas, factors
        return factors

    def _at_once(self, thetas: Thetas) -> list[Factor] | None:
        # With the thetas along the last axis, theta[0] and `a, b = theta` mean what they do for one.
        together = map_states(lambda leaf: np.moveaxis(leaf, 0, -1).copy(), thetas.values)
        try:
            with jax.enable_x64(True), np.errstate(all="ignore"):
                given = self._call(together)
            members = given if self.layout.is_tuple else [given]
            parts = [_read(member, (shape, len(thetas))) for member, shape in zip(members, self.layout.shapes)]
        except Exception:
            # One at a time, a real fault is raised again, with the theta that causes it.
            return None
        factors = [factor for _, part in parts for factor in part]
        if self._takes_arrays is None:
            rows = {0, len(thetas) * 3 // 7, len(thetas) - 1}
            if not all(_agree(factors, row, self._single(thetas.one(row))) for row in rows):
                self._takes_arrays = False
                return None
            self._takes_arrays = len(thetas) > 8 or None
        return factors

    def _single(self, theta: Any) -> list[Factor]:
        _, parts = self._read_one(theta)
        if tuple(shape for shape, _ in parts) != self.layout.shapes:
            raise DecisionError(f"The shape of the data changes at theta = {theta}. Keep it the same at every theta.")
        return [factor for _, factors in parts for factor in factors]

    def _read_one(self, theta: Any) -> tuple[bool, list[_Part]]:
        try:
            with jax.enable_x64(True), np.errstate(all="ignore"):
                given = self._call(theta)
            is_tuple = isinstance(given, tuple | list) and len(given) > 0
            return is_tuple, [_read(member, None) for member in (given if is_tuple else [given])]
        except ValueError as error:
            # NumPyro checks parameters as a distribution is made.
            if not isinstance(error, DecisionError) and "distribution got invalid" not in str(error):
                raise
            raise DecisionError(f"sampling(theta) fails at theta = {theta}. {error}") from error


def _read(given: Any, batch: tuple[tuple[int, ...], int] | None) -> _Part:
    """The shape and factors of one distribution. `batch` is its known shape, and how many thetas it was given."""
    if type(given).__name__ == "Independent":
        return _read(given.base_dist, batch)
    count = 1 if batch is None else batch[1]
    expanded = type(given).__name__ == "ExpandedDistribution"
    named = _stock_family(given.base_dist if expanded else given)
    if named is not None:
        own = np.broadcast_shapes(getattr(given, "batch_shape", ()), *map(np.shape, named[1].values()))
        shape, places = _places(own, batch)
        flat = {name: np.broadcast_to(v, own).ravel() if np.ndim(v) else v for name, v in named[1].items()}
        columns = [{name: v[place] if np.ndim(v) else v for name, v in flat.items()} for place in places]
        return shape, [Coordinate.named(named[0], count, **column) for column in columns]
    family = given if isinstance(given, Distribution) else read_family(given)
    if family is None:
        raise DecisionError(
            "It must return the distribution of the data, such as scipy.stats.norm(theta, 1), or a tuple of them, "
            f"but returned a {type(given).__name__}."
        )
    if isinstance(family, Distribution):
        shape, places = _places(family.batch.shape, batch)
        return shape, [Coordinate(family.rows(place)) for place in places]
    if batch is not None or family.batch.shape:
        raise DecisionError("It returned a batch of multivariate distributions. Return a tuple of them instead.")
    return family.event_shape, [multivariate_factor(given, family)]


def _stock_family(given: Any) -> tuple[str, dict[str, Any]] | None:
    import scipy.stats

    named = named_family(given)
    generator = named and getattr(scipy.stats, named[0], None)
    if not generator or type(generator) is not type(getattr(given, "dist", generator)):
        return None
    return None if generator.name in ("poisson_binom", "vonmises") else named


def _places(own: tuple[int, ...], batch: tuple[tuple[int, ...], int] | None) -> tuple[tuple[int, ...], Array]:
    """The shape of the data, and where each number's distribution at each theta lies in a batch of shape `own`."""
    shape, count = (own, 1) if batch is None else batch
    places = np.arange(math.prod(own))
    if own == shape:
        return shape, np.repeat(places[:, None], count, axis=1)
    if own != (*shape, count):
        raise DecisionError("The distributions do not line up with the thetas.")
    return shape, places.reshape(-1, count)


def multivariate_factor(given: Any, family: Multivariate) -> Factor:
    """One multivariate distribution, as `given` and as read."""
    kind = type(given).__name__
    with jax.enable_x64(True):
        if kind in ("multinomial_frozen", "MultinomialProbs", "MultinomialLogits"):
            trials, shares = (given.n, given.p) if hasattr(given, "n") else (given.total_count, given.probs)
            shares = np.array(shares, dtype=np.float64)
            if not (shares.min() > -1e-12 and abs(shares.sum() - 1) < 1e-6):
                raise DecisionError("The probabilities of a multinomial must be non-negative and sum to 1.")
            return Counts(np.array([float(trials)]), (np.maximum(shares, 0) / shares.sum())[None])
        if kind in ("multivariate_normal_frozen", "MultivariateNormal"):
            means = np.array(given.mean, dtype=np.float64)
            covariance = np.array(given.cov if hasattr(given, "cov") else given.covariance_matrix, dtype=np.float64)
            if np.linalg.eigvalsh(covariance)[0] > 0:
                return Gaussian(means[None], np.linalg.cholesky(covariance)[None])
    return Sampled(np.array([family], dtype=object))


def _alike(singles: list[list[Factor]]) -> list[list[Factor]]:
    """The factors at single thetas, which must be of one kind; normal numbers uncorrelated at them all come apart."""
    if len({tuple((type(factor), factor.discrete) for factor in single) for single in singles}) > 1:
        raise DecisionError("The data are discrete at some thetas and continuous at others. Use one kind throughout.")
    if any(isinstance(f, Gaussian) and np.tril(f.roots[0], -1).any() for single in singles for f in single):
        return singles

    def apart(factor: Factor) -> list[Factor]:
        if not isinstance(factor, Gaussian):
            return [factor]
        return [
            Coordinate.named("norm", 1, loc=m, scale=s) for m, s in zip(factor.means[0], factor.roots[0].diagonal())
        ]

    return [[part for factor in single for part in apart(factor)] for single in singles]


def _agree(factors: list[Factor], row: int, single: list[Factor]) -> bool:
    """Whether `factors` at one theta are the distributions in `single`."""

    def same(many: Factor, one: Factor) -> bool:
        if not isinstance(many, Coordinate) or not isinstance(one, Coordinate) or many.family != one.family:
            return False
        if one.family is not None:
            return all(math.isclose(many.parameters[k][row], v[0], rel_tol=1e-12) for k, v in one.parameters.items())
        marks = one.law.landmarks()
        return np.allclose(
            many.law.rows(np.array([row])).log_density(marks), one.law.log_density(marks), rtol=1e-9, atol=1e-9
        )

    return len(factors) == len(single) and all(map(same, factors, single))

"""Point and set estimates of a univariate posterior."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from decisolve.arrays import Array, States, leaves
from decisolve.calls import public_call
from decisolve.decisions.sets import distribution_sets
from decisolve.decisions.sets.credible import CredibleInterval, CredibleSet
from decisolve.decisions.sets.sample_intervals import intervals_of_draws
from decisolve.decisions.sets.sample_sets import mode_of_atoms, set_of_atoms
from decisolve.errors import DecisionError
from decisolve.posteriors.atoms import Atoms
from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.reading import as_posterior
from decisolve.posteriors.sample import Sample
from decisolve.posteriors.streaming import map_draws

KINDS = ("shortest", "equal_tailed")


@public_call("Solving")
def posterior_mode(posterior: Any) -> Any:
    """The likeliest value of a univariate posterior.

    On continuous draws it is the draw at which a smoothed density peaks.

    Args:
        posterior: Draws of one variable, or a univariate distribution; either may be a batch.

    Returns:
        One value, or an array with the batch's shape and labels.
    """
    posterior = _univariate(posterior, "posterior_mode")
    if isinstance(posterior, Distribution):
        return posterior.batch.wrap(distribution_sets.mode_of(posterior))
    return posterior.batch.wrap(_over_blocks(_modes, posterior)[0])


@public_call("Solving")
def credible_interval(posterior: Any, mass: float = 0.95, *, kind: str = "shortest") -> CredibleInterval:
    """An interval that holds at least `mass` of a univariate posterior.

    On n equally weighted draws the shortest interval holds exactly ceil(mass * n) of them, or more if some are tied.

    Args:
        posterior: Draws of one variable, or a univariate distribution; either may be a batch.
        mass: The probability to hold, such as 0.95.
        kind: "shortest", or "equal_tailed" to leave out at most half of the rest on each side.

    Examples:
        >>> credible_interval([0, 1, 2, 3, 4, 5, 6, 7, 8, 100], 0.9).upper
        8
    """
    mass, posterior = _as_mass(mass), _univariate(posterior, "credible_interval")
    if not isinstance(kind, str) or kind not in KINDS:
        raise DecisionError(f"kind must be one of {KINDS}, but got {kind!r}.")
    if isinstance(posterior, Distribution):
        fields: tuple[Array, ...] = distribution_sets.interval_of(posterior, mass, kind)
    elif any(array.dtype.kind in "USO" for array in posterior.arrays.values()):
        raise DecisionError("Strings have no order to take an interval in. Use credible_set for the likeliest ones.")
    else:
        fields = _over_blocks(functools.partial(intervals_of_draws, mass=mass, kind=kind), posterior)
    lower, upper, held, level = map(posterior.batch.wrap, fields)
    return CredibleInterval(lower, upper, held, level, kind, posterior.batch)


@public_call("Solving")
def credible_set(posterior: Any, mass: float = 0.95) -> CredibleSet:
    """The smallest set that holds at least `mass` of a univariate posterior: where its density is highest.

    It has one piece for each mode that reaches the level `k`. For a discrete posterior, integer draws included, it is
    the likeliest values. On continuous draws the density is a smoothed estimate.

    Args:
        posterior: Draws of one variable, or a univariate distribution; either may be a batch.
        mass: The probability to hold, such as 0.95.

    Examples:
        >>> credible_set([0] * 45 + [1] * 10 + [50] * 45, 0.85).intervals.tolist()
        [[0, 0], [50, 50]]
    """
    mass, posterior = _as_mass(mass), _univariate(posterior, "credible_set")
    pieces: Any
    if isinstance(posterior, Distribution):
        pieces, held, level = distribution_sets.set_of(posterior, mass)
        discrete = np.full(len(held), posterior.discrete)
    else:
        pieces, held, level, discrete = _over_blocks(functools.partial(_sets, mass=mass), posterior)
    wrap = posterior.batch.wrap
    intervals = wrap(_stacked(pieces), ("piece", "end"))
    return CredibleSet(intervals, wrap(held), wrap(level), wrap(discrete), posterior.batch)


def _as_mass(mass: Any) -> float:
    mass = mass[()] if isinstance(mass, np.ndarray) else mass
    if not isinstance(mass, numbers.Real) or isinstance(mass, bool) or not 0 < float(mass) <= 1:
        raise DecisionError(f"mass must be one probability above 0 and at most 1, such as 0.95, but got {mass!r}.")
    # A float32 0.07 means 0.07, not 0.0700000003, which would call for one more draw.
    return float(str(mass)) if isinstance(mass, np.floating) else float(mass)


def _univariate(posterior: Any, call: str) -> Sample | Distribution:
    posterior = as_posterior(posterior)
    if isinstance(posterior, Distribution):
        return posterior
    (name, shape), *others = posterior.state_shapes.items()
    if others:
        raise DecisionError(
            f"{call} needs one variable, but the posterior has {list(posterior.arrays)}. "
            f"Select one, as in draws[{name!r}] or data.posterior[{name!r}]."
        )
    if any(size != 1 for size in shape):
        raise DecisionError(
            f"{call} needs a univariate posterior, but these are {posterior.count} draws of a state of shape {shape}. "
            "Say what the axes are: ds.Draws(x, batch=...) for separate variables, or ds.Draws(x, axis=(0, 1)) for "
            "chains by draws."
        )
    return posterior


def _over_blocks(function: Callable[[Array, Array | None], tuple[Array, ...]], sample: Sample) -> tuple[Array, ...]:
    """Apply `function` to the draws (problems, n) and weights of each block, and join what it returns."""

    def work(states: States, weights: Array | None, rows: Array) -> tuple[Array, ...]:
        draws = np.asarray(leaves(states)[0])
        draws = np.broadcast_to(draws.reshape(draws.shape[:2]), (len(rows), draws.shape[1]))
        return function(draws, None if weights is None else np.broadcast_to(weights, draws.shape))

    rows = np.arange(sample.batch.size)
    return map_draws(work, sample, rows, rows)


def _modes(draws: Array, weights: Array | None) -> tuple[Array]:
    return (np.array([mode_of_atoms(atoms) for atoms in Atoms.of_rows(draws, weights)]),)


def _sets(draws: Array, weights: Array | None, mass: float) -> tuple[Array, ...]:
    size = len(draws)
    pieces, held, level, discrete = np.empty(size, dtype=object), np.empty(size), np.empty(size), np.empty(size, bool)
    for row, atoms in enumerate(Atoms.of_rows(draws, weights)):
        pieces[row], held[row], level[row] = set_of_atoms(atoms, mass)
        discrete[row] = atoms.discrete
    return pieces, held, level, discrete


def _stacked(sets: Any) -> Array:
    """The pieces of every problem as (problems, pieces, 2), padded with NaN where some have fewer."""
    most = max(map(len, sets))
    if all(len(pieces) == most for pieces in sets):
        return np.stack(list(sets))
    stacked = np.full((len(sets), most, 2), np.nan, dtype=object if sets[0].dtype.kind in "US" else float)
    for row, pieces in enumerate(sets):
        stacked[row, : len(pieces)] = pieces
    return stacked

"""The mode and the smallest credible set of one posterior's draws. Both rank the draws by their density."""

from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.posteriors.atoms import Atoms
from decisolve.posteriors.smoothing import log_density


@np.errstate(over="ignore", invalid="ignore")
def mode_of_atoms(atoms: Atoms) -> Any:
    """The likeliest value, or the draw at which the smoothed density peaks."""
    if atoms.discrete:
        return atoms.values[_likeliest_first(atoms)[0]]
    spikes = _spikes(atoms)
    return atoms.values[np.argmax(atoms.probabilities * spikes if spikes.any() else _heights(atoms, spikes)[0])]


@np.errstate(over="ignore", invalid="ignore")
def set_of_atoms(atoms: Atoms, mass: float) -> tuple[Array, float, float]:
    """The pieces (m, 2) of the smallest set that holds `mass`, the mass that it does hold, and its level."""
    values, probabilities = atoms.values, atoms.probabilities
    if atoms.discrete:
        chosen, last = _take(atoms, _likeliest_first(atoms), mass)
        joined = np.diff(values.astype(float)) == 1 if atoms.whole else np.zeros(len(values) - 1, dtype=bool)
        return _pieces(values, chosen, joined), _mass(atoms, chosen), probabilities[last]
    spikes = _spikes(atoms)
    heights, joined = _heights(atoms, spikes)
    order = np.lexsort((-probabilities, -heights)) if spikes.any() else np.argsort(-heights, kind="stable")
    chosen, last = _take(atoms, order, mass)
    level = np.nan if spikes[last] else np.exp(heights[last])
    if not spikes.any():
        return _pieces(values, chosen, joined), _mass(atoms, chosen), level
    # A spike joins a piece that passes through it, or that ends within a few draws' spacing, as at a stuck chain.
    smooth, links = np.flatnonzero(~spikes), np.diff(values) * level * atoms.count < 5
    before = np.searchsorted(smooth, np.arange(len(links)), side="right") - 1
    inner = (before >= 0) & (before < len(joined))
    through = (chosen[smooth[:-1]] & chosen[smooth[1:]] & joined)[before[inner]]
    links &= spikes[:-1] | spikes[1:]
    links[inner] |= through
    return _pieces(values, chosen, links), _mass(atoms, chosen), level


def density_of_atoms(atoms: Atoms) -> tuple[Array, Array, Array]:
    """Which continuous draws are point masses; the density at the others; and whether it runs on to the next."""
    spikes = _spikes(atoms)
    heights, joined = _heights(atoms, spikes)
    return spikes, np.exp(heights[~spikes]), joined


def _likeliest_first(atoms: Atoms) -> Array:
    """Order a discrete posterior's values. Among equally likely ones, those where the others crowd come first."""
    probabilities = atoms.probabilities
    if atoms.values.dtype.kind not in "if" or len(probabilities) < 3:
        return np.argsort(-probabilities, kind="stable")
    values, index = atoms.values.astype(float), np.arange(len(probabilities))
    reach = max(1, round(len(values) ** 0.5 / 2))
    low, high = np.maximum(index - reach, 0), np.minimum(index + reach, len(values) - 1)
    below = np.append(0, np.cumsum(probabilities))
    sparsity = (values[high] - values[low]) / (high - low) / np.maximum(below[high + 1] - below[low], 1e-150)
    # Single precision keeps rounding from deciding between equals.
    return np.lexsort((np.float32(sparsity / max(sparsity.max(), 1e-300)), -probabilities))


def _spikes(atoms: Atoms) -> Array:
    """The values that carry mass of their own within a continuum, such as the zeros of a spike-and-slab posterior."""
    spikes = (atoms.repeats >= 8) & (atoms.probabilities >= 0.02)
    for index in np.flatnonzero(spikes).tolist():
        around = np.delete(atoms.repeats[max(index - 3, 0) : index + 4], min(index, 3))
        spikes[index] = atoms.repeats[index] >= 8 * np.sort(around)[max(len(around) - 2, 0)]
    return spikes


def _heights(atoms: Atoms, spikes: Array) -> tuple[Array, Array]:
    """The log density at each value, and whether it runs on unbroken from each to the next, spikes aside."""
    values, probabilities = atoms.values[~spikes], atoms.probabilities[~spikes]
    heights, joined = np.full(len(spikes), np.inf), np.ones(len(values) - 1, dtype=bool)
    if len(values) == 1:
        heights[~spikes] = -np.inf
    elif atoms.weighted and atoms.count == len(values) and atoms.step:
        # Weights on an even grid tabulate a density: there is no noise to smooth.
        heights, joined = np.log(probabilities) - np.log(atoms.step), np.diff(values) < 1.5 * atoms.step
    else:
        # Ties on a grid come from rounding. Others are copies of one draw, left by a rejection or by resampling.
        squares = atoms.squares[~spikes]
        if atoms.repeats[~spikes].mean() > 1.1 and not atoms.step:
            squares = probabilities * (probabilities + np.average(probabilities, weights=probabilities))
        heights[~spikes], cuts = log_density(values, probabilities, squares)
        joined[cuts - 1] = False
    return heights, joined


def _take(atoms: Atoms, order: Array, mass: float) -> tuple[Array, int]:
    """Which values, taken in `order`, first reach `mass`, and the last one taken."""
    size = np.searchsorted(np.cumsum(atoms.probabilities[order]), mass - atoms.rounding) + 1 if mass < 1 else len(order)
    chosen = np.zeros(len(order), dtype=bool)
    chosen[order[:size]] = True
    return chosen, order[:size][-1]


def _mass(atoms: Atoms, chosen: Array) -> float:
    return min(atoms.probabilities[chosen].sum(), 1.0) if atoms.weighted else atoms.repeats[chosen].sum() / atoms.count


def _pieces(values: Array, chosen: Array, joined: Array) -> Array:
    continues = chosen[:-1] & chosen[1:] & joined
    return np.column_stack(
        [values[chosen & ~np.append(False, continues)], values[chosen & ~np.append(continues, False)]]
    )

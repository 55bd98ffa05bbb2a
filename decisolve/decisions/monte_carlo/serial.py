"""The standard error of a weighted mean over draws that may be correlated, as those of a Markov chain are."""

import numpy as np

from decisolve.arrays import Array


def mean_error(values: Array, weights: Array | None, chains: int) -> Array:
    """The standard error of the mean of `values` (problems, n); NaN if it is not finite or rests on under two draws.

    The draws form `chains` equally long chains, one after another. With n chains they are independent.
    """
    count = values.shape[1]
    with np.errstate(all="ignore"):
        # Measuring from one of the values first leaves a constant with no error at all.
        if weights is None:
            terms, effective = values - values[:, :1], np.float64(count)
            terms -= terms.mean(axis=1, keepdims=True)
            terms /= count
        else:
            values = np.where(weights > 0, values - np.take_along_axis(values, weights.argmax(axis=1)[:, None], 1), 0)
            terms = weights * (values - (weights * values).sum(axis=1, keepdims=True))
            effective = 1 / (weights**2).sum(axis=1)
        scale = np.abs(terms).max(axis=1)
        terms = terms / np.where(scale > 0, scale, 1)[:, None]
        variance = np.einsum("ij,ij->i", terms, terms) * effective / (effective - 1)
        if chains < count:
            variance *= _correlation_time(terms.reshape(len(terms), chains, -1))
        return np.where(effective > 2 - 1e-9, scale * np.sqrt(variance), np.nan)


def _correlation_time(terms: Array) -> Array:
    """How many draws are worth one independent one, by Geyer's initial monotone sequence.

    `terms` (problems, chains, length) are centred on the mean of all chains, so chains that disagree count as well.
    """
    from scipy import fft

    chains, length = terms.shape[1:]
    size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(terms, size)
    covariances = fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(axis=1), size)[:, : length + length % 2]
    pairs = np.maximum(np.minimum.accumulate(covariances[:, ::2] + covariances[:, 1::2], axis=1), 0)
    time = np.where(covariances[:, 0] > 0, 2 * pairs.sum(axis=1) / covariances[:, 0] - 1, 1)
    # Samplers can beat independent draws, but a short run cannot show by how much.
    return np.maximum(time, 1 / max(np.log10(chains * length), 1))

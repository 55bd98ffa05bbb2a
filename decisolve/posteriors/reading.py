"""The one door through which a posterior or a prior comes in."""

from typing import Any

import numpy as np

from decisolve.posteriors.distributions.distribution import Distribution
from decisolve.posteriors.distributions.families import read_distribution
from decisolve.posteriors.draws import Draws, read_draws
from decisolve.posteriors.sample import Sample


def as_posterior(posterior: Any) -> Sample | Distribution:
    """Read any accepted form: a univariate distribution is integrated, and everything else becomes draws."""
    if isinstance(posterior, np.ndarray | Draws):
        return read_draws(posterior)
    if isinstance(posterior, Sample | Distribution):
        return posterior
    distribution = read_distribution(posterior)
    return read_draws(posterior) if distribution is None else distribution

"""What surrounds every public call."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from decisolve.progress import progress


@contextmanager
def public_call(label: str) -> Iterator[None]:
    """A decorator that shows progress under `label`, and lets tails underflow even after `np.seterr(all="raise")`."""
    with progress(label), np.errstate(under="ignore"):
        yield

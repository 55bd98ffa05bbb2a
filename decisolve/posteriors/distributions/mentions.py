"""The numbers that a function mentions. A spike in a density nearly always sits on one: a mean, or an observation."""

import gc
import types
from typing import Any

import jax
import numpy as np

from decisolve.arrays import Array

_MAX_OBJECTS = 2000
_MAX_NUMBERS = 2000


def numbers_in(function: Any) -> Array:
    """Its constants, and those in the variables that it reads and the objects that they hold; the nearest first."""
    queue, seen, found = [function], {id(function)}, [np.zeros(0)]
    for held in (held for held in queue if not isinstance(held, jax.core.Tracer)):
        if isinstance(held, float | np.number | np.ndarray | jax.Array) or (type(held) is int and abs(held) < 2**63):
            if np.size(held) <= _MAX_NUMBERS and str(getattr(held, "dtype", "int")).startswith(("int", "float")):
                found.append(np.asarray(held, dtype=np.float64).ravel())
        elif len(queue) < _MAX_OBJECTS:
            parts = {id(part): part for part in _parts(held)[:_MAX_OBJECTS] if id(part) not in seen}
            queue.extend(parts.values())
            seen.update(parts)
    numbers = np.concatenate(found)[:_MAX_NUMBERS]
    return numbers[np.isfinite(numbers)]


def _parts(held: Any) -> list[Any]:
    if isinstance(held, types.ModuleType | type):
        return []
    if isinstance(held, types.FunctionType):
        # A library's own constants say nothing of this density.
        if (held.__module__ or "").partition(".")[0] in ("scipy", "numpy", "jax", "numpyro"):
            return []
        read = [held.__globals__.get(name) for name in _names(held.__code__)]
        return [held.__code__, held.__closure__, held.__defaults__, held.__kwdefaults__, *read]
    return list(held.co_consts) if isinstance(held, types.CodeType) else gc.get_referents(held)


def _names(code: types.CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part))
    return [*code.co_names, *inner]

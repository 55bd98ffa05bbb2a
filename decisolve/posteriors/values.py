"""From whatever holds the user's numbers to an array, without copying or loading what is already one."""

import numbers
from collections.abc import Iterator, Mapping, Set
from decimal import Decimal
from typing import Any

import jax
import numpy as np

from decisolve.arrays import Array
from decisolve.errors import DecisionError
from decisolve.posteriors.labels import is_instance


def is_chunked(array: Any) -> bool:
    """Whether `array` is a Dask array, whose numbers exist only once they are computed."""
    return type(array) is not np.ndarray and is_instance(array, "dask.array", "Array")


def is_on_device(array: Any) -> bool:
    """Whether `array` lies in an accelerator's memory."""
    return isinstance(array, jax.Array) and any(device.platform != "cpu" for device in array.devices())


def widened(dtype: np.dtype) -> np.dtype:
    """The type to compute in: narrow floats round, and narrow or unsigned integers wrap around."""
    return np.dtype({"f": np.float64, "i": np.int64, "u": np.int64}.get(dtype.kind, dtype))


def as_array(value: Any, name: str) -> Any:
    """`value` as an array of numbers, booleans or strings. Dask and device arrays stay as they are."""
    if type(value) is np.ndarray and value.dtype.kind in "fib":
        return value
    if is_instance(value, "xarray", "DataArray"):
        value = value.data
    if isinstance(value, jax.core.Tracer):
        raise _traced(name)
    if is_chunked(value) or is_on_device(value):
        if np.isnan(value.shape).any():
            raise DecisionError(f"The Dask array in {name} has an unknown shape. Call compute_chunk_sizes() on it.")
        return value
    if isinstance(value, Mapping | Set | Iterator):
        raise DecisionError(f"Cannot read {name} from a {type(value).__name__}. Pass an array, a list or a Series.")
    listed = isinstance(value, list | tuple)
    if np.ma.is_masked(value) or (listed and value and np.ma.isMA(value[0]) and any(map(np.ma.is_masked, value))):
        raise DecisionError(f"Some entries of {name} are masked. Remove them first, for instance with .compressed().")
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        raise _traced(name) from None
    except ValueError:
        raise _ragged(name) from None
    # NumPy would turn the numbers and NaNs of a mixed list into strings.
    if array.dtype.kind in "OT" or (listed and array.dtype.kind == "U"):
        return _from_objects(np.asarray(value, dtype=object), name)
    if array.dtype.kind == "V" and jax.numpy.issubdtype(array.dtype, np.floating):
        return array.astype(np.float32)
    if array.dtype.kind not in "biufUS":
        raise DecisionError(f"Cannot use {name} of type {array.dtype}. Convert the values to real numbers first.")
    if array.dtype == np.uint64 and array.size and array.max() > np.iinfo(np.int64).max:
        return array.astype(np.float64)
    return array


def _from_objects(array: Array, name: str) -> Array:
    kinds = set(map(type, array.flat))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return array.astype(str)
    if all(issubclass(kind, numbers.Real | Decimal | np.bool_) for kind in kinds):
        converted = np.array(array.tolist())
        return converted.astype(np.float64) if converted.dtype == object else converted
    if array.ndim and all(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        return as_array(array.tolist(), name)
    if any(issubclass(kind, Mapping) for kind in kinds):
        raise DecisionError(f"Cannot read {name} from a list of dicts. Pass one dict of arrays, or a DataFrame.")
    if any(callable(entry) or hasattr(entry, "support") for entry in array.flat[:1]):
        raise DecisionError(
            f"Cannot read {name} from a function or a distribution. Wrap a log density in ds.Density. Pass a "
            "distribution alone, with array parameters for a batch; for a joint posterior, pass draws from each."
        )
    if not array.ndim:
        raise DecisionError(f"Cannot read {name} from a {type(array.item()).__name__}. Pass an array of numbers.")
    found = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise DecisionError(
        f"Cannot read {name}: expected only numbers or only strings, but found {found}. "
        "Remove missing values (None, NA, NaN) and convert the rest."
    )


def _ragged(name: str) -> DecisionError:
    return DecisionError(
        f"Cannot read {name}: the entries are ragged, with unequal shapes. "
        "Make them equal, or solve the problems one at a time."
    )


def _traced(name: str) -> DecisionError:
    return DecisionError(
        f"A jax Tracer was passed as {name}. decisolve needs concrete numbers: call it outside jit, grad and vmap."
    )

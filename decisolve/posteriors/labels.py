"""The labels of pandas and xarray objects, read without importing either library."""

import sys
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from decisolve.arrays import Array
from decisolve.errors import DecisionError

# One axis of a labelled array: its name and its pandas Index. Either may be None.
Axis: TypeAlias = tuple[Hashable, Any]


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Whether `value` is one of `classes` of an optional library. It cannot be if the library was never imported."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(value, getattr(library, name, ())) for name in classes)


def axes_of(value: Any) -> list[Axis] | None:
    """The axes of a Series, DataFrame or DataArray, and None for anything else."""
    if is_instance(value, "xarray", "DataArray"):
        return [(dim, value.indexes.get(dim)) for dim in value.dims]
    if is_instance(value, "pandas", "Series", "DataFrame"):
        return [(index.name, index) for index in value.axes]
    return None


def same_labels(index: Any, target: Any) -> bool:
    """Whether two indexes hold the same labels, in any order."""
    if len(index) != len(target) or index.nlevels != target.nlevels:
        return False
    return index.equals(target) or (index.is_unique and target.is_unique and bool(index.isin(target).all()))


def reorder(values: Array, axis: int, index: Any, target: Any, name: str) -> Array:
    """Put `values`, whose `axis` is labelled by `index`, in the order of `target`."""
    if index is None or target is None or index.equals(target):
        return values
    if not same_labels(index, target):
        raise DecisionError(
            f"The labels of {name} do not match: {_difference(index, target)}. "
            "Select the same labels on both sides, or pass a plain array to match by position."
        )
    return np.take(values, index.get_indexer(target), axis=axis)


def _difference(index: Any, target: Any) -> str:
    given, wanted = dict.fromkeys(index), dict.fromkeys(target)
    missing = [label for label in wanted if label not in given]
    extra = [label for label in given if label not in wanted]
    parts = [f"{_listed(labels)} {what}" for labels, what in ((missing, "missing"), (extra, "not expected")) if labels]
    return " and ".join(parts) or "some are repeated, so they cannot be paired"


def _listed(labels: list[Any]) -> str:
    return f"{labels[:5]}" + (f" and {len(labels) - 5} more" if len(labels) > 5 else "")

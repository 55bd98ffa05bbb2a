"""A result's numbers by problem, and their way into pandas, xarray and a few printed rows."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.display.text import brief
from decisolve.posteriors.batch import Batch, unused

SHOWN_ROWS = 8


def optional_module(name: str, user: str) -> ModuleType:
    """Import a package that decisolve does not install, or say how to get it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(f"{user} needs {package}, which could not be imported. Run: pip install {package}") from error


@dataclass(frozen=True)
class Table:
    """Named arrays over a batch.

    Attributes:
        batch: The rows.
        columns: Arrays that start with the batch's axes, or single values that hold for every row.
        inner: What a column's further axes run over, which names them; by default the column itself.
        labels: The labels along those of them that have any.
        notes: Text that goes into `attrs`.
    """

    batch: Batch
    columns: Mapping[str, Any]
    inner: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, Array] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)

    def to_pandas(self) -> Any:
        pandas = optional_module("pandas", "to_pandas()")
        batch, dims, columns = self.batch, batch_dims(self.batch), {}
        where = dict(zip(dims, np.indices(batch.shape).reshape(len(batch.shape), batch.size)))
        indexes = [batch.coords.get(dim, pandas.RangeIndex(size)) for dim, size in zip(dims, batch.shape)]
        levels = [
            index[where[dim]].get_level_values(level).rename(index.names[level] if index.nlevels > 1 else dim)
            for dim, index in zip(dims, indexes)
            for level in range(index.nlevels)
        ]
        for name, (along, values) in batch.extra_coords.items():
            columns[unused(name, list(self.columns))] = np.asarray(values)[tuple(where[dim] for dim in along)]
        for name in self.columns:
            values = self._rows(name)
            labels = self.labels.get(self.inner.get(name, ""))
            for entry in np.ndindex(values.shape[1:]):
                label = ", ".join(map(str, entry)) if labels is None else labels[entry]
                columns[unused(f"{name}[{label}]" if entry else name, columns)] = values[:, *entry]
        index = pandas.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0] if levels else [0]
        frame = pandas.DataFrame(columns, index=index)
        frame.attrs.update(self.notes)
        return frame

    def to_xarray(self) -> Any:
        xarray = optional_module("xarray", "to_xarray()")
        outer = batch_dims(self.batch)
        batch = replace(self.batch, dims=outer)
        coords = batch.wrap(np.zeros(batch.size)).coords if batch.shape else xarray.Coordinates()
        taken = [*outer, *coords]
        variables = {}
        for name, column in self.columns.items():
            values = np.array(column)
            stem, count = self.inner.get(name, name), values.ndim - len(outer)
            rest = [stem] if stem in self.labels else [f"{stem}_dim_{axis}" for axis in range(count)]
            dims = [*outer, *(unused(dim, taken) for dim in rest)] if values.ndim else []
            variables[unused(name, taken)] = dims, values
        labels = {unused(dim, taken): values for dim, values in self.labels.items()}
        return xarray.Dataset(variables, coords, dict(self.notes)).assign_coords(labels)

    def _rows(self, name: str) -> Array:
        values = np.asarray(self.columns[name])
        if values.ndim < len(self.batch.shape):
            return np.broadcast_to(values, self.batch.size)
        return by_problem(values, self.batch)


def preview(batch: Batch, cells: Callable[[int], dict[str, str]]) -> list[list[str]]:
    """The first and last problems of a batch, under headings. `cells` gives the text of one."""
    size, dims = batch.size, batch_dims(batch)
    grid = [[", ".join(map(brief, dims)), *cells(0)]]
    for row in range(size) if size <= SHOWN_ROWS else [*range(SHOWN_ROWS - 3), size - 2, size - 1]:
        place = zip(dims, np.unravel_index(row, batch.shape))
        labels = (batch.coords[dim][index] if dim in batch.coords else index for dim, index in place)
        grid.append([", ".join(map(brief, labels)), *cells(row).values()])
    if size > SHOWN_ROWS:
        grid.insert(-2, ["..."] * len(grid[0]))
    return grid


def by_problem(values: Any, batch: Batch) -> Array:
    """A result's field with the batch's axes as one."""
    values = np.asarray(values)
    return values.reshape(batch.size, *values.shape[len(batch.shape) :])


def as_objects(values: Any) -> Array:
    """An array with one entry for each of `values`, even where they are sequences themselves."""
    if len({type(value) for value in values}) == 1 and np.isscalar(values[0]):
        return np.array(values)
    return np.fromiter(values, dtype=object, count=len(values))


def batch_dims(batch: Batch) -> tuple[Hashable, ...]:
    """The names of the batch's axes, whether or not it is labelled."""
    count = len(batch.shape)
    return batch.dims or tuple("problem" if count == 1 else f"problem_{axis}" for axis in range(count))

"""The habits that every result shares."""

from abc import ABC, abstractmethod
from typing import Any

from decisolve.display.table import Table
from decisolve.display.text import Summary


class Result(ABC):
    """Prints briefly at any size, in a terminal or a notebook, and converts to pandas and xarray."""

    @abstractmethod
    def _summary(self) -> Summary:
        """What to print. It solves nothing and integrates nothing."""

    @abstractmethod
    def _table(self) -> Table:
        """The numbers to hand over."""

    def to_pandas(self) -> Any:
        """A DataFrame with the batch's labels. Each entry of an array gets a column, as in `action[0]`."""
        return self._table().to_pandas()

    def to_xarray(self) -> Any:
        """A Dataset with the batch's dims and coordinates."""
        return self._table().to_xarray()

    def __repr__(self) -> str:
        return self._summary().as_text()

    def _repr_html_(self) -> str:
        return self._summary().as_html()

"""What a framework's data loader knows of a batch that it has handed to the program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from whynan.model.finding import Record

if TYPE_CHECKING:
    from whynan.model.trace import Array


class Delivery(ABC):
    """One batch that a loader has handed out."""

    dataset: Any  # None if the program no longer holds it

    @abstractmethod
    def records(self, sample: int) -> list[Record]:
        """The record behind a position in the batch, and then its key in a dataset that joins several.

        It calls none of the program's Python.
        """

    @abstractmethod
    def fetch(self, sample: int) -> Any:
        """Ask the dataset for that record again, which calls the program's Python. None if it cannot be asked."""


# Given the arrays of a batch, says which delivery they are.
Loader = Callable[[Sequence["Array"]], Delivery | None]

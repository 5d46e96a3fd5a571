"""Keep the warnings of whynan's own computations from the user."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _ThisThread:
    """Takes the place of a warning filter's pattern, and matches whatever the thread that made it warns of."""

    pattern = ""  # libraries that copy the filters for their workers read this

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Drop this thread's warnings while a step is run again, as the user has seen them once already.

    `warnings.catch_warnings` would drop those of other threads too, and make each earlier one come a second time.
    """
    filters: Any = warnings.filters
    entry = ("ignore", _ThisThread(), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        lists: list[Any] = [filters, warnings.filters]
        for current in lists:  # another thread may have taken a copy since
            if entry in current:
                current.remove(entry)

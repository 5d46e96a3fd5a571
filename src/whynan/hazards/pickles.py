"""Reading a pickle without running it: whatever class or function it names is replaced by one that only holds data."""

from __future__ import annotations

import pickle
from typing import Any


class Inert:
    """Stands in for an object of any class. Its attributes are the arguments and the state that it was given."""

    arguments: Any

    def __new__(cls, *arguments: Any) -> Inert:
        item = super().__new__(cls)
        item.arguments = arguments
        return item

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class InertUnpickler(pickle.Unpickler):
    """Imports nothing, and calls nothing but `Inert`."""

    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {})  # a class of its own, since a pickle can set a class's attributes

"""Finds the state that some functions and objects can change, without running any of the program's code."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import io
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from whynan.runtime.python_state import places
from whynan.runtime.python_state.places import Access, Place
from whynan.source import is_own_file, is_user_file

_MAX_OBJECTS = 200_000
_MAX_ITEMS = 2048  # a longer container is data, and is saved without being looked into
_MAX_SAVED_ITEMS = 2**20
_MAX_ARRAY_BYTES = 2**16
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), range, slice, object})
_CONTAINERS = ((dict, places.DICT), (list, places.SEQUENCE), (deque, places.SEQUENCE), (set, places.SET))
_POINTERS = (MethodType, BuiltinMethodType, staticmethod, classmethod, property)  # they only lead to other objects
_PLAIN_RECORDS = ("types", "argparse", "collections")  # the standard library's other objects are shared machinery
_CHANNEL_MODULES = ("queue", "_queue", "socket", "_csv", "multiprocessing", "tempfile")


class ReachableState:
    """The nearest objects come first, so a survey that runs out of its budget has seen those that matter most."""

    def __init__(self, roots: Iterable[object], leaves: tuple[type, ...] = (), *, follow_globals: bool = True) -> None:
        self.places: list[Place] = []
        self.has_channel = False  # a file, a queue or an iterator, through which things pass that cannot be put back
        self.is_complete = True
        self._leaves, self._follow_globals = leaves, follow_globals
        self._seen: dict[int, object] = {}
        # Cached for this survey only, so that no class is kept alive.
        is_channel: Callable[[type], bool] = functools.cache(_is_channel)
        self._slots = functools.cache(_slots)
        self._names: set[tuple[int, str]] = set()
        self._pending: deque[Any] = deque(roots)
        while self._pending and len(self._seen) < _MAX_OBJECTS:
            item = self._pending.popleft()
            if is_channel(type(item)):
                self.has_channel |= item is not sys.stdout and item is not sys.stderr
            elif id(item) not in self._seen:
                self._seen[id(item)] = item
                self._visit(item)
        self.is_complete &= not self._pending

    def has_reached(self, item: object) -> bool:
        return id(item) in self._seen

    def _follow(self, items: Iterable[Any]) -> None:
        self._pending.extend([item for item in items if type(item) not in _ATOMS])

    def _add(self, access: Access, holder: Any) -> None:
        self.places.append((access, holder))
        if len(contents := access.read(holder)) <= _MAX_ITEMS:
            self._follow(contents)

    def _visit(self, item: Any) -> None:
        kind = type(item)  # `isinstance` would ask a proxy for its `__class__`
        if issubclass(kind, self._leaves) or issubclass(kind, ModuleType):
            return
        if access := _own_access(kind, item):
            self.places.append((access, item))
        elif issubclass(kind, tuple | frozenset):
            self._follow(item if len(item) <= _MAX_ITEMS else ())
        elif kind is FunctionType:
            self._visit_function(item)
        elif issubclass(kind, type):
            self._visit_class(item)
        elif kind in _POINTERS or issubclass(kind, functools.partial):
            self._follow(gc.get_referents(item))
        elif (numpy_random := sys.modules.get("numpy.random")) and issubclass(kind, numpy_random.Generator):
            self._follow([item.bit_generator])
        elif issubclass(kind, weakref.ref):
            self._follow([item()])
        else:
            self._visit_object(kind, item)

    def _visit_object(self, kind: type, item: Any) -> None:
        access = next((access for base, access in _CONTAINERS if issubclass(kind, base)), None)
        if access and len(item) <= _MAX_SAVED_ITEMS:
            self._add(access, item)
        if _package(kind) in sys.stdlib_module_names and _package(kind) not in _PLAIN_RECORDS:
            return
        with contextlib.suppress(AttributeError):
            self._follow([object.__getattribute__(item, "__dict__")])
        for slot in self._slots(kind):
            self._add(places.SLOT, (item, slot))
        if id(kind) not in self._seen:
            self._follow([kind])

    def _visit_class(self, kind: type) -> None:
        functions = [part for part in vars(kind).values() if type(part) in (FunctionType, staticmethod, classmethod)]
        codes = [getattr(getattr(function, "__func__", function), "__code__", None) for function in functions]
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if any(code and is_user_file(code.co_filename) for code in codes) or (file and is_user_file(file)):
            self._add(places.CLASS, kind)
        self._follow(kind.__bases__)

    def _visit_function(self, function: FunctionType) -> None:
        filename = function.__code__.co_filename
        if is_own_file(filename):
            self._follow([vars(function).get("__wrapped__")])
            return
        for cell in function.__closure__ or ():
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._add(places.SLOT, (cell, CellType.cell_contents))
        if is_user_file(filename):
            self._follow([function.__defaults__, function.__kwdefaults__, vars(function)])
            names, attributes = _names_in(function.__code__)
            self._add_names(function.__globals__, names if self._follow_globals else (), attributes)

    def _add_names(self, namespace: dict[str, Any], names: Iterable[str], attributes: frozenset[str]) -> None:
        """An attribute's name is looked for in every module that the code names, which finds `utils.counter`."""
        for name in names:
            is_new = (id(namespace), name) not in self._names
            self._names.add((id(namespace), name))
            if is_new:
                self._add(places.GLOBAL, (namespace, name))
            module = namespace.get(name)
            if is_new and (module is random or module is sys.modules.get("numpy.random", random)):
                self.places += places.global_generators()
            elif type(module) is ModuleType and module.__name__.partition(".")[0] not in sys.stdlib_module_names:
                self._add_names(vars(module), attributes & vars(module).keys(), attributes - {name})


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code uses, and the attributes."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    names = frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return names.union(*(own for own, _ in inner)), frozenset(code.co_names).union(*(own for _, own in inner))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _slots(kind: type) -> list[Any]:
    owners = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [part for base in owners for part in vars(base).values() if type(part) is MemberDescriptorType]


def _is_channel(kind: type) -> bool:
    """Whether what passes through it cannot be taken back. An iterator of the user's own is state like any other."""
    is_iterator = hasattr(kind, "__next__") and (
        _package(kind) in sys.stdlib_module_names or not is_user_file(_file_of(kind.__next__))
    )
    return is_iterator or issubclass(kind, io.IOBase) or _package(kind) in _CHANNEL_MODULES


def _file_of(function: Any) -> str:
    return function.__code__.co_filename if isinstance(function, FunctionType) else "<builtin>"


def _own_access(kind: type, item: Any) -> Access | None:
    """For the objects whose state is not in Python objects."""
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else places.RANDOM
    if kind.__name__ == "Generator" and hasattr(kind, "get_state") and hasattr(kind, "set_state"):
        return places.GENERATOR  # a framework's
    numpy, numpy_random = sys.modules.get("numpy"), sys.modules.get("numpy.random")
    if numpy and kind is numpy.ndarray:
        is_counter = item.nbytes <= _MAX_ARRAY_BYTES and item.flags.writeable and not item.dtype.hasobject
        return places.ARRAY if is_counter else None
    if numpy_random and issubclass(kind, numpy_random.RandomState):
        return places.RANDOM_STATE
    return places.BIT_GENERATOR if numpy_random and issubclass(kind, numpy_random.BitGenerator) else None

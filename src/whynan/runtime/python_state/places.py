"""The places in which a Python program keeps state, and copies of what they hold."""

from __future__ import annotations

import contextlib
import operator
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

ABSENT = object()  # in place of an attribute that is not set
_BY_VALUE = (int, float, str, bytes)

Contents = tuple[Any, ...]


class Access(NamedTuple):
    read: Callable[[Any], Contents]
    write: Callable[[Any, Contents], None]
    is_random: bool = False  # its contents cannot be compared


Place = tuple[Access, Any]


def _read_dict(table: dict[Any, Any]) -> Contents:
    if type(table) is dict:
        return (*table, *table.values())
    kind: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    return (*kind.keys(table), *kind.values(table))


def _as_dict(contents: Contents) -> dict[Any, Any]:
    """The dictionary that was read as its keys, followed by its values."""
    return dict(zip(contents, contents[len(contents) // 2 :], strict=False))


def _write_dict(table: dict[Any, Any], contents: Contents) -> None:
    """It is never emptied on the way, as it may be the `__dict__` of an object that another thread reads."""
    kind: Any = OrderedDict if isinstance(table, OrderedDict) else dict  # a subclass may refuse changes
    wanted = _as_dict(contents)
    for key in kind.keys(table) - wanted.keys():
        kind.__delitem__(table, key)
    is_in_order = list(kind.keys(table)) == list(wanted)
    for key, value in wanted.items():
        if not is_in_order and kind.__contains__(table, key):
            kind.__delitem__(table, key)
        kind.__setitem__(table, key, value)


def _write_sequence(sequence: Any, contents: Contents) -> None:
    sequence.clear()
    sequence.extend(contents)


def _write_set(members: set[Any], contents: Contents) -> None:
    members.intersection_update(contents)
    members.update(contents)


def _write_name(named: tuple[dict[str, Any], str], contents: Contents) -> None:
    if contents[0] is ABSENT:
        named[0].pop(named[1], None)
    else:
        named[0][named[1]] = contents[0]


def _write_class(kind: type, contents: Contents) -> None:
    wanted = _as_dict(contents)
    for name in vars(kind).keys() - wanted.keys():
        delattr(kind, name)
    for name, value in wanted.items():
        if vars(kind).get(name, ABSENT) is not value:
            setattr(kind, name, value)


def _read_slot(slot: tuple[Any, Any]) -> Contents:
    try:
        return (slot[1].__get__(slot[0]),)
    except (AttributeError, ValueError):  # an empty cell raises the second
        return (ABSENT,)


def _write_slot(slot: tuple[Any, Any], contents: Contents) -> None:
    if contents[0] is ABSENT:
        slot[1].__delete__(slot[0])
    else:
        slot[1].__set__(slot[0], contents[0])


def _write_array(array: Any, contents: Contents) -> None:
    array[...] = sys.modules["numpy"].frombuffer(contents[0], array.dtype).reshape(array.shape)


DICT = Access(_read_dict, _write_dict)
SEQUENCE = Access(tuple, _write_sequence)  # a list or a deque
SET = Access(tuple, _write_set)
GLOBAL = Access(lambda named: (named[0].get(named[1], ABSENT),), _write_name)  # a namespace, and a name in it
CLASS = Access(lambda kind: (*vars(kind), *vars(kind).values()), _write_class)
SLOT = Access(_read_slot, _write_slot)  # an object or a closure's cell, and the descriptor of what it holds
ARRAY = Access(lambda array: (array.tobytes(),), _write_array)
RANDOM = Access(lambda source: (source.getstate(),), lambda source, saved: source.setstate(saved[0]), True)
BIT_GENERATOR = Access(lambda bits: (bits.state,), lambda bits, saved: setattr(bits, "state", saved[0]), True)
RANDOM_STATE = Access(
    lambda source: (source.get_state(legacy=False),), lambda source, saved: source.set_state(saved[0]), True
)
GENERATOR = Access(lambda source: (source.get_state(),), lambda source, saved: source.set_state(saved[0]), True)


def global_generators() -> list[Place]:
    """Those behind the functions of `random`, and of `numpy.random` if the program has imported it."""
    numpy_random = sys.modules.get("numpy.random")
    return [(RANDOM, random), *([(RANDOM_STATE, numpy_random)] if hasattr(numpy_random, "set_state") else [])]


class SavedState:
    """What some places hold now. As a context manager, it puts that back at the end of the block."""

    def __init__(self, places: Iterable[Place]) -> None:
        self.saved = [(access, holder, access.read(holder)) for access, holder in places]

    @property
    def places(self) -> list[Place]:
        return [(access, holder) for access, holder, _ in self.saved]

    def restore(self) -> None:
        for access, holder, old in self.saved:
            with contextlib.suppress(TypeError, ValueError):  # such as an array that has been reshaped since
                if _has_changed(access, holder, old):
                    access.write(holder, old)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        self.restore()


def fingerprint(place: Place) -> int:
    """It changes with what the place holds, and keeps none of that alive."""
    access, holder = place
    contents = access.read(holder)
    if access.is_random:
        return 0
    return hash(tuple([item if type(item) in _BY_VALUE else id(item) for item in contents])) if contents else 0


def _has_changed(access: Access, holder: Any, old: Contents) -> bool:
    if access.is_random:
        return True
    new = access.read(holder)
    return len(new) != len(old) or not (all(map(operator.is_, new, old)) or all(map(_is_same, new, old)))


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and type(new) in _BY_VALUE and new == old)

"""The one walker of the program's variables and objects. It calls none of the program's Python.

That rules out `isinstance`, `len`, `getattr`, `==` and iteration on a thing of unknown type, since a class can answer
each of them with its own code. So the type is asked first, and a container is read through its builtin base class.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from whynan.source import is_own_file, is_user_file, main_file

MAX_ITEMS = 64  # a longer container is a table, or of no interest
_MAX_OBJECTS = 30_000
_MAX_DEPTH = 8
_ATOMS = (int, float, complex, str, bytes, type(None), type, ModuleType, FunctionType, np.generic)
_TENSOR_PACKAGES = ("torch", "jax", "jaxlib", "tensorflow")

Named = tuple[str, Any]  # an object, after the expression that gives it


def live_frames() -> list[FrameType]:
    """The program's frames, innermost first; after a crash, those that it died in."""
    # A list that held this call's own frame, or its caller's, would be a cycle and keep every frame alive.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if not is_own_file(frame.f_code.co_filename)]
    frames += reversed([frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))])
    return [frame for frame in dict.fromkeys(frames) if not is_own_file(frame.f_code.co_filename)]


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables. It is empty for a module, whose variables are its globals, and for a class.

    Before Python 3.13, reading `f_locals` leaves a snapshot in the frame, which keeps alive what the program deletes
    later. So the snapshot is emptied, unless the program or a debugger holds it too.
    """
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    is_ours_alone = sys.getrefcount(snapshot) == 3  # the frame, the variable, and the argument
    if sys.version_info < (3, 13) and is_ours_alone and frame.f_trace is None:
        snapshot.clear()
    return found


def variables() -> list[Named]:
    """The user's variables, outermost first, and then those of the libraries at work, whose names start with `_`."""
    users: list[Named] = []
    libraries: list[Named] = []
    for frame in reversed(live_frames()):
        local = local_variables(frame)
        if is_user_file(frame.f_code.co_filename):
            users += [*frame.f_globals.items(), *local.items()]
        else:
            libraries += [(f"_{name}", thing) for name, thing in local.items()]
    if not users and is_user_file(main_file()):  # the program has ended
        users += vars(sys.modules["__main__"]).items()
    return [(name, thing) for name, thing in users + libraries if not name.startswith("__")]


def reachable(roots: Iterable[Named]) -> Iterator[Named]:
    """Each object that the roots lead to, nearest first. The walk is bounded in depth, in breadth and in number."""
    seen: dict[int, object] = {}
    queue = deque((name, thing, 0) for name, thing in roots)
    while queue and len(seen) < _MAX_OBJECTS:
        name, thing, depth = queue.popleft()
        if is_a(thing, _ATOMS) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        yield name, thing
        if depth < _MAX_DEPTH and not is_table(thing):
            with contextlib.suppress(RuntimeError):  # another thread has changed a container
                queue += [(name + path, part, depth + 1) for path, part in parts(thing)]


def parts(thing: Any) -> list[Named]:
    """The items of a short container, or else the attributes of an object."""
    if is_a(thing, dict):
        items = itertools.islice(dict.items(thing), MAX_ITEMS)
        return [(f"[{key!r}]", part) for key, part in items if type(key) in (str, int)]
    if is_a(thing, list | tuple):
        base: Any = tuple if is_a(thing, tuple) else list
        is_short = base.__len__(thing) <= MAX_ITEMS
        return [(f"[{key}]", part) for key, part in enumerate(base.__iter__(thing))] if is_short else []
    if type(thing) is MethodType:
        return [("", thing.__self__)]
    return [(f".{key}", part) for key, part in attributes(thing).items()]


def attributes(thing: Any) -> dict[str, Any]:
    """A copy of an object's `__dict__`. It is empty for a proxy, whose `__dict__` is a property."""
    for base in type(thing).__mro__:
        descriptor = vars(base).get("__dict__")
        if descriptor is not None:
            found = (
                descriptor.__get__(thing) if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType) else {}
            )
            return dict(found) if type(found) is dict else {}
    return {}


def attribute_at(thing: Any, path: Iterable[str]) -> Any:
    """The object at the end of a chain of attributes; None where the chain breaks."""
    for name in path:
        thing = attributes(thing).get(name)
    return thing


def public_name(path: str) -> str | None:
    """An expression as the user knows it: cut off where it leads into a library's private parts."""
    path = path.removeprefix("_self.")
    return None if path.startswith("_") else path.partition("._")[0]


def is_a(thing: Any, kinds: Any) -> bool:
    """Like `isinstance`, which would ask a proxy for its `__class__`."""
    return issubclass(type(thing), kinds)


def package_of(thing: Any) -> str:
    """The top-level package that defines an object's class."""
    return str(type(thing).__module__).partition(".")[0]


def is_pandas(thing: Any) -> bool:
    """Whether it is a data frame or a series. A subclass does not count, as pandas would call its constructor."""
    return package_of(thing) == "pandas" and type(thing).__name__ in ("DataFrame", "Series")


def is_tensor(thing: Any) -> bool:
    """Whether it is a tensor of a framework's own class."""
    kind = type(thing)
    return package_of(thing) in _TENSOR_PACKAGES and hasattr(kind, "__array__") and hasattr(kind, "shape")


def is_table(thing: Any) -> bool:
    """Whether it is an array, a tensor, a data frame or a series."""
    return is_a(thing, np.ndarray) or is_pandas(thing) or is_tensor(thing)

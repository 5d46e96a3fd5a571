"""From a stack of return addresses to the user's line, through the program's debug information."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from whynan.model.finding import Location
from whynan.source import is_own_file, span

_LIBRARY_BINARY = re.compile(r"(lib(torch|c10|whynan|stdc\+\+|c\+\+|gcc_s|gomp|pthread)|libc\.|ld-).*")
_LIBRARY_HEADER = re.compile(r"^/usr/(include|lib)/|/include/(.*/)?(ATen|c10|torch|c\+\+)/")
_LIBRARY_FUNCTION = re.compile(r"(at|c10|torch|std|__gnu_cxx|whynan)::|__wrap_|_start$|\?\?")
_BRACKETED = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^][]*\]")


class _NativeFrame(NamedTuple):
    function: str
    file: str | None
    line: int


@dataclass(frozen=True)
class CallPlace:
    """What a stack says about a call."""

    location: Location | None = None
    function: str | None = None  # known even where there is no debug information
    module: str | None = None  # the class of the user's innermost `forward`
    in_model: bool = False  # some module's `forward` is running


class Lines:
    def __init__(self) -> None:
        self._frames: dict[tuple[str, int], list[_NativeFrame]] = {}
        self.has_addr2line = True

    def places(self, stacks: Sequence[Sequence[dict[str, Any]]]) -> list[CallPlace]:
        addresses = [[(frame["binary"], frame["address"]) for frame in stack] for stack in stacks]
        unknown = sorted({address for stack in addresses for address in stack} - self._frames.keys())
        for binary, group in itertools.groupby(unknown, key=lambda address: address[0]):
            if not _LIBRARY_BINARY.fullmatch(os.path.basename(binary)):
                self._look_up(binary, [offset for _, offset in group])
        return [_place([frame for address in stack for frame in self._frames.get(address, ())]) for stack in addresses]

    def _look_up(self, binary: str, offsets: list[int]) -> None:
        try:
            listing = subprocess.run(
                ["addr2line", "--addresses", "--functions", "--inlines", "--demangle", "--exe", binary],
                input="".join(f"{offset:#x}\n" for offset in offsets).encode(),
                capture_output=True,
            ).stdout
        except OSError:
            self.has_addr2line = False
            return
        blocks = re.split(r"^0x[0-9a-f]+\n", os.fsdecode(listing), flags=re.MULTILINE)[1:]
        for offset, block in zip(offsets, blocks, strict=False):
            self._frames[binary, offset] = list(_inlined_frames(block.splitlines()))


def _inlined_frames(lines: list[str]) -> Iterator[_NativeFrame]:
    for function, position in zip(lines[::2], lines[1::2], strict=False):
        found = re.fullmatch(r"(.+):([1-9]\d*)( \(discriminator \d+\))?", position)
        yield _NativeFrame(
            bare_name(function), os.path.normpath(found[1]) if found else None, int(found[2]) if found else 0
        )


def bare_name(function: str) -> str:
    """A demangled name, less its result, its parameters and its template arguments."""
    name = function.replace("(anonymous namespace)::", "").replace("operator()", "operator")
    while (shorter := _BRACKETED.sub("", name)) != name:
        name = shorter
    words = [word for word in name.partition("::{lambda")[0].split() if word not in ("const", "&", "&&")]
    return next((word for word in words if "::operator" in word), words[-1] if words else function)


def _is_users(frame: _NativeFrame) -> bool:
    if frame.function.startswith("whynan::"):  # the guard may have been compiled from another folder
        return False
    if frame.file is None:
        return not _LIBRARY_FUNCTION.match(frame.function)
    return not _LIBRARY_HEADER.search(frame.file) and not is_own_file(frame.file)


def _statement(file: str, line: int) -> int:
    """GCC gives the calls in `return {...};` the line of the function's closing brace."""
    return line - 1 if linecache.getline(file, line).strip() == "}" else line


def _place(frames: list[_NativeFrame]) -> CallPlace:
    own = [frame for frame in frames if _is_users(frame)]
    if not own:
        return CallPlace()
    forwards = [frame for frame in frames if frame.function.rpartition("::")[2] == "forward"]
    module = next((frame.function.rpartition("::")[0] for frame in forwards if frame in own), None)
    function, file, line = own[0]
    location = span(file, _statement(file, line), function) if file else None
    return CallPlace(location, function, module or None, bool(forwards))

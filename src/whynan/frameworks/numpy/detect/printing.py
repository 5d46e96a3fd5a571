"""Hear each line of numbers that the program prints. That is the only sign of a result in a NumPy program."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import FrameType

from whynan.runtime.adapter import Adapter

NON_FINITE = re.compile(r"(?<![A-Za-z_])(nan|inf|NaN|NAN|INF|Infinity)(?![A-Za-z_])")
_DIGIT = re.compile(r"\d")
_ARRAY = re.compile(r"\[.*?]")
_MAX_LINE = 2000


def non_finite_numbers(line: str) -> list[str]:
    """The non-finite numbers in a line. An array or a table that has finite ones too only has gaps, and gives none."""
    tables = [line] if line.count("\n") > 1 else _ARRAY.findall(line)
    for table in filter(_DIGIT.search, tables):
        line = line.replace(table, "")
    return NON_FINITE.findall(line)


def listen(adapter: Adapter, heard: Callable[[str, FrameType], None]) -> None:
    """Call `heard` with each finished line, and the frame that finished it. The text is passed on unchanged."""
    stream = sys.stdout
    if not hasattr(stream, "__dict__"):
        return
    original, had_own = stream.write, "write" in vars(stream)
    line = ""

    def write(piece: str) -> int:
        nonlocal line
        written = original(piece)
        line = line[-_MAX_LINE:] + piece[-_MAX_LINE:]
        if piece.endswith("\n"):
            whole, line = line, ""
            heard(whole, sys._getframe(1))
        return written

    def restore() -> None:
        if vars(stream).get("write") is not write:
            return  # the program has wrapped ours
        if had_own:
            vars(stream)["write"] = original
        else:
            del vars(stream)["write"]

    vars(stream)["write"] = write
    adapter.on_remove(restore)

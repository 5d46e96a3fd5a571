"""The user's frames, and the exact span of source that each is at."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from whynan.model.finding import Location
from whynan.source.ownership import is_own_file as is_own_file
from whynan.source.ownership import is_user_file as is_user_file
from whynan.source.ownership import may_patch

_MAX_LINES = 12


def user_frame(frame: FrameType | None = None) -> FrameType | None:
    """The innermost frame of the user's own code, from `frame` or the caller outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def here() -> Location | None:
    """Where the user's code is now."""
    frame = user_frame()
    return locate(frame.f_code, frame.f_lasti) if frame else None


def main_file() -> str:
    """The script that Python was started with. Its `__file__` is deleted when it ends, before the exit handlers run."""
    return str(getattr(getattr(sys.modules["__main__"], "__loader__", None), "path", "<none>"))


def locate(code: CodeType, offset: int) -> Location:
    """The span of the instruction at `offset`, which is a frame's `f_lasti`. Python 3.10 only knows the line."""
    return _locate(code, offset, code.co_filename)  # code objects of different files can be equal


@functools.lru_cache(maxsize=4096)
def _locate(code: CodeType, offset: int, filename: str) -> Location:
    if sys.version_info >= (3, 11):
        line, end_line, column, end_column = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    else:
        line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
        end_line = column = end_column = None
    return span(filename, line or code.co_firstlineno, code.co_name, column, end_line, end_column)


def span(
    filename: str,
    line: int,
    function: str | None = None,
    column: int | None = None,
    end_line: int | None = None,
    end_column: int | None = None,
) -> Location:
    """A location with its source text. The columns come in UTF-8 bytes, as Python's compiler counts them."""
    last = end_line or line
    if last - line >= _MAX_LINES:
        last, column = line, None
    lines = [linecache.getline(filename, number).rstrip("\r\n") for number in range(line, last + 1)]
    source = "\n".join(lines) if any(lines) else None
    if source is None or column is None or end_column is None:
        return Location(display_path(filename), line, function, source=source)
    start, end = characters(lines[0], column), characters(lines[-1], end_column)
    return Location(display_path(filename), line, function, start, last, end, source)


def span_of(node: Any, code: CodeType) -> Location:
    """The location of an expression or a statement of `code`."""
    return span(code.co_filename, node.lineno, code.co_name, node.col_offset, node.end_lineno, node.end_col_offset)


def characters(line: str, size: int) -> int:
    """How many characters the first `size` bytes of a line hold. Python counts columns in UTF-8 bytes."""
    return len(line.encode("utf-8", "replace")[:size].decode("utf-8", "ignore"))


_START_FOLDER = os.path.join(os.environ.get("WHYNAN_FOLDER") or os.getcwd(), "")


def display_path(filename: str) -> str:
    """Relative to where the run started, so that it stays right when the program changes directory."""
    return os.path.normpath(filename).removeprefix(_START_FOLDER)


def absolute_path(location: Location) -> str:
    return os.path.join(_START_FOLDER, location.file)


def name_in_a_patch(path: str) -> str | None:
    """None for a file outside the project."""
    return os.path.relpath(path, _START_FOLDER) if may_patch(Path(path), Path(_START_FOLDER)) else None

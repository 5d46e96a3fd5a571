"""What the user has told whynan to leave alone: a block, a line, a path or a cause."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import io
import linecache
import os
import re
import sys
import tokenize
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType

from whynan import causes, source
from whynan.model.finding import Finding, Location
from whynan.model.options import Options

_COMMENT = re.compile(r"#\s*whynan:\s*ignore\b")
_CPP_COMMENT = re.compile(r"//\s*whynan:\s*ignore\b")
_CPP = (".cpp", ".cc", ".cxx", ".cu", ".h", ".hpp")
# Lightning's `lr_find` ruins the weights on purpose and puts them back later, which nothing shows at the time.
_RATE_FINDER = os.path.join("tuner", "lr_finder.py")

_open_blocks: list[object] = []


@contextlib.contextmanager
def block() -> Iterator[None]:
    """It holds for every thread, as a sweep may run its trials in a pool."""
    token = object()
    _open_blocks.append(token)
    try:
        yield
    finally:
        _open_blocks.remove(token)


def covers_this_call(options: Options, stack: Iterable[tuple[CodeType, int]] | None = None) -> bool:
    """Whether the program is in an ignored block, or has an exempt line on its stack, or on an earlier `stack`."""
    if _open_blocks:
        return True
    if stack is None:
        stack = ((frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe(1)))
    for code, offset in stack:
        file = code.co_filename
        if file.endswith(_RATE_FINDER) or _is_exempt_path(file, options.ignore_paths):
            return True
        if source.is_user_file(file) and source.locate(code, offset).line in _exempt_lines(file):
            return True
    return False


def covers_location(location: Location | None, options: Options) -> bool:
    if location is None:
        return False
    file = source.absolute_path(location)
    return _is_exempt_path(file, options.ignore_paths) or location.line in _exempt_lines(file)


def covers_finding(finding: Finding, options: Options) -> bool:
    if finding.cause in options.ignore_causes or covers_location(finding.location, options):
        return True
    return finding.library is not None and _is_exempt_path(source.absolute_path(finding.library), options.ignore_paths)


def advice(finding: Finding) -> str:
    """How to exempt this finding, as a clause."""
    location = finding.location
    if location and location.file.endswith(_CPP):
        return f"put `// whynan: ignore` on line {location.line}"
    if location is None or causes.named(finding.cause).is_growth:  # its line changes from run to run
        return f'use `with whynan.ignore():`, or set `ignore-causes = ["{finding.cause}"]` in [tool.whynan]'
    return f"put `# whynan: ignore` on line {location.line}, or use `with whynan.ignore():`"


def _is_exempt_path(file: str, patterns: tuple[str, ...]) -> bool:
    """The patterns are absolute. One that names a folder covers all that is in it."""
    if not patterns or file.startswith("<") or source.is_own_file(file):
        return False
    path = os.path.abspath(file)
    return any(fnmatch.fnmatch(path, one) or fnmatch.fnmatch(path, os.path.join(one, "*")) for one in patterns)


def _exempt_lines(file: str) -> frozenset[int]:
    lines = linecache.getlines(file)
    if file.endswith(_CPP):
        return frozenset(number for number, line in enumerate(lines, 1) if _CPP_COMMENT.search(line))
    return _marked_lines("".join(lines))


@functools.lru_cache(maxsize=64)
def _marked_lines(text: str) -> frozenset[int]:
    """A comment covers its whole statement, since a formatter may spread one over several lines."""
    lines: set[int] = set()
    start, is_marked = None, False
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the file may have been edited since it was run
        for token in tokenize.generate_tokens(io.StringIO(text).readline) if _COMMENT.search(text) else ():
            if token.type == tokenize.COMMENT:
                is_marked |= start is not None and bool(_COMMENT.search(token.string))
            elif token.type == tokenize.NEWLINE:
                lines.update(range(start, token.end[0] + 1) if is_marked and start else ())
                start, is_marked = None, False
            elif start is None and token.string.strip():
                start = token.start[0]
    return frozenset(lines)

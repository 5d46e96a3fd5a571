"""Pull the user's own file and line, and the program that was run, out of the text around a message."""

from __future__ import annotations

import re
from typing import NamedTuple

from whynan.explain.block import decode
from whynan.model.finding import Location

_PATH = r"(?P<file>(?:[A-Za-z]:[\\/][^:\"<>|*?\n]*?|[^\s:\"'`(]+?)\.%s)"
_FRAMES = [
    re.compile(pattern)
    for pattern in (
        r"File \\?[\"“](?P<file>[^\"”]+?)\\?[\"”], line (?P<line>\d+)(?:,? in (?P<function>[\w<>.]+))?",  # Python
        r"File (?P<file>[^\"\n]+?\.py):(?P<line>\d+)(?:, in (?P<function>[\w<>.]+))?",  # IPython 8 and later
        r"(?P<file>Cell In ?\[\d+\]), line (?P<line>\d+)(?:, in (?P<function>[\w<>.]+))?",
        r"(?P<file><ipython-input-[\w-]+>|\S+\.py) in (?P<function>[\w<>.]+)(?P<line>)",  # older IPython
        _PATH % "py" + r":(?P<line>\d+):? in (?P<function>[\w<>.]+)",  # pytest and Rich
    )
]
_ON_THE_LINE = re.compile(_PATH % "(?:py|cpp|cc|cxx|hpp|h)" + r"\"?:(?P<line>\d+)(?:: \w*Warning|, please|: .*Assert)")
_ARROW = re.compile(r"(?:-+>|❱) *(\d+) (?:│ )?(.*)")
_LIBRARY = re.compile(
    r"(?:site|dist)-packages/|/lib(?:64)?/python\d|/(?:python\d*|\w*conda\d*|envs/[^/]+)/lib/|^<(?!ipython|stdin)"
    r"|(?:^|/)(?:aten/src|c10|torch/(?:csrc|nn|autograd|amp|cuda)|tensorflow/(?:python|core)|jax/_src|keras/src)/"
    r"|^\w+/.*\.pyx$|/megatron/core/|/__autograph_generated|/whynan/(?:launch|frameworks|cli)/"
)
_PACKAGE = re.compile(r"(?:.*-packages/|^(?=.*\.pyx$))([^/]+?)(?:/|\.py)")  # Cython's paths are relative
_START = re.compile(r"most recent call last")
# These stacks show where the failing operation was made, which says more than where the error surfaced.
_MADE_AT = re.compile(r"Traceback of forward call|Original stack trace for|Caused by op|Detected at node")
_RANK = re.compile(r"\[(?:rank ?|default)\d+\]|\[\d+,\d+\]<std")
_MAX_GAP = 12  # lines without a frame that can lie inside one traceback
_MAX_WIDTH = 1000


class Frame(NamedTuple):
    """One frame of a traceback, and the row of the text that it stands in."""

    row: int
    location: Location
    prefix: str  # what stands before it on its line, such as a timestamp

    @property
    def is_users(self) -> bool:
        return not _is_library(self.location)


class Stack(NamedTuple):
    """What the traceback of a message tells: the user's innermost line, and the script that was run."""

    location: Location | None = None
    program: str | None = None
    raised_at: Location | None = None  # the innermost frame of the error's own traceback

    @property
    def library(self) -> str | None:
        """The package that raised the error, or None if the user's code did or the log does not show."""
        if self.raised_at is None or not _is_library(self.raised_at):
            return None
        package = _PACKAGE.search(self.raised_at.file.replace("\\", "/"))
        return package[1] if package else self.raised_at.file


def read_stack(before: bytes, after: bytes, *, raised: bool) -> Stack:
    """Find the user's own line for a message, from the log `before` its line and from there on.

    A warning or an assert names the place on its own line. Only a message that was `raised` can have a traceback.
    """
    earlier, later = _lines(before), _lines(after) or [""]
    if match := _ON_THE_LINE.search(" ".join(later[: 2 if "isnan" in later[0] else 1])):
        frame = Frame(0, Location(match["file"], int(match["line"])), "")
        if frame.is_users:
            return Stack(frame.location, None)
    if not raised:
        return Stack()
    if rank := _RANK.search(later[0]):  # ranks write their tracebacks into one another
        earlier, later = (
            [line for line in lines if rank[0] in line or not _RANK.search(line)] for lines in (earlier, later)
        )
    return _from_tracebacks(earlier + later, len(earlier))


def _from_tracebacks(lines: list[str], row: int) -> Stack:
    """Choose among the stacks round the message in `row`: where the op was made, the error's own, or the next one."""
    stacks = _stacks(lines)
    own = [stack for stack in stacks if stack[0].row < row <= stack[-1].row + _MAX_GAP][-1:]
    following = [stack for stack in stacks if row <= stack[0].row <= row + _MAX_GAP][:1]
    made_at = [stack for stack in stacks if any(map(_MADE_AT.search, lines[: stack[0].row][-2:]))]
    made_at.sort(key=lambda stack: abs(stack[0].row - row))
    raised_at = _with_source(own[0][-1], lines) if own else None
    for stack in made_at[:1] + own + following:
        if frames := [frame for frame in stack if frame.is_users]:
            outermost = frames[0].location
            is_script = outermost.function == "<module>" or outermost.file.startswith(("Cell", "<ipython"))
            return Stack(_with_source(frames[-1], lines), outermost.file if is_script else None, raised_at)
    return Stack(raised_at=raised_at)


def _is_library(location: Location) -> bool:
    return bool(_LIBRARY.search(location.file.replace("\\", "/").lower()))


def _lines(text: bytes) -> list[str]:
    lines = re.split(r"[\r\n]|(?<!\\)\\n(?=[\" ])", decode(text).replace("\xa0", " "))
    return [line[:_MAX_WIDTH] for line in lines if line.strip()]


def _stacks(lines: list[str]) -> list[list[Frame]]:
    stacks: list[list[Frame]] = []
    fresh = True
    for index, line in enumerate(lines):
        fresh |= bool(_START.search(line) or _MADE_AT.search(line))
        if frame := _frame(index, lines):
            if fresh or index - stacks[-1][-1].row > 2 * _MAX_GAP:
                stacks.append([])
            stacks[-1].append(frame)
            fresh = False
    return stacks


def _frame(index: int, lines: list[str]) -> Frame | None:
    line = lines[index]
    if not (".py" in line or "line " in line or "<ipython" in line):
        return None
    match = next(filter(None, (pattern.search(line) for pattern in _FRAMES)), None)
    if not match:
        return None
    arrow = _arrow(index, lines)
    number = match["line"] or (arrow and arrow[1])
    if not number or len(number) > 9:
        return None
    return Frame(index, Location(match["file"], int(number), match["function"]), line[: match.start()])


def _arrow(index: int, lines: list[str]) -> re.Match[str] | None:
    return next(filter(None, map(_ARROW.search, lines[index + 1 : index + _MAX_GAP])), None)


def _with_source(frame: Frame, lines: list[str]) -> Location:
    location, arrow = frame.location, _arrow(frame.row, lines)
    source = None
    if arrow and int(arrow[1]) == location.line:
        source = arrow[2].strip(" │")
    elif frame.row + 1 < len(lines) and not _frame(frame.row + 1, lines):
        rest = lines[frame.row + 1][len(frame.prefix) :]
        source = rest.strip() if rest.startswith("  ") else None  # source is indented under its frame
    return Location(location.file, location.line, location.function, source=source or None)

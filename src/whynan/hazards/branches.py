"""The branches of the user's code that the checked steps did not take."""

from __future__ import annotations

import ast
from collections import defaultdict

from whynan.model.finding import Location
from whynan.model.trace import Trace
from whynan.source.syntax import file_of

_MAX_LISTED = 8


class Branches:
    """Collects the lines that made ops. It only words a gap in the coverage, and never decides on a hazard."""

    def __init__(self) -> None:
        self._lines: dict[str, set[int]] = defaultdict(set)

    def add(self, trace: Trace) -> None:
        for location in {op.location for op in trace.ops}:
            if location is not None:
                self._lines[location.file].add(location.line)

    def gap(self) -> str | None:
        places = [f"{file}:{line}" for file, lines in self._lines.items() for line in sorted(_unused(file, lines))]
        if not places:
            return None
        more = f" and {len(places) - _MAX_LISTED} more" if len(places) > _MAX_LISTED else ""
        which = "the branches" if len(places) > 1 else "the branch"
        return f"{which} at {', '.join(places[:_MAX_LISTED])}{more}, which had no part in these steps"


def _unused(file: str, used: set[int]) -> set[int]:
    """The first line of each branch that has none of the `used` lines.

    Only those count that compute something, in a function or a loop that made some of the step's ops.
    """
    nodes = file_of(Location(file, 1)).nodes
    scopes = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.For | ast.While) and _has([node], used)]
    choices = {node for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.If)}
    branches = [branch for node in choices for branch in (node.body, node.orelse) if _computes(branch)]
    return {branch[0].lineno for branch in branches if not _has(branch, used)}


def _has(block: list[ast.stmt], used: set[int]) -> bool:
    return not used.isdisjoint(range(block[0].lineno, (block[-1].end_lineno or block[-1].lineno) + 1))


def _computes(block: list[ast.stmt]) -> bool:
    assignments = (line for line in block if isinstance(line, ast.Assign | ast.AugAssign | ast.Return))
    return any(isinstance(node, ast.Call | ast.BinOp) for line in assignments for node in ast.walk(line))

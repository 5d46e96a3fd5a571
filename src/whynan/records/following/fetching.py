"""Watches one record being fetched again, and says what that showed and no more."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from whynan import source
from whynan.model.finding import MADE, Finding, Related
from whynan.records.following.gaps import gaps_of
from whynan.records.following.observer import Observer, Run
from whynan.records.following.trail import Cell, first_gap, trail

_WATCHING_S = 8.0
_NOT_SEEN = (
    "the record was fetched once more, and whynan saw no such value in it. The value may depend on a random draw, or "
    "be made later, as in `collate_fn`."
)
_HOW_FAR = "whynan followed the value back as far as"
_LITERAL = re.compile(r"(?i).* = (-?(\w+\.)?(nan|inf|none|na)|-?float\('-?(nan|inf)'\))")


@dataclass
class Fetched:
    """What fetching a record again has shown. It holds none of the program's objects, so it can be kept."""

    why: str | None = None
    made_at: Related | None = None
    column: str | None = None
    file: str | None = None
    note: str | None = None

    def add_to(self, finding: Finding) -> None:
        """Add it to the finding whose first record it is about."""
        if self.note and not any(note.startswith(_HOW_FAR) for note in finding.notes):
            finding.notes.append(self.note)
        if self.made_at:
            finding.notes = [note for note in finding.notes if not note.startswith(_HOW_FAR)]
            finding.why = f"{finding.why} {self.why}"
            finding.related = [self.made_at]  # in place of the line where the value was first seen in a tensor
        for record in finding.records:
            if record.sample == finding.records[0].sample:
                record.column, record.file = record.column or self.column, record.file or self.file


def observe(fetch: Callable[[], Any]) -> Fetched:
    """Call `fetch` once, and follow the non-finite value in its result back to the statement that made it."""
    observer = Observer(_WATCHING_S)
    with observer.watching():
        record = fetch()
    if observer.returned is None:
        return Fetched(note=None if record is None or gaps_of(record) else _NOT_SEEN)
    return described(trail(first_gap(observer.returned)), "When the record was fetched again")


def described(cells: list[Cell], when: str) -> Fetched:
    """Word the cells that a value came through. `when` begins the sentence about the line that made it."""
    earliest = cells[-1].value
    if earliest.made_by is None:
        fetched = Fetched(note=f"{_HOW_FAR} `{earliest.name}`, and did not see it made.")
    else:
        fetched = _made_by(earliest.made_by, when)
    fetched.column = next((cell.column for cell in cells if isinstance(cell.column, str)), None)
    return fetched


def _made_by(run: Run, when: str) -> Fetched:
    """Word the run of a statement that made the value from finite ones."""
    node = run.statement.node
    location, file, is_deliberate = source.span_of(getattr(node, "value", None) or node, run.code), None, False
    files = [word for word in run.words if "." in word and os.path.isfile(word)]
    if run.error:
        how, location = f'NumPy reported "{run.error[0]}" there', run.error[1]
    elif run.statement.sets_a_part and _LITERAL.fullmatch(ast.unparse(node)):
        how, is_deliberate = "that line sets it", True  # it marks a value as missing, so it is not to blame
    elif len(files) == 1:
        file = source.display_path(files[0])
        how = f"that line names the file {file}"
    else:
        how = "whynan saw none in the variables that the line reads"
    why = f"{when}, it first appeared on line {location.line}: {how}."
    label = "it is written into the data" if is_deliberate else MADE
    return Fetched(why, Related(label, location, is_origin=not is_deliberate), file=file)

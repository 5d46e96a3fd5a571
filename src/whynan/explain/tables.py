"""Read the loss from a table: CSV in any dialect, or columns lined up under a header."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from whynan.explain.block import decode
from whynan.explain.readings import GRADIENT, LOSS, OTHER_WORDS, is_loss, named_readings
from whynan.explain.values import NUMBER, Reading, number

_DELIMITERS = (b"\t", b";", b",", b"|", "│".encode(), None)  # None: runs of spaces
_BLANKS = {b"", b"na", b"n/a", b"#n/a", b"null", b"none", b"-", b"no log"}
_NUMBER = re.compile(NUMBER)
_LINE = re.compile(rb"[^\n]+")
_LOSS_WORD = re.compile(b"|".join([LOSS, b"wall time", *(rb"(?<![a-z])" + word for word in OTHER_WORDS)]))
_GRADIENT_NAME = re.compile(rb"grad(?:ient)?[ _/-]?norm|gnorm|grad_2\.0_norm_total")
_STEP_NAME = re.compile(rb"(?:\w*/|global_|_)?(?:step|iter|iteration)s?")
_COUNTER_NAME = re.compile(rb"step|epoch|iter|batch")
_SPACED_CELL = re.compile(rb"(?:(?:train|training|val|valid|validation|test|eval) (?=loss)|no (?=log))?\S+")
_MAX_WIDTH = 20_000
_ROWS_TO_CONFIRM = 50


@dataclass
class TableLayout:
    """The layout of a table in a log. `columns` has the name of each column that is read."""

    delimiter: bytes | None
    columns: dict[int, str]
    width: int
    counter: int | None  # the column of steps or epochs
    steps: int | None  # the column of steps
    counter_form: bytes | None = None  # its look, such as "0/0", which tells rows from other lines of numbers

    def readings(self, text: bytes, start: int = 0) -> Iterator[Reading]:
        for line in _LINE.finditer(text, start):
            cells = _split(line[0], self.delimiter)
            if not self._is_row(cells):
                continue
            values = {index: _NUMBER.fullmatch(cells[index]) for index in self.columns if index < len(cells)}
            for index, value in values.items():
                if value:
                    yield Reading(line.start(), self.columns[index], number(value[0]))
                elif cells[index] in _BLANKS and not any(values.values()):
                    yield Reading(line.start(), self.columns[index], None)

    def step_of(self, line: bytes) -> bytes:
        """A row's step, in the words of a line of text."""
        return line if self.steps is None else b"".join([b"step ", *_split(line, self.delimiter)[self.steps :][:1]])

    def _is_row(self, cells: list[bytes]) -> bool:
        if self.delimiter is None and len(cells) < self.width:
            return False
        if self.counter is None:
            return len(cells) == self.width and any(cells)
        if self.counter >= len(cells) or any(cells[self.width :] if self.delimiter else ()):
            return False
        form = re.sub(rb"\d+(?:[., ]\d+)*(?:e[-+]\d+)?", b"0", cells[self.counter])
        if self.counter_form is None and re.fullmatch(rb"0(?:/0)?", form):
            self.counter_form = form
        return form == self.counter_form or (not form and any(map(_NUMBER.fullmatch, cells)))


def find_table(text: bytes) -> tuple[TableLayout, int] | None:
    """The first table with a loss column, and the offset where its rows start."""
    end, tried = 0, Counter[bytes]()
    for _ in range(200):  # a header comes before the loss has been named that often
        word = _LOSS_WORD.search(text, end)
        if not word:
            break
        start = text.rfind(b"\n", 0, word.start()) + 1
        end = text.find(b"\n", word.end()) % (len(text) + 1)
        header = text[start:end]
        form = header.translate(None, b"0123456789")
        tried[form] += 1
        if tried[form] > 2 or len(header) > _MAX_WIDTH or any(named_readings(header, [LOSS])):
            continue
        following = b"\n".join(_LINE.findall(text, end, end + 5 * _MAX_WIDTH)[:_ROWS_TO_CONFIRM])
        for delimiter in _DELIMITERS:
            table = _table(header, delimiter)
            if table and any(reading.value is not None for reading in table.readings(following)):
                return table, end
    return None


def _table(header: bytes, delimiter: bytes | None) -> TableLayout | None:
    """The table that this line would head, if it were split by `delimiter`."""
    header = header.removeprefix(b"# ")  # as np.savetxt writes it
    cells = _split(header, delimiter)
    if cells == [b"wall time", b"step", b"value"]:  # TensorBoard's download
        return TableLayout(delimiter, {2: "value"}, 3, 1, 1)
    losses = _loss_columns(cells)
    counter = next((i for i, cell in enumerate(cells) if _COUNTER_NAME.search(cell) and i not in losses), None)
    if not losses or (len(cells) == 1) != (delimiter is None and header.strip().strip(b'"') == cells[0].strip(b'"')):
        return None
    if delimiter is None and len(cells) > 1 and counter is None and len(losses) < 2:
        return None  # a sentence
    gradients = {index: GRADIENT for index, cell in enumerate(cells) if _GRADIENT_NAME.search(cell)}
    steps = next((index for index, cell in enumerate(cells) if _STEP_NAME.fullmatch(cell)), None)
    return TableLayout(delimiter, losses | dict(list(gradients.items())[:1]), len(cells), counter, steps)


def _loss_columns(cells: list[bytes]) -> dict[int, str]:
    """The names of the losses by column. Words such as "cost" count only if no column says "loss"."""
    losses = {
        index: decode(cell)
        for index, cell in enumerate(cells)
        if _LOSS_WORD.search(cell) and len(cell.split()) <= 4 and is_loss(decode(cell)) and b"," not in cell
    }
    return {index: name for index, name in losses.items() if LOSS in cells[index]} or losses


def _split(line: bytes, delimiter: bytes | None) -> list[bytes]:
    if len(line) > _MAX_WIDTH:
        return []
    if delimiter is None:
        cells = _SPACED_CELL.findall(line)
    elif b'"' in line and len(delimiter) == 1:
        row = next(csv.reader([line.decode("latin-1")], delimiter=delimiter.decode(), skipinitialspace=True))
        cells = [cell.encode("latin-1") for cell in row]
    else:
        cells = line.split(delimiter)
    return [cell.replace(b"\xc2\xa0", b" ").strip(b" \t\"'") for cell in cells]

"""Follow each loss through a log, in bounded memory.

A block is parsed in full only near a change from finite to non-finite, and at the log's two ends. Other blocks give a
few readings for the drawing. No first non-finite loss is missed, because every block's outline is checked for one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from whynan.explain.block import Block
from whynan.explain.lists import bare_lists
from whynan.explain.readings import (
    GRADIENT,
    GRADIENT_WORDS,
    LOSS,
    OTHER_WORDS,
    VAGUE_WORDS,
    bare_readings,
    named_readings,
)
from whynan.explain.tables import TableLayout, find_table
from whynan.explain.values import Reading
from whynan.model.history import History, StepStats

_MAX_CURVES = 200
_SAMPLE_BYTES = 1024
_MARKERS = (b"nan", b"#", b"\x9e")  # the last ends "∞", and one byte is found much faster than three
_INFINITY = re.compile(rb"inf(?!o|er)")
_SEARCH_FOR_FORMAT_BYTES = 2**24


@dataclass
class Break:
    """A reading that is not finite, or that may stand for one."""

    line: int
    text: str
    value: float | None


@dataclass
class Curve:
    """The readings of one loss, or of the gradient norm."""

    name: str
    history: History = field(default_factory=History)  # the finite readings before `first_break`, by line
    first_break: Break | None = None
    streak: Break | None = None  # where the present run of non-finite or blank readings began
    streak_length: int = 0
    has_gaps: bool = False  # a number has followed a blank, so blanks only mean "not logged"
    zeros: Break | None = None  # where the present run of exact zeros began
    last: float | None = None

    @property
    def points(self) -> list[tuple[int, float]]:
        return [(stats.step, stats.loss) for stats in self.history.entries if stats.loss is not None]

    def add(self, value: float | None, line: int, block: Block, offset: int) -> None:
        if value is not None and math.isfinite(value):
            self.has_gaps |= self.streak is not None and self.streak.value is None
            self.streak, self.streak_length, self.last = None, 0, value
            self.zeros = None if value else self.zeros or Break(line, block.quote(offset), value)
            if self.first_break is None or self.name == GRADIENT:
                self.history.add(StepStats(line, value))
        elif value is not None or not self.has_gaps:
            if self.streak is None or (self.streak.value is None and value is not None):
                self.streak, self.streak_length = Break(line, block.quote(offset), value), 0
            self.streak_length += 1
            if value is not None:
                self.last = value
                self.first_break = self.first_break or self.streak


class CurveReader:
    """Is fed a log block by block. It learns the log's format from the first readings, and keeps to it."""

    def __init__(self) -> None:
        self.curves: dict[str, Curve] = {}
        self._table: TableLayout | None = None
        self._unnamed: Callable[[bytes], Iterable[Reading]] | None = None
        self._words: tuple[bytes, ...] = (LOSS, *OTHER_WORDS, *VAGUE_WORDS)
        self._bytes_read = 0
        self._held: Block | None = None  # whether it matters depends on the next block

    def feed(self, block: Block) -> None:
        first = self._bytes_read == 0
        self._bytes_read += len(block.raw)
        start = None if self.curves else self._learn_format(block)
        if first or start is not None or self._has_break(block):
            self.finish()
            self._parse(block, self._readings(block, start or 0))
            return
        if self._held:
            self._sample(self._held)
        self._held = block

    def finish(self) -> None:
        if self._held:
            self._parse(self._held, self._readings(self._held))
        self._held = None

    def _learn_format(self, block: Block) -> int | None:
        """The offset where the readings start, if this block shows how the log gives them."""
        if self._bytes_read > _SEARCH_FOR_FORMAT_BYTES:
            self._words = (LOSS,)
            return None
        words = [word for word in self._words if block.has(word)]
        if (words or block.has(b"wall time")) and (found := find_table(block.lowered)):
            self._table, self._words = found[0], (LOSS,)
            return found[1]
        if words := [word for word in words if any(named_readings(block.lowered, [word]))]:
            self._words = (LOSS,) if LOSS in words else (LOSS, *words)
            return 0
        start = block.head(2**14).lowered
        if (block.has(b"nan") or block.has(b"inf")) and any(bare_lists(block.lowered)):
            self._unnamed = bare_lists
        elif sum(1 for _ in bare_readings(start)) >= max(3, len(re.findall(rb"[^\n]+", start)) / 3):
            self._unnamed = bare_readings
        return 0 if self._unnamed else None

    def _readings(self, block: Block, start: int = 0) -> list[Reading]:
        words = [word for word in (*self._words, *GRADIENT_WORDS) if block.has(word)]
        readings = list(named_readings(block.lowered, words)) if words else []
        if self._table:
            readings += self._table.readings(block.lowered, start)
        if self._unnamed:
            readings += self._unnamed(block.lowered)
        return sorted(readings, key=attrgetter("offset"))

    def _has_break(self, block: Block) -> bool:
        """Whether a curve may stop being finite in this block. It is much cheaper than parsing the block."""
        markers = [marker for marker in _MARKERS if block.has(marker)]
        if markers or _INFINITY.search(block.outline):
            suspect = re.compile(b"|".join([*markers, _INFINITY.pattern])).search
            lines = Block(b"\n".join(filter(suspect, block.outline.split(b"\n"))), 0)
            unbroken = (r for r in self._readings(lines) if r.value and not math.isfinite(r.value))
            if any(self._awaits_break(reading.name) for reading in unbroken):
                return True
        # Blanks and bad gradient norms count only if they last, so the block's end tells.
        latest = {reading.name: reading.value for reading in self._readings(block.tail(_SAMPLE_BYTES))}
        if latest.get("loss") == 0 and "loss" in self.curves and self.curves["loss"].zeros is None:
            return True
        return any(
            curve.streak is None and (not curve.has_gaps if value is None else not math.isfinite(value))
            for name, value in latest.items()
            if (curve := self.curves.get(name)) and (value is None or name == GRADIENT)
        )

    def _awaits_break(self, outlined_name: str) -> bool:
        namesakes = [curve for name, curve in self.curves.items() if re.sub(r"\d", "0", name) == outlined_name]
        if not namesakes:
            return outlined_name != GRADIENT and len(self.curves) < _MAX_CURVES
        return outlined_name != GRADIENT and not any(curve.first_break for curve in namesakes)

    def _sample(self, block: Block) -> None:
        parts = [(part, self._readings(part)) for part in (block.head(_SAMPLE_BYTES), block.tail(_SAMPLE_BYTES))]
        if len(block.raw) < 2 * _SAMPLE_BYTES or not any(readings for _, readings in parts):
            parts = [(block, self._readings(block))]  # few readings, so all of them are cheap
        for part, readings in parts:
            self._parse(part, readings)

    def _parse(self, block: Block, readings: list[Reading]) -> None:
        line, counted = block.first_line, 0
        for offset, name, value in readings:
            line += block.text.count(b"\n", counted, offset)
            counted = offset
            if name not in self.curves and len(self.curves) < _MAX_CURVES:
                self.curves[name] = Curve(name)
            if curve := self.curves.get(name):
                curve.add(value, line, block, offset)

"""Spot the known messages in a log, and keep the text around the first of each."""

from __future__ import annotations

import re
from dataclasses import dataclass

from whynan.explain.block import Block
from whynan.explain.known import MESSAGES
from whynan.explain.known.message import Message

_CONTEXT_BYTES = 2**15
_NAN = re.compile(rb"nan(?<![\w/\\.]nan)(?![\w/\\]| iterations)")
# A traceback shows the line that raises a message before it shows the message.
_SOURCE_LINE = re.compile(rb"(?:^|[\s>])(?:raise [\w.]+\(|assert [^\n]*[\"']|warn\(|print\(f?[\"'])[^\n]*$|^\W*f\"")


@dataclass
class Sighting:
    """The first place where a known message stands, and how often it comes."""

    message: Message
    line: int
    text: str
    before: bytes  # the log up to the start of that line
    after: bytes  # and from there on
    in_source: bool
    count: int = 0
    last_line: int = 0


class MessageReader:
    """Is fed a log block by block, and keeps one sighting for each kind of message."""

    def __init__(self) -> None:
        self.sightings: dict[str, Sighting] = {}
        self.first_nan: tuple[int, str] | None = None  # the number and text of a line, whatever it means
        self._previous = Block(b"", 1)

    def feed(self, block: Block) -> None:
        for sighting in self.sightings.values():
            if len(sighting.after) < _CONTEXT_BYTES:
                sighting.after += block.text[:_CONTEXT_BYTES]
        for message in MESSAGES:
            offsets = [
                match.start()
                for words, pattern in message.searches
                if all(map(block.has, words))
                for match in re.finditer(pattern, block.lowered)
            ]
            if message.unless:
                offsets = [at for at in offsets if not re.search(message.unless.encode(), _around(block, at))]
            if offsets:
                self._record(message, block, sorted(offsets))
        if self.first_nan is None and block.has(b"nan") and (found := _NAN.search(block.lowered)):
            self.first_nan = block.line_at(found.start()), block.quote(found.start(), 100)
        self._previous = block

    def _record(self, message: Message, block: Block, offsets: list[int]) -> None:
        sighting = self.sightings.get(message.kind)
        if sighting is None or sighting.in_source:
            spoken = [offset for offset in offsets[:20] if not _in_source(block, offset)]
            if spoken or sighting is None:
                offsets = spoken + offsets[20:] if spoken else offsets
                sighting = self.sightings[message.kind] = self._sighting(message, block, offsets[0], not spoken)
        sighting.count += len({block.lowered.rfind(b"\n", 0, offset) for offset in offsets})
        sighting.last_line = block.line_at(offsets[-1])

    def _sighting(self, message: Message, block: Block, offset: int, in_source: bool) -> Sighting:
        start = max(block.line_span(offset)[0], offset - _CONTEXT_BYTES // 2)
        before = (self._previous.tail(_CONTEXT_BYTES).text + block.text[:start])[-_CONTEXT_BYTES:]
        after = block.text[start : start + _CONTEXT_BYTES]
        return Sighting(message, block.line_at(offset), block.quote(offset), before, after, in_source)


def _around(block: Block, offset: int) -> bytes:
    before, after = block.lowered[max(offset - 40, 0) : offset], block.lowered[offset : offset + 240]
    return before.rpartition(b"\n")[2] + after.partition(b"\n")[0]


def _in_source(block: Block, offset: int) -> bool:
    return bool(_SOURCE_LINE.search(block.lowered[max(block.line_span(offset)[0], offset - 300) : offset]))

"""A stretch of a log, and the cheap views of it that let most of a large log go unparsed."""

from __future__ import annotations

import re
import string
from functools import cached_property

_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,200}(?:\x07|\x1b\\)|[()][0-9A-Za-z]|[=>78])")
_ESCAPES_IN_JSON = re.compile(rb"\\u00\db\[[0-9;]*[A-Za-z]")
_TO_OUTLINE = bytes.maketrans(
    f"{string.ascii_uppercase}{string.digits}\r".encode(), f"{string.ascii_lowercase}{'0' * 10}\n".encode()
)


class Block:
    """Some whole lines of a log."""

    def __init__(self, raw: bytes, first_line: int) -> None:
        self.raw = raw
        self.first_line = first_line
        self._has: dict[bytes, bool] = {}

    @cached_property
    def newlines(self) -> int:
        return self.raw.count(b"\n")

    @cached_property
    def text(self) -> bytes:
        """Without colour codes and backspaces."""
        return _plain(self.raw)

    @cached_property
    def lowered(self) -> bytes:
        """`text` in lower case, with each redraw of a progress bar on a line of its own. Offsets agree with `text`."""
        return self.text.lower().replace(b"\r", b"\n")

    @cached_property
    def outline(self) -> bytes:
        """The distinct lines in no order, once every digit is 0. Logs repeat themselves, so this is usually tiny."""
        return _plain(b"\n".join(set(self.raw.translate(_TO_OUTLINE).split(b"\n"))))

    def has(self, word: bytes) -> bool:
        """Whether a lower-case word without digits occurs."""
        if word not in self._has:
            self._has[word] = word in self.outline
        return self._has[word]

    def head(self, size: int) -> Block:
        part = self.raw[:size]
        return Block(part[: max(part.rfind(b"\n"), part.rfind(b"\r")) + 1], self.first_line)

    def tail(self, size: int) -> Block:
        if len(self.raw) <= size:
            return self
        start = re.search(rb"[\r\n]", self.raw[-size:])
        part = self.raw[-size:][start.end() :] if start else b""
        return Block(part, self.first_line + self.newlines - part.count(b"\n"))

    def line_at(self, offset: int) -> int:
        return self.first_line + self.text.count(b"\n", 0, offset)

    def line_span(self, offset: int) -> tuple[int, int]:
        end = self.lowered.find(b"\n", offset)
        return self.lowered.rfind(b"\n", 0, offset) + 1, len(self.text) if end < 0 else end

    def quote(self, offset: int, length: int = 200) -> str:
        """The line around `offset`, cut to a length that can be shown."""
        start, end = self.line_span(offset)
        left = start if end - start <= length else max(start, offset - length // 2)
        while left > start and self.text[left] & 0xC0 == 0x80:  # not in the middle of a character
            left -= 1
        line = decode(self.text[left : min(end, left + 8 * length)]).strip()
        return "..." * (left > start) + line[:length] + "..." * (len(line) > length)


def _plain(raw: bytes) -> bytes:
    if b"\x1b" in raw:
        raw = _ESCAPES.sub(b"", raw)
    if b"\\" in raw:
        raw = _ESCAPES_IN_JSON.sub(b"", raw)
    return raw.replace(b"\x08", b"") if b"\x08" in raw else raw


def decode(raw: bytes) -> str:
    """UTF-8 if it is that, and otherwise the likeliest legacy encoding."""
    text = raw.decode("utf-8", "replace")
    if text[:-1].count("\ufffd") <= sum(character > "\x7f" for character in text) / 2:
        return text
    if not re.search(rb"[\x80-\xff]{3}", raw):  # too little to guess from, and typical of accented Latin letters
        return raw.decode("cp1252", "replace")
    from charset_normalizer import from_bytes

    guess = from_bytes(raw, cp_isolation=["gb18030", "cp932", "cp949", "cp1251", "cp866", "cp1252"]).best()
    return str(guess) if guess else text

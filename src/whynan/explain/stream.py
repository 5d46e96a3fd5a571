"""Turn a log, however it was compressed or encoded, into blocks of whole lines."""

from __future__ import annotations

import codecs
import importlib
import io
import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

from whynan.explain.block import Block
from whynan.model.errors import InputError

BLOCK_BYTES = 2**19

_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ\x00": "lzma"}
_NOT_LOGS = {
    b"PK\x03\x04": "a zip archive, checkpoint or spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in with `zstdcat FILE | whynan explain -`",
    b"\x89PNG": "a picture; paste the text instead",
    b"\xff\xd8\xff": "a picture; paste the text instead",
    b"%PDF-": "a PDF; paste the text instead",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NEVER_IN_TEXT = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])


def read_blocks(file: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[Block]:
    """Wide encodings become UTF-8. Others stay as they are: all that we search for is ASCII in them too."""
    chunks = _chunks(file, name, warn)
    first = next(chunks, b"")
    if encoding := _wide_encoding(first):
        texts = codecs.iterdecode(itertools.chain([first], chunks), encoding, "replace")
        chunks = (text.encode("utf-8", "replace") for text in texts)
        first = next(chunks, b"")
    _refuse_binary(first, name)
    if len(first) < BLOCK_BYTES // 2 and b"\n" not in first.rstrip():
        first = first.replace(b"\r\n", b"\n").replace(b"\r", b"\n")  # carriage returns are its only line ends
    line = 1
    for raw in _whole_lines(itertools.chain([first.removeprefix(codecs.BOM_UTF8)], chunks)):
        # NULs come from UTF-16 appended to an ASCII file, and from holes left by log rotation.
        block = Block(raw.replace(b"\0", b"") if b"\0" in raw else raw, line)
        line += block.newlines
        yield block


def _chunks(file: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    """The file's bytes, unpacked if they are compressed."""
    source: Any = io.BufferedReader(file)
    try:
        module = next((module for magic, module in _COMPRESSED.items() if source.peek().startswith(magic)), None)
        if module:
            yield from _unpacked(importlib.import_module(module).open(source), name, warn)
        else:
            yield from iter(lambda: source.read(BLOCK_BYTES), b"")
    finally:
        if not source.closed:
            source.detach()  # or it would close the caller's file


def _unpacked(source: io.BufferedIOBase, name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    chunk = b""
    try:
        while piece := source.read1(BLOCK_BYTES):  # small reads keep what comes before a cut
            if len(chunk) >= BLOCK_BYTES:
                yield chunk
                chunk = b""
            chunk += piece
    except Exception as error:  # each decompressor has error types of its own
        if not chunk:
            raise InputError(f"cannot read {name}: its compressed data is damaged ({error})") from None
        warn(f"{name} is cut short or damaged ({error}). Only the part before that was read.")
    yield chunk


def _wide_encoding(start: bytes) -> str | None:
    """The kind of UTF-16 or UTF-32, by its mark or by where the NUL bytes fall. None for any other."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    sample = start[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 40:
        encoding, letters = ("utf-16-le", sample[0::2]) if odd > even else ("utf-16-be", sample[1::2])
        if sum(byte < 128 for byte in letters) > 0.75 * len(letters):  # an array of small integers is not
            return encoding
    return None


def _refuse_binary(start: bytes, name: str) -> None:
    for magic, kind in _NOT_LOGS.items():
        if start.startswith(magic):
            raise InputError(f"{name} is not a text log: it is {kind}")
    if b"brain.Event:" in start[:64]:
        raise InputError(f"{name} is a binary TensorBoard file. Name its folder instead")
    controls = len(start) - len(start.translate(None, _NEVER_IN_TEXT))
    nuls = start.count(0)
    if controls > max((len(start) - nuls) / 100, 0 if nuls else 2) or (nuls and b"\n" not in start):
        raise InputError(f"{name} is a binary file, not a text log")


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    data = next(chunks)
    for chunk in filter(None, chunks):
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > BLOCK_BYTES:  # a line without end must not grow without end
            end = data.rfind(b", ", end) + 1 or len(data)
        if end:
            yield data[:end]
        data = data[end:] + chunk
    if data:
        yield data

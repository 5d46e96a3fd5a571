"""Guilty samples as PNG images inside the page."""

from __future__ import annotations

import base64
import struct
import zlib
from typing import NamedTuple

from whynan.model.finding import Picture
from whynan.reports.html.charts import is_finite

_BAD_PIXEL = b"\xff\x00\xc8"


class Image(NamedTuple):
    address: str
    bad_pixels: int


def image(picture: Picture) -> Image | None:
    """Stretched to full contrast, since a batch is usually normalized. A non-finite pixel is magenta."""
    rows = picture.pixels
    width = len(rows[0]) if rows else 0
    if not width or any(len(row) != width or any(len(pixel) not in (1, 3) for pixel in row) for row in rows):
        return None
    values = [value / 2 for row in rows for pixel in row for value in pixel if is_finite(value)]
    low, high = min(values, default=0), max(values, default=0)

    def colour(pixel: list[float]) -> bytes:
        if not all(map(is_finite, pixel)):
            return _BAD_PIXEL
        return bytes(round((value / 2 - low) / (high - low or 1) * 255) for value in pixel) * (3 // len(pixel))

    scanlines = b"".join(b"\0" + b"".join(map(colour, row)) for row in rows)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, len(rows), 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(scanlines)]
    png = b"\x89PNG\r\n\x1a\n" + b"".join(map(_framed, [*chunks, b"IEND"]))
    bad = sum(not all(map(is_finite, pixel)) for row in rows for pixel in row)
    return Image(f"data:image/png;base64,{base64.b64encode(png).decode()}", bad)


def _framed(chunk: bytes) -> bytes:
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))

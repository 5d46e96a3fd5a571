"""How a number is spelled in a log, in lower case."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

UNNAMED = "printed value"
MINUS = rb"(?:[-+]|\xe2\x88\x92)?"
NON_FINITE = rb"(?:nan(?:\.0+)?|inf(?:inity|\.0+)?|\xe2\x88\x9e|\d\.#(?:inf|ind|qnan)\d*|#num!|#div/0!)(?![a-z_])"
_FINITE = rb"(?:\d{1,3}(?:,\d{3})+\.\d+|\d+,\d+(?![.,]?\d)|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
NUMBER = MINUS + rb"(?:" + NON_FINITE + rb"|" + _FINITE + rb")"
CALL = rb"[a-z.]{0,12}(?:tensor|array|variable|float\d\d)\("
TF_TENSOR = rb"<tf\.tensor: (?:id=\d+, )?shape=\(\), dtype=\w+, numpy="


class Reading(NamedTuple):
    """One value of a curve, at an offset in its block."""

    offset: int
    name: str
    value: float | None  # None: a blank cell or a null, which is how some writers save NaN


def number(text: bytes) -> float | None:
    """The value of text that matched `NUMBER`."""
    try:
        return float(text)
    except ValueError:
        text = text.replace(b"\xe2\x88\x92", b"-")
    if text == b"null":
        return None
    if re.search(rb"inf|\xe2\x88\x9e", text):
        return -math.inf if text.startswith(b"-") else math.inf
    if re.search(rb"nan|#", text):
        return math.nan
    return float(text.replace(b",", b"" if b"." in text else b"."))

"""Make the user's text safe to print."""

import re

from whynan.reports.private import mask

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Mask secrets, and replace each character that a terminal would obey. Columns stay in place."""
    return _CONTROLS.sub("\ufffd", mask(text))

"""Say what one known message means where it stands."""

from __future__ import annotations

import dataclasses
import re

from whynan.explain.block import decode
from whynan.explain.clues import Seen
from whynan.explain.explanation import Match
from whynan.explain.known.checks import LIBRARY_CHECK, OWN_CHECK
from whynan.explain.known.message import Hint, Message
from whynan.explain.ranking import promote, weigh
from whynan.explain.sightings import Sighting
from whynan.explain.tracebacks import Stack

_HINT_BYTES = 2000


def match_of(sighting: Sighting, stack: Stack, clues: list[Seen]) -> Match:
    """The match for a message, with its causes reordered by the rest of the message and by the clues."""
    message = _by_author(sighting, stack)
    match = Match(
        message.kind,
        message.title,
        sighting.line,
        sighting.text,
        list(message.causes),
        message.meaning,
        message.place,
        list(message.futile),
        {cause: reason for cause, reason in message.causes.items() if reason},
        sighting.count,
        stack.location,
    )
    if hint := _hint(sighting):
        promote(match, *hint.causes.split())
        match.notes += [hint.note] if hint.note else []
    if len(match.causes) > 1 and not message.mild:  # the others name their own cause, or may be harmless
        weigh(match, clues, first_is_settled=hint is not None and hint.firm)
    return match


def _by_author(sighting: Sighting, stack: Stack) -> Message:
    """The words of a message do not show who raised it. The innermost frame of its traceback does."""
    message = sighting.message
    if stack.raised_at is None:
        return message
    if stack.library:
        if message is not OWN_CHECK:
            return message
        meaning = f"The error was raised inside {stack.library}, and is no check of your own."
        return dataclasses.replace(LIBRARY_CHECK, meaning=meaning)
    statement = (stack.raised_at.source or "").partition(" ")[0]
    is_check = statement == "raise" or (statement == "assert" and "assert" in sighting.text.lower())
    if is_check and (message is OWN_CHECK or message.common_words):
        meaning = (
            "Your own code raised this. It found a value that is not finite, and does not know where it came from."
        )
        return dataclasses.replace(OWN_CHECK, meaning=meaning, causes=message.causes)
    return message


def _hint(sighting: Sighting) -> Hint | None:
    text = re.sub(r"[\r\n]+", "\n", decode(sighting.after[:_HINT_BYTES]).lower())
    first_line = len(text.partition("\n")[0])
    found = ((hint, re.search(hint.pattern, text)) for hint in sighting.message.hints)
    return next((hint for hint, place in found if place and place.start() < first_line), None)

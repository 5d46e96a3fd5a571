"""Put a match's causes in order by all that the text shows."""

from __future__ import annotations

import math

from whynan.explain.clues import STABLE_LOSS, Seen
from whynan.explain.explanation import Match

CONFIDENT = "The loss had fallen far. A confident model's probabilities round to exactly 0 or 1."
_NEXT_IN_ORDER = 0.6  # how likely a cause is, beside the one before it
_LISTED = 0.1  # at the least, beside the first
_UNLISTED = 0.05


def promote(match: Match, *causes: str) -> None:
    """Move these causes to the front, or add them there."""
    match.causes = [*causes, *(cause for cause in match.causes if cause not in causes)]


def weigh(match: Match, clues: list[Seen], *, first_is_settled: bool) -> None:
    """Reorder the causes, and give each that moved up its clue as the reason."""
    weights = {cause: max(_NEXT_IN_ORDER**rank, _LISTED) for rank, cause in enumerate(match.causes)}
    if first_is_settled:
        weights[match.causes[0]] = math.inf
    strongest: dict[str, float] = {}
    for seen in clues:
        for cause, factor in seen.clue.factors.items():
            weights[cause] = weights.get(cause, _UNLISTED) * factor
            if factor > strongest.get(cause, 1) and weights[cause] < math.inf:
                strongest[cause] = factor
                match.reasons[cause] = f"line {seen.line} {seen.clue.says}: {seen.text}"
    before = match.causes
    kept = [cause for cause, weight in weights.items() if cause in before or weight > _NEXT_IN_ORDER**3]
    match.causes = sorted(kept, key=lambda cause: -weights[cause])
    for seen in clues:
        for cause, factor in seen.clue.factors.items():
            if factor < 1 and cause in before[:3] and match.causes.index(cause) > before.index(cause):
                match.notes.append(f"Line {seen.line} {seen.clue.says}, so {cause} is less likely.")
        if seen.clue is STABLE_LOSS:  # the usual story of log-of-zero is a hand-written loss
            match.reasons.pop("log-of-zero", None)
            match.notes = [note for note in match.notes if note != CONFIDENT]
    match.reasons = {cause: reason for cause, reason in match.reasons.items() if cause in match.causes}

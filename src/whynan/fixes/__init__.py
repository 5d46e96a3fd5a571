"""Remedies for a diagnosis."""

from __future__ import annotations

from whynan.diagnosis import Diagnosis
from whynan.finding import Fix
from whynan.fixes.advice import advise


def propose(diagnosis: Diagnosis) -> list[Fix]:
    return diagnosis.finding.fixes or advise(diagnosis)

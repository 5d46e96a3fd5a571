"""Remedies for a diagnosis."""

from __future__ import annotations

from whynan.diagnosis import Diagnosis
from whynan.finding import Fix


def propose(diagnosis: Diagnosis) -> list[Fix]:
    return diagnosis.finding.fixes

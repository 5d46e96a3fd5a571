"""Describes each symptom that the C++ recorder sends as a `Step`, and answers with what the session did about it."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

from whynan.frameworks.libtorch.handling import handling_on
from whynan.frameworks.libtorch.lines import Lines
from whynan.frameworks.libtorch.recover import Recovery
from whynan.frameworks.libtorch.replay.sent_step import SentStep
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, NonFiniteError
from whynan.model.framework import LIBTORCH
from whynan.model.history import StepStats
from whynan.model.state import State, WeightState
from whynan.model.step import Action, Handling, Reach, Step
from whynan.runtime.session import Session

Message = dict[str, Any]

_BAD_LOSS = "the loss is not finite"
_BAD_WEIGHT = "the update made a weight non-finite"
_SYMPTOMS = {
    "loss": (_BAD_LOSS, Reach.LASTING),
    "loss-only": (_BAD_LOSS, Reach.LOSS),
    "statistic": ("a running statistic is not finite", Reach.LASTING),
    "gradient": ("a gradient is not finite", Reach.LASTING),
    "trial": ("the loss or a gradient is not finite", Reach.UNKNOWN),
    "update": (_BAD_WEIGHT, Reach.LASTING),
    "unrecorded-update": (_BAD_WEIGHT, Reach.LASTING),
    "evaluation": (_BAD_LOSS, Reach.RESULT),
    "no-update": (_BAD_LOSS, Reach.LASTING),
    "last-loss": (_BAD_LOSS, Reach.FINAL),
    "crash-on-loss": (_BAD_LOSS, Reach.DEATH),
    "crash": ("the program ended on a non-finite value", Reach.DEATH),
}
_ANSWERS = {Action.IGNORE: "ignore", Action.SKIP: "skip", Action.STOP: "ended", Action.EXPLAIN: "ended"}
_RUINED_WEIGHTS = 0  # the key under which the recorder repeats a step that has only inherited its NaN


class Diagnoser:
    """The session must stop by raising `NonFiniteError`, since it is the recorder that ends the program."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lines = Lines()
        self._known: dict[int, Step] = {}  # by the recorder's key for the place where they were seen
        self._trial: Finding | None = None

    def answer(self, message: Message) -> str:
        """One of the words that `Run::obey` in native/run.h knows."""
        session = self._session
        if message["steps"] > session.steps:
            session.step_done(StepStats(message["steps"] - 1), updates=message["steps"])
        if message["was_sound"]:
            session.result_was_sound()
        session.is_ending = message["is_ending"]
        try:
            if message["step"]:
                return self._on_step(message["key"], message["step"])
            if message["is_ending"]:
                session.review_dropped_steps()
                return "ended" if session.report.ends_in_failure else "ignore"
            step = self._known.get(message["key"])
            return _ANSWERS.get(session.submit(step), "continue") if step else "ignore"
        except NonFiniteError:
            return "stop"

    def _on_step(self, key: int, data: Message) -> str:
        session, sent = self._session, SentStep(data, self._lines)
        session.history = sent.history()
        step = self._describe(data, sent)
        if data["symptom"] == "trial":  # the optimizer may yet reject it, and then it cannot be run again
            self._trial = session.diagnose(step)
            return "ignore"
        if step.stats or data["symptom"] in ("evaluation", "no-update"):  # these may be submitted again later
            step.finding = session.diagnose(step)
            if step.finding is None:
                return "metric"
        action = session.submit(step)
        if step.reach is not Reach.LASTING:
            self._known[key] = step
        elif action is Action.CONTINUE and step.stats:
            self._known[_RUINED_WEIGHTS] = dataclasses.replace(step, state=State(WeightState.SPOILED))
        return _ANSWERS.get(action, "continue")

    def _describe(self, data: Message, sent: SentStep) -> Step:
        symptom = data["symptom"]
        words, reach = _SYMPTOMS[symptom]
        recovery = Recovery(data)
        step = Step(
            framework=LIBTORCH.name,
            number=data["tape"]["step"],
            symptom=words,
            reach=reach,
            trace=sent.trace,
            location=sent.place.location,
            state=recovery.state,
            stats=StepStats(**data["stats"]) if data["stats"] else None,
            repeats=data["repeats"],
            finding=self._trial if data["follows_bad_trial"] else None,
            refine=functools.partial(_refine, data, sent),
            recover=recovery.carry_out,
        )
        if symptom == "trial" or (step.stats and self._session.mends_steps):
            step.signature = sent.signature
        handling = handling_on(sent.place.stack)
        skips_batches = data["has_recovered"] or handling is not Handling.NONE
        if symptom == "evaluation":
            step.handling = handling
        elif symptom == "no-update" or (symptom == "last-loss" and skips_batches):
            step.reach, step.handling = Reach.LASTING, Handling.DROPPED
        elif symptom in ("last-loss", "crash-on-loss"):
            step.stats = StepStats(self._session.steps, math.nan)
        return step


def _refine(data: Message, sent: SentStep, diagnosis: Diagnosis) -> Diagnosis | None:
    from whynan.analysis.relevance import is_evaluation_loss

    symptom, notes = data["symptom"], diagnosis.finding.notes
    if symptom == "evaluation" and not is_evaluation_loss(diagnosis, sent.place.location, data["from_loss_function"]):
        return None
    if symptom == "crash" and diagnosis.born is None:
        return None
    notes += sent.notes_on_lines(diagnosis)
    if symptom.startswith("crash"):
        notes.append("the program's own error is only where the value was noticed.")
    return diagnosis

"""Reports each symptom that the C++ recorder sends as an event, and answers with what was done about it.

A step is replayed in this process, from a file. That calls nothing of the program, so it is allowed at any time.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from whynan import causes
from whynan.frameworks.libtorch.lines import Lines
from whynan.frameworks.libtorch.recover import Recovery
from whynan.frameworks.libtorch.replay.sent_step import SentStep
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, NonFiniteError
from whynan.model.framework import LIBTORCH
from whynan.model.history import StepStats
from whynan.model.state import State, WeightState
from whynan.model.step import Action, Part, Step
from whynan.runtime.events import Events
from whynan.runtime.session import Session

Message = dict[str, Any]


class _Symptom(NamedTuple):
    words: str
    event: Callable[[Events, Step], Action]
    non_finite: tuple[Part, ...] = ("loss",)
    is_sent_once: bool = False  # the recorder sends the first such step from each place, and only counts the rest


_BAD_LOSS = "the loss is not finite"
_BAD_WEIGHT = _Symptom("the update made a weight non-finite", Events.update, ("new state",))
_BAD_VALUE = _Symptom("a value that the program read out is not finite", Events.value_read, is_sent_once=True)
_SYMPTOMS = {
    "loss": _Symptom(_BAD_LOSS, Events.update, ("loss", "gradients")),
    "loss-only": _Symptom(_BAD_LOSS, Events.update, is_sent_once=True),
    "statistic": _Symptom("a running statistic is not finite", Events.update, ("new state",)),
    "gradient": _Symptom("a gradient is not finite", Events.update, ("gradients",)),
    "trial": _Symptom("the loss or a gradient is not finite", Events.update),
    "update": _BAD_WEIGHT,
    "unrecorded-update": _BAD_WEIGHT,
    "no-update": _Symptom(_BAD_LOSS, Events.no_update, is_sent_once=True),
    "evaluation": _Symptom(_BAD_LOSS, Events.value_read, is_sent_once=True),
    "nan-read": _BAD_VALUE,
    "infinity-read": _BAD_VALUE,
    "crash-on-loss": _Symptom(_BAD_LOSS, Events.death),
    "crash": _Symptom("the program ended on a non-finite value", Events.death),
}
_ANSWERS = {Action.IGNORE: "ignore", Action.SKIP: "skip", Action.STOP: "ended", Action.EXPLAIN: "ended"}


class Detector:
    """The Python end of the recorder's line.

    The session must stop by raising `NonFiniteError`, since it is the recorder that ends the program.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lines = Lines()
        self._first_steps: dict[tuple[str, int], Step] = {}  # by symptom and place, for those that are sent once
        self._latest_update: Step | None = None
        self._trials: dict[Hashable, Finding | None] = {}  # by signature
        self._latest_trial: Finding | None = None

    def answer(self, message: Message) -> str:
        """Handle one message, and return one of the words that `Run::obey` in native/run.h knows."""
        session = self._session
        if message["steps"] > session.steps:
            session.events.step_done(StepStats(message["steps"] - 1), updates=message["steps"])
        session.is_ending = message["is_ending"]
        try:
            action = self._on_step(message) if message["step"] else self._on_word(message)
        except NonFiniteError:
            return "stop"
        return _ANSWERS.get(action, "continue")

    def _on_word(self, message: Message) -> Action:
        """Handle a message that comes without a step: the program's end, or a repeat of what was sent before."""
        events, name = self._session.events, message["symptom"]
        if name == "finish":
            events.end()
        elif name == "started-spoiled" and self._latest_update:
            spoiled = State(WeightState.SPOILED)
            return events.update(dataclasses.replace(self._latest_update, state=spoiled, started_spoiled=True))
        elif first := self._first_steps.get((name, message["site"])):
            again = dataclasses.replace(first, number=message["steps"], repeats=message["repeats"])
            return _SYMPTOMS[name].event(events, again)
        return Action.IGNORE

    def _on_step(self, message: Message) -> Action:
        session, name = self._session, message["symptom"]
        sent, symptom = SentStep(message["step"], self._lines), _SYMPTOMS[name]
        session.history = sent.history()
        step = self._describe(message, sent)
        if name == "trial":
            self._diagnose_trial(step, sent)
            return Action.IGNORE
        if symptom.is_sent_once:
            # Its tensors go once it is answered, so the finding must be made now to stand for the repeats.
            step.finding = session.diagnoser.passively(step, with_fixes=True)
            if step.finding is None:
                return Action.IGNORE
            self._first_steps[name, message["site"]] = step
        elif step.stats:
            self._latest_update = step
        return symptom.event(session.events, step)

    def _diagnose_trial(self, step: Step, sent: SentStep) -> None:
        """Keep the finding for a later call of an optimizer's closure, without reporting it.

        A line search may yet reject that call. If the update fails instead, the call can no longer be replayed.
        """
        with self._session.guard("diagnosing a call of the closure"):
            signature = sent.signature()
            if signature not in self._trials:
                self._trials[signature] = self._session.diagnoser.passively(step, with_fixes=True)
            self._latest_trial = self._trials[signature]

    def _describe(self, message: Message, sent: SentStep) -> Step:
        name, data = message["symptom"], message["step"]
        recovery = Recovery(data)
        step = Step(
            framework=LIBTORCH.name,
            number=data["tape"]["step"],
            symptom=_SYMPTOMS[name].words,
            non_finite=_SYMPTOMS[name].non_finite,
            trace=sent.trace,
            location=sent.place.location,
            state=recovery.state,
            stats=StepStats(**data["stats"]) if data["stats"] else None,
            repeats=message["repeats"],
            finding=self._latest_trial if data["follows_bad_trial"] else None,
            refine=functools.partial(_refine, name, sent),
            recover=recovery.carry_out,
        )
        if step.stats:
            step.signature = sent.signature
        elif name in ("no-update", "crash-on-loss"):
            step.stats = StepStats(self._session.steps, math.nan)
        return step


def _refine(symptom: str, sent: SentStep, diagnosis: Diagnosis) -> Diagnosis | None:
    """Drop a false alarm, or else add the notes that only this adapter can give."""
    finding = diagnosis.finding
    if symptom in ("crash", "infinity-read") and diagnosis.born is None:
        return None
    if symptom == "infinity-read" and causes.named(finding.cause).has_deliberate_infinity:
        return None  # such as the least of some masked logits
    finding.notes += sent.notes_on_lines(diagnosis)
    if symptom.startswith("crash"):
        finding.notes.append("the program's own error is only where the value was noticed.")
    return diagnosis

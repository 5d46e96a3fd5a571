"""Turns a recording into the `Step` that is reported to the session's events."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from whynan import source
from whynan.frameworks.keras import saving as keras_saving
from whynan.frameworks.keras import scopes
from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.detect.pipelines import Pipelines
from whynan.frameworks.tensorflow.record import graphs
from whynan.frameworks.tensorflow.record.recording import EagerCall, FunctionCall, Input, Recording, SessionRun
from whynan.frameworks.tensorflow.replay import streams, trace
from whynan.frameworks.tensorflow.replay.trace import TensorFlowTrace
from whynan.model.diagnosis import Diagnosis
from whynan.model.framework import KERAS, TENSORFLOW, Framework
from whynan.model.step import Action, Step
from whynan.model.trace import ReplayError, Trace
from whynan.runtime.session import Session

# Tells a symptom from a false alarm, where only a replay can.
Confirm = Callable[[TensorFlowTrace], bool]


class Steps:
    """Shared by all that watches TensorFlow in one session."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.pipelines = Pipelines(session)
        self.live: Step | None = None  # the latest that the run went past, until a sound update or result follows
        self._started = False

    def start(self) -> None:
        """Say that TensorFlow is doing real work. Call it outside `guard`, as it may refuse the policy."""
        if not self._started:
            framework = _framework()
            self.session.watching(framework.name, framework.policies)
            self._started = True

    def describe(self, symptom: str, recording: Recording, confirm: Confirm | None = None, **facts: Any) -> Step:
        """Make the step for a recording. `facts` are further fields of it."""
        session, is_confirmed = self.session, confirm is None
        number, framework = session.steps, _framework().name

        def build() -> TensorFlowTrace:
            nonlocal is_confirmed
            built = trace.build(recording, number, framework, session.history, self._may_read_datasets)
            is_confirmed = confirm is None or confirm(built)
            if not is_confirmed:
                raise ReplayError("it is no symptom")  # which spares the analysis
            return built

        def refine(diagnosis: Diagnosis) -> Diagnosis | None:
            if not is_confirmed:
                return None
            diagnosis = self.pipelines.follow(diagnosis, step, self._may_read_datasets)
            diagnosis.finding.notes += _notes_on_checks(recording, diagnosis)
            return diagnosis

        step = Step(framework=framework, number=number, symptom=symptom, trace=build, refine=refine, **facts)
        step.location = step.location or source.here()
        step.signature = lambda: (step.location, frozenset(_fingerprint(recording)))
        if framework == KERAS.name:
            step.savers = keras_saving.savers
        if any(op.type in streams.OPS for op in graphs.with_nested(recording.graph_ops())):
            step.passive_trace = build  # it leaves the dataset alone until the program has ended
            recording.keep_variables()
        return step

    @property
    def _may_read_datasets(self) -> bool:
        """Whether the run ends with this diagnosis. To read a dataset again runs its Python and moves its shuffle."""
        session = self.session
        stops = session.protects_weights and not session.mends_steps
        return session.diagnoser.may_call_program and (session.is_ending or stops)

    def report(self, event: Callable[[Step], Action], step: Step) -> Action:
        """Hand the step to one of the session's events, and remember it in case the program dies on its value."""
        action = event(step)
        self.live = step if action is Action.REPORT else None
        return action

    def sound_trace(self, recording: Recording, number: int, exact: bool = True) -> Callable[[], Trace]:
        """A way to replay a step that came out finite."""
        return functools.partial(trace.build_sound, recording, number, _framework().name, exact)


def _framework() -> Framework:
    return TENSORFLOW if scopes.running_model() is None else KERAS


def _fingerprint(recording: Recording) -> Iterator[Hashable]:
    """Tell failed steps apart without running them: by which graph ran, and which of its inputs were not finite."""
    for record in recording.records[recording.start :]:
        if isinstance(record, SessionRun):
            are_finite = map(kernels.is_finite, record.feeds.values())
            yield weakref.ref(record.graph), len(record.ops), *record.symptoms, *are_finite
        elif isinstance(record, FunctionCall):
            yield weakref.ref(record.graph), *record.symptoms, *map(is_bad_tensor, record.inputs)
        elif isinstance(record, EagerCall) and any(map(is_bad_tensor, record.inputs)):
            yield record.type, record.site.location


def is_bad_tensor(item: Input) -> bool:
    """Whether it is an eager tensor that is not finite."""
    return isinstance(item, compat.EagerTensor) and graphs.is_plain(item) and not kernels.is_finite(item)


def _notes_on_checks(recording: Recording, diagnosis: Diagnosis) -> list[str]:
    """Say that an op which raises on NaN is not the origin. TensorFlow's message suggests that it is."""
    if recording.crashed:
        return ["the op in the error's message is only where the value was noticed."] if diagnosis.born else []
    checks = [op.name for op in recording.graph_ops() if op.type in graphs.CHECKS]
    return [f"an error from `{checks[0]}` would only tell where the value was noticed."] if checks else []

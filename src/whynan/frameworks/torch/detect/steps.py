"""Describes a tape with a non-finite value as a Step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.detect.checks import Checks
from whynan.frameworks.torch.detect.ranks import own_rank
from whynan.frameworks.torch.parallel.collectives import exchanges_activations
from whynan.frameworks.torch.record.loaders import Handed, Loaders
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.record.weight_copies import WeightCopies
from whynan.frameworks.torch.tensors import is_finite, is_readable
from whynan.model.diagnosis import Diagnosis
from whynan.model.step import Step
from whynan.model.trace import ReplayError, Trace
from whynan.runtime.session import Session

if TYPE_CHECKING:
    from whynan.frameworks.torch.replay.failure import Failure

_HEALED = "another rank sent a non-finite value before this op. It was healed, so the numbers differ from the run's."
_TRIED_ALONE = "it was tried on this rank alone, with what the other ranks had sent held as it was"


class Recording:
    """A tape as it is now, and its symptoms. The means to run it again are only imported and built when asked for."""

    def __init__(self, tape: Tape, origins: Origins, framework: str, symptoms: dict[str, Any]) -> None:
        self.tape = tape.as_it_is()
        self._origins, self._framework, self._symptoms = origins, framework, symptoms

    @functools.cached_property
    def failure(self) -> Failure:
        from whynan.frameworks.torch.replay.failure import Failure

        symptoms = self._symptoms
        if whole := self.tape.whole_weights:  # the optimizer holds shards, and the step used whole weights
            held = (whole.unsharded(weight) for model in self.tape.models() for weight in model.parameters())
            used = {id(t): t for t in (*self.tape.outside_tensors(), *held) if t.requires_grad}.values()
            symptoms = symptoms | {"weights": [t for t in used if whole.of(t) is not None]}
        return Failure(self.tape, self._origins.recall, framework=self._framework, **symptoms)

    def passive_trace(self) -> Trace:
        from whynan.frameworks.torch.replay.passive import PassiveStep

        return PassiveStep(self.tape, self._origins.recall, self._symptoms.get("marks", []), self._framework).trace()


def _no_trace() -> Trace:
    raise ReplayError("no op was recorded")


class Steps:
    loaders: Loaders

    def __init__(self, session: Session, origins: Origins, checks: Checks) -> None:
        self._session, self._origins, self._checks = session, origins, checks
        self._announced = False
        self._copies = WeightCopies()
        self._recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
        self.framework = "torch"  # how advice is spelled
        self.after_healing: set[Hashable] = set()  # the origins that were found behind another rank's healed value

    @property
    def is_light(self) -> bool:
        return self._checks.before_first is not None

    def announce(self) -> None:
        if not self._announced:
            self._announced = True
            self._session.watching("torch")
        if self._session.rank is None and self._session.steps < 2:
            self._session.rank = own_rank()

    def record(self, tape: Tape, **symptoms: Any) -> Recording:
        """The tape with these symptoms, which are the keywords of `Failure`."""
        recording = Recording(tape, self._origins, self.framework, symptoms)
        self._recordings.add(recording)
        return recording

    def describe(self, recording: Recording, symptom: str, **facts: Any) -> Step:
        def trace() -> Trace:
            failure = recording.failure
            self._session.history.layers = [failure.name_of(w) or name for w, name in self._checks.numbered_weights()]
            return failure.trace()

        if self.is_light:
            facts = {"trace": _no_trace, "passive_trace": None} | facts
            facts.setdefault("refine", functools.partial(self._note_light, recording))
        facts = {"trace": trace, "passive_trace": recording.passive_trace} | facts
        facts.setdefault("refine", functools.partial(self._note_ranks, recording.tape))
        facts["copy_weights"] = functools.partial(self._copies.take, recording.tape)
        return Step(framework=self.framework, number=recording.tape.step, symptom=symptom, **facts)

    def mark_reported(self, tape: Tape) -> None:
        """Give no second finding for this step, nor for what the program later computes from its results."""
        if not tape.is_reported:
            tape.is_reported = True
            tape.at_end.append(functools.partial(self._mark_results, tape))

    def _mark_results(self, tape: Tape) -> None:
        with compat.functions_unhooked():
            for tensor in (made() for made in list(tape.made.values())):
                if is_readable(tensor) and tape.outside_base(tensor) is None and not is_finite(tensor):
                    self._origins.note_reported(tensor)

    def release_models(self) -> None:
        """The program is building another model. The steps that wait for its end must not keep the old one alive."""
        for recording in list(self._recordings):
            recording.tape.pinned = []

    def release(self, model: int) -> None:
        """The model with this id has been freed, so let go of its weights."""
        for recording in list(self._recordings):
            if model in recording.tape.roots:
                recording.tape.clear()

    def _note_light(self, recording: Recording, diagnosis: Diagnosis) -> Diagnosis:
        from whynan.frameworks.torch.detect import light_notes

        diagnosis.finding.set_note("the step could not be run again,", "since no op was recorded.")
        light_notes.add_to(diagnosis.finding, recording.failure, self.batches_of(recording.tape))
        return diagnosis

    def batches_of(self, tape: Tape) -> list[Handed]:
        """Those that loaders have handed out, and that the step may have used."""
        return self.loaders.used_by(tape.step, tape.backwards) if self.is_light else list(self.loaders.recent)

    def _note_ranks(self, tape: Tape, diagnosis: Diagnosis) -> Diagnosis:
        op, finding = diagnosis.born and diagnosis.born.producer, diagnosis.finding
        if op and op.attrs.get("healed"):
            finding.notes.append(_HEALED)
            self.after_healing.add(finding.origin)
        if exchanges_activations(tape) or (tape.deliveries and tape.deliveries.kept):
            for fix in (fix for fix in finding.fixes if fix.verified):
                fix.caveat = "; ".join(filter(None, [fix.caveat, _TRIED_ALONE]))
        return diagnosis

"""Turns a step into a finding, as fully as the state of the run allows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding
from whynan.model.step import Step
from whynan.model.trace import Trace
from whynan.runtime.quiet import unnoticed
from whynan.runtime.run import WatchedRun
from whynan.source import here

_MAX_SIGNATURES = 1024

Annotator = Callable[[Diagnosis], None]


class Diagnoser:
    def __init__(self, run: WatchedRun) -> None:
        self._run = run
        self.time_limit = run.options.time_limit  # an adapter lowers it where other processes would not wait so long
        self.annotators: list[Annotator] = []  # adapters' hooks on each new diagnosis
        # Whether the diagnosis under way may call the program's Python, as in fetching a record again.
        self.may_call_program = False
        self._by_signature: dict[Hashable, Finding | None] = {}  # None for a false alarm

    def in_full(self, step: Step) -> Finding | None:
        """Diagnose a step that has failed, in a run that ends on it or whose policy deals with it.

        Returns None for a false alarm. A step that fails like an earlier one gets that one's finding.
        """
        if step.finding:
            return step.finding
        signature = self._signature(step)
        if signature in self._by_signature:
            return self._by_signature[signature]
        if self._run.options.on_nan == "stop" and not self._run.is_ending:
            step.location = step.location or here()
            self._run.report_early(step.as_seen())
        self.may_call_program = True
        try:
            finding = self._diagnose(step, step.trace, with_fixes=True)
        finally:
            self.may_call_program = False
        if signature and len(self._by_signature) < _MAX_SIGNATURES:
            self._by_signature[signature] = finding
        return finding

    def passively(self, step: Step, *, with_fixes: bool) -> Finding | None:
        """Diagnose a step of a run that goes on, without calling the program. Returns None for a false alarm."""
        if step.finding:
            return step.finding
        is_whole = step.passive_trace is None  # a patch cannot be tried on a part of a step
        return self._diagnose(step, step.passive_trace or step.trace, with_fixes=with_fixes and is_whole)

    def examine(
        self,
        build: Callable[[], Trace],
        seen: Finding,
        *,
        with_fixes: bool = False,
        annotators: Sequence[Annotator] = (),
    ) -> Diagnosis:
        """Diagnose a trace without reporting it. `seen` is the coarse finding that stands if replay tells nothing."""
        run, diagnosis = self._run, Diagnosis(seen)
        with run.guard("diagnosing the step"):
            from whynan.runtime.pipeline import examine

            diagnosis = examine(
                build,
                seen,
                run.history,
                with_fixes=with_fixes,
                seconds=self.time_limit,
                annotators=annotators,
                guard=run.guard,
            )
        run.evidence.keep(diagnosis, run.history, run.options)
        return diagnosis

    def _signature(self, step: Step) -> Hashable:
        """What the step's failure is known by. A run that stops at its first failure has no use for that."""
        signature = None
        if step.signature and self._run.options.on_nan != "stop":
            with self._run.guard("comparing the failure with earlier ones"), unnoticed():
                signature = step.framework, step.symptom, step.signature()
        return signature

    def _diagnose(self, step: Step, build: Callable[[], Trace], *, with_fixes: bool) -> Finding | None:
        run = self._run
        step.location = step.location or here()
        annotators = [functools.partial(run.provenance.annotate, is_reported=self.may_call_program)]
        diagnosis: Diagnosis | None
        with run.history.including(step.stats):
            diagnosis = self.examine(
                build, step.as_seen(), with_fixes=with_fixes, annotators=[*annotators, *self.annotators]
            )
            finding = diagnosis.finding
            if diagnosis.trace and finding.samples and not (finding.is_explained or finding.records):
                with run.guard("naming the records"):
                    finding.records = run.provenance.records_in(diagnosis.trace, finding.samples)
            if step.refine:
                with run.guard("adding detail to a finding"):
                    diagnosis = step.refine(diagnosis)
        return diagnosis.finding if diagnosis else None

"""Watch JAX: record its compiled calls, and check each step while the next one runs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.compat import Copies, Program, Run
from whynan.frameworks.jax.dataflow.graph import place_of
from whynan.frameworks.jax.detect.detector import Detector
from whynan.frameworks.jax.detect.saving import SaveWatch
from whynan.frameworks.jax.detect.weights import TrainedWeights
from whynan.frameworks.jax.record import donation
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.jax.record.origins import Origins
from whynan.frameworks.jax.record.plan import plan_program
from whynan.frameworks.jax.record.recorder import Recorder
from whynan.frameworks.jax.replay.trace import drop_repeated_samples
from whynan.frameworks.jax.tape import Tape
from whynan.model.framework import JAX
from whynan.runtime.adapter import Adapter
from whynan.runtime.pending import PendingCheck
from whynan.runtime.session import Session


def install(session: Session) -> Adapter:
    adapter = JaxAdapter(session)
    compat.tap(adapter, adapter)
    return adapter


class JaxAdapter(Adapter):
    """Hands what JAX does to the watch of the thread that does it."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.origins, self.trained = Origins(), TrainedWeights()
        self.saves = SaveWatch(self, self._before_write)
        self.reviewing = threading.RLock()  # the threads share the origins and the weights
        self._threads: dict[threading.Thread, _ThreadWatch] = {}
        self.on_remove(self._drop_pending)
        session.diagnoser.annotators.append(drop_repeated_samples)

    def before_donation(
        self, program: Program, run: Run, inputs: Sequence[Any], donated: Sequence[bool]
    ) -> Copies | None:
        return None if self._session.busy else self._this_thread().before_donation(program, run, inputs, donated)

    def on_call(self, program: Program, inputs: Sequence[Any], outputs: Sequence[Any], copies: Copies | None) -> None:
        if not self._session.busy:
            self._this_thread().on_call(program, inputs, outputs, copies)

    def before_read(self, array: Any) -> None:
        """A single number is nearly always a loss or a metric, and reading one must not wait for a later step."""
        if not self._session.busy and array.size > 1 and (watch := self._threads.get(threading.current_thread())):
            watch.before_read(array)

    def _before_write(self, path: str) -> None:
        if not self._session.busy and (watch := self._threads.get(threading.current_thread())):
            watch.before_write(path)

    def finish(self, error: BaseException | None) -> None:
        crashed = isinstance(error, Exception) or (isinstance(error, SystemExit) and bool(error.code))
        for watch in list(self._threads.values()):
            watch.finish(crashed)

    def _this_thread(self) -> _ThreadWatch:
        thread = threading.current_thread()
        if thread not in self._threads:
            for ended in [other for other in list(self._threads) if not other.is_alive()]:
                if watch := self._threads.pop(ended, None):
                    watch.recorder.pending.settle_all()
            self._threads[thread] = _ThreadWatch(self._session, self)
            self.saves.hook()
        return self._threads[thread]

    def _drop_pending(self) -> None:
        while self._threads:
            self._threads.popitem()[1].recorder.pending.close()


class _ThreadWatch:
    """Passes one thread's calls to its recorder, and its computations to its detector."""

    def __init__(self, session: Session, adapter: JaxAdapter) -> None:
        self._session, self._adapter = session, adapter
        self._detector = Detector(session, adapter.origins, adapter.trained)
        self.recorder = Recorder(self._review, self._flush)
        self._donations = donation.Donations()
        self._has_seen_gradient = False
        self._reads_at_once = session.mends_steps or session.alerts.drops_spikes
        if jax.process_count() > 1:  # a call has begun, so asking starts no back end
            session.rank = jax.process_index()

    def before_donation(
        self, program: Program, run: Run, inputs: Sequence[Any], donated: Sequence[bool]
    ) -> Copies | None:
        """Keep the arrays that a call is about to consume. Settling what is pending first frees the last copy."""
        session, recorder, is_wanted = self._session, self.recorder, False
        with session.guard("looking at a donation"):
            consumed = donation.consumed(inputs, donated)
            if is_wanted := recorder.tape.has_gradient or donation.is_worth_copying(program, consumed):
                recorder.cut_before(program, inputs)
        if not is_wanted:
            return None
        recorder.pending.settle(len(recorder.pending))
        self._detector.recovery.undone.clear()
        self._notice(program, inputs)
        with session.guard("copying donated arrays"):
            return self._donations.keep(program, run, inputs, consumed)
        return None

    def on_call(self, program: Program, inputs: Sequence[Any], outputs: Sequence[Any], copies: Copies | None) -> None:
        """Record a call, and settle the checks that are due or cost no wait."""
        pending, due = self.recorder.pending, 0
        with self._session.guard("recording a JAX call"):
            if copies is not None:
                self._donations.note_results(outputs)
            due = self.recorder.record(program, inputs, outputs, copies)
        pending.settle(due)
        self._notice(program, inputs)
        if self._reads_at_once:  # the program must never see the results of a step that is skipped
            self._repeat_if_undone(program, inputs, outputs)
            pending.settle(len(pending))
            self._repeat_if_undone(program, inputs, outputs)
        elif not due and copies is None:  # a stop now would leave the program with no state
            pending.settle_ready()

    def before_read(self, array: Any) -> None:
        with self._detecting():
            if arrays.is_sound([array]):
                return
        self._catch_up()
        with self._detecting():
            self._detector.before_read(array)

    def before_write(self, path: str) -> None:
        self._catch_up()
        with self._detecting():
            self._detector.before_write(path)

    def _catch_up(self) -> None:
        """Check all that has run, before something leaves the process or a non-finite array leaves JAX.

        A step that is spread over many calls may not be over, so its tape is only cut if it holds a non-finite result.
        """
        recorder, tape = self.recorder, self.recorder.tape
        with self._detecting():
            if self._detector.failure or (tape.has_gradient and not arrays.is_sound(tape.unconsumed())):
                recorder.cut()
        recorder.pending.settle(len(recorder.pending))

    def finish(self, crashed: bool) -> None:
        """Check what is left, and decide about a failure that is still open."""
        report, pending = self._session.report, self.recorder.pending
        last = self.recorder.cut(at_end=True)
        while pending and not report.stopped:
            pending.settle(1)
        if last and not self._has_seen_gradient:
            self._session.watching(place_of(last.tape).framework)
        if not report.stopped:
            with self._detecting(), compat.aside():
                self._detector.finish(last, crashed)

    def _review(self, computation: Computation) -> None:
        if not self._has_seen_gradient:
            self._announce(computation.tape)
        with self._detecting():
            self._adapter.saves.hook()
            self._detector.review(computation)

    @contextlib.contextmanager
    def _detecting(self) -> Iterator[None]:
        guard = self._session.guard("checking a JAX step")
        with self._adapter.reviewing, guard, jax.transfer_guard_device_to_host("allow"):
            yield

    def _notice(self, program: Program, inputs: Sequence[Any]) -> None:
        """Tell the detector of a call that is a step, or part of one. After a stop, that call is never checked."""
        if not self._detector.failure:
            return
        try:
            with self._detecting():
                in_step = self.recorder.tape.has_gradient or compat.derivatives(compat.current_source())
                if in_step or plan_program(program):
                    self._detector.before_step(inputs)
        finally:
            if self._session.report.stopped:
                self.recorder.pending.close()
                self.recorder = Recorder(self._review, self._flush)

    def _flush(self) -> None:
        """Queue the check of all that has run, and a decision on it, as an ignored block begins or ends."""

        def decide() -> None:
            with self._detecting():
                self._detector.decide()

        with self._session.guard("recording a JAX call"):
            self.recorder.cut(at_end=True)
        self.recorder.pending.add(PendingCheck(lambda: True, decide))

    def _announce(self, tape: Tape) -> None:
        """Setting up arrays is not yet training, and the program may use JAX for nothing more."""
        self._has_seen_gradient = tape.has_gradient
        if tape.has_gradient:
            self._session.watching(place_of(tape).framework, JAX.policies)
        elif tape.users_programs:
            self._session.watching(place_of(tape).framework)

    def _repeat_if_undone(self, program: Program, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """The call that showed the last step to be over has already read that step's results."""
        undone = self._detector.recovery.undone
        if undone and not undone.isdisjoint(map(id, inputs)):
            with self._session.guard("repeating a call after a skipped step"):
                for array, repeated in zip(outputs, compat.call_again(program, inputs), strict=True):
                    compat.replace_contents(array, arrays.to_numpy(repeated))
        undone.clear()

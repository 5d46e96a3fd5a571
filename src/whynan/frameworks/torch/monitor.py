"""Puts the parts of the adapter together, and passes what the recorder hears on to the checks."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from whynan.frameworks.torch import compat, tensors
from whynan.frameworks.torch.detect.backward_updates import BackwardUpdates
from whynan.frameworks.torch.detect.checks import Checks
from whynan.frameworks.torch.detect.evaluation import Evaluation
from whynan.frameworks.torch.detect.failed_updates import FailedUpdates
from whynan.frameworks.torch.detect.hand_updates import HandUpdates
from whynan.frameworks.torch.detect.losses import Losses
from whynan.frameworks.torch.detect.scaler import Scaling
from whynan.frameworks.torch.detect.steps import Steps
from whynan.frameworks.torch.detect.updates import CAPTURED, Updates
from whynan.frameworks.torch.parallel.collectives import keep_received
from whynan.frameworks.torch.parallel.private import collectives_so_far
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.record.recorder import Recorder, updated_statistics, written_tensors
from whynan.frameworks.torch.record.recorders import Recorders
from whynan.frameworks.torch.record.sites import Site, site_of
from whynan.frameworks.torch.record.tape import Mark, Tape
from whynan.frameworks.torch.record.whole.calls import ModelCalls
from whynan.frameworks.torch.record.whole.tiers import Model
from whynan.frameworks.torch.recover.recovery import Recovery
from whynan.frameworks.torch.tensors import PLAIN, has_graph, is_readable, is_trainable, is_training, norms, tensors_in
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding
from whynan.runtime.session import Session


class Monitor:
    """Each part is given the parts that it needs, and none knows the monitor."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.origins = origins = Origins(session, self._diagnose_quietly)
        self.recorders = Recorders(session, origins, listener=self)
        self.model_calls = ModelCalls(self.recorders, self._release)
        self.recovery = recovery = Recovery(session)
        self.checks = checks = Checks(session, origins)
        self.steps = steps = Steps(session, origins, checks)
        self.failed = failed = FailedUpdates(session, origins, checks, steps, recovery)
        self.evaluation = Evaluation(session, origins, steps)
        self.losses = losses = Losses(checks, failed, self.evaluation)
        self.hand_updates = HandUpdates(session, checks, failed, recovery)
        in_backward = BackwardUpdates(session, checks, failed, recovery)
        self.updates = Updates(session, self.recorders, checks, steps, failed, recovery, losses, in_backward)
        self.scaling = Scaling(self.updates)
        self.go_light: Callable[[], None] | None = None  # until it has been done

    def _diagnose_quietly(self, tape: Tape, mark: Mark) -> Finding:
        recording = self.steps.record(tape, marks=[mark])
        seen = self.steps.describe(recording, "").as_seen()
        return self.session.diagnoser.examine(recording.passive_trace, seen).finding

    def _release(self, model: Model) -> None:
        """The program has let go of a model. Finish its last step, and let go of its weights."""
        recorder = self.recorders.current()
        if self.updates.late.pending and model.calls > 1 and not recorder.paused:
            with recorder.working("checking the last update of a model"):
                self.updates.late.settle_if_sound()
        if recorder.hand_update and model.calls > 1 and model.key in recorder.tape.roots and not recorder.paused:
            with recorder.working("checking the last update of a model"):
                self.hand_updates.end_if_sound(recorder)
        if not model.was_made_for_one_call(site_of(sys._getframe())):
            self.steps.release(model.key)
            self.recorders.release(model.key, is_new=model.calls == 1)

    def enter_model(self, recorder: Recorder, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """An outermost module is about to run."""
        tape = recorder.tape
        if tape.looping_model == id(module) and torch.is_grad_enabled() and self._is_same_pass(recorder):
            tape.model_calls, tape.new_since_model, recorder.failure = tape.model_calls + 1, 0, None
            return
        self.steps.announce()
        recorder.end_setup()
        recorder.attach()
        with recorder.working("recording a model's call"):
            if compat.HAS_CUDA and compat.is_capturing():
                self.session.warn(CAPTURED)
            else:
                self._check_before_model(recorder, module)
            tape = recorder.tape
            model, recorder.failure = self.model_calls.model(module), None
            model.calls += 1
            if tape.roots.get(model.key) is not model.reference:
                tape.roots[model.key] = model.reference
                self.recovery.before_model(module)
                if self.session.rank is not None and not (self.session.steps or tape.collectives_at_start):
                    tape.collectives_at_start = collectives_so_far()
            if tape.batch_size is None and not compat.is_tracing():
                _begin_batch(tape, module, args or kwargs)
            tape.model_calls, tape.new_since_model = tape.model_calls + 1, 0
            tape.looping_model = model.key if tape.model_calls > 2 and is_training(module) else None
            if len(tape.calls) >= tape.check_at and tape.is_full():
                self.tape_is_full(recorder)

    def _is_same_pass(self, recorder: Recorder) -> bool:
        """Whether nothing has happened since a model's last call that could end a step, as in a solver's loop."""
        tape = recorder.tape
        is_due = tape.backwards or self.losses.has_looked or self.updates.late.pending
        return recorder.attached and not is_due and len(tape.calls) < tape.check_at

    def _check_before_model(self, recorder: Recorder, module: torch.nn.Module) -> None:
        """A model's call shows that the last update or batch is over."""
        if self.updates.late.pending:  # an evaluation waits for the device anyway
            self.updates.late.settle(wait=not torch.is_grad_enabled() and not is_training(module))
        if recorder.hand_update:
            self.hand_updates.end(recorder)
        if not isinstance(module, compat.LOSS_MODULE):
            self.losses.join_other_ranks(recorder)
            self.losses.batch_ended(recorder)
            if recorder.tape.model_calls:
                self.evaluation.before_model(recorder, module)
            recorder.tape.trains |= is_training(module)

    def leave_model(self, recorder: Recorder, module: torch.nn.Module, result: Any) -> None:
        """An outermost module has returned."""
        try:
            if not compat.under_functorch():
                recorder.tape.keep_results(result)
        except Exception as error:
            self.session.internal_error("recording a model's call", error)
        if not (is_training(module) and torch.is_grad_enabled()):
            self.evaluation.after_model(recorder, module, result)

    def before_write(self, recorder: Recorder, kind: int, args: Any, kwargs: Any, fresh: bool) -> None:
        if _needs_no_copy(recorder, kind, args, kwargs):
            return
        with recorder.working("recording a write"):
            if compat.is_transforming():
                return
            for target in (updated_statistics if kind & kinds.NORMALIZES else written_tensors)(args, kwargs):
                if fresh and kind & kinds.WRITES and not kind & kinds.OVERWRITES:
                    self.origins.before_write(kind, target)
                base = None if recorder.in_setup else recorder.tape.outside_base(target)
                if base is not None:
                    self._before_write_outside(recorder, kind, target, base, (args[1:], kwargs and [*kwargs.values()]))

    def _before_write_outside(
        self, recorder: Recorder, kind: int, target: torch.Tensor, base: torch.Tensor, operands: tuple[Any, Any]
    ) -> None:
        """`target` is `base` or a view of it, which outlives the step."""
        if is_trainable(base) and recorder.module is None:
            self.hand_updates.before_write(recorder, operands)
        tape = recorder.tape
        if kind & kinds.NORMALIZES:
            tape.statistics.append(target)
        elif not base.requires_grad and is_readable(base):
            self.origins.note_store(tape, base, target, operands[0])
        if recorder.module is not None and target is base and _is_routine(kind, base):
            tape.writes.routine[id(base)] = base
        tape.outside[id(base)] = base
        if kind & kinds.SWAPS_DATA:
            tape.writes.save_data(target)
        else:
            tape.writes.save(target, base)

    def before_assert(self, recorder: Recorder, args: Any, kwargs: Any) -> None:
        """Nothing can be run again once a kernel has asserted, so the arguments that it tests are read first."""
        tested = [*args[:2], *((kwargs or {}).get(name) for name in ("input", "target"))]
        given = [tensor for tensor in tested if is_readable(tensor) and tensors.is_on_gpu(tensor)]
        if not given or compat.is_transforming():
            return
        with recorder.working("checking the arguments of a kernel that asserts"):
            spoiled = [tensor for tensor, norm in zip(given, norms(given), strict=True) if not math.isfinite(norm)]
            if spoiled and not self.session.report.stopped:
                tape, symptom = recorder.tape, "a kernel that rejects NaN and Inf is about to be given one"
                recording = self.steps.record(tape, marks=[("exception", tape.pack(t), None) for t in spoiled])
                self.session.events.death(self.steps.describe(recording, symptom))

    def outside_modules(
        self, recorder: Recorder, func: Any, kind: int, args: Any, kwargs: Any, result: Any, site: Site, fresh: bool
    ) -> None:
        """A call outside any module, during the setup, in a line's first step, or during a hand-written update."""
        made = written_tensors(args, kwargs) if kind & kinds.WRITES else list(tensors_in(result))
        if recorder.hand_update and kind & (kinds.WRITES | kinds.SWAPS_DATA):
            self.hand_updates.after_write(recorder)
        computes_with_weights = torch.is_grad_enabled() and any(map(has_graph, made))
        if computes_with_weights:
            recorder.end_setup()
        if (fresh and made and not kind & kinds.OPAQUE) or (computes_with_weights and recorder.hand_update):
            with recorder.working("checking a line that runs for the first time"):
                if computes_with_weights and recorder.hand_update:
                    self.hand_updates.end(recorder)
                if fresh and not kind & (kinds.OPAQUE | kinds.BACKWARD) and not compat.is_transforming():
                    self.origins.check(func, kind, args, kwargs, made, site)

    def after_call(self, recorder: Recorder, kind: int, args: Any, kwargs: Any, result: Any, site: Site) -> None:
        if kind & kinds.LOSS and getattr(result, "requires_grad", True):
            return  # it is checked once it has been differentiated
        if kind & kinds.BACKWARD:
            self.steps.announce()
        elif kind & kinds.RECEIVES:
            with recorder.working("recording a collective"):
                keep_received(recorder.tape, recorder.module is not None, args, kwargs, site)
                for tensor in tensors_in(args[:1]):
                    self.origins.forget(tensor)
            return
        elif not args or type(args[0]) not in PLAIN:
            return
        with recorder.working("checking a result"):
            if compat.is_transforming():
                return
            if kind & kinds.BACKWARD:
                self.losses.after_backward(recorder, args, kwargs, result)
                self.updates.in_backward.after_backward(recorder)
            elif kind & kinds.ENABLES_GRAD:
                self.hand_updates.after_requires_grad(recorder, args[0])
            elif kind & kinds.LOSS:
                self.evaluation.after_loss(recorder.tape, result, site)
            else:
                self._after_look(recorder, kind, args[0], result, site)

    def _after_look(self, recorder: Recorder, kind: int, tensor: torch.Tensor, result: Any, site: Site) -> None:
        """The program has read the tensor, or has asked whether it is finite."""
        if self.updates.late.pending and kind & kinds.READS_OUT:  # it has just waited for the device
            self.updates.late.settle(wait=False)
        tape, number = recorder.tape, _non_finite_number(tensor, result)
        if number and self.session.is_exempt:  # by the time that it would be reported, the exempt code has ended
            return
        is_loss = tensor.numel() == 1 and has_graph(tensor)
        if kind & kinds.TESTS:
            tape.last_test = len(tape.calls), tape.calls[-1], result
        if (kind & kinds.TESTS or number) and (is_loss or tape.backwards):
            tape.pin_models()  # a function that gives up on its loss returns, and frees its model
        if is_loss:
            self.losses.after_look(recorder, tensor, site)
        elif kind & kinds.SHARES_MEMORY:
            tape.forget_if_blank(tensor)
        elif number and not recorder.in_setup:
            self.evaluation.after_read(tape, tensor, number, site)

    def tape_is_full(self, recorder: Recorder) -> None:
        with recorder.working("checking a long step"):
            try:
                self.losses.check_pending(recorder)
            finally:
                recorder.cut(keep=recorder.tape.is_loop())
                if torch.utils.data.get_worker_info() is not None:
                    self.recorders.stand_down()

    def cannot_record(self) -> None:
        """Recording has failed inside whynan. The updates can be watched without it."""
        if self.go_light:
            self.go_light()
            self.session.warn("from here on no op is recorded, as under --light. The updates are still checked")

    def finish(self, error: BaseException | None) -> None:
        """Make the checks that are still due when the program ends."""
        recorder, report = self.recorders.current(), self.session.report
        recorder.detach()
        recorder.paused = True
        self.updates.late.settle(wait=True)
        if error is not None and not report.stopped and not self.scaling.explains(error):
            self._explain(recorder, error)
        if not report.stopped:
            self.updates.resolve_doubt(recorder)
        if not report.stopped and (error is None or isinstance(error, SystemExit)):
            self.hand_updates.finish(recorder)
        if not report.stopped:
            self.losses.batch_ended(recorder)
            self.losses.check_pending(recorder)
            self.evaluation.check_last_test(recorder.tape)
            self.evaluation.check_leftovers(recorder.tape)
        if self.session.checker and recorder.tape.calls and not self.session.steps:
            from whynan.frameworks.torch.replay.changed import changed, first_results

            self.steps.announce()
            self.session.checker.fallback = lambda: first_results(self.steps.record(recorder.tape).failure), changed

    def _explain(self, recorder: Recorder, error: BaseException) -> None:
        """Report the error that the program ends on, if a replay shows a non-finite value behind it."""
        from whynan.frameworks.torch.detect.crashes import has_live_value, symptoms_behind

        def if_born_here(diagnosis: Diagnosis) -> Diagnosis | None:
            if diagnosis.born is None:
                return None
            self.steps.announce()
            diagnosis.finding.notes.append("the error above is only where the value was noticed.")
            return diagnosis

        symptom = f"the program ended on {type(error).__name__}"
        if self.steps.is_light and has_live_value(error):
            recording = self.steps.record(recorder.tape)
            self.session.events.death(self.steps.describe(recording, f"{symptom} while a value was not finite"))
        elif symptoms := symptoms_behind(recorder, error):
            recording = self.steps.record(recorder.tape, **symptoms)
            self.session.events.death(self.steps.describe(recording, symptom, refine=if_born_here))


def _begin_batch(tape: Tape, module: torch.nn.Module, given: Any) -> None:
    """Note the size of the batch, and copy the buffers that the last step wrote as a routine."""
    with compat.functions_unhooked():
        tape.batch_size = next((tensor.size(0) for tensor in tensors_in(given) if tensor.dim()), 0)
        routine = tape.previous and tape.previous.writes.routine
        if routine and is_training(module) and not compat.is_transforming():
            tape.writes.save_ahead(list(routine.values()))


def _needs_no_copy(recorder: Recorder, kind: int, args: Any, kwargs: Any) -> bool:
    """Whether a write is one of the frequent ones inside a model, which have been seen to already."""
    tape = recorder.tape
    if kind & kinds.NORMALIZES:
        statistics = updated_statistics(args, kwargs)
        if was_saved := tape.writes.was_saved_ahead(statistics):
            tape.statistics += statistics
        return was_saved
    if recorder.module is None or not kind & kinds.WRITES or not args:
        return False
    if _is_activation(tape, args[0]) and not (kwargs and "out" in kwargs):
        return True  # as in an in-place ReLU
    return (
        not kwargs and tape.writes.was_saved_ahead(args[:1]) and not args[0].is_floating_point()
    )  # a count of batches


def _non_finite_number(tensor: torch.Tensor, result: Any) -> float | None:
    """What the program has read or formatted, if that is one number and it is not finite."""
    if type(result) is str and "n" in result and is_readable(tensor) and tensor.numel() == 1:
        result = tensor.item()
    return result if type(result) is float and not math.isfinite(result) else None


def _is_routine(kind: int, target: torch.Tensor) -> bool:
    is_counter = target.dtype == torch.int64 and not target.dim()
    return type(target) is torch.Tensor and (is_counter or bool(kind & kinds.NORMALIZES))


def _is_activation(tape: Tape, target: object) -> bool:
    if not isinstance(target, torch.Tensor):
        return False
    return has_graph(target) if torch.is_grad_enabled() else tape.outside_base(target) is None

"""Records one thread's eager ops and `tf.function` calls, and tells where its steps begin and end.

Nothing marks the end of a hand-written update, so a sound one is counted when the next step begins. But each write of
an update is measured at once. A run is thus stopped at the write that spoils a weight, before a checkpoint can hold it.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from whynan.frameworks.keras import compat as keras_compat
from whynan.frameworks.tensorflow import compat, kernels, recover
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.detect import evaluation
from whynan.frameworks.tensorflow.detect.crashes import Crashes
from whynan.frameworks.tensorflow.detect.evaluation import Result
from whynan.frameworks.tensorflow.detect.steps import Confirm
from whynan.frameworks.tensorflow.detect.updates import Updates, Writes
from whynan.frameworks.tensorflow.record import gradients, graphs, kinds, scaling, sites
from whynan.frameworks.tensorflow.record.earlier import EarlierValues
from whynan.frameworks.tensorflow.record.recording import EagerCall
from whynan.frameworks.tensorflow.record.sites import OpSite
from whynan.frameworks.tensorflow.record.variables import EagerVariables, Variable
from whynan.frameworks.tensorflow.record.window import Window
from whynan.frameworks.tensorflow.replay.trace import TensorFlowTrace
from whynan.model.finding import Finding
from whynan.model.step import Action
from whynan.runtime.pending import CheckQueue

_NOWHERE = OpSite()  # a read is never blamed, and finding its line is most of what recording costs


class Descendants(set[int]):
    """The identities of some eager tensors, and of all that is computed from them."""

    def include(self, tensors: Iterable[Tensor]) -> None:
        self.update(map(compat.identity, tensors))

    def follow(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> bool:
        """Include the outputs of a call if one of its inputs is included. Returns whether one is."""
        if not self or self.isdisjoint(map(compat.identity, inputs)):
            return False
        self.include(outputs)
        return True


class Recorder:
    def __init__(self, updates: Updates, crashes: Crashes, variables: EagerVariables) -> None:
        self.updates, self.steps, self.session = updates, updates.steps, updates.session
        self.crashes, self.variables = crashes, variables
        self.window = Window()
        self.earlier = EarlierValues()
        self.has_gradients = False  # they were computed, and the step is not over
        self.failed = Descendants()  # of the step's loss and gradients, if it failed
        self.queue = CheckQueue(flush=self._flush)
        self._reported = Descendants()  # of the results that were not finite, so that each is reported once
        self._update: OpSite | None = None  # the latest write of an update that has not been reviewed
        self._optimizer: Any = None  # a weak reference
        self._sums: deque[tuple[Tensor, OpSite]] = deque(maxlen=16)  # under a tape that has given no gradient yet
        self._wrote_buffers = False
        self._wrote_failed = False  # one of `failed` went into a variable
        self._wrote_non_finite = False  # the open update did
        self._action: Action | None = None  # what was done about the step, if it was reported before its last write
        self._origin: Finding | None = None  # its finding, if the remaining writes are let through

    def on_op(
        self, op_type: str | bytes, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Sequence[Tensor]:
        """TensorFlow calls it after each op."""
        op_type = op_type if isinstance(op_type, str) else op_type.decode()
        if graph is None and (kind := kinds.kind_of(op_type)) and not self.session.busy:
            try:
                self._record(kind, op_type, inputs, attrs or (), outputs or ())
            except Exception:
                with self.session.guard("recording an op"):
                    raise
        return list(outputs or ())  # in a graph this becomes the op's result, which callers take for a list

    def _record(self, kind: str, op_type: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        window, taping = self.window, compat.tape_is_recording()
        site = _NOWHERE if op_type == "ReadVariableOp" else sites.here(not taping and not self.has_gradients)
        variables = self._variables_of(op_type, inputs, attrs, outputs, site) if kind in ("read", "write") else []
        if variables is None:
            return
        if any(isinstance(value, list) for value in attrs):
            # A Keras layer's own list would keep the layer alive.
            attrs = tuple(list(value) if isinstance(value, list) else value for value in attrs)
        operands = [*variables, *window.inputs(inputs[len(variables) :])]
        kept = outputs if kind == "keep" else None
        window.add(EagerCall(op_type, attrs, operands, window.outputs(outputs), site, kept))
        has_failed = self.failed.follow(inputs, outputs)
        if kind == "write":
            with self.session.guard("checking a write to a variable"):
                self._wrote(op_type, variables, inputs, site, has_failed)
        elif outputs and not has_failed and not self._reported.follow(inputs, outputs):
            self._computed(op_type, outputs[0], site, taping)
        if kind != "read" and window.is_long:
            self.trim(taping or site.backward or site.owner is not None)

    def _variables_of(self, op_type: str, inputs: Any, attrs: Any, outputs: Any, site: OpSite) -> list[Variable] | None:
        """The variables that an op reads or writes. None if the op is not to be recorded."""
        dtype = dict(zip(attrs[::2], attrs[1::2], strict=True)).get("dtype")
        variables: list[Any] = [self.variables.behind(item, dtype) for item in inputs if item.dtype.name == "resource"]
        if None in variables:
            return None
        if op_type in graphs.STORES and site.preparing and variables[0].role == "buffer":
            variables[0].value = None  # a copy of a replay buffer for each of its rows would cost too much
            return None
        if op_type == "ReadVariableOp" and not callable(variables[0].value):
            variables[0].value = outputs[0]
        return variables

    def _computed(self, op_type: str, result: Tensor, site: OpSite, taping: bool) -> None:
        """Look at a result that may be prepared data, a loss that will not be differentiated, or a score."""
        if site.preparing and not self.session.steps and site.owner is None:
            self.steps.pipelines.on_prepared(result, self.window)
        if op_type not in ("Mean", "Sum") or site.backward or compat.shape(result):
            return
        if taping and not self.has_gradients:
            self._sums.append((result, site))
        elif not taping and site.owner is None and self.updates.has_seen_gradients and not kernels.is_finite(result):
            with self.session.guard("checking a result"):
                self.review_results([Result(result, None, result)], TensorFlowTrace.reads_weights)

    def review_results(self, results: Iterable[Result], confirm: Confirm | None = None) -> None:
        """Check the eager results of an evaluation. Each one's key is its tensor."""
        self.settle()
        new = [result for result in results if compat.identity(result.key) not in self._reported]
        window = self.window
        if failed := evaluation.review(self.steps, new, lambda r: window.recording_of(r.checked_as, [r.key]), confirm):
            self._reported.include([failed.key])

    def _wrote(self, op_type: str, variables: list[Variable], inputs: Any, site: OpSite, has_failed: bool) -> None:
        """Note the new values, and review the update at once if it has written a weight and is not finite."""
        by_optimizer = "Apply" in op_type or site.by_optimizer
        by_optimizer |= site.library is not None and keras_compat.keeps_counts(site.library.code)
        assigned = inputs[1] if op_type == "AssignVariableOp" else None
        updated = [v for v in variables if self._note_write(v, assigned, site, by_optimizer, has_failed)]
        if self._action or not (updated or self.has_gradients):
            return
        self.window.cut()
        if updated:
            self._update = site
            if site.owner and site.by_optimizer:
                self._optimizer = site.owner.live
        if self._wrote_non_finite and self.has_gradients and any(variable.role == "weight" for variable in updated):
            computed = self.window.computed()
            self._action = self._review_update(site)
            if self._action is Action.SKIP:
                self.failed |= computed
            self._origin = updated[0].origin
        self._end_endless_step()

    def _note_write(
        self, variable: Variable, assigned: Tensor | None, site: OpSite, by_optimizer: bool, has_failed: bool
    ) -> bool:
        """Keep the value that a write replaced, or put it back in a skipped step. Returns whether it is an update."""
        before, is_assigned = variable.value, assigned is not None
        variable.value = assigned if is_assigned else variable.read()
        if by_optimizer and variable.role == "buffer":
            variable.role = "state"
        if before is None and is_assigned:  # it is being created
            self.window.wrote(variable, variable.value)
            variable.set_at = site
            return False
        is_update = by_optimizer or (self.has_gradients and variable.role == "weight")
        if self._action and (by_optimizer or has_failed or variable.role == "weight"):
            if self._action is Action.SKIP and (by_optimizer or has_failed):
                variable.restore(kernels.known(before))
            variable.origin = variable.origin or self._origin
            return False
        self.window.wrote(variable, before)
        self._note_contents(variable, before, is_update, has_failed)
        if is_assigned and not is_update and not compat.tape_is_recording():
            variable.set_at, variable.origin = site, None
        return is_update

    def _note_contents(self, variable: Variable, before: Any, is_update: bool, has_failed: bool) -> None:
        self._wrote_buffers |= variable.role == "buffer"
        self._wrote_failed |= has_failed and bool(compat.shape(variable.value) or variable.role == "weight")
        if is_update and variable.floating and not math.isfinite(variable.norm()):
            self._wrote_non_finite |= bool(self.failed) or variable.spoiled_since(before)

    def _end_endless_step(self) -> None:
        """End a step that writes its variables round after round with no new tape, as nothing else would."""
        if self.window.is_repeating and not compat.tape_is_recording():
            self.begin_step()

    def on_gradients(self, losses: list[Tensor], pairs: list[tuple[Any, Tensor]]) -> None:
        """Check what an eager tape gave: the losses, and each variable with its gradient."""
        self._sums.clear()
        if not pairs:
            return
        self.steps.start()
        with self.session.guard("checking the gradients"):
            self.updates.has_seen_gradients = self.has_gradients = True
            window, named = self.window, []
            for owner, gradient in pairs:
                name = gradients.name_of(owner)
                if variable := self.variables.of(owner):
                    variable.role, variable.name = "weight", name
                if isinstance(gradient, compat.EagerTensor):
                    named.append((gradient, name))
            norm = math.hypot(*(kernels.norm(gradient) for gradient, _ in named))
            is_finite = math.isfinite(norm)
            scale = None if is_finite else scaling.scale_of(losses, window.records)
            if scale:  # the scale alone may overflow a float16 loss
                losses = [loss for loss in losses if loss.dtype.size > 2 or kernels.has_nan(loss)]
            window.mark("gradient", named)
            window.mark("loss", [(loss, None) for loss in losses])
            if self.updates.differentiated(losses, window.recording, is_finite=is_finite, norm=norm, loss_scale=scale):
                self.failed.include([*losses, *(gradient for gradient, _ in named)])

    def begin_step(self) -> None:
        """Note that a tape starts, or that a function which differentiates is called."""
        self.end_step()
        window = self.window
        if self._action or (self.failed and window.is_very_long):
            self.failed.clear()
            window.clear()
        elif not self.failed and (self.has_gradients or window.is_long):
            window.shorten()  # what a failed step made is kept, since it may be added to the next one's gradients
        self._action, self.has_gradients, self._wrote_failed = None, False, False
        self._reported.clear()
        window.begin_step(window.position)

    def end_step(self) -> None:
        """Make all the checks that are still open."""
        if self._sums:
            self._review_unused_loss()
        self.settle()
        self._review_buffers()
        self.updates.end_step()

    def _flush(self) -> None:
        """Check every variable that has been written, and leave the step open."""
        with self.session.guard("checking the new weights"):
            if self._sums and self.session.is_exempt:  # they would be judged after the ignored block
                self._sums.clear()
            self.settle()
            self._review_buffers()

    def _review_unused_loss(self) -> None:
        """Take a number that a tape recorded and never differentiated for its loss, a non-finite one first."""
        loss, site = min(reversed(self._sums), key=lambda entry: kernels.is_finite(entry[0]))
        self._sums.clear()
        recording = functools.partial(self.window.recording_of, "loss", [loss])
        self.updates.differentiated([loss], recording, location=site.location)

    def settle(self) -> None:
        """Review an update that is still open."""
        if self._update is not None:
            self._review_update(self._update)
            self.has_gradients = False

    def _writes(self, before: dict[Variable, Any]) -> Writes:
        norms = {variable: variable.norm() for variable in before if variable.floating}
        return Writes(self.window.recording, before, norms, uses_gradients=self._wrote_failed)

    def _review_update(self, site: OpSite) -> Action | None:
        window, self._update, self._wrote_non_finite = self.window, None, False
        writes = self._writes(window.before(window.start, window.last_cut))
        writes.is_update, writes.location = bool(writes.weights), site.location
        writes.learning_rate = self.variables.learning_rate(self._optimizer and self._optimizer())
        try:
            return self.updates.review(writes)
        finally:
            self._end_update(writes.is_update)

    def _end_update(self, moved_weights: bool) -> None:
        self.window.forget_before_cut()
        self.window.begin_step(self.window.last_cut)
        if moved_weights:
            self.failed.clear()

    def _review_buffers(self) -> None:
        """Review those that were written apart from any update, as moving statistics and accumulators are."""
        if self._wrote_buffers and not self._action:
            self._wrote_buffers = False
            before = self.window.before(self.window.start)
            self.updates.review(self._writes({v: value for v, value in before.items() if v.role == "buffer"}))

    def review_call(self, writes: Writes, outputs: Sequence[Tensor], has_failed: bool) -> None:
        """Review the writes of a function that has just been added to the window."""
        if self._action is Action.SKIP and has_failed:
            recover.undo(writes.before)
            return
        try:
            if self.updates.review(writes) is Action.SKIP and not writes.is_update:
                self.failed.include(outputs)
                self._action = Action.SKIP
        finally:
            if writes.is_update or self.has_gradients:
                self.window.cut()
            if writes.is_update:
                self.has_gradients = False
                self._end_update(moved_weights=True)
        self._end_endless_step()

    def trim(self, in_step: bool) -> None:
        """Keep only the latest calls of a long stretch outside any step, such as an evaluation."""
        if not in_step and self.window.is_very_long:
            self.failed.clear()
        if in_step or self.failed:
            self.window.give_up_if_endless()
            return
        self._flush()
        self._reported.clear()
        self.window.shorten()

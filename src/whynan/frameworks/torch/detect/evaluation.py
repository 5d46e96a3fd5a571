"""Non-finite values from which no update follows: a model's output, a loss, a number that the program reads."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.detect.checks import LOSS
from whynan.frameworks.torch.detect.steps import Steps
from whynan.frameworks.torch.parallel.collectives import is_anothers_value
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.sites import Site, locations
from whynan.frameworks.torch.record.tape import Call, Made, Mark, Tape, leaves
from whynan.frameworks.torch.tensors import has_nan, has_weights, is_finite, is_readable, is_training, norms, tensors_in
from whynan.runtime.session import Session

_MAX_OUTPUTS = 4  # the rest are hidden states and caches
_LAST_CALLS = 24
_RESULT = "a result is not finite"


class Evaluation:
    """It reports at most one value a batch, the first that it sees."""

    def __init__(self, session: Session, origins: Origins, steps: Steps) -> None:
        self._session, self._origins, self._steps = session, origins, steps

    def before_model(self, recorder: Recorder, module: torch.nn.Module) -> None:
        """With no updates to mark the steps, each call of the model begins one."""
        tape = recorder.tape
        if not tape.model_calls or tape.backwards or (torch.is_grad_enabled() and is_training(module)):
            return
        with compat.functions_unhooked():
            if not tape.awaits_backward():
                if tape.stored and all(contents.is_cpu for _, contents in tape.stored):  # elsewhere it is a wait
                    self._origins.explain_stores(tape, norms([contents for _, contents in tape.stored]))
                self.check_leftovers(tape)
                recorder.cut()

    def check_leftovers(self, tape: Tape) -> None:
        """Check the numbers that outlive the batch. A loss may be kept as a tensor, and be read only much later."""
        if tape.is_reported or compat.is_transforming():
            return
        alive: list[Any] = [
            (call.outputs(), call.site) for call in tape.calls if call.module is None and type(call.outputs) is Made
        ]
        leftovers = [(t, site) for t, site in alive if t is not None and is_readable(t) and t.numel() == 1]
        for (tensor, site), norm in zip(leftovers, norms([tensor for tensor, _ in leftovers]), strict=True):
            if not math.isfinite(norm) and not tensor.is_complex():
                self.after_read(tape, tensor, tensor.item(), site, must_be_of_model=True)

    def check_last_test(self, tape: Tape) -> None:
        """The program has ended. Its last act may have been to ask whether a tensor is finite, and to find it not."""
        if tape.last_test is None or len(tape.calls) - tape.last_test[0] > _LAST_CALLS:
            return
        _, test, answer = tape.last_test
        found = not answer.all() if test.name == "isfinite" else answer.any()
        if found and tape.calls_behind(test.args[0]):  # it was computed, unlike a table with gaps
            self.report_result(tape, test.args[0], test.site)

    def after_model(self, recorder: Recorder, module: torch.nn.Module, result: Any) -> None:
        """Only NaN counts in an output, as masked logits hold -inf."""
        with recorder.working("checking the model's output"):
            tape = recorder.tape
            if compat.is_transforming() or tape.is_reported:
                return
            with compat.functions_unhooked():
                if type(result) is torch.Tensor and is_finite(result):
                    return
                outputs = list(itertools.islice(filter(is_readable, tensors_in(result)), _MAX_OUTPUTS))
                suspects = [t for t, norm in zip(outputs, norms(outputs), strict=True) if not math.isfinite(norm)]
            marks: list[Mark] = [("output", tape.pack(tensor), None) for tensor in suspects if has_nan(tensor)]
            if marks and has_weights(module):
                self.report(tape, marks, "the model's output holds NaN", None)

    def after_loss(self, tape: Tape, loss: Any, site: Site) -> None:
        """A loss function has given a result that has no graph."""
        if is_readable(loss) and loss.numel() == 1 and not tape.backwards and not is_finite(loss):
            self.report(tape, [("loss", tape.pack(loss), None)], LOSS, site)

    def after_read(
        self, tape: Tape, tensor: torch.Tensor, number: float, site: Site, *, must_be_of_model: bool = False
    ) -> None:
        """The tensor's one element is a `number` that is not finite.

        -inf is the logarithm of an impossible event, and a best score starts at +inf. So an infinity only counts if it
        is positive and a model has had a part in it.
        """
        packed = tape.pack(tensor)
        if tape.backwards or tape.is_reported or packed is tensor or number == -math.inf:
            return
        if (must_be_of_model or number == math.inf) and not any(map(_uses_weights, tape.calls_behind(packed))):
            return
        self.report_result(tape, packed, site)

    def report_result(self, tape: Tape, packed: Any, site: Site) -> None:
        """Report a number of which whynan cannot tell whether it is a loss or a metric."""
        self.report(tape, [("loss", packed, "a result")], _RESULT, site)

    def report(self, tape: Tape, marks: list[Mark], symptom: str, site: Site | None) -> None:
        if tape.is_reported or self._session.is_exempt:
            return
        self._steps.mark_reported(tape)
        if not self._is_carried_over(tape, marks[0][1]):
            step = self._steps.describe(self._steps.record(tape, marks=marks), symptom, location=locations(site)[0])
            self._session.events.value_read(step)

    def _is_carried_over(self, tape: Tape, packed: Any) -> bool:
        """Whether the value is owed to an earlier batch or to another rank, as a total is. That is no bad data."""
        behind = tape.calls_behind(packed)
        read = [leaf for call in behind for leaf in leaves([call.args, call.kwargs])]
        with compat.functions_unhooked():
            if any(map(is_anothers_value, behind)) and not any(map(_uses_weights, behind)):
                return True
            for tensor in (leaf for leaf in read if type(leaf) is torch.Tensor and is_readable(leaf)):
                if self._origins.was_reported(tensor) or (not tensor.dim() and has_nan(tensor)):
                    return True
        return False


def _uses_weights(call: Call) -> bool:
    arguments = leaves([call.args, call.kwargs])
    return bool(call.kind & kinds.OPAQUE) or any(type(leaf) is torch.nn.Parameter for leaf in arguments)

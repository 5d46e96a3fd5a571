"""Reads a step's check late, so that the host does not wait for a GPU. The device holds a bad update back itself."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from whynan.frameworks.torch import compat, tensors
from whynan.frameworks.torch.detect.checks import Check, Checks, Reading
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.runtime.pending import CheckQueue, PendingCheck
from whynan.runtime.session import Session

_CAN_SKIP = (torch.optim.Adam, torch.optim.AdamW)  # when fused, by the flag that a GradScaler would set


class _Transfer:
    """Numbers on their way to the host."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values, self._arrived = values, None
        if values.is_cuda:
            self._values = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(values.device))

    def has_arrived(self) -> bool:
        return self._arrived is not None and self._arrived.query()

    def read(self) -> list[float]:
        if self._arrived is not None:
            self._arrived.synchronize()
        with compat.functions_unhooked():
            return self._values.tolist()


class LateChecks:
    """At most one is pending, and it is settled before the next update. `conclude` is then given the check."""

    def __init__(self, session: Session, checks: Checks, conclude: Callable[[Recorder, Optimizer, Check], None]):
        self._session, self._checks, self._conclude = session, checks, conclude
        self._queue, self._thread = CheckQueue(), threading.get_ident()
        self._flagged: Optimizer | None = None
        self.pending: _Transfer | None = None

    def can_read_late(self, recorder: Recorder, optimizer: Optimizer, weights: list[torch.Tensor]) -> bool:
        """Only where a bad step changes nothing that lasts but the weights, and where the answer to one is to stop."""
        session, tape = self._session, recorder.tape
        return (
            type(optimizer) in _CAN_SKIP
            and bool(weights)
            and all(map(tensors.is_on_gpu, weights))  # for a weight on the CPU, the flag would be read as it travels
            and all(group.get("fused") for group in optimizer.param_groups)
            and not hasattr(optimizer, "found_inf")
            and session.may_check_late
            and not (tape.statistics or recorder.sample or recorder.is_inside_call)
            and self._checks.is_routine(optimizer, weights)
            and threading.get_ident() == self._thread
            and not session.is_exempt
        )

    def begin(self, recorder: Recorder, optimizer: Optimizer, weights: list[torch.Tensor]) -> None:
        reading = self._checks.prepare(copy.copy(recorder.tape), optimizer, weights)
        with torch.no_grad():
            read = reading.tensors or weights[:1]
            values = tensors.without_overflow(tensors.stacked_norms(read, reading.scalars), read)
            flag = values[reading.gradients].isfinite().all().logical_not().float()
            transfer = _Transfer(values)
        reading.check.is_late = True
        reading.let_go()  # or the gradients would outlive `zero_grad`
        self._queue.add(
            PendingCheck(transfer.has_arrived, lambda: self._settle(recorder, optimizer, reading, transfer))
        )
        self.pending, self._flagged, optimizer.found_inf = transfer, optimizer, flag

    def update_ended(self) -> None:
        if self._flagged is not None:
            vars(self._flagged).pop("found_inf", None)
            self._flagged = None

    def settle(self, *, wait: bool) -> None:
        if threading.get_ident() != self._thread:
            return
        if wait:
            self._queue.settle_all()
        else:
            self._queue.settle_ready()

    def settle_if_sound(self) -> None:
        """For where a stop cannot be raised."""
        if self.pending and math.isfinite(sum(self.pending.read())):
            self.settle(wait=True)

    def _settle(self, recorder: Recorder, optimizer: Optimizer, reading: Reading, transfer: _Transfer) -> None:
        self.pending = None
        self.update_ended()  # in case the update raised
        tape, later = reading.check.tape, recorder.tape
        if later.writes is not tape.writes:  # what the program has written since must be taken back too
            tape.writes.undo += later.writes.undo
            tape.writes.swaps += later.writes.swaps
        with recorder.working("checking the step"):
            self._conclude(recorder, optimizer, self._checks.complete(reading, transfer.read()))
        later.step = self._session.steps

    def close(self) -> None:
        self.update_ended()
        self._queue.close()

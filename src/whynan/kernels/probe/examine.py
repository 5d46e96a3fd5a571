"""Apply the rule to one job, and work each loss up into a fault."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from whynan.kernels.backend import UPSTREAM, Backend
from whynan.kernels.probe import boundary
from whynan.kernels.probe.experiment import Experiment, Unsupported
from whynan.kernels.probe.plan import Job
from whynan.kernels.probe.results import Fault, Remark
from whynan.kernels.probe.rule import LostNan, Planted, find_loss


@dataclass
class Examiner:
    """`proceed` is called before each experiment of a boundary search, and says whether there is time for it."""

    framework: str
    backend: Backend
    plant: Sequence[Planted]
    proceed: Callable[[], bool]
    _found: set[tuple[str, str, str, str]] = field(default_factory=set)
    _documented: set[str] = field(default_factory=set)

    def remember(self, fault: Fault) -> None:
        """A fault is reported once, in the plainest execution and layout that shows it."""
        self._found.add((fault.call, fault.dtype, fault.direction, fault.planted))

    def examine(self, job: Job) -> Fault | Remark | None:
        """A kernel that loses NaN is not asked about Inf: that would be the same fault twice."""
        kernel, setting = job.kernel, job.setting

        def found(direction: str, planted: str) -> bool:
            return (kernel.call, setting.dtype, direction, planted) in self._found

        if found(setting.direction, "NaN") or kernel.op in self._documented:
            return None
        experiment = Experiment(self.backend, kernel, setting, job.sizes)
        for planted in self.plant:
            operands = [UPSTREAM, *kernel.floats] if setting.direction == "backward" else kernel.floats
            loss = None if found(setting.direction, planted) else find_loss(experiment, planted, operands)
            if loss and loss.operand != UPSTREAM and found("forward", planted):
                continue  # what the forward pass has lost is missing from the gradient too
            if loss and kernel.documented:
                self._documented.add(kernel.op)
                return Remark(self.framework, kernel.op, kernel.documented)
            if loss:
                fault = self._work_up(experiment, planted, loss)
                self.remember(fault)
                return fault
        return None

    def _work_up(self, experiment: Experiment, planted: Planted, loss: LostNan) -> Fault:
        """Find the sizes at which the kernel loses the value, and write its reproducer."""
        setting = experiment.setting
        ladder = boundary.SPARSE if setting.execution in self.backend.compiling else boundary.DENSE
        axes = {
            axis: boundary.search(
                functools.partial(self._is_faulty, experiment, planted, loss.operand, axis), size, ladder
            )
            for axis, size in experiment.sizes.items()
        }
        remark = f"{loss.got:.6g}, and should be {'NaN' if planted == 'NaN' else 'non-finite'}"
        return Fault(
            self.framework,
            experiment.kernel.op,
            got=loss.got,
            boundary=boundary.describe(axes),
            reproducer=experiment.script(loss.operand, loss.index, loss.planted, loss.position, remark),
            call=experiment.kernel.call,
            planted=planted,
            operand=loss.operand,
            sizes=experiment.sizes,
            **vars(setting),
        )

    def _is_faulty(self, found: Experiment, planted: Planted, operand: str, axis: str, size: int) -> bool | None:
        if not self.proceed():
            return None
        try:
            experiment = Experiment(self.backend, found.kernel, found.setting, found.sizes | {axis: size})
        except Unsupported:
            return None
        return find_loss(experiment, planted, [operand]) is not None if experiment.baseline.size else None

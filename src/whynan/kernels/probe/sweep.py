"""Sweep each framework in a worker, start a new one after a crash, and confirm what was found in a fresh process."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from whynan.kernels.probe.child import START_UP_S, Child, Died, Hung, Overran
from whynan.kernels.probe.experiment import Unsupported
from whynan.kernels.probe.plan import FRAMEWORKS, Job, NoSuchOp, Request
from whynan.kernels.probe.results import Crash, Fault, Remark, Results, Sweep
from whynan.kernels.probe.worker import Order, Worker
from whynan.model.errors import InputError
from whynan.ops import known_faults

_COMPILING = 4  # times the patience
_OVERRUN_S = 10.0

Progress = Callable[[str, str, int, int], None]  # the framework, what it is at, how many are done, and of how many


def probe(frameworks: Sequence[str], request: Request, progress: Progress = lambda *_: None) -> Results:
    """Probe `frameworks`. With none named, probe each installed one that has the device and the ops."""
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    if missing := [name for name in frameworks if name not in installed]:
        raise InputError(f"cannot probe {missing[0]}: it is not installed for this Python")
    if not installed:
        raise InputError(f"there is nothing to probe: this Python has none of {', '.join(FRAMEWORKS)}")
    results, refusals = Results(), []
    for name in dict.fromkeys(frameworks or installed):
        try:
            with tempfile.TemporaryDirectory() as folder:
                _Sweeper(name, request, results, progress, Path(folder, "log")).run()
        except InputError as error:
            refusals.append(f"{name}: {error}")
            if not isinstance(error, NoSuchOp) or frameworks:
                results.sweeps.append(Sweep(name, error=str(error)))
    if all(sweep.error for sweep in results.sweeps):
        raise InputError("\n        ".join(refusals))
    return results


class _Sweeper:
    """Probes one framework through its workers, and adds what they find to the results."""

    def __init__(self, framework: str, request: Request, results: Results, progress: Progress, log: Path) -> None:
        self.framework, self.results, self.progress = framework, results, progress
        self.order = Order(framework, request, time.time() + (math.inf if request.budget is None else request.budget))
        self.child = Child(self.order, log)
        self.crashed: set[tuple[str, str]] = set()  # an op is not tried again in a direction where it crashed
        self.ran: set[str] = set()
        self.refused: dict[str, str] = {}
        self.executions: dict[str, str | None] = {}  # why each has not worked, or None once it has

    def run(self) -> None:
        began = time.monotonic()
        self.progress(self.framework, "starting", 0, 1)
        try:
            sweep, jobs = self.child.call(Worker.prepare, patience=START_UP_S)
            self._sweep(sweep, jobs)
            self.child.end()  # the reproducers must show their faults in a fresh process
            self._confirm()
        except Died as death:
            raise InputError(f"could not be started; it {death}") from None
        finally:
            self.child.end()
        never_ran = sorted(self.refused.keys() - self.ran - {op for op, _ in self.crashed})
        self.results.skipped += [Remark(self.framework, op, self.refused[op]) for op in never_ran]
        sweep.notes += self._known_faults(sweep.versions)
        sweep.notes += [f"Nothing could be run as {name}: {why}" for name, why in self.executions.items() if why]
        sweep.ops, sweep.seconds = len(self.ran), round(time.monotonic() - began, 1)
        self.results.sweeps.append(sweep)

    def _sweep(self, sweep: Sweep, jobs: list[Job]) -> None:
        """Do the jobs in order, as far as there is time."""
        sweep.not_reached = len(jobs)
        with contextlib.suppress(Overran):
            for number, job in enumerate(jobs):
                if time.time() >= self.order.deadline:
                    break
                self.progress(self.framework, f"{job.kernel.op} {job.setting.dtype}", number, len(jobs))
                if (job.kernel.op, job.setting.direction) not in self.crashed:
                    self._examine(sweep, job)
                sweep.not_reached -= 1

    def _examine(self, sweep: Sweep, job: Job) -> None:
        op, setting = job.kernel.op, job.setting
        patience = self._patience(setting.execution)
        try:
            found = self.child.call(Worker.examine, job, patience=patience, cut_off=self.order.deadline + _OVERRUN_S)
        except Unsupported as error:
            sweep.unsupported += 1
            self.refused.setdefault(op, str(error))
            self.executions.setdefault(setting.execution, str(error))
        except Died as death:
            crash = Crash(
                self.framework, op, setting.dtype, job.kernel.call, setting.direction, setting.execution, str(death)
            )
            if not isinstance(death, Hung):  # that would double the wait
                crash.reproducer = self._isolate(job, patience)
            self.crashed.add((op, setting.direction))
            self.results.crashes.append(crash)
        else:
            sweep.trials += 1
            self.ran.add(op)
            self.executions[setting.execution] = None
            if isinstance(found, Fault):
                self.order.faults.append(found)
            elif found and found not in self.results.documented:
                self.results.documented.append(found)

    def _patience(self, execution: str) -> float:
        return self.order.request.timeout * (1 if execution == "eager" else _COMPILING)

    def _isolate(self, job: Job, patience: float) -> str | None:
        """The first of a job's programs that crashes a worker too."""
        script = None
        try:
            for script in self.child.call(Worker.scripts, job, patience=patience):
                self.child.call(Worker.run, script, patience=patience)
        except (Died, Unsupported):
            return script
        return None

    def _known_faults(self, versions: dict[str, str]) -> list[str]:
        """Those that were found. cuDNN is named even if not, as it chooses its algorithms by more than these shapes."""
        notes = [note for fault in self.order.faults for note in known_faults.explain(versions, fault.op)]
        notes += [note for op in self.ran for note in known_faults.explain({"cuDNN": versions.get("cuDNN", "")}, op)]
        return list(dict.fromkeys(notes))

    def _confirm(self) -> None:
        """Run each reproducer. Only a fault that shows there too is reported as one."""
        for number, fault in enumerate(self.order.faults):
            self.progress(self.framework, "running the reproducers", number, len(self.order.faults))
            printed = None
            with contextlib.suppress(Died):
                printed = self.child.call(Worker.run, fault.reproducer, patience=self._patience(fault.execution))
            if printed is not None and math.isclose(printed, fault.got, rel_tol=0.02, abs_tol=1e-6):
                self.results.faults.append(fault)
            else:
                outcome = "failed" if printed is None else f"printed {printed:.6g}"
                reason = f"{fault.call} gave {fault.got:.6g} in {fault.dtype}, but its reproducer {outcome}"
                self.results.unconfirmed.append(Remark(fault.framework, fault.op, reason))

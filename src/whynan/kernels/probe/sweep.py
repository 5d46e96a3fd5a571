"""Sweep each framework in a worker, start a new one after a crash, and confirm what was found in a fresh process."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from whynan.kernels.probe import child
from whynan.kernels.probe.plan import FRAMEWORKS, NoSuchOp, Request
from whynan.kernels.probe.results import Crash, Fault, Remark, Results, Sweep
from whynan.kernels.probe.worker import Order
from whynan.model.errors import InputError
from whynan.ops import known_faults
from whynan.reports.storage import from_json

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
            _Sweeper(name, request, results, progress).run()
        except InputError as error:
            refusals.append(f"{name}: {error}")
            if not isinstance(error, NoSuchOp) or frameworks:
                results.sweeps.append(Sweep(name, error=str(error)))
    if all(sweep.error for sweep in results.sweeps):
        raise InputError("\n        ".join(refusals))
    return results


class _Sweeper:
    """Probes one framework through its workers, and adds what they find to the results."""

    def __init__(self, framework: str, request: Request, results: Results, progress: Progress) -> None:
        self.results, self.progress = results, progress
        self.sweep = Sweep(framework)
        self.order = Order(framework, request, None if request.budget is None else time.time() + request.budget)
        self.total = 0
        self.job: dict[str, Any] = {}
        self.ran: set[str] = set()
        self.refused: dict[str, str] = {}
        self.executions: dict[str, str | None] = {}  # why each has not worked, or None once it has

    def run(self) -> None:
        sweep, began = self.sweep, time.monotonic()
        self.progress(sweep.framework, "starting", 0, 1)
        while not self._sweep_on():
            self.order.start = self.job["number"] + 1
        self._confirm()
        never_ran = sorted(self.refused.keys() - self.ran - {crash.op for crash in self.order.crashes})
        self.results.crashes += self.order.crashes
        self.results.skipped += [Remark(sweep.framework, op, self.refused[op]) for op in never_ran]
        sweep.notes += self._known_faults()
        sweep.notes += [f"Nothing could be run as {name}: {why}" for name, why in self.executions.items() if why]
        sweep.ops, sweep.seconds = len(self.ran), round(time.monotonic() - began, 1)
        self.results.sweeps.append(sweep)

    def _sweep_on(self) -> bool:
        """Whether the worker reached the end."""
        self.job = {}
        try:
            for event in child.events(self.order):
                self._take(event)
        except child.Overran:
            self.sweep.not_reached = self.total - self.job["number"]
        except child.Died as death:
            if not self.job:
                raise InputError(f"could not be started; it {death}") from None
            crash = from_json(Crash, self.job | {"framework": self.sweep.framework, "what": str(death)})
            if not isinstance(death, child.Hung):  # that would double the wait
                crash.reproducer = self._isolate()
            self.order.crashes.append(crash)
            return False
        return True

    def _isolate(self) -> str | None:
        script = None
        try:
            for event in child.events(dataclasses.replace(self.order, task="isolate", start=self.job["number"])):
                script = event.get("script")
        except child.Died:
            return script
        return None

    def _known_faults(self) -> list[str]:
        """Those that were found. cuDNN is named even if not, as it chooses its algorithms by more than these shapes."""
        versions = self.sweep.versions
        notes = [note for fault in self.order.faults for note in known_faults.explain(versions, fault.op)]
        notes += [note for op in self.ran for note in known_faults.explain({"cuDNN": versions.get("cuDNN", "")}, op)]
        return list(dict.fromkeys(notes))

    def _take(self, event: dict[str, Any]) -> None:
        sweep, job = self.sweep, self.job
        match event["event"]:
            case "refused":
                raise (NoSuchOp if event["no_such_op"] else InputError)(event["message"])
            case "ready":
                sweep.device, sweep.versions, self.total = event["device"], event["versions"], event["total"]
                sweep.notes = event["notes"]
            case "start":
                self.job = event
                self.progress(sweep.framework, f"{event['op']} {event['dtype']}", event["number"], self.total)
            case "ran":
                sweep.trials += 1
                self.ran.add(job["op"])
                self.executions[job["execution"]] = None
            case "unsupported":
                sweep.unsupported += 1
                self.refused.setdefault(job["op"], event["reason"])
                self.executions.setdefault(job["execution"], event["reason"])
            case "fault":
                self.order.faults.append(from_json(Fault, event["found"]))
            case "documented":
                if (remark := from_json(Remark, event["found"])) not in self.results.documented:
                    self.results.documented.append(remark)
            case "late":
                sweep.not_reached = event["left"]

    def _confirm(self) -> None:
        """Run each reproducer in a fresh process. Only a fault that shows there too is reported as one."""
        order = dataclasses.replace(self.order, task="confirm", start=0)
        printed: dict[int, float] = {}
        while order.start < len(order.faults):
            number = len(order.faults)
            try:
                for event in child.events(order):
                    if event["event"] == "start":
                        number = event["number"]
                        self.progress(order.framework, "running the reproducers", number, len(order.faults))
                    elif event["event"] == "printed":
                        printed[number] = from_json(float, event["value"])
            except child.Died:
                pass  # that fault stays unconfirmed
            order.start = number + 1
        for number, fault in enumerate(order.faults):
            if math.isclose(printed.get(number, math.nan), fault.got, rel_tol=0.02, abs_tol=1e-6):
                self.results.faults.append(fault)
            else:
                outcome = f"printed {printed[number]:.6g}" if number in printed else "failed"
                reason = f"{fault.call} gave {fault.got:.6g} in {fault.dtype}, but its reproducer {outcome}"
                self.results.unconfirmed.append(Remark(fault.framework, fault.op, reason))

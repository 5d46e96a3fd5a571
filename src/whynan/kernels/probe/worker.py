"""The process that runs the kernels, so that one which crashes or hangs takes nothing else with it.

It reads one order from stdin, and writes events to stdout, each a line of JSON.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import json
import math
import os
import sys
import time
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal, TextIO

from whynan.kernels.backend import Backend
from whynan.kernels.keeping import keep_nans
from whynan.kernels.probe import plan
from whynan.kernels.probe.examine import Examiner
from whynan.kernels.probe.experiment import Experiment, Unsupported
from whynan.kernels.probe.results import Crash, Fault
from whynan.kernels.probe.rule import PLANTED, places
from whynan.model.errors import InputError
from whynan.ops import known_faults
from whynan.reports.storage import from_json, to_json

_GRACE_S = 5.0  # for a boundary search that is under way when the time is up


@dataclass
class Order:
    """What a worker is to do, with all that earlier workers have found."""

    framework: str
    request: plan.Request
    deadline: float | None = None  # by `time.time`
    start: int = 0
    faults: list[Fault] = field(default_factory=list)  # found so far
    crashes: list[Crash] = field(default_factory=list)  # an op is not tried again in a direction where it crashed
    # Instead of sweeping, `confirm` runs the reproducers of `faults`, and `isolate` looks for what crashed job `start`.
    task: Literal["sweep", "confirm", "isolate"] = "sweep"


class _Worker:
    def __init__(self, order: Order, channel: TextIO) -> None:
        self.order, self.channel = order, channel

    def send(self, event: str, **details: Any) -> None:
        print(json.dumps(to_json({"event": event, **details})), file=self.channel, flush=True)

    def has_time(self, grace: float = 0) -> bool:
        return self.order.deadline is None or time.time() < self.order.deadline + grace

    def proceed(self) -> bool:
        self.send("alive")
        return self.has_time(_GRACE_S)

    def sweep(self, backend: Backend) -> None:
        order, jobs = self.order, plan.jobs(backend, self.order.request)
        versions = known_faults.loaded_versions(order.framework) | backend.hardware()
        notes = plan.unmatched(backend, order.request)
        self.send("ready", device=backend.device, versions=versions, total=len(jobs), notes=notes)
        plant = PLANTED[:1] if order.request.keep_nans else PLANTED  # keep_nans leaves infinities alone
        examiner = Examiner(order.framework, backend, plant, self.proceed)
        for fault in order.faults:
            examiner.remember(fault)
        for number, job in list(enumerate(jobs))[order.start :]:
            if not self.has_time():
                self.send("late", left=len(jobs) - number)
                return
            if any((job.kernel.op, job.setting.direction) == (crash.op, crash.direction) for crash in order.crashes):
                continue
            self.send("start", number=number, op=job.kernel.op, call=job.kernel.call, **vars(job.setting))
            try:
                if found := examiner.examine(job):
                    self.send("fault" if isinstance(found, Fault) else "documented", found=found)
            except Unsupported as error:
                self.send("unsupported", reason=str(error))
            else:
                self.send("ran")

    def confirm(self) -> None:
        for number, fault in list(enumerate(self.order.faults))[self.order.start :]:
            self.send("start", number=number, execution=fault.execution)
            with contextlib.suppress(ValueError):
                self.send("printed", value=float(_run_script(fault.reproducer)))

    def isolate(self, backend: Backend) -> None:
        job = plan.jobs(backend, self.order.request)[self.order.start]
        self.send("start", execution=job.setting.execution)
        experiment = Experiment(backend, job.kernel, job.setting, job.sizes)
        for name in job.kernel.floats:
            for index, value in itertools.product([(), *places(experiment, name)], [math.nan, math.inf, -math.inf]):
                script = experiment.script(name, index, value, 0, "the process dies before this")
                self.send("trying", script=script)
                _run_script(script)


def _run_script(script: str) -> str:
    """What it printed before it ended, in whatever way."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(Exception):
        exec(script, {"__name__": "__main__"})
    return printed.getvalue()


def main() -> None:
    order = from_json(Order, json.load(sys.stdin))
    worker = _Worker(order, os.fdopen(os.dup(1), "w", encoding="utf-8"))
    os.dup2(2, 1)  # what a library prints must not be taken for an event
    warnings.simplefilter("ignore")
    try:
        module = importlib.import_module(f"whynan.frameworks.{order.framework}.probe.backend")
        backend = module.Probe(order.request.device)
        with keep_nans() if order.request.keep_nans else contextlib.nullcontext():
            if order.task == "confirm":
                worker.confirm()
            elif order.task == "isolate":
                worker.isolate(backend)
            else:
                worker.sweep(backend)
    except InputError as error:
        worker.send("refused", message=str(error), no_such_op=isinstance(error, plan.NoSuchOp))
    worker.send("end")

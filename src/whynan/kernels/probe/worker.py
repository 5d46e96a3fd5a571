"""The process that runs the kernels, so that one which crashes or hangs takes nothing else with it."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import math
import os
import time
import warnings
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from whynan.kernels.keeping import keep_nans
from whynan.kernels.probe import plan
from whynan.kernels.probe.examine import Examiner
from whynan.kernels.probe.experiment import Experiment, Unsupported
from whynan.kernels.probe.results import Fault, Remark, Sweep
from whynan.kernels.probe.rule import PLANTED, places
from whynan.model.errors import InputError
from whynan.ops import known_faults

ALIVE = ...  # is sent between the experiments of one long call
_GRACE_S = 5.0  # for a boundary search that is under way when the time is up
# The shapes are tiny, so more threads would only wait for each other. The user's own settings win.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@dataclass
class Order:
    """What a worker is for, with the faults that earlier workers have found."""

    framework: str
    request: plan.Request
    deadline: float  # by `time.time`
    faults: list[Fault] = field(default_factory=list)


class Worker:
    """The methods that `Child.call` can call."""

    def __init__(self, order: Order, pipe: Connection) -> None:
        def proceed() -> bool:
            pipe.send(ALIVE)
            return time.time() < order.deadline + _GRACE_S

        module = importlib.import_module(f"whynan.frameworks.{order.framework}.probe.backend")
        self._order, self._backend = order, module.Probe(order.request.device)
        plant = PLANTED[:1] if order.request.keep_nans else PLANTED  # keep_nans leaves infinities alone
        self._examiner = Examiner(order.framework, self._backend, plant, proceed)
        for fault in order.faults:
            self._examiner.remember(fault)

    def prepare(self) -> tuple[Sweep, list[plan.Job]]:
        """Describe the machine, and list the jobs of the sweep."""
        order, backend = self._order, self._backend
        versions = known_faults.loaded_versions(order.framework) | backend.hardware()
        sweep = Sweep(order.framework, backend.device, versions, notes=plan.unmatched(backend, order.request))
        return sweep, plan.jobs(backend, order.request)

    def examine(self, job: plan.Job) -> Fault | Remark | None:
        return self._examiner.examine(job)

    def scripts(self, job: plan.Job) -> list[str]:
        """A program for each way to plant a value, among which to look for one that crashes."""
        experiment = Experiment(self._backend, job.kernel, job.setting, job.sizes)
        return [
            experiment.script(name, index, value, 0, "the process dies before this")
            for name in job.kernel.floats
            for index, value in itertools.product([(), *places(experiment, name)], [math.nan, math.inf, -math.inf])
        ]

    def run(self, script: str) -> float | None:
        """The number that a program prints. None if it fails."""
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(Exception):
            exec(script, {"__name__": "__main__"})
            return float(printed.getvalue())
        return None


def serve(order: Order, pipe: Connection, log: str) -> None:
    """Answer each call that comes through the pipe with its result or its error. All output goes to `log`."""
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(_ENVIRONMENT | os.environ)
    warnings.simplefilter("ignore")
    worker = None
    with keep_nans() if order.request.keep_nans else contextlib.nullcontext():
        while True:
            method, arguments = pipe.recv()
            try:
                worker = worker or Worker(order, pipe)
                pipe.send(method(worker, *arguments))
            except (InputError, Unsupported) as error:
                pipe.send(error)

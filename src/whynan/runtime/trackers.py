"""Hands findings and alerts to a tracker that the program has set up, or to a function, if the user asks for that.

It imports no tracker and starts no run. It writes text only, so the program's own charts and steps stay as they are.
What it sends may leave the machine, so that holds no value from the data.
"""

from __future__ import annotations

import gc
import pkgutil
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from whynan.model.finding import Alert, Finding, Report
from whynan.model.options import Destination
from whynan.reports.private import for_tracker
from whynan.runtime.guard import belongs_to_program

_WANDB_TITLE, _WANDB_TEXT = 64, 4096
_TENSORBOARD_WRITERS = (
    ("torch.utils.tensorboard", "SummaryWriter"),
    ("tensorboardX", "SummaryWriter"),
    ("tensorflow", "summary.SummaryWriter"),
)
_MLFLOW_LOGGERS = (("lightning.pytorch.loggers", "MLFlowLogger"), ("pytorch_lightning.loggers", "MLFlowLogger"))


class Trackers:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._sent: set[object] = set()

    def send_new(self, report: Report, destinations: Sequence[Destination]) -> None:
        """Send what is new in the report. A finding goes again if it has become graver."""
        items: list[Finding | Alert] = [*report.alerts, *report.findings]
        for item in items:
            key = item.origin, item.level if isinstance(item, Finding) else item.step
            if key not in self._sent:
                self._sent.add(key)
                for destination in destinations:
                    self._send(destination, for_tracker(item), f"{_kind(item)}-{len(self._sent)}")

    def _send(self, destination: Destination, item: Finding | Alert, name: str) -> None:
        called = destination if isinstance(destination, str) else getattr(destination, "__name__", "the callback")
        try:
            if destination in TRACKERS:
                if not TRACKERS[called](item, name):
                    self._warn(f"nothing was sent to {called}, as the program has no open run or writer there")
            else:
                (pkgutil.resolve_name(destination) if isinstance(destination, str) else destination)(item)
        except Exception as error:
            if belongs_to_program(error):
                raise
            self._warn(f"sending to {called} failed, and the program went on: {type(error).__name__}: {error}")


def _kind(item: Finding | Alert) -> str:
    return "finding" if isinstance(item, Finding) else "alert"


def _to_tensorboard(item: Finding | Alert, name: str) -> bool:
    from whynan.reports.terminal import as_markdown

    tag, text, step = f"whynan/{_kind(item)}", as_markdown(item), item.step or 0
    writers = list(filter(_is_open, _instances(_TENSORBOARD_WRITERS)))
    for writer in writers:
        if hasattr(writer, "add_text"):
            writer.add_text(tag, text, step)
        else:
            with writer.as_default():
                sys.modules["tensorflow"].summary.text(tag, text, step=step)
        writer.flush()
    return bool(writers)


def _instances(classes: Sequence[tuple[str, str]]) -> list[Any]:
    """The program's objects of these classes. No library keeps a list of them, so they are looked for on the heap."""
    kinds = tuple(attrgetter(name)(sys.modules[module]) for module, name in classes if module in sys.modules)
    return [item for item in gc.get_objects() if issubclass(type(item), kinds)]


def _is_open(writer: Any) -> bool:
    return not getattr(writer, "_closed", False) and bool(getattr(writer, "all_writers", True))


def _to_wandb(item: Finding | Alert, name: str) -> bool:
    from whynan.reports.terminal import as_text

    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is not None:
        run.summary[f"whynan/{name}"] = as_text(item)
        level = item.level if isinstance(item, Finding) else "warning"
        if level != "note":  # an alert of theirs sends mail
            title, text = f"whynan: {item.title}"[:_WANDB_TITLE], as_text(item)[:_WANDB_TEXT]
            run.alert(title, text, "ERROR" if level == "error" else "WARN", wait_duration=0)
    return run is not None


def _to_mlflow(item: Finding | Alert, name: str) -> bool:
    from whynan.reports.terminal import as_text

    clients = _mlflow_clients()
    for run_id, client in clients.items():
        client.set_tag(run_id, f"whynan.{name}", item.title)
        client.log_text(run_id, as_text(item), f"whynan/{name}.txt")
    return bool(clients)


def _mlflow_clients() -> dict[str, Any]:
    """The client of each run that the program holds, by the run's id.

    Lightning's logger has a client of its own, and never makes its run the active one. To ask one for its `run_id`
    would start a run if it has none.
    """
    clients = {logger._run_id: logger._mlflow_client for logger in _instances(_MLFLOW_LOGGERS) if logger._run_id}
    mlflow = sys.modules.get("mlflow")
    if mlflow and (run := mlflow.last_active_run()):  # also once `with start_run()` has ended on the program's error
        clients.setdefault(run.info.run_id, mlflow.MlflowClient())
    return clients


TRACKERS: dict[str, Callable[[Finding | Alert, str], bool]] = {
    "tensorboard": _to_tensorboard,
    "wandb": _to_wandb,
    "mlflow": _to_mlflow,
}

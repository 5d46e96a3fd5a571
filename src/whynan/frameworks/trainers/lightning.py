"""`whynan.lightning.Callback`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import Any

from whynan.frameworks.trainers.callback import Following

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _bases() -> list[Any]:
    """Lightning comes as two packages, and each insists on its own base class."""
    names = [name for name in _PACKAGES if name in sys.modules]
    names = names or [_PACKAGES[0] if importlib.util.find_spec("lightning") else _PACKAGES[1]]
    return [importlib.import_module(name).Callback for name in names]


class Callback(Following, *_bases()):  # type: ignore[misc]
    """Watches `fit`, `validate`, `test` or `predict`, and writes what it finds to the trainer's loggers.

    It takes `on_nan`, `max_failures` and `capsule`. Under `whynan run`, those left out are the run's. `findings` lists
    what the latest call found.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._begin(functools.partial(_log, trainer))

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._step_done()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._step_done()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(None)


def _log(trainer: Any, totals: dict[str, float], text: str | None) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.log_metrics(totals, step=trainer.global_step)
        experiment = getattr(logger, "experiment", None)
        if text and hasattr(experiment, "add_text"):  # TensorBoard
            logger.experiment.add_text("whynan/finding", text, trainer.global_step)
        elif text and hasattr(experiment, "log_artifact") and hasattr(logger, "run_id"):  # MLflow
            logger.experiment.log_text(logger.run_id, text, f"whynan/finding-in-step-{trainer.global_step}.txt")

"""Has the trainer that is at work write its own checkpoint, since only that is one which it can resume from.

All of the private API of Transformers and Accelerate that whynan uses is here.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable
from typing import Any
from unittest.mock import patch

from whynan.model.step import Saver
from whynan.records import objects


def savers() -> list[Saver]:
    """The one of the trainer whose method is running, or else of the program's Accelerator. None in a plain loop."""
    variables = objects.variables()
    running = [thing for name, thing in variables if name in ("self", "_self")]
    for module, name, write in _TRAINERS:
        for trainer in _instances(running, module, "Trainer"):
            return [Saver(name, 0, functools.partial(write, trainer))]
    held = (thing for _, thing in objects.reachable(variables))
    for accelerator in _instances(held, "accelerate.accelerator", "Accelerator"):
        if accelerator._models:  # it has prepared one
            return [Saver("checkpoint", 0, functools.partial(_by_accelerate, accelerator))]
    return []


def _instances(things: Iterable[Any], module: str, name: str) -> list[Any]:
    kind = getattr(sys.modules.get(module), name, None)
    return [thing for thing in things if objects.is_a(thing, kind)] if kind else []


def _by_transformers(trainer: Any, path: str) -> str:
    """It is kept from removing the program's own checkpoints, and from sending this one to the hub."""
    scratch = os.path.dirname(path)
    settings = patch.multiple(trainer.args, push_to_hub=False, save_only_model=False, save_total_limit=None)
    with settings, patch.object(trainer, "_get_output_dir", return_value=scratch):
        trainer._save_checkpoint(trainer.model_wrapped, trial=None)
    os.rename(os.path.join(scratch, f"checkpoint-{trainer.state.global_step}"), path)
    return "To resume: `trainer.train(resume_from_checkpoint=PATH)`"


def _by_lightning(trainer: Any, path: str) -> str:
    trainer.save_checkpoint(path)
    return "To resume: `trainer.fit(..., ckpt_path=PATH)`"


def _by_accelerate(accelerator: Any, path: str) -> str:
    """With its own naming it would ignore the path, and might remove an older checkpoint."""
    with patch.object(accelerator.project_configuration, "automatic_checkpoint_naming", False):
        accelerator.save_state(path)
    return "To resume: `accelerator.load_state(PATH)`"


# The module of each `Trainer`, the name for its checkpoint, and the function that writes it.
_TRAINERS = (
    ("transformers.trainer", "checkpoint", _by_transformers),
    ("lightning.pytorch", "last.ckpt", _by_lightning),
    ("pytorch_lightning", "last.ckpt", _by_lightning),
)

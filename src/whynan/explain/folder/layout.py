"""How trainers lay a folder out: which files are logs, which make up one checkpoint, and which belong to one run."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from whynan.explain.folder.scalars import Reader, from_events, from_text, from_trainer_state

_TRAINER_STATE = "trainer_state.json"
# A table or a text may as well be a dataset or a vocabulary, so its path has to say that it is a log.
_TEXT_LOG = re.compile(
    r"(?i)(\.(log|out|err)(\.\d+)?|(log|metric|history|result|progress|loss|out).*\.(txt|csv|tsv|jsonl))(\.gz)?$"
)
_SAVED = r"(checkpoint|ckpt|(global_)?step|epoch|iter)[-_=]?\d+"
_PART_OF_A_FOLDER = re.compile(
    r"((adapter_|(diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)|training_args\.bin"
    r"|.*\.(distcp|metadata|index\.json))"
)
_PART_OF_A_RUN = re.compile(
    rf"{_SAVED}|checkpoints?|ckpts?|weights|models?|final(.model)?|logs?|tb|tensorboard|runs|train|validation|eval"
    r"|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_[^_]*"  # Trainer starts such a folder whenever it is resumed
)


def logs_among(files: list[Path], folder: Path) -> Iterator[tuple[Reader, list[Path]]]:
    """The reader and the files of each log. A run's event files are one log, and its longest Trainer state another."""
    events, states = defaultdict(list), defaultdict(list)
    for file in filter(os.path.exists, files):
        if "tfevents" in file.name:
            events[run_of(file, folder)].append(file)
        elif file.name == _TRAINER_STATE:
            states[run_of(file, folder)].append(file)
        elif _TEXT_LOG.search(str(file.relative_to(folder))):
            yield from_text, [file]
    for paths in events.values():
        yield from_events, sorted(paths, key=age)  # their names begin with the time
    for paths in states.values():
        yield from_trainer_state, [max(paths, key=os.path.getsize)]


def checkpoint_of(file: Path, folder: Path) -> Path:
    """The path that a program would resume from: a folder such as `checkpoint-500`, or else the file itself."""
    for parent in reversed(file.parents):
        if parent.is_relative_to(folder) and re.fullmatch(_SAVED, parent.name):
            return parent
    is_part = _PART_OF_A_FOLDER.fullmatch(file.name) or os.path.exists(file.with_name(_TRAINER_STATE))
    return file.parent if is_part else file


def run_of(path: Path, folder: Path) -> Path:
    """The nearest folder that is not named as a run names its parts, such as `logs` or `checkpoints`."""
    inside = (parent for parent in path.parents if folder in parent.parents)
    return next((parent for parent in inside if not _PART_OF_A_RUN.fullmatch(parent.name)), folder)


def step_of(checkpoint: Path) -> int | None:
    """The step in a checkpoint's name. The number in `ckpt_3.pt` is not taken, as it may count epochs."""
    found = re.search(r"(?:^checkpoint-(?=\d+$)|step[-_=]?|iter[-_=]?)(\d+)(?![\dk])", checkpoint.name)
    return int(found[1]) if found else None


def age(path: Path) -> tuple[list[int], float]:
    """A key that puts later files last. Names come before times, since copying a folder changes those."""
    written = os.path.getmtime(path) if os.path.exists(path) else 0  # a run that goes on deletes its old checkpoints
    return list(map(int, re.findall(r"\d+", path.name))), written

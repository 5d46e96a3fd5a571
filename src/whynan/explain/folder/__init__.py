"""Explain the folder that a training run left behind, from its logs and its checkpoints."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Container, Iterable
from itertools import chain
from pathlib import Path

import rich.progress

from whynan.explain import explain
from whynan.explain.explanation import FolderExplanation, Match
from whynan.explain.folder import layout, scalars
from whynan.explain.folder.account import account
from whynan.explain.folder.series import Log
from whynan.hazards.checkpoint import Checkpoint
from whynan.launch.checkpoints import is_checkpoint, scan
from whynan.launch.folders import files_in, progress_bar, reading
from whynan.model.errors import InputError


def explain_folder(folder: Path) -> FolderExplanation:
    """Read every run in `folder`. Raises `InputError` if nothing in it can be read."""
    gaps: list[str] = []
    files = list(files_in(folder, gaps))
    logs, matches = _read_logs(files, folder, gaps)
    checkpoints = _read_checkpoints(filter(is_checkpoint, files), folder, logs, gaps)
    if not (logs or matches or checkpoints):
        raise InputError(
            "; ".join(gaps) or f"the folder {folder} holds no checkpoint, and no log with steps and a loss"
        )
    if len(logs) <= 1 and len(checkpoints) <= 1:  # one run, wherever it keeps the two
        runs = [account(folder, [*chain(*logs.values())], [*chain(*checkpoints.values())])]
    else:
        runs = [account(home, logs[home], checkpoints[home]) for home in sorted({*logs, *checkpoints}, key=layout.age)]
    *others, run = sorted(runs, key=lambda run: (run.failed, bool(run.checkpoints)))
    if matches and not run.failed:
        run.title = "a log shows a sign of failure, which could not be placed at a step"
    return FolderExplanation(run, others, matches, [*dict.fromkeys(gaps)])


def _read_logs(files: list[Path], folder: Path, gaps: list[str]) -> tuple[dict[Path, list[Log]], list[Match]]:
    """The logs by the folder of their run, and the matches in those that are text."""
    logs: dict[Path, list[Log]] = defaultdict(list)
    matches = []
    for read, paths in layout.logs_among(files, folder):
        log = Log(str(paths[-1]))
        for path in paths:
            with reading(path, gaps), rich.progress.open(path, "rb", **progress_bar("Reading a log")) as watched:
                # Buffered, so that the bar is not told of each small read.
                file = io.BufferedReader(watched, 2**20)  # type: ignore[type-var]
                log.extend(read(file, path, gaps), gaps)
                if read is scalars.from_text:
                    file.seek(0)
                    for match in explain(file, str(path)).matches:
                        match.file = str(path)
                        matches.append(match)
        if log.series:
            logs[layout.run_of(paths[0], folder)].append(log)
    return logs, matches


def _read_checkpoints(
    files: Iterable[Path], folder: Path, logged: Container[Path], gaps: list[str]
) -> dict[Path, list[Checkpoint]]:
    """The checkpoints by the folder of their run, the earliest first. One in `logged` is a run's own folder."""
    paths = {file: layout.checkpoint_of(file, folder) for file in files}
    found = {path: Checkpoint(str(path), layout.step_of(path)) for path in paths.values()}
    scan({file: found[path] for file, path in paths.items()})
    runs = defaultdict(list)
    for path in sorted(found, key=lambda path: (found[path].step or 0, layout.age(path))):
        gaps += found[path].gaps
        if found[path].tensors:
            runs[path if path in logged else layout.run_of(path, folder)].append(found[path])
    return runs

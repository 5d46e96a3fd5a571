"""`whynan fix --test`: run the patched program in a copy of its folder, to well past the step that failed."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from whynan.launch.supervisor import supervise
from whynan.model.errors import InputError
from whynan.model.finding import Finding, Report
from whynan.model.options import Options
from whynan.reports.storage import read_report

_MAX_BYTES = 2**30
_MAX_FILES = 100_000
_EXTRA_STEPS = 100
_LEFT_OUT = (".git", "__pycache__", "node_modules")


class Retest(NamedTuple):
    passed: bool
    summary: str


def retest(
    report: Report, finding: Finding, target: Path, patched: bytes, options: Options, steps: int | None
) -> Retest:
    """Run `report.command` with `patched` as the contents of `target`, and say whether that cured the finding."""
    limit, start = steps or max(2 * report.steps, report.steps + _EXTRA_STEPS), Path.cwd()
    packages = [up for up in target.parents if (up / "__init__.py").is_file()]
    home = packages[-1] if packages else target.parent  # what must be copied for the file to be imported
    folders = [start] if home.is_relative_to(start) else [start, home]
    with tempfile.TemporaryDirectory(prefix="whynan-test-", ignore_cleanup_errors=True) as scratch:
        copy = _FolderCopy(folders, Path(scratch, "copy"))
        copy.of(target).unlink()
        copy.of(target).write_bytes(patched)
        own = Options(
            keep_nans=options.keep_nans,
            ignore_causes=options.ignore_causes,
            ignore_paths=tuple(map(copy.word, options.ignore_paths)),
            project=(*options.project, str(copy.of(home))),
            max_steps=limit,
        )
        with _output_to_stderr(), _running_in(copy.of(start), copy.of(home).parent if packages else copy.of(home)):
            supervise([*map(copy.word, report.command)], own, Path(scratch, "report.json"), None)
        return _judge(read_report(Path(scratch, "report.json")), report, finding, limit)


def _judge(new: Report, old: Report, finding: Finding, limit: int) -> Retest:
    from whynan.analysis.numbers import show
    from whynan.fixes.steadiness import ceiling, losses_before

    if failure := next((other for other in new.findings if _counts_against(other, finding)), None):
        step = new.steps if failure.step is None else failure.step
        return Retest(False, f"the patched program fails too, in step {step}")
    if new.exit_status and new.steps < limit:
        return Retest(False, f"the patched program ended with status {new.exit_status} after {new.steps} steps")
    if not new.watched or new.steps < old.steps:
        return Retest(False, f"the patched program got only {new.steps} steps far, and it failed after {old.steps}")
    losses, reached = losses_before(finding), "to its end" if new.steps < limit else "until it was stopped"
    found = "only notes" if new.findings else "no finding"
    summary = f"the patched program ran {new.steps} steps, {reached}, with {found}. It had failed after {old.steps}"
    if new.loss is None:
        return Retest(True, summary)
    if losses and not new.loss <= ceiling(losses):
        return Retest(
            False, f"the patched program stays finite, but its loss went from {show(losses[-1])} to {show(new.loss)}"
        )
    return Retest(
        True, f"{summary}. Its loss ended near {show(new.loss)}" + (f", from {show(losses[-1])}" if losses else "")
    )


def _counts_against(new: Finding, patched: Finding) -> bool:
    """Whether a finding of the patched program fails the test. A note only does if the patch was for that note."""
    return new.level != "note" or (patched.level, patched.cause, patched.op) == (new.level, new.cause, new.op)


class _FolderCopy:
    """Copies of some folders, each at its whole path below `root`, so that relative paths between them hold."""

    def __init__(self, folders: list[Path], root: Path) -> None:
        self._folders, self._root = folders, root
        files = []
        size = 0
        for path in (path for folder in folders for path in _contents(folder, root.parent)):
            size += path.lstat().st_size
            files.append(path)
            if size > _MAX_BYTES or len(files) > _MAX_FILES:
                raise InputError(
                    f"--test runs in a copy of this folder, which holds more than {_MAX_BYTES >> 30} GB or "
                    f"{_MAX_FILES:,} files. Put a symbolic link in the place of the data, "
                    "or use --apply and run it yourself"
                )
        try:
            for path in dict.fromkeys(files):
                self._copy(path, self.of(path))
        except OSError as error:
            raise InputError(f"cannot copy {error.filename}: {error.strerror}") from None

    def of(self, path: Path) -> Path:
        return self._root / path.relative_to(path.anchor)

    def word(self, word: str) -> str:
        """An absolute path into the folders, also after `--option=`, is turned to the copy."""
        option, equals, value = word.rpartition("=")
        is_copied = os.path.isabs(value) and any(Path(value).is_relative_to(folder) for folder in self._folders)
        return f"{option}{equals}{self.of(Path(value))}" if is_copied else word

    def _copy(self, path: Path, copy: Path) -> None:
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            copy.symlink_to(self.word(os.path.realpath(path)))
        elif (path / "pyvenv.cfg").is_file():
            copy.symlink_to(path)
        elif path.is_dir():
            copy.mkdir(exist_ok=True)
        elif path.is_file():
            shutil.copy2(path, copy)


def _contents(folder: Path, scratch: Path) -> Iterator[Path]:
    """It does not look into links, or into virtual environments."""
    yield folder
    for parent, folders, files in os.walk(folder):
        names = [name for name in folders if name not in _LEFT_OUT and Path(parent, name) != scratch]
        yield from (Path(parent, name) for name in names + files)
        folders[:] = [name for name in names if not os.path.isfile(os.path.join(parent, name, "pyvenv.cfg"))]


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Standard output is kept for the patch."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def _running_in(folder: Path, first: Path) -> Iterator[None]:
    """`first` is searched before an editable install, which would bring the unpatched file."""
    start, search_path = os.getcwd(), os.environ.get("PYTHONPATH", "")
    os.chdir(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(first), search_path]))
    try:
        yield
    finally:
        os.chdir(start)
        os.environ["PYTHONPATH"] = search_path

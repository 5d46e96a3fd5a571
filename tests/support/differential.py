"""Run a program plain and watched, and assert that nobody could tell the two runs apart.

The runs are compared in their exit status, stdout, stderr and warnings, and in the files that they leave in their
folder. Both start in the same folder, which is put back as it was in between.
"""

import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from support.inprocess import run_script
from support.programs import execute, whynan_run, write_script

_TRAINER_TIMING = re.compile(r"'\w+_(runtime|per_second)': [^,}]+")
# In PyTorch 2.9 all ranks print this at once, piece by piece, so two plain runs already differ in it.
_GLOO_GREETING = re.compile(
    r"\A\[Gloo\] Rank (\[Gloo\] Rank | is connected to | peer ranks\. |"
    r"Expected number of connected peer ranks is : |\d|\n)+"
)
_OWN_LINE = re.compile(r"^whynan: .*\n", re.MULTILINE)
_OWN_PARAGRAPH = re.compile(r"^\n(alert\[|note\[|fix: |help: )(.+\n)+", re.MULTILINE)
_PROGRESS_BAR = re.compile(r"^.*\[\d\d:\d\d.*(it|examples|s)/(s|it).*$", re.MULTILINE)
_TIME_AND_THREAD = re.compile(r"(\d{4}-\d\d-\d\d|[IWE]\d{4}) \d\d:\d\d:\d+[.,]\d+( +\d+)?")
_NOT_THE_PROGRAMS = ("__pycache__", ".whynan", "report.json")


def assert_left_alone(folder, code, *options, env=None, status=0, notes=False):
    """Compare `python train.py` with `whynan run OPTIONS train.py`, and return the watched outcome.

    There must be no finding. With `notes`, for a program that swallows a NaN, there may be notes and nothing graver.
    """
    script = write_script(folder, code)
    return assert_command_left_alone(folder, [sys.executable, script], [*options, script], env, status, notes=notes)


def assert_command_left_alone(folder, command, arguments=None, env=None, status=0, *, notes=False):
    """Compare `command` with `whynan run ARGUMENTS`, which by default are `-- COMMAND`."""

    def run_plain():
        plain = execute(command, folder, env)
        assert plain.status == status, f"the plain run ended with status {plain.status}:\n{plain.stderr}"
        return plain, []

    def run_watched():
        watched = whynan_run(arguments or ["--", *command], folder, env)
        _assert_harmless([finding["level"] for finding in watched.report["findings"]], notes, watched)
        assert (watched.status, watched.report["warnings"]) == (status, []), watched.stderr
        return watched, []

    return _compare(folder, run_plain, run_watched)


def assert_left_alone_in_process(folder, code, *, notes=False, **options):
    """Compare a plain run with one under `whynan.watch(**options)`, and return the watched one.

    This saves two imports of the framework. It suits a program that seeds itself, ends without an error, and leaves
    the settings of the process as they were.
    """

    def run_plain():
        plain, given = _run_with_warnings(folder, code, None)
        if plain.error:
            raise AssertionError("the plain run failed") from plain.error
        return plain, given

    def run_watched():
        watched, given = _run_with_warnings(folder, code, options)
        _assert_harmless([finding.level for finding in watched.findings], notes, watched)
        if watched.error:
            raise watched.error
        assert not re.search(r"^whynan: (?!note: )", watched.stderr, re.MULTILINE), watched.stderr
        return watched, given

    return _compare(folder, run_plain, run_watched)


def _assert_harmless(levels, notes, watched):
    assert set(levels) <= ({"note"} if notes else set()), watched.stderr


def _compare(folder, run_plain, run_watched):
    """Each function runs the program, and returns its outcome and the warnings that were caught on their way."""
    with tempfile.TemporaryDirectory() as scratch:
        start = shutil.copytree(folder, Path(scratch, "start"), symlinks=True)

        def observe(run):
            _put_back(folder, start)
            outcome, given = run()
            return outcome, _effects(outcome, given, folder)

        expected = observe(run_plain)[1]
        watched, effects = observe(run_watched)
        if effects == expected:
            return watched
        # Some messages come once in a process, and some files hold the time. A second plain run tells which.
        end = shutil.copytree(folder, Path(scratch, "end"), symlinks=True)
        again = observe(run_plain)[1]
        _put_back(folder, end)
    got, wanted = (_blurred(seen, steady=expected & again) for seen in (effects, again))
    assert got == wanted, f"only when watched: {list(got - wanted)}\nonly when plain: {list(wanted - got)}"
    return watched


def _effects(outcome, given, folder):
    """All that a run has left behind. It has no order, because the processes of one command write in any."""
    effects = Counter([("stdout", _GLOO_GREETING.sub("", _TRAINER_TIMING.sub("", outcome.stdout))), ("warned", *given)])
    stderr = outcome.stderr.replace("\r", "\n")
    for pattern in (_OWN_LINE, _OWN_PARAGRAPH, _PROGRESS_BAR, _TIME_AND_THREAD):
        stderr = pattern.sub("", stderr)
    effects.update(("stderr", line.rstrip()) for line in stderr.splitlines() if line.strip())
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if not set(name.parts).intersection(_NOT_THE_PROGRAMS):
            effects["file", str(name), stat.filemode(path.lstat().st_mode), _contents(path)] += 1
    return effects


def _contents(path):
    if path.is_symlink():
        return os.readlink(path)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _blurred(effects, steady):
    """Where two plain runs differ too, leave out the numbers in a line or a file's name, and the file's contents."""
    blurred = Counter()
    for effect in effects.elements():
        if effect in steady or effect[0] in ("stdout", "warned"):
            blurred[effect] += 1
        else:
            blurred["varying", effect[0], re.sub(r"\d+", "0", effect[1]), effect[2:3]] += 1
    return blurred


def _put_back(folder, copy):
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    shutil.copytree(copy, folder, symlinks=True, dirs_exist_ok=True)


def _run_with_warnings(folder, code, watch):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # these come whenever the collector happens to run
        ran = run_script(folder, code, watch)
    return ran, [(item.category, str(item.message), item.filename, item.lineno) for item in given]

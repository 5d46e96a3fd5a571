"""Run a program inside the test's own process, which saves importing its framework each time."""

import contextlib
import io
import linecache
import os
import runpy
import textwrap
from dataclasses import dataclass

import whynan


@dataclass
class Watched:
    findings: list
    error: BaseException | None
    variables: dict
    stdout: str
    stderr: str

    @property
    def finding(self):
        assert self.findings, f"no finding; the program ended with {self.error!r}"
        return self.findings[0]

    @property
    def line(self):
        return self.finding.location.source.strip()


def run_script(folder, code, watch=None):
    """Run `code` as train.py, under `whynan.watch(**watch)` unless `watch` is None."""
    path = str(folder / "train.py")
    (folder / "train.py").write_text(textwrap.dedent(code), encoding="utf-8")
    out, err, error, variables, run = io.StringIO(), io.StringIO(), None, {}, None
    start = os.getcwd()
    os.chdir(folder)
    linecache.checkcache(path)
    try:
        watching = contextlib.nullcontext() if watch is None else whynan.watch(**watch)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), watching as run:
            variables = runpy.run_path(path, run_name="__main__")
    except (Exception, SystemExit) as caught:
        error = caught
    finally:
        os.chdir(start)
    return Watched(run.findings if run else [], error, variables, out.getvalue(), err.getvalue())


def watch_script(folder, code, **options):
    return run_script(folder, code, options)

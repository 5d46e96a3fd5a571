import contextlib
import io
import linecache
import runpy
import sys
import textwrap
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest

import whynan


@dataclass
class Ran:
    stdout: str = ""
    warnings: list = field(default_factory=list)
    findings: list = field(default_factory=list)
    error: BaseException | None = None

    @property
    def finding(self):
        assert len(self.findings) == 1
        return self.findings[0]

    @property
    def behaviour(self):
        """All that the program itself did."""
        return self.stdout, self.warnings, self.error

    @property
    def levels(self):
        return [finding.level for finding in self.findings]


@contextlib.contextmanager
def _own_settings():
    with np.errstate(call=None, **np.geterr()):
        yield


@pytest.fixture
def untraced():
    """Make room for whynan's trace function, which steps aside for that of a coverage tool."""
    tracer = sys.gettrace()
    sys.settrace(None)
    yield
    sys.settrace(tracer)


@pytest.fixture
def run(tmp_path_factory, untraced, monkeypatch):
    """Run a program in this process. `on_nan=None` runs it unwatched."""
    monkeypatch.setenv("WHYNAN_DEBUG", "1")

    def run(code, on_nan="stop"):
        path = tmp_path_factory.mktemp("program") / "train.py"
        path.write_text(textwrap.dedent(code), encoding="utf-8")
        linecache.checkcache()
        ran, printed = Ran(), io.StringIO()
        with warnings.catch_warnings(record=True) as shown, contextlib.redirect_stdout(printed), _own_settings():
            warnings.simplefilter("default")
            try:
                with whynan.watch(on_nan) if on_nan else contextlib.nullcontext() as watched:
                    ran.findings = watched.findings if watched else []
                    runpy.run_path(str(path), run_name="__main__")
            except Exception as error:
                ran.error = error
        ran.stdout = printed.getvalue()
        ran.warnings = [(str(warning.message), warning.category, warning.lineno) for warning in shown]
        return ran

    return run

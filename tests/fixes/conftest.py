import contextlib
import math
import os
import runpy
import textwrap
import warnings
from dataclasses import dataclass

import pytest

import whynan
from whynan import source
from whynan.fixes import diffs
from whynan.model.finding import Finding


@dataclass
class Mended:
    finding: Finding
    before: str
    after: str | None  # the program with the first verified patch

    @property
    def fix(self):
        return next(fix for fix in self.finding.fixes if fix.verified)


@pytest.fixture
def mend(tmp_path, monkeypatch, to_the_end):
    """Watch a program that sets `final`. If it gets a verified patch, check that the patched program ends finite."""
    monkeypatch.setattr(source, "_START_FOLDER", str(tmp_path) + os.sep)
    monkeypatch.setenv("WHYNAN_DEBUG", "1")

    def run(name, text):
        (tmp_path / name).write_bytes(text.encode())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return runpy.run_path(str(tmp_path / name))["final"]

    def mend(text):
        name, text = f"{tmp_path.name}.py", textwrap.dedent(text)  # whynan caches source by the file's name
        with contextlib.suppress(whynan.NonFiniteError, AssertionError, ValueError), whynan.watch() as watched:
            run(name, text)
        finding, *others = watched.findings
        assert all(other.level == "note" for other in others)
        patch = next((fix.patch for fix in finding.fixes if fix.verified), None)
        after = patch and diffs.applied(patch, text)
        assert after is None or math.isfinite(run("patched.py", after)), after
        return Mended(finding, text, after)

    return mend

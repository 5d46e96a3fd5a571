import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import libtorch
from whynan.frameworks.libtorch.detect import Detector
from whynan.launch import native
from whynan.launch.merge import merge
from whynan.model.finding import Report
from whynan.model.options import Options
from whynan.reports.storage import read_report
from whynan.runtime.session import Session

SCENARIOS = Path(__file__).with_name("programs") / "scenarios.cpp"


@pytest.fixture(autouse=True, scope="session")
def _toolchain():
    pytest.importorskip("torch")
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++")


@pytest.fixture(scope="session")
def scenarios():
    return libtorch.build(SCENARIOS.read_text(encoding="utf-8"))


@pytest.fixture(scope="session")
def line_of():
    lines = SCENARIOS.read_text(encoding="utf-8").splitlines()
    return lambda mark: next(number for number, line in enumerate(lines, 1) if line.endswith(f"// {mark}"))


@dataclass
class Watched:
    status: int
    stdout: str
    report: Report


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Run a program with the recorder in it, and be its diagnoser, so that torch is imported only once."""
    monkeypatch.setenv("WHYNAN_DEBUG", "1")

    def run(*command, **options):
        command, options = [str(word) for word in command], Options(**options)
        session = Session(options, lambda report: None, exits=False)
        detector = Detector(session)
        (questions, asked), (answered, answers) = os.pipe(), os.pipe()
        relay = f"exec bash -c 'exec 3<&0; cat <&{answered} >&3 {asked}>&- & exec cat >&{asked}'"
        prepared = native.prepare(command, options, tmp_path)
        assert prepared.warning is None
        settings = prepared.environment | {
            "WHYNAN_DIAGNOSER": relay,
            "WHYNAN_SPOOL": str(tmp_path),
            "OMP_NUM_THREADS": "1",
        }
        with open(tmp_path / "stdout", "w") as stdout:
            program = subprocess.Popen(command, env=os.environ | settings, pass_fds=(asked, answered), stdout=stdout)
        os.close(asked)
        os.close(answered)
        try:
            # In a thread, so that as in a real diagnoser no Python code of the user's is on the stack.
            with open(questions) as lines, ThreadPoolExecutor(1) as thread:
                for line in lines:
                    os.write(answers, f"{thread.submit(detector.answer, json.loads(line)).result()}\n".encode())
        finally:
            os.close(answers)
        status = program.wait()
        reports = [read_report(path) for path in tmp_path.glob("[0-9]*.json")]
        return Watched(status, (tmp_path / "stdout").read_text(), merge([session.report, *reports]))

    return run

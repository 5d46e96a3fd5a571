"""`whynan fix --test`."""

import hashlib
import os
import sys

import pytest
from click.testing import CliRunner

from support.programs import WHYNAN, execute, whynan_run, write_script
from whynan.cli import main
from whynan.fixes import diffs
from whynan.model.finding import Finding, Fix, Report, Trend
from whynan.reports import storage

pytestmark = pytest.mark.slow

TRAIN = """
    import numpy as np
    from scores import surprise

    open("written.txt", "a").write("ran\\n")
    w = np.ones(2)
    for step in range(12):
        loss = surprise(np.array([1.0, abs(step - 3) / 9]))
        w = w - 1e-3 * loss
    print("final", w.sum())
"""
SCORES = "import numpy as np\n\n\ndef surprise(p):\n    return -(p * np.log(p)).sum()\n"


def test_a_patch_to_a_package_beside_the_program_is_tested_and_applied(tmp_path):
    for folder in ("app", "lib/scores", ".git"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "lib/scores/__init__.py").write_text(SCORES)
    script = write_script(tmp_path / "app", TRAIN)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "lib"), os.environ.get("PYTHONPATH", "")])}
    assert whynan_run([script], tmp_path / "app", env).finding["cause"] == "log-of-zero"
    outcome = execute([WHYNAN, "fix", "report.json", "--test", "--apply"], tmp_path / "app", env)
    assert outcome.status == 0 and "test passed" in outcome.stderr, outcome.stderr
    assert outcome.stdout.startswith("--- a/../lib/scores/__init__.py\n")
    assert "np.where(p > 0, p, 1.0)" in (tmp_path / "lib/scores/__init__.py").read_text()
    assert (tmp_path / "app/written.txt").read_text() == "ran\n"


ENDLESS = """\
import torch
w = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([w], lr=0.0)
while True:
    (w.sum() + LOSS).backward()
    optimizer.step()
"""


def saved(folder, new, command):
    write_script(folder, ENDLESS)
    hashes = {"train.py": hashlib.sha256(ENDLESS.encode()).hexdigest()}
    fix = Fix("Change it", True, diffs.unified("train.py", ENDLESS, new), file_hashes=hashes)
    trend = Trend([0, 1], [0.5, 0.25], [], [], [])
    report = Report(steps=2, findings=[Finding("overflow", "", step=2, trend=trend, fixes=[fix])], command=command)
    storage.write_json(folder / "report.json", report)


@pytest.mark.parametrize(
    ("loss", "status", "words"),
    [
        ("0.2", 0, "until it was stopped, with no finding. It had failed after 2. Its loss ended near 0.2, from 0.25"),
        ("8000", 3, "stays finite, but its loss went from 0.25 to 8000"),
        ("w.sum().log()", 3, "test failed: the patched program fails too, in step 0"),
        ("no_such_name", 3, "ended with status 1 after 0 steps"),
    ],
)
def test_a_long_run_is_stopped_and_its_loss_is_judged(tmp_path, loss, status, words):
    pytest.importorskip("torch")
    saved(tmp_path, ENDLESS.replace("LOSS", loss), [sys.executable, str(tmp_path / "train.py")])
    outcome = execute([WHYNAN, "fix", "report.json", "--test", "--apply"], tmp_path, timeout=40)
    assert outcome.status == status and words in outcome.stderr, outcome.stderr
    assert ((tmp_path / "train.py").read_text() == ENDLESS) == bool(status)


def test_it_says_why_it_cannot_test(tmp_path, monkeypatch):
    saved(tmp_path, "", [])
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["fix", "report.json", "--test"])
    assert result.exit_code == 2 and "names no command" in result.stderr

"""Whole outputs, held against the files in tests/snapshots so that a change of wording shows as a diff.

They are rendered from stored or hand-built findings, and so do not depend on the processor. After a change that is
meant, run this file with WHYNAN_UPDATE_SNAPSHOTS=1 and read the diff.
"""

import dataclasses
import io
import math
import os

import pytest

from support.programs import ROOT
from whynan.model.finding import Alert, Finding, Fix, Hop, Location, Operand, Record, Related, Report, Trend
from whynan.model.state import WeightState
from whynan.reports.github import workflow_commands
from whynan.reports.live import LivePrinter
from whynan.reports.private import for_tracker
from whynan.reports.storage import read_report, write_json
from whynan.reports.terminal import as_text, print_report

SOURCE = "    loss = -(onehot * torch.log(probs)).sum(1).mean()"
CURED = "    loss = -(onehot * torch.log_softmax(logits, dim=1)).sum(1).mean()"
LOG = Location("train.py", 31, "train_step", 22, 31, 38, SOURCE)
SOFTMAX = Location("train.py", 30, "train_step", source="    probs = logits.softmax(1)")
MEAN = Location("train.py", 58, "validate", 13, 58, 35, "    recall = hits[positives].mean()")

ERROR = Finding(
    "log-of-zero",
    "log(0) made the loss NaN",
    what="log(0)",
    outcome="made the loss NaN",
    phase="forward",
    step=812,
    op="log",
    location=LOG,
    framework="torch",
    label="2 of 640 values are -inf",
    why="`probs[17, 4]` is exactly 0. The softmax on line 30 underflowed: that logit is 109.3 below the row's largest.",
    operands=[Operand("probs", [64, 10], "float32", [17, 4], 0.0)],
    related=[Related("the softmax", SOFTMAX)],
    path=[Hop("log", "-inf", "forward", LOG), Hop("mul", "NaN", "forward", LOG)],
    symptom="the loss",
    samples=[17],
    records=[Record(4021, id="scan-4021", file="scans/4021.png", source="Scans", sample=17)],
    trend=Trend([810, 811, 812], [0.04, 0.03, math.nan], [0.5, 0.4, None], [9.0, 9.1, 9.1], [0.1, 0.1, 0.1]),
    state="stopped before the update; the weights are intact",
    weights=WeightState.INTACT,
    fixes=[
        Fix(
            "Take log_softmax of the logits",
            verified=True,
            patch=f"--- a/train.py\n+++ b/train.py\n@@ -31 +31 @@\n-{SOURCE}\n+{CURED}\n",
            evidence="loss 0.0312, all gradients finite",
        ),
        Fix("Keep the argument away from 0: `x.clamp_min(1e-12)`"),
        Fix("Add 1e-50", failed=True),
    ],
)
WARNING = dataclasses.replace(
    ERROR, level="warning", action="skip", count=2, state="the step was skipped; the weights are intact", fixes=[]
)
NOTE = Finding(
    "empty-reduction",
    "a mean of nothing made a result NaN",
    phase="forward",
    step=400,
    op="mean",
    location=MEAN,
    records=[Record(index, source="Scans", sample=sample) for sample, index in enumerate((96, 97))],
    level="note",
    action="continue",
    count=3,
)
ALERT = Alert(
    "loss-spike",
    640,
    "the loss leapt to 41.5",
    LOG,
    samples=[5],
    records=[Record(77, "age", source="Scans", sample=5)],
    notes=["the median of the steps before it was 0.05."],
)
STOPPED = Report(
    steps=812,
    findings=[ERROR, NOTE],
    alerts=[ALERT],
    watched=["torch"],
    stopped=True,
    command=["python", "train.py", "--hf-token", "made-up"],
    exit_status=3,
)


@pytest.fixture(autouse=True)
def _plain_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("FORCE_COLOR", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)


def assert_as_snapshot(name, text):
    path = ROOT / "tests/snapshots" / name
    if os.environ.get("WHYNAN_UPDATE_SNAPSHOTS"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("error", Report(findings=[ERROR], stopped=True, exit_status=3)),
        ("warning", Report(steps=998, findings=[WARNING], actions={"skip": 2}, exit_status=0)),
        ("note", Report(findings=[NOTE], exit_status=0)),
        ("note_under_strict", Report(findings=[NOTE], failed=True, exit_status=0)),
        ("alert", Report(alerts=[ALERT], exit_status=0)),
    ],
)
def test_what_a_run_prints(name, report):
    stderr = io.StringIO()
    printer = LivePrinter(stderr)
    printer.update(report)
    printer.close(report)
    assert_as_snapshot(f"{name}.txt", stderr.getvalue())


def test_a_stored_report_of_the_first_format():
    stdout = io.StringIO()
    print_report(read_report(ROOT / "tests/fixtures/format1/report.json"), stdout)
    assert_as_snapshot("stored_report.txt", stdout.getvalue())


def test_the_json(tmp_path):
    write_json(tmp_path / "report.json", STOPPED)
    assert_as_snapshot("report.json", (tmp_path / "report.json").read_text(encoding="utf-8"))


def test_what_a_tracker_gets():
    assert_as_snapshot("tracker.txt", as_text(for_tracker(ERROR)) + as_text(for_tracker(ALERT)))


def test_the_annotations_for_github():
    assert_as_snapshot("github.txt", "\n".join(workflow_commands(Report(findings=[ERROR, WARNING, NOTE]))) + "\n")

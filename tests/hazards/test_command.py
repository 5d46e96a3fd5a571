"""`whynan check` from the outside, and how its reports are shown."""

import io
import json
import shutil

import pytest

from support.programs import ROOT, WHYNAN, execute, write_script
from whynan.launch.merge import merge
from whynan.model.finding import Coverage, Hazard, Location, Report, Witness
from whynan.reports.github import workflow_commands
from whynan.reports.html import render
from whynan.reports.storage import from_json, to_json
from whynan.reports.terminal import print_report

NEVER_TRAINS = """
import torch
optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters(), 0.1)
scaled = torch.randn(9, 2) * 2
"""


def report_with(condition="once <b>x</b> is 100%\n::stop-commands::", distance=5.0):
    witness = Witness(condition, "the step was run with `w` doubled", distance)
    hazard = Hazard("overflow", "exp made the loss inf", step=1, location=Location("a,b.py", 7), witness=witness)
    return Report(steps=3, watched=["torch"], hazards=[hazard], coverage=Coverage(2, 40, 1, 9, gaps=["the moon"]))


def test_a_hazard_is_shown_as_text_everywhere_and_survives_json():
    report, screen = report_with(), io.StringIO()
    print_report(report, screen)
    assert "hazard[overflow]: exp made the loss inf in a changed copy of step 1" in screen.getvalue()
    assert "whynan: not covered: the moon" in screen.getvalue() and "\n::" not in screen.getvalue()
    assert "once &lt;b&gt;x&lt;/b&gt;" in render(report) and "No hazard" not in render(report)
    (command,) = workflow_commands(report)
    assert command.startswith("::error title=whynan%3A overflow,file=a%2Cb.py,line=7,") and "100%25%0A::" in command
    assert from_json(Report, to_json(report)) == report


def test_of_two_ranks_the_nearer_witness_stands():
    merged = merge([report_with("far", 9.0), report_with("near", 1.0)])
    assert [hazard.witness.condition for hazard in merged.hazards] == ["near"] and merged.coverage.gaps == ["the moon"]


def check(folder, *arguments, env=None):
    outcome = execute([WHYNAN, "check", "--json", "report.json", *arguments], folder, env)
    outcome.report = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    return outcome


@pytest.mark.slow
def test_the_demos_fault_is_foreseen_and_the_patch_cures_it(tmp_path):
    pytest.importorskip("torch")
    shutil.copy(ROOT / "examples/digits_convnet.py", tmp_path)
    first = check(tmp_path, "digits_convnet.py", env={"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(tmp_path)})
    assert (first.status, first.report["steps"]) == (3, 3)
    assert "\n::error title=whynan%3A log-of-zero,file=digits_convnet.py,line=16," in first.stderr
    assert execute([WHYNAN, "fix", "report.json", "--apply"], tmp_path).status == 0
    second = check(tmp_path, "digits_convnet.py")
    assert (second.status, second.report["hazards"]) == (0, []) and "this is no proof" in second.stderr


@pytest.mark.slow
def test_the_program_and_its_workers_end_without_saving(tmp_path):
    pytest.importorskip("torch")
    code = """
        import torch
        net = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        try:
            for x in torch.utils.data.DataLoader(torch.randn(99, 2), 3, num_workers=1):
                net(x).mean().backward()
                print("step")
                optimizer.step()
        finally:
            open("checkpoint", "w")
    """
    outcome = check(tmp_path, "--steps", "2", write_script(tmp_path, code))
    assert (outcome.status, outcome.stdout) == (0, "step\nstep\n") and "Error" not in outcome.stderr
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.slow
@pytest.mark.parametrize("code", ["raise SystemExit(5)", "import numpy", NEVER_TRAINS], ids=["fails", "idle", "set-up"])
def test_a_program_without_steps_is_not_called_sound(tmp_path, code):
    pytest.importorskip("torch")
    outcome = check(tmp_path, write_script(tmp_path, code))
    assert (outcome.status, outcome.report["hazards"]) == (2, []) and "no step was searched" in outcome.stderr


@pytest.mark.slow
def test_a_check_in_which_whynan_failed_is_not_called_sound(tmp_path):
    pytest.importorskip("torch")
    code = """
        import torch, whynan.hazards.inspection
        net = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(9):
            if step == 2:  # one step has been searched by now
                whynan.hazards.inspection.inputs_of = None
            net(torch.randn(3, 2)).mean().backward()
            optimizer.step()
    """
    outcome = check(tmp_path, write_script(tmp_path, code), env={"WHYNAN_DEBUG": ""})
    assert (outcome.status, outcome.report["coverage"]["steps"]) == (2, 1)
    assert "whynan failed while checking a step for hazards" in outcome.stderr

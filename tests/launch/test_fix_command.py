"""What `whynan fix` does with the file, with a masked secret and with a note; and the levels in the other commands."""

import hashlib
import os
import sys

import pytest
from click.testing import CliRunner

from support.inprocess import watch_script
from whynan.cli import fix as fix_command
from whynan.cli import main
from whynan.fixes import diffs
from whynan.launch import trying
from whynan.launch.collector import Collector
from whynan.model.finding import Coverage, Finding, Fix, Report
from whynan.reports import storage

OLD = 'x = load("https://host.invalid/x.npy?sig=MADE_UP_SECRET").log()\n'
NEW = OLD.replace(".log()", ".log1p()")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_bytes(OLD.encode())
    return tmp_path / "train.py"


def curable(level="error"):
    hashes = {"train.py": hashlib.sha256(OLD.encode()).hexdigest()}
    fix = Fix("Change it", True, diffs.unified("train.py", OLD, NEW), file_hashes=hashes)
    return Finding("log-of-zero", "", op="log", level=level, fixes=[fix])


def fix(script, *options, findings=None, command=("python", "train.py")):
    storage.write_json(script.with_name("r.json"), Report(findings=findings or [curable()], command=list(command)))
    return CliRunner().invoke(main, ["fix", "r.json", *options])


def test_a_patch_is_stored_without_its_secret_and_is_printed_and_applied_with_it(script):
    assert fix(script).stdout == diffs.unified("train.py", OLD, NEW)
    assert "MADE_UP" not in script.with_name("r.json").read_text()
    assert (fix(script, "--apply").exit_code, script.read_text()) == (0, NEW)


def test_a_librarys_patch_is_printed_and_never_applied(script):
    finding = curable()
    own = finding.fixes[0]
    own.patch, own.library_patch = None, diffs.unified("train.py", OLD, "x = 0\n").replace("MADE_UP", "")
    shown = fix(script, findings=[finding])
    assert (shown.exit_code, shown.stdout.endswith("+x = 0\n")) == (0, True)
    assert (fix(script, "--apply", findings=[finding]).exit_code, script.read_text()) == (2, OLD)


def test_apply_refuses_a_patch_that_names_a_file_in_site_packages(script):
    name, finding = "site-packages/train.py", curable()
    script.with_name("site-packages").mkdir()
    moved = script.rename(script.parent / name)
    own = finding.fixes[0]
    own.patch, own.file_hashes = diffs.unified(name, OLD, NEW), {name: own.file_hashes["train.py"]}
    assert (fix(script, "--apply", findings=[finding]).exit_code, moved.read_text()) == (2, OLD)


@pytest.mark.skipif(sys.platform == "win32", reason="needs owners and links")
def test_apply_keeps_the_owner_and_the_links(script):
    real, hard = script.rename("real.py"), script.with_name("hard.py")
    script.symlink_to(real)
    hard.hardlink_to(real)
    if os.geteuid() == 0:
        os.chown(real, 4321, 8765)
    before = real.stat()
    assert fix(script, "--apply").exit_code == 0
    assert (script.is_symlink(), hard.read_text()) == (True, NEW)
    assert (real.stat().st_uid, real.stat().st_gid) == (before.st_uid, before.st_gid)


def test_a_write_that_fails_half_way_is_undone(script, monkeypatch):
    overwrite = fix_command._overwrite

    def on_a_full_disk(target, content):
        overwrite(target, content[: len(OLD)])
        if len(content) > len(OLD):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(fix_command, "_overwrite", on_a_full_disk)
    result = fix(script, "--apply")
    assert (result.exit_code, "No space left" in result.stderr, script.read_text()) == (2, True, OLD)


@pytest.fixture
def patched_run(monkeypatch):
    """Stands in for the run of the patched program. Its `findings` can be set, and its `command` is what was run."""
    report = Report(steps=5, watched=["torch"], exit_status=0)

    def supervise(command, options, json_path, html_path, environment):
        report.command = command
        storage.write_json(json_path, report)

    monkeypatch.setattr(trying, "supervise", supervise)
    return report


def test_a_masked_command_is_not_run_until_the_user_gives_it(script, patched_run):
    command = ["python", "train.py", "--api-key", "MADE_UP_KEY"]
    refused = fix(script, "--test", command=command)
    assert (refused.exit_code, patched_run.command) == (2, [])
    assert "whynan fix r.json --test -- python train.py --api-key '***'" in refused.stderr
    given = fix(script, "--test", "--", *command, command=command)
    assert (given.exit_code, patched_run.command, "MADE_UP_KEY" in given.output) == (0, command, False)


@pytest.mark.parametrize(
    ("patched", "left", "status"),
    [
        ("error", Finding("log-of-zero", "", op="log", level="note"), 0),
        ("error", Finding("overflow", "", level="warning"), 3),
        ("note", Finding("overflow", "", level="note"), 0),
        ("note", Finding("log-of-zero", "", op="log", level="note"), 3),
    ],
)
def test_a_note_fails_the_test_only_of_its_own_patch(script, patched_run, patched, left, status):
    patched_run.findings = [left]
    assert fix(script, "--test", findings=[curable(patched)]).exit_code == status


def test_the_patch_of_a_note_is_not_offered_for_an_error(script):
    result = fix(script, findings=[Finding("overflow", ""), curable("note")])
    assert (result.exit_code, result.stdout) == (1, "")


@pytest.mark.parametrize(
    ("is_check", "strict", "level", "status"),
    [
        (True, False, "note", 0),
        (True, True, "note", 0),
        (True, False, "warning", 3),
        (False, False, "warning", 0),
        (False, True, "note", 3),
    ],
)
def test_the_status_of_a_run_or_a_check_that_went_on(tmp_path, is_check, strict, level, status):
    coverage = Coverage(steps=1) if is_check else None
    storage.write_json(tmp_path / "1.json", Report(findings=[curable(level)], watched=["torch"], coverage=coverage))
    assert Collector([], tmp_path, None, None, is_check).close(0, strict=strict) == status


@pytest.mark.parametrize(("level", "status"), [("error", 3), ("warning", 3), ("note", 0)])
def test_a_replayed_finding_keeps_its_level(tmp_path, level, status):
    pytest.importorskip("torch")
    code = "import torch\nw = torch.zeros(1, requires_grad=True)\nw.sqrt().backward()\ntorch.optim.SGD([w]).step()"
    watch_script(tmp_path, code, capsule=tmp_path / "step")
    manifest = tmp_path / "step/capsule.json"
    manifest.write_text(manifest.read_text().replace('"level": "error"', f'"level": "{level}"'))
    result = CliRunner().invoke(main, ["replay", str(tmp_path / "step")])
    assert (result.exit_code, f"{level}[singular-gradient]" in result.stderr) == (status, True)

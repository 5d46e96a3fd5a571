"""`whynan run -- ./train` from end to end, and with each thing that it needs taken away."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import libtorch
from support.programs import WHYNAN, execute, whynan_run
from whynan.frameworks.libtorch.lines import bare_name
from whynan.launch import native, native_build
from whynan.model.options import Options

pytestmark = pytest.mark.slow

HEALTHY = "healthy_cleans_its_gradients"


def test_an_assert_ends_in_a_finding_and_status_3(scenarios, line_of, tmp_path):
    outcome = whynan_run(["--", "env", "A=1", str(scenarios), "own_assert"], tmp_path)
    assert (outcome.status, outcome.report["exit_status"], outcome.report["steps"]) == (3, -signal.SIGABRT, 4)
    assert outcome.stderr.index("Assertion") < outcome.stderr.index("error[divide-by-zero]")
    assert f"train.cpp:{line_of('zero_norm')} in loss_that_fails_at" in outcome.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == [".whynan", "report.json"]


def test_an_unnoticed_evaluation_runs_to_its_end_and_gets_a_note(scenarios, tmp_path):
    outcome = whynan_run(["--", str(scenarios), "validation_goes_on"], tmp_path)
    assert (outcome.status, outcome.report["exit_status"], outcome.stdout.count("validation")) == (0, 0, 3)
    assert outcome.stderr.count("whynan: note: ") == outcome.stderr.count("log-of-zero; 3 times") == 1


def test_a_segfault_stays_one(scenarios, tmp_path):
    outcome = whynan_run(["--", str(scenarios), "segfault"], tmp_path)
    assert (outcome.status, outcome.report["stopped"]) == (-signal.SIGSEGV, False)
    assert [finding["level"] for finding in outcome.report["findings"]] == ["note"]  # for a metric of 0 / 0
    assert "ended by signal 11" in outcome.stderr


def test_an_optimised_build_gives_the_inlined_line(watch):
    code = (Path(__file__).with_name("programs") / "optimised.cpp").read_text(encoding="utf-8")
    (finding,) = watch(libtorch.build(code, ("-std=c++20", "-O2", "-g", "-w"))).report.findings
    assert (finding.cause, finding.step, finding.location.function) == ("log-of-zero", 5, "surprise")
    assert finding.location.source.endswith("// the line to blame")


def test_without_debug_information_it_names_the_function_and_the_op(watch, scenarios, tmp_path):
    subprocess.run(["strip", "--strip-debug", scenarios, "-o", tmp_path / "train"], check=True)
    (finding,) = watch(tmp_path / "train", "own_exit").report.findings
    assert (finding.cause, finding.op, finding.location) == ("divide-by-zero", "div", None)
    assert any("`loss_that_fails_at`" in note and "-g" in note for note in finding.notes)


def test_without_torch_in_python_it_still_stops_before_the_update(watch, scenarios, line_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    watched = watch(scenarios, "exponential_overflows")
    (finding,) = watched.report.findings
    assert (watched.status, finding.cause, finding.step) == (3, "unknown", 3)
    assert finding.location.line == line_of("optimizer")
    assert "Install torch==" in finding.notes[0]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"CXX": "no-such-compiler"}, "no C++ compiler named no-such-compiler"),
        ({"WHYNAN_TORCH_INCLUDE": "."}, "libtorch's headers are not in ."),
        ({"CXX": "false"}, "did not compile against this libtorch"),
        ({"XDG_CACHE_HOME": os.devnull}, "Set XDG_CACHE_HOME"),
    ],
)
def test_a_program_that_cannot_be_watched_still_runs(scenarios, tmp_path, setting, message):
    outcome = whynan_run(["--", str(scenarios), HEALTHY], tmp_path, {"XDG_CACHE_HOME": str(tmp_path)} | setting)
    assert (outcome.status, outcome.stdout) == (0, execute([scenarios, HEALTHY], tmp_path).stdout)
    assert message in outcome.stderr
    assert outcome.report["watched"] == []
    assert "is not watched" in outcome.report["warnings"][0]


def test_strict_refuses_a_program_that_cannot_be_watched(scenarios, tmp_path):
    setting = {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    outcome = execute([WHYNAN, "run", "--strict", "--", scenarios, HEALTHY], tmp_path, setting)
    assert (outcome.status, outcome.stdout, "no C++ compiler" in outcome.stderr) == (2, "", True)


def test_a_program_without_libtorch_is_said_to_be_unwatched(tmp_path):
    outcome = whynan_run(["--", "echo", "hello"], tmp_path)
    assert (outcome.status, outcome.stdout) == (0, "hello\n")
    assert "nothing was watched" in outcome.stderr


def test_a_static_build_is_pointed_to_the_guard(tmp_path):
    program = tmp_path / "train"
    shutil.copy(shutil.which("true"), program)
    with program.open("ab") as file:
        file.write(b"aten::_local_scalar_dense")  # every build of libtorch holds the names of its ops
    assert "whynan::Guard" in native.prepare([str(program)], Options(), tmp_path).warning


def test_a_policy_that_cannot_be_honoured_is_refused_at_once(scenarios, tmp_path):
    outcome = execute([WHYNAN, "run", "--on-nan", "rollback", "--", scenarios, HEALTHY], tmp_path)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "Choose from: stop, skip, continue" in outcome.stderr


def test_the_recorder_compiles_without_a_warning():
    library = native_build.recorder_for(libtorch.torch_folder() / "lib/libtorch_cpu.so")
    assert library.with_suffix(".log").read_text() == ""


@pytest.mark.parametrize(
    ("demangled", "name"),
    [
        ("main", "main"),
        ("Net::forward(at::Tensor const&) const", "Net::forward"),
        ("at::Tensor (anonymous namespace)::loss<std::vector<int, A<int> > >(int)", "loss"),
        ("train()::{lambda(int)#1}::operator()(int) const", "train"),
        ("at::operator/(at::Tensor const&, at::Tensor const&)", "at::operator/"),
    ],
)
def test_function_names_lose_their_types(demangled, name):
    assert bare_name(demangled) == name

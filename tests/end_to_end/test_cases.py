"""Every program in tests/cases: a fault is named as labelled and truly, and a healthy or cured one is left alone."""

import contextlib
import math
import sys
from importlib.util import find_spec

import pytest

from support.cases import all_cases, assert_as_labelled, command_for, departure_from_header, run_arguments, run_case
from support.claims import assert_says_nothing_false, assert_true_of_the_stopped_program
from support.differential import assert_command_left_alone, assert_left_alone_in_process
from support.inprocess import watch_script
from whynan import NonFiniteError
from whynan.launch.replaying import replay
from whynan.reports.storage import to_json

pytestmark = pytest.mark.slow

CASES = all_cases("**/*")
FAULTY = [case for case in CASES if not case.healthy]


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def needs_own_process(case):
    """Graph mode and Keras's back end are chosen for the life of a process.

    The tag is also for a PyTorch fault that the run goes on past: its model is only called again once the process ends.
    """
    return (
        case.facts["framework"] in ("ddp", "libtorch", "tf1")
        or case.env not in ({}, {"KERAS_BACKEND": "tensorflow"})
        or case.path.parent.name == "untouched"
        or "own-process" in case.facts.get("tags", [])
    )


def may_have_notes(case):
    """Whether the program swallows a NaN of its own."""
    return case.path.parent.name == "handled" or "note" in case.facts.get("tags", [])


@pytest.fixture
def running(case, tmp_path, pytestconfig):
    """The block in which a test runs its case. On another version, it skips a program that fails by itself."""
    chosen = pytestconfig.getoption("frameworks")
    if not chosen and not find_spec(case.package):
        pytest.skip(f"needs {case.package}")

    @contextlib.contextmanager
    def block():
        try:
            yield
        except Exception:
            if chosen and (departure := departure_from_header(case, tmp_path)):
                pytest.skip(departure)
            raise

    yield block()
    if case.package == "keras" and "keras" in sys.modules:
        sys.modules["keras"].backend.clear_session()  # this also resets the precision policy


@for_each(FAULTY)
def test_the_fault_is_named(case, running, tmp_path):
    with running:
        if needs_own_process(case):
            outcome = run_case(case, tmp_path, "--strict")
            assert outcome.status == 3, outcome.stderr
            assert_as_labelled(case, outcome.finding)
            assert_says_nothing_false(case, outcome.finding)
            return
        watched = watch_script(tmp_path, case.code, capsule=tmp_path / "capsule")
        finding, *others = watched.findings
        assert_as_labelled(case, to_json(finding))
        assert_says_nothing_false(case, to_json(finding))
        assert all(other.level == "note" and may_have_notes(case) for other in others), watched.stderr
        if finding.level != "error":
            assert watched.error is None
            return
        assert isinstance(watched.error, NonFiniteError) or case.facts["crashes"] in str(watched.error)
        assert_true_of_the_stopped_program(case, watched, tmp_path)
        if case.facts["framework"] == "torch":
            (tmp_path / "train.py").unlink()
            assert_the_capsule_says_the_same(tmp_path / "capsule", finding)


def assert_the_capsule_says_the_same(capsule, finding):
    report = replay(capsule)
    again = report.findings[0]
    for key in ("cause", "location", "step", "why"):
        assert getattr(again, key) == getattr(finding, key)
    is_in_the_optimizer = finding.cause == "bad-weights" and finding.op is None
    assert bool(report.warnings) == (finding.cause == "no-gradients" or is_in_the_optimizer)  # no ops to replay


@for_each(CASES)
def test_a_healthy_or_cured_program_is_left_alone(case, running, tmp_path):
    notes = may_have_notes(case)
    with running:
        if needs_own_process(case):
            command = command_for(case, case.cured, tmp_path)
            watched = assert_command_left_alone(tmp_path, command, run_arguments(command), case.env, notes=notes)
        else:
            watched = assert_left_alone_in_process(tmp_path, case.cured, notes=notes)
        assert math.isfinite(float(watched.stdout.rpartition("final ")[2].split()[0]))


@for_each([case for case in FAULTY if (case.facts["framework"], case.facts["cause"]) == ("torch", ["divergence"])])
def test_a_divergence_ends_finite_under_rollback(case, running, tmp_path):
    with running:
        watched = watch_script(tmp_path, case.code, on_nan="rollback")
        assert watched.error is None
        assert watched.finding.action == "rollback"
        assert math.isfinite(float(watched.stdout.split()[-1]))

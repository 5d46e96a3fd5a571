"""`pytest --whynan`, in a session of its own."""

import re
import sys
from xml.etree import ElementTree

import pytest

from support.programs import ROOT, execute

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs" / "notebooks-and-pytest.md").read_text(encoding="utf-8")
MORE_TESTS = """

def test_swallows_the_error():
    try:
        train(0.0)
    except Exception:
        pass


def test_asserts_by_itself():
    weight = torch.zeros(3, requires_grad=True)
    loss = (0 * weight.log()).sum()
    assert not loss.isnan(), "my own words"


def test_fails_for_another_reason():
    train(1.0)
    assert 1 == 2


def test_leaves_an_evaluation_unnoticed():
    model = torch.nn.Linear(2, 1)
    with torch.no_grad():
        loss = torch.nn.functional.mse_loss(model(torch.zeros(3, 2).log()), torch.ones(3, 1))
        print("loss", loss.item())


def test_skips():
    pytest.skip("not today")


@pytest.mark.xfail(strict=True)
def test_known_to_fail():
    train(0.0)


class Case(__import__("unittest").TestCase):
    def test_in_unittest(self):
        train(0.0)
"""
SUITE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[-1] + MORE_TESTS


def run_pytest(folder, suite, *flags):
    (folder / "test_model.py").write_text(suite)
    command = [sys.executable, "-m", "pytest", "-p", "whynan.pytest_plugin", "--strict-markers", *flags]
    return execute(command, folder, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("suite")
    outcome = run_pytest(folder, SUITE, "--whynan", "--junitxml=results.xml")
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return outcome, {case.get("name"): next(iter(case), None) for case in cases}


def section(outcome, name):
    return re.split(r"\n___+ ", outcome.stdout.partition(f"{name} ___")[2])[0]


def test_only_the_right_tests_fail(session):
    outcome, results = session
    assert outcome.status == 1
    assert {name: "passed" if result is None else result.tag for name, result in results.items()} == {
        "test_from_ones": "passed",
        "test_from_zeros": "failure",
        "test_that_means_to_make_a_nan": "passed",
        "test_swallows_the_error": "failure",
        "test_asserts_by_itself": "failure",
        "test_fails_for_another_reason": "failure",
        "test_leaves_an_evaluation_unnoticed": "passed",
        "test_skips": "skipped",
        "test_known_to_fail": "skipped",
        "test_in_unittest": "failure",
    }


@pytest.mark.parametrize("name", ["test_from_zeros", "test_swallows_the_error", "test_in_unittest"])
def test_the_failure_is_the_finding(session, name):
    text = section(session[0], name)
    assert "error[singular-gradient]" in text and "--> test_model.py:8 in train" in text


def test_a_tests_own_error_is_kept(session):
    assert "my own words" in section(session[0], "test_asserts_by_itself")
    assert "error[log-of-zero]" in section(session[0], "test_asserts_by_itself")
    assert "whynan" not in section(session[0], "test_fails_for_another_reason")


def test_without_the_flag_it_imports_nothing_more(tmp_path):
    suite = """
import sys, pytest

@pytest.mark.no_whynan
def test_imports():
    assert [name for name in sys.modules if name.startswith(("whynan.", "numpy"))] == ["whynan.pytest_plugin"]
"""
    outcome = run_pytest(tmp_path, suite)
    assert outcome.status == 0, outcome.stdout

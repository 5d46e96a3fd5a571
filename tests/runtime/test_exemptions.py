"""`# whynan: ignore`, `whynan.ignore()`, and the paths and causes in `[tool.whynan]`."""

import sys

import pytest

import whynan
from support.inprocess import watch_script
from support.programs import execute, whynan_run, write_script

FIT = """
import numpy as np, whynan

def fit(smallest):
    x, w = np.array([1.0, smallest]), np.ones(2)
    for step in range(50):
        loss = np.mean(
            x * np.log(x * w)
        )
        w -= 0.001 * loss
    return loss
"""
AFTERWARDS = """
w = np.ones(2)
for step in range(50):
    w -= 0.1 * np.sqrt(w @ w - 5)
"""

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _not_under_whynan_run(monkeypatch):
    monkeypatch.delenv("WHYNAN_FOLDER", raising=False)


EXEMPT = {
    "the origin's statement": (FIT.replace("        )\n", "        )  # whynan: ignore\n") + "print(fit(0.0))", ""),
    "a caller's line": (FIT + "loss = fit(0.0)  # whynan: ignore (on purpose)\nprint(loss)", ""),
    "a block": (FIT + "with whynan.ignore():\n    loss = fit(0.0)\nprint(loss)", ""),
    "a cause": (FIT + "print(fit(0.0))", 'ignore-causes = ["log-of-zero"]'),
}


@pytest.mark.parametrize("name", EXEMPT)
def test_what_is_exempt_runs_to_its_end_and_the_rest_is_still_watched(name, tmp_path):
    code, setting = EXEMPT[name]
    write_script(tmp_path, f"[tool.whynan]\n{setting}", "pyproject.toml")
    ran = watch_script(tmp_path, code)
    assert (ran.error, ran.findings, ran.stdout) == (None, [], "nan\n")
    ran = watch_script(tmp_path, code + AFTERWARDS)
    assert [finding.cause for finding in ran.findings] == ["out-of-domain"], ran


@pytest.mark.parametrize("ending", ["fit(0.0), '# whynan: ignore'", "# whynan: ignore\nfit(0.0)"])
def test_the_words_count_only_as_a_comment_on_the_statement(ending, tmp_path):
    assert isinstance(watch_script(tmp_path, FIT + ending).error, whynan.NonFiniteError)


def test_the_stop_says_how_to_exempt_it_in_the_terminal_and_on_the_page(tmp_path):
    outcome = whynan_run(["--html", "page.html", write_script(tmp_path, FIT + "fit(0.0)")], tmp_path)
    advice = "= allow: if this is on purpose, put `# whynan: ignore` on line 7, or use `with whynan.ignore():`\n"
    assert advice in outcome.stderr
    assert "<code># whynan: ignore</code> on line 7" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("path", "status"), [("sweeps", 0), ("*/lr_*.py", 0), ("sweep", 3)])
def test_a_path_is_exempt_in_the_processes_that_run_starts(path, status, tmp_path):
    project = tmp_path / "a [b]"
    (project / "sweeps").mkdir(parents=True)
    write_script(project, f'[tool.whynan]\nignore-paths = ["{path}"]', "pyproject.toml")
    write_script(project, FIT + "print(fit(0.0))", "sweeps/lr_finder.py")
    assert whynan_run(["lr_finder.py"], project / "sweeps").status == status


def test_the_pytest_plugin_reads_the_table(tmp_path):
    write_script(tmp_path, FIT + "def test_it():\n    fit(0.0)", "test_it.py")
    command = [sys.executable, "-m", "pytest", "-p", "whynan.pytest_plugin", "--whynan"]
    statuses = []
    for setting in ('on-nan = "continue"', 'ignore-causes = ["log-of-zero"]', "ignore = 1"):
        write_script(tmp_path, f"[tool.whynan]\n{setting}", "pyproject.toml")
        outcome = execute(command, tmp_path, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        statuses.append(outcome.status)
    assert statuses == [pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.OK, pytest.ExitCode.USAGE_ERROR]
    assert "unknown key 'ignore'" in outcome.stderr

"""`%%whynan` in a real kernel."""

import re
import sys

import pytest

from support.programs import ROOT

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")
pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs" / "notebooks-and-pytest.md").read_text(encoding="utf-8")
LOAD, TRAIN, _ = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
CELLS = {
    "load": LOAD,
    "manual": TRAIN,
    "afterwards": "weight.tolist(), step",
    "helper": """\
def fit(start):
    w = torch.full([3], start, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.1)
    w.sqrt().sum().backward()  # <b>&</b>
    optimizer.step()
    return round(w[0].item(), 2)""",
    "other cell": "%%whynan\nfit(0.0)",
    "blank lines": TRAIN.replace("%%whynan\n", "%%whynan\n\n\n%env A=1\n"),
    "healthy": "%%whynan\nprint('training')\nresult = fit(1.0)\nresult",
    "skip": "%%whynan --on-nan skip\nfit(0.0), fit(0.0)",
    "unwatched": "fit(0.0)",
    "own error": "%%whynan\nfit(1.0)\n{}['key']",
    "syntax error": "%%whynan\nx = (",
    "no work": "%%whynan\nx = 1",
    "evaluation": """%%whynan
model = torch.nn.Linear(2, 1)
with torch.no_grad():
    loss = torch.nn.functional.mse_loss(model(torch.zeros(3, 2).log()), torch.ones(3, 1))
    print("loss", loss.item())
print("went on")""",
    "bad option": "%%whynan --on-nan ignore\nprint('ran')",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    from jupyter_client import AsyncKernelManager

    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("notebook")
    manager = AsyncKernelManager(transport="ipc" if sys.platform == "linux" else "tcp")
    manager.kernel_spec.argv[0] = sys.executable
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS.values()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        patch.chdir(folder)
        nbclient.NotebookClient(notebook, manager, allow_errors=True, timeout=300).execute(cleanup_kc=True)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def test_the_finding_shows_inline_with_the_cells_line_and_ends_the_cell(outputs):
    shown, error = outputs["manual"]
    assert "Cell In[2]:8" in shown.data["text/html"] and "weight.square().sum().sqrt()" in shown.data["text/html"]
    assert "error[singular-gradient]" in shown.data["text/plain"]
    assert error.ename == "NonFiniteError" and len(error.traceback) == 1 and "Cell In[2]:8" in error.traceback[0]


def test_the_variables_are_left_intact(outputs):
    assert outputs["afterwards"][0].data["text/plain"] == "([0.0, 0.0, 0.0], 0)"


def test_a_line_in_another_cell_is_named_and_stays_text(outputs):
    html = outputs["other cell"][0].data["text/html"]
    assert "Cell In[4]:4" in html and "# &lt;b&gt;&amp;&lt;/b&gt;" in html


def test_blank_lines_and_magics_keep_the_line_numbers(outputs):
    assert "Cell In[6]:11" in outputs["blank lines"][-1].traceback[0]


def test_a_healthy_cell_gives_only_its_own_output(outputs):
    printed, result = outputs["healthy"]
    assert (printed.text, result.data["text/plain"]) == ("training\n", "0.95")


def test_skip_shows_the_finding_once_and_goes_on(outputs):
    shown, summary, result = outputs["skip"]
    assert "warning[singular-gradient]" in shown.data["text/plain"]
    assert "skipped 2 steps" in summary.text and "Cell In[4]:4" in summary.text
    assert result.data["text/plain"] == "(0.0, 0.0)"


def test_later_cells_are_not_watched(outputs):
    assert [output.data["text/plain"] for output in outputs["unwatched"]] == ["-inf"]


def test_the_cells_own_errors_pass_through(outputs):
    assert [output.ename for output in outputs["own error"] + outputs["syntax error"]] == ["KeyError", "SyntaxError"]
    assert "notebook.py" not in "".join(outputs["own error"][0].traceback)


def test_a_nan_in_an_evaluation_gets_a_note_and_does_not_fail_the_cell(outputs):
    text = "".join(output.text for output in outputs["evaluation"])
    assert "went on" in text and text.count("whynan: note: ") == 1


def test_it_says_when_nothing_was_watched(outputs):
    assert "nothing was watched" in outputs["no work"][0].text


def test_a_bad_option_is_refused_before_the_cell_runs(outputs):
    (refusal,) = outputs["bad option"]
    assert "invalid choice: 'ignore'" in refusal.text

import ast
import hashlib
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from whynan.cli import main
from whynan.fixes import diffs
from whynan.fixes.script import EditableFile
from whynan.fixes.writing import replacement, spell, with_keyword
from whynan.model.finding import Finding, Fix, Location, Report
from whynan.model.trial import TrialError
from whynan.reports import storage


def script_of(text):
    return EditableFile("train.py", "train.py", text, "digest")


def find(script, text):
    return [n for n in ast.walk(script.tree) if isinstance(n, ast.expr) and ast.unparse(n) == text][-1]


@pytest.mark.parametrize(
    ("text", "target", "form", "wanted"),
    [
        ("y = a / b", "b", "_0 + 1e-6", "y = a / (b + 1e-6)"),
        ("y = a / (b - c)", "b - c", "_0.abs()", "y = a / (b - c).abs()"),
        ("y = a / (b - c)", "b - c", "f(_0)", "y = a / f(b - c)"),
        ("y = log(b - c)", "b - c", "_0.abs()", "y = log((b - c).abs())"),
        ("y = log(b)", "b", "_0 + 1e-6", "y = log(b + 1e-6)"),
        ("y = b.log()", "b", "_0 + 1e-6", "y = (b + 1e-6).log()"),
        ("y = a ** b", "a", "-f(_0)", "y = (-f(a)) ** b"),
        ("y = f(-a)", "-a", "_0**2", "y = f((-a)**2)"),
        ("y = a / (  # why\n    b - c\n)", "b - c", "_0.abs()", "y = a / (  # why\n    (b - c).abs()\n)"),
        ("é = 'ü' * log(ß)  # ñ", "ß", "_0.abs()", "é = 'ü' * log(ß.abs())  # ñ"),
        ("\ufeffy = log(b)\r\n", "b", "_0.abs()", "\ufeffy = log(b.abs())\r\n"),
        ("def f():\n\treturn(a)", "a", "g(_0)", "def f():\n\treturn(g(a))"),
        ("if c: pass\nelif a / b: pass", "b", "_0 + 1", "if c: pass\nelif a / (b + 1): pass"),
        ("y = a if b else c", "a", "_0 if d else 0", "y = (a if d else 0) if b else c"),
        ("y = (a\n     .b)", "a.b", "_0.abs()", "y = (a\n     .b.abs())"),
    ],
)
def test_an_edit_keeps_the_text_round_it_and_the_meaning(text, target, form, wanted):
    script = script_of(text)
    node = find(script, target)
    assert script.edited([replacement(script, node, form, [node])]) == wanted


@pytest.mark.parametrize(
    ("imports", "wanted", "added"),
    [
        ("import torch.nn.functional as Fn", "Fn.softplus(_0)", []),
        ("from torch import nn", "nn.functional.softplus(_0)", []),
        ("import torch as th", "th.nn.functional.softplus(_0)", []),
        ("from torch.nn.functional import softplus", "softplus(_0)", []),
        ("import os\r\n", "F.softplus(_0)", ["import torch.nn.functional as F\r\n"]),
        ("import torch\nimport torch.nn.functional as F\nF = 3", "torch.nn.functional.softplus(_0)", []),
    ],
)
def test_a_form_uses_the_files_own_aliases(imports, wanted, added):
    spelled = spell(script_of(imports), "torch.nn.functional.softplus(_0)")
    assert (spelled.text, [edit.text for edit in spelled.imports]) == (wanted, added)


def test_no_import_takes_the_name_of_a_variable():
    with pytest.raises(TrialError):
        spell(script_of("import os\nnp = 3"), "numpy.maximum(_0, 1)")


@pytest.mark.parametrize(
    ("between", "same"),
    [
        ("pass", True),
        ("z = 0", False),
        ("z += 1", False),
        ("z[0] = 1", False),
        ("z.relu_()", False),
        ("if a: z = 1", False),
    ],
)
def test_an_earlier_operand_is_only_used_while_it_is_unchanged(between, same):
    script = script_of(f"for x in data:\n    z = f(x)\n    p = softmax(z)\n    {between}\n    y = log(p)")
    use = find(script, "log(p)")
    assert script.means_the_same(script.definition(use.args[0]).args[0], use) is same


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Adam()", "Adam(eps=1)"),
        ("Adam(p, eps=0, lr=1)", "Adam(p, eps=1, lr=1)"),
        ("Adam(\n    p,  # all (of them)\n)", "Adam(\n    p, eps=1,  # all (of them)\n)"),
        ("s = load()\nAdam(**s)", None),
    ],
)
def test_a_keyword_is_set_where_it_is_written(text, wanted):
    script = script_of(text)
    edit = with_keyword(script, script.tree.body[-1].value, "eps", "1")
    assert (edit and script.edited([edit])) == wanted


def test_a_line_that_was_edited_during_the_run_is_not_patched():
    ran = Location("train.py", 1, None, 4, 1, 10, "y = log(p)")
    assert script_of("y = log(p)\n").node_at(ran) is not None
    assert script_of("y = exp(q)\n").node_at(ran) is None


TEXTS = st.lists(st.sampled_from(["a", "-- b", "\\", "@@ -1", "\n", "\n", "\r\n", "\f"]), max_size=30).map("".join)


@given(TEXTS.filter(bool), TEXTS)
def test_a_diff_turns_the_old_text_into_the_new(old, new):
    assert diffs.applied(diffs.unified("f.py", old, new), old) == new


OLD, NEW = "# é\r\nx = 1\r\ny = log(p)", "# é\r\nx = 1\r\ny = log(p + 1e-6)"


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(name="my train.py", old=OLD, new=NEW, encoding="utf-8", **changes):
        (tmp_path / name).write_bytes(old.encode(encoding))
        hashes = {name: hashlib.sha256(old.encode(encoding)).hexdigest()}
        fix = Fix("Add", **{"verified": True, "patch": diffs.unified(name, old, new), "file_hashes": hashes} | changes)
        storage.write_json(tmp_path / "r.json", Report(findings=[Finding("log-of-zero", "", fixes=[fix])]))
        return tmp_path / name

    monkeypatch.chdir(tmp_path)
    return write


def fix(*options):
    return CliRunner().invoke(main, ["fix", "r.json", *options])


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_printed_patch_is_for_git_apply_and_showing_it_changes_nothing(project):
    path = project()
    shown = fix()
    assert (shown.exit_code, path.read_bytes()) == (0, OLD.encode())
    subprocess.run(["git", "apply", "-"], input=shown.stdout_bytes, check=True, capture_output=True)
    assert path.read_bytes() == NEW.encode()


def test_apply_keeps_encoding_line_ends_and_mode_and_refuses_a_second_time(project):
    head = "# coding: latin-1\r\n"
    path = project(old=head + OLD, new=head + NEW, encoding="latin-1")
    path.chmod(0o750)
    mode = path.stat().st_mode
    assert fix("--apply").exit_code == 0
    again = fix("--apply")
    assert (again.exit_code, "has changed since the run" in again.stderr) == (2, True)
    assert (path.read_bytes(), path.stat().st_mode) == ((head + NEW).encode("latin-1"), mode)
    assert sorted(file.name for file in path.parent.iterdir()) == ["my train.py", "r.json"]


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"verified": False}, 1, "no verified patch"),
        ({"patch": "nonsense"}, 2, "names no file"),
        ({"patch": diffs.unified("my train.py", "other\n", "text\n")}, 2, "does not fit line 1"),
        ({"patch": diffs.unified("../elsewhere.py", OLD, NEW)}, 2, "outside this folder"),
        ({"patch": diffs.unified("gone.py", OLD, NEW)}, 2, "there is no gone.py here"),
    ],
)
def test_apply_says_why_it_changes_nothing(project, changes, status, message):
    path = project(**changes)
    result = fix("--apply")
    assert (result.exit_code, message in result.stderr, path.read_bytes()) == (status, True, OLD.encode())

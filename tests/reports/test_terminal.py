import io

import pytest

from whynan.model.finding import Finding, Fix, Hop, Location, Trend
from whynan.reports.terminal import print_finding

SOURCE = "    loss = -(onehot * torch.log(probs)).sum(1).mean()"
PATCH = f"--- a/train.py\n+++ b/train.py\n@@ -30,2 +30,2 @@\n context\n-{SOURCE}\n+    loss = stable()\n"


def finding(**changes):
    location = Location("train.py", 31, "train_step", 22, 31, 38, SOURCE)
    fields = {
        "phase": "forward",
        "step": 812,
        "location": location,
        "label": "2 of 640 values are -inf",
        "why": "`probs[17, 4]` is exactly 0.",
        "path": [Hop("log", "-inf", "forward", location)],
        "symptom": "the loss",
        "samples": [17, 52],
        "fixes": [Fix("Use log_softmax", True, PATCH, "loss 0.03"), Fix("Add 1e-50", failed=True)],
    }
    return Finding("log-of-zero", "log(0) made the loss NaN", **(fields | changes))


def rendered(item, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    print_finding(item, file)
    file.seek(0)
    return file.read()


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def test_the_whole_screen():
    assert rendered(finding()) == (
        "\n"
        "error[log-of-zero]: log(0) made the loss NaN in step 812\n"
        "  --> train.py:31 in train_step, forward pass\n"
        "   |\n"
        f"31 | {SOURCE}\n"
        "   |                       ^^^^^^^^^^^^^^^^ 2 of 640 values are -inf\n"
        "   |\n"
        "   = why:   `probs[17, 4]` is exactly 0.\n"
        "   = path:  log -> -inf (line 31), the loss\n"
        "   = batch: samples 17 and 52\n"
        "\n"
        "fix: Use log_softmax (tested on the failing step: loss 0.03)\n"
        f"31 - {SOURCE}\n"
        "31 +     loss = stable()\n"
        "tried, and no help: Add 1e-50\n"
        "\n"
    )


def test_a_narrow_terminal_keeps_the_marks_under_the_expression(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    lines = rendered(finding(fixes=[])).splitlines()
    assert max(map(len, lines)) <= 40
    marks = next(number for number, line in enumerate(lines) if "^" in line)
    assert lines[marks - 1][lines[marks].index("^") :].startswith("torch.log(probs)")


def test_the_users_text_is_neither_markup_nor_an_escape():
    text = rendered(finding(module="[red]x[/red]\x1b[2J", why="\x1b]0;title\x07"))
    assert "[red]x[/red]" in text and "\x1b" not in text and "\x07" not in text


def test_no_color_wins_over_a_terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in rendered(finding())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in rendered(finding())


@pytest.mark.parametrize(("encoding", "spark"), [("utf-8", "▁▃▆█"), ("ascii", "_-*@")])
def test_growth_is_drawn_in_what_the_terminal_can_show(encoding, spark):
    trend = Trend([0, 1, 2, 3], [1, 1e3, 1e6, 1e9], [None] * 4, [None] * 4, [None] * 4, onset=0)
    assert f"loss     {spark} 1 (step 0) to 1e+09 (step 3)" in rendered(finding(trend=trend, module="é"), encoding)


def test_a_librarys_patch_is_shown_with_its_file():
    fix = Fix("Guard it", True, file_hashes={"kornia/angles.py": ""}, library_patch=PATCH)
    text = rendered(finding(fixes=[fix]))
    assert "in: the installed library's kornia/angles.py" in text and "31 +     loss = stable()" in text

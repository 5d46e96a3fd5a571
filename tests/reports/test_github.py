"""GitHub keeps the first ten annotations of each kind in a step."""

from whynan.model.finding import Finding, Hazard, Location, Report, Witness
from whynan.reports.github import workflow_commands


def hazards(count):
    witness = Witness("the logits grow", "the weights times 10", 10)
    return [Hazard("overflow", "exp", location=Location("train.py", n + 1), witness=witness) for n in range(count)]


def test_ten_of_a_kind_each_keep_their_line():
    commands = list(workflow_commands(Report(hazards=hazards(10))))
    assert len(commands) == 10 and all("file=train.py" in command for command in commands)


def test_the_gravest_come_first_and_the_tenth_sums_up_the_rest():
    findings = [Finding("bad-input", "a gap", level="note"), Finding("divergence", "growth")]
    first, *others, rest, note = workflow_commands(Report(findings=findings, hazards=hazards(11)))
    assert first.startswith("::error title=whynan%3A divergence::")
    assert [f"line={n + 1}," in command for n, command in enumerate(others)] == [True] * 8
    assert rest == "::error title=whynan%3A 3 more::" + "%0A".join(f"overflow at train.py:{n}" for n in (9, 10, 11))
    assert note.startswith("::notice ")

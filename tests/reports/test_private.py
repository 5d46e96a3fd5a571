"""Secrets stay out of every report, and the data's values out of a tracker. Every secret here is made up."""

import json
import shlex

import pytest

from support.inprocess import watch_script
from support.programs import whynan_run, write_script
from whynan.model.finding import Alert, Finding, Hazard, Location, Record, Report, Witness
from whynan.reports import private
from whynan.reports.closing import in_brief, signed
from whynan.reports.github import workflow_commands
from whynan.reports.html import render_inline
from whynan.reports.storage import to_json
from whynan.reports.terminal import as_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://host.invalid/a.png?sig=0123456789&page=2", "https://host.invalid/a.png?sig=**********&page=2"),
        ('read("s3://b/k?X-Amz-Signature=abc%2F123")', 'read("s3://b/k?X-Amz-Signature=*********")'),
        ("https://host.invalid/?token=abcd#part", "https://host.invalid/?token=****#part"),
        ("postgres://ann:p@ss@db.invalid:5432/x failed", "postgres://********@db.invalid:5432/x failed"),
        ("https://0123456789abcdef@host.invalid/r.git", "https://****************@host.invalid/r.git"),
        ("login('hf_" + "aB3" * 11 + "')", "login('" + "*" * 36 + "')"),
    ],
)
def test_a_secret_is_masked_with_the_columns_kept(text, expected):
    assert private.mask(text) == private.mask(expected) == expected
    assert private.unmask(expected, f"before {text} after") == text


@pytest.mark.parametrize(
    "text",
    [
        "https://host.invalid:8080/data.csv?download=true",
        "ssh://git@host.invalid/repo",
        'f"https://host.invalid/rows?offset={first_row_of_the_page}"',
        "loss = hf_model_name_or_path_from_the_config(task-with-a-rather-long-name-in-it)",
    ],
)
def test_ordinary_text_stays(text):
    assert private.mask(text) == text


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train.py --hf-token abc --lr 0.1", "train.py --hf-token *** --lr 0.1"),
        ("train.py '--db_password=two words'", "train.py --db_password=***"),
        ("env WANDB_API_KEY=abc AWS_ACCESS_KEY_ID=d train.py", "env WANDB_API_KEY=*** AWS_ACCESS_KEY_ID=*** train.py"),
        ("train.py +logger.apiKey=abc", "train.py +logger.apiKey=***"),
        (
            "sh -c 'cd a; A_SECRET=x python train.py --token y -v'",
            "sh -c 'cd a; A_SECRET=*** python train.py --token *** -v'",
        ),
        ("""train.py '{"token": "a b", "lr": 1}'""", """train.py '{"token": ***, "lr": 1}'"""),
        ("train.py -H 'Authorization: Bearer abc'", "train.py -H 'Authorization: Bearer ***'"),
        ("train.py --data https://u:p@host.invalid/x", "train.py --data https://***@host.invalid/x"),
        ("train.py --use-auth-token --max-tokens 9 --tokenizer t5 --pad_token P --key-dim 4 --prompt 'a key is'", None),
    ],
)
def test_a_command_loses_its_secrets_and_nothing_else(command, expected):
    assert private.mask_command(shlex.split(command)) == shlex.split(expected or command)


def test_two_secrets_that_look_alike_are_not_put_back_by_guessing():
    text = "https://host.invalid/?sig=AAAAAAAA https://host.invalid/?sig=BBBBBBBB"
    assert private.unmask(private.mask(text), text) == private.mask(text)


def test_no_form_of_a_finding_holds_a_secret():
    url = f"https://host.invalid/{'long/' * 40}scan.png?sig=MADE_UP_SECRET"
    source = f'x = load("{url}").log()'
    start = source.index("SECRET")  # a long line is cut around its underlined part
    location = Location("train.py", 3, column=start, end_column=len(source), source=source)
    finding = Hazard("bad-input", url, location=location, records=[Record(4, file=url)], witness=Witness(url, url, 0))
    forms = as_text(finding), render_inline(finding), signed(in_brief(finding))
    for form in (*forms, *workflow_commands(Report(hazards=[finding]))):
        assert "SECRET" not in form and "***" in form
    assert finding.records[0].file == url


SIGNED_FILES = """
    import torch

    class Clips(torch.utils.data.Dataset):
        def __init__(self):
            self.files = [f"https://store.invalid/clip{i}.wav?sig=" + "MADE_UP_SIGNATURE" for i in range(12)]
            self.rows = [{"id": f"PERSON-{i}", "path": name} for i, name in enumerate(self.files)]
            self.samples = torch.ones(12, 3)
            self.samples[9, 1] = -987.0
        def __len__(self): return 12
        def __getitem__(self, i): return self.samples[i]

    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.utils.data.DataLoader(Clips(), 4):
        model(batch.log()).sum().backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_nothing_that_a_run_stores_or_prints_holds_a_secret(tmp_path):
    pytest.importorskip("torch")
    script = write_script(tmp_path, SIGNED_FILES)
    outcome = whynan_run(["--html", "page.html", "--capsule", "step", script, "--hub-token", "MADE_UP_TOKEN"], tmp_path)
    assert outcome.report["command"][1:] == ["train.py", "--hub-token", "***"]
    assert outcome.finding["records"][0]["file"] == "https://store.invalid/clip9.wav?sig=" + "*" * 17
    assert "MADE_UP" not in outcome.stderr
    for name in ("report.json", "page.html", "step/capsule.json"):
        assert "MADE_UP" not in (tmp_path / name).read_text(encoding="utf-8")


def test_a_tracker_gets_the_position_of_a_record_and_none_of_its_values(tmp_path):
    pytest.importorskip("torch")
    received = []
    finding = watch_script(tmp_path, SIGNED_FILES, send_to=received.append).finding
    (sent,) = received
    assert (sent.cause, sent.step, sent.location.line) == ("out-of-domain", 2, 16)
    assert "record 9 of `Clips`" in as_text(sent)
    for value in ("-987", "PERSON-9", "clip9"):
        assert value in json.dumps(to_json(finding)) and value not in json.dumps(to_json(sent))


def test_an_alert_for_a_tracker_keeps_only_the_position_too():
    alert = Alert(
        "loss-spike", 7, "the loss leapt", records=[Record(3, "age", "PERSON-3", "a.csv")], notes=["age: 212"]
    )
    assert private.for_tracker(alert) == Alert("loss-spike", 7, "the loss leapt", records=[Record(3, "age")])
    assert private.for_tracker(Finding("overflow", "exp(212) overflowed")).title == "a non-finite value was met"

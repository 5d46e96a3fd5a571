"""The data, the weights and the settings that the program starts with."""

import pytest

from support.checking import check_script, marked

torch = pytest.importorskip("torch")

PROGRAM = """
import math, torch
torch.manual_seed(0)
table = torch.randn(200, 5)

class Readings(torch.utils.data.Dataset):
    def __len__(self):
        return len(table)

    def __getitem__(self, index):
        return {{"features": table[index, :4] * 2, "target": table[index, 4], "file": str(index)}}

collate, net = torch.utils.data.default_collate, torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(net.parameters())
{setup}
loader = torch.utils.data.DataLoader(Readings(), 8, collate_fn=collate)
for batch in loader:
    loss = (net(batch["features"])[:, 0] - batch["target"]).square().mean()  # HERE
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def check(folder, setup, **options):
    return check_script(folder, PROGRAM.format(setup=setup), **options)


def test_the_records_that_are_not_finite_are_named(tmp_path):
    report = check(tmp_path, "table[[90, 150], 2] = math.nan")
    assert marked(report) == [("bad-input", True)] and report.coverage.records == 200
    assert [(one.index, one.source) for one in report.hazards[0].records] == [(90, "Readings"), (150, "Readings")]


def test_a_record_that_the_loader_mends_is_left_alone(tmp_path):
    mend = "collate = lambda items, plain=collate: plain([i | {'features': i['features'].nan_to_num()} for i in items])"
    report = check(tmp_path, f"table[90, 2] = math.nan\n{mend}")
    assert (report.hazards, report.coverage.notes, report.coverage.records) == ([], [], 200)


@pytest.mark.parametrize(("size", "causes", "notes"), [(1e4, [], 1), (1e30, ["overflow"], 0)])
def test_an_extreme_record_is_a_hazard_only_if_the_step_fails_with_it(tmp_path, size, causes, notes):
    report = check(tmp_path, f"table[120, 4] = {size}")
    assert [hazard.cause for hazard in report.hazards] == causes
    assert [note.startswith("look at record 120, which holds an extreme") for note in report.coverage.notes] == [
        True
    ] * notes


def test_data_that_is_left_unread_is_counted(tmp_path):
    coverage = check(tmp_path, "", data_seconds=1e-9).coverage
    assert coverage.gaps == ["the data from record 1 on, for lack of time. Raise --data-seconds"]
    assert (coverage.records, coverage.all_records) == (1, 200)


def test_a_slow_dataset_shows_its_progress(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr("whynan.hazards.dataset.print", lambda line, file: said.append(line), raising=False)
    monkeypatch.setattr("whynan.hazards.dataset._PROGRESS_EVERY_S", 0)
    check(tmp_path, "")
    assert "whynan: reading record 150 of 200" in said


def test_a_record_that_cannot_be_read_is_named(tmp_path):
    coverage = check(tmp_path, "Readings.__len__ = lambda self: 201").coverage
    assert coverage.gaps[0].startswith("the data from record 200 on, which raised IndexError")


def test_a_table_from_before_its_gaps_were_filled_is_not_taken_for_the_data(tmp_path):
    code = """
        import numpy as np, torch
        raw = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
        raw[150, 1] = np.nan
        filled, net = np.where(raw == raw, raw, np.float32(0.5)), torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for start in range(0, 200, 10):
            net(torch.tensor(filled[start : start + 10])).mean().backward()
            optimizer.step()
    """
    report = check_script(tmp_path, code)
    assert report.hazards == [] and report.coverage.records == 200


def test_a_bad_row_of_an_embedding_is_found_before_it_is_looked_up(tmp_path):
    code = """
        import torch
        embed = torch.nn.Embedding(50, 4)
        embed.weight.data[41] = torch.nan
        optimizer = torch.optim.SGD(embed.parameters(), 0.01)
        for step in range(9):
            embed(torch.randint(40, (6, 5))).square().mean().backward()
            optimizer.step()
    """
    (hazard,) = check_script(tmp_path, code).hazards
    assert hazard.cause == "bad-weights" and "row 41 of `weight`" in hazard.witness.condition


def test_an_epsilon_of_0_is_flagged(tmp_path):
    (note,) = check(tmp_path, "optimizer = torch.optim.Adam(net.parameters(), eps=1e-50)").coverage.notes
    assert note.startswith("Adam has an epsilon of 1e-50, which is 0 in float32")


TEXTS = """
import torch, torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader
torch.manual_seed(0)
rows = []
for index in range(60):
    ids = torch.randint(1, 32, ({length} if index in (41, 57) else 8 + index % 9,))
    rows.append(dict(ids=ids, labels=ids.masked_fill(torch.arange(len(ids)) < (99 if index in (41, 57) else 3), -100)))

def collate(items):
    return {{key: pad_sequence([one[key] for one in items], True, pad) for key, pad in (("ids", 0), ("labels", -100))}}

model = torch.nn.Sequential(torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32))
optimizer = torch.optim.AdamW(model.parameters())
for batch in DataLoader(ConcatDataset([rows[:30], rows[30:]]), {size}, collate_fn=collate):
    logits = model(batch["ids"])[:, :-1]
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())  # HERE
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("size", [1, 2])
def test_texts_without_a_label_are_a_hazard_where_they_can_fill_a_batch(tmp_path, length, size):
    report = check_script(tmp_path, TEXTS.format(length=length, size=size))
    assert marked(report) == [("empty-reduction", True)]
    assert [record.index for record in report.hazards[0].records] == [41, 57]
    assert (report.coverage.records, report.coverage.all_records) == (60, 60)


def test_texts_without_a_label_are_listed_where_they_do_no_harm(tmp_path):
    report = check_script(tmp_path, TEXTS.format(length=12, size=4))
    assert report.hazards == []
    assert report.coverage.notes[0].startswith("look at record 41, 57, which has no label in `batch['labels']`")


CLIPS = """
import torch, torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
torch.manual_seed(0)
clips = [(torch.randn(40 + index % 7, 3), torch.arange(3 + index % 4) + 1) for index in range(50)]
clips[33] = torch.randn({frames}, 3), torch.tensor({target})

def collate(items):
    sounds, targets = zip(*items)
    lengths = (torch.tensor([len(one) for one in part]) for part in (sounds, targets))
    return pad_sequence(sounds, True), pad_sequence(targets, True), *lengths

model = torch.nn.Conv1d(3, 9, 4, stride=4)
optimizer = torch.optim.AdamW(model.parameters())
for sounds, targets, durations, letters in torch.utils.data.DataLoader(clips, 4, collate_fn=collate):
    scores = model(sounds.mT).permute(2, 0, 1).log_softmax(-1)
    loss = F.ctc_loss(scores, targets, durations // 4, letters)  # HERE
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("frames", "target", "records"),
    [(12, [1, 2, 3, 4, 5], [33]), (40, [1, 2] * 9, [33]), (16, [2, 2, 2, 2], [33]), (16, [1, 2, 3, 4], [])],
    ids=["short clip", "long target", "repeated letters", "just enough"],
)
def test_a_target_that_is_too_long_for_ctc_is_named(tmp_path, frames, target, records):
    report = check_script(tmp_path, CLIPS.format(frames=frames, target=target))
    assert [record.index for hazard in report.hazards for record in hazard.records] == records
    assert marked(report) == [("log-of-zero", True)] * len(records)

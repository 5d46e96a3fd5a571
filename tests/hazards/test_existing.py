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
    assert [(one.index, one.source) for one in report.hazards[0].records] == [
        (90, "loader.dataset"),
        (150, "loader.dataset"),
    ]


def test_a_record_that_the_loader_mends_is_left_alone(tmp_path):
    mend = "collate = lambda items, plain=collate: plain([i | {'features': i['features'].nan_to_num()} for i in items])"
    report = check(tmp_path, f"table[90, 2] = math.nan\n{mend}")
    assert (report.hazards, report.coverage.notes, report.coverage.records) == ([], [], 200)


@pytest.mark.parametrize(("size", "causes", "notes"), [(1e4, [], 1), (1e30, ["overflow"], 0)])
def test_an_extreme_record_is_a_hazard_only_if_the_step_fails_with_it(tmp_path, size, causes, notes):
    report = check(tmp_path, f"table[120, 4] = {size}")
    assert [hazard.cause for hazard in report.hazards] == causes
    assert [note.startswith("look at record 120, which reaches") for note in report.coverage.notes] == [True] * notes


def test_data_that_is_left_unread_is_counted(tmp_path):
    coverage = check(tmp_path, "", data_seconds=1e-9).coverage
    assert coverage.gaps == ["199 of the 200 records, for lack of time. Raise --data-seconds"]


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

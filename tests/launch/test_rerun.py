"""`whynan rerun` goes straight to the failing step in the user's real program, and follows bad data to its line."""

import json
import textwrap

import pytest

from support.programs import WHYNAN, execute, write_script

pytestmark = pytest.mark.slow
pytest.importorskip("torch")

START = """
import os, numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
def update(loss):
    print("step", flush=True)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""


def run_and_rerun(folder, body, env=None):
    """Returns the first finding of the run, and the outcome of the rerun. No program here sets a seed."""
    write_script(folder, START + textwrap.dedent(body))
    assert execute([WHYNAN, "run", "train.py"], folder).status == 3
    (report,) = folder.glob(".whynan/*/report.json")
    again = execute([WHYNAN, "rerun", "--json", "again.json"], folder, env)
    again.report = json.loads((folder / "again.json").read_text())
    return json.loads(report.read_text())["findings"][0], again


LATE = {
    "a loader": (1, """
        class Rows(Dataset):
            def __len__(self): return 12_000
            def __getitem__(self, key): return torch.full((4,), float(key != 10_001))
        for x in DataLoader(Rows(), 2):
            update((model(x) * x[:, :1]).abs().log().mean().square())
    """),
    "workers that draw": (2, """
        class Rows(Dataset):
            def __len__(self): return 2_000
            def __getitem__(self, key): return torch.rand(4) * (key != 601)
        for x in DataLoader(Rows(), 2, num_workers=1):
            update((model(x) * x[:, :1]).abs().log().mean().square())
    """),
    "slices, accumulated": (1, """
        table = torch.rand(1000, 4) + 1; table[601] = 0
        for start in range(0, 1000, 4):
            first, second = table[start : start + 2], table[start + 2 : start + 4]
            optimizer.zero_grad()
            for x in (first, second):
                (model(x) * x[:, :1]).abs().log().mean().square().backward()
            print("step", flush=True)
            optimizer.step()
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", LATE)
def test_a_late_fault_comes_back_at_once(name, tmp_path):
    steps, body = LATE[name]
    first, again = run_and_rerun(tmp_path, body)
    assert (again.status, again.stdout) == (3, "step\n" * steps), again.stderr
    assert first["step"] >= 150 and first["cause"] == "log-of-zero"
    for key in ("cause", "step", "location", "samples", "counters"):
        assert again.finding[key] == first[key], key
    if name == "a loader":
        assert (first["step"], again.finding["records"][0]["index"]) == (5000, 10_001)


def test_a_fault_that_the_machine_made_is_said_not_to_come_back(tmp_path):
    body = """
        torch.manual_seed(0)
        for step, x in enumerate(torch.rand(30, 2, 4)):
            is_faulty = step == 20 and "SOUND" not in os.environ
            hook = model[0].weight.register_hook(lambda gradient: gradient * (torch.nan if is_faulty else 1))
            update(model(x).square().mean())
            hook.remove()
    """
    _, again = run_and_rerun(tmp_path, body, {"SOUND": "1"})
    assert (again.status, again.stdout, again.report["placed"]) == (0, "step\n", True)
    assert "the fault did not come back. Step 20 was run with the same weights" in again.stderr


def test_a_step_that_depends_on_its_number_is_run_from_the_start(tmp_path):
    body = """
        for step in range(30):
            update((model(torch.ones(2, 4)).exp() * (20 - step)).log().mean())
    """
    _, again = run_and_rerun(tmp_path, body)
    assert (again.status, again.finding["step"]) == (3, 20)
    assert "could not be put in place, so the program is run from the start" in again.stderr
    assert "hardware" not in again.stderr


PREPARED = {
    "pandas and scikit-learn": ("sklearn", [(150, "ratio")], """
        import pandas as pd
        from sklearn.preprocessing import StandardScaler
        frame = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (200, 3)), columns=["a", "b", "c"])
        frame.loc[150, ["a", "b"]] = 0
        frame["ratio"] = frame["a"] / frame["b"]  # here
        scaled = StandardScaler().fit_transform(frame)
        for x in DataLoader(torch.tensor(scaled, dtype=torch.float32), 8):
            update(model(x).square().mean())
    """),
    "a mean that spreads it": ("numpy", [(70, None)], """
        raw = np.random.default_rng(0).uniform(1, 2, (200, 4)); raw[70, 2] = -1
        logs = np.log(raw)  # here
        scaled = logs - logs.mean(0)
        for x in torch.tensor(scaled, dtype=torch.float32).split(8):
            update(model(x).square().mean())
    """),
    "a replay memory": ("numpy", [(30, None)], """
        memory, rng = np.ones((64, 4), np.float32), np.random.default_rng(0)
        for step in range(64):
            reading = np.sqrt(rng.uniform(1, 2, 4) - 3 * (step == 30))  # here
            memory[step] = reading
            update(model(torch.from_numpy(memory[rng.integers(step + 1, size=8)])).square().mean())
    """),
    "datasets.map": ("datasets", [(150, "x")], """
        import datasets
        def prepare(row):
            logs = np.log(row["raw"])  # here
            return {"x": logs.tolist()}
        raw = np.random.default_rng(0).uniform(1, 2, (200, 4)); raw[150, 1] = -1
        rows = datasets.Dataset.from_dict({"raw": raw.tolist()}).map(prepare)
        for batch in DataLoader(rows.with_format("torch"), 8):
            update(model(batch["x"]).square().mean())
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", PREPARED)
def test_a_bad_record_is_followed_to_the_line_that_made_it(name, tmp_path):
    package, records, body = PREPARED[name]
    pytest.importorskip(package)
    first, again = run_and_rerun(tmp_path, body)
    assert first["cause"] == "bad-input" and not first["location"]["source"].endswith("# here")
    assert again.finding["location"]["source"].endswith("# here"), again.stderr
    assert [(record["index"], record["column"]) for record in again.finding["records"]][:1] == records, again.stderr
    assert "# here" in execute([WHYNAN, "report"], tmp_path).stdout
    assert not any(fix["verified"] and "nan_to_num" in fix["patch"] for fix in again.finding["fixes"]), again.stderr


def test_a_patch_is_tested_from_the_failing_step(tmp_path):
    body = """
        for step, x in enumerate(DataLoader(torch.cat([torch.ones(600, 4), torch.zeros(2, 4)]), 2)):
            squares = (model(x) * x[:, :1]).square()
            update(squares.sqrt().mean())
    """
    write_script(tmp_path, START + textwrap.dedent(body))
    assert execute([WHYNAN, "run", "train.py"], tmp_path).stderr.endswith("whynan: next: whynan fix --test --apply\n")
    tested = execute([WHYNAN, "fix", "--test", "--apply"], tmp_path)
    assert tested.status == 0 and "ran 100 steps from step 300 on" in tested.stderr, tested.stderr
    assert tested.stderr.count("step\n") == 100
    assert execute([WHYNAN, "run", "train.py"], tmp_path).status == 0


@pytest.mark.parametrize("command", ["rerun", "fix", "report"])
def test_with_no_run_it_says_so(command, tmp_path):
    outcome = execute([WHYNAN, command], tmp_path)
    assert outcome.status == 2 and outcome.stderr.startswith("whynan: there is no run in .whynan here.")

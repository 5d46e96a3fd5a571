"""A bad record is fetched once more to find the line that makes its value. Nothing else is run again."""

import linecache
import runpy
import textwrap

import pytest

from support.inprocess import run_script, watch_script
from whynan.records.following.fetching import observe

pytestmark = pytest.mark.filterwarnings("ignore")

START = """
import numpy as np, pandas as pd, torch
from torch.utils.data import DataLoader, Dataset
torch.manual_seed(0)
rng = np.random.default_rng(0)
def train(loader):
    for batch in loader:
        batch = batch.float()
        weight = torch.ones(batch.shape[1], requires_grad=True)
        (batch @ weight).mean().backward()  # used
        torch.optim.SGD([weight], lr=0.1).step()
def fit(data):
    train(DataLoader(torch.tensor(np.asarray(data)), 8, shuffle=True))
"""

DATASET = """
class Rows(Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        row = np.full(3, 1.0 + index)
        return self.transform(row, index)
    def transform(self, row, index):
{}
for epoch in range(2):
    train(DataLoader(Rows(), 8, shuffle=True, {}))
"""


def dataset(*lines, options=""):
    return DATASET.format("\n".join(f"        {line}" for line in lines), options)


@pytest.fixture
def follow(tmp_path):
    """Runs a program, and checks that the finding is on its line marked `# made`, if it has one."""
    pytest.importorskip("torch")
    pytest.importorskip("pandas")

    def follow(code, **options):
        run = watch_script(tmp_path, START + textwrap.dedent(code), **options)
        assert run.finding.cause == "bad-input"
        assert run.line.endswith("# made") == ("# made" in code), run.finding
        assert "whynan failed" not in run.stderr
        return run

    return follow


def facts(run):
    return [(record.index, record.column) for record in run.finding.records]


@pytest.mark.parametrize(
    "transform",
    [
        "return np.log(row - 50 * (index == 41))  # made",
        "return torch.tensor(row).sub(50 * (index == 41)).sqrt()  # made",
    ],
)
def test_the_line_that_spoils_a_record_in_a_worker_is_blamed(follow, transform):
    run = follow(dataset(transform, options="num_workers=1"))
    assert facts(run) == [(41, None)]
    assert [related.label for related in run.finding.related] == ["it is first used"]


def test_a_nan_that_is_written_out_is_pointed_to_and_not_blamed(follow):
    run = follow(dataset("if index == 41:", "    row[1] = np.nan", "return row"))
    assert run.finding.related[-1].location.source.strip() == "row[1] = np.nan"


def test_an_image_folder_names_the_corrupt_file(follow):
    pytest.importorskip("PIL")
    run = follow("""
        from PIL import Image
        for n in range(16):
            Image.fromarray(np.full((2, 2), np.nan if n == 9 else n, "float32")).save(f"{n}.tif")
        class Folder(Dataset):
            def __len__(self):
                return 16
            def __getitem__(self, index):
                path = f"{index}.tif"
                image = np.array(Image.open(path))  # made
                return image.ravel()
        train(DataLoader(Folder(), 4, shuffle=True))
    """)
    assert [(record.index, record.file) for record in run.finding.records] == [(9, "9.tif")]


@pytest.mark.parametrize("rows", [64, 2**23])
def test_a_value_from_the_set_up_is_followed_as_far_as_its_table(follow, rows):
    """The longer table is too large to look through, which must not make the line that reads it the origin."""
    table = f"table = np.memmap('rows', 'float32', 'w+', shape=({rows}, 3))\ntable[41, 1] = np.nan"
    run = follow(table + dataset("return row + table[index]"))
    assert [record.index for record in run.finding.records] == [41]
    assert "as far as `table`" in " ".join(run.finding.notes)


def test_the_set_up_is_never_run_again(follow, tmp_path):
    run = follow("""
        import os
        log = os.open("loads.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        def load():
            os.write(log, b"loaded")
            x = rng.uniform(1, 2, size=(40, 3))
            x[7, 1] = -1
            return np.log(x)
        x = load()
        try:
            fit(x)
        finally:
            os.close(log)
    """)
    assert (tmp_path / "loads.log").read_text() == "loaded"
    assert facts(run) == [(7, None)]


def test_a_record_is_fetched_once_more_in_the_whole_run_and_the_generators_stay(follow, tmp_path):
    lines = "calls.append(index)", "return np.log(row + np.random.rand() + torch.rand(1).item() - 90 * (index == 41))"
    code = f"np.random.seed(0)\ncalls = []{dataset(lines[0], lines[1] + '  # made')}"
    code += "draws = np.random.rand(), torch.rand(1).item()"
    watched, plain = follow(code, on_nan="skip").variables, run_script(tmp_path, START + code).variables
    assert sorted(watched["calls"]) == sorted([*plain["calls"], 41])
    assert watched["draws"] == plain["draws"]


def test_a_record_that_comes_out_sound_is_still_named(follow):
    run = follow("calls = []" + dataset("calls.append(index)", "return row / (calls.count(41) != 1 or index != 41)"))
    assert facts(run) == [(41, None)]
    assert "saw no such value in it" in " ".join(run.finding.notes)


def test_an_error_in_the_second_fetch_is_a_note(follow):
    run = follow("left = dict.fromkeys(range(64), 1)" + dataset("return left.pop(index) * row / (index != 41)"))
    assert "fetching the record again raised KeyError." in run.finding.notes


def test_skip_lists_each_record_that_it_dropped_once(follow):
    run = follow(
        """
        x = rng.normal(size=(40, 3))
        x[[3, 18, 33], 1] = np.nan
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in [*range(0, 40, 8)] * 2:
            optimizer.zero_grad()
            model(torch.tensor(x[batch : batch + 8]).float()).mean().backward()
            optimizer.step()
        """,
        on_nan="skip",
    )
    assert facts(run) == [(3, None), (18, None), (33, None)]


@pytest.fixture
def observed(tmp_path):
    """Runs statements under the observer, and checks that `data` leads back to the one marked `# made`."""
    pytest.importorskip("pandas")

    def observed(code):
        path = tmp_path / "prepare.py"
        start = "import numpy as np, pandas as pd\nrng = np.random.default_rng(0)\ndef prepare():\n"
        path.write_text(start + textwrap.indent(textwrap.dedent(code) + "return data\n", "    "))
        linecache.checkcache(str(path))
        fetched = observe(runpy.run_path(str(path))["prepare"])
        assert fetched.made_at.location.source.endswith("# made"), fetched
        return fetched

    return observed


def test_passes_over_values_that_were_guarded_or_never_reach_the_data(observed):
    fetched = observed("""
        counts = rng.uniform(size=(40, 3))
        counts[:, 2], counts[7, 1] = 0, 0
        unused = 1 / counts
        extra = counts / counts
        extra = np.nan_to_num(extra)
        shares = np.where(counts.sum(0) > 0, counts / counts.sum(0), 0.5)
        logs = np.log(shares)  # made
        if not len(logs): logs = extra
        data = logs + extra
    """)
    assert '"divide by zero"' in fetched.why


@pytest.mark.parametrize("statement", ["data /= data.max(axis=0)", "data[:, 2] = np.log(data[:, 2])"])
def test_a_change_in_place(observed, statement):
    observed(f"data = rng.uniform(size=(40, 3))\ndata[:, 2] = 0\n{statement}  # made\ndata += 1\n")


@pytest.mark.parametrize(
    "statement",
    [
        'frame["c"] = frame["price"].rolling(2).mean()',
        'frame["c"] = np.log((frame["order_id"] - 917).abs())',
        'frame["c"] = frame["price"] / (frame["order_id"] - 917)',
        'frame = frame.assign(c=frame["price"].pct_change())',
        'frame["c"] = frame["order_id"].map({900 + n: n / 2 for n in range(39)})',
        'frame = frame.merge(pd.DataFrame({"order_id": range(900, 939), "c": 1.5}), how="left")',
        'frame["c"] = frame.groupby(frame.index // 3)["price"].transform("std")',
    ],
)
def test_a_pandas_line_is_blamed_and_not_a_gap_that_was_filled(observed, statement):
    fetched = observed(f"""
        frame = pd.DataFrame({{"order_id": np.arange(900, 940), "price": rng.uniform(1, 9, 40)}})
        frame.loc[5, "price"] = None
        frame["price"] = frame["price"].fillna(3.0)
        {statement}  # made
        frame["c"] = frame["c"] * 2
        data = frame[["price", "c"]].to_numpy()
    """)
    assert fetched.column == "c"


def test_an_empty_cell_through_a_shuffle_and_a_mean(observed, tmp_path):
    (tmp_path / "orders.csv").write_text("shop,price\n1,2.5\n2,\n3,4.5\n4,1.5\n")
    fetched = observed(f"""
        frame = pd.read_csv({str(tmp_path / "orders.csv")!r})  # made
        values = frame.sample(frac=1, random_state=0).values
        data = values - values.mean(axis=0)
    """)
    assert fetched.column == "price" and fetched.file.endswith("orders.csv")

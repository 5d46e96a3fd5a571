"""A finding names the key that the DataLoader gave to the dataset."""

import gc
import os
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import whynan
from support.inprocess import run_script, watch_script

pytestmark = pytest.mark.filterwarnings("ignore")

PROGRAM = """
import numpy as np, torch
from torch.utils.data import *
torch.manual_seed(0)

class Clips(Dataset):
    def __init__(self):
        self.paths = [f"clips/{n:03}.wav" for n in range(96)]
        self.ids = [1000 + n for n in range(96)]
    def __len__(self):
        return 96
    def __getitem__(self, index):
        clip = np.random.rand(4).astype("float32")
        if index == 70:
            clip[2] = np.nan
        return torch.from_numpy(clip), 1

class Stream(IterableDataset):
    def __iter__(self):
        return (Clips()[n] for n in range(96))

def ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for upcoming in batches:
        yield current
        current = upcoming
    yield current

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = LOADER
for step, (x, y) in enumerate(loader):
    torch.nn.functional.cross_entropy(model(x), y).backward()
    if step % EVERY == EVERY - 1:
        optimizer.step()
        optimizer.zero_grad()
"""


def records(tmp_path, loader, every=1):
    return watch_script(tmp_path, PROGRAM.replace("LOADER", loader).replace("EVERY", str(every))).finding.records


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(Clips(), 8, shuffle=True)",
        "DataLoader(Clips(), 8, shuffle=True, num_workers=2)",
        "DataLoader(Clips(), 8, shuffle=True, num_workers=2, in_order=False)",
        "DataLoader(Clips(), 1, shuffle=True)",
        "DataLoader(Subset(Subset(Clips(), range(40, 96)), range(20, 52)), 8, shuffle=True)",
        "DataLoader(Clips(), 8, sampler=DistributedSampler(Clips(), 2, 0, shuffle=False))",
        "ahead(DataLoader(Clips(), 8, shuffle=True))",
    ],
)
def test_the_key_the_file_and_the_id(tmp_path, loader):
    (record,) = records(tmp_path, loader)
    assert (record.index, record.file, record.id) == (70, "clips/070.wav", 1070)


def test_joined_datasets_give_the_key_in_the_part_and_in_the_whole(tmp_path):
    part, whole = records(tmp_path, "DataLoader(ConcatDataset([Subset(Clips(), range(16)), Clips()]), 8)")
    assert (part.index, part.source, part.file, part.id) == (70, "Clips", "clips/070.wav", 1070)
    assert (whole.index, whole.source) == (86, "ConcatDataset")


def test_an_earlier_batch_of_an_accumulated_step(tmp_path):
    assert [record.index for record in records(tmp_path, "DataLoader(Clips(), 8)", every=4)] == [70]


def test_a_stream_gives_the_position(tmp_path):
    (record,) = records(tmp_path, "DataLoader(Stream(), 8)")
    assert (record.index, record.streamed) == (70, True)


@pytest.mark.parametrize(
    ("fault", "loss"),
    [
        ("x[57, 1, 2] = 1e30", "model(x).square().mean()"),
        ("y[56:58] = -100", "torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())"),
    ],
)
def test_finite_data_that_is_extreme_or_has_no_label(tmp_path, fault, loss):
    code = f"""
        import torch
        torch.manual_seed(0)
        x, y = torch.randn(64, 6, 4), torch.randint(3, (64, 6))
        {fault}
        model = torch.nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), {2 if "y" in fault else 8}):
            {loss}.backward()
            optimizer.step()
    """
    indices = [record.index for record in watch_script(tmp_path, code).finding.records]
    assert indices == ([56, 57] if "y" in fault else [57])


def test_no_dataset_is_kept_alive():
    with whynan.watch():
        dataset = TensorDataset(torch.ones(8, 2))
        for _ in DataLoader(dataset, 4):
            pass
        reference = weakref.ref(dataset)
        del dataset
        gc.collect()
        assert reference() is None


def test_a_spike_names_its_record_without_calling_the_dataset(tmp_path):
    code = """
        import torch
        from torch.utils.data import DataLoader, Dataset, Subset
        torch.manual_seed(0)
        calls = []
        class Prices(Dataset):
            def __init__(self):
                self.x, self.y = torch.randn(480, 4), torch.randn(480, 1)
                self.y[403] = 500
            def __getattribute__(self, name):
                calls.append(name)
                return object.__getattribute__(self, name)
            def __getitem__(self, index):
                return self.x[index], self.y[index]
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for x, y in DataLoader(Subset(Prices(), range(480)), 8):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    watched = watch_script(tmp_path, code)
    assert "record 403 of `Prices`" in watched.stderr
    assert watched.variables["calls"] == run_script(tmp_path, code).variables["calls"]


def test_a_worker_that_loads_data_itself_frees_none_of_the_parents_keys(tmp_path):
    parent, log = os.getpid(), tmp_path / "freed"

    def note_freed():
        if os.getpid() != parent:
            log.touch()

    def keys():
        made = torch.arange(2)
        weakref.finalize(made, note_freed)
        yield made

    class Nested(TensorDataset):
        def __getitem__(self, index):
            return sum(DataLoader(range(200)))

    with whynan.watch():
        list(DataLoader(range(2), batch_sampler=keys()))
        list(DataLoader(Nested(torch.ones(1)), num_workers=1))
    assert not log.exists()


@pytest.mark.parametrize("fault", ["row[1] = float('nan')", "row[1] = -1"], ids=["in the data", "made in the model"])
def test_a_note_names_its_record_and_fetches_nothing(tmp_path, fault):
    code = f"""
        import torch
        torch.manual_seed(0)
        calls = []
        class Held(torch.utils.data.Dataset):
            def __len__(self):
                return 32
            def __getitem__(self, index):
                calls.append(index)
                row = torch.rand(4)
                if index == 21:
                    {fault}
                return row
        class Model(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x.sqrt())
        model = Model(4, 2)
        with torch.no_grad():
            errors = [model(x).mean().item() for x in torch.utils.data.DataLoader(Held(), 8)]
    """
    watched = watch_script(tmp_path, code)
    assert (watched.finding.level, [record.index for record in watched.finding.records]) == ("note", [21])
    assert watched.variables["calls"] == list(range(32))


def test_a_record_that_the_dataset_makes_with_pytorch(tmp_path):
    made = (
        "type('Made', (Clips,), {'__getitem__': lambda _, n: (torch.full((4,), np.nan if n == 70 else n / 99), 1)})()"
    )
    assert [record.index for record in records(tmp_path, f"DataLoader({made}, 8)")] == [70]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_stateful_loader(tmp_path, workers):
    pytest.importorskip("torchdata")
    resuming = f"""
from torchdata.stateful_dataloader import StatefulDataLoader
first, second = (StatefulDataLoader(Clips(), 8, num_workers={workers}) for _ in range(2))
next(iter(first))
second.load_state_dict(first.state_dict())
loader = second
"""
    finding = watch_script(tmp_path, PROGRAM.replace("loader = LOADER", resuming).replace("EVERY", "1")).finding
    assert (finding.step, [record.index for record in finding.records]) == (7, [70])


@pytest.mark.parametrize("library", ["torch", "torch_geometric"])
def test_a_batch_of_graphs_names_the_graph(tmp_path, library):
    pytest.importorskip(library)
    code = f"""
        import torch, types
        torch.manual_seed(0)
        nodes = [torch.randn(3 + n % 5, 4) for n in range(96)]
        nodes[70][1:] = float("nan")
        def join(graphs):
            owners = torch.arange(len(graphs)).repeat_interleave(torch.tensor([len(x) for x in graphs]))
            return types.SimpleNamespace(x=torch.cat(graphs), batch=owners)
        loader = torch.utils.data.DataLoader(nodes, 8, shuffle=True, collate_fn=join)
        if {library != "torch"}:
            from torch_geometric import data, loader
            loader = loader.DataLoader([data.Data(x, torch.zeros(2, 1).long(), y=x[0]) for x in nodes], 8, True)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for graphs in loader:
            torch.zeros(8, 1).index_add(0, graphs.batch, model(graphs.x)).square().mean().backward()
            optimizer.step()
    """
    assert [record.index for record in watch_script(tmp_path, code).finding.records] == [70]

import pytest


@pytest.fixture(autouse=True)
def torch_settings():
    import torch

    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def to_the_end(monkeypatch):
    """Take the end of a `watch` block for the end of the program, as under `whynan run`, without a new process."""
    from whynan.runtime.run import WatchedRun

    start = WatchedRun.__init__

    def start_and_see_the_end(run, *args, **kwargs):
        start(run, *args, **kwargs)
        run.sees_the_end = True

    monkeypatch.setattr(WatchedRun, "__init__", start_and_see_the_end)

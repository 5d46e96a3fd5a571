import pytest


@pytest.fixture(autouse=True)
def torch_settings():
    import torch

    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)

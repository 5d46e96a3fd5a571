"""Each engine names the rank, drops a step exactly, and resumes from its stop."""

import functools
import importlib.util
import json
import sys
from pathlib import Path

import pytest

from support.programs import execute

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).parent / "programs/engines.py"
OF_PYTORCH = ("ddp", "zero_redundancy", "fsdp1", "fsdp2", "hybrid", "tensor_parallel", "two_by_two", "pipeline")
OF_PYTORCH += ("split_by_hand", "pipeline_by_hand")
OF_DEEPSPEED = ("zero1", "zero2", "zero3")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def launch(size, names):
        folder = tmp_path_factory.mktemp("engines")
        outcome = execute([sys.executable, str(PROGRAM), str(size), *names], folder, {"DS_ACCELERATOR": "cpu"})
        assert outcome.status == 0, outcome.stderr
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]

    return launch


@pytest.fixture(params=OF_PYTORCH + OF_DEEPSPEED)
def ranks(request, launch):
    """What each rank saw of one engine."""
    if request.param in OF_DEEPSPEED and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    launched = launch(4, OF_PYTORCH) if request.param in OF_PYTORCH else launch(2, OF_DEEPSPEED)
    return [rank[request.param] for rank in launched]


def test_every_rank_names_the_one_where_the_value_was_born(ranks):
    for rank in ranks:
        finding = rank["finding"]
        assert (finding["cause"], finding["step"], finding["rank"]) == ("divide-by-zero", 3, max(len(ranks) - 2, 1))
        assert finding["location"]["source"].endswith("# origin") and rank["warnings"] == []


def test_a_skip_ends_on_the_weights_of_a_run_without_the_batch(ranks):
    assert [rank["skipped"] for rank in ranks] == [rank["plain"] for rank in ranks]


def test_a_resumed_run_ends_on_the_weights_of_a_run_without_the_batch(ranks):
    assert [rank["resumed"] for rank in ranks] == [rank["plain"] for rank in ranks]

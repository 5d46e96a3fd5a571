"""Ranks as threads, each with its own connection to a real store on loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from whynan.frameworks.torch.parallel.meetings import Meetings, Outcome

SIZE = 6


@pytest.fixture
def server():
    return dist.TCPStore("127.0.0.1", 0, is_master=True)


@pytest.fixture
def ranks(server):
    return [Meetings(dist.TCPStore("127.0.0.1", server.port), rank, SIZE) for rank in range(SIZE)]


def hold(ranks, step, items, seconds=30):
    with ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(lambda rank, item: rank.hold(step, item, seconds), ranks, items))


def test_all_hear_the_same_and_the_store_does_not_grow(server, ranks):
    sizes = set()
    for step in range(5):
        assert hold(ranks, step, [None, "a\nb", None, None, [step], None]) == [(SIZE, {1: "a\nb", 4: [step]})] * SIZE
        sizes.add(server.num_keys())
    assert len(sizes) == 1


def test_a_rank_that_comes_late_hears_what_the_others_settled_on(ranks):
    assert hold(ranks[1:], 0, ["early", *[None] * 4], seconds=1) == [Outcome(SIZE - 1, {1: "early"})] * (SIZE - 1)
    assert ranks[0].hold(0, "late", 1) == Outcome(SIZE - 1, {1: "early"})

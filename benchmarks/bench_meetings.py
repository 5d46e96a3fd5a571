"""What agreeing costs a rank. The ranks are threads, each with its own connection to a real store on loopback."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch.distributed as dist

from whynan.frameworks.torch.parallel.meetings import Meetings

ROUNDS = 10
FINDING = "x" * 8000  # about as long as a real one


class CountingStore:
    def __init__(self, port: int) -> None:
        self._store, self.requests = dist.TCPStore("127.0.0.1", port), 0

    def __getattr__(self, name: str) -> Any:
        self.requests += 1
        return getattr(self._store, name)


def measure(size: int, fails: bool) -> tuple[float, float]:
    """The requests of a rank in one step, and the milliseconds until all ranks have finished it."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    stores = [CountingStore(server.port) for _ in range(size)]

    def as_rank(rank: int) -> None:
        meetings = Meetings(stores[rank], rank, size)
        failed = [["a gradient is not finite"], None, None, [3, None], None if rank else FINDING]
        for step in range(ROUNDS):
            for item in failed if fails else [None]:
                assert meetings.hold(step, item, 120).present == size

    with ThreadPoolExecutor(size) as pool:
        start = time.perf_counter()
        list(pool.map(as_rank, range(size)))
        seconds = time.perf_counter() - start
    return sum(store.requests for store in stores) / size / ROUNDS, 1000 * seconds / ROUNDS


if __name__ == "__main__":
    for size in (8, 64, 512):
        for fails in (False, True):
            requests, milliseconds = measure(size, fails)
            print(
                f"{size} ranks, {'failed' if fails else 'healthy'} step: {requests:.1f} requests, {milliseconds:.1f} ms"
            )

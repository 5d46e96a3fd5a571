"""How fast `whynan explain` reads a large log, and in how much memory: `python benchmarks/bench_explain.py [MB]`."""

from __future__ import annotations

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_random = random.Random(0)
_WORDS = ["".join(_random.choices(string.ascii_lowercase, k=_random.randint(2, 9))) for _ in range(5000)]

# The header, and the line for a step and a loss.
LOGS: dict[str, tuple[str, Callable[[int, float], str]]] = {
    "short prints": ("", lambda step, loss: f"step {step} loss {loss:.4f}\n"),
    "timestamps and ranks": (
        "",
        lambda step, loss: (
            f"2025-01-01 10:{step % 60:02}:07,{step % 999:03} INFO [rank{step % 8}] loss={loss} lr=1e-4\n"
        ),
    ),
    "coloured progress bar": (
        "",
        lambda step, loss: (
            f"\r\x1b[1m{step}/900\x1b[0m \x1b[32m━━━━\x1b[0m\x1b[37m━━━━\x1b[0m 2ms/step - loss: {loss:.4f}\n"
        ),
    ),
    "CSV": ("step,loss,lr\n", lambda step, loss: f"{step},{loss:.6f},0.001\n"),
    "no two lines alike": ("", lambda step, loss: f"INFO loss {loss:.4f} {' '.join(_random.choices(_WORDS, k=10))}\n"),
}


def measure(megabytes: int) -> Iterator[str]:
    yield "| log | MB | MB/s | MB a CPU second | peak memory, MB |\n| --- | --- | --- | --- | --- |"
    for name, (header, line) in LOGS.items():
        with tempfile.TemporaryDirectory() as folder:
            log, result = Path(folder, "train.log"), Path(folder, "result.json")
            piece = "".join(line(step, 1 + _random.random()) for step in range(40_000)).encode()
            repeats = megabytes * 10**6 // len(piece) + 1
            with log.open("wb") as file:
                file.write(header.encode())
                for index in range(repeats):
                    file.write(piece + line(0, float("nan")).encode() * (index == repeats // 2))
            start = time.perf_counter()
            command = [sys.executable, "-m", "whynan", "explain", log, "--json", result]
            _, _, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            seconds, size = time.perf_counter() - start, log.stat().st_size / 1e6
            found = [match["line"] for match in json.loads(result.read_text())["matches"]]
            assert found == [bool(header) + (repeats // 2 + 1) * 40_000 + 1], "it missed the one NaN"
            cpu = usage.ru_utime + usage.ru_stime
            yield f"| {name} | {size:.0f} | {size / seconds:.0f} | {size / cpu:.0f} | {usage.ru_maxrss / 1024:.0f} |"


if __name__ == "__main__":
    for row in measure(int(sys.argv[1]) if len(sys.argv) > 1 else 1000):
        print(row, flush=True)

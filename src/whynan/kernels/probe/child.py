"""Start a worker, and listen to it for as long as it keeps talking."""

from __future__ import annotations

import contextlib
import json
import math
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from whynan.kernels.probe.worker import Order
from whynan.reports.storage import to_json

_START_UP_S = 180.0  # importing a framework from a cold network disk
_COMPILING = 4
_OVERRUN_S = 10.0
# The shapes are tiny, so more threads would only wait for each other. The user's own settings win.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


class Died(Exception):
    """The worker crashed or hung. The message says which."""


class Hung(Died):
    pass


class Overran(Exception):
    """An experiment, such as a first compilation, ran on well past the end of the sweep's time."""


def events(order: Order) -> Iterator[dict[str, Any]]:
    """Yield a new worker's events. Raises `Died` if it crashes or falls silent, and always ends it."""
    # `-m` would put the working directory first on the path, where a user's random.py or torch.py may be.
    start = "import sys; sys.path[:] = filter(None, sys.path); from whynan.kernels.probe.worker import main; main()"
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            [sys.executable, "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=_ENVIRONMENT | os.environ,
        ) as process,
    ):
        assert process.stdin and process.stdout
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(os.dup(process.stdout.fileno()), lines), daemon=True).start()
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(json.dumps(to_json(order)).encode())
            patience, cut_off = _START_UP_S, math.inf
            while (line := lines.get(timeout=max(0, min(patience, cut_off - time.time())))).endswith(b"\n"):
                if not line.startswith(b'{"event"'):  # printed while Python started
                    continue
                event = json.loads(line)
                if event["event"] == "end":
                    return
                if event["event"] == "start":
                    patience = order.request.timeout * (1 if event["execution"] == "eager" else _COMPILING)
                    if order.deadline and order.task == "sweep":
                        cut_off = order.deadline + _OVERRUN_S
                yield event
            raise Died(_cause_of_death(process.wait(), errors))
        except queue.Empty:
            if time.time() >= cut_off:
                raise Overran from None
            raise Hung(f"hung: no answer in {patience:g} s") from None
        finally:
            process.kill()


def _forward(descriptor: int, lines: queue.SimpleQueue[bytes]) -> None:
    with open(descriptor, "rb") as stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _cause_of_death(status: int, errors: IO[bytes]) -> str:
    if status < 0:
        return f"crashed: {signal.strsignal(-status) or f'signal {-status}'}"
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
    last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"crashed with exit status {status}" + (f": {last_line[:300]}" if last_line else "")

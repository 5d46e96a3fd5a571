"""What the user asks of a watched run."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

Policy = Literal["stop", "skip", "sanitize", "rollback", "continue"]
POLICIES: tuple[Policy, ...] = get_args(Policy)
SpikePolicy = Literal["warn", "skip"]
SPIKE_POLICIES: tuple[SpikePolicy, ...] = get_args(SpikePolicy)
Destination = str | Callable[[Any], object]  # a tracker's name, "module:function", or the function itself
STEP_FILE = "step.pt"  # in `start_from`
DEFAULT_MAX_FAILURES = 25
DEFAULT_TIME_LIMIT_S = 300.0  # half of the time for which NCCL lets the other ranks wait


@dataclass(frozen=True)
class Options:
    on_nan: Policy = "stop"
    max_failures: int = DEFAULT_MAX_FAILURES
    capsule: str | None = None
    keep_nans: bool = False
    light: bool = False  # PyTorch's updates are checked, and no op is recorded
    pdb: bool = False
    ignore_paths: tuple[str, ...] = ()  # absolute glob patterns
    ignore_causes: tuple[str, ...] = ()
    project: tuple[str, ...] = ()  # absolute folders that hold the user's code, wherever they are installed
    strict: bool = False  # refuse to run a program that cannot be watched
    on_spike: SpikePolicy = "warn"
    send_to: tuple[Destination, ...] = ()
    save_on_stop: str | None = None
    time_limit: float = DEFAULT_TIME_LIMIT_S  # of one diagnosis
    # The run's folder in `.whynan`, which is only made once there is something to keep.
    keep: str | None = field(default=None, compare=False)
    start_from: str | None = None  # under `whynan rerun`, the folder with the step to put in place
    follows_data: bool = False  # under `whynan rerun`, the preparation of the data is watched
    max_steps: int = 0  # under `whynan rerun` and `fix --test`, the program is ended after this many updates
    check_steps: int = 0  # under `whynan check`, how many steps to examine before the program is ended
    search_seconds: float = 60
    data_seconds: float = 120

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Options:
        items = json.loads(text).items()
        given: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in items}
        return cls(**given)

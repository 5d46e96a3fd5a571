"""Process groups of whynan's own, for the short time in which all ranks prepare the diagnosis of one step."""

from __future__ import annotations

import contextlib
import zlib
from typing import Any

import torch.distributed as dist

from whynan.frameworks.torch.parallel import private


class OwnGroups(contextlib.ExitStack):
    """Each stands in for one of the program's groups. It is made when first asked for, and freed with the block."""

    def __init__(self, occasion: str, seconds: float) -> None:
        super().__init__()
        self._occasion, self._seconds = occasion, seconds
        self._groups: dict[str, Any] = {}
        self.callback(self._groups.clear)

    def like(self, group: Any) -> Any:
        members = dist.get_process_group_ranks(group)
        name = f"whynan-{self._occasion}-{members[0]}-{zlib.crc32(repr(members).encode())}"
        if name not in self._groups:
            self._groups[name] = self.enter_context(private.gloo_group(private.store(), name, members, self._seconds))
        return self._groups[name]

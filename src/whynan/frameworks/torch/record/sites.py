"""Where a call comes from: the user's line, the library's line and the module's path."""

from __future__ import annotations

import os
import re
from types import CodeType, FrameType

import torch

from whynan.frameworks.torch import compat
from whynan.model.finding import Location
from whynan.source import is_own_file, is_user_file, locate

# The user's code and offset, then the library's. It becomes a Location only after a trip.
Site = tuple[CodeType | None, int, CodeType | None, int]

ModuleKey = tuple[int, type]  # a module's id and class, which do not keep it alive

SHARDING: Site = (None, -1, None, 0)  # the bookkeeping of FSDP or DeepSpeed

_PLUMBING, _LIBRARY, _USER, _BOUNDARY, _SHARDING = range(5)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_REPLAY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "replay", "player.py")
_THIN_LAYERS = tuple(
    _TORCH + part.replace("/", os.sep)
    for part in ("overrides", "_tensor.", "_ops.", "_compile.", "_jit_internal", "_dynamo/", "_vmap_internals",
                 "functional.", "nn/functional.", "nn/modules/", "utils/", "autograd/", "nn/parallel/",
                 "distributed/distributed_c10d.", "distributed/c10d_logger.")
)  # fmt: skip
_WRAPPERS = re.compile(r"^(?:_orig_mod\.)?module\.|(?:^|(?<=\.))(?:_orig_mod|_(?:checkpoint|fsdp)_wrapped_module)\.")
_THIN_ELSEWHERE = re.compile(r"keras[/\\]src[/\\](?:backend[/\\]torch|ops)[/\\]|deepspeed[/\\]comm[/\\]")
_DEEPSPEED = re.compile(r"deepspeed[/\\]runtime[/\\](zero[/\\](stage|par|utils)|utils|\w+_optimizer)")
_owners: dict[str, int] = {}


def _owner(filename: str) -> int:
    if filename == _REPLAY:
        owner = _BOUNDARY
    elif filename.startswith(os.path.join(_TORCH, "distributed", "fsdp", "_")) or _DEEPSPEED.search(filename):
        owner = _SHARDING
    elif is_own_file(filename) or filename.startswith((*_THIN_LAYERS, "<frozen")) or _THIN_ELSEWHERE.search(filename):
        owner = _PLUMBING
    else:
        owner = _USER if is_user_file(filename) and not filename.startswith(_TORCH) else _LIBRARY
    if len(_owners) < 10_000:
        _owners[filename] = owner
    return owner


def site_of(frame: FrameType | None) -> Site:
    """During a replay, only the frames inside the replayed call count."""
    library, library_offset = None, 0
    while frame is not None:
        code = frame.f_code
        owner = _owners.get(code.co_filename)
        if owner is None:
            owner = _owner(code.co_filename)
        if owner:
            if owner == _USER:
                return code, frame.f_lasti, library, library_offset
            if owner == _BOUNDARY:
                break
            if owner == _SHARDING and library is None:
                return SHARDING
            if library is None:
                library, library_offset = code, frame.f_lasti
        frame = frame.f_back
    return None, 0, library, library_offset


def is_replaying(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_filename != _REPLAY:
        frame = frame.f_back
    return frame is not None


def running_module(frame: FrameType | None) -> ModuleKey | None:
    """The innermost module that a replayed call has entered."""
    while frame is not None and frame.f_code.co_filename != _REPLAY:
        if frame.f_code.co_name == compat.MODULE_CALL:
            module = frame.f_locals.get("self")
            return id(module), type(module)
        frame = frame.f_back
    return None


def locations(site: Site | Location | None) -> tuple[Location | None, Location | None]:
    """The user's line and the library's."""
    if site is None or isinstance(site, Location):
        return site, None
    code, offset, library, library_offset = site
    return code and locate(code, offset), library and locate(library, library_offset)


class ModuleNames:
    """Paths such as `encoder.layers.2.attn`, from each outermost module that was called."""

    def __init__(self, roots: list[torch.nn.Module]) -> None:
        self._paths: dict[ModuleKey, str] = {}
        self.tensors: list[tuple[str, torch.Tensor, bool]] = []  # name, tensor, and whether it is a parameter
        self.modules: list[torch.nn.Module] = []
        for root in sorted(roots, key=lambda root: -len(list(root.modules()))):  # a part may also be called alone
            for path, module in root.named_modules():
                if (id(module), type(module)) not in self._paths:
                    self._add(module, _WRAPPERS.sub("", f"{path}.").rstrip("."))

    def _add(self, module: torch.nn.Module, path: str) -> None:
        is_keras_layer = hasattr(module, "_torch_params") and hasattr(module, "path")
        name, eager = (module.path or module.name) if is_keras_layer else path, compat.uncompiled(module)
        self._paths[id(module), type(module)] = name or type(module if eager is None else eager).__name__
        self.modules.append(module)
        prefix = f"{path}." if path else ""
        for name, tensor in module.named_parameters(recurse=False):
            self.tensors.append(((prefix + name).rpartition("_torch_params.")[2], tensor, True))
        self.tensors += [(prefix + name, tensor, False) for name, tensor in module.named_buffers(recurse=False)]

    def path(self, module: ModuleKey | None) -> str | None:
        if module is None:
            return None
        kind = module[1].__name__
        path = self._paths.get(module, kind)
        return f"{kind} {path}" if path.isdigit() else path

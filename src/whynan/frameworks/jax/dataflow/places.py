"""Where an equation was written, from the Python frames that JAX keeps with it."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

from whynan import source
from whynan.frameworks.jax import compat
from whynan.frameworks.jax.compat import Frame, Program
from whynan.model.finding import Location


def _folder(*parts: str) -> str:
    return os.sep + os.path.join(*parts, "")


_AUTODIFF = os.path.join("jax", "_src", "interpreters", "ad.py")
_CUSTOM_RULES = ("process_custom_jvp_call", "process_custom_vjp_call")
_JAX, KERAS = _folder("jax", "_src"), _folder("keras", "src")
_JAX_RECIPES = (_folder("jax", "_src", "nn"), _folder("jax", "_src", "scipy"))
_OPTIMIZERS = {
    _folder("optax"): "Optax",
    _folder("keras", "src", "optimizers"): "Keras",
    os.path.join("example_libraries", "optimizers.py"): "JAX",
}
_RECOMPUTED = "rematted_computation"


@dataclass(frozen=True, eq=False)
class CallPath:
    """An equation's frames and name stack, joined to those of the calls around it."""

    frames: tuple[Frame, ...] = ()
    derivatives: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    own_site: tuple[Frame, ...] = ()  # the same for an operation and for its derivative
    site: tuple[Frame, ...] = ()  # that, with the sites of the calls around it
    group: tuple[Frame, ...] = ()  # as `site`, but one for all of a function that has its own derivative rule
    checkpointed: bool = False  # inside `jax.checkpoint`, whose forward ops lose the frames of the call
    is_one_site: bool = False  # a call of one of JAX's own functions, which its backward pass may have inlined

    def enter(self, info: Any, checkpoint: bool = False) -> CallPath:
        frames = compat.frames(info)
        site = () if self.is_one_site else _outside(frames, ("process_primitive",))
        group = _outside(site, _CUSTOM_RULES)
        return CallPath(
            frames + self.frames,
            self.derivatives + compat.derivatives(info),
            self.scopes + compat.scopes(info),
            site or self.own_site,
            site + self.site,
            self.group if len(self.group) < len(self.site) else group + self.site,
            checkpoint or self.checkpointed,
        )

    @property
    def transposed(self) -> bool:
        """Part of a backward pass. The forward work that `jax.checkpoint` repeats there is not."""
        return "transpose" in self.derivatives[self.recomputed :]

    @property
    def recomputed(self) -> bool:
        return _RECOMPUTED in self.scopes

    @property
    def outer_pass(self) -> str | None:
        """The direction of the outermost derivative, which is the one that trains."""
        return self.derivatives[0] if self.derivatives else None

    @functools.cached_property
    def location(self) -> Location | None:
        return next((source.locate(*frame) for frame in self.frames if source.is_user_file(_file(frame))), None)

    @functools.cached_property
    def library(self) -> Location | None:
        for frame in self.frames:
            name = _file(frame)
            if source.is_user_file(name):
                break
            installed = "-packages" in name and not source.is_own_file(name)
            if installed and (_JAX not in name or any(folder in name for folder in _JAX_RECIPES)):
                return source.locate(*frame)
        return None

    @functools.cached_property
    def module(self) -> str | None:
        return ".".join(scope for scope in self.scopes if scope != _RECOMPUTED and "->" not in scope) or None

    @functools.cached_property
    def optimizer(self) -> str | None:
        for frame in self.frames:
            if source.is_user_file(_file(frame)):
                break
            for folder, name in _OPTIMIZERS.items():
                if folder in _file(frame):
                    return name
        return None

    @property
    def callers(self) -> list[Frame]:
        """The frames that are not JAX's own."""
        return [frame for frame in self.frames if _JAX not in _file(frame)]

    @property
    def framework(self) -> str:
        return "keras" if any(KERAS in _file(frame) for frame in self.frames) else "jax"


def is_users(program: Program) -> bool:
    """Whether it is a function that the program or a library jitted, as opposed to one of JAX's own."""
    filename = compat.defined_in(program)
    if _JAX not in filename and not filename.startswith("<unknown"):
        return True
    equations = program.jaxpr.eqns
    return len(equations) == 1 and compat.calls_exported(equations[0])


def _file(frame: Frame) -> str:
    return frame[0].co_filename


def _outside(frames: tuple[Frame, ...], functions: tuple[str, ...]) -> tuple[Frame, ...]:
    """The frames outside the last of autodiff's `functions`."""
    for depth in reversed(range(len(frames))):
        code = frames[depth][0]
        if code.co_name in functions and code.co_filename.endswith(_AUTODIFF):
            return frames[depth + 1 :]
    return frames

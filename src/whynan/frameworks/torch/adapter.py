"""Every hook into PyTorch."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils import checkpoint

from whynan.frameworks.torch import compat, compiled
from whynan.frameworks.torch.detect.light import Light
from whynan.frameworks.torch.module_call import wrap_module_call
from whynan.frameworks.torch.monitor import Monitor
from whynan.frameworks.torch.parallel import private
from whynan.frameworks.torch.record.checkpoints import marking
from whynan.frameworks.torch.record.kernels import record_kernels
from whynan.frameworks.torch.record.loaders import Loaders
from whynan.frameworks.torch.record.loads import Loads
from whynan.frameworks.torch.record.sites import site_of
from whynan.frameworks.torch.record.snapshot import parameters_of
from whynan.model.diagnosis import Diagnosis
from whynan.model.loading import Delivery
from whynan.runtime.adapter import Adapter
from whynan.runtime.imports import when_imported
from whynan.runtime.session import Session

_WRAPPER_PACKAGES = (
    "torch.nn.parallel.distributed",
    "torch.distributed.fsdp",
    "deepspeed.runtime.zero.parameter_offload",
)

current: Monitor | None = None


def install(session: Session) -> Adapter:
    return _TorchAdapter(session)


class _TorchAdapter(Adapter):
    def __init__(self, session: Session) -> None:
        global current
        super().__init__()
        self._monitor = current = monitor = Monitor(session)
        self.on_remove(monitor.recorders.stand_down)
        self.on_remove(monitor.updates.late.close)
        self.on_remove(monitor.model_calls.close)
        self._wrap(Optimizer, "__init__", _optimizer_init)
        for name in ("scale", "step", "update"):
            self._wrap(torch.amp.GradScaler, name, functools.partial(_through, getattr(monitor.scaling, name)))
        self.on_remove(register_optimizer_step_pre_hook(monitor.updates.before_step).remove)
        self.on_remove(register_optimizer_step_post_hook(monitor.updates.after_step).remove)
        self.on_remove(when_imported(private.ENGINE_MODULE, self._attach_to_deepspeed))
        self._loaders = Loaders(self, session)
        session.provenance.loaders.append(self._delivery_of)
        self._loads = Loads(self, session, monitor.recorders, monitor.origins)
        session.diagnoser.annotators.append(self._annotate)
        monitor.steps.loaders, monitor.go_light = self._loaders, self._go_light
        if session.options.light:
            self._go_light()
        else:
            self._record()

    def _go_light(self) -> None:
        self._monitor.go_light = None
        light = Light(self._monitor.updates, self._loaders)
        for name in ("backward", "grad"):
            self._wrap(torch.autograd, name, functools.partial(_through, light.differentiate))

    def _record(self) -> None:
        """Put in the hooks by which each op reaches the tape."""
        monitor, session = self._monitor, self._monitor.session
        self._wrap(torch.nn.Module, "__call__", wrap_module_call)
        self._wrap(torch.nn.Module, "zero_grad", _zero_grad)
        self._wrap(Optimizer, "zero_grad", _zero_grad)
        self._wrap(torch, "compile", lambda _, original: compiled.wrap_compile(original))
        self.patch(compiled, "watching", monitor.recorders)
        self._wrap(torch.utils, "swap_tensors", _swap_tensors)
        apply = vars(torch.autograd.Function)["apply"]
        self.patch(torch.autograd.Function, "apply", classmethod(_function_apply(monitor, apply)))
        record_kernels(self, monitor.recorders)
        self.wrap(checkpoint, compat.CHECKPOINT_STEPS, functools.partial(marking, monitor.recorders))
        self.on_remove(register_module_parameter_registration_hook(self._on_parameter).remove)
        if folder := session.options.start_from:
            from whynan.frameworks.torch.recover.placing import Placement, placing_recorder

            monitor.recorders.kind = placing_recorder(Placement(session, self._loaders, folder))
            monitor.model_calls.is_on = False  # each op of a model must be seen
        monitor.recorders.current().attach()

    def _wrap(self, owner: Any, name: str, make: Callable[[Monitor, Any], Callable[..., Any]]) -> None:
        original = getattr(owner, name)
        wrapper = make(self._monitor, original)
        compat.never_compile(wrapper)
        self.patch(owner, name, functools.wraps(original)(wrapper))

    def _attach_to_deepspeed(self) -> None:
        from whynan.frameworks.torch.detect.engine import watch_deepspeed

        with self._monitor.session.guard("attaching to DeepSpeed"):
            watch_deepspeed(self, self._monitor.updates)

    def _on_parameter(self, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        monitor = self._monitor
        if is_dynamo_compiling() or monitor.session.busy:
            return
        with monitor.recorders.current().working("noting a new parameter"):
            monitor.steps.release_models()
            if not monitor.session.steps and not compat.is_transforming():
                monitor.origins.note_parameter(parameter)

    def _delivery_of(self, fields: Sequence[Any]) -> Delivery | None:
        from whynan.frameworks.torch.replay.deliveries import delivery_of

        return delivery_of(fields, list(self._loaders.recent), self._monitor.session.steps)

    def _annotate(self, diagnosis: Diagnosis) -> None:
        from whynan.frameworks.torch.detect.weight_notes import annotate

        annotate(diagnosis, self._loads, self._monitor.origins)

    def finish(self, error: BaseException | None) -> None:
        self._monitor.finish(error)


def _function_apply(monitor: Monitor, descriptor: Any) -> Callable[..., Any]:
    """A function mode sees the ops inside a custom Function, but not that it has a backward of its own."""

    @functools.wraps(getattr(descriptor, "__func__", descriptor))
    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        bound = descriptor.__get__(None, cls)  # it is written in Python in some versions, and in C++ in others
        if is_dynamo_compiling():
            return bound(*args, **kwargs)
        recorder = monitor.recorders.current()
        if not recorder.is_recording():
            return bound(*args, **kwargs)
        is_plumbing = cls.__module__.startswith(_WRAPPER_PACKAGES) or cls.__name__ == "BackwardHookFunction"
        return recorder.record_opaque(_pass_tensors_on if is_plumbing else bound, bound, args, kwargs)

    compat.never_compile(apply)
    return apply


def _pass_tensors_on(*args: Any) -> list[torch.Tensor]:
    """Stands in for a Function that only tells DDP, FSDP or a module's hooks that the backward pass has come."""
    return [arg for arg in args if isinstance(arg, torch.Tensor)]


def _zero_grad(monitor: Monitor, original: Callable[..., Any]) -> Callable[..., Any]:
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        recorder = monitor.recorders.current()
        if recorder.paused or monitor.session.busy:
            recorder.resume_if_interrupted(sys._getframe(1))
        if recorder.paused:
            return original(self, *args, **kwargs)
        if recorder.tape.backwards and not recorder.hand_update:
            with recorder.working("recording zero_grad"):
                weights = parameters_of(self) if isinstance(self, Optimizer) else self.parameters()
                monitor.losses.gradients_cleared(recorder, weights)
        was_attached = recorder.detach()
        try:
            return original(self, *args, **kwargs)
        finally:
            if was_attached:
                recorder.attach()

    return zero_grad


def _optimizer_init(monitor: Monitor, original: Callable[..., Any]) -> Callable[..., Any]:
    def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        with monitor.session.guard("noting a new optimizer"):
            frame = sys._getframe(1)
            while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is self:
                frame = frame.f_back
            monitor.checks.created_at[self] = site_of(frame)

    return __init__


def _swap_tensors(monitor: Monitor, original: Callable[..., Any]) -> Callable[..., Any]:
    def swap_tensors(*args: Any, **kwargs: Any) -> None:
        monitor.recorders.current().cut(keep=False)  # it refuses a tensor that the tape refers to
        original(*args, **kwargs)

    return swap_tensors


def _through(method: Callable[..., Any], monitor: Monitor, original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not monitor.recorders.active or compat.is_transforming():
            return original(*args, **kwargs)
        return method(original, *args, **kwargs)

    return wrapper


def _after_fork() -> None:
    """A child inherits the mode. A DataLoader's worker has no steps to check, and any other child may."""
    loader = os.path.join("utils", "data", "dataloader.py")
    if current:
        is_worker = any(frame.f_code.co_filename.endswith(loader) for frame, _ in traceback.walk_stack(None))
        current.recorders.leave_to_parent(goes_on=not is_worker)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

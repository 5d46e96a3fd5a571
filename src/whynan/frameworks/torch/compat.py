"""Every private PyTorch API that the adapter uses. tests/frameworks/torch/test_compat.py fails when one changes."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace, TracebackType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

__all__ = ["TorchDispatchMode"]

MODULE_CALL = "_call_impl"  # the frame under `Module.__call__`, which calls the hooks and `forward`
_STEPS = "_checkpoint_without_reentrant_generator"  # from PyTorch 2.14 on, it only passes the call on
CHECKPOINT_STEPS = f"{_STEPS}_impl" if hasattr(checkpoint, f"{_STEPS}_impl") else _STEPS
LOSS_MODULE: type = torch.nn.modules.loss._Loss

any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
running_node: Callable[[], Any] = torch._C._current_autograd_node
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
foreach_norm: Callable[..., list[torch.Tensor]] = torch._foreach_norm
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled  # the public one costs ten times as much
functions_unhooked = torch._C.DisableTorchFunction
dispatch_modes_off = _disable_current_modes
dispatch_mode = _get_current_dispatch_mode  # the innermost, or None
_TRACING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
HAS_CUDA: bool = torch.backends.cuda.is_built()
under_functorch: Callable[[], bool] = torch._C._are_functorch_transforms_active
_mode_count = torch._C._len_torch_function_stack
has_modes: Callable[[], int] = _mode_count
has_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
_mode_at = torch._C._get_function_stack_at
_push_mode = torch._C._push_on_torch_function_stack
_pop_mode = torch._C._pop_torch_function_stack


def _pop_modes() -> list[TorchFunctionMode]:
    """Empty the stack. The one at its bottom comes first."""
    return [_pop_mode() for _ in range(_mode_count())][::-1]


def add_mode(mode: TorchFunctionMode) -> None:
    """Put `mode` beneath the user's modes, whose `with` blocks pop whatever is on top."""
    if not _mode_count():
        _push_mode(mode)
        return
    remove_mode(mode)
    others = _pop_modes()
    # The mode of `set_default_device` insists on the very bottom, unlike that of `with torch.device(...)`.
    others.insert(int(bool(others) and others[0] is _default_device()), mode)
    for other in others:
        _push_mode(other)


def is_alone(mode: TorchFunctionMode) -> bool:
    """Whether it is active, with no other mode but that of `set_default_device`."""
    count = _mode_count()
    return (count == 1 or (count == 2 and _mode_at(0) is _default_device())) and _mode_at(count - 1) is mode


def _default_device() -> TorchFunctionMode | None:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Returns whether it was active in this thread."""
    count = _mode_count()
    if not count:
        return False
    if _mode_at(count - 1) is mode:
        _pop_mode()
        return True
    modes = _pop_modes()
    for other in modes:
        if other is not mode:
            _push_mode(other)
    return mode in modes


@contextlib.contextmanager
def function_modes_off() -> Iterator[None]:
    """Unlike `functions_unhooked`, it leaves tensor subclasses and the default device working."""
    modes = _pop_modes()
    try:
        for mode in modes:
            if isinstance(mode, DeviceContext):
                _push_mode(mode)
        yield
    finally:
        _pop_modes()
        for mode in modes:
            _push_mode(mode)


def foreach_copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return torch._foreach_mul(tensors, 1)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


is_tracing: Callable[[], object] = torch._C._get_tracing_state


def is_transforming() -> bool:
    """Whether tensors must not be read now: under `jit.trace`, `vmap`, fake tensors, an export or a graph capture."""
    return bool(
        is_tracing()
        or under_functorch()
        or is_compiling()
        or (has_dispatch_modes() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)))
        or (HAS_CUDA and is_capturing())
    )


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. No kernel runs then, and a read is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def module_entry(module: torch.nn.Module) -> Callable[..., Any]:
    """What PyTorch's own `Module.__call__` passes the call on to."""
    compiled = module._compiled_call_impl
    return module._call_impl if compiled is None else compiled


def module_call_in_traceback() -> TracebackType:
    """The entry that PyTorch's own `Module.__call__` leaves when a module raises."""
    try:
        torch.nn.Module._wrapped_call_impl(SimpleNamespace(_compiled_call_impl=None, _call_impl=None))
    except TypeError as error:
        if error.__traceback__ and (entry := error.__traceback__.tb_next):
            return entry
    raise AssertionError("Module.__call__ no longer calls _call_impl")


def is_own_module_call(function: object) -> bool:
    return function is torch.nn.Module._wrapped_call_impl


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def storage_key(tensor: torch.Tensor) -> int:
    """The same for every view of one storage, for as long as that lives."""
    return tensor.untyped_storage()._cdata


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own plain tensor, or any other tensor itself. Unlike `to_local`, it makes no op."""
    return getattr(tensor, "_local_tensor", tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def version(tensor: torch.Tensor) -> int:
    """It counts the writes, except to a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def global_forward_hooks() -> list[Any]:
    hooks = torch.nn.modules.module
    return [hooks._global_forward_pre_hooks, hooks._global_forward_hooks]


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def tensor_key(tensor: torch.Tensor) -> int:
    return tensor._cdata


def is_operator(item: object) -> bool:
    return isinstance(item, torch._ops.OpOverload)


def schema(op: Any) -> Any:
    return op._schema


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def backward_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def parameter_table(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def uncompiled(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile` wrapped, if this is such a wrapper."""
    return module._orig_mod if wraps_compiled(type(module)) else None


def wraps_compiled(kind: type) -> bool:
    return kind.__name__ == "OptimizedModule"


def is_flex_kernel(function: object) -> bool:
    """What `flex_attention` hands to `torch.compile`."""
    return getattr(function, "__name__", None) == "_flex_attention_hop_wrapper"


def flex_statistics() -> int:
    """How many results of that kernel follow the attention itself."""
    return 2 if hasattr(torch.nn.attention.flex_attention, "AuxOutput") else 1


def never_compile(function: Callable[..., Any], *, nor_callees: bool = False) -> None:
    """Keep Dynamo from compiling a function's own frame."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(skip, skip if nor_callees else default)
        )
    else:
        frames.skip_code(function.__code__)


def is_joining(wrapper: Any) -> bool:
    return getattr(getattr(wrapper, "_join_config", None), "enable", False)


def leave_compiled_graph() -> None:
    torch._dynamo.graph_break()


def unhooked_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """The class's `step`, without the wrapper that calls the step hooks."""
    step = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def child_schedulers(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


def end_scaler_step_unchanged(scaler: Any) -> None:
    """What `GradScaler.update` does, less the change to the scale and to its growth count."""
    scaler._per_optimizer_states = defaultdict(scaler._per_optimizer_states.default_factory)


LOADER_ITERATOR: type = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_KEYS = "_next_index"  # its method that draws a batch's keys from the sampler


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def how_it_loads(iterator: Any) -> tuple[Any, Any, bool, bool]:
    """The dataset, the collator, whether the dataset has keys, and whether a short last batch is left out."""
    return iterator._dataset, iterator._collate_fn, not iterator._dataset_kind, iterator._drop_last


def batches_asked_for(iterator: Any) -> int:
    """How many came before the one whose keys are being drawn. Workers run ahead of the program."""
    return getattr(iterator, "_send_idx", iterator._num_yielded)


def batch_handed_out(iterator: Any, ordered: Iterable[int]) -> int | None:
    """The number of the latest one. A loader that keeps no order has struck just that one of `ordered` off its list."""
    if not hasattr(iterator, "_rcvd_idx"):
        return iterator._num_yielded - 1
    if getattr(iterator, "_in_order", True):
        return iterator._rcvd_idx - 1
    return next((number for number in ordered if number not in iterator._task_info), None)


def is_built(module: torch.nn.Module) -> bool:
    """Whether `Module.__init__` has run."""
    return "_modules" in vars(module)

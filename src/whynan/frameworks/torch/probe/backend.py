"""Write the PyTorch code that runs one kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from whynan.errors import InputError
from whynan.frameworks.probing import UPSTREAM, Backend, Kernel, Program, Round, Setting, processor
from whynan.frameworks.torch.probe.catalogue import KERNELS
from whynan.frameworks.torch.probe.versions import library_versions

if TYPE_CHECKING:
    from whynan.trace import Array

# Inductor takes seconds for each kernel. These are ops for which it writes comparisons of its own.
_COMPILED = ("relu", "amax", "softmax", "max_pool2d")
_RANDOM = ("dropout", "gumbel", "normal(", "rrelu", "fractional", "bernoulli")


class Probe(Backend):
    kernels = KERNELS
    executions = ("eager", "torch.compile")
    compiling = ("torch.compile",)
    layouts = ("contiguous", "channels_last", "strided")
    rounds = (
        *(Round(Setting(dtype)) for dtype in ("float32", "float64", "bfloat16", "float16")),
        Round(Setting(direction="backward")),
        Round(Setting(layout="channels_last"), ("small", "deep")),
        Round(Setting(layout="strided"), ("wide",)),
        Round(Setting("bfloat16", layout="channels_last"), ("deep",)),
        Round(Setting(direction="backward", layout="channels_last"), ("deep",)),
        *(Round(Setting(dtype, "backward"), ("deep",)) for dtype in ("bfloat16", "float16", "float64")),
        Round(Setting(execution="torch.compile"), ("deep",), only=_COMPILED),
    )

    def __init__(self, device: str | None) -> None:
        best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        self.device = (device or best).lower().replace("gpu", "cuda")
        try:
            torch.ones(1, device=self.device).item()
        except Exception as error:
            reason = str(error).partition("\n")[0][:200]
            raise InputError(f"cannot use the device {device!r}: {reason}") from None

    def versions(self) -> dict[str, str]:
        device = torch.device(self.device)
        if device.type == "cuda":
            return library_versions(cuda=True) | {"GPU": torch.cuda.get_device_name(device)}
        dispatch = torch.backends.cpu.get_cpu_capability()
        return library_versions(cuda=False) | {"CPU": f"{processor()} ({dispatch} kernels)"}

    def program(self, kernel: Kernel, setting: Setting) -> Program:
        setup = ["import torch", *(["import torch.nn.functional as F"] if "F." in kernel.call else [])]
        call, names = kernel.call, ", ".join(kernel.operands)
        if setting.execution != "eager":
            setup += ["", f"op = torch.compile(lambda {names}: {call})"]
            call = f"op({names})"
        body = [line for name in kernel.operands for line in self._tensor(kernel, name, setting)]
        if any(word in kernel.call for word in _RANDOM):
            body.append("torch.default_generator.manual_seed(0)" if self.device == "cpu" else "torch.manual_seed(0)")
        if setting.direction == "forward":
            return Program(setup, [*body, f"y = {call}"])
        body += [
            f"{UPSTREAM} = torch.tensor({UPSTREAM}, dtype=torch.{setting.dtype}{self._placement})",
            f"inputs = [{', '.join(f'{name}.requires_grad_()' for name in kernel.trained)}]",
            f"grads = torch.autograd.grad({call}, inputs, {UPSTREAM})",
        ]
        return Program(setup, body)

    @property
    def _placement(self) -> str:
        return "" if self.device == "cpu" else f", device={self.device!r}"

    def _tensor(self, kernel: Kernel, name: str, setting: Setting) -> list[str]:
        operand = kernel.operands[name]
        if operand.integer:
            return [f"{name} = torch.tensor({name}{self._placement})"]
        lines = [f"{name} = torch.tensor({name}, dtype=torch.{setting.dtype}{self._placement})"]
        if setting.layout == "strided":
            lines.append(f"{name} = torch.stack([{name}, {name}], -1)[..., 0]")
        elif setting.layout == "channels_last" and len(operand.shape) in (4, 5):
            memory_format = "channels_last" if len(operand.shape) == 4 else "channels_last_3d"
            lines.append(f"{name} = {name}.contiguous(memory_format=torch.{memory_format})")
        return lines

    def numpy(self, tensor: Any) -> Array:
        return tensor.detach().cpu().double().numpy()

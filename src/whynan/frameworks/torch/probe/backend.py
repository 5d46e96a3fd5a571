"""Write the PyTorch code that runs one kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from whynan.frameworks.torch.probe.catalogue import KERNELS
from whynan.kernels.backend import DTYPES, UPSTREAM, Backend, Kernel, KernelCode, Round, Setting, processor
from whynan.model.errors import InputError

if TYPE_CHECKING:
    from whynan.model.trace import Array

# Inductor takes seconds for each kernel. These are ops for which it writes comparisons of its own.
_COMPILED = ("relu", "amax", "softmax", "max_pool2d")
_RANDOM = ("dropout", "gumbel_softmax", "normal", "fractional_max_pool2d", "bernoulli")
_UNUSUAL_LAYOUTS = ("channels_last", "strided")


class Probe(Backend):
    kernels = KERNELS
    executions = ("eager", "torch.compile")
    compiling = ("torch.compile",)
    layouts = ("contiguous", *_UNUSUAL_LAYOUTS)
    rounds = (
        *(Round(Setting(dtype)) for dtype in DTYPES),
        *(Round(Setting(dtype, "backward")) for dtype in DTYPES),
        *(Round(Setting(dtype, layout=layout)) for layout in _UNUSUAL_LAYOUTS for dtype in ("float32", "bfloat16")),
        *(Round(Setting(direction="backward", layout=layout)) for layout in _UNUSUAL_LAYOUTS),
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

    def hardware(self) -> dict[str, str]:
        if self.device.startswith("cuda"):
            return {"GPU": torch.cuda.get_device_name(self.device)}
        return {"CPU": processor(), "CPU kernels": torch.backends.cpu.get_cpu_capability()}

    def program(self, kernel: Kernel, setting: Setting) -> KernelCode:
        setup = ["import torch", *(["import torch.nn.functional as F"] if "F." in kernel.call else [])]
        call, names = kernel.call, ", ".join(kernel.operands)
        if setting.execution != "eager":
            setup += ["", f"op = torch.compile(lambda {names}: {call})"]
            call = f"op({names})"
        body = [line for name in kernel.operands for line in self._tensor(kernel, name, setting)]
        if kernel.op in _RANDOM:
            body.append("torch.default_generator.manual_seed(0)" if self.device == "cpu" else "torch.manual_seed(0)")
        if setting.direction == "forward":
            return KernelCode(setup, [*body, f"y = {call}"])
        body += [
            f"{UPSTREAM} = torch.tensor({UPSTREAM}, dtype=torch.{setting.dtype}{self._placement})",
            f"inputs = [{', '.join(f'{name}.requires_grad_()' for name in kernel.trained)}]",
            f"grads = torch.autograd.grad({call}, inputs, {UPSTREAM})",
        ]
        return KernelCode(setup, body)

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

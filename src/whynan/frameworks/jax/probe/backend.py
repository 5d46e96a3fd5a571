"""Write the JAX code that runs one kernel."""

from __future__ import annotations

import jax

from whynan.frameworks.jax.probe.catalogue import KERNELS
from whynan.kernels.backend import UPSTREAM, Backend, Kernel, KernelCode, Round, Setting, processor
from whynan.model.errors import InputError

# XLA compiles every op for every shape, in eager mode too. So most rounds take one scale, and some only these ops.
_COMPOSITE = ("conv", "matmul", "dot_product_attention", "max_pool", "softmax", "standardize", "norm", "max", "min")


class Probe(Backend):
    kernels = KERNELS
    executions = compiling = ("eager", "jit")
    rounds = (
        Round(Setting(execution="jit")),
        Round(Setting(), ("wide",), only=_COMPOSITE),
        Round(Setting(direction="backward", execution="jit"), ("deep",)),
        Round(Setting("bfloat16", execution="jit"), ("wide",)),
        *(Round(Setting(dtype, execution="jit"), ("wide",), only=_COMPOSITE) for dtype in ("float16", "float64")),
    )

    def __init__(self, device: str | None) -> None:
        platform, _, number = (device or jax.default_backend()).lower().partition(":")
        try:
            self._device = jax.devices(platform)[int(number or 0)]
        except (RuntimeError, ValueError, IndexError):
            present = ", ".join(map(str, jax.devices()))
            raise InputError(f"cannot use the device {device!r}. It has: {present}") from None
        self.device = f"{platform}:{int(number or 0)}"
        is_default = self._device == jax.devices()[0]
        self._placement = [] if is_default else [f"jax.devices({platform!r})[{int(number or 0)}]"]

    def hardware(self) -> dict[str, str]:
        if self._device.platform == "cpu":
            return {"CPU": processor()}
        return {"device": self._device.device_kind, "runtime": self._device.client.platform_version}

    def program(self, kernel: Kernel, setting: Setting) -> KernelCode:
        setup, body = self._start(kernel, setting.dtype)
        names = ", ".join(kernel.operands)
        if setting.direction == "forward":
            result, expression = "y", kernel.call
        else:
            trained, names = ", ".join(kernel.trained), f"{names}, {UPSTREAM}"
            result, expression = "grads", f"jax.vjp(lambda {trained}: {kernel.call}, {trained})[1]({UPSTREAM})"
            body.append(f"{UPSTREAM} = jax.device_put({UPSTREAM}.astype(jnp.{setting.dtype}))")
        if setting.execution == "jit":
            setup += ["", f"op = jax.jit(lambda {names}: {expression})"]
            expression = f"op({names})"
        return KernelCode(setup, [*body, f"{result} = {expression}"])

    def shape_program(self, kernel: Kernel, dtype: str) -> KernelCode:
        setup, body = self._start(kernel, dtype)
        return KernelCode(setup, [*body, f"y = jax.eval_shape(lambda: {kernel.call})"])

    def _start(self, kernel: Kernel, dtype: str) -> tuple[list[str], list[str]]:
        setup = [
            "import jax",
            "import jax.numpy as jnp",
            f"jax.config.update('jax_enable_x64', {dtype == 'float64'})",
            *(f"jax.config.update('jax_default_device', {device})" for device in self._placement),
        ]
        body = [
            f"{name} = jax.device_put({name}.astype(jnp.{'int32' if operand.integer else dtype}))"
            for name, operand in kernel.operands.items()
        ]
        return setup, body

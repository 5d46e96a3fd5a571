"""Write the TensorFlow code that runs one kernel."""

from __future__ import annotations

import tensorflow as tf

from whynan.frameworks.tensorflow.probe.catalogue import KERNELS
from whynan.kernels.backend import DTYPES, UPSTREAM, Backend, Kernel, KernelCode, Round, Setting, processor
from whynan.model.errors import InputError

_WRAPPERS = {
    "tf.function": "tf.function({}, autograph=False)",
    "XLA": "tf.function({}, autograph=False, jit_compile=True)",
}
_FUSED = ("conv2d_relu", "dense_relu", "max_pool2d", "relu", "relu6", "softmax", "reduce_max", "fused_batch_norm")


class Probe(Backend):
    kernels = KERNELS
    executions = ("eager", *_WRAPPERS)
    compiling = tuple(_WRAPPERS)
    rounds = (
        *(Round(Setting(dtype)) for dtype in DTYPES),
        Round(Setting(direction="backward"), ("small", "deep")),
        Round(Setting(execution="tf.function"), only=_FUSED),
        Round(Setting(execution="XLA"), ("wide",)),
    )

    def __init__(self, device: str | None) -> None:
        present = [found.name.removeprefix("/device:") for found in tf.config.list_logical_devices()]
        name = (device or present[-1].partition(":")[0]).upper().strip("/").removeprefix("DEVICE:")
        self.device = name.replace("CUDA", "GPU") + ("" if ":" in name else ":0")
        if self.device not in present:
            raise InputError(f"cannot use the device {device!r}. It has: {', '.join(present)}")
        self._only_device = len(present) == 1
        tf.config.set_soft_device_placement(False)  # or a CPU kernel would answer for a GPU that has none

    def hardware(self) -> dict[str, str]:
        if not self.device.startswith("GPU"):
            return {"CPU": processor()}
        gpu = tf.config.list_physical_devices("GPU")[int(self.device.partition(":")[2])]
        return {"GPU": tf.config.experimental.get_device_details(gpu).get("device_name", "unknown")}

    def program(self, kernel: Kernel, setting: Setting) -> KernelCode:
        setup = ["import tensorflow as tf"]
        call, names = kernel.call, ", ".join(kernel.operands)
        if setting.execution != "eager":
            setup += ["", "op = " + _WRAPPERS[setting.execution].format(f"lambda {names}: {call}")]
            call = f"op({names})"
        body = [
            f"{name} = tf.constant({name}, tf.{'int32' if operand.integer else setting.dtype})"
            for name, operand in kernel.operands.items()
        ]
        if setting.direction == "forward":
            body.append(f"y = {call}")
        else:
            inputs = f"[{', '.join(kernel.trained)}]"
            body += [
                "with tf.GradientTape() as tape:",
                f"    tape.watch({inputs})",
                f"    y = {call}",
                f"grads = tape.gradient(y, {inputs}, tf.constant({UPSTREAM}, y.dtype))",
                "grads = [None if g is None else tf.convert_to_tensor(g) for g in grads]",
            ]
        if not self._only_device:
            body = [f"with tf.device({self.device!r}):", *(f"    {line}" for line in body)]
        return KernelCode(setup, body)

"""One kernel, at one size and in one setting, that can be run on any operands and printed as a script."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan.analysis.numbers import Index, show_index
from whynan.kernels.backend import UPSTREAM, Argument, Backend, Kernel, KernelCode, Setting

if TYPE_CHECKING:
    from whynan.model.trace import Array


class Unsupported(Exception):
    """The framework refuses this dtype, size or device for the op, even with ordinary values."""


class Experiment:
    """A kernel with its operands drawn. Making one runs it once, and raises `Unsupported` if that fails."""

    def __init__(self, backend: Backend, kernel: Kernel, setting: Setting, sizes: Mapping[str, int]) -> None:
        self.backend, self.kernel, self.setting, self.sizes = backend, kernel, setting, dict(sizes)
        self.operands = dict(kernel.operands)
        self._program = backend.program(kernel, setting)
        backward = setting.direction == "backward"
        try:
            if backward:
                forward = _define(backend.shape_program(kernel, setting.dtype), list(self.operands), "y")
                self.operands[UPSTREAM] = Argument(tuple(map(int, forward(**self._draw()).shape)), 0.5, 2)
            self.arrays = self._draw()
            self._function = _define(self._program, list(self.operands), "grads" if backward else "[y]")
            self._shapes: list[tuple[int, ...]] = []
            self.baseline = self._run(self.arrays)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise Unsupported(f"{type(error).__name__}: {first_line[:200]}") from error

    def run(self, name: str, index: Index, value: float) -> Array | None:
        """Every output element in one flat array, with `name[index] = value`. None if the op refuses that value."""
        changed = self.arrays[name].copy()
        changed[index] = value
        try:
            outputs = self._run(self.arrays | {name: changed})
        except Exception:
            return None
        return outputs if outputs.shape == self.baseline.shape else None

    def script(self, name: str, index: Index, planted: float, position: int, remark: str) -> str:
        """A program that plants the value, and prints the output element at `position` in the flat array."""
        value = "np.nan" if np.isnan(planted) else "np.inf" if planted > 0 else "-np.inf"
        lines = ["import numpy as np", *self._program.setup, "", *self._drawing()]
        lines += [f"{name}{show_index(index) or '[...]'} = {value}", *self._program.body]
        return "\n".join([*lines, f"print(float({self._element(position)}))  # {remark}", ""])

    def _drawing(self) -> list[str]:
        lines = ["rng = np.random.default_rng(0)"]
        for name, operand in self.operands.items():
            shape = tuple(self.sizes[axis] if isinstance(axis, str) else axis for axis in operand.shape)
            draw = "integers" if operand.integer else "uniform"
            lines.append(f"{name} = rng.{draw}({operand.low}, {operand.high}, {shape})")
        return lines

    def _draw(self) -> dict[str, Array]:
        namespace: dict[str, Any] = {"np": np}
        exec("\n".join(self._drawing()), namespace)
        return {name: namespace[name] for name in self.operands}

    def _run(self, arrays: Mapping[str, Array]) -> Array:
        outputs = [np.empty(0) if out is None else self.backend.numpy(out) for out in self._function(**arrays)]
        self._shapes = self._shapes or [output.shape for output in outputs]
        return np.concatenate([output.ravel() for output in outputs])

    def _element(self, position: int) -> str:
        """The expression for one element of the flat array of outputs."""
        for number, shape in enumerate(self._shapes):
            if position < math.prod(shape):
                tensor = "y" if self.setting.direction == "forward" else f"grads[{number}]"
                return tensor + show_index(np.unravel_index(position, shape))
            position -= math.prod(shape)
        raise IndexError(position)


def _define(program: KernelCode, names: list[str], result: str) -> Callable[..., Any]:
    body = textwrap.indent("\n".join([*program.body, f"return {result}"]), "    ")
    namespace: dict[str, Any] = {"np": np}
    exec("\n".join([*program.setup, f"def run({', '.join(names)}):", body]), namespace)
    return namespace["run"]

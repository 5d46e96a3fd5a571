"""The flat list of kernels that a step unrolls into, and the things that flow between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from whynan.analysis.graph_trace import reachable
from whynan.frameworks.tensorflow import kernels
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record.sites import OpSite
from whynan.model.trace import Source, SymptomKind

# What may be a symptom: its kind, its `Slot` or `Missing`, and its name.
Candidate = tuple[SymptomKind, Any, "str | None"]


@dataclass(eq=False)
class Slot:
    """One tensor, with the contents that it had when the step was unrolled."""

    tensor: Tensor
    source: Source | None = None
    node: Node | None = field(default=None, repr=False)
    starts_a_weight: bool = False  # the first step's recording also holds the ops that initialized it


@dataclass(eq=False)
class Node:
    type: str
    attrs: dict[str, Any]
    inputs: list[Slot]
    site: OpSite
    outputs: list[Slot] = field(default_factory=list)
    results: int = 0  # the kernel's own outputs: none for an update, whose `outputs` are the new variables
    variables: Sequence[int] = ()  # the inputs that the kernel takes as variables
    frozen: bool = False  # it cannot be run again, so its outputs stand
    forward: Node | None = field(default=None, repr=False)
    iteration: int | None = None
    scope: str = ""

    def run(self, inputs: list[Tensor], kernel: Callable[..., list[Tensor]] = kernels.run) -> list[Tensor]:
        """Run the kernel again on other inputs."""
        if self.frozen:
            return [slot.tensor for slot in self.outputs]
        return kernel(self.type, self.attrs, inputs, self.results, self.variables)


@dataclass(eq=False)
class Cell:
    """A variable during the replay."""

    variable: Any
    content: Slot | Missing
    written: bool = False
    replaced: Slot | Missing | None = None  # by the last write


@dataclass(frozen=True)
class Missing:
    """Stands for what could not be computed. It only matters if a symptom depends on it."""

    reason: str


# The output of a TensorFlow 1 `Switch` that was not taken.
DEAD = Missing("a branch that was not taken is needed")


def ancestors(slots: Iterable[Slot]) -> set[Node]:
    """The nodes that the slots were computed by, directly or not."""
    return set(reachable(_makers(slots), lambda node: _makers(node.inputs)))


def _makers(slots: Iterable[Slot]) -> list[Node]:
    return [slot.node for slot in slots if slot.node is not None]

"""Where training can take the weights. What bounds a change is the size of the activations that it gives."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.birth import place
from whynan.analysis.graph import ancestors, makers, unmoved
from whynan.analysis.numbers import is_float, peak
from whynan.analysis.runs import collect
from whynan.hazards.baseline import Baseline, is_weight, replacing
from whynan.hazards.perturbation import TRAINED, Perturbation, scaled, shifted, single
from whynan.hazards.suspects import Risk, RiskyOp
from whynan.model.trace import Op, Value
from whynan.ops.vocabulary import LAYERS, SELECTIONS

if TYPE_CHECKING:
    from whynan.model.trace import Array

_LARGEST_ACTIVATION = 250.0
_LARGEST_IN_FLOAT64 = 1600.0  # as its exponentials reach about seven times as far
_PARAMETER_MOVES = 3.0  # how far a weight that is in no layer can go, in its own size or in units
_MAX_LAYERS = _MAX_PARAMETERS = 3
_SWITCHED_OFF = "once training leaves nothing here, as when all units are off or an expert gets no token"
_SWITCHES = SELECTIONS - {"index", "max", "min"} | {"abs"}


@dataclass
class _Layer:
    """A matrix product, convolution or look-up with its weights. `output` has the bias in it."""

    op: Op
    weights: list[Value]  # the matrix, and then the bias if there is one
    output: Value


class Weights:
    """Proposes changes to the weights of a sound step."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline

    def changes(self, suspect: RiskyOp) -> Iterator[Perturbation]:
        """The changes that could bring the op's operand to where it fails, the likeliest first."""
        baseline = self._baseline
        layers, parameters, can_switch_off = self._behind(suspect.operand)
        is_a_penalty = suspect.operand not in baseline.from_batch and not suspect.is_in_a_librarys_layer
        if is_a_penalty and any(len(weight.shape) > 1 for weight in parameters):
            pruned = {weight: baseline.array(weight) * (1 - _first_unit(weight)) for weight in parameters}
            name = self._name(*parameters)
            condition = f"once a row or a column of {name} is all 0, as pruning or a sparsity penalty leaves it"
            yield single(pruned, f"the first row and column of {name} set to 0", condition, TRAINED)
        if suspect.risk is Risk.DEGENERATE and not can_switch_off:
            return
        for layer in layers:
            yield from self._moves(layer)
        for weight in parameters:
            size = peak(baseline.array(weight)) or 1.0
            most = _PARAMETER_MOVES * max(size, 1.0)
            yield from shifted(baseline, weight, self._name(weight), (most / 10, most), size)
        for weights in filter(None, [parameters, *(layer.weights for layer in layers)]) if can_switch_off else ():
            zeros = {weight: baseline.array(weight) * suspect.nothing for weight in weights}
            yield single(zeros, f"{self._name(*weights)} {suspect.emptied}", _SWITCHED_OFF, TRAINED)

    def parameters(self, operand: Value) -> dict[Value, str]:
        """The weights between the nearest layers and the operand, with their names."""
        return {weight: self._name(weight) for weight in self._behind(operand)[1]}

    def _moves(self, layer: _Layer) -> Iterator[Perturbation]:
        """Take a layer's output as far as training plausibly can: outwards, then down and up, then one unit alone.

        The output is linear in the weights, so one run measures its slope in a direction, and that gives the amount.
        A fifth of it is tried first, as a gradient can fail near a point and be guarded at the point itself.
        """
        baseline, output = self._baseline, layer.output
        size = baseline.peak(output) or 1.0
        most = _LARGEST_IN_FLOAT64 if output.dtype == "float64" else _LARGEST_ACTIVATION
        yield scaled(baseline, layer.weights, self._name(*layer.weights), max(most / size, 2.0))
        weight = layer.weights[-1]  # the bias, if there is one
        name, array = self._name(weight), baseline.array(weight)
        unit = f"the first {'row and column' if len(weight.shape) > 1 else 'element'} of {name}"
        for words, part in ((name, np.ones(weight.shape)), (unit, _first_unit(weight))):
            moved = collect(baseline.trace, [output], replacing({weight: array + part}))
            if slope := peak(moved.get(output, math.nan) - baseline.array(output)):
                yield from shifted(baseline, weight, words, (most / slope / 5, most / slope), size / slope, part)

    def _behind(self, operand: Value) -> tuple[list[_Layer], list[Value], bool]:
        """The nearest layers, and the other weights between them and the operand.

        The flag says whether an op between them has a corner, as a ReLU, `abs` or a router has. Only behind such an op
        is an exact 0 more than a coincidence.
        """
        layers: dict[Op, _Layer] = {}

        def through(value: Value) -> bool:
            if value.producer is not None and (layer := self._as_layer(value.producer)):
                layers.setdefault(layer.op, layer)
                return False
            return value in self._baseline.from_weights

        met = list(ancestors([operand], through)) if through(operand) else []
        in_layers = {weight for layer in layers.values() for weight in layer.weights}
        parameters = [value for value in met if is_weight(value) and value not in in_layers]
        selects = any(op.name in _SWITCHES or not is_float(op.outputs[-1].dtype) for op in makers(met))
        return list(layers.values())[:_MAX_LAYERS], parameters[:_MAX_PARAMETERS], selects

    def _as_layer(self, op: Op) -> _Layer | None:
        """The layer that this op is, if it has weights. Its bias may be added by the next op."""
        if op.name not in LAYERS and op.name != "index":
            return None
        weights = _weights_of(op)
        if not weights or (len(weights[-1].shape) < 2 and op.name == "index"):
            return None
        for adding in self._baseline.readers.of(op.outputs[0]):
            if len(weights) == 1 and adding.name == "add" and (biases := _weights_of(adding)):
                return _Layer(op, [*weights, biases[0]], adding.outputs[0])
        return _Layer(op, weights[::-1], op.outputs[0])

    def _name(self, *weights: Value) -> str:
        return " and ".join(name_of(weight, self._baseline) for weight in weights)


def _weights_of(op: Op) -> list[Value]:
    """The weights that an op reads, in whatever layout and dtype. Those with the fewest axes come first."""
    originals = filter(None, map(unmoved, op.operands))
    return sorted(filter(is_weight, originals), key=lambda weight: len(weight.shape))


def _first_unit(weight: Value) -> Array:
    """1 in the first row and column, and 0 elsewhere. That holds one unit, whichever axis the units lie along."""
    part = np.zeros(weight.shape)
    rows = np.atleast_1d(part)
    rows[0] = rows[..., 0] = 1
    return part


def name_of(weight: Value, baseline: Baseline) -> str:
    if weight.source and weight.source.name:
        return f"`{weight.source.name}`"
    return f"the weight of shape {weight.shape}{place(baseline.readers.of(weight)[0])}"

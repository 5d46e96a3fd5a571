"""Where training can take the weights. What bounds a change is the size of the activations that it gives."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from whynan.analysis.birth import place
from whynan.analysis.graph import ancestors, nearest, unmoved
from whynan.analysis.numbers import peak
from whynan.causes import singular_gradient
from whynan.hazards.baseline import Baseline, is_weight
from whynan.hazards.perturbation import Perturbation, single
from whynan.hazards.ranges import spec_for
from whynan.hazards.suspects import Risk, RiskyOp
from whynan.model.trace import Op, Value
from whynan.ops.spec import SIGNED_UNIT
from whynan.ops.vocabulary import LAYERS

if TYPE_CHECKING:
    pass

_LARGEST_ACTIVATION = 250.0
_LARGEST_IN_FLOAT64 = 1600.0  # as its exponentials reach about seven times as far
_PARAMETER_MOVES = 3.0  # how far a weight that is in no layer can go, in its own size or in units
_MAX_LAYERS = _MAX_PARAMETERS = 3
_TRAINED = 2.0  # the distance of a state that training aims at: further than an odd batch, which takes only chance


@dataclass
class _Layer:
    """A matrix product, convolution or look-up with its weights. `output` has the bias in it."""

    op: Op
    matrix: Value
    bias: Value | None
    output: Value


class Weights:
    """Proposes changes to the weights of a sound step."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline

    def changes(self, suspect: RiskyOp) -> Iterator[Perturbation]:
        """The changes that could bring the op's operand to where it fails, the likeliest first."""
        if suspect.risk not in (Risk.EDGE, Risk.OVERFLOW, Risk.EMPTY, Risk.DEGENERATE):
            return
        layers, parameters = self._behind(suspect.operand)
        has_singular_gradient = suspect.risk is Risk.DEGENERATE or spec_for(suspect.op).singular
        if has_singular_gradient and suspect.operand not in self._baseline.from_batch:
            yield from (self._pruned(weight) for weight in parameters if len(weight.shape) > 1)
        if suspect.risk is Risk.DEGENERATE:
            return
        for layer in layers:
            if self._baseline.peak(layer.output):
                yield self._grown(layer)
            if layer.bias:
                size = self._baseline.peak(layer.output) or 1.0
                yield from self._shifts(layer.bias, _name(layer.bias, layer.op, True), (_largest(layer.output),), size)
        for layer, weight in itertools.product(layers, parameters) if _takes_a_cosine(suspect) else ():
            if len(weight.shape) == len(layer.output.shape) == 2 and layer.output.shape[1] in weight.shape:
                yield self._aligned(weight, layer)
        for weight in parameters:
            size = peak(self._baseline.array(weight)) or 1.0
            most = _PARAMETER_MOVES * max(size, 1.0)
            yield from self._shifts(weight, self._parameter_name(weight), (most / 10, most), size)

    def _behind(self, operand: Value) -> tuple[list[_Layer], list[Value]]:
        """The nearest layers, and the other weights between them and the operand."""
        layers: dict[Op, _Layer] = {}

        def through(value: Value) -> bool:
            if value.producer is not None and (layer := self._as_layer(value.producer)):
                layers.setdefault(layer.op, layer)
                return False
            return value in self._baseline.from_weights

        met = list(ancestors([operand], through)) if through(operand) else []
        biases = {layer.bias for layer in layers.values()}
        parameters = [value for value in met if is_weight(value) and value not in biases]
        return list(layers.values())[:_MAX_LAYERS], parameters[:_MAX_PARAMETERS]

    def _as_layer(self, op: Op) -> _Layer | None:
        """The layer that this op is, if it has weights. Its bias may be added by the next op."""
        if op.name not in LAYERS and op.name != "index":
            return None
        weights = _weights_of(op)
        if not weights or (len(weights[-1].shape) < 2 and op.name == "index"):
            return None
        matrix, output = weights[-1], op.outputs[0]
        if len(weights) > 1:
            return _Layer(op, matrix, weights[0] if len(weights[0].shape) == 1 else None, output)
        for adding in self._baseline.readers.of(output):
            if adding.name == "add" and (biases := _weights_of(adding)):
                return _Layer(op, matrix, biases[0], adding.outputs[0])
        return _Layer(op, matrix, None, output)

    def _grown(self, layer: _Layer) -> Perturbation:
        """Scale a layer's weights until its output is as large as training can plausibly make it."""
        weights = list(filter(None, (layer.matrix, layer.bias)))
        names = " and ".join(_name(weight, layer.op, weight is layer.bias) for weight in weights)

        return Perturbation(
            lambda factor: {weight: self._baseline.array(weight) * factor for weight in weights},
            lambda factor: f"{names} multiplied by {factor:.3g}",
            amounts=(max(_largest(layer.output) / self._baseline.peak(layer.output), 2.0),),
            least=1.0,
        )

    def _shifts(self, weight: Value, name: str, amounts: tuple[float, ...], size: float) -> Iterator[Perturbation]:
        """Move a weight down, and then up. `size` is what the amounts are measured against."""

        def shift(sign: int, verb: str) -> Perturbation:
            return Perturbation(
                lambda amount: {weight: self._baseline.array(weight) + sign * amount},
                lambda amount: f"{name} {verb} by {amount:.3g}",
                amounts=amounts,
                least=min(size, *amounts) / 100,
                distance=lambda amount: 1 + amount / size,
            )

        yield shift(-1, "lowered")
        yield shift(1, "raised")

    def _parameter_name(self, weight: Value) -> str:
        """What to call a weight that is in no layer."""
        return _name(weight, self._baseline.readers.of(weight)[0])

    def _aligned(self, weight: Value, layer: _Layer) -> Perturbation:
        centres, features = self._baseline.array(weight).copy(), self._baseline.array(layer.output)
        rows = centres if centres.shape[1] == features.shape[1] else centres.T
        rows[: len(features)] = features[: len(rows)]
        name = self._parameter_name(weight)
        words = f"{name} set to the results of the {layer.op.name}{place(layer.op)}"
        condition = f"once a sample's features point the same way as their vector in {name}"
        return single({weight: centres}, words, condition, _TRAINED)

    def _pruned(self, weight: Value) -> Perturbation:
        array = self._baseline.array(weight).copy()
        array[0] = array[:, 0] = 0
        name = self._parameter_name(weight)
        condition = f"once a row or a column of {name} is all 0, as pruning or a sparsity penalty leaves it"
        words = f"the first row and column of {name} set to 0"
        return single({weight: array}, words, condition, _TRAINED, cause=singular_gradient.CAUSE)


def _weights_of(op: Op) -> list[Value]:
    """The weights that an op reads, in whatever layout and dtype. Those with the fewest axes come first."""
    originals = filter(None, map(unmoved, op.operands))
    return sorted(filter(is_weight, originals), key=lambda weight: len(weight.shape))


def _takes_a_cosine(suspect: RiskyOp) -> bool:
    """As `acos(c)` and `sqrt(1 - c ** 2)` do."""
    difference = nearest(suspect.operand, ["sub"], {"clamp", "maximum", "minimum", "relu"})
    return spec_for(suspect.op).domain == SIGNED_UNIT or (difference is not None and difference.inputs[0] == 1.0)


def _largest(output: Value) -> float:
    return _LARGEST_IN_FLOAT64 if output.dtype == "float64" else _LARGEST_ACTIVATION


def _name(weight: Value, reader: Op, is_bias: bool = False) -> str:
    if weight.source and weight.source.name:
        return f"`{weight.source.name}`"
    return f"the {'bias' if is_bias else 'weight'} of the {reader.name}{place(reader)}"

"""Where training can take the weights. What bounds a change is the size of the activations that it gives."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from whynan.analysis.birth import place
from whynan.analysis.graph import ancestors, nearest
from whynan.analysis.numbers import peak
from whynan.causes import singular_gradient
from whynan.hazards.baseline import Baseline, is_weight
from whynan.hazards.perturbation import Perturbation, single
from whynan.hazards.ranges import spec_for
from whynan.hazards.suspects import Risk, RiskyOp
from whynan.model.trace import Op, Value
from whynan.ops.spec import SIGNED_UNIT
from whynan.ops.vocabulary import LAYERS, MOVES

if TYPE_CHECKING:
    from whynan.model.trace import Array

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
            if layer.bias is not None:
                yield from (self._moved_bias(layer, layer.bias, sign) for sign in (-1, 1))
        for layer, weight in itertools.product(layers, parameters) if _takes_a_cosine(suspect) else ():
            if len(weight.shape) == len(layer.output.shape) == 2 and layer.output.shape[1] in weight.shape:
                yield self._aligned(weight, layer)
        for weight in parameters:
            yield from (self._moved(weight, sign) for sign in (-1, 1))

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
        weights = sorted(filter(None, map(_weight_in, op.operands)), key=lambda weight: len(weight.shape))
        if not weights or (len(weights[-1].shape) < 2 and op.name == "index"):
            return None
        matrix, output = weights[-1], op.outputs[0]
        if len(weights) > 1:
            return _Layer(op, matrix, weights[0] if len(weights[0].shape) == 1 else None, output)
        for adding in self._baseline.readers.of(output):
            bias = next(filter(None, map(_weight_in, adding.operands)), None) if adding.name == "add" else None
            if bias is not None:
                return _Layer(op, matrix, bias, adding.outputs[0])
        return _Layer(op, matrix, None, output)

    def _grown(self, layer: _Layer) -> Perturbation:
        """Scale a layer's weights until its output is as large as training can plausibly make it."""
        weights = list(filter(None, (layer.matrix, layer.bias)))
        names = " and ".join(_name(weight, layer.op, weight is layer.bias) for weight in weights)

        def values(factor: float) -> dict[Value, Array]:
            return {weight: old * factor for weight, old in zip(weights, self._baseline.arrays(*weights), strict=True)}

        return Perturbation(
            ("grown", layer.op),
            values,
            lambda factor: f"{names} multiplied by {factor:.3g}",
            amounts=(max(_largest(layer.output) / self._baseline.peak(layer.output), 2.0),),
            least=1.0,
            distance=lambda factor: factor,
        )

    def _moved_bias(self, layer: _Layer, bias: Value, sign: int) -> Perturbation:
        size = self._baseline.peak(layer.output) or 1.0
        return self._shift(bias, _name(bias, layer.op, True), sign, (_largest(layer.output),), size)

    def _moved(self, weight: Value, sign: int) -> Perturbation:
        size = peak(self._baseline.arrays(weight)[0]) or 1.0
        most = _PARAMETER_MOVES * max(size, 1.0)
        reader = next(iter(self._baseline.readers.of(weight)))
        return self._shift(weight, _name(weight, reader), sign, (most / 10, most), size)

    def _shift(self, weight: Value, name: str, sign: int, amounts: tuple[float, ...], size: float) -> Perturbation:
        return Perturbation(
            ("moved", weight, sign),
            lambda amount: {weight: self._baseline.arrays(weight)[0] + sign * amount},
            lambda amount: f"{name} {'raised' if sign > 0 else 'lowered'} by {amount:.3g}",
            amounts=amounts,
            least=min(size, *amounts) / 100,
            distance=lambda amount: 1 + amount / size,
        )

    def _aligned(self, weight: Value, layer: _Layer) -> Perturbation:
        centres, features = self._baseline.arrays(weight, layer.output)
        centres = centres.copy()
        rows = centres if centres.shape[1] == features.shape[1] else centres.T
        rows[: len(features)] = features[: len(rows)]
        name = _name(weight, self._baseline.readers.of(weight)[0])
        words = f"{name} set to the results of the {layer.op.name}{place(layer.op)}"
        condition = f"once a sample's features point the same way as their vector in {name}"
        change = single(("aligned", weight, layer.op), {weight: centres}, words, condition)
        change.distance = lambda _: _TRAINED
        return change

    def _pruned(self, weight: Value) -> Perturbation:
        array = self._baseline.arrays(weight)[0].copy()
        array[0] = array[:, 0] = 0
        name = _name(weight, self._baseline.readers.of(weight)[0])
        condition = f"once a row or a column of {name} is all 0, as pruning or a sparsity penalty leaves it"
        change = single(("pruned", weight), {weight: array}, f"the first row and column of {name} set to 0", condition)
        change.distance, change.cause = lambda _: _TRAINED, singular_gradient.CAUSE
        return change


def _weight_in(value: Value) -> Value | None:
    """The weight that this is, but for its layout and dtype."""
    for step in itertools.islice(ancestors([value]), 6):
        if is_weight(step):
            return step
        if step.producer is None or step.producer.name not in MOVES | {"cast"}:
            break
    return None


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

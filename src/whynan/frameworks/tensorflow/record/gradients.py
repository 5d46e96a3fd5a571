"""Hooks that note each graph op's line, which ops are backward, and what is differentiated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record import graphs, scaling, sites
from whynan.frameworks.tensorflow.record.sites import current, here
from whynan.runtime.adapter import Adapter
from whynan.runtime.session import Session

# Called after an eager tape gave gradients: the losses, and (variable, gradient) pairs.
OnGradients = Callable[[list[Tensor], list[tuple[Any, Tensor]]], None]


def wrap(adapter: Adapter, target: tuple[Any, str], hook: Callable[..., Any]) -> None:
    """Replace a function by `hook`, which is given the original first."""
    adapter.wrap(*target, hook).autograph_info__ = None  # or AutoGraph would rewrite our code too


def install(adapter: Adapter, session: Session, on_gradients: OnGradients) -> None:
    def op_created(original: Callable[..., None], graph: Any, op: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, op, *args, **kwargs)
        with session.guard("noting where an op was built"):
            notes = graphs.notes(graph)
            notes.sites[op.name], notes.seen_built = here(), True

    def differentiated(targets: Any, sources: Any, results: Any) -> None:
        if current.backward or session.busy:
            return
        pairs, losses = [], []
        with session.guard("noting the gradients"):
            losses = [target for target in tf.nest.flatten(targets) if isinstance(target, tf.Tensor)]
            pairs = [
                (variable, gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient)
                for variable, gradient in zip(tf.nest.flatten(sources), tf.nest.flatten(results), strict=False)
                if gradient is not None and _is_variable(variable)
            ]
            if pairs and losses and isinstance(losses[0], compat.SymbolicTensor):
                _note(losses, pairs)
                return
        if compat.executing_eagerly():
            on_gradients(losses, pairs)

    def tape_gradient(original: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kw: Any) -> Any:
        results = _backward(None, original, tape, target, sources, *args, **kw)
        differentiated(target, sources, results)
        return results

    def graph_gradients(original: Callable[..., Any], ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        results = _backward(None, original, ys, xs, *args, **kwargs)
        differentiated(ys, xs, results)
        return results

    def graph_op_gradient(original: Callable[..., Any], scope: str, op: Any, *args: Any) -> Any:
        return _backward(op, original, scope, op, *args)

    def tape_op_gradient(op_type: str, attrs: Any, count: int, inputs: Any, outputs: Any, *rest: Any) -> Any:
        forward = _taped_op(op_type, inputs or (), outputs or ())
        return _backward(forward, compat.tape_op_gradient, op_type, attrs, count, inputs, outputs, *rest)

    wrap(adapter, compat.OP_CREATED, op_created)
    wrap(adapter, (tf.GradientTape, "gradient"), tape_gradient)
    wrap(adapter, compat.GRAPH_GRADIENTS, graph_gradients)
    wrap(adapter, compat.GRAPH_OP_GRADIENT, graph_op_gradient)
    compat.set_tape_op_gradient(tape_op_gradient)
    adapter.on_remove(lambda: compat.set_tape_op_gradient(compat.tape_op_gradient))


def _backward(forward: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = current.backward, current.forward
    current.backward, current.forward = True, forward
    try:
        return function(*args, **kwargs)
    finally:
        current.backward, current.forward = before


def _taped_op(op_type: str, inputs: Any, outputs: Any) -> Any:
    """A tape keeps no op, only those of its tensors that the gradient needs."""
    if compat.executing_eagerly():
        return sites.EagerOp(op_type, _identities(inputs), _identities(outputs))
    for tensor in outputs:
        if isinstance(tensor, compat.SymbolicTensor):
            return tensor.op
    kept = [(index, tensor) for index, tensor in enumerate(inputs) if isinstance(tensor, compat.SymbolicTensor)]
    candidates = [
        op
        for op in (kept[0][1].consumers() if kept else ())
        if op.type == op_type and len(op.inputs) == len(inputs) and all(op.inputs[i] is tensor for i, tensor in kept)
    ]
    # Twins, such as a loss and a metric, compute the same values. The tape's is the one that came first.
    return min(candidates, key=compat.creation_order, default=None)


def _identities(tensors: Any) -> list[int | None]:
    return [compat.identity(tensor) if type(tensor) is compat.EagerTensor else None for tensor in tensors]


def _is_variable(candidate: Any) -> bool:
    if isinstance(candidate, compat.SymbolicTensor):
        return graphs.variable_behind(candidate).op.type in graphs.VARIABLES
    return isinstance(candidate, tf.Variable) or hasattr(candidate, "trainable")


def _note(losses: list[Tensor], pairs: list[tuple[Any, Tensor]]) -> None:
    notes = graphs.notes(losses[0].graph)
    pairs = [pair for pair in pairs if isinstance(pair[1], compat.SymbolicTensor) and pair[1].graph is losses[0].graph]
    for loss in losses:
        notes.losses.setdefault(scaling.unscaled(loss).name, []).extend(gradient.op.name for _, gradient in pairs)
    for variable, gradient in pairs:
        notes.gradients[gradient.name] = name_of(variable)
        notes.trained.update(map(_key, compat.replicas(variable)))


def _key(variable: Any) -> object:
    """As `GraphNotes.trained` has it."""
    if isinstance(variable, compat.SymbolicTensor):
        return graphs.variable_behind(variable).name
    handle = compat.own_handle(variable)
    return compat.identity(handle) if isinstance(handle, compat.EagerTensor) else getattr(handle, "name", variable.name)


def name_of(variable: Any) -> str:
    return (getattr(variable, "path", None) or variable.name).removesuffix(":0")

"""Keras on PyTorch. The PyTorch adapter sees the ops; this shows it Keras's optimizer as one of PyTorch's own."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import torch
from torch.compiler import is_dynamo_compiling

from whynan.frameworks.keras import compat, saving, scopes
from whynan.frameworks.torch import compat as torch_compat
from whynan.frameworks.torch.monitor import Monitor
from whynan.frameworks.torch.record.sites import site_of
from whynan.model.framework import KERAS
from whynan.runtime.adapter import Adapter


class _Facade(torch.optim.Optimizer):
    """Its `step` is the Keras optimizer's `apply`, and its `state` holds that one's variables."""

    def __init__(self, optimizer: Any, apply: Callable[..., Any], variables: Sequence[Any]) -> None:
        epsilon = scopes.optimizer_attrs(optimizer).get("eps")
        super().__init__([variable.value for variable in variables], {"lr": None, "eps": epsilon})
        self.apply, self.variables = apply, list(variables)
        self.owner: Callable[[], Any] = weakref.ref(optimizer)
        self.running = False
        self.share_state()

    def share_state(self) -> None:
        """A snapshot is restored by putting other tensors in `state`, so their values are passed on to Keras."""
        held = self.state["keras"]
        for index, variable in enumerate(self.owner().variables):
            key, tensor = f"{variable.path} {index}", variable.value
            if held.get(key, tensor) is not tensor:
                tensor.data.copy_(held[key])
            held[key] = tensor

    def step(self, closure: None = None) -> None:
        gradients = [variable.value.grad for variable in self.variables]
        if any(gradient is not None for gradient in gradients):  # a dropped step has none
            self.share_state()
            self.running = True
            try:
                with torch.no_grad():
                    self.apply(self.owner(), gradients, self.variables)
            finally:
                self.running = False


@dataclass
class _Scaler:
    """A `LossScaleOptimizer` with the methods of a `GradScaler`."""

    optimizer: Any

    def is_enabled(self) -> bool:
        return True

    def get_scale(self) -> float:
        return float(self.optimizer.dynamic_scale.value)


class _Hooks:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._facades: weakref.WeakKeyDictionary[Any, _Facade] = weakref.WeakKeyDictionary()

    def _start(self) -> None:
        self._monitor.steps.framework = KERAS.name
        self._monitor.failed.savers_of_keras = saving.savers
        self._monitor.session.watching(KERAS.name, KERAS.policies)

    def apply(self, original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        nested = any(facade.running for facade in self._facades.values())
        if nested or not len(grads) or compat.is_stateless():
            return original(optimizer, grads, trainable_variables)
        self._start()
        monitor, facade = self._monitor, None
        recorder = monitor.recorders.current()
        with recorder.working("preparing a Keras update"):
            facade = self._facade(original, optimizer, trainable_variables, grads)
        if facade is None:
            return original(optimizer, grads, trainable_variables)
        weights = facade.param_groups[0]["params"]
        was_attached = recorder.detach()
        held = [weight.grad for weight in weights]
        try:
            _set_gradients(weights, grads)
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                monitor.losses.backward_was_unscaled = False  # that finding speaks of GradScaler
                monitor.scaling.step(lambda _, stepper: stepper.step(), _Scaler(optimizer), facade)
            else:
                facade.step()
        finally:
            facade.share_state()
            if not monitor.recovery.dropped_step:
                _set_gradients(weights, held)
            if was_attached and monitor.recorders.active:
                recorder.attach()
        return None

    def _facade(self, original: Callable[..., Any], optimizer: Any, given: Any, grads: Any) -> _Facade | None:
        """None for a call that PyTorch's optimizers have no form for."""
        variables = list(compat.optimized_variables(optimizer) if given is None else given)
        if len(variables) != len(grads) or not all(map(_fits, variables, grads)) or all(g is None for g in grads):
            return None
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
        facade = self._facades.get(optimizer)
        if facade is None or list(map(id, facade.variables)) != list(map(id, variables)):
            named = _named(scopes.optimizer_attrs(optimizer)["optimizer"])
            facade = self._facades[optimizer] = named(optimizer, original, variables)
        rate = compat.learning_rate(optimizer)
        facade.param_groups[0]["lr"] = rate.value if isinstance(rate, keras.Variable) else None
        return facade

    def scale_loss(self, original: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
        recorder = self._monitor.recorders.current()
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and not recorder.paused:
            with recorder.working("noting the unscaled loss"):
                self._monitor.losses.after_scale(recorder, loss)
        return original(optimizer, loss)

    def compute_loss(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        loss, recorder = original(model, *args, **kwargs), self._monitor.recorders.current()
        if kwargs.get("training") is False and not recorder.paused:
            with recorder.working("checking a loss"):
                self._monitor.evaluation.after_loss(recorder.tape, loss, site_of(sys._getframe()))
        return loss

    def normalize(self, original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras updates its batch statistics by hand, so PyTorch's own op for that is never called."""
        recorder = self._monitor.recorders.current()
        if kwargs.get("training") and layer.trainable and not recorder.paused and not compat.is_stateless():
            recorder.tape.statistics += [layer.moving_mean.value, layer.moving_variance.value]
        return original(layer, *args, **kwargs)

    def make_function(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Each `fit`, `evaluate` and `predict` begins here. What came before, such as `set_weights`, is no step."""
        self._start()
        recorder = self._monitor.recorders.current()
        if not recorder.tape.backwards and not recorder.paused:
            recorder.cut(keep=False)
        return original(model, *args, **kwargs)

    def make_train_function(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        made = model.train_function
        result = self.make_function(original, model, *args, **kwargs)
        if model.train_function is not made and self._monitor.session.mends_steps:
            model.train_function = functools.partial(self._train_or_undo, model, model.train_function)
        return result

    def _train_or_undo(self, model: Any, train: Callable[[Any], Any], batches: Any) -> Any:
        """Keras keeps statistics, seeds and metrics in parameters, where PyTorch would have buffers."""
        monitor, logs = self._monitor, {}
        if not monitor.recorders.active:
            return train(batches)
        for batch in batches:
            saved = []
            with monitor.recorders.current().working("copying the model's state"):
                state = (*model.non_trainable_variables, *model.metrics_variables)
                saved = [(variable.value, variable.value.detach().clone()) for variable in state]
            skips = monitor.session.report.actions.get("skip")
            logs = train([batch])
            if monitor.session.report.actions.get("skip") != skips:
                with monitor.recorders.current().working("undoing a step"):
                    for tensor, value in saved:
                        tensor.data.copy_(value)
                    logs = model.get_metrics_result()
        return logs

    def infer_shapes(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keras runs layers on made-up tensors to learn their shapes."""
        recorder = self._monitor.recorders.current()
        was_paused, recorder.paused = recorder.paused, True
        try:
            return original(*args, **kwargs)
        finally:
            recorder.paused = was_paused


def install(adapter: Adapter, monitor: Monitor) -> None:
    hooks, trainer = _Hooks(monitor), keras.Model

    def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if is_dynamo_compiling() else hook(original, *args, **kwargs)

        torch_compat.never_compile(wrapper)
        adapter.patch(owner, name, wrapper)

    wrap(compat.loaded("optimizers.base_optimizer", "BaseOptimizer"), "apply", hooks.apply)
    wrap(keras.optimizers.LossScaleOptimizer, "apply", hooks.apply)
    wrap(keras.optimizers.LossScaleOptimizer, "scale_loss", hooks.scale_loss)
    wrap(keras.layers.BatchNormalization, "call", hooks.normalize)
    wrap(trainer, compat.COMPUTE_LOSS, hooks.compute_loss)
    wrap(trainer, "make_train_function", hooks.make_train_function)
    wrap(trainer, "make_test_function", hooks.make_function)
    wrap(trainer, "make_predict_function", hooks.make_function)
    wrap(sys.modules["keras.src.backend"], "compute_output_spec", hooks.infer_shapes)


@functools.cache
def _named(name: str) -> type[_Facade]:
    """A finding calls an optimizer by its class's name."""
    return type(name, (_Facade,), {})


def _fits(variable: Any, gradient: Any) -> bool:
    weight = getattr(variable, "value", None)
    if not isinstance(weight, torch.Tensor) or not weight.is_leaf:
        return False
    return gradient is None or (
        isinstance(gradient, torch.Tensor) and (gradient.shape, gradient.dtype) == (weight.shape, weight.dtype)
    )


def _set_gradients(weights: Sequence[torch.Tensor], gradients: Sequence[Any]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient

"""`--light`: the same check and policy, on a tape that holds no op.

Nothing stands between the program and its models. So they are found through the weights that are updated, and what a
step must keep is noted when the step before it ends.
"""

from __future__ import annotations

import gc
import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.detect.checks import LOSS, Check
from whynan.frameworks.torch.detect.updates import Updates
from whynan.frameworks.torch.record import randomness
from whynan.frameworks.torch.record.loaders import Loaders
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.tensors import norms, tensors_in
from whynan.model.history import StepStats
from whynan.model.state import State, WeightState

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_SEARCH_SHARE_OF_TIME = 0.01


class Light:
    def __init__(self, updates: Updates, loaders: Loaders) -> None:
        self._updates, self._session, self._loaders = updates, updates.session, loaders
        self._roots: dict[int, weakref.ref[torch.nn.Module]] = {}
        self._normalizers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._next_search = 0.0
        self._sizes = WeakIdKeyDictionary()  # of the tensors that the latest backward pass reached
        updates.checks.before_first = self._find_models
        updates.recorders.stop_recording(self._begin_step)

    def _find_models(self, tape: Tape, weights: list[torch.Tensor]) -> None:
        """Look on the heap for the outermost modules that hold these weights, unless that was done a moment ago."""
        start, own = time.monotonic(), set(map(id, weights))
        if start < self._next_search and self._session.rank is None:
            return
        modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
        modules = list(filter(compat.is_built, modules))
        inner = {id(child) for module in modules for child in module.children()}
        for model in (module for module in modules if id(module) not in inner):
            if hasattr(model, "basic_optimizer") or not own.isdisjoint(map(id, model.parameters())):
                self._roots[id(model)] = weakref.ref(model)
                self._normalizers.update(m for m in model.modules() if _STATISTICS[0] in compat.buffer_table(m))
        tape.roots = self._roots
        self._next_search = start + (time.monotonic() - start) / _SEARCH_SHARE_OF_TIME

    def _begin_step(self, tape: Tape) -> None:
        tape.roots, tape.random_at_start = self._roots, randomness.save((), None)
        if self._normalizers:
            tables = list(map(compat.buffer_table, self._normalizers))
            buffers = [buffer for table in tables for buffer in map(table.get, _STATISTICS) if buffer is not None]
            tape.writes.save_ahead(buffers)
            tape.statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
        if self._session.may_undo_steps:
            for model in tape.models():
                self._updates.recovery.before_model(model)

    def differentiate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands in for `torch.autograd.grad` and `backward`, to which `Tensor.backward` passes its call."""
        if compat.in_backward():
            return original(*args, **kwargs)
        updates, recorder = self._updates, self._updates.recorders.current()
        result = original(*args, **kwargs)
        if recorder.paused:
            return result
        with recorder.working("noting the loss"):
            self._loaders.backwards += result is None
            updates.losses.after_backward(recorder, args, kwargs, result)
            if recorder.tape.losses and not (updates.checks.saw_optimizer or updates.checks.created_at):
                self._without_optimizer(recorder, _leaves(args[:1]))
            updates.in_backward.after_backward(recorder)
            if recorder.tape.is_loop():
                recorder.cut()
        return result

    def _without_optimizer(self, recorder: Recorder, weights: list[torch.Tensor]) -> None:
        """An update that is written by hand shows only afterwards, in tensors that have been changed in place."""
        session, tape, earlier = self._session, recorder.tape, self._sizes
        self._updates.steps.announce()
        loss, *sizes = norms([tape.losses[-1][1], *weights])
        self._sizes = WeakIdKeyDictionary(dict(zip(weights, sizes, strict=True)))
        changed = [size for weight, size in self._sizes.items() if weight in earlier and earlier[weight] != size]
        if not math.isfinite(sum(changed)):
            failed, check = self._updates.failed, Check(tape, weights, None, symptoms=frozenset({LOSS}))
            step = failed.describe(check, failed.record(check), None, state=State(WeightState.SPOILED), stats=None)
            step.symptom, step.started_spoiled = "a weight is not finite", session.events.has_let_through
            session.events.update(step)
        elif changed:
            session.events.step_done(StepStats(session.steps, loss, weight_norm=math.hypot(*sizes)), sampled=True)
            recorder.cut()


def _leaves(loss: Any) -> list[torch.Tensor]:
    """The tensors that a backward pass from the loss gives a gradient."""
    nodes = [root.grad_fn for root in tensors_in(loss) if root.grad_fn]
    seen = set(nodes)
    for node in nodes:
        following = [other for other, _ in node.next_functions if other is not None and other not in seen]
        seen.update(following)
        nodes += following
    return [node.variable for node in nodes if hasattr(node, "variable")]

"""Makes the call of a model that no other model has called, in the tier that it has reached."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from sys import _getframe
from typing import Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds, randomness
from whynan.frameworks.torch.record.borrowing import weakly
from whynan.frameworks.torch.record.recorder import Recorder, autocast_state
from whynan.frameworks.torch.record.recorders import Recorders
from whynan.frameworks.torch.record.sites import site_of
from whynan.frameworks.torch.record.tape import Call, Made, Tape
from whynan.frameworks.torch.record.whole.contents import Contents
from whynan.frameworks.torch.record.whole.plan import CallPlan, ModelCall
from whynan.frameworks.torch.record.whole.tiers import Model, Tier
from whynan.frameworks.torch.tensors import has_weights, is_training
from whynan.runtime.python_state import SavedState
from whynan.runtime.python_state.places import GLOBAL

_KIND = kinds.WHOLE | kinds.OPAQUE | kinds.RANDOM

Run = Callable[..., Any]
_Begun = tuple[ModelCall, Contents, list[Any]]  # what the call was given, and its `outputs` on the tape


class ModelCalls:
    """`on_freed` hears of each model with weights that the program lets go of."""

    def __init__(self, recorders: Recorders, on_freed: Callable[[Model], None]) -> None:
        self._recorders, self._on_freed = recorders, on_freed
        self._models: dict[int, Model] = {}
        self.is_on = True

    def model(self, module: torch.nn.Module) -> Model:
        model = self._models.get(id(module))
        if model is None:
            # A loss module may be made anew in each step. Python in a callback would swallow a signal's exception.
            weights, forget = has_weights(module), functools.partial(self._models.pop, id(module))
            reference = weakref.ref(module, functools.partial(self._free, forget) if weights else forget)
            model = self._models[id(module)] = Model(id(module), reference, weights, site_of(_getframe(1)))
        return model

    def _free(self, forget: Callable[[], Model], _: object) -> None:
        """It uses no global, since it may be called when Python has cleared the modules at exit."""
        if self._models:
            self._on_freed(forget())

    def close(self) -> None:
        self._models.clear()

    def call(self, recorder: Recorder, module: torch.nn.Module, run: Run, args: Any, kwargs: Any) -> Any:
        model = self.model(module)
        if not model.has_weights or compat.is_transforming():
            return run(*args, **kwargs)
        if model.is_offloaded(module):  # its ops would keep each weight that is streamed in
            return recorder.record_opaque(weakly(module), run, args, kwargs)
        if recorder.sample or not self.is_on:
            return run(*args, **kwargs)
        tier = model.tier(is_training(module))
        tier.calls_left -= 1
        if tier.calls_left < 0:
            return self._observed(recorder, tier, module, run, args, kwargs)
        if tier.plan is None or not compat.is_alone(recorder):
            return run(*args, **kwargs)
        tape, begun = recorder.tape, None
        try:
            compat.remove_mode(recorder)
            try:
                begun = self._begin(recorder, model, tier.plan, args, kwargs)
            except Exception as error:
                recorder.session.internal_error("recording a model's call", error)
            if begun:
                recorder.paused = True
                result = run(*args, **kwargs)
        except BaseException as error:
            if begun:
                begun[0].raised = id(error)
                _note_surprises(begun[0], tape, recorder)
            raise
        finally:
            recorder.paused = not recorder.active
            if recorder.attached:
                compat.add_mode(recorder)
        if not begun:
            tier.start_over()
            return run(*args, **kwargs)
        try:
            _end(*begun, tape, recorder, (result, args, kwargs))
        except Exception as error:
            recorder.session.internal_error("recording a model's call", error)
        return result

    def _observed(self, recorder: Recorder, tier: Tier, module: Any, run: Run, args: Any, kwargs: Any) -> Any:
        observation = None
        with recorder.working("observing a model"):
            observation = tier.observe(module, recorder.tape, args, kwargs)
        result = run(*args, **kwargs)
        if observation:
            with recorder.working("observing a model"):
                observation.call_ended(module, recorder.tape, args, kwargs, result)
        return result

    def _begin(self, recorder: Recorder, model: Model, plan: CallPlan, args: Any, kwargs: Any) -> _Begun | None:
        """Put the call on the tape. None if its arguments are too large to be saved."""
        tape, given, outputs = recorder.tape, Contents((*args, *kwargs.values()), plan.changing), list[Any]()
        if not given.is_complete:
            return None
        call = ModelCall(model.reference, plan, SavedState(given.places), self._recorders.substitute)
        if plan.buffers.have_changed():
            plan.buffers.catch_up()
        plan.buffers.save_routine(tape)
        args, kwargs = tape.keep(args), tape.keep(kwargs) if kwargs else {}
        context = recorder.module, torch.is_grad_enabled(), autocast_state(), randomness.save((), None)
        tape.calls.append(Call(call, _KIND, args, kwargs, outputs, site_of(_getframe(3)), *context))
        return call, given, outputs


def _end(call: ModelCall, given: Contents, outputs: list[Any], tape: Tape, recorder: Recorder, ended: Any) -> None:
    _note_surprises(call, tape, recorder)
    seen = set(map(id, given.tensors))
    for tensor in call.results(*ended):
        made = None
        if id(tensor) not in seen:
            seen.add(id(tensor))
            made = tape.made[id(tensor)] = Made(tensor)
        outputs.append(made)


def _note_surprises(call: ModelCall, tape: Tape, recorder: Recorder) -> None:
    """The call has written to a buffer that it used to leave alone, or a whole step was inside it."""
    buffers = call.plan.buffers
    with compat.functions_unhooked():
        if buffers.have_changed() or recorder.tape is not tape:
            call.plan.discard()
            call.state.saved += [(GLOBAL, name, (old,)) for name, old in buffers.record_changes(tape)]

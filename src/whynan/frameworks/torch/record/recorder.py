"""The hot path: a function mode that puts each of one thread's PyTorch calls on the tape."""

from __future__ import annotations

import os
from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from whynan import frameworks
from whynan.frameworks.torch import compat
from whynan.frameworks.torch.compat import any_autocast_enabled, under_functorch
from whynan.frameworks.torch.record import kinds, randomness
from whynan.frameworks.torch.record.kinds import IGNORED
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.record.sites import SHARDING, ModuleKey, Site, site_of
from whynan.frameworks.torch.record.tape import ATOMS, Call, Made, Tape
from whynan.frameworks.torch.tensors import is_out_of_memory, tensors_in
from whynan.runtime.guard import Guard
from whynan.runtime.session import Session
from whynan.source.stacks import caller_like

_ADAPTERS = os.path.dirname(frameworks.__file__) + os.sep
_OPAQUE = kinds.OPAQUE | kinds.RANDOM
_WRITING = kinds.WRITES | kinds.NORMALIZES | kinds.SWAPS_DATA
_BEFORE = _WRITING | kinds.RANDOM | kinds.ASSERTS | kinds.SHARES_MEMORY
_UNUSUAL_RESULT = kinds.VIEW | kinds.ALLOCATES
_AFTER = kinds.BACKWARD | kinds.READS_OUT | kinds.LOSS | kinds.TESTS | kinds.ENABLES_GRAD | kinds.RECEIVES
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_new_tuple = tuple.__new__  # a NamedTuple's own constructor is written in Python
_kinds: dict[Any, int] = {}


class Listener(Protocol):
    """Hears of the few calls that need more than a place on the tape. `fresh` is true in a line's first step."""

    def before_write(self, recorder: Recorder, kind: int, args: Any, kwargs: Any, fresh: bool) -> None: ...

    def before_assert(self, recorder: Recorder, args: Any, kwargs: Any) -> None: ...

    def outside_modules(
        self, recorder: Recorder, func: Any, kind: int, args: Any, kwargs: Any, result: Any, site: Site, fresh: bool
    ) -> None: ...

    def after_call(self, recorder: Recorder, kind: int, args: Any, kwargs: Any, result: Any, site: Site) -> None: ...

    def tape_is_full(self, recorder: Recorder) -> None: ...

    def cannot_record(self) -> None: ...


class Recorder(TorchFunctionMode):
    def __init__(self, session: Session, origins: Origins, listener: Listener) -> None:
        super().__init__()
        self.session, self.origins, self.listener = session, origins, listener
        self.tape = Tape(session.steps)
        self.active = True  # until whynan stands down for good
        self.begin_light_step: Callable[[Tape], None] | None = None  # set where no op is recorded
        self.calls_made = 0  # on the tapes that have ended
        self.hand_update = False  # the program is writing to its parameters itself
        self.sample: Callable[..., None] | None = None  # hears of each result in a step whose peaks are measured
        self.module: ModuleKey | None = None  # the innermost one that is running
        self.attached = False
        self.paused = False  # inside a call that is recorded as a whole, or inside whynan's own work
        self.redoing_update = False
        self.in_setup = True  # no model has run yet, and nothing has been computed from a weight
        self.failure: tuple[int, Any, Any, Any] | None = None  # the id of an exception, and the call that raised it
        self.step: Any = None  # the optimizer's step that this thread is in
        self._running: tuple[Any, ...] | None = None

    def attach(self) -> None:
        """It may be off although it was attached, if a signal handler has raised at the wrong moment."""
        if self.begin_light_step is None and not (self.attached and compat.has_modes()):
            compat.add_mode(self)
            self.attached = True

    def detach(self) -> bool:
        """Returns whether it was on this thread's stack of modes."""
        was_on_stack = compat.remove_mode(self)
        self.attached &= not was_on_stack
        return was_on_stack

    def is_recording(self) -> bool:
        """Whether a call that is made now belongs on the tape."""
        return self.attached and not (self.paused or compat.in_backward())

    def working(self, doing: str) -> _Working:
        """Guard whynan's own work, and keep it off the tape."""
        return _Working(self, self.session.guard(doing))

    def resume_if_interrupted(self, frame: FrameType | None) -> None:
        """A signal handler that raises in the last lines of whynan's own work leaves the recorder paused."""
        while frame is not None and not frame.f_code.co_filename.startswith(_ADAPTERS):
            frame = frame.f_back
        if frame is None and self.active:
            self.paused, self.module = False, None
            self.session.guard("resuming").leave_all()

    def end_setup(self) -> None:
        """What came before is no part of the first step. It was only recorded in case the program has no steps."""
        if self.in_setup:
            self.in_setup, self.tape = False, Tape(self.session.steps)

    def cut(self, keep: bool = True) -> None:
        """Start a new tape. The old one is kept for a step, as its results may live on."""
        old = self.tape
        self.calls_made += len(old.calls)
        while old.at_end:
            with self.working("ending a step"):
                old.at_end.pop()()
        old.previous, old.gradients, old.pinned, old.results = None, [], [], {}
        self.tape = Tape(self.session.steps, old if keep else None)
        self.failure = None
        self.origins.step_ended()
        if self.begin_light_step and self.active:
            with self.working("beginning a step"):
                self.begin_light_step(self.tape)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
        run: Callable[..., Any] | None = None,
        kind: int = 0,
    ) -> Any:
        """Make the call, through `run` if that is given, and put it on the tape.

        This runs for every op of the program, so it is one function, and the usual case takes no branch.
        """
        if run is not None:
            kind |= _OPAQUE
        elif is_dynamo_compiling() or self.paused:
            return func(*args, **(kwargs or {}))
        else:
            run, kind = func, _kinds.get(func) or _classify(func)
            if kind & IGNORED:
                return func(*args, **kwargs) if kwargs else func(*args)
        frame = _getframe(1)
        site = site_of(frame)
        if site is SHARDING and not self._passes_activations(func, args):
            return run(*args, **(kwargs or {}))
        module, listener, random_state = self.module, self.listener, None
        fresh = module is None and self.origins.is_fresh(site)
        if kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None):
            kind |= kinds.WRITES
        if kind & _BEFORE:
            if kind == kinds.SHARES_MEMORY:  # `data_ptr`, which needs no place on the tape
                self.tape.forget_if_blank(*args)
                return run(*args)
            if kind & _WRITING:
                listener.before_write(self, kind, args, kwargs, fresh)
            if kind & kinds.ASSERTS:
                listener.before_assert(self, args, kwargs)
            if kind & kinds.RANDOM and not (kwargs and kind == kinds.RANDOM and kwargs.get("training") is False):
                random_state = randomness.save(args, kwargs)
        try:
            result = caller_like(frame)(run, args, kwargs)
        except Exception as error:
            self.failure = None if is_out_of_memory(error) else (id(error), func, args, kwargs)
            raise
        try:
            if self.sample:
                self.sample(self, kind, result, site)
            if module is None and (fresh or self.in_setup or self.hand_update):
                listener.outside_modules(self, func, kind, args, kwargs, result, site, fresh)
                if self.in_setup and kind & _WRITING and self._wrote_outside(args, kwargs):
                    self.tape = Tape(self.session.steps)  # no copy is kept in the setup, so it cannot be replayed
                    return result
            if under_functorch():  # its tensors are stand-ins that cannot outlive it
                return result
            tape = self.tape
            made, packed, packed_kwargs = tape.made, list(args), None
            for position, arg in enumerate(args):
                if type(arg) is Tensor:
                    reference = made.get(id(arg))
                    if reference is not None and reference() is arg:
                        packed[position] = reference
                    else:
                        packed[position] = tape.hold(arg)
                elif type(arg) is Parameter:
                    tape.hold(arg)
                elif type(arg) not in ATOMS:
                    packed[position] = tape.keep(arg)
            if kwargs:
                packed_kwargs = kwargs if ATOMS.issuperset(map(type, kwargs.values())) else tape.keep(kwargs)
            if type(result) is Tensor and not (args and result is args[0]) and not kind & _UNUSUAL_RESULT:
                outputs = made[id(result)] = Made(result)
            elif (result is None and kind == kinds.ORDINARY and len(args) == 1) or _is_placeholder(kind, result):
                return result
            else:
                outputs = tape.register(result, args)
                if kind & kinds.VIEW and outputs is not None:
                    for output in outputs if type(outputs) is list else (outputs,):
                        tape.bases[id(output)] = packed[0]
            autocast = autocast_state() if any_autocast_enabled() else ()
            calls = tape.calls
            call = func, kind, packed, packed_kwargs, outputs, site, module, is_grad_enabled(), autocast, random_state
            calls.append(_new_tuple(Call, call))
            if random_state is not None and module is None and not self.in_setup:
                tape.keep_results(result)
            if kind & _AFTER:
                listener.after_call(self, kind, args, kwargs, result, site)
            if len(calls) >= tape.check_at and tape.is_full():
                listener.tape_is_full(self)
        except Exception as error:
            self.session.internal_error("recording a call", error)
            listener.cannot_record()
        return result

    def _wrote_outside(self, args: Any, kwargs: Any) -> bool:
        return any(self.tape.outside_base(target) is not None for target in written_tensors(args, kwargs))

    def _passes_activations(self, func: Any, args: Any) -> bool:
        is_hook = kinds.name_of(func) == "register_hook"
        return not is_hook and any(self.tape.pack(tensor) is not tensor for tensor in tensors_in(args))

    def record_opaque(self, replayed: Any, run: Callable[..., Any], args: Any, kwargs: Any, kind: int = 0) -> Any:
        """Record a call whose inside is not recorded. A replay calls `replayed` in place of `run`."""

        def run_unrecorded(*args: Any, **kwargs: Any) -> Any:
            self.paused, self._running = True, (replayed, args, kwargs, site, randomness.save((), None))
            try:
                return run(*args, **kwargs)
            finally:
                self.paused, self._running = not self.active, None

        self.end_setup()
        site, tape = site_of(_getframe(1)), self.tape
        was_on_stack = compat.remove_mode(self)
        try:
            return self.__torch_function__(replayed, (), args, kwargs, run_unrecorded, kind)
        finally:
            if was_on_stack:
                compat.add_mode(self)
            if self.tape is not tape:  # a whole training step was inside the call
                self.cut(keep=False)

    @property
    def is_inside_call(self) -> bool:
        """Whether an opaque call is running, such as a compiled training step."""
        return self._running is not None

    def include_running_call(self) -> None:
        """Put the call that is recorded as a whole on the tape now, as it has tripped before its end."""
        if self._running:
            (func, args, kwargs, site, state), self._running = self._running, None
            self.tape.add(func, kinds.OPAQUE, args, kwargs, site, state)


class _Working:
    __slots__ = ("_guard", "_recorder", "_was_paused")

    def __init__(self, recorder: Recorder, guard: Guard) -> None:
        self._recorder, self._guard = recorder, guard

    def __enter__(self) -> None:
        self._was_paused, self._recorder.paused = self._recorder.paused, True
        self._guard.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._recorder.paused = self._was_paused or not self._recorder.active
        return self._guard.__exit__(kind, error, traceback)


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    if not any_autocast_enabled():
        return ()
    return tuple([(d, torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES if torch.is_autocast_enabled(d)])


def _classify(func: Any) -> int:
    kind = kinds.classify(func) or kinds.ORDINARY
    if len(_kinds) < 10_000:
        _kinds[func] = kind
    return kind


def _is_placeholder(kind: int, result: Any) -> bool:
    """Unpickling makes an empty tensor and then points it at a storage, in a call that no mode sees."""
    return bool(kind & kinds.ALLOCATES) and not result.numel()


def updated_statistics(args: Any, kwargs: Any) -> list[Tensor]:
    """The running mean and variance, if this call of batch or instance normalisation updates them."""
    kwargs = kwargs or {}
    if len(args) > 5:  # the native function's order
        statistics, updating = args[3:5], args[5]
    else:
        statistics = args[1:3] or (kwargs.get("running_mean"), kwargs.get("running_var"))
        updating = kwargs.get("training", kwargs.get("use_input_stats"))
    return [statistic for statistic in statistics if statistic is not None] if updating else []


def written_tensors(args: Any, kwargs: Any) -> list[Tensor]:
    kwargs = kwargs or {}
    target = kwargs.get("out") if kwargs.get("out") is not None else args[0] if args else kwargs.get("tensor")
    return list(tensors_in(target))


compat.never_compile(Recorder.__torch_function__)
compat.never_compile(caller_like(_getframe()))

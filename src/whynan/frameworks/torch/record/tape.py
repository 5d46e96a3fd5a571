"""The calls of one step. It holds the tensors that came from outside, and none of the activations."""

from __future__ import annotations

import copy
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.borrowing import Borrowed, is_borrowed, released, weakened, weight_of
from whynan.frameworks.torch.record.sites import ModuleKey, Site
from whynan.frameworks.torch.record.writes import Writes
from whynan.frameworks.torch.tensors import MAX_DEPTH, has_graph, has_storage, map_nested, tensors_in
from whynan.model.trace import SymptomKind

Made = weakref.ref  # stands for a tensor that an earlier call on the tape returned
Mark = tuple[SymptomKind, Any, str | None]  # a packed tensor that must be finite, and its name
# Arguments that the tape keeps as they are.
ATOMS = frozenset({int, float, bool, str, type(None), slice, torch.dtype, torch.device, torch.Size})
_LARGE_BYTES = 2**16
_MAX_RESULT_BYTES = 16 * 2**20
_CHECK_CALLS = 4096
_MAX_CALLS = 200_000
_MAX_STEP_BYTES = 256 * 2**20  # that only the tape keeps alive
_MAX_LOOP_BYTES = 32 * 2**20  # the same, in a loop that makes no updates
_MANY_BACKWARDS, _MANY_MODEL_CALLS, _MANY_BATCHES = 32, 8, 16  # for one step


class ReachedUpdate(Exception):
    """Ends the replay of a compiled training step where the live one tripped."""


class Call(NamedTuple):
    """One call of PyTorch's. Among its arguments, a tensor that an earlier call returned is a `Made`."""

    func: Any
    kind: int
    args: Any
    kwargs: dict[str, Any] | None
    outputs: Any  # None, one Made, or a list with one for each tensor in the result
    site: Any  # a Site; a Location for a call that was recorded in C++
    module: ModuleKey | None
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    random_state: Any

    @property
    def name(self) -> str:
        return kinds.name_of(self.func)


def made_in(packed: Any) -> list[Made[torch.Tensor]]:
    return [leaf for leaf in leaves(packed) if type(leaf) is Made]


def leaves(packed: Any, depth: int = MAX_DEPTH + 2) -> list[Any]:
    """What nested arguments hold. A long list of numbers counts as one item."""
    kind = type(packed) if depth else None
    if kind is dict or (kind in (list, tuple) and not _is_list_of_numbers(packed)):
        return [leaf for part in (packed.values() if kind is dict else packed) for leaf in leaves(part, depth - 1)]
    return [packed]


def _is_list_of_numbers(items: Any) -> bool:
    return len(items) > 16 and type(items[0]) in (int, float)


class Tape:
    def __init__(self, step: int, previous: Tape | None = None) -> None:
        self.step = step
        self.previous = previous
        self.calls: list[Call] = []
        self.writes = Writes()
        self.at_end: list[Callable[[], None]] = []

        # The tensors that the calls made.
        self.made: dict[int, Made[torch.Tensor]] = {}
        self.bases: dict[int, Any] = {}  # for each view, by the id of its Made: what it is a view of
        self.results: dict[int, torch.Tensor] = {}  # see `keep_results`; by the id of each one's Made
        self._result_bytes = 0
        self._live_graph: Made[torch.Tensor] | None = None

        # The program's own objects among the arguments, and how much memory they take.
        self.outside: dict[int, Any] = {}
        self.check_at = _CHECK_CALLS  # the number of calls at which `is_full` is due
        self.new_since_model = 0  # how many large ones have come since a model was last called
        self._borrowed: dict[int, Borrowed] = {}
        self._new_bytes, self._check_bytes = 0, _MAX_LOOP_BYTES  # of those that the previous tape did not hold

        # The outermost modules that were called.
        self.roots: dict[int, weakref.ref[torch.nn.Module]] = {}
        self.pinned: list[torch.nn.Module] = []
        self.model_calls = 0
        self.looping_model: int | None = (
            None  # the id of the latest, once they have been called a few times in training
        )
        self.trains = False  # one was in training mode
        self.batch_size: int | None = None

        self.collectives_at_start: dict[Any, int] = {}  # only in the first steps of a rank
        self.random_at_start: Any = None  # only where no op is recorded
        # What a replay needs of other ranks. Only a failed step has these.
        self.whole_weights: Any = None
        self.deliveries: Any = None
        # What the check of the step reads.
        self.backwards = 0
        self.losses: list[tuple[Any, torch.Tensor]] = []  # each as it stands in the calls, and its value
        self.gradients: list[tuple[Any, torch.Tensor]] = []  # the results of the latest `autograd.grad`
        self.statistics: list[torch.Tensor] = []  # running statistics that were updated
        self.stored: list[tuple[torch.Tensor, torch.Tensor]] = []  # outside state that was written, and what went in
        self.is_scaled = False  # the loss of the latest backward pass went through a GradScaler
        self.is_reported = False  # a non-finite value of it has been reported already
        self.last_test: tuple[int, Call, torch.Tensor] | None = None  # the count of calls then, the call, its result

    def models(self) -> list[torch.nn.Module]:
        return [model for reference in self.roots.values() if (model := reference()) is not None]

    def pin_models(self) -> None:
        """Keep them alive, as this step may be diagnosed after the function that owns them has returned."""
        self.pinned = self.models() + (self.previous.models() if self.previous else [])

    def pack(self, item: Any) -> Any:
        """How the calls refer to a tensor, or to each in a container. An outside tensor stands for itself."""
        if isinstance(item, torch.Tensor):
            made = self.made.get(id(item))
            return made if made is not None and made() is item else item
        return map_nested(item, torch.Tensor, self.pack)

    def keep(self, item: Any, depth: int = MAX_DEPTH) -> Any:
        """An argument as the tape keeps it."""
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            made = self.made.get(id(item))
            return made if made is not None and made() is item else self.hold(item)
        if kind is list or kind is tuple:
            if not depth or _is_list_of_numbers(item):
                return self.hold(item)
            return kind([part if type(part) in ATOMS else self.keep(part, depth - 1) for part in item])
        if kind is dict and depth:
            return {key: part if type(part) in ATOMS else self.keep(part, depth - 1) for key, part in item.items()}
        return weakened(item, self.roots) if callable(item) else self.hold(released(item))

    def hold(self, item: Any) -> Any:
        """What the calls hold for one of the program's own objects."""
        key, previous = id(item), self.previous
        if key in self.outside:
            return item
        made = previous and previous.made.get(key)
        if previous and (key in previous.outside or (made and made() is item)):
            self.outside[key] = item
            return item
        borrowed = self._borrowed.get(key) or (previous._borrowed.get(key) if previous else None)
        if borrowed and id(borrowed.original()) == key and not item.requires_grad:
            self._borrowed[key] = borrowed
            return borrowed.alias
        if is_borrowed(item):
            borrowed = self._borrowed[key] = Borrowed(item)
            item = borrowed.alias
        self.outside[id(item)] = item
        size = weight_of(item)
        self._new_bytes += size
        self.new_since_model += size >= _LARGE_BYTES and type(item) is not torch.nn.Parameter
        if self._new_bytes > self._check_bytes:
            self.check_at = 0
        return item

    def register(self, result: Any, args: Any) -> Any:
        """Note the tensors that a call returned, and give its `outputs`."""
        if isinstance(result, torch.Tensor):
            if (args and result is args[0]) or type(result) is torch.nn.Parameter:
                return None
            made = self.made[id(result)] = Made(result)
            return made
        if result is None or type(result) in ATOMS:
            return None
        return [self.register(tensor, args) for tensor in tensors_in(result)]

    def keep_results(self, result: Any) -> None:
        """Keep the values that a model or a random call returned, as far as they are small.

        A run that goes on forbids making such a call again, so the ops that follow it are replayed from these.
        """
        with compat.functions_unhooked():
            for tensor in (result,) if type(result) is torch.Tensor else tensors_in(result, depth=2):
                made = self.made.get(id(tensor))
                if made is None or type(tensor) is not torch.Tensor or not has_storage(tensor):
                    continue
                if (total := self._result_bytes + tensor.nbytes) <= _MAX_RESULT_BYTES:
                    self.results[id(made)], self._result_bytes = tensor.detach(), total

    def add(self, func: Any, kind: int, args: Any, kwargs: Any, site: Site | None, random_state: Any = None) -> None:
        """Put a call on the tape that the recorder does not see, and whose result nothing uses."""
        args, kwargs = self.keep(args), self.keep(kwargs)
        self.calls.append(Call(func, kind, args, kwargs, None, site, None, True, (), random_state))

    def forget_if_blank(self, tensor: torch.Tensor) -> None:
        """Count a tensor that was made from nothing as outside data, since NumPy or a kernel may now fill it."""
        made = self.pack(tensor)
        maker = next((call for call in self.calls[-32:] if call.outputs is made), None)
        if maker and (maker.kind & kinds.ALLOCATES or not any(isinstance(a, Made | torch.Tensor) for a in maker.args)):
            del self.made[id(tensor)]

    def outside_base(self, tensor: torch.Tensor | Made[torch.Tensor]) -> torch.Tensor | None:
        """The outside tensor that `tensor` is, or is a view of."""
        item = self.pack(tensor)
        while type(item) is Made:
            item = self.bases.get(id(item))
        return item if isinstance(item, torch.Tensor) else None

    def outside_tensors(self) -> Iterator[torch.Tensor]:
        """Each tensor that the calls read and did not make, with the weights of a model that was recorded whole."""
        return outside_tensors_of(self.calls)

    def calls_behind(self, packed: Any) -> list[Call]:
        """The calls that a packed tensor was computed by, the latest first."""
        reached, found = {id(packed)}, []
        for call in reversed(self.calls):
            results = [*made_in(call.outputs), *(call.args[:1] if call.kind & kinds.WRITES else ())]
            if not reached.isdisjoint(map(id, results)):
                found.append(call)
                reached.update(map(id, leaves([call.args, call.kwargs])))
        return found

    def is_full(self) -> bool:
        """Whether it must end although no update has come. It is asked when `check_at` has been reached."""
        self.check_at = len(self.calls) + max(_CHECK_CALLS, len(self.calls) // 4)
        self._check_bytes = self._new_bytes + max(_MAX_LOOP_BYTES // 8, self._new_bytes // 8)
        limit = _MAX_LOOP_BYTES if self.is_loop() else _MAX_STEP_BYTES
        return len(self.calls) > _MAX_CALLS or (self._new_bytes > limit and self._retained_bytes() > limit)

    def is_loop(self) -> bool:
        """Whether it is a run of batches with no update, rather than one step."""
        if len(self.calls) > _MAX_CALLS or self.backwards:
            return len(self.calls) <= _MAX_CALLS and self.backwards >= _MANY_BACKWARDS
        is_one_step = 0 < self.model_calls < _MANY_MODEL_CALLS and self.new_since_model < _MANY_BATCHES
        return not (is_one_step and self.awaits_backward())

    def clear(self) -> None:
        vars(self).update(vars(Tape(self.step)))

    def _retained_bytes(self) -> int:
        """About how much memory would be free without this tape."""
        uses = Counter(id(item) for call in self.calls for item in leaves([call.args, call.kwargs]))
        uses.update(id(borrowed.alias) for borrowed in self._borrowed.values())
        slack = 3  # `outside`, the loop's name and getrefcount's argument
        return sum(weight_of(item) for item in self.outside.values() if sys.getrefcount(item) <= uses[id(item)] + slack)

    def awaits_backward(self) -> bool:
        """Whether a tensor made here is still alive with its graph."""
        if not any(call.grad_enabled for call in self.calls):
            return False
        remembered = self._live_graph and self._live_graph()
        if remembered is not None and has_graph(remembered):
            return True
        for made in self.made.values():
            tensor = made()
            if tensor is not None and has_graph(tensor):
                self._live_graph = made
                return True
        return False

    def loss_marks(self) -> list[Mark]:
        return [("loss", packed, None) for packed, _ in self.losses]

    def as_it_is(self) -> Tape:
        """A copy that later calls do not join. It keeps its models alive."""
        frozen = copy.copy(self)
        frozen.calls = list(self.calls)
        frozen.pin_models()
        return frozen

    def calls_after_backward(self) -> list[Call]:
        """The calls since the last backward pass, in order. With no such pass, there are none."""
        for position in range(len(self.calls) - 1, -1, -1):
            if self.calls[position].kind & kinds.BACKWARD:
                return self.calls[position + 1 :]
        return []

    def has_backward(self) -> bool:
        return any(call.kind & kinds.BACKWARD for call in self.calls)


def outside_tensors_of(calls: list[Call]) -> Iterator[torch.Tensor]:
    seen: set[int] = set()
    for call in calls:
        model = call.func.model() if call.kind & kinds.WHOLE else None
        for tensor in tensors_in((call.args, call.kwargs, model is not None and list(model.parameters()))):
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield tensor

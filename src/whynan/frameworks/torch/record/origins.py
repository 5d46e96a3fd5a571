"""Where the non-finite values in long-lived tensors came from.

A dataset or an embedding table is prepared long before the step that trips over it. So outside the model, each line
is checked op by op during the first step in which it runs, and what it spoils is remembered by storage. A check reads
no more than the op itself has touched.
"""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.sites import Site, locations, site_of
from whynan.frameworks.torch.record.tape import Call, Mark, Tape
from whynan.frameworks.torch.tensors import (
    has_graph,
    has_nan,
    has_storage,
    is_finite,
    is_readable,
    map_nested,
    tensors_in,
)
from whynan.model.finding import Finding
from whynan.model.trace import Source
from whynan.runtime.session import Session
from whynan.source import user_frame

MAX_PASSIVE_ELEMENTS = 2**24  # of a tensor that is analysed while the program goes on, which takes several copies
_CHECKS_A_STEP = 50_000
_MAX_SITES = 50_000
_MAX_DIAGNOSES = 64
_OLD_CONSTRUCTOR = re.compile(r"\b(?:Float|Double|Half|BFloat16)?Tensor\(([\w.,* ]+)\)")
_MAX_STORES = 256
_SMALL_ELEMENTS = 2**16  # it costs about as much to read this many as to make a call


@dataclass
class _Note:
    site: Site | None
    origin: Finding | None = None
    deliberate: bool = False
    unwritten: bool = False
    partly_written: bool = False
    reported: bool = False  # it is a result of a step that has its finding already


class Origins:
    """`diagnose` explains a marked tensor of a tape, without calling the program."""

    def __init__(self, session: Session, diagnose: Callable[[Tape, Mark], Finding]) -> None:
        self._session, self._diagnose_mark = session, diagnose
        self._notes: dict[int, tuple[StorageWeakRef, _Note]] = {}
        self._purge_at = 256
        self._old_sites: set[int] = set()
        self._new_sites: set[int] = set()
        self._checks_left = _CHECKS_A_STEP
        self._diagnoses: dict[int, Finding] = {}
        self._stores_explained = 0
        self._overwritten: tuple[torch.Tensor, torch.Tensor] | None = None

    def is_fresh(self, site: Site) -> bool:
        """Whether this is the first step in which the call's line runs."""
        key = id(site[0]) + site[1]
        if key in self._old_sites or self._checks_left <= 0:
            return False
        self._new_sites.add(key)
        self._checks_left -= 1
        return True

    def step_ended(self) -> None:
        if self._new_sites:
            self._old_sites |= self._new_sites
            self._new_sites.clear()
            self._checks_left = _CHECKS_A_STEP if len(self._old_sites) < _MAX_SITES else 0

    def before_write(self, kind: int, target: torch.Tensor) -> None:
        """Copy what an in-place op is about to read and overwrite, in case the op must be explained."""
        limit = _SMALL_ELEMENTS // 16 if kind & kinds.PICKS else MAX_PASSIVE_ELEMENTS
        if _can_read(target) and target.numel() <= limit:
            self._overwritten = target, target.detach().clone()

    def check(self, func: Any, kind: int, args: Any, kwargs: Any, made: list[torch.Tensor], site: Site) -> None:
        """Look at the tensors that a call returned or wrote to."""
        overwritten, self._overwritten = self._overwritten, None
        if overwritten:
            args = map_nested(args, torch.Tensor, lambda t: overwritten[1] if t is overwritten[0] else t)
        call = Call(func, kind, args, kwargs, None, site, None, False, (), None)
        for tensor in map(_values, made):
            if not _can_read(tensor) or (torch.is_grad_enabled() and has_graph(tensor)):
                continue
            if kind & kinds.ALLOCATES:
                self._remember(tensor, _Note(site, unwritten=True))
            elif kind & kinds.WRITES:
                self._check_write(call, tensor, overwritten[1] if overwritten else None)
            elif _is_new_memory(call, tensor) and not is_finite(tensor):
                self._remember(tensor, self._explain(call, tensor))

    def _check_write(self, call: Call, target: torch.Tensor, before: torch.Tensor | None) -> None:
        """Of a write to some rows of a large tensor, only what was written is read."""
        note = self._note_on(target)
        is_partial = bool(call.kind & kinds.PICKS) and before is None
        if _has_finite_operands(call, target) if is_partial else is_finite(target):
            if not is_partial and target.nbytes == target.untyped_storage().nbytes():
                self.forget(target)
            elif note:
                note.partly_written = True
        elif note is None or before is None or is_finite(before):
            self._remember(target, self._explain(call, target))

    def _explain(self, call: Call, result: torch.Tensor) -> _Note:
        """Whether a non-finite result was passed on, written out on purpose, or born in this call."""
        given = _operands(call, result)
        picks = call.kind & kinds.PICKS and not call.kind & kinds.WRITES  # so the rest of its operand is not read
        notes = [self._note_on(tensor) for tensor in given if picks or not is_finite(tensor)]
        numbers = _non_finite_numbers(call)
        if accidental := next((note for note in notes if note and not note.deliberate), None):
            setting_weights = call.kind & kinds.WRITES and not (accidental.origin or accidental.unwritten)
            return _Note(call.site) if setting_weights else accidental
        computes = numbers or any(True for _ in tensors_in((call.args, call.kwargs)))
        if None in notes or any(map(math.isnan, numbers)) or not computes:
            return _Note(call.site)
        if (notes or numbers) and (result.numel() > MAX_PASSIVE_ELEMENTS or not has_nan(result)):
            return _Note(call.site, deliberate=True)
        return _Note(call.site, self._diagnose(call, result))

    def _diagnose(self, call: Call, result: torch.Tensor) -> Finding | None:
        """Explain the call once for each line, unless its operands are too large or have been overwritten."""
        operands = list(tensors_in((call.args, call.kwargs)))
        if any(tensor is result or tensor.numel() > MAX_PASSIVE_ELEMENTS for tensor in operands):
            return None
        key = id(call.site[0]) + call.site[1]
        if key not in self._diagnoses and len(self._diagnoses) < _MAX_DIAGNOSES:
            tape = Tape(self._session.steps)
            made = tape.register(result, ())
            if call.kind & kinds.WRITES and call.args:  # a replay only writes to what it has made itself
                tape.calls.append(
                    call._replace(func=torch.clone, kind=0, args=call.args[:1], kwargs=None, outputs=made)
                )
                tape.calls.append(call._replace(args=[made, *call.args[1:]]))
            else:
                tape.calls.append(call._replace(outputs=made))
            self._diagnoses[key] = self._diagnose_mark(tape, ("loss", made, None))
            self._diagnoses[key].phase = "input"
        finding = self._diagnoses.get(key)
        return finding if finding and finding.op else None

    def note_store(self, tape: Tape, base: torch.Tensor, target: torch.Tensor, args: Any) -> None:
        """A step writes to state that outlives it. Of a large one, such as a replay memory, read only the new part."""
        candidates = (target, *tensors_in(args[-1:]))
        contents = next((t for t in candidates if t.numel() <= _SMALL_ELEMENTS and is_readable(t)), None)
        if contents is not None and has_storage(base) and len(tape.stored) < _MAX_STORES and not self._note_on(base):
            tape.stored.append((base, contents.detach()))

    def explain_stores(self, tape: Tape, sizes: list[float]) -> None:
        """Diagnose what the step has just stored, if that is NaN. It is no symptom until something reads it."""
        for (base, _), size in zip(tape.stored, sizes, strict=True):
            if math.isfinite(size) or self._note_on(base) or self._stores_explained >= _MAX_DIAGNOSES:
                continue
            self._stores_explained += 1
            write = next((call for call in reversed(tape.calls) if _writes_to(tape, call, base)), None)
            finding = write and self._diagnose_store(tape, write, base)
            self._remember(base, _Note(write and write.site, finding if finding and finding.op else None))

    def _diagnose_store(self, tape: Tape, write: Call, base: torch.Tensor) -> Finding:
        """Make the write again, on a copy of what the state held before it."""
        part, before = tape.as_it_is(), tape.writes.before(base)
        if before is None:
            return self._diagnose_mark(part, ("output", write.args[-1], None))
        made = Tape(tape.step).register(before, ())
        copying = write._replace(func=torch.clone, kind=0, args=[before], kwargs=None, outputs=made, module=None)
        part.calls = [copying, *(_with_replaced(call, base, made) for call in tape.calls)]
        return self._diagnose_mark(part, ("output", made, None))

    def note_parameter(self, parameter: torch.Tensor) -> None:
        """`Parameter(torch.FloatTensor(rows, columns))` allocates in a call that no mode sees, so the line is read."""
        frame = user_frame()
        if frame and _can_read(parameter) and not self._note_on(parameter):
            site = site_of(sys._getframe())
            location, library = locations(site)
            match = _OLD_CONSTRUCTOR.search(location.source or "") if location and not library else None
            if match and all(_is_size(text.strip(), frame) for text in match[1].split(",")):
                self._remember(parameter, _Note(site, unwritten=True))

    def note_origin(self, tensor: torch.Tensor, origin: Finding) -> None:
        if has_storage(tensor):
            self._remember(tensor, _Note(None, origin))

    def note_reported(self, tensor: torch.Tensor) -> None:
        """The tensor outlives a step whose non-finite values have been reported."""
        if _can_read(tensor) and not self._note_on(tensor):
            self._remember(tensor, _Note(None, reported=True))

    def was_reported(self, tensor: torch.Tensor) -> bool:
        note = self._note_on(tensor) if _can_read(tensor) else None
        return note is not None and note.reported

    def _remember(self, tensor: torch.Tensor, note: _Note) -> None:
        self._notes[compat.storage_key(tensor)] = StorageWeakRef(tensor.untyped_storage()), note
        if len(self._notes) >= self._purge_at:
            self._notes = {key: entry for key, entry in self._notes.items() if not entry[0].expired()}
            self._purge_at = max(256, 2 * len(self._notes))

    def forget(self, tensor: torch.Tensor) -> None:
        if _can_read(tensor):
            self._notes.pop(compat.storage_key(tensor), None)

    def _note_on(self, tensor: torch.Tensor) -> _Note | None:
        tensor = _values(tensor)
        entry = self._notes.get(compat.storage_key(tensor)) if has_storage(tensor) else None
        return entry and entry[1]

    def recall(self, tensor: torch.Tensor, source: Source) -> bool:
        """Add what is known of `tensor` to `source`. Returns whether its memory was never written."""
        note = self._note_on(tensor)
        if note is None or (note.unwritten and self._was_written(tensor, note, source)):
            return False
        if note.deliberate and source.role != "weight":
            source.role = "constant"
        elif source.role == "data" and not note.unwritten:
            source.set_at = locations(note.site)[0]
        else:
            source.location = locations(note.site)[0]
        source.origin = note.origin
        return note.unwritten

    def _was_written(self, tensor: torch.Tensor, note: _Note, source: Source) -> bool:
        """Whether memory that was allocated empty has been filled since, by an update or piece by piece."""
        return bool(self._session.steps and source.role == "weight") or (note.partly_written and is_finite(tensor))


def _can_read(tensor: torch.Tensor) -> bool:
    return is_readable(tensor) and has_storage(tensor)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """A sparse tensor is known by the storage of its values."""
    is_sparse = tensor.layout in (torch.sparse_coo, torch.sparse_csr) and is_readable(tensor)
    return compat.sparse_values(tensor.detach()) if is_sparse else tensor


def _operands(call: Call, result: torch.Tensor | None = None) -> list[torch.Tensor]:
    given = map(_values, tensors_in((call.args, call.kwargs)))
    return [tensor for tensor in given if _can_read(tensor) and tensor is not result]


def _non_finite_numbers(call: Call) -> list[float]:
    given = (*call.args, *(call.kwargs or {}).values())
    return [number for number in given if isinstance(number, float) and not math.isfinite(number)]


def _has_finite_operands(call: Call, target: torch.Tensor) -> bool:
    return all(map(is_finite, _operands(call, target))) and not _non_finite_numbers(call)


def _is_new_memory(call: Call, result: torch.Tensor) -> bool:
    """Whether the call has filled the result. A view has not, nor has a tensor over an array or a mapped file."""
    is_view = compat.storage_key(result) in map(compat.storage_key, _operands(call))
    return not is_view and result.untyped_storage().resizable()


def _writes_to(tape: Tape, call: Call, base: torch.Tensor) -> bool:
    return bool(call.kind & kinds.WRITES and call.args) and tape.outside_base(call.args[0]) is base


def _with_replaced(call: Call, old: torch.Tensor, new: Any) -> Call:
    args, kwargs = map_nested((call.args, call.kwargs), torch.Tensor, lambda tensor: new if tensor is old else tensor)
    return call._replace(args=args, kwargs=kwargs)


def _is_size(text: str, frame: FrameType) -> bool:
    """Whether an argument, as written, is a whole number and not the data to copy."""
    name, _, attribute = text.rpartition("*")[2].strip().partition(".")
    value = frame.f_locals.get(name, frame.f_globals.get(name))
    return name.isdigit() or type(inspect.getattr_static(value, attribute, None) if attribute else value) is int

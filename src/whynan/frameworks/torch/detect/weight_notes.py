"""What only PyTorch can add to a finding: the weight that holds the value, its checkpoint, and a mode left on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from whynan import causes
from whynan.causes.bad_weights import add_lost_moments
from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record.loads import Loads
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.tensors import PLAIN, has_storage, is_finite, is_readable
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, Location
from whynan.model.trace import Source
from whynan.records import objects

_MAX_NAMED = 3
_MODAL = ("BatchNorm", "InstanceNorm", "Dropout")


def annotate(diagnosis: Diagnosis, state: Loads, origins: Origins) -> None:
    """Add what is known of the program's weights, and of the lines that loaded or switched them."""
    finding = diagnosis.finding
    cause = causes.named(finding.cause)
    with compat.functions_unhooked():
        if finding.phase == "input" and not cause.came_with_data:
            _name_holders(diagnosis, origins)
        if cause.came_with_weights:
            _name_checkpoint(finding, state)
        if cause.is_growth:
            finding.changes = [*_modes_left_on(state), *finding.changes]
    load = next((load for load in reversed(state.loads) if load.lost_moments), None)
    if load and finding.phase != "input" and finding.step is not None:
        fact = f"in the optimizer's state that was loaded {load.origin}, {load.lost_moments}"
        add_lost_moments(diagnosis, fact, load.location, load.step)


def _same_line(first: Location | None, second: Location | None) -> bool:
    return first is not None and second is not None and (first.file, first.line) == (second.file, second.line)


def _name_holders(diagnosis: Diagnosis, origins: Origins) -> None:
    """Name the parameters and buffers whose values were made on the finding's line."""
    finding, source = diagnosis.finding, diagnosis.born and diagnosis.born.source
    spoiled, unwritten, alike = [], [], []
    for name, tensor in _weights():
        known = Source("buffer")
        is_unwritten = origins.recall(tensor, known)
        if _same_line(known.origin.location if known.origin else known.location, finding.location):
            if not is_finite(tensor):
                spoiled.append(name)
            elif is_unwritten:
                unwritten.append(name)
        elif finding.elements and list(tensor.shape) == finding.elements.shape and not is_finite(tensor):
            alike += [name] * (known.role != "constant")  # a later cast has made a copy that was not looked at
    # A finding about a bad weight names that weight already.
    named = source.name if source and causes.named(finding.cause).came_with_weights else None
    names = [name for name in spoiled or unwritten or alike if not name.endswith(f".{named}")]
    if names:
        lead = "It is" if spoiled else "Such memory is" if unwritten else "Values that are not finite are now"
        finding.why = f"{finding.why} {lead} in {_listed(names)}."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(f"`{name}`" for name in names[:_MAX_NAMED]) + more


def _weights() -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers of the program's models, each under the expression that gives it."""
    seen: set[int] = set()
    for path, thing in objects.reachable(objects.variables()):
        if issubclass(type(thing), torch.nn.Module) and id(thing) not in seen and compat.is_built(thing):
            seen.update(map(id, thing.modules()))
            owner = objects.public_name(path) or type(thing).__name__
            for key, tensor in (*thing.named_parameters(), *thing.named_buffers()):
                if id(tensor) not in seen and type(tensor) in PLAIN and is_readable(tensor) and has_storage(tensor):
                    seen.add(id(tensor))
                    yield f"{owner}.{key}", tensor


def _name_checkpoint(finding: Finding, state: Loads) -> None:
    """Of the several files that one line may load, name only those that hold a non-finite value."""
    loads = [load for load in state.loads if load.file and _same_line(load.location, finding.location)]
    if files := [str(load.file) for load in loads if load.is_spoiled or len(loads) == 1]:
        finding.why = f"{finding.why} That line loads {' and '.join(files)}."


def _modes_left_on(state: Loads) -> Iterator[str]:
    """A sentence for each model that is being trained in evaluation mode, where the mode changes what it does."""
    for reference, step, location in state.switches.values():
        module = reference()
        if module is None or module.training or not step or all(p.grad is None for p in module.parameters()):
            continue
        kinds = (type(part).__name__ for part in module.modules() if not part.training)
        if modal := Counter(kind for kind in kinds if any(word in kind for word in _MODAL)):
            layers = " and ".join(f"{count} {kind}" for kind, count in modal.items())
            line = f" on line {location.line}" if location else ""
            yield (
                f"in step {step}, `eval()`{line} was not followed by `train()`, so the model has been trained with "
                f"its {layers} layers in evaluation mode"
            )

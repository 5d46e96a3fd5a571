"""A parameter or buffer was not finite when it was loaded or set.

A checkpoint saved after a run went NaN does this, as do a cast of large weights to float16, statistics
computed from data with gaps, and a new embedding set to the mean of no rows. A bad running mean or variance
shows only in evaluation, because training uses the batch's own statistics.

## Example

```python
import torch

norm = torch.nn.BatchNorm1d(1).eval()
data = torch.tensor([[1.0], [float("nan")], [3.0]])
norm.running_mean = data.mean(dim=0)
print(norm(torch.ones(1, 1)))  # nan
```

## What to do

- Check every tensor of the state dict after loading, buffers included, and the optimizer's state too.
- Go back to the last finite checkpoint, or repair the code that sets the value.

```python
norm.running_mean = data.nanmean(dim=0)
print(norm(torch.ones(1, 1)))  # -1
```

## What does not work

- Training on: a NaN weight never recovers.
- `nan_to_num` on a ruined checkpoint: what the weights had learned is gone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from whynan.analysis.birth import Reason
from whynan.analysis.outside import extent_of, kind_of
from whynan.causes import Cause, named, optimizer_epsilon
from whynan.fixes.advice import Facts, RootAdvice
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, Fix, Location, Related
from whynan.model.trace import Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

NAME = "bad-weights"
_ADVICE = "Check the values where they are set. If they come from a checkpoint, go back to an earlier one"
_SOON_AFTER = 12  # steps


def arrived(value: Value, array: Array, born: Array) -> Reason:
    source = value.source
    assert source is not None
    noun = {"weight": "parameter", "buffer": "buffer", "state": "optimizer state"}[source.role]
    unnamed = f"an {noun}" if source.role == "state" else f"a {noun}"
    name = f"the {noun} `{source.name}`" if source.name else f"{unnamed} of shape {list(value.shape)}"
    why = f"{name} was not finite before this step used it: {extent_of(array, born)}."
    return Reason(NAME, f"{kind_of(array, born)} in {name if source.name else unnamed}", why)


def loaded(name: str | None, array: Array, born: Array) -> Reason:
    target = f"`{name}`" if name else "a parameter"
    why = f"{target} was set from values that were not finite: {extent_of(array, born)}."
    return Reason(NAME, f"the value put into {target}", why)


def as_loaded(location: Location | None, loaded_from: str) -> Finding:
    """The origin to remember for a tensor that was not finite when it was loaded, as in "from last.pt"."""
    return Finding(NAME, "", location=location, why=loaded_from)


def spoiled_optimizer_state(
    keys: list[str],
    *,
    parameter: str | None,
    count: int,
    size: int,
    loaded_from: str | None,
    location: Location | None,
    step: int | None,
    framework: str,
) -> Finding:
    """The finding for optimizer state that was not finite before the update. It needs no replay.

    `keys` has the key of each such tensor, such as "exp_avg". The first belongs to `parameter`, and `count` of its
    `size` values are not finite. `loaded_from` is None unless the state was loaded, and may be empty if it was.
    """
    key, *others = keys
    name = f"`{key}` of `{parameter}`" if parameter else f"`{key}` of a parameter"
    loaded = "" if loaded_from is None else f", as they were loaded {loaded_from}".rstrip()
    finding = Finding(NAME, f"the optimizer's {name} is not finite", "input", step, fixes=[Fix(_ADVICE)])
    finding.location, finding.framework = location, framework
    finding.why = (
        f"{count} of the {size} values in {name} were NaN or infinite before this update{loaded}. "
        "The update would pass them on to the weights."
    )
    if others:
        listing = ", ".join(f"`{other}`" for other in dict.fromkeys(others))
        verb = "are" if len(others) > 1 else "is"
        finding.notes.append(f"{len(others)} more of the optimizer's tensors {verb} not finite: {listing}.")
    return finding


def add_lost_moments(diagnosis: Diagnosis, fact: str, loaded_at: Location | None, loaded_in_step: int) -> None:
    """Tell of second moments that were 0 when they were loaded, in the words of `fact`.

    They make the next updates huge. So the load takes the blame if the run blew up soon after it, and otherwise
    it gets a note.
    """
    finding, cause = diagnosis.finding, named(diagnosis.finding.cause)
    onset = finding.trend.onset if finding.trend else None
    began = min(step for step in (onset, finding.step) if step is not None)
    blew_up = cause.is_growth or cause.may_end_growth or cause is optimizer_epsilon.CAUSE
    if not blew_up or abs(began - loaded_in_step) > _SOON_AFTER:
        finding.notes.append(f"{fact}.")
        return
    if finding.location:
        finding.related.append(Related("it ends in an overflow", finding.location))
    finding.set_title("a second moment that underflowed to 0", finding.outcome or "made the run fail")
    finding.why = f"{fact}. An update there is divided by little more than epsilon. After the load, {finding.why}"
    finding.cause, finding.phase, finding.location = NAME, "input", loaded_at
    finding.op = finding.library = finding.module = finding.label = None
    finding.samples, finding.records, finding.changes, finding.operands = [], [], [], []
    diagnosis.born = diagnosis.op = None


def advice(facts: Facts) -> Iterator[str]:
    yield RootAdvice(_ADVICE)


CAUSE = Cause(advice=advice, came_with_weights=True, spoils_weights=True, may_be_in_samples=False)

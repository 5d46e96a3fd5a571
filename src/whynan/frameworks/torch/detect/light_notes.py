"""What can be told of a failed step without its ops: which gradients were hit, and which records it was given."""

from __future__ import annotations

from whynan.frameworks.torch.record.loaders import Handed
from whynan.frameworks.torch.replay.deliveries import records_of
from whynan.frameworks.torch.replay.failure import Failure
from whynan.frameworks.torch.tensors import is_finite
from whynan.model.finding import Finding, Record
from whynan.reports.records import list_indices

_MAX_NAMED = 3


def add_to(finding: Finding, failure: Failure, batches: list[Handed]) -> None:
    weights = [weight for weight in failure.weights if weight.grad is not None]
    if hit := [weight for weight in weights if not is_finite(weight.grad)]:
        names = ", ".join(f"`{name}`" for name in map(failure.name_of, hit[::-1][:_MAX_NAMED]) if name)
        which = f" Counting from the end of the model, the first are those of {names}." if names else ""
        finding.notes.append(f"{len(hit)} of {len(weights)} gradients are not finite.{which}")
    given: list[Record] = []
    spoiled: list[Record] = []
    for batch in batches:
        records, rows = records_of(batch)
        given, spoiled = given + records, spoiled + [records[row] for row in rows]
    if spoiled:
        finding.records = spoiled
        finding.notes.append("the data that is named held NaN when the loader handed it out.")
    elif given:
        finding.notes.append(f"the loader's batch held {list_indices(given)}.")

"""Examine a program's first steps, one after the other."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from whynan.hazards import existing, settings
from whynan.hazards.baseline import Baseline, batch_among, fingerprint, inputs_of, is_weight
from whynan.hazards.batches import DataFacts
from whynan.hazards.branches import Branches
from whynan.hazards.dataset import Dataset, Rows, Scan, from_loader, from_tables, scan
from whynan.hazards.names import names_of
from whynan.hazards.search import SearchTimedOut, WitnessSearch
from whynan.hazards.suspects import RiskyOp
from whynan.hazards.weights import name_of
from whynan.model.finding import Coverage, Hazard, Location
from whynan.model.framework import FRAMEWORKS
from whynan.model.options import Options
from whynan.model.step import Changing, Loaded
from whynan.model.trace import ReplayError, Trace, Value

_ONE_STEP = "the program made one step, and the first only shows what the batch is. Use --steps 1 to search it"


class Inspection:
    """One `whynan check` of one process. It remembers what earlier steps showed, and keeps `coverage` up to date.

    `is_settled` tells the places that need no search, as they are exempt or already listed.
    """

    def __init__(self, options: Options, coverage: Coverage, is_settled: Callable[[Location | None], bool]) -> None:
        self._options, self._coverage, self._is_settled = options, coverage, is_settled
        self.lacks_a_loss = True  # no step has been offered, or the last had no backward pass
        self._steps = 0
        self._sizes: set[int | None] = set()
        self._earlier_inputs: set[bytes] = set()
        self._searched: set[Hashable] = set()
        self._seconds_left = options.search_seconds
        self._branches = Branches()
        self._unproven: dict[RiskyOp, str] = {}  # with the reason
        self._gaps: dict[Hashable, str | None] = {}

    def examine(
        self, build: Callable[[], Trace], changing: Changing, loaded: Iterable[Loaded], is_last: bool
    ) -> Iterator[Hazard]:
        """Yield the hazards of one sound step. A step that cannot be run again becomes a gap in the coverage.

        `loaded` are the batches that loaders have lately handed out, the latest first.
        """
        self._gaps.pop(_ONE_STEP, None)
        self.lacks_a_loss = False
        try:
            with np.errstate(all="ignore"):
                yield from self._examine(build(), changing, loaded, is_last)
        except (ReplayError, MemoryError) as error:
            self._gaps["replay"] = f"a step that could not be run again: {str(error) or 'there was not enough memory'}"
        self._coverage.gaps = list(filter(None, [*self._gaps.values(), self._branches.gap()]))

    def _examine(self, trace: Trace, changing: Changing, loaded: Iterable[Loaded], is_last: bool) -> Iterator[Hazard]:
        """Try the data's odd records and the starting state once, and then the step's risky ops."""
        if not trace.symptoms:
            raise ReplayError("its loss and gradients were not found")
        self.lacks_a_loss = all(op.phase != "backward" for op in trace.ops)
        inputs = inputs_of(trace)
        dataset, held = next(filter(None, (from_loader(trace, one) for one in loaded)), (None, Rows()))
        batch = batch_among(inputs, self._earlier_inputs, held)
        self._earlier_inputs.update(map(fingerprint, inputs.values()))
        self._branches.add(trace)
        self._steps += 1
        self._sizes.add(trace.batch_size)
        if self._steps == 1 and not is_last:
            self._gaps[_ONE_STEP] = _ONE_STEP
            return
        baseline, coverage = Baseline(trace, batch), self._coverage
        dataset, scanned = self._read_data(baseline, dataset) if not coverage.steps else (None, Scan())
        names, start = names_of(baseline, dataset.names if dataset else {}), time.monotonic()
        data = DataFacts(names, scanned.gap is not None, self._batch_of_one(trace, dataset))
        search = WitnessSearch(baseline, changing, data, start + self._seconds_left)
        if dataset:
            yield from self._prove_records(search, dataset, scanned, names)
        if not coverage.steps:
            yield from self._review_state(search, baseline)
        coverage.steps, coverage.ops = coverage.steps + 1, max(coverage.ops, len(trace.ops))
        yield from self._prove_suspects(search)
        coverage.runs += search.runs
        self._seconds_left -= time.monotonic() - start

    def _batch_of_one(self, trace: Trace, dataset: Dataset | None) -> str | None:
        """When the run will meet a batch of one sample, or None if nothing says that it will."""
        size = trace.batch_size
        if not size or not FRAMEWORKS[trace.framework].repeats_calls:
            return None  # a graph has its shapes written into it
        if dataset and dataset.length and dataset.length % size == 1 and not dataset.is_dropping:
            return f"in the last batch, as {dataset.length} records in batches of {size} leave one"
        return "when a batch has one sample, as the batches differ in size" if len(self._sizes) > 1 else None

    def _read_data(self, baseline: Baseline, dataset: Dataset | None) -> tuple[Dataset | None, Scan]:
        """Go through as much of the data as there is time for. Without a loader's `dataset`, seek it in arrays."""
        seconds = self._options.data_seconds
        if not baseline.batch:
            return None, Scan()  # every step has all of the data
        if not (seconds and (dataset := dataset or from_tables(baseline))):
            reason = "whynan found no loader or array" if seconds else "--data-seconds is 0"
            self._gaps["data"] = f"the data beyond these batches, as {reason}"
            return None, Scan()
        scanned = scan(dataset, baseline, seconds)
        self._gaps["data"] = scanned.gap
        self._coverage.records, self._coverage.all_records = scanned.read, dataset.length
        return dataset, scanned

    def _prove_records(
        self, search: WitnessSearch, dataset: Dataset, scanned: Scan, names: dict[Value, str]
    ) -> Iterator[Hazard]:
        """Try each kind of odd record. An alarming one that does no harm still gets a note."""
        names = names | {value: f"`{name}`" for value, name in dataset.names.items()}
        for (_, name), odd in {(one.kind, names[one.part]): one for one in scanned.odd_records.values()}.items():
            outcome = existing.prove_records(search, dataset, odd, name)
            if isinstance(outcome, str):
                self._coverage.notes.append(outcome)
            elif outcome:
                yield outcome

    def _review_state(self, search: WitnessSearch, baseline: Baseline) -> Iterator[Hazard]:
        """Look at the weights and the optimizers' settings that the run starts with."""
        for weight in existing.spoiled_weights(baseline):
            if hazard := existing.prove_weight(search, weight):
                yield hazard
            else:
                self._coverage.notes.append(f"{name_of(weight, baseline)} holds NaN or Inf, which no step has used yet")
        dtypes = {value.dtype for op in baseline.ops for value in op.operands if is_weight(value)}
        self._coverage.notes += dict.fromkeys(settings.of_optimizers(dtypes))

    def _prove_suspects(self, search: WitnessSearch) -> Iterator[Hazard]:
        """Seek a witness for each risky op that no earlier step had."""
        suspects = {(one.site, one.op.name): one for one in search.suspects}
        new = [one for key, one in suspects.items() if key not in self._searched]
        self._searched.update(suspects)
        self._coverage.suspects += len(new)
        for suspect in new:
            if self._is_settled(suspect.op.location):
                continue
            try:
                if hazard := search.prove(suspect):
                    yield hazard
                    continue
                doubt = search.doubts.get(suspect)
                reason = f"it would fail {doubt}, but no such sample was seen" if doubt else "no change made it fail"
            except SearchTimedOut:
                reason = "the time ran out. Raise --search-seconds"
            self._unproven[suspect] = reason
        unproven = (
            f"{_title(one)}: {why}" for one, why in self._unproven.items() if not self._is_settled(one.op.location)
        )
        self._coverage.unproven = list(dict.fromkeys(unproven))


def _title(suspect: RiskyOp) -> str:
    op = suspect.op
    places = (f"{place.file}:{place.line}" for place in (op.location, op.library) if place)
    return f"the {op.name} at {', inside '.join(places) or 'an unknown line'}"

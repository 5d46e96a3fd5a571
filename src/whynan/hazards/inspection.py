"""Examine a program's first steps, one after the other."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from whynan.hazards import existing, settings
from whynan.hazards.baseline import Baseline, batch_among, fingerprint, inputs_of, is_weight
from whynan.hazards.batches import DataFacts
from whynan.hazards.branches import Branches
from whynan.hazards.dataset import Dataset, Scan, find_dataset, scan
from whynan.hazards.names import names_of
from whynan.hazards.search import SearchTimedOut, WitnessSearch
from whynan.model.finding import Coverage, Hazard, Location
from whynan.model.framework import FRAMEWORKS
from whynan.model.options import Options
from whynan.model.step import Changing
from whynan.model.trace import ReplayError, Trace, Value

_ONE_STEP = "the program made one step, and the first only shows what the batch is. Use --steps 1 to search it"


class Inspection:
    """One `whynan check` of one process. It remembers what earlier steps showed, and keeps `coverage` up to date.

    `is_settled` tells the places that need no search, as they are exempt or already listed.
    """

    def __init__(self, options: Options, coverage: Coverage, is_settled: Callable[[Location | None], bool]) -> None:
        self._options, self._coverage, self._is_settled = options, coverage, is_settled
        self._steps = 0
        self._sizes: set[int | None] = set()
        self._earlier_inputs: set[bytes] = set()
        self._searched: set[Hashable] = set()
        self._seconds_left = options.search_seconds
        self._branches = Branches()
        self._gaps: dict[Hashable, str | None] = {}

    def examine(self, build: Callable[[], Trace], changing: Changing) -> Iterator[Hazard]:
        """Yield the hazards of one sound step. A step that cannot be run again becomes a gap in the coverage."""
        self._gaps.pop(_ONE_STEP, None)
        try:
            with np.errstate(all="ignore"):
                yield from self._examine(build(), changing)
        except (ReplayError, MemoryError) as error:
            self._gaps["replay"] = f"a step that could not be run again: {str(error) or 'there was not enough memory'}"
        self._coverage.gaps = list(filter(None, [*self._gaps.values(), self._branches.gap()]))

    def _examine(self, trace: Trace, changing: Changing) -> Iterator[Hazard]:
        """Try the data's odd records and the starting state once, and then the step's risky ops."""
        if not trace.symptoms:
            raise ReplayError("its loss and gradients were not found")
        inputs = inputs_of(trace)
        batch = batch_among(inputs, self._earlier_inputs)
        self._earlier_inputs.update(map(fingerprint, inputs.values()))
        self._branches.add(trace)
        self._steps += 1
        self._sizes.add(trace.batch_size)
        if self._steps == 1 < self._options.check_steps:
            self._gaps[_ONE_STEP] = _ONE_STEP
            return
        baseline, coverage = Baseline(trace, batch), self._coverage
        dataset, scanned = self._read_data(baseline) if not coverage.steps else (None, Scan())
        names, start = names_of(baseline, dataset.tables if dataset else {}), time.monotonic()
        data = DataFacts(names, scanned.gap is not None, self._batch_of_one(trace, dataset))
        search = WitnessSearch(baseline, changing, data, start + self._seconds_left)
        if dataset:
            yield from self._prove_records(search, dataset, scanned, names)
        if not coverage.steps:
            yield from self._review_state(search, baseline)
        coverage.steps, coverage.ops = coverage.steps + 1, max(coverage.ops, len(trace.ops))
        yield from self._prove_suspects(search)
        doubts = {place: words for place, words in search.doubts.items() if place and not self._is_settled(place)}
        coverage.notes += [f"{place.file}:{place.line} would fail {words}" for place, words in doubts.items()]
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

    def _read_data(self, baseline: Baseline) -> tuple[Dataset | None, Scan]:
        """Find the data that the batch came from, and go through as much of it as there is time for."""
        batch = {value: baseline.samples(value) for value in baseline.batch if value not in baseline.pieces}
        if not batch:
            return None, Scan()  # every step has all of the data
        dataset = find_dataset(batch) if self._options.data_seconds else None
        if dataset is None:
            reason = "whynan found no loader or array" if self._options.data_seconds else "--data-seconds is 0"
            self._gaps["data"] = f"the data beyond these batches, as {reason}"
            return None, Scan()
        scanned = scan(dataset, batch, self._options.data_seconds)
        self._gaps["data"], self._coverage.records = scanned.gap, scanned.read
        return dataset, scanned

    def _prove_records(
        self, search: WitnessSearch, dataset: Dataset, scanned: Scan, names: dict[Value, str]
    ) -> Iterator[Hazard]:
        """Try each kind of odd record. A non-finite or extreme one that does no harm still gets a note."""
        for odd in scanned.odd_records.values():
            is_alarming = odd.kind in ("non-finite", "extreme")
            if not (is_alarming or search.suspects):
                continue
            table = dataset.tables.get(odd.part)
            words = existing.describe(odd, f"`{table}`" if table else names[odd.part])
            if hazard := existing.prove_record(search, dataset, odd, words):
                yield hazard
            elif is_alarming:
                self._coverage.notes.append(f"look at {words}, though it is not shown to make a step fail")

    def _review_state(self, search: WitnessSearch, baseline: Baseline) -> Iterator[Hazard]:
        """Look at the weights and the optimizers' settings that the run starts with."""
        for weight in existing.spoiled_weights(baseline):
            if hazard := existing.prove_weight(search, weight):
                yield hazard
            else:
                self._coverage.notes.append(f"{existing.name_of(weight)} holds NaN or Inf, which no step has used yet")
        dtypes = {value.dtype for op in baseline.ops for value in op.operands if is_weight(value)}
        self._coverage.notes += dict.fromkeys(settings.of_optimizers(dtypes))

    def _prove_suspects(self, search: WitnessSearch) -> Iterator[Hazard]:
        """Seek a witness for each risky op that no earlier step had."""
        suspects = {(one.site, one.op.name): one for one in search.suspects}
        new = [one for key, one in suspects.items() if key not in self._searched]
        self._searched.update(suspects)
        self._coverage.suspects += len(new)
        for position, suspect in enumerate(new):
            try:
                if not self._is_settled(suspect.op.location) and (hazard := search.prove(suspect)):
                    yield hazard
            except SearchTimedOut:
                self._gaps["time"] = f"{len(new) - position} of the suspects, for lack of time. Raise --search-seconds"
                return

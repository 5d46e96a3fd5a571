"""Watches the sound steps of one process, and gives each alert once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from whynan.alerts.limits import OverflowWatch, Peak, ScaleWatch
from whynan.alerts.spikes import Spike, SpikeDetector
from whynan.model.finding import Alert, Location
from whynan.model.history import StepStats
from whynan.model.trace import ReplayError, Trace
from whynan.runtime import exemptions
from whynan.runtime.provenance import Provenance
from whynan.runtime.quiet import unnoticed
from whynan.runtime.run import WatchedRun
from whynan.source import here

_MAX_ALERTS = 10
_MAX_STREAMS = 64
_MAX_EXPLANATIONS = 5
_AFTERMATH_STEPS = 64  # a spike upsets the weights, so those that follow it belong to it
_RATE_JUMP = 2.0


class Alerts:
    def __init__(self, run: WatchedRun) -> None:
        self._run = run
        self._detectors: dict[Hashable, SpikeDetector] = {}
        self._latest_spike: tuple[int, Alert] | None = None
        self._explanations = 0
        self._scales = ScaleWatch()
        self.overflow = OverflowWatch()
        self.reviewed = -1  # the number of the latest step that `spike_in` has seen

    @property
    def drops_spikes(self) -> bool:
        """Whether the user wants a step with a spike left out."""
        return self._run.options.on_spike == "skip"

    def spike_in(self, stats: StepStats, stream: Hashable = None) -> Spike | None:
        """Ask before the update, if the step can still be run again or dropped then. Otherwise the session asks.

        Steps are only compared with those of the same `stream`, such as one optimizer's.
        """
        self.reviewed = stats.step
        detector = self._detectors.get(stream)
        if detector is None:
            if len(self._detectors) >= _MAX_STREAMS:
                del self._detectors[next(iter(self._detectors))]
            detector = self._detectors[stream] = SpikeDetector()
        spike = detector.review(stats)
        return None if spike is None or exemptions.covers_this_call(self._run.options) else spike

    def report_spike(
        self,
        spike: Spike,
        *,
        trace: Callable[[], Trace] | None = None,
        gradients: Callable[[], Sequence[tuple[str, float, float]]] = tuple,
        skipped: bool = False,
    ) -> None:
        """`gradients` gives each weight's name, the norm of its gradient now, and that in the step before."""
        step, latest = spike.stats.step, self._latest_spike
        if latest and step - latest[0] <= _AFTERMATH_STEPS and latest[1].skipped == skipped:
            self._latest_spike, latest[1].count = (step, latest[1]), latest[1].count + 1
            return
        subject = "the loss" if spike.kind == "loss-spike" else "the gradient norm"
        alert = Alert(spike.kind, step, f"{subject} leapt to {spike.value:.3g}", here(), skipped=skipped)
        alert.notes.append(
            f"in the last {spike.steps} steps it was about {spike.usual:.3g}, and {spike.highest:.3g} at most."
        )
        with self._run.guard("explaining a spike"):
            alert.notes += [*_rate_note(spike), *_layer_note(spike, gradients())]
            if trace and self._explanations < _MAX_EXPLANATIONS:
                self._explanations += 1
                _add_samples(alert, spike, trace, self._run.provenance)
        self._latest_spike = step, self._add(alert, spike.stats)

    def peaks_sampled(self, peaks: Iterable[Peak]) -> None:
        if alert := self.overflow.review(self._run.report.steps, peaks):
            self._add(alert)

    def scale_overflowed(self, scale: float, location: Location | None, had_worked: bool) -> None:
        if alert := self._scales.review(self._run.report.steps, scale, had_worked):
            alert.location = location
            self._add(alert)

    def _add(self, alert: Alert, stats: StepStats | None = None) -> Alert:
        run, alerts = self._run, self._run.report.alerts
        earlier = next((other for other in alerts if other.origin == alert.origin), None)
        if earlier is None and len(alerts) >= _MAX_ALERTS:
            earlier = next((other for other in reversed(alerts) if other.skipped == alert.skipped), None)
        if earlier:
            earlier.count += 1
        elif not exemptions.covers_location(alert.location, run.options):
            with run.guard("giving an alert"), run.history.including(stats):
                from whynan.analysis.growth import trend

                alert.rank, alert.trend = run.rank, trend(run.history, None)
            alerts.append(alert)
            run.flush()
        return earlier or alert


def _rate_note(spike: Spike) -> list[str]:
    now, before = spike.stats.learning_rate, spike.earlier_rate
    if now is None or before is None or now < _RATE_JUMP * before or not now:
        return []
    return [f"the learning rate has just gone from {before:.3g} to {now:.3g}."]


def _layer_note(spike: Spike, gradients: Sequence[tuple[str, float, float]]) -> list[str]:
    """The weight whose gradient gained most, if that is the larger part of the whole."""
    name, now, before = max(gradients, key=lambda entry: entry[1] - entry[2], default=("", 0.0, 0.0))
    if now < 2 * before or now <= (spike.stats.gradient_norm or math.inf) / 2:
        return []
    return [f"the gradient of `{name}` leapt most: its norm went from {before:.3g} to {now:.3g}."]


def _add_samples(alert: Alert, spike: Spike, build: Callable[[], Trace], provenance: Provenance) -> None:
    from whynan.alerts.samples import find_carriers

    with unnoticed():
        try:
            trace = build()
            loss = next((symptom.value for symptom in trace.symptoms if symptom.kind == "loss"), None)
            if loss and loss.producer and loss.producer.location:
                alert.location = loss.producer.location
            carriers = find_carriers(trace, spike.value, spike.usual) if loss and spike.kind == "loss-spike" else None
            alert.records = provenance.records_in(trace, carriers.samples) if carriers else []
        except (ReplayError, MemoryError):
            return
    if carriers:
        alert.samples = carriers.samples
        count, without = f"{len(carriers.samples)} of the {trace.batch_size} samples", carriers.loss_without
        subject = "the data" if carriers.is_data else "what the loss is computed from"
        size = f"{subject} reaches {carriers.largest:.3g} there, and {carriers.typical:.3g} in a typical sample."
        if without is None:
            alert.notes.append(f"{count} stood out: {size}")
        else:
            alert.notes.append(f"{count} carried it: {size} With that one in their place, the loss is {without:.3g}.")
    elif spike.kind == "loss-spike":
        alert.notes.append("no few samples were found to carry it.")

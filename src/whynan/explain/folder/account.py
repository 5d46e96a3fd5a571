"""Say what a run's logs and checkpoints show together, and no more than that."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from whynan.explain import quote
from whynan.explain.explanation import Fact, Run
from whynan.explain.folder.series import Log, Series
from whynan.hazards.checkpoint import Checkpoint
from whynan.model.finding import Trend

_NAMES_SHOWN = 5
_NO_WEIGHTS = re.compile(r"(?<![^/\\])(optim|sched|scaler|rng)[^/\\]*\.\w+$")
_DID_NOT_LAST = "that was not seen to last. A loss scaler, a skipped batch or a resumed run can leave such a value."


def account(folder: Path, logs: list[Log], checkpoints: list[Checkpoint]) -> Run:
    """`checkpoints` has the earliest first."""
    run = Run(str(folder), checkpoints)
    bad = min((saved for saved in checkpoints if saved.bad), key=lambda saved: saved.step is None, default=None)
    if bad:
        run.failed, run.first_bad_step = True, bad.step
        run.title = f"{bad.path} holds bad values, and no log shows in which step they began"
    if logs:
        run.facts += _from_logs(run, logs)
    if bad:
        run.facts.append(Fact("tensors", _bad_tensors(bad)))
    run.facts += _way_back(run)
    return run


def _from_logs(run: Run, logs: list[Log]) -> Iterator[Fact]:
    """Fill in the steps from the log that places the NaN most closely, unless another log has finite losses past it."""
    breaks = [(log, log.first_broken(run.failed)) for log in logs]
    reached = max((log.loss.sound for log, series in breaks if not series), default=-1)
    lasting = [(log, series) for log, series in breaks if series and series.bad[0] >= reached]
    furthest = max(logs, key=lambda log: log.loss.sound)
    log, broken = max(lasting, key=lambda item: item[1].sound, default=(furthest, None))
    loss, gradient = log.loss.points, log.gradient.points
    steps = sorted(loss | gradient)
    run.trend = Trend(steps, list(map(loss.get, steps)), list(map(gradient.get, steps)), [], [])
    if broken:
        yield Fact("steps", _place(run, log, broken))
        yield Fact("growth", _growth(run.trend, log))
    elif loss:
        yield Fact("log", f"The last finite loss in {log.path} is that of step {log.loss.sound}.")
    if log.loss.zeros:
        yield Fact("note", f"The loss is exactly 0 from step {log.loss.zeros} on, which is how Trainer logs a NaN.")
    for series in log.series.values():
        if steps := series.outlived or ([] if broken else series.bad):
            yield Fact("note", f"The {series.name} is not finite in step {steps[0]}, but {_DID_NOT_LAST}")


def _place(run: Run, log: Log, broken: Series) -> str:
    """Fill in the range of steps in which `broken` stopped being finite."""
    # If the next loss is finite, the first bad gradient did not ruin the weights, and may be a loss scaler's.
    first = log.loss.sound if broken.bad[1:2] == [log.loss.sound] else broken.bad[0]
    run.failed, run.first_bad_step = True, first
    when, before = f"step {first} or earlier", "has no finite value before that"
    if broken.sound >= 0:
        run.last_finite_step, before = broken.sound, f"was last finite in step {broken.sound}"
        when = f"step {first}" if first <= broken.sound + 1 else f"steps {broken.sound + 1} to {first}"
    run.title = f"the {broken.name} stopped being finite in {when}"
    return f"In {log.path} it is not finite from step {first} on, and {before}."


def _growth(trend: Trend, log: Log) -> str:
    """What grew before the NaN. One came first only if the other was still calm when it took off."""
    rises = sorted(filter(None, (log.loss.rise(), log.gradient.rise())))
    unlogged = " The gradient norm is not logged." * (not log.gradient.count)
    if not rises:
        return f"The logged values show no clear growth before it.{unlogged}"
    first, last = rises[0], rises[-1]
    trend.onset = first.calm
    if first is last:
        order = unlogged or " Only that shows clear growth."
    elif first.took_off <= last.calm:
        order = f" The {first.name} grew first."
    else:
        order = " The log cannot tell which grew first."
    return " ".join(rise.sentence for rise in rises) + order


def _bad_tensors(first: Checkpoint) -> str:
    start = f"The first bad checkpoint is {first.path}, with {len(first.bad)} of {first.tensors} tensors bad"
    if len(first.bad) > _NAMES_SHOWN:
        start += ". It cannot show which went first. They include"
    return f"{start}: {', '.join(first.bad[:_NAMES_SHOWN])}."


def _way_back(run: Run) -> Iterator[Fact]:
    """Fill in the last checkpoint that was read whole and is sound, and the command that resumes from it."""
    clean = [saved for saved in run.checkpoints if not (saved.bad or saved.gaps or _NO_WEIGHTS.search(saved.path))]
    if not clean:
        yield Fact("clean", "No checkpoint was read whole and found clean.")
        return
    last = clean[-1]
    run.last_clean_checkpoint = last.path
    option = "--ckpt_path" if last.path.endswith(".ckpt") else "--resume_from_checkpoint"
    run.command += f" {option} {quote(last.path)}"
    yield Fact("clean", f"The last clean checkpoint is {last.path}.")
    if run.trend and (onset := run.trend.onset) is not None:
        calm = [saved.path for saved in clean if saved.step is not None and saved.step <= onset]
        if last.path not in calm:
            when = "may have been saved" if last.step is None else "was saved"
            earlier = f" The last one from before that is {calm[-1]}." if calm else ""
            yield Fact("note", f"It is finite, but {when} after step {onset}, where the log last looks calm.{earlier}")

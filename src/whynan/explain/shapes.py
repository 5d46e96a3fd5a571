"""Judge a loss that stopped being finite by the way in which it got there."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from whynan.explain.curves import Break, Curve
from whynan.explain.explanation import Loss, Match
from whynan.explain.ranking import CONFIDENT, promote
from whynan.explain.readings import GRADIENT, is_evaluation
from whynan.explain.values import UNNAMED

GROWTH = "loss-grew"
_HUGE = 1e12  # no usable loss starts this high
_CLEAR_OF_ZERO = 0.01  # a loss does not fall from here to exactly 0 between two lines of a log
LASTING = 3  # a loss scaler skips a step now and then, which shows as one bad gradient norm


class Shape(NamedTuple):
    """What to say about one way in which a loss can fail. `causes` has the likeliest first."""

    title: str
    meaning: str
    causes: str
    futile: tuple[str, ...]


_LOWER_RATE = "A lower learning rate: without growth in the loss, it usually only puts off the same failure."
_CLIPPING = "Gradient clipping: a NaN gradient has a NaN norm, so clipping by norm spreads it to every parameter."
_ZEROING = "Replacing the NaN loss with 0: the gradient is still computed from the bad values."
SHAPES = {
    GROWTH: Shape(
        "{name} grew, and then became {value}",
        "Growth before the NaN means that the updates overshoot. Look at the learning rate and its warm-up, a loss "
        "that is summed rather than averaged, and features or targets that were never scaled.",
        "divergence overflow",
        (
            "Adding an epsilon to logs and divisions: the weights grow all the same.",
            "Skipping the bad step: the weights were ruined while the loss was still finite.",
        ),
    ),
    "loss-sudden": Shape(
        "{name} became {value} with no growth before it",
        "A sudden NaN comes from one operation that met a value it cannot take, or from one bad batch. A blow-up "
        "between two logged values would look the same, so log every step if you can.",
        "bad-input log-of-zero singular-gradient divide-by-zero overflow out-of-domain divergence",
        (_LOWER_RATE, _CLIPPING, _ZEROING),
    ),
    "loss-from-start": Shape(
        "{name} is {value} from its first logged value",
        "If that value is from the first step, nothing had been learned yet: the data, the initial weights or the "
        "formula is at fault. If it covers many steps, as an epoch's mean does, a fast divergence fits too.",
        "bad-input log-of-zero divide-by-zero out-of-domain fully-masked overflow divergence bad-weights",
        ("A lower learning rate: no update comes before the first loss. Try a rate of 0 to tell.", _ZEROING),
    ),
    "loss-after-first": Shape(
        "{name} was finite once, and then {value}",
        "If every step is logged, the first forward pass was sound, and its gradient or its update was not. If "
        "many steps lie between the two values, any cause fits.",
        "singular-gradient divergence masked-branch optimizer-epsilon bad-input",
        (_CLIPPING, _ZEROING),
    ),
    "loss-recovered": Shape(
        "{name} was {value}, and finite again later",
        "NaN weights never recover, so either the weights were spared (a skipped update, or a NaN in the value "
        "alone) or the later values are from another run. Look for something about particular batches.",
        "empty-reduction bad-input overflow divide-by-zero log-of-zero fully-masked",
        (_LOWER_RATE, "Skipping such batches: batch-norm statistics are updated in the forward pass, before the skip."),
    ),
    "evaluation-loss": Shape(
        "{name} became {value}, and no training loss did",
        "Evaluation differs from training in its data, its last small batch, and the running statistics of "
        "normalization layers. If this is the log's last line, the last update may also have ruined the weights.",
        "bad-input empty-reduction overflow bad-weights divide-by-zero log-of-zero",
        (_LOWER_RATE,),
    ),
    "gradient-norm": Shape(
        "the gradient norm became {value}, and does not recover in this log",
        "The gradients are not finite although the logged loss is. With float16 loss scaling, up to about 15 such "
        "steps at the start are normal; if they go on, every update is skipped and nothing is learned.",
        "overflow singular-gradient masked-branch optimizer-epsilon divergence",
        (_CLIPPING,),
    ),
    "loss-zero": Shape(
        "{name} is logged as exactly 0, which can hide a NaN",
        "Transformers' Trainer leaves non-finite losses out of the mean that it logs, and so logs 0 when no step is "
        "finite. Set logging_nan_inf_filter=False to see them.",
        "overflow empty-reduction optimizer-epsilon divergence bad-weights",
        ("Waiting for it to pass: NaN weights never recover.", _LOWER_RATE),
    ),
}
_PLACE = "The log shows when the value was printed. It may have been born many operations, or some steps, earlier."


def main_loss(curves: Iterable[Curve]) -> Curve | None:
    """The curve that is most likely the training loss itself, and not one of its terms."""
    losses = [curve for curve in curves if curve.name != GRADIENT and curve.last is not None]
    return min(losses, key=_precedence, default=None)


def as_loss(curve: Curve, before: float = math.inf) -> Loss:
    points = [(line, value) for line, value in curve.points if line <= before]
    return Loss(curve.name, [line for line, _ in points], [value for _, value in points])


def judge(curves: dict[str, Curve]) -> Match | None:
    """The one match that the loss gives, if it or the gradient norm broke."""
    losses = [curve for curve in curves.values() if curve.name != GRADIENT]
    broken = [(curve, found) for curve in losses if (found := curve.first_break or _lasting_blank(curve))]
    broken.sort(key=lambda item: (is_evaluation(item[0].name), item[1].line, _precedence(item[0])))
    gradient = curves.get(GRADIENT)
    training_broke = broken and not is_evaluation(broken[0][0].name)
    if not training_broke and (hidden := _behind_a_finite_loss(main_loss(losses), gradient, bool(broken))):
        return hidden
    if not broken:
        return None
    curve, found = broken[0]
    loss = as_loss(curve)
    trained = [other for other in losses if not is_evaluation(other.name)]
    match = _match(_kind(curve, found, loss.values, bool(trained)), found, loss)
    _weigh(match, found, loss.values)
    if gradient and match.kind != GROWTH:
        _weigh_gradient(match, gradient, loss)
    _note_sound_values(match, curve, trained)
    return match


def _behind_a_finite_loss(main: Curve | None, gradient: Curve | None, evaluation_broke: bool) -> Match | None:
    """The match for a run whose training loss looks finite: its gradient norm broke, or its zeros stand for NaN."""
    if gradient and gradient.streak and gradient.streak.value is not None:
        hidden = main is not None and main.last == 0
        has_recovered = gradient.first_break is not gradient.streak
        if hidden or evaluation_broke or not has_recovered or gradient.streak_length >= LASTING:
            return _gradient_match(gradient.streak, main, hidden)
    elif main and main.zeros and _hides_nan(main, gradient, evaluation_broke):
        loss = _without_zeros(as_loss(main))
        match = _match("loss-zero", main.zeros, loss)
        if not loss.values:
            match.notes.append("It is 0 from the start, as it is when no batch has a label other than -100.")
            promote(match, "empty-reduction")
        return match
    return None


def _weigh_gradient(match: Match, gradient: Curve, loss: Loss) -> None:
    """Reorder the causes by what the gradient norm did before the loss broke."""
    if gradient.streak and loss.lines and gradient.streak.line <= loss.lines[-1]:
        match.notes.append(f"The gradient norm broke first, on line {gradient.streak.line}: suspect the backward pass.")
        promote(match, "singular-gradient", "masked-branch")
    if grew(norms := as_loss(gradient, before=match.line).values):
        match.notes.append(f"The gradient norm grew to {norms[-1]:.3g} before it.")
        promote(match, "divergence")


def _note_sound_values(match: Match, curve: Curve, trained: list[Curve]) -> None:
    """Mention the training losses that are finite on the match's line, and the curve's own finite values after it."""
    sound = [other.name for other in trained if other is not curve and match.line in dict(other.points)]
    if sound and match.kind != "evaluation-loss":
        match.notes.append(f"Still finite on that line: {', '.join(sound[:5])}. Start with the terms that are not.")
    if curve.streak and curve.streak.line > match.line:
        match.notes.append(f"Finite values follow, but the log ends on non-finite ones, from line {curve.streak.line}.")


def grew(values: list[float]) -> bool:
    """Whether the end of `values` stands out from the noise, upwards or towards -inf."""
    sizes = [abs(value) for value in values]
    if len(sizes) < 2 or max(sizes[-2:]) >= _HUGE:
        return max(sizes[-2:], default=0) >= _HUGE
    peak = max(sizes[-2:])
    start = max(sizes[: min(3, max(1, len(sizes) // 3))])
    if values[-1] < 0:
        return peak > 100 * max(start, 1)  # a likelihood may fall through 0 in good health
    rising = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] > pair[1], itertools.pairwise(values[::-1])))
    earlier = sizes[: -max(rising, 2)][-min(max(len(sizes) // 3, 3), 50) :] or sizes[:1]
    usual = statistics.median(earlier)
    if peak >= 10 * start and peak >= 3 * min(max(earlier), 10 * start):
        return True
    if rising >= 2 and peak >= 1.5 * max(earlier) and (peak >= 2 * start or peak >= 10 * usual):
        return rising >= 3 or peak >= start
    return rising >= 4 and peak >= 1.5 * max(earlier)


def _kind(curve: Curve, found: Break, values: list[float], trained: bool) -> str:
    if grew(values):
        return GROWTH
    if trained and is_evaluation(curve.name):
        return "evaluation-loss"
    if curve.streak is None:
        return "loss-recovered"
    if not values:
        return "loss-from-start"
    return "loss-after-first" if len(values) == 1 and _step(found) <= 2 else "loss-sudden"


def _step(found: Break) -> int:
    """The step that the line names, or else the furthest that a progress counter such as 12/900 has come, or 0."""
    text = found.text.lower().replace("/step", "")
    if match := re.search(r"(?:step|iter(?:ation)?|batch)\W{1,4}(\d{1,12})\b(?!\.\d|%)", text):
        return int(match[1])
    return max(map(int, re.findall(r"(?<![\d/])(\d{1,12})/\d+(?![\d/]| \d\d:)", text)), default=0)


def _weigh(match: Match, found: Break, values: list[float]) -> None:
    """Reorder the causes by the bad value itself, and by the finite `values` before it."""
    if found.value is None:
        match.notes.append("The values are blank from here on. pandas and many JSON writers save NaN that way.")
    if match.kind == "loss-sudden" and 0 <= statistics.median(values[-3:]) < values[0] / 5:
        match.notes.append(CONFIDENT)
        promote(match, "log-of-zero")
    elif match.kind != GROWTH and found.value is not None and math.isinf(found.value):
        match.notes.append("It is an infinity, not a NaN, which narrows the causes.")
        promote(match, "log-of-zero", "overflow", "divide-by-zero", "inf-arithmetic")
    if match.kind == "loss-from-start" and _step(found) > 2:
        match.notes.append(
            f"That is step {_step(found)}, so the steps before it are unknown. Log every step to see them."
        )
    if len(values) == 1 and abs(values[0]) > 1e4:
        match.notes.append("The first loss is already large, as it is when features or targets were never scaled.")
        promote(match, "divergence")


def _gradient_match(found: Break, main: Curve | None, hidden: bool) -> Match:
    loss = _without_zeros(as_loss(main, before=found.line)) if main else None
    match = _match("gradient-norm", found, loss)
    if hidden:
        match.meaning = (
            "A loss of exactly 0 beside it is a NaN in disguise: Transformers' Trainer leaves non-finite losses out "
            "of the mean that it logs. Set logging_nan_inf_filter=False to see them."
        )
        promote(match, "overflow", "optimizer-epsilon", "empty-reduction")
    if loss and grew(loss.values):
        match.notes.append("The loss grew before it.")
        promote(match, "divergence")
    return match


def _hides_nan(main: Curve, gradient: Curve | None, evaluation_broke: bool) -> bool:
    """Whether the zeros at the end are Trainer's, and not those of a loss that has really got there."""
    if main.zeros is None or not re.search(r"'(?:learning_rate|epoch)':", main.zeros.text):
        return False
    if gradient and gradient.last:  # the first losses of policy training are 0, and have a gradient
        return False
    earlier = _without_zeros(as_loss(main)).values
    zeros = len(main.points) - len(earlier)
    return evaluation_broke or (zeros >= LASTING and (not earlier or earlier[-1] > _CLEAR_OF_ZERO))


def _without_zeros(loss: Loss) -> Loss:
    while loss.values and loss.values[-1] == 0:
        del loss.values[-1], loss.lines[-1]
    return loss


def _match(kind: str, found: Break, loss: Loss | None) -> Match:
    shape = SHAPES[kind]
    name = loss.name if loss else ""
    value = "blank" if found.value is None else "NaN" if math.isnan(found.value) else str(found.value)
    title = shape.title.format(name=f"the {name}" if name in ("loss", "cost", "value", UNNAMED) else name, value=value)
    causes = shape.causes.split()
    return Match(kind, title, found.line, found.text, causes, shape.meaning, _PLACE, [*shape.futile], loss=loss)


def _lasting_blank(curve: Curve) -> Break | None:
    lasting = not curve.has_gaps and curve.streak_length >= LASTING and len(curve.points) >= LASTING
    return curve.streak if lasting and not is_evaluation(curve.name) else None


def _precedence(curve: Curve) -> tuple[bool, bool, bool, int]:
    plain = curve.name.replace("_", " ").replace("/", " ") in ("loss", "train loss", "total loss", "training loss")
    unused = not plain and not any(value for _, value in curve.points)  # a term that is switched off
    return is_evaluation(curve.name), len(curve.points) < 2, unused, 0 if plain else len(curve.name)

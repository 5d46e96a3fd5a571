"""Find what else a text says about the cause: pasted code, settings, and what its author has tried."""

from __future__ import annotations

import re
from dataclasses import dataclass

from whynan.explain.block import Block

# A bug report fits in this, and a long log has its settings at the start and its traceback at the end.
_BYTES_AT_EACH_END = 2**16
_COMMENT = re.compile(rb"(?m)(?:^|[ \t])(?:#(?!#)|// )[^\n]*")
_MAX_QUOTE = 70


@dataclass(frozen=True)
class Clue:
    """A pattern in pasted code, settings or remarks that makes some causes more or less likely."""

    says: str  # follows "line 7"
    pattern: str  # in lower case
    factors: dict[str, float]  # how many times likelier it makes each cause; a judgement, not a measurement
    needs: str = ""  # a pattern that must occur too, anywhere
    unless: str = ""  # a pattern that must occur nowhere
    unless_in_line: str = ""


@dataclass(frozen=True)
class Seen:
    """A clue, and the line where it was found."""

    clue: Clue
    line: int
    text: str


_LIBRARY = r"\b(?:torch|tf|tf\.math|jnp|jax\.numpy|np|numpy|k|ops|t)(?:\.|::)"
_DIFFERENTIATED = r"\b(?:torch|tf|tf\.math|jnp|jax\.numpy|k|ops)(?:\.|::)"
_OF_A_VARIABLE = r"\((?! ?(?:[\d. */+-]|(?:np|math|torch|jnp)\.pi)+\))"
_GUARD = r"[+,] ?(?:1e-\d|0\.000|[\w.]*eps)|(?:1e-\d+|eps\w{0,20}) ?\+|clamp|clip|maximum|softplus"
_LOG = rf"{_LIBRARY}log(?:2|10)?{_OF_A_VARIABLE}|[\w)\]]\.log\(\)|\blog\((?:\w+\.)*softmax"
_ADAM = r"adam|rmsprop|trainingarguments"
_RATE = r"\b(?:lr|learning[ _]rate)['\"]? ?[=: ] ?"
_FAILS = r"(?:still|same|no (?:luck|effect|avail|difference)|(?:does|did)(?:n't| not) (?:help|work|fix|change))"
_WORKS = r"(?:works|is fine|runs fine|trains fine|no nans?|goes away|disappears)"

STABLE_LOSS = Clue(
    "uses a loss that takes no log of 0",
    r"log_?softmax|cross_?entropy(?:_loss|loss)?(?:\(|['\"])|_with_logits|withlogitsloss|from_logits ?= ?true"
    r"|mse_?loss\(|l1_?loss\(|bceloss\(|['\"](?:mse|mae|mean_(?:squared|absolute)_error)['\"]",
    {"log-of-zero": 0.03},
    unless=_LOG,
    unless_in_line=r"\bdef |name ?=",
)
CLUES = (
    STABLE_LOSS,
    Clue("takes a log with no guard", _LOG, {"log-of-zero": 20, "out-of-domain": 3}, unless_in_line=_GUARD),
    Clue(
        "has an operation whose gradient is infinite at the edge of its domain",
        rf"{_DIFFERENTIATED}(?:sqrt|a(?:rc)?(?:cos|sin)){_OF_A_VARIABLE}|\)\.(?:sqrt|acos)\(\)|\) ?\*\* ?0?\.5\b"
        r"|\b(?:tf|jnp\.linalg)\.norm\(",
        {"singular-gradient": 12, "out-of-domain": 5},
        unless_in_line=_GUARD + r"|d_k|d_model|dim\b(?! ?=)|depth|fan_in",
    ),
    Clue(
        "divides by a value that can be 0",
        r"(?<=[\w)\] ])/=? ?\(?[\w.\[\]]*(?:\.(?:std|var|sum|norm|max)|reduce_(?:sum|std|max))\(",
        {"divide-by-zero": 14},
        unless_in_line=_GUARD + r"|exp\b|\bacc|correct|precision|recall|mean",
    ),
    Clue(
        "divides by a standard deviation, which is 0 for a constant column",
        r"mean[^\n]{0,60}\) ?/ ?[\w.]*std\(",
        {"divide-by-zero": 4},
        unless_in_line=_GUARD,
    ),
    Clue(
        "hides an unsafe operation behind a where",
        rf"{_DIFFERENTIATED}where\([^\n]{{0,200}}(?:(?:log|sqrt|exp|pow)\(|/ ?[a-z(])",
        {"masked-branch": 300},
    ),
    Clue(
        "takes an exponential", rf"{_LIBRARY}exp\((?!-)|[\w)]\.exp\(\)", {"overflow": 5}, unless_in_line=_GUARD + "|max"
    ),
    Clue(
        "masks attention or logits",
        r"masked_fill_?\([^\n]{0,120}inf\b|key_padding_mask ?= ?(?!none|\w{0,20}key_padding_mask)",
        {"fully-masked": 40},
    ),
    Clue(
        "shows float16",
        r"\bfp16['\"]?(?: ?[=:] ?| \.+ )true|--fp16\b(?![ =]false)|\.half\(\)|(?:torch|tf|jnp)\.float16|mixed_float16"
        r"|precision['\"]? ?[=: ] ?['\"]?(?:fp)?16|16bit automatic|gradscaler\(|\bamp ?[=:] ?true",
        {"overflow": 8},
        unless_in_line=r"\bif |enabled ?= ?false",
    ),
    Clue(
        "makes the weights float16, and the optimizer divides by an epsilon",
        r"(?:model|net)\w{0,20}(?:\([^\n]{0,80}\))?(?:\.cuda\(\))?\.(?:half\(\)|to\(torch\.float16\))(?!\.eval)"
        r"|from_pretrained\([^)]{0,300}dtype ?= ?torch\.float16|set_floatx\(['\"]float16",
        {"optimizer-epsilon": 150},
        needs=_ADAM,
        unless=r"lora|peft|deepspeed",
    ),
    Clue(
        "sets the optimizer's epsilon to 0",
        r"(?:adam|rmsprop|adagrad)\w{0,20}\([^\n]{0,120}eps(?:ilon)? ?= ?0(?:\.0*)?[,)]",
        {"optimizer-epsilon": 150},
    ),
    Clue(
        "sets a high learning rate",
        _RATE + r"(?:[1-9]\d?(?:\.\d*)?|0?\.[5-9]\d*)(?![\d.e-])"
        r"|(?:adam\w{0,20}|rmsprop\w{0,20})\((?:[^\n]{0,80}(?:lr|learning_rate) ?= ?)?(?:0?\.(?:[1-9]|0[5-9])|1e-1\b)",
        {"divergence": 15},
        unless=r"adadelta|lbfgs|prodigy|dadapt|noam|lars",
    ),
    Clue(
        "uses plain gradient descent on a squared error, which unscaled data makes diverge",
        r"\bsgd\(|['\"]sgd['\"]|gradientdescentoptimizer",
        {"divergence": 12},
        needs=r"mse_?loss|['\"]mse['\"]|mean_squared|tf\.square\(|squared_difference",
        unless=r"standardscaler|minmaxscaler|normaliz",
    ),
    Clue(
        "reads a table that may have gaps",
        r"read_(?:csv|excel|parquet)\(|\.(?:rolling|shift|pct_change)\(|genfromtxt\(",
        {"bad-input": 3},
        unless=r"dropna|fillna|imputer|nan_to_num",
    ),
    Clue(
        "shows samples with no label to learn from",
        r"could not find (?:response|instruction) key|tokenization mismatch|all (?:the )?labels[^\n]{0,30}-100",
        {"empty-reduction": 200},
    ),
    Clue(
        "uses CTC, whose loss is infinite for a target that is longer than its input",
        r"ctc_?loss\(",
        {"inf-arithmetic": 100},
        unless=r"zero_infinity ?= ?true",
    ),
    Clue(
        "makes a parameter from memory that was never written",
        r"parameter\(torch\.(?:empty\(|floattensor\([\w., ]+\))",
        {"uninitialized": 100},
        unless=r"init\.|_\(|reset_parameters",
    ),
    Clue(
        "says that the data was checked",
        r"\bno (?:nans?|missing values|nan values)(?: or infs?)? in (?:my|the|our) (?:data|input|train)"
        r"|\b(?:data(?:set)?|inputs?) (?:has|have|contains?) no (?:nan|missing)"
        r"|\b(?:data(?:set)?|inputs?) do(?:es)?(?:n't| not) (?:have|contain) (?:any )?(?:nan|missing)",
        {"bad-input": 0.1},
    ),
    Clue(
        "says that a lower learning rate did not help",
        rf"\b(?:lower|reduc|decreas|small)\w{{0,20}} (?:the |my )?(?:learning rates?|lr)\b[^\n]{{0,60}}{_FAILS}",
        {"divergence": 0.2},
    ),
    Clue(
        "says that a wider type works",
        rf"\b(?:fp32|float32|bf16|bfloat16|full precision)\b[^\n.,]{{0,25}}{_WORKS}"
        rf"|{_WORKS}[^\n.,]{{0,15}} (?:fp32|float32|bf16|bfloat16|full precision)",
        {"overflow": 20, "optimizer-epsilon": 5, "bad-input": 0.1},
        unless_in_line=r"\bnot\b|n't|neither",
    ),
    Clue(
        "says that another device works",
        rf"\bon (?:the )?cpu[^\n.,]{{0,20}}{_WORKS}|{_WORKS}[^\n.,]{{0,10}} on (?:the )?cpu",
        {"backend-fault": 80},
        unless_in_line=r"\bnot work|n't work",
    ),
)


class ClueReader:
    """Keeps the two ends of a log."""

    def __init__(self) -> None:
        self._first: Block | None = None
        self._last: Block | None = None

    def feed(self, block: Block) -> None:
        self._first, self._last = self._first or block, block

    def finish(self) -> list[Seen]:
        if self._first is None or self._last is None:
            return []
        ends = [self._first]
        if self._last is not self._first or len(self._first.raw) > 2 * _BYTES_AT_EACH_END:
            ends = [self._first.head(_BYTES_AT_EACH_END), self._last.tail(_BYTES_AT_EACH_END)]
        texts = [(block, _COMMENT.sub(lambda found: b" " * len(found[0]), block.lowered)) for block in ends]
        return [seen for clue in CLUES if (seen := _find(clue, texts))]


def _find(clue: Clue, texts: list[tuple[Block, bytes]]) -> Seen | None:
    """The first place where the clue holds."""

    def occurs(pattern: str) -> bool:
        return any(re.search(pattern.encode(), text) for _, text in texts)

    for block, text in texts:
        for found in re.finditer(clue.pattern.encode(), text):
            start, end = block.line_span(found.start())
            line = text[max(start, found.start() - 200) : min(end, found.end() + 200)]
            if clue.unless_in_line and re.search(clue.unless_in_line.encode(), line):
                continue
            if (clue.needs and not occurs(clue.needs)) or (clue.unless and occurs(clue.unless)):
                return None
            return Seen(clue, block.line_at(found.start()), block.quote(found.start(), _MAX_QUOTE))
    return None

"""One module for each cause. Its docstring is the cause's page, and its `CAUSE` holds the rest.

`whynan explain CAUSE`, the HTML page and docs/causes.md all come from those docstrings.
"""

from __future__ import annotations

import ast
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from whynan.analysis.birth import Birth, Reason
    from whynan.fixes import Patches
    from whynan.fixes.advice import Facts
    from whynan.fixes.libraries import LibraryAdvice

_FILES = {path.stem.replace("_", "-"): path for path in Path(__file__).parent.glob("[a-z]*.py")}
CAUSES = tuple(sorted(_FILES))


@dataclass(frozen=True, kw_only=True, eq=False)
class Cause:
    """How one cause is recognised and cured, and what the rest of whynan may need to know of it.

    Other packages ask the flags and never compare a name, so a new cause needs no change outside its own module.
    """

    # Knows the cause by one op and its operands. One that needs more has a function that `whynan.diagnosis` calls.
    rule: Callable[[Birth], Reason | None] | None = None
    rank: int = 0  # the rules are tried from the lowest rank up, and the first that fits wins
    advice: Callable[[Facts], Iterator[str]] | None = None
    library_advice: Sequence[LibraryAdvice] = ()  # takes the place of `advice`, where a row fits
    patches: Patches | None = None  # the best first

    came_with_data: bool = False  # the value was not finite when the batch arrived
    came_with_weights: bool = False  # a parameter, a buffer or the optimizer's state was not finite already
    is_growth: bool = False  # the run grew over many steps, so the line where it overflowed is an accident
    may_end_growth: bool = False  # if the run was growing before, that growth is the real cause
    spoils_weights: bool = False  # even where they are finite, they are not worth resuming, and no batch is to blame
    may_be_in_samples: bool = True  # some samples of the batch can bring it about, so their records are worth naming
    may_be_empty_mean: bool = False  # a mean over no elements can look like this
    is_hidden_by_mask: bool = False  # the program drops the value going forward, and it returns in the gradient
    has_deliberate_infinity: bool = False  # it began with an infinity that the program wrote, as in a mask
    is_in_mathematics: bool = True  # the step's formulas explain it, as opposed to a faulty kernel or nothing known

    @property
    def came_from_outside(self) -> bool:
        """Whether the value was handed to the step, so that no op was seen to make it."""
        return self.came_with_data or self.came_with_weights


def named(name: str) -> Cause:
    """The cause of this name. The first call imports NumPy, so ask only once there is a finding.

    A capsule from a later release may name a cause that this one lacks. It gets the default flags.
    """
    return importlib.import_module(f"{__name__}.{_FILES[name].stem}").CAUSE if name in _FILES else Cause()


def reason_for(birth: Birth) -> Reason:
    """The answer of the first rule that fits. Operands that cannot have given the result are put to none.

    Nor is a call whose inside cannot be seen: nothing is known of its mathematics.
    """
    names = CAUSES if birth.adds_up and "opaque" not in birth.op.attrs else ("unknown",)
    ranked = sorted(map(named, names), key=lambda cause: cause.rank)
    return next(reason for cause in ranked if cause.rule and (reason := cause.rule(birth)))


@functools.cache
def page(name: str) -> str:
    """In Markdown: a heading, a summary of one sentence, and sections. It is read without importing NumPy."""
    return f"# {name}\n\n{ast.get_docstring(ast.parse(_FILES[name].read_bytes()))}\n"


def summary(name: str) -> str:
    """The summary as a phrase, to follow the cause's name."""
    sentence = " ".join(page(name).split("\n\n")[1].split()).removesuffix(".").replace("`", "")
    is_name = not sentence.split()[0][1:].islower() and len(sentence.split()[0]) > 1  # "NaN", "GradScaler.step"
    return sentence if is_name else sentence[0].lower() + sentence[1:]

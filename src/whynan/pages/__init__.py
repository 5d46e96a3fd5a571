"""One page for each cause. `whynan explain CAUSE`, the HTML page and docs/causes.md all come from these files."""

from __future__ import annotations

from pathlib import Path

CAUSES = (
    "bad-input",
    "bad-weights",
    "uninitialized",
    "log-of-zero",
    "out-of-domain",
    "divide-by-zero",
    "empty-reduction",
    "overflow",
    "singular-gradient",
    "masked-branch",
    "fully-masked",
    "inf-arithmetic",
    "divergence",
    "optimizer-epsilon",
    "no-gradients",
    "backend-fault",
    "unknown",
)


def page(cause: str) -> str:
    """The page in Markdown: a heading, a summary of one sentence, and sections."""
    return Path(__file__).with_name(f"{cause}.md").read_text(encoding="utf-8")


def summary(cause: str) -> str:
    """The summary as a phrase, to follow the cause's name."""
    sentence = " ".join(page(cause).split("\n\n")[1].split()).removesuffix(".").replace("`", "")
    return sentence if sentence.startswith("NaN") else sentence[0].lower() + sentence[1:]

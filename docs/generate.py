"""Write the pages of the manual that come from the catalogue: `python docs/generate.py`."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

from whynan import causes
from whynan.explain.known import MESSAGES
from whynan.explain.known.message import Message

_GENERATED = "<!-- Generated from {}. To update: python docs/generate.py -->"


def causes_page() -> str:
    rows = [f"| [`{cause}`](#{cause}) | {causes.summary(cause)} |" for cause in causes.CAUSES]
    parts = [
        _GENERATED.format("src/whynan/causes/"),
        "# Causes",
        "Every finding names one of these. `whynan explain CAUSE` prints its page. The examples use PyTorch, and the\n"
        "arithmetic is the same in every framework.",
        "\n".join(["| cause | what happened |", "| --- | --- |", *rows]),
        *(re.sub(r"^#", "##", causes.page(cause), flags=re.MULTILINE).strip() for cause in causes.CAUSES),
    ]
    return "\n\n".join(parts) + "\n"


def errors_page() -> str:
    rows = [
        f"| [`{message.kind}`](#{message.kind}) | {message.library} | `` {message.title} `` |" for message in MESSAGES
    ]
    parts = [
        _GENERATED.format("src/whynan/explain/known/"),
        "# Well-known error messages",
        "[`whynan explain`](explain.md) knows these messages. The causes are in order of likelihood, which is a\n"
        "judgement and not a measurement. `whynan run` on the program that failed finds the real one.",
        "\n".join(["| kind | library | message |", "| --- | --- | --- |", *rows]),
        *map(_section, MESSAGES),
    ]
    return "\n\n".join(parts) + "\n"


def _section(message: Message) -> str:
    ranked = [
        f"{rank}. [`{cause}`](causes.md#{cause}): {_escape(reason or causes.summary(cause))}"
        for rank, (cause, reason) in enumerate(message.causes.items(), 1)
    ]
    example = textwrap.dedent(message.example).strip()
    parts = [
        f"## {message.kind}",
        f"```text\n{message.title}\n```",
        _wrap(f"**What it means.** {_escape(message.meaning)}"),
        _wrap(f"**The place that it names.** {_escape(message.place)}"),
        "**Likely causes**",
        "\n".join(_wrap(cause, "   ") for cause in ranked),
        "**What does not work**",
        "\n".join(_wrap(f"- {_escape(remedy)}", "  ") for remedy in message.futile),
        "**Example.** This one only imitates the library's wording." if message.imitated else "**Example**",
        f"```{'cpp' if example.startswith('#include') else 'python'}\n{example}\n```",
    ]
    return "\n\n".join(parts)


def _escape(text: str) -> str:
    return text.replace("*", r"\*")


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


if __name__ == "__main__":
    Path(__file__).with_name("causes.md").write_text(causes_page(), encoding="utf-8")
    Path(__file__).with_name("errors.md").write_text(errors_page(), encoding="utf-8")

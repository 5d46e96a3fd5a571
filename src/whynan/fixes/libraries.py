"""Advice for a value that is born inside a library, where the cure is one of that library's own settings.

Each cause lists the rows that can apply to it, as `Cause.library_advice`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from whynan.fixes.advice import Facts, RootAdvice


class LibraryAdvice(NamedTuple):
    place: str  # a pattern for the libraries, modules and ops that the value came through, or the user's line
    advice: str
    dtype: str | None = None
    unless: str | None = None  # a pattern for code that does so already


TRUNCATED_LABELS = LibraryAdvice(
    r"(transformers|trl)/.*nll_loss|nll_loss.*(ForCausalLM|ForMaskedLM|ForConditionalGeneration|labels=)",
    "Every label of this batch is -100, which Transformers leaves out of the loss. Most often `truncation` has "
    'cut off the answer: raise `max_length`, set the tokenizer\'s `truncation_side` to "left", or `filter` '
    "those rows out of the dataset. With a completion-only collator, check that its template is in the text",
)
UNALIGNED_CTC = LibraryAdvice(
    r"transformers/.*ctc_loss",
    "Drop the samples whose transcript is too long for their audio. Or set `ctc_zero_infinity=True` in the model's "
    "configuration, which counts their loss as 0",
)
HALF_VAE = LibraryAdvice(
    r"autoencoder|AutoencoderKL|diffusers/.*\bvae\b",
    "This VAE's activations do not fit in float16. Load it with `torch_dtype=torch.float32`, or keep it so with "
    "`vae.to(torch.float32)`, and cast its input to match. In a pipeline, `force_upcast=True` in its "
    "configuration does that. bfloat16 has the range too",
    dtype="float16",
)
HALF_TRANSFORMER = LibraryAdvice(
    r"transformers/models/",
    "This model's activations do not fit in float16. Pass `dtype=torch.bfloat16` to `from_pretrained`, and use "
    "`bf16=True` in place of `fp16=True` in `TrainingArguments`",
    dtype="float16",
)
POSITIVE_SCALE = LibraryAdvice(
    r"torch/distributions/(normal|log_normal|laplace|cauchy|gumbel|studentT|half_normal|kl)\.py",
    "`scale` must satisfy `constraints.positive`. Learn an unconstrained value, and pass "
    "`F.softplus(value) + 1e-6`, or `transform_to(constraints.positive)(value)`",
)
POSITIVE_CONCENTRATION = LibraryAdvice(
    r"torch/distributions/(gamma|beta|dirichlet|poisson|exponential|weibull)\.py",
    "`concentration` and `rate` must satisfy `constraints.positive`, and the value must lie strictly inside the "
    "distribution's `support`. Pass `F.softplus(value) + 1e-6` for a parameter that is learned",
)
KL_OF_PROBABILITIES = LibraryAdvice(
    r"xlogy.*(kl_div|KLDivLoss)",
    "Give `kl_div` the target's log-probabilities, with `log_target=True`",
    unless="log_target ?= ?True",
)
KL_OF_LOGARITHMS = LibraryAdvice(
    r"xlogy.*(kl_div|KLDivLoss)",
    "`kl_div` takes its target as probabilities. For log-probabilities, pass `log_target=True`",
)


def advice(facts: Facts, rows: Iterable[LibraryAdvice]) -> list[str]:
    """The advice of the first row that fits, if any does."""
    finding = facts.finding
    library, line = getattr(finding.library, "file", None), getattr(finding.location, "source", None)
    place = " ".join(filter(None, (library, finding.op, finding.module, line))).replace("\\", "/")
    for row in rows:
        fits = row.dtype in (None, facts.dtype) and re.search(row.place, place, re.DOTALL)
        if fits and not (row.unless and facts.code_has(row.unless)):
            return [RootAdvice(row.advice)]
    return []

"""Checks in words that whynan does not know. The traceback tells a library's from the program's own."""

from whynan.explain.known.message import LOWER_RATE, NAN_TO_NUM, Hint, Message

_NAN = r"nan(?<![\w/]nan)s?(?:(?: or |/)infs?)?(?: (?:values?|loss|gradients?))?"
_PLACE = "The check marks where someone chose to look. Any advice in its text was written before the fault, as a guess."
_CAUSES = dict.fromkeys(("bad-input", "divergence", "log-of-zero", "divide-by-zero", "empty-reduction", "overflow"), "")

OWN_CHECK = Message(
    "own-check",
    "A check in the program, such as assert not isnan(loss)",
    "any",
    (
        ("assert assertionerror isnan", r"isnan(?:[^\n]{0,200}\n){1,6}?[^\n]{0,80}assertionerror"),
        ("assert assertionerror isfinite", r"isfinite(?:[^\n]{0,200}\n){1,6}?[^\n]{0,80}assertionerror"),
        ("assert assertionerror isinf", r"isinf(?:[^\n]{0,200}\n){1,6}?[^\n]{0,80}assertionerror"),
        (
            "nan error:",
            r"error:(?<=[a-z]error:)[^\n]{0,200}(?<![\w/\\.'-])(?:inf/)?nans?(?:/inf)?(?![\w/\\'-]|\.\w|[:=]\s?0\b)",
        ),
        ("nan exception:", r"exception:[^\n]{0,200}(?<![\w/\\.'-])nans?(?![\w/\\'-]|\.\w)"),
        ("finite error:", r"error:(?<=[a-z]error:)[^\n]{0,200}(?:no[nt].?finite|loss[^\n]{0,20}infinite)"),
        ("nan detected", rf"{_NAN} detected"),
        ("nan encountered", rf"{_NAN} encountered"),
        ("nan found", rf"{_NAN} found"),
        ("nan loss", r"loss (?:is|was|became) nan\b"),
        ("nan grad", r"grad\w*(?: norm)? (?:is|are|was|became) nan\b"),
        ("nan contains", r"(?:contains|has) nan(?:s| values|/inf| or inf)?[!.]? ?(?:\n|$)"),
        ("finite non-finite", r"non-finite (?:loss|grad)"),
    ),
    "A check reported a value that is not finite. Without a traceback, a log does not show whose check it is.",
    _PLACE,
    _CAUSES,
    ("Removing the check: the run goes on with NaN.", LOWER_RATE),
    """
    import math

    loss = 0 * -math.inf
    assert not math.isnan(loss)
    """,
    unless=r"\b(no|if|when|without|checking( for)?|(?<!step )(?<!epoch )(?<!batch )(?<![.=])0) "
    r"(\w+[ /]){0,3}(nan|non-fin)|(nan|detected|found|encountered)\W{0,2}[:=?] ?(false|0|none)\b",
    generality=2,
)
LIBRARY_CHECK = Message(
    "library-check",
    "A library refused a value that is not finite",
    "any",
    (),
    "The error was raised inside a library, which checks what it is given or what it computes.",
    "The library only noticed the value. Start from the data or the model that your code handed to it.",
    _CAUSES,
    ("Editing the check out of the library: the run goes on with NaN.", LOWER_RATE),
    """
    from scipy.optimize import brentq

    brentq(lambda x: float("nan"), 0, 1)
    """,
)

PRINTED = Message(
    "printed-tensor",
    "tensor([[nan, nan, ...",
    "any",
    (("nan [[", r"(?:tensor|array)\(\s?\[\[+\s*nan,?\s+nan"),),
    "A tensor was printed that starts with NaN. If it is a model's output and every value is NaN, the weights "
    "usually are too. If only some rows are, look at those samples.",
    "The print marks where someone chose to look. NaN weights come from the update before it.",
    dict.fromkeys(("divergence", "bad-input", "singular-gradient", "log-of-zero", "overflow", "fully-masked"), ""),
    (NAN_TO_NUM,),
    """
    import torch

    print(torch.zeros(2, 2) / 0)
    """,
    generality=3,
)

PRINTED_NUMBER = Message(
    "printed-number",
    "tensor(nan, ...",
    "PyTorch",
    (("nan tensor(", r"tensor\(\[?\s*nan\b"),),
    "A value was printed that is NaN, as a loss often is. Its grad_fn names the last operation that made it.",
    "The print marks where someone chose to look. That last operation may only have passed the NaN on.",
    _CAUSES,
    (NAN_TO_NUM,),
    """
    import torch

    print(torch.zeros((), requires_grad=True) / 0)
    """,
    hints=(Hint(r"divbackward", "divide-by-zero", firm=False),),
    generality=3,
)

MESSAGES = (PRINTED, PRINTED_NUMBER, OWN_CHECK, LIBRARY_CHECK)

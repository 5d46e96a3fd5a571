"""Keeps secrets out of whatever is stored, printed or sent, and the data's values out of what goes to a tracker.

A secret is known by its place or its form: the password and the query of a URL, the value of an option such as
`--hf-token`, or the prefix that a well-known service gives its keys. One that has none of these is not found.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from whynan.model.finding import Alert, Finding, Report

MASK = "***"

_URL = r"""://[^\s"'`<>]+"""
_KEY = (
    r"(?<![\w-])(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30,}"  # Hugging Face and GitHub
    r"|(?:github_pat_|glpat-|sk-|xox[abp]-)[\w-]{20,}"  # GitHub, GitLab, OpenAI and its like, and Slack
    r"|A[KS]IA[A-Z0-9]{16})"  # AWS
)
_URL_OR_KEY = re.compile(f"{_URL}|{_KEY}")
_LOGIN = re.compile(r"(?<=://)([^/?#:@]*:[^/?#]*|[^/?#]{16,})(?=@)")  # a long name with no password is a token
_PARAMETER = re.compile(r"(?<=[?&#;])([\w.%-]+)=(?!{)([^&#;]+)")  # a field of an f-string is no secret
_SHORTEST_SIGNATURE = 8  # so `?page=2` and `?download=true` stay

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|pwd|passphrase|credentials?|auth(orization)?|signature|webhook(.url)?|key(.id)?)$", re.I
)
_ORDINARY_NAME = re.compile(r"(pad|eos|bos|unk|mask|cls|sep|per|label|text|image|input|target|sort).(token|key)$", re.I)
# Inside one word: the script of `sh -c`, a JSON text, or a header.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>(?P<option>-)?[\w.-]+)(?(option)(?:=|\s+(?!-))|["']?(?:=|:\s*))(?:(?:Bearer|Basic)\s+)?"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s"']+))"""
)

T = TypeVar("T")


def mask(text: str) -> str:
    """Put stars in the place of each secret. There is one for each character, so columns of source stay in place."""
    return _URL_OR_KEY.sub(_mask_match, text)


def _mask_match(found: re.Match[str]) -> str:
    if not found[0].startswith("://"):
        return _stars(found[0])
    return _PARAMETER.sub(_mask_parameter, _LOGIN.sub(lambda login: _stars(login[0]), found[0]))


def _mask_parameter(found: re.Match[str]) -> str:
    name, value = found.groups()
    return f"{name}={_stars(value)}" if len(value) >= _SHORTEST_SIGNATURE or _names_a_secret(name) else found[0]


def _stars(secret: str) -> str:
    return MASK.ljust(len(secret), "*")


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _ORDINARY_NAME.search(name)


def unmask(text: str, original: str) -> str:
    """Put back the secrets that `original` holds. Two that look alike once they are masked both stay masked."""
    secrets = set(_URL_OR_KEY.findall(original))
    for form, same in itertools.groupby(sorted(secrets, key=mask, reverse=True), key=mask):
        secret, *others = same
        if not others:
            text = text.replace(form, secret)
    return text


def mask_command(words: Sequence[str]) -> list[str]:
    """Mask the secrets of a command line, as in `--hf-token X`, `--api-key=X` and `env WANDB_API_KEY=X`."""
    return [_mask_word(word, before) for before, word in itertools.pairwise(["", *words])]


def _mask_word(word: str, before: str) -> str:
    if re.fullmatch(r"-[\w.-]+", before) and _names_a_secret(before) and not word.startswith("--"):
        return MASK
    name, equals, _ = word.partition("=")
    if equals and re.fullmatch(r"\+*[\w.-]+", name) and _names_a_secret(name):
        return f"{name}={MASK}"
    for found in reversed(list(_ASSIGNMENT.finditer(word))):
        if _names_a_secret(found["name"]):
            word = word[: found.start("value")] + MASK + word[found.end("value") :]
    return mask(word)


def masked(item: T) -> T:
    """A copy of a report, or of any part of one, with every text in it masked."""
    result: Any = item
    if type(item) is str:
        result = mask(result)
    elif type(item) in (list, tuple):
        result = type(result)(map(masked, result))
    elif isinstance(item, dict):
        result = {key: masked(value) for key, value in item.items()}
    elif dataclasses.is_dataclass(item):
        result = copy.copy(item)
        vars(result).update(masked(vars(item)))  # some are frozen
        if isinstance(item, Report):
            result.command = mask_command(item.command)
    return result


# The fields that say where and when. Any other may quote the data, and so may one that is added later.
_OF_A_FINDING = (
    "phase step rank op location library module framework samples path trend state action count received_by weights "
    "counters level provisional outcome"
)


def for_tracker(item: Finding | Alert) -> Finding | Alert:
    """A copy that may leave the machine. It gives the position of the data at fault, and none of its values."""
    records = [dataclasses.replace(record, id=None, file=None) for record in item.records]
    if isinstance(item, Alert):
        return masked(dataclasses.replace(item, records=records, notes=[]))
    # The finding's own title may hold an operand, as in "log(-999)".
    title = f"{item.op or 'a non-finite value'} {item.outcome or 'was met'}"
    kept = {name: getattr(item, name) for name in _OF_A_FINDING.split()}
    return masked(Finding(item.cause, title, records=records, **kept))

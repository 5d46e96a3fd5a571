"""Changes to a keyword of a library's call, such as a layer's epsilon or CTC's `zero_infinity`."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from whynan.fixes import sizes
from whynan.fixes.failing import FailingStep, PatchSite
from whynan.fixes.parts import Candidate, Elsewhere
from whynan.fixes.spelling import literal
from whynan.fixes.writing import with_keyword
from whynan.ops.vocabulary import names
from whynan.source import is_user_file

_MODULES = {
    name: name.replace("_", "") for name in names("ctc_loss normalize layer_norm batch_norm group_norm rms_norm")
}


def constructors(failing: FailingStep, wanted: Callable[[str], bool]) -> list[PatchSite]:
    """The calls of an imported name that `wanted` accepts, in the files that the step ran."""
    places = {op.location.file: op.location for op in failing.trace.ops if op.location}
    scripts = filter(None, map(failing.script, places.values()))
    calls = [PatchSite(failing, s, node) for s in scripts for node in s.nodes if isinstance(node, ast.Call)]
    return [site for site in calls if site.library and wanted(site.name)]


def passing(site: PatchSite, keyword: str, value: str) -> Elsewhere | None:
    """The part that passes `keyword=value` in a call. None if the callee is not known to take it."""
    if not isinstance(site.node, ast.Call) or not _accepts(site, site.node, keyword):
        return None
    edit = with_keyword(site.script, site.node, keyword, value)
    return edit and Elsewhere(site.script, [edit])


def _accepts(site: PatchSite, call: ast.Call, keyword: str) -> bool:
    """Whether the callee has this parameter, and the call has not filled it by position.

    The call is not made again in a trial, so nothing else would find that out.
    """
    root, dot, rest = ast.unparse(call.func).partition(".")
    callee = _from_a_library(site.script.imports.get(root, "") + dot + rest)
    try:
        inspect.signature(callee).bind_partial(*call.args, **{keyword: None})
    except (TypeError, ValueError):
        return False
    return not any(isinstance(argument, ast.Starred) for argument in call.args)


def _from_a_library(name: str) -> Any:
    """What a dotted name stands for, in a package that is imported already.

    None if the way there leads through anything of the user's, as reading its attributes could run their code.
    """
    package, *path = name.split(".")
    thing = sys.modules.get(package)
    for attribute in path:
        thing = None if _is_the_users(thing) else getattr(thing, attribute, None)
    return None if _is_the_users(thing) else thing


def _is_the_users(thing: object) -> bool:
    """Whether a module, or the class of any other thing, is defined in the user's code."""
    module = thing if type(thing) is ModuleType else sys.modules.get(type(thing).__module__)
    file = inspect.getattr_static(module, "__file__", None)
    return module is sys.modules["__main__"] or (isinstance(file, str) and is_user_file(file))


def call_keyword(site: PatchSite) -> Iterator[Candidate]:
    """Give a normalisation its `eps`, or CTC its `zero_infinity`.

    A PyTorch function takes the keyword itself, and its module takes it in the constructor.
    """
    failing = site.failing
    ops = [op for run in site.runs for op in run.ops if op.name in _MODULES]
    if not ops or not failing.backend.repeats_calls:
        return
    name, eps = ops[0].name, max(sizes.floor(failing.dtype), 1e-12 if ops[0].name == "normalize" else 1e-5)
    sites = [site] if site.name == name else constructors(failing, lambda made: made.startswith(_MODULES[name]))
    keyword, value, text = ("zero_infinity", True, "True") if name == "ctc_loss" else ("eps", eps, literal(eps))
    if len(sites) == 1 and (part := passing(sites[0], keyword, text)):
        part.keywords = {op: {keyword: value} for op in ops if op.name == name}
        if name == "ctc_loss":
            caveat = "such samples then teach the model nothing, and nothing says so"
            yield Candidate("Count a target that cannot be aligned as 0", [part], caveat)
        else:
            yield Candidate(f"Give {name} an epsilon of {text}", [part])

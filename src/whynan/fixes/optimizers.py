"""Give an optimizer the parameters that the step really trains."""

from __future__ import annotations

import ast
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from whynan.fixes.failing import PatchSite
from whynan.fixes.script import Edit, EditableFile
from whynan.source import main_file


def rebuilt(site: PatchSite) -> Iterator[tuple[str, list[Edit], object]]:
    """Each way to change the optimizer's constructor, with the model whose parameters it would then be given."""
    script, call = site.script, site.node
    given = call.args[0] if isinstance(call, ast.Call) and call.args else None
    if not (isinstance(given, ast.Call) and isinstance(given.func, ast.Attribute) and given.func.attr == "parameters"):
        return
    owner, variables, statement = given.func.value, live_variables(script), script.statement(call)
    block = script.block(statement)
    earlier, later = block[: block.index(statement)], block[block.index(statement) + 1 :]
    if last := _last_to_set(later, owner):
        if not _is_read(statement, later[: later.index(last) + 1]) and script.owns_its_lines(statement):
            title = f"Make the optimizer after line {last.lineno}, which replaces its parameters"
            yield title, script.moving(statement, after=last), _looked_up(owner, variables)
        return
    called = (node.func for node in site.failing.binding(script).nodes() if isinstance(node, ast.Call))
    models = {ast.unparse(model): model for model in called if _last_to_set(earlier, model)}
    trained = {name: _looked_up(model, variables) for name, model in models.items() if name != ast.unparse(owner)}
    trained = {name: model for name, model in trained.items() if _has_gradients(model)}
    if len(trained) == 1:  # of several, such as a generator and its critic, only the author knows which was meant
        ((name, model),) = trained.items()
        yield f"Give the optimizer the parameters of `{name}`", [Edit(*script.span(owner), name)], model


def live_variables(script: EditableFile) -> dict[str, Any]:
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename == script.path]
    main = vars(sys.modules["__main__"]) if main_file() == script.path else {}
    return {
        name: thing for frame in frames[::-1] for name, thing in (frame.f_globals | dict(frame.f_locals)).items()
    } or main


def _last_to_set(statements: list[ast.stmt], model: ast.expr) -> ast.stmt | None:
    """The last assignment to the model, to a part of it, or to what it is a part of."""
    name = ast.unparse(model)

    def overlaps(target: ast.expr) -> bool:
        shorter, longer = sorted((name, ast.unparse(target)), key=len)
        return longer == shorter or longer.startswith((f"{shorter}.", f"{shorter}["))

    assignments = (statement for statement in reversed(statements) if isinstance(statement, ast.Assign))
    return next((statement for statement in assignments if any(map(overlaps, statement.targets))), None)


def _is_read(made: ast.stmt, statements: list[ast.stmt]) -> bool:
    names = {ast.unparse(target) for target in getattr(made, "targets", ())}
    nodes = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.expr))
    return not isinstance(made, ast.Assign) or any(ast.unparse(node) in names for node in nodes)


def _looked_up(node: ast.expr, variables: dict[str, Any]) -> Any:
    """What a chain of names, attributes and literal keys holds now."""
    try:
        if isinstance(node, ast.Attribute):
            return getattr(_looked_up(node.value, variables), node.attr)
        if isinstance(node, ast.Subscript):
            return _looked_up(node.value, variables)[ast.literal_eval(node.slice)]
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return variables.get(node.id) if isinstance(node, ast.Name) else None


def _has_gradients(model: Any) -> bool:
    return callable(getattr(model, "parameters", None)) and any(w.grad is not None for w in model.parameters())

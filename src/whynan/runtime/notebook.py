"""`%load_ext whynan` and `%%whynan`: watch one cell, and show its findings under it."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import sys
from typing import Any

from whynan.model.errors import InputError
from whynan.model.finding import Finding, Location, NonFiniteError
from whynan.model.options import POLICIES, Options
from whynan.reports.live import LivePrinter
from whynan.runtime import settings
from whynan.runtime.api import watched
from whynan.runtime.session import Session


def load_ipython_extension(shell: Any) -> None:
    from IPython.core.magic import no_var_expand

    @no_var_expand
    def whynan(line: str, cell: str) -> object:
        """Watch this cell for NaN and Inf. Options: --on-nan POLICY, --max-failures N."""
        __tracebackhide__ = True
        return _watch_cell(shell, _options(line), cell)

    shell.register_magic_function(whynan, "cell")


def _options(line: str) -> Options:
    from IPython.core.error import UsageError
    from IPython.core.magic_arguments import MagicArgumentParser

    parser: argparse.ArgumentParser = MagicArgumentParser(prog="%%whynan")
    parser.add_argument("--on-nan", choices=POLICIES)
    parser.add_argument("--max-failures", type=int)
    arguments = parser.parse_args(line.partition("#")[0].split())
    try:
        return settings.options(**vars(arguments))
    except InputError as error:
        raise UsageError(str(error)) from None


def _watch_cell(shell: Any, options: Options, cell: str) -> object:
    from IPython.core.error import UsageError

    __tracebackhide__ = True  # IPython leaves such frames out of the user's traceback
    body, result = _compile(shell, cell)
    output = LivePrinter(sys.stderr, _display)
    session = Session(options, lambda report: output.update(_in_cells(report, shell)), exits=False)
    try:
        with watched(session):
            exec(body, shell.user_global_ns, shell.user_ns)
            return eval(result, shell.user_global_ns, shell.user_ns) if result else None
    except NonFiniteError as error:
        # It must still end the cell, and "Run All", but the finding above it says more than a traceback would.
        line = f"NonFiniteError: {NonFiniteError(_in_cells(error.finding, shell))}"
        error._render_traceback_ = lambda: [line]  # type: ignore[attr-defined]
        raise
    except InputError as error:
        raise UsageError(str(error)) from None
    finally:
        output.close(_in_cells(session.report, shell))
        if not session.report.watched and sys.exc_info()[0] is None:
            output.say("nothing was watched, because no supported framework did work in this cell")


def _compile(shell: Any, cell: str) -> tuple[Any, Any]:
    """The cell's statements, and its last expression if that is to be shown."""
    __tracebackhide__ = True
    # IPython drops the magic's line and leading blank lines. Put them back, so that line numbers match the editor's.
    source = "\n" * (1 + cell[: len(cell) - len(cell.lstrip())].count("\n")) + shell.transform_cell(cell)
    history = shell.history_manager.input_hist_raw
    filename = shell.compile.cache(source, len(history) - 1 if history else 0, raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
    result = None
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not source.rstrip().endswith(";"):
        result = shell.compile(ast.Expression(tree.body.pop().value), filename, "eval")
    return shell.compile(tree, filename, "exec"), result


def _display(finding: Finding) -> None:
    from IPython.display import display

    from whynan.reports.html import render_inline
    from whynan.reports.terminal import as_text

    display({"text/html": render_inline(finding), "text/plain": as_text(finding)}, raw=True)


def _in_cells(item: Any, shell: Any) -> Any:
    """A copy in which each cell goes by its number, and not by the kernel's made-up file name."""
    if isinstance(item, Location):
        from whynan.source import absolute_path

        name = shell.compile.format_code_name(item.file) or shell.compile.format_code_name(absolute_path(item))
        return dataclasses.replace(item, file=" ".join(name)) if name else item
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return dataclasses.replace(item, **{name: _in_cells(value, shell) for name, value in vars(item).items()})
    return [_in_cells(value, shell) for value in item] if isinstance(item, list) else item

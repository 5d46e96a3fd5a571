"""From a location to its node, and parsing that the program cannot notice."""

import ast
import warnings

import pytest

from whynan import source
from whynan.source import syntax

TEXT = "größe = log(p) + 1\nloss = (errors\n    .square()\n    .mean())\nfor x in y:\n    total += x\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "train.py").write_text(TEXT, encoding="utf-8")
    return str(tmp_path / "train.py")


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ((1, None, 10, 1, 16), "log(p)"),  # the compiler's columns are bytes
        ((1, None, 10, 1, 20), "log(p) + 1"),
        ((3, None, 5, 3, 13), "errors.square()"),  # Python starts it at the method's name
        ((4, None, 5, 4, 11), "errors.square().mean()"),
        ((6, None, 4, 6, 14), "total += x"),
    ],
)
def test_a_location_leads_to_its_node(path, place, expected):
    location = source.span(path, *place)
    assert ast.unparse(syntax.file_of(location).node_at(location)) == expected


def test_a_line_that_has_changed_has_no_node(path):
    location = source.span(path, 1, None, 10, 1, 16)
    assert syntax.SourceFile(TEXT.replace("log", "exp")).node_at(location) is None
    assert syntax.SourceFile("log(").node_at(location) is None
    assert ast.unparse(syntax.expression_at(location)) == "log(p)"


def test_the_innermost_statement_covers_a_line(path):
    file = syntax.parsed(path)
    assert [type(file.statement_at(line)) for line in (3, 5, 6)] == [ast.Assign, ast.For, ast.AugAssign]
    assert file.statement_at(7) is None


def test_parsing_shows_no_warning_and_repeats_none_of_the_programs():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        for _ in range(2):
            warnings.warn("once for this line", stacklevel=1)
            assert syntax.parse(r'pattern = "\d"')
        assert warnings.filters == filters
    assert [str(warning.message) for warning in shown] == ["once for this line"]

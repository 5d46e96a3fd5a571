"""Load the programs in tests/cases, and hold a finding against their labels."""

import io
import tokenize
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.programs import ROOT, whynan_run

try:
    import tomllib
except ModuleNotFoundError:
    import tomli as tomllib


@dataclass
class Case:
    path: Path
    facts: dict
    code: str
    origins: set[int]

    @property
    def env(self):
        return self.facts.get("env", {})

    @property
    def cured(self):
        code = self.code
        for old, new in self.facts.get("fix", []):
            code = code.replace(old, new)
        return code


def load(path):
    marker = "//" if path.suffix == ".cpp" else "#"
    text = path.read_text(encoding="utf-8")
    header = text.split(f"{marker} /// case\n")[1].split(f"{marker} ///\n")[0]
    facts = tomllib.loads("\n".join(line[len(marker) :] for line in header.splitlines()))
    origins = {number for number, line in enumerate(text.splitlines(), 1) if f"{marker} ORIGIN" in line}
    if marker == "#":
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        cuts = dict(token.start for token in tokens if token.type == tokenize.COMMENT)
    else:
        cuts = {number: line.find("//") for number, line in enumerate(text.splitlines(), 1) if "//" in line}
    code = "".join(line[: cuts.get(number)].rstrip() + "\n" for number, line in enumerate(text.splitlines(), 1))
    return Case(path, facts, code, origins)


def all_cases(pattern="*"):
    return [load(path) for path in sorted((ROOT / "tests/cases").glob(pattern)) if path.suffix in (".py", ".cpp")]


def for_cases(pattern):
    """Parametrize a test's `case` over the files that match a glob."""
    return pytest.mark.parametrize("case", all_cases(pattern), ids=lambda case: case.path.stem)


def run_case(case, folder, *options):
    (folder / "train.py").write_text(case.code, encoding="utf-8")
    return whynan_run([*options, "train.py"], folder, case.env)


def assert_as_labelled(case, outcome):
    if not case.facts["cause"]:
        assert (outcome.status, outcome.report["findings"]) == (0, []), outcome.stderr
        assert outcome.report["watched"]
        return
    finding = outcome.finding
    assert outcome.status == 3
    assert finding["cause"] in case.facts["cause"], outcome.stderr
    for key in ("phase", "step", "rank"):
        assert finding[key] == case.facts.get(key, finding[key]), outcome.stderr
    if case.origins:
        assert Path(finding["location"]["file"]).stem == "train", outcome.stderr
        assert finding["location"]["line"] in case.origins, outcome.stderr

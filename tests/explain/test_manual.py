"""The generated pages are current, and their examples do what they say."""

import importlib.util
import json
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.programs import ROOT, execute
from whynan import causes
from whynan.explain.known import MESSAGES

# Runs each program as its own script, in one process so that each framework is imported once.
RUNNER = """
import contextlib, io, json, logging, runpy, sys, traceback
outputs = {}
for name in sys.argv[1:]:
    output = io.StringIO()
    handler = logging.StreamHandler(output)
    logging.getLogger("lightning.pytorch.callbacks").addHandler(handler)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            runpy.run_path(name, run_name="__main__")
        except Exception:
            traceback.print_exc()
    outputs[name] = output.getvalue()
json.dump(outputs, open("outputs.json", "w"))
"""
PROGRAMS = {message.kind: textwrap.dedent(message.example).lstrip() for message in MESSAGES}
CPP = PROGRAMS.pop("libtorch-assert")
EXAMPLES = {cause: re.findall(r"```python\n(.*?)```", causes.page(cause), re.DOTALL) for cause in causes.CAUSES}
PROGRAMS |= {cause: "print('cured')\n".join(blocks) for cause, blocks in EXAMPLES.items() if blocks}


@pytest.mark.parametrize(("name", "build"), [("causes.md", "causes_page"), ("errors.md", "errors_page")])
def test_the_page_is_current(name, build):
    page = runpy.run_path(str(ROOT / "docs" / "generate.py"))[build]()
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == page, "run: python docs/generate.py"


@pytest.fixture(scope="module")
def output_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name, program in PROGRAMS.items():
        (folder / f"{name}.py").write_text(program)
    command = [sys.executable, "-c", RUNNER, *(f"{name}.py" for name in PROGRAMS)]
    outcome = execute(command, folder, {"KERAS_BACKEND": "tensorflow"})
    assert outcome.status == 0, outcome.stderr
    outputs = json.loads((folder / "outputs.json").read_text())

    def output_of(name):
        if missing := re.search(r"ModuleNotFoundError: .*", outputs[f"{name}.py"]):
            pytest.skip(missing[0])
        return outputs[f"{name}.py"]

    return output_of


@pytest.mark.slow
@pytest.mark.parametrize("kind", [message.kind for message in MESSAGES if message.kind in PROGRAMS])
def test_the_library_really_gives_the_message(read, output_of, kind):
    output = output_of(kind)
    matches = [match for match in read(output.encode()).matches if not match.kind.startswith("loss-from")]
    assert [match.kind for match in matches] == [kind], output
    if "Traceback" in output:
        assert matches[0].location.file.endswith(f"{kind}.py"), output
        assert matches[0].location.source in PROGRAMS[kind]


@pytest.mark.slow
@pytest.mark.parametrize("cause", [cause for cause in causes.CAUSES if cause in PROGRAMS])
def test_the_example_fails_and_the_cure_cures(output_of, cause):
    broken, cured = output_of(cause).split("cured\n")
    assert re.search(r"\b(nan|inf|None)\b", broken)
    assert cured.startswith("tensor(") and not re.search(r"\b(nan|inf|None)\b", cured)


@pytest.mark.slow
def test_libtorch_really_gives_the_message(read, tmp_path):
    torch = importlib.util.find_spec("torch")
    if not torch or not shutil.which("g++"):
        pytest.skip("needs PyTorch and g++")
    home = Path(torch.origin).parent
    (tmp_path / "main.cpp").write_text(CPP)
    flags = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10"]
    subprocess.run(["g++", "-std=c++20", "main.cpp", *flags], cwd=tmp_path, check=True)
    (match,) = read(execute(["./a.out"], tmp_path).stderr).matches
    assert (match.kind, match.location.file, match.location.line) == ("libtorch-assert", "main.cpp", 6)

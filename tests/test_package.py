import shutil
import sys
import zipfile

import pytest

from support.programs import ROOT, execute, write_script


@pytest.mark.slow
def test_the_built_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    built = execute([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], tmp_path)
    assert built.status == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site-packages")
    sources = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [
        path for path in sources if not (tmp_path / "site-packages" / path.relative_to(ROOT / "src")).exists()
    ] == []

    shutil.copy(ROOT / "examples/numpy_logistic_regression.py", tmp_path / "example.py")
    write_script(tmp_path, "import whynan; print(whynan.__file__); import example", "train.py")
    env = {"PYTHONPATH": str(tmp_path / "site-packages")}
    assert str(tmp_path) in execute([sys.executable, "-m", "whynan", "run", "train.py"], tmp_path, env).stdout
    assert execute([sys.executable, "-m", "whynan", "run", "--strict", "example.py"], tmp_path, env).status == 3

"""`whynan check FILE` and `whynan check FOLDER`."""

import argparse
import json
import os
import pickle
import shutil
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from whynan.cli import main


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*files):
        result = CliRunner().invoke(main, ["check", "--json", "report.json", *files], catch_exceptions=False)
        result.report = json.loads((tmp_path / "report.json").read_text()) if result.exit_code != 2 else None
        return result

    return invoke


def reasons(result):
    return {hazard["title"].split("`")[1]: hazard["why"] for hazard in result.report["hazards"]}


def test_bad_tensors_are_named_and_deliberate_infinities_are_not(check):
    large = np.ones((5, 2**20), np.float16)
    large[4, 7] = np.inf
    mask, best = np.triu(np.full((3, 3), -np.inf), 1), np.array(np.inf)
    save_file({"large": large, "mask": mask, "best": best, "norm.running_var": np.array([1.0, -2.0])}, "a.safetensors")
    result = check("a.safetensors")
    assert result.exit_code == 3 and result.report["coverage"]["tensors"] == 4
    assert reasons(result) == {
        "large": "of its 5242880 values, 1 is infinite, the first at [4, 7].",
        "norm.running_var": "of its 2 values, 1 is negative, the first at [1]. Its square root is taken.",
    }


def test_a_sound_file_of_any_name_gives_0(check):
    save_file({"weight": np.ones(3), "steps": np.arange(3)}, "latest")
    result = check("latest")
    assert (result.exit_code, result.report["hazards"]) == (0, []) and "no hazard found in 1 tensor" in result.output


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("file", ["a.safetensors", "a.pt"])
def test_narrow_floats_are_read(check, dtype, file):
    torch = pytest.importorskip("torch")
    save = torch.save if file == "a.pt" else pytest.importorskip("safetensors.torch").save_file
    values = {"sound": [448.0, -448.0], "bad": [1.0, torch.nan]}
    save({name: torch.tensor(own).to(getattr(torch, dtype)) for name, own in values.items()}, file)
    assert reasons(check(file)) == {"bad": "of its 2 values, 1 is NaN, the first at [1]."}


def test_an_optimizers_state_and_epsilon_are_checked(check):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float16))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.Adam([weight])
    optimizer.step()
    optimizer.state[weight]["exp_avg_sq"][2] = torch.inf
    torch.save({"optimizer": optimizer.state_dict(), "epoch": 3}, "last.ckpt")
    result = check("last.ckpt")
    assert list(reasons(result)) == ["optimizer.state.0.exp_avg_sq"] and "1e-08, which is 0 in float16" in result.output


class _MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_is_run_from_the_file(check):
    torch = pytest.importorskip("torch")
    torch.save({"weight": torch.ones(2), "hook": _MakesAFolder()}, "a.pt")
    with zipfile.ZipFile("latest", "w") as archive:
        archive.writestr("__main__.py", "import os; os.mkdir('ran')")
    assert [check(file).exit_code for file in ("a.pt", "latest")] == [2, 2] and not os.path.exists("ran")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.safetensors", b"", "is damaged"),
        ("a.safetensors", b"\x40\0\0\0\0\0\0\0{}", "is damaged"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.pt", b"PK\x03\x04 and no more", "cut short"),
        ("a.pt", b"\x80\x02}.", "plain pickle"),
        ("a.h5", b"\x89HDF\r\n", "not a checkpoint that whynan reads"),
        ("a.pt", None, "cannot read a.pt"),
    ],
)
def test_an_unusable_file_is_refused(check, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = check(name)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "complex64"])
@pytest.mark.parametrize("file", ["a.safetensors", "a.pt"])
def test_rare_dtypes_are_read(check, dtype, file):
    torch = pytest.importorskip("torch")
    save = torch.save if file == "a.pt" else pytest.importorskip("safetensors.torch").save_file
    values = {"sound": [128.0, 0.5], "bad": [1.0, torch.nan]}
    tensors = {name: torch.tensor(own).to(getattr(torch, dtype)) for name, own in values.items()}
    save(tensors | {"packed": torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, file)
    result = check(file)
    assert reasons(result) == {"bad": "of its 2 values, 1 is NaN, the first at [1]."}
    assert result.report["coverage"]["gaps"] == []


def test_edges_that_rise_to_infinity_are_deliberate(check):
    save_file({"edges": np.array([-np.inf, 0.5, 2, np.inf]), "bias": np.array([2, 0.5, np.inf])}, "a.safetensors")
    assert list(reasons(check("a.safetensors"))) == ["bias"]


def test_other_objects_are_looked_into_and_never_built(check):
    torch = pytest.importorskip("torch")
    bad = torch.tensor([1.0, torch.nan])
    sound = {"w": torch.ones(2), "best": np.float64(1), "rng": np.random.get_state(), "path": Path("x")}
    torch.save(sound | {"args": argparse.Namespace(lr=1), "hook": _RemovesAFolder()}, "sound.pt")
    os.mkdir("kept")
    assert check("sound.pt").exit_code == 0 and os.path.isdir("kept")
    hidden = {"args": argparse.Namespace(mean=bad), "ema": defaultdict(list, w=bad.clone()), "array": bad.numpy()}
    torch.save(hidden, "bad.pt")
    assert list(reasons(check("bad.pt"))) == ["args.mean", "ema.w", "array"]


class _RemovesAFolder:
    def __reduce__(self):
        return shutil.rmtree, ("kept",)


def test_a_folder_is_read_and_not_run(check):
    os.mkdir("model")
    Path("model/__main__.py").write_text("import os; os.mkdir('ran')")
    assert check("model").exit_code == 2
    save_file({"bad": np.full(2, np.nan)}, "model/model.safetensors")
    assert list(reasons(check("model"))) == ["bad"] and not os.path.exists("ran")


def test_a_missing_shard_is_no_clean_bill(check):
    os.mkdir("model")
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    save_file({"a": np.ones(2)}, f"model/{shards['a']}")
    result = check("--html", "page.html", "model")
    assert result.exit_code == 2 and shards["b"] in result.output
    assert "no hazard" not in (result.output + Path("page.html").read_text()).lower()
    save_file({"b": np.ones(2)}, f"model/{shards['b']}")
    assert "no hazard found in 2 tensors" in check("model").output


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint(check):
    torch, distributed = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.checkpoint")
    state = {"a": torch.ones(2), "bad": torch.tensor([1.0, torch.nan]), "z": torch.ones(2), "step": 3}
    distributed.save(state, checkpoint_id="bad", no_dist=True)
    for path in ("bad", "bad/__0_0.distcp"):
        assert reasons(check(path)) == {"bad": "of its 2 values, 1 is NaN, the first at [1]."}
    distributed.save(state | {"bad": torch.ones(2)}, checkpoint_id="sound", no_dist=True)
    assert check("sound").exit_code == 0
    os.truncate("sound/__0_0.distcp", os.path.getsize("sound/__0_0.distcp") - 100)
    assert check("sound").exit_code == 2
    Path("sound/.metadata").write_bytes(pickle.dumps(_MakesAFolder()))
    assert check("sound").exit_code == 2 and not os.path.exists("ran")

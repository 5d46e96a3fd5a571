"""A checkpoint that follows a failed step must not replace the last good one."""

import json
import math
import os
import pickle
import re
import shutil

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import whynan
from support.jax_training import BAD_STEP, STEPS, STYLES, batches, blame, passed, start, update

OPTIMIZER = optax.sgd(0.01)


def log_loss(p, x):
    return jnp.log(x @ p["w"]).mean() + p["b"].sum()  # ORIGIN


def step(params, x):
    params, _, loss = update(log_loss, OPTIMIZER, params, OPTIMIZER.init(params), x)
    return params, loss


def last_good():
    return pytest.approx(np.asarray(STYLES["jit"](log_loss, batches()[:BAD_STEP], OPTIMIZER)["w"]))


def with_pickle():
    def save(params, path):
        with open(path, "wb") as file:
            pickle.dump(params, file)

    return save, lambda path: pickle.loads(path.read_bytes())["w"]


def with_numpy():
    return lambda params, path: np.savez(path, **params), lambda path: np.load(path)["w"]


def with_flax():
    def save(params, path):
        with open(path, "wb") as file:
            file.write(flax.serialization.to_bytes(params))

    return save, lambda path: flax.serialization.msgpack_restore(path.read_bytes())["w"]


def with_safetensors():
    library = pytest.importorskip("safetensors.flax")
    return lambda params, path: library.save_file(dict(params), path), lambda path: library.load_file(path)["w"]


def with_h5py():
    h5py = pytest.importorskip("h5py")

    def save(params, path):
        with h5py.File(path, "w") as file:
            file["w"] = np.asarray(params["w"])

    return save, lambda path: h5py.File(path)["w"][:]


def with_orbax():
    checkpointer = pytest.importorskip("orbax.checkpoint", exc_type=ImportError).StandardCheckpointer()

    def save(params, path):
        checkpointer.save(path, params, force=True)
        checkpointer.wait_until_finished()

    return save, lambda path: checkpointer.restore(path, start())["w"]


def train(step, save):
    params = start()
    for x in batches(0.0):
        params, _ = step(params, x)
        save(params)


@pytest.mark.parametrize("way", [with_pickle, with_numpy, with_flax, with_safetensors, with_h5py, with_orbax])
def test_the_run_stops_before_the_save(way, tmp_path):
    (save, load), path = way(), tmp_path / "last.npz"
    with blame("log-of-zero", "forward", BAD_STEP) as found:
        train(jax.jit(step), lambda params: save(params, path))
    assert np.asarray(load(path)) == last_good()
    assert found[0].state == "the update was undone; the weights are intact"


@pytest.mark.parametrize("styled", [step, jax.jit(step, donate_argnums=0)], ids=["eager", "donated"])
def test_in_other_styles_of_step(styled, tmp_path):
    with blame("log-of-zero", "forward", BAD_STEP):
        train(styled, lambda params: np.save(tmp_path / "last.npy", params["w"]))
    assert np.load(tmp_path / "last.npy") == last_good()


@pytest.mark.parametrize("read", [jax.device_get, lambda params: pickle.loads(pickle.dumps(params))])
def test_the_run_stops_before_the_weights_are_fetched(read):
    kept = []
    with blame("log-of-zero", "forward", BAD_STEP):
        train(jax.jit(step), lambda params: kept.append(read(params)))
    assert (len(kept), np.asarray(kept[-1]["w"])) == (BAD_STEP, last_good())


def test_a_save_on_the_way_out_gets_the_last_sound_weights(tmp_path):
    params, jitted = start(), jax.jit(step)
    with blame("log-of-zero", "forward", BAD_STEP):
        try:
            for x in batches(0.0):
                params, _ = jitted(params, x)
        finally:
            np.save(tmp_path / "last.npy", params["w"] + 0)
    assert np.load(tmp_path / "last.npy") == last_good()


def test_a_program_that_keeps_its_old_weights_may_save_them(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    params, jitted, saves = start(), jax.jit(step), 0
    with passed("note", "log-of-zero", "forward", BAD_STEP):
        for x in batches(0.0):
            new, loss = jitted(params, x)
            params = new if math.isfinite(loss) else params
            np.save(tmp_path / "last.npy", params["w"])
            saves += 1
    assert (saves, os.listdir(tmp_path)) == (STEPS, ["last.npy"])


def test_a_failed_trial_may_be_logged(tmp_path):
    jitted = jax.jit(step)
    with passed("note", "log-of-zero", "forward", BAD_STEP):
        for data in (batches(0.0), batches()):
            params = start()
            for x in data:
                params, loss = jitted(params, x)
                if not math.isfinite(loss):
                    break
            (tmp_path / "results.json").write_text(json.dumps(float(loss)))


def test_a_save_that_could_not_be_judged_is_named_and_its_file_is_kept(tmp_path):
    params, jitted = start(), jax.jit(step)
    with blame("log-of-zero", "forward", BAD_STEP) as found:
        for x in batches(0.0):
            new, _ = jitted(params, x)
            np.save(tmp_path / "last.npy", new["w"])
            params = new
    assert "last.npy` after the step" in found[0].state
    folder = re.search("contents are in (.*)", found[0].state)[1]
    assert np.load(os.path.join(folder, "last.npy")) == last_good()
    shutil.rmtree(folder)


def test_continue_lets_the_save_go_ahead(tmp_path):
    with whynan.watch("continue"):
        train(jax.jit(step), lambda params: np.save(tmp_path / "last.npy", params["w"]))
    assert np.isnan(np.load(tmp_path / "last.npy")).all()

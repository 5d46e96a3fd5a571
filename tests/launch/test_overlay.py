"""A program that whynan only tries out sees its own writes, and leaves the folder as it was."""

import os
import sys
import textwrap

import pytest

from support.programs import WHYNAN, execute, write_script

pytestmark = pytest.mark.slow

BEFORE = {"model.pt": "real", "log.txt": "old\n", "out/best.bin": "best", "out/deep/er.txt": "deep", "gone.txt": "x"}


def contents(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {
        str(path.relative_to(folder)): path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths
    }


def assert_tried_out(tmp_path, code, prepare=""):
    """It prints the same under `whynan check` as it does when it really runs, and changes nothing."""
    outputs = []
    for name, command in (("plain", [sys.executable]), ("checked", [WHYNAN, "check"])):
        folder = tmp_path / name
        for path, text in BEFORE.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        (folder / "link.txt").symlink_to("log.txt")
        if prepare:
            assert execute([sys.executable, "-c", textwrap.dedent(prepare)], folder).status == 0
        script = write_script(folder, code)
        before = contents(folder)
        outputs.append(execute([*command, script], folder))
        assert (contents(folder) == before) == (name == "checked"), outputs[-1].stderr
    assert outputs[0].status == 0, outputs[0].stderr
    assert outputs[1].stdout == outputs[0].stdout != "", outputs[1].stderr


def test_pythons_own_file_calls(tmp_path):
    code = """
        import multiprocessing, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile
        with open("link.txt", "a") as file:
            file.write("new\\n")
        print(open("log.txt").read())
        pathlib.Path("model.pt.tmp").write_text("step 0")
        os.replace("model.pt.tmp", "model.pt")
        print(pathlib.Path("model.pt").read_text(), os.path.getsize("model.pt"), os.path.exists("model.pt.tmp"))
        os.remove("gone.txt")
        print(os.path.exists("gone.txt"))
        shutil.copy("out/best.bin", "out/deep/er.txt")
        os.rename("out/deep", "moved")
        print(open("moved/er.txt").read(), os.path.exists("out/deep"))
        shutil.rmtree("out")
        os.makedirs("out/checkpoint-1")
        os.write(os.open("out/best.bin", os.O_WRONLY | os.O_CREAT | os.O_EXCL), b"worse")
        print(sorted(os.listdir("out")), open("out/best.bin").read())
        os.makedirs("runs/first")
        os.removedirs("runs/first")
        with sqlite3.connect("new.db") as database:
            database.execute("create table losses (value)")
        subprocess.run([sys.executable, "-c", "open('log.txt', 'w').write('child')"], check=True)
        print(open("log.txt").read())
        for call in (lambda: open("log.txt", "x"), lambda: os.rmdir("."), lambda: os.remove("gone.txt")):
            try:
                call()
            except OSError as error:
                print(type(error).__name__)
        with tempfile.TemporaryDirectory() as scratch:
            open(os.path.join(scratch, "file"), "w").close()
        print(os.path.exists(scratch))
    """
    assert_tried_out(tmp_path, code)


def test_the_savers_of_pytorch_and_its_formats(tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("h5py")
    code = """
        import h5py, numpy as np, safetensors.torch, torch
        torch.save({"w": torch.ones(2)}, "model.pt")
        torch.save({"w": torch.ones(2)}, f="new.pt")
        print(torch.load("model.pt"), torch.load("model.pt", mmap=True))
        safetensors.torch.save_file({"w": torch.ones(2)}, "out/best.bin")
        torch.jit.script(torch.nn.Linear(1, 1)).save("gone.txt")
        np.save("array.npy", np.zeros(3))
        np.load("mapped.npy", mmap_mode="r+")[0] = 7
        print(np.load("mapped.npy"))
        with h5py.File("features.h5", "w") as file:
            file["x"] = [1, 2]
        print(h5py.File("features.h5")["x"][:])
    """
    prepare = "import h5py, numpy; numpy.save('mapped.npy', [1.0]); h5py.File('features.h5', 'w')['real'] = [9]"
    assert_tried_out(tmp_path, code, prepare)


def test_the_savers_of_tensorflow_and_keras(tmp_path):
    pytest.importorskip("tensorflow")
    code = """
        import keras, tensorflow as tf
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), "checkpoints", max_to_keep=1)
        manager.save(1), manager.save(2)
        model.save("out/model.keras"), model.save_weights("out/model.weights.h5")
        tf.saved_model.save(tf.Module(), "out")
        with tf.summary.create_file_writer("board").as_default():
            tf.summary.scalar("loss", 1, 0)
        with tf.io.gfile.GFile("log.txt", "w") as file:
            file.write("new")
        tf.io.gfile.rmtree("out/deep")
        print(open("log.txt").read(), tf.io.gfile.exists("out/deep"))
    """
    prepare = """
        import tensorflow as tf
        tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(1.0)), "checkpoints", 1).save(1)
        open("out/model.weights.h5", "w").write("real")
    """
    assert_tried_out(tmp_path, code, prepare)


def test_no_tracker_starts_a_run(tmp_path):
    pytest.importorskip("wandb")
    code = "import wandb\nprint(wandb.init(mode='offline').settings.mode)"
    before = set(os.listdir(tmp_path)) | {write_script(tmp_path, code)}
    assert execute([WHYNAN, "check", "train.py"], tmp_path).stdout == "disabled\n"
    assert set(os.listdir(tmp_path)) == before

"""Two `jax.distributed` processes on loopback. Each replays alone, and the report names the one at fault."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest

PROGRAM = """
import subprocess, sys
style, port, *rank = sys.argv[1:]
if not rank:
    workers = [subprocess.Popen([sys.executable, *sys.argv, rank]) for rank in "01"]
    sys.exit(max(worker.wait() for worker in workers))

import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank, address = int(rank[0]), f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))

def loss(w, x):
    x = x / jnp.abs(x).sum(-1, keepdims=True)  # ORIGIN
    return jnp.mean(jnp.tanh(x @ w) ** 2)  # USE

def descend(w, x):
    gradient = jax.grad(loss)(w, x)
    return w - 0.1 * (jax.lax.pmean(gradient, "data") if style == "pmap" else gradient)

w = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
if style == "pmap":
    step, w = jax.pmap(descend, "data"), np.stack([w, w])
else:
    step = jax.jit(descend, donate_argnums=0 if style == "sharded" else ())
    w = jax.device_put(w, rows if style == "sharded" else NamedSharding(rows.mesh, P()))
centre = jax.jit(lambda x: x - x.mean(0))  # CENTRE
for number in range(4):
    x = np.random.default_rng([number, rank]).normal(size=(6, 4)).astype(np.float32)
    if (number, rank) == (2, 1):
        x[4] = np.nan if style == "received" else 0.0
    x = x.reshape(2, 3, 4) if style == "pmap" else jax.make_array_from_process_local_data(rows, x)
    w = step(w, centre(x) if style == "received" else x)
    if rank == 0:
        open("log.bin", "wb").close()  # whynan catches up here, in this process alone
np.save(f"w{rank}.npy", w.addressable_data(0))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    (tmp_path / "train.py").write_text(PROGRAM)

    def run(style, *options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        command = [sys.executable, "-m", "whynan", "run", "--json", "report.json", *options, "train.py", style, port]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100, check=False)
        print(ended.stderr)
        (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
        marker = PROGRAM.splitlines()[finding["location"]["line"] - 1].rpartition("# ")[2]
        return finding, (ended.returncode, finding["cause"], marker, finding["step"], finding["rank"])

    return run


@pytest.mark.parametrize("style", ["replicated", "sharded", "pmap"])
def test_the_process_and_the_line_are_named_and_only_whole_state_is_saved(style, run, tmp_path):
    finding, outcome = run(style)
    assert (outcome, finding["received_by"]) == ((3, "divide-by-zero", "ORIGIN", 2, 1), [0])
    assert finding["weights"] == ("spoiled" if style == "pmap" else "restored")  # its results are new arrays
    assert style == "pmap" or finding["samples"] == [4]
    if style == "replicated":
        assert np.isfinite(np.load(tmp_path / finding["saved_state"])["w"]).all()
    else:
        assert not list(tmp_path.rglob("*.npz"))


def test_a_nan_that_was_received_is_not_bad_input(run):
    assert run("received")[1] == (3, "bad-input", "CENTRE", 2, 1)


def test_every_process_skips_the_step(run, tmp_path):
    assert run("sharded", "--on-nan", "skip")[1] == (0, "divide-by-zero", "ORIGIN", 2, 1)
    assert all(np.isfinite(np.load(tmp_path / f"w{rank}.npy")).all() for rank in range(2))

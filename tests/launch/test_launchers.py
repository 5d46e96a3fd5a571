"""Whole jobs under `whynan run`, started in each of the usual ways."""

import json
import socket
import sys

import pytest

from support.programs import WHYNAN, execute, whynan_run, write_script

pytestmark = pytest.mark.slow

TRAINING = """
import datetime, hashlib, os, sys, time
import torch
import torch.distributed as dist
from torch import nn

def train(bad_steps, before_update=lambda step, loss: None):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(12):
        counts = torch.rand(16, 4) + 1
        if bad_steps.get(step) == rank:
            counts[5, 2] = 0
        loss = model(counts.log()).square().mean()
        loss.backward()
        before_update(step, loss)
        optimizer.step()
        optimizer.zero_grad()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    finite = all(value.isfinite().all() for value in model.state_dict().values())
    os.write(1, f"{finite} {hashlib.sha1(weights.numpy()).hexdigest()}\\n".encode())
    dist.destroy_process_group()
    time.sleep(0.5)  # Gloo's threads need the GIL to free their last tensors, and abort if Python exits first
"""


def job(folder, ending):
    return write_script(folder, TRAINING + ending)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *script):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["--", sys.executable, "-m", "torch.distributed.run", *address, f"--nproc-per-node={ranks}", *script]


def origin(finding):
    return finding["cause"], finding["step"], finding["rank"], finding["received_by"]


def test_four_ranks_skip_each_others_bad_batches_and_end_with_the_same_finite_weights(tmp_path):
    script = job(tmp_path, "dist.init_process_group('gloo')\ntrain({2: 3, 5: 0, 6: 1, 9: 2})")
    outcome = whynan_run(["--on-nan", "skip", "--capsule", "capsule", *torchrun(4, script)], tmp_path)

    lines = outcome.stdout.splitlines()
    assert (outcome.status, len(lines), len(set(lines))) == (0, 4, 1), outcome.stderr
    assert lines[0].startswith("True")
    assert (outcome.report["steps"], outcome.report["actions"], outcome.report["warnings"]) == (8, {"skip": 4}, [])
    (finding,) = outcome.report["findings"]
    assert (*origin(finding), finding["count"]) == ("log-of-zero", 2, 3, [0, 1, 2], 4)
    assert "it was born on ranks 0, 1, 2, 3." in finding["notes"]
    assert outcome.stderr.count("[log-of-zero]") == 1

    execute([WHYNAN, "replay", "capsule", "--json", "again.json"], tmp_path)
    again = json.loads((tmp_path / "again.json").read_text())["findings"][0]
    assert (again["rank"], again["why"]) == (3, finding["why"])


def test_an_assert_in_a_spawned_worker_is_explained(tmp_path):
    ending = """
def worker(rank):
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
    def check(step, loss):
        assert loss.isfinite()
        dist.barrier()
    train({4: 1}, check)

if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, nprocs=2)
"""
    outcome = whynan_run([job(tmp_path, ending)], tmp_path)
    assert outcome.status == 3, outcome.stderr
    assert origin(outcome.finding)[:3] == ("log-of-zero", 4, 1)


def test_a_rank_that_dies_hangs_no_one_and_the_finding_survives(tmp_path):
    ending = """
def worker(rank):
    store, timeout = "file://" + os.path.abspath("store"), datetime.timedelta(seconds=20)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    train({4: 1}, lambda step, loss: (step, rank) == (4, 0) and os._exit(9))

torch.optim.SGD([torch.zeros(1)])  # so that the workers share its imports
workers = [torch.multiprocessing.get_context("fork").Process(target=worker, args=(rank,)) for rank in range(2)]
[process.start() for process in workers]
[process.join() for process in workers]
print([process.exitcode for process in workers])
"""
    outcome = whynan_run(["--on-nan", "skip", job(tmp_path, ending)], tmp_path)
    assert outcome.stdout == "[9, 1]\n" and "Connection" in outcome.stderr  # its own next collective ends it
    assert origin(outcome.finding) == ("log-of-zero", 4, 1, [])
    assert "no word came from 1 of 2 ranks in step 4" in outcome.stderr


def test_a_rank_that_is_killed_in_its_diagnosis_leaves_the_step_and_a_restart_that_succeeds_gives_status_0(tmp_path):
    ending = """
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store = dist.FileStore(f"store{attempt}", 2)
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
if (attempt, dist.get_rank()) == (0, 1):
    from whynan.runtime import pipeline
    pipeline.examine = lambda *args, **kwargs: os.kill(os.getpid(), 9)
train([{3: 1}, {5: 0}, {}][attempt])
"""
    outcome = whynan_run(torchrun(2, "--max-restarts=2", job(tmp_path, ending)), tmp_path)
    assert (outcome.status, outcome.report["attempt"], outcome.report["stopped"]) == (0, 2, False), outcome.stderr
    later, killed = outcome.report["findings"]
    assert (later["attempt"], *origin(later)) == (1, "log-of-zero", 5, 0, [1])
    assert (killed["attempt"], killed["step"], killed["rank"], killed["title"]) == (0, 3, 1, "the loss is not finite")


def test_each_machine_runs_a_shell_script_and_their_reports_merge(tmp_path):
    job(tmp_path, "dist.init_process_group('gloo')\ntrain({3: 1})")
    write_script(tmp_path, f"export RANK=$1 WORLD_SIZE=2\n{sys.executable} train.py", "node.sh")
    nodes = " ".join(f"{WHYNAN} run --json {rank}.json -- sh node.sh {rank} &" for rank in (0, 1))
    execute(["sh", "-c", f"{nodes} wait"], tmp_path, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())})

    shown = execute([WHYNAN, "report", "0.json", "1.json", "--json", "all.json"], tmp_path).stdout
    assert "in step 3 on rank 1" in shown
    assert "rank 0 received it" in shown
    for name in ("0", "1", "all"):
        report = json.loads((tmp_path / f"{name}.json").read_text())
        assert [(*origin(finding), finding["count"]) for finding in report["findings"]] == [
            ("log-of-zero", 3, 1, [0], 1)
        ]


def test_accelerate_launch_watches_every_worker(tmp_path):
    code = """
        import torch
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        spreads = torch.ones(32, 1)
        spreads[22] = -1
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(32, 4), spreads), batch_size=2)
        model = torch.nn.Linear(4, 1)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
        for x, spread in loader:
            with accelerator.accumulate(model):
                loss = (model(x) * spread.sqrt()).square().mean()
                accelerator.gather(loss.detach()).mean().item()
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
    """
    # On the CPU, only its multi-GPU path starts several workers without MPI.
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    launch = [sys.executable, "-m", "accelerate.commands.launch", *options, write_script(tmp_path, code)]
    outcome = whynan_run(["--", *launch], tmp_path)
    assert outcome.status == 3, outcome.stderr
    assert list(map(origin, outcome.report["findings"])) == [("out-of-domain", 2, 1, [0])]

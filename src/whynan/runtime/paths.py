"""`{job}` and `{rank}` in an output's path, so that the tasks and restarts of a job do not overwrite each other."""

from __future__ import annotations

import os
import time

_JOB = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")  # under `mpirun`, SLURM counts nodes
_STARTED = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def fill_in(path: str) -> str:
    job = _first_set(_JOB) or _STARTED
    if (index := os.environ.get("LSB_JOBINDEX", "0")) != "0":  # the jobs of an LSF array share one id
        job += f"-{index}"
    restarts = os.environ.get("SLURM_RESTART_COUNT", "0")  # a job that is queued again keeps its id
    if restarts != "0":
        job += f"-restart{restarts}"
    return path.replace("{job}", job).replace("{rank}", _first_set(_RANK) or "0")


def _first_set(names: tuple[str, ...]) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)

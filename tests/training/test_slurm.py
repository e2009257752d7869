"""The Slurm script, with stand-ins for Slurm's commands that start real ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.ranks import free_port
from tests.training.support import ROOT, SMALL, assert_same_training, metrics

SRUN = """#!/usr/bin/env bash
shift
SLURM_PROCID=1 SLURM_LOCALID=0 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""
SCONTROL = """#!/usr/bin/env bash
if [[ $1 == show ]]; then printf '127.0.0.1\\nnode2\\n'; else echo "scontrol $*"; fi
"""


@pytest.mark.slow
def test_a_job_requeues_until_the_run_is_finished(tmp_path, baseline):
    for name, script in (("srun", SRUN), ("scontrol", SCONTROL)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "77",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_NTASKS": "2",
        "MASTER_PORT": str(free_port()),
    }
    folder = tmp_path / "a run"
    settings = SMALL | {"distill.batch_size_per_gpu": 2, "training.device": "cpu"}
    job = ["bash", ROOT / "configs/launch/slurm.sbatch", folder]
    job += [f"{key}={value}" for key, value in settings.items()]

    def output_of(*more):
        return subprocess.check_output([*job, *more], env=environment, text=True, timeout=300)

    assert "scontrol requeue 77" in output_of("experiment.time_limit_minutes=0.0001")
    assert len(metrics(folder)) == 1
    environment["SLURM_RESTART_COUNT"] = "1"
    output = output_of("experiment.resume=false")
    assert "Resuming from" in output
    assert "scontrol requeue" not in output
    assert_same_training(folder, baseline)

#!/usr/bin/env bash
# For Slurm: trains until the run finishes, going back into the queue when its time is up.
# sbatch slurm.sbatch OUTPUT_DIR config=FILE [a.b=value ...]
#SBATCH --job-name=trainer
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit every rank gets SIGUSR1, saves and exits with status 0.
#SBATCH --signal=USR1@600
set -euo pipefail

output_dir=${1:?usage: sbatch slurm.sbatch OUTPUT_DIR config=FILE [a.b=value ...]}
shift
if ((${SLURM_RESTART_COUNT:-0} > 0)); then
    # Even if the first start was a fresh one, later ones go on from the newest checkpoint.
    set -- "$@" experiment.resume=true
fi

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export WORLD_SIZE=$SLURM_NTASKS
export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))

# One task per GPU and no launcher in between, so that Slurm's signals reach the ranks themselves.
# If a rank fails, so does the job: a requeue would most likely fail again.
srun --kill-on-bad-exit=1 bash -c \
    'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python -m trainer "$@"' \
    trainer "$@" "experiment.output_dir=$output_dir"

if [[ ! -e $output_dir/finished ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi

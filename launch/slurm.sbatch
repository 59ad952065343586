#!/usr/bin/env bash
# sbatch --nodes=2 --gpus-per-node=4 --cpus-per-gpu=4 --time=24:00:00 launch/slurm.sbatch --config recipes/....yaml
# Arguments after the script go to `fdpo train`. See docs/cluster.md.
#SBATCH --job-name=fdpo
#SBATCH --requeue
#SBATCH --signal=USR1@600
#SBATCH --open-mode=append
set -euo pipefail

command -v fdpo >/dev/null || PATH="$SLURM_SUBMIT_DIR/.venv/bin:$PATH"

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=${MASTER_ADDR:-$(scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')}
export MASTER_ADDR FDPO_REQUEUE=1

# One rank for each GPU, unless sbatch was told how many tasks to run.
layout=()
gpus=${SLURM_GPUS_ON_NODE:-1}
if [[ ${SLURM_NTASKS:-0} -le $SLURM_JOB_NUM_NODES && -z ${SLURM_NTASKS_PER_NODE:-} ]]; then
    layout=(--ntasks=$((gpus * SLURM_JOB_NUM_NODES)) --ntasks-per-node="$gpus" --overcommit)
    cpus=$((SLURM_CPUS_ON_NODE / gpus))
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > 0 ? cpus : 1))}
fi

# In an array, %a in an argument is the task's number.
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || set -- "${@//%a/$SLURM_ARRAY_TASK_ID}"

# On preemption the ranks need their grace time to save, so this shell must outlive the signal.
trap '' USR1 TERM
srun --kill-on-bad-exit=1 "${layout[@]}" fdpo train "$@"

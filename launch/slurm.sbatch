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

# Start one rank for each GPU, however many tasks were requested. Without GPUs, start one for each task.
layout=()
ranks=${SLURM_GPUS_ON_NODE:-1}
tasks=${SLURM_NTASKS:-$((${SLURM_NTASKS_PER_NODE:-0} * SLURM_JOB_NUM_NODES))}
gpus_per_task=${SLURM_GPUS_PER_TASK:-0}
gpus_per_task=${gpus_per_task##*:}
if [[ $tasks -le $SLURM_JOB_NUM_NODES || (-n ${SLURM_GPUS_ON_NODE:-} && $gpus_per_task -ne 1) ]]; then
    layout=(--ntasks=$((ranks * SLURM_JOB_NUM_NODES)) --ntasks-per-node="$ranks" --overcommit)
    if [[ $gpus_per_task -gt 0 ]]; then
        if [[ $((tasks * gpus_per_task)) -ne $((ranks * SLURM_JOB_NUM_NODES)) ]]; then
            echo "Error: the nodes have different numbers of GPUs. Submit with --nodes and --gpus-per-node." >&2
            exit 2
        fi
        layout+=(--gpus-per-node="$ranks")
    fi
    # Otherwise srun would request these per-task resources again for every rank.
    unset SLURM_{GPUS,CPUS,TRES}_PER_TASK SLURM_{GPU,TRES}_BIND SLURM_NTASKS_PER_{GPU,TRES,NODE}
    cpus=$((SLURM_CPUS_ON_NODE / ranks))
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > 0 ? cpus : 1))}
fi

# In a job array, replace %a in the arguments with the task's number.
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || set -- "${@//%a/$SLURM_ARRAY_TASK_ID}"

# On preemption the ranks need their grace time to save, so this shell must outlive the signal.
trap '' USR1 TERM
srun --kill-on-bad-exit=1 "${layout[@]}" fdpo train "$@"

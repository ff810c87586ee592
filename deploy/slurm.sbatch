#!/bin/bash
# sbatch --gpus-per-node 1 --time 4:00:00 deploy/slurm.sbatch sft --recipe gemma
#SBATCH --job-name=tunecrate
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# Seconds before the time limit: allow for one micro-batch and one checkpoint, with its upload if there is one.
#SBATCH --signal=USR1@300

# Slurm sends TERM when it cancels or preempts the job, and then decides itself whether to requeue it.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

# srun doesn't inherit the job's --cpus-per-task in every version.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE}}

# A node that has saved exits 75, which must not end the one that is still uploading.
srun --kill-on-bad-exit=0 --wait=0 tunecrate "$@"
code=$?

if [ "$code" = 75 ] && ! $ended_by_slurm; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"

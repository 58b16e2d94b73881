#!/usr/bin/env bash
#SBATCH --job-name=exp1
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
#
# A job that outlasts preemption and its time limit. docs/launching.md explains it.
# Keep --time well above the 600 s of --signal, or the job is stopped as soon as it starts.
export CKPTFLOW_ARCHIVE=${CKPTFLOW_ARCHIVE:-s3://team-checkpoints/llm}
RUN=${RUN:-${SLURM_JOB_NAME:-exp1}}
OUT=${OUT:-/scratch/$USER/$RUN} # with several nodes, a disk of each node's own

# Slurm's warnings go to job steps only, so `exec` runs inside one.
# The trap gives 143 after TERM, even if the trainer saves and exits 0.
status=0
srun --wait=600 sh -c 'trap "exit 143" TERM; "$@"' sh \
  ckptflow exec "$OUT" --name "$RUN" --node auto --wait 240s -- \
  python train.py --output_dir "$OUT" --resume_from_checkpoint '{checkpoint}' || status=$?

# A time limit requeues nothing. The count ends a job that never gets further.
if [ "$status" = 143 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 100 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

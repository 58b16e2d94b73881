#!/usr/bin/env bash
#SBATCH --job-name=exp1
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@600
#
# A job that carries on from its last save on whichever node it lands.
# Slurm sends TERM ten minutes before the time limit, which leaves that long for the upload.
set -euo pipefail

export CKPTFLOW_ARCHIVE=${CKPTFLOW_ARCHIVE:-s3://team-checkpoints/llm}
RUN=${RUN:-${SLURM_JOB_NAME:-exp1}}
OUT=${OUT:-/scratch/$USER/$RUN}

# Empty on the first start. Fails, and so ends the job, rather than start from scratch by mistake.
C=$(ckptflow resume "$OUT" --name "$RUN")

# In the background, since bash runs a trap only between commands.
python train.py --output_dir "$OUT" ${C:+--resume_from_checkpoint "$C"} &
trainer=$!
trap 'kill -TERM "$trainer" 2>/dev/null || true' TERM
status=0
wait "$trainer" || status=$?
wait # after a signal, until the trainer has really ended

ckptflow archive "$OUT" --name "$RUN"
exit "$status"

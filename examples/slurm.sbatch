#!/usr/bin/env bash
#SBATCH --job-name=exp1
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@600
#
# A job that carries on from its last save on whichever node it lands.
# Slurm sends TERM ten minutes before the time limit, which leaves that long for the last upload.
export CKPTFLOW_ARCHIVE=${CKPTFLOW_ARCHIVE:-s3://team-checkpoints/llm}
RUN=${RUN:-${SLURM_JOB_NAME:-exp1}}
OUT=${OUT:-/scratch/$USER/$RUN}

# The shell's own `exec` makes ckptflow the process that gets the signal.
exec ckptflow exec "$OUT" --name "$RUN" -- \
  python train.py --output_dir "$OUT" --resume_from_checkpoint '{checkpoint}'

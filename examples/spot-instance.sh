#!/usr/bin/env bash
# Training on a machine that can be taken away: start it from the instance's boot script.
# Each save is uploaded as it appears, so the short notice before a shutdown is enough.
export CKPTFLOW_ARCHIVE=${CKPTFLOW_ARCHIVE:-s3://team-checkpoints/llm}
RUN=${RUN:-exp1}
OUT=${OUT:-/workspace/output}

# The shell's own `exec` makes ckptflow the process that gets the shutdown's TERM.
exec ckptflow exec "$OUT" --name "$RUN" --restarts 3 -- \
  python train.py --output_dir "$OUT" --resume_from_checkpoint '{checkpoint}'

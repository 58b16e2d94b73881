#!/usr/bin/env bash
# Training on a machine that can be taken away: start it from the instance's boot script.
# A shutdown sends TERM, and the exit hook stores what is on the disk before it goes.
set -euo pipefail

export CKPTFLOW_ARCHIVE=${CKPTFLOW_ARCHIVE:-s3://team-checkpoints/llm}
RUN=${RUN:-exp1}
OUT=${OUT:-/workspace/output}

# Empty on the first start. Fails, and so ends the script, rather than start from scratch by mistake.
C=$(ckptflow resume "$OUT" --name "$RUN")

on_exit() {
  status=$?
  trap '' TERM
  jobs -p | xargs -r kill -TERM 2>/dev/null || true
  wait
  ckptflow archive "$OUT" --name "$RUN" || exit
  exit "$status"
}
trap on_exit EXIT
trap 'exit 143' TERM

# The notice before a shutdown is short, so upload along the way too.
(
  trap 'jobs -p | xargs -r kill -TERM; exit' TERM
  while true; do
    sleep "${EVERY:-300}" &
    wait $!
    ckptflow archive "$OUT" --name "$RUN" &
    wait $! || true
  done
) &

python train.py --output_dir "$OUT" ${C:+--resume_from_checkpoint "$C"} &
wait $!

"""One host of a job: job.py FOLDER NODE NODES LAST_STEP [NAME=VALUE...]. It looks for its save."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

from tests.hosts.support import with_floats

folder, (node, nodes, last) = Path(sys.argv[1]), map(int, sys.argv[2:5])
told = {name: float(value) for name, value in (each.split("=") for each in sys.argv[5:])}
done = max((int(re.search(r"\d+", path.name)[0]) for path in folder.glob("step_*")), default=0)
with open(f"journal{node}", "a") as journal:
    print(done, file=journal)


def meet(step):
    """As a collective does, it waits for the hosts of this start."""
    start = len(Path(f"journal{node}").read_text().split())
    Path(f"met-{start}-{step}-{node}").touch()
    while not all(Path(f"met-{start}-{step}-{each}").exists() for each in range(nodes)):
        time.sleep(0.02)


if done == told.get("crash_from"):
    time.sleep(1)
    sys.exit(1)
done = 0 if told.get("ignore") else done
for step in range(done + 1, last + 1):
    if not told.get("alone"):
        meet(step)
    is_nan = (step >= told.get("nan", last + 1) and not done) or done == told.get("nan_from")
    files = with_floats(step, node, nodes, "nan" if is_nan else "")
    files[f"step_{step}/samples_rank{node}.dat"] = os.urandom(int(told.get("size", 1)))
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    shutil.rmtree(folder / f"step_{step - int(told.get('keep', 99))}", ignore_errors=True)
    if done == told.get("nan_from"):
        meet("saved")
        sys.exit(1)
    time.sleep(told.get("pause", 1))
    if step == told.get("crash") and not done:
        sys.exit(1)

"""How many cores there are, and how many threads a transfer gets unless the user says."""

import os
from contextlib import suppress
from pathlib import Path

FEWEST = 8  # they mostly wait for the network, and one interpreter keeps them busy
_MOST = 32  # about here the interpreter lock is the limit, and more would only take memory
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def default_jobs() -> int:
    """One for every four cores, which leaves the others to a trainer."""
    return min(max(usable_cores() // 4, FEWEST), _MOST)


def usable_cores() -> int:
    """Slurm gives a job some of a machine's cores, and Kubernetes a share of their time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # without a limit it begins with "max"
        quota, period = map(int, _QUOTA.read_text().split())
        return min(cores or 1, max(1, quota // period))
    return cores or 1

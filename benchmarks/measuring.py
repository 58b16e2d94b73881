"""Times whole commands in turn, and prints medians and ratios."""

import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# A process inherits its parent's peak memory, so commands start from this small one.
_LAUNCHER = """
import json, os, sys, time
began = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
pid = os.posix_spawnp("sh", ["sh", "-c", sys.argv[1]], os.environ, file_actions=quiet)
_, status, usage = os.wait4(pid, 0)
wall = time.perf_counter() - began
print(json.dumps([status, wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024]))
"""


class Cost(NamedTuple):
    wall: float
    cpu: float  # of the client alone
    memory: float  # MiB at the peak


@dataclass
class Entrant:
    command: str  # for sh
    before: Callable[[], object] = lambda: None
    check: Callable[[], object] = lambda: None


def once(command: str) -> Cost:
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, command], capture_output=True, text=True, check=True
    )
    status, *cost = json.loads(done.stdout)
    if status:
        raise SystemExit(f"{command}\nfailed:\n{done.stderr}")
    return Cost(*cost)


def race(title: str, entrants: dict[str, Entrant], repeats: int) -> dict[str, Cost]:
    """Each round is in a new order. Ratios are of the first entrant to each of the others."""
    costs: dict[str, list[Cost]] = {name: [] for name in entrants}
    for number in range(repeats):
        for name in random.Random(number).sample(list(entrants), len(entrants)):
            entrants[name].before()
            os.sync()
            costs[name].append(once(entrants[name].command))
            if number == 0:
                entrants[name].check()
    medians = {
        name: Cost(*map(statistics.median, zip(*runs, strict=True))) for name, runs in costs.items()
    }
    first = next(iter(medians.values()))
    print(f"\n{title} (median of {repeats})")
    print(
        f"  {'':30}{'wall s':>8}{'range':>15}{'CPU s':>8}{'MiB':>7}   first / this: wall, CPU, MiB"
    )
    for name, cost in medians.items():
        walls = [run.wall for run in costs[name]]
        ratios = (
            ""
            if cost is first
            else "  ".join(f"{a / b:.2f}" for a, b in zip(first, cost, strict=True))
        )
        spread = f"{min(walls):.2f}-{max(walls):.2f}"
        print(
            f"  {name:30}{cost.wall:8.2f}{spread:>15}{cost.cpu:8.2f}{cost.memory:7.0f}   {ratios}"
        )
    sys.stdout.flush()
    return medians

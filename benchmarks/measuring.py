"""Times whole commands in turn, and prints medians, ratios and their ranges."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# A process inherits its parent's peak memory, so commands start from this small one.
_LAUNCHER = """
import json, os, sys, time
def busy():
    user, nice, system, _, _, irq, soft = map(int, open("/proc/stat").readline().split()[1:8])
    return (user + nice + system + irq + soft) / os.sysconf("SC_CLK_TCK")
before, began = busy(), time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
pid = os.posix_spawnp("sh", ["sh", "-c", sys.argv[1]], os.environ, file_actions=quiet)
_, status, usage = os.wait4(pid, 0)
wall = time.perf_counter() - began
cpu = usage.ru_utime + usage.ru_stime
print(json.dumps([status, wall, cpu, usage.ru_maxrss / 1024, max(0, busy() - before - cpu)]))
"""


class Cost(NamedTuple):
    wall: float
    cpu: float  # of the client alone
    memory: float  # MiB at the peak
    other_cpu: float  # of the rest of the machine, which is mostly the server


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


def turns(names: Sequence[T], repeats: int) -> Iterator[tuple[int, T]]:
    """Each name once a round, with the round's number. Each round starts with the next name."""
    for number in range(repeats):
        turn = number % len(names)
        yield from ((number, name) for name in (*names[turn:], *names[:turn]))


def race(title: str, entrants: dict[str, Entrant], repeats: int) -> dict[str, Cost]:
    """Runs the entrants in turn. Returns the medians."""
    costs: dict[str, list[Cost]] = {name: [] for name in entrants}
    for number, name in turns(list(entrants), repeats):
        entrants[name].before()
        os.sync()
        costs[name].append(once(entrants[name].command))
        if number == 0:
            entrants[name].check()
    _print(f"{title} ({repeats} rounds)", costs)
    return {name: _median(runs) for name, runs in costs.items()}


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def _median(runs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*runs, strict=True)))


def _print(title: str, costs: dict[str, list[Cost]]) -> None:
    """A ratio is taken within each round, since the machine's speed drifts between them."""
    first = next(iter(costs.values()))
    heads = f"{'wall s':>24}{'CPU s':>8}{'server':>8}{'MiB':>7}"
    print(f"\n{title}\n  {'':30}{heads}   wall, first / this")
    for name, runs in costs.items():
        walls, median = spread([run.wall for run in runs]), _median(runs)
        ratios = [ours.wall / theirs.wall for ours, theirs in zip(first, runs, strict=True)]
        against = "" if runs is first else f"   {spread(ratios)}"
        used = f"{median.cpu:8.2f}{median.other_cpu:8.2f}{median.memory:7.0f}"
        print(f"  {name:30}{walls:>24}{used}{against}", flush=True)

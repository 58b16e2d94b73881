"""How the processor time of a command grows with the saves of one run."""

import itertools
import subprocess
import time

from benchmarks.bench import Bench, remove
from benchmarks.measuring import once, spread
from benchmarks.watching import cpu_seconds
from tests.support import Trainer

_RULES = "--keep-last 3 --keep-every 100000"


def many_saves(bench: Bench) -> None:
    print(f"\nCPU seconds by the saves of a run, and their ratio ({bench.repeats} rounds)")
    for sizes, commands in (
        ((500, 5000), ("resume", "save")),
        ((1000, 10_000), ("prune", "expire")),
    ):
        runs = [_Run(bench, bench.scaled(size)) for size in sizes]
        for command in commands:
            rounds = [[getattr(run, command)() for run in runs] for _ in range(bench.repeats)]
            _print(command, [run.saves for run in runs], rounds)
        remove(*(run.top for run in runs))


def many_deleted(bench: Bench) -> None:
    """Each round needs new runs, since nearly all their saves go."""
    print(f"\nCPU seconds of --apply by a run's saves, and their ratio ({bench.repeats} rounds)")
    sizes = [bench.scaled(size) for size in (300, 3000)]
    rounds: dict[str, list[list[float]]] = {"prune": [], "expire": []}
    for _ in range(bench.repeats):
        runs = [_Run(bench, size) for size in sizes]
        rounds["prune"].append([run.prune("--apply --allow-same-disk") for run in runs])
        rounds["expire"].append([run.expire("--apply --grace 0s") for run in runs])
        remove(*(run.top for run in runs))
    for command, seconds in rounds.items():
        _print(command, sizes, seconds)


def _print(command: str, sizes: list[int], rounds: list[list[float]]) -> None:
    few, many = map(spread, zip(*rounds, strict=True))
    ratio = spread([b / a for a, b in rounds])
    print(f"  {command:8}{sizes[0]:7,} {few}{sizes[1]:8,} {many}  {ratio}")


class _Run:
    """All its saves are archived and cataloged."""

    def __init__(self, bench: Bench, saves: int) -> None:
        self.saves, self.top = saves, bench.scratch / f"saves-{saves}"
        self._steps = itertools.count(10, 10)
        self._trainer = Trainer(self.top / "exp").save(*itertools.islice(self._steps, saves))
        self._archive = f"--archive {self.top / 'archive'}"
        once(f"ckptflow run --direct {self._trainer.folder} {self._archive}")

    def resume(self) -> float:
        return once(f"ckptflow resume {self._trainer.folder} {self._archive}").cpu

    def prune(self, flags: str = "") -> float:
        return once(f"ckptflow prune {self._trainer.folder} {_RULES} {flags} {self._archive}").cpu

    def expire(self, flags: str = "") -> float:
        self._rotate()
        return once(f"ckptflow expire exp {_RULES} {flags} {self._archive}").cpu

    def save(self) -> float:
        """Under `watch`, beside a trainer that rotates."""
        self._rotate()
        command = ["ckptflow", "watch", self._trainer.folder, *self._archive.split()]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as watcher:
            try:
                before = _once_idle(watcher.pid)
                self._trainer.save(next(self._steps))
                return _once_idle(watcher.pid) - before
            finally:
                watcher.terminate()

    def _rotate(self) -> None:
        if old := self._trainer.steps[:-3]:
            self._trainer.remove(*old)
            once(f"ckptflow run --direct {self._trainer.folder} {self._archive}")


def _once_idle(pid: int) -> float:
    """The processor time of it and its children, once it has had none for some seconds."""
    idle_since = time.monotonic()
    while time.monotonic() - idle_since < 5:
        with open(f"/proc/{pid}/task/{pid}/children") as children:
            idle_since = time.monotonic() if children.read() else idle_since
        time.sleep(0.1)
    return cpu_seconds(pid)

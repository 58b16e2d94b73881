"""What reading the tensors' values adds to an upload."""

import os
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks.bench import GIB, Bench, remove
from benchmarks.inputs import weights_checkpoint
from benchmarks.measuring import Cost, once
from benchmarks.transfers import ARCHIVE


def values(bench: Bench) -> None:
    print(f"\n`archive`, reading values / with on_bad = ignore (median of {bench.repeats} rounds)")
    with bench.minio() as buckets:
        for dtype, gib in (("F32", 4), ("BF16", 4), ("BF16", 0.5)):
            source = weights_checkpoint(bench.scratch / "real", dtype, bench.scaled(gib * GIB))
            rounds = [_round(source, buckets.empty, number) for number in range(bench.repeats)]
            _print(f"{dtype}, {gib * bench.scale:g} GiB", rounds)
            remove(source)


def _round(source: Path, empty: Callable[[], None], number: int) -> tuple[Cost, Cost]:
    """With values and without, one right after the other. They take turns at going first."""
    costs = {}
    for on_bad in sorted(("fall-back", "ignore"), reverse=bool(number % 2)):
        empty()
        os.sync()
        costs[on_bad] = once(f"CKPTFLOW_ON_BAD={on_bad} ckptflow archive {source} {ARCHIVE}")
    return costs["fall-back"], costs["ignore"]


def _print(title: str, rounds: list[tuple[Cost, Cost]]) -> None:
    ratios = [reading.wall / plain.wall for reading, plain in rounds]
    reading, plain = (
        Cost(*map(statistics.median, zip(*costs, strict=True)))
        for costs in zip(*rounds, strict=True)
    )
    print(
        f"  {title:18}ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        f"   wall {reading.wall:.2f} / {plain.wall:.2f} s"
        f"   CPU {reading.cpu:.2f} / {plain.cpu:.2f} s"
        f"   peak {reading.memory:.0f} / {plain.memory:.0f} MiB",
        flush=True,
    )

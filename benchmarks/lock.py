"""How many GB pass for each second in which the busiest process holds the interpreter lock.

Only one thread holds it at a time, so that is the most that any number of cores could move.
py-spy also counts a thread that holds it while waiting for a core, so the machine must be idle.
"""

import statistics
from collections import Counter
from pathlib import Path

from benchmarks.bench import GIB, Bench, remove
from benchmarks.inputs import digests, weights_checkpoint
from benchmarks.measuring import once, spread, turns
from benchmarks.transfers import ARCHIVE

_RATE = 100  # samples a second
_SMALL = 16 << 20  # enough to import and set up all that a large save needs
_FORMS = {"Compressed": "--compress", "Plain": "--no-compress"}


def _seconds_held(command: str, record: Path) -> float:
    """Not `--nonblocking`, which drops the samples of a stack that changes as it is read."""
    once(f"py-spy record --gil --subprocesses --rate {_RATE} -f raw -o {record} -- {command}")
    samples = Counter[str]()
    # Each line has the processes from the outermost on, then the frames, and then a count.
    for stack, _, count in (line.rpartition(" ") for line in record.read_text().splitlines()):
        process = [frame for frame in stack.split(";") if frame.startswith("process ")][-1]
        samples[process] += int(count)
    record.unlink()
    return max(samples.values()) / _RATE


def gil(bench: Bench, dtype: str = "F32") -> None:
    """Start-up is what the same command holds for a small save."""
    size, out, record = bench.scaled(4 * GIB), bench.scratch / "out", bench.scratch / "stacks"
    large = weights_checkpoint(bench.scratch / "lock/large", dtype, _SMALL + size)
    small = weights_checkpoint(bench.scratch / "lock/small", dtype, _SMALL, files=1)
    expected = {source: digests(source) for source in (large, small)}
    held: dict[tuple[str, Path], list[float]] = {}
    with bench.minio() as buckets:
        for _, (form, source) in turns([(f, s) for f in _FORMS for s in expected], bench.repeats):
            for way, command in {
                "upload": f"ckptflow archive {source} {ARCHIVE} {_FORMS[form]}",
                "restore": f"ckptflow restore {source.name} {ARCHIVE} --to {out}",
            }.items():
                seconds = _seconds_held(command, record)
                held.setdefault((f"{form} {way}", source), []).append(seconds)
            if digests(out) != expected[source]:  # py-spy does not pass on an exit status
                raise SystemExit(f"{out} differs from {source}")
            buckets.empty()
            remove(out)
    print(f"\nThe interpreter lock, for {size / GIB:g} GiB of {dtype} ({bench.repeats} rounds)")
    print(f"  {'':20}{'held s':>20}{'start-up s':>12}{'GB per s held':>22}{'less start-up':>22}")
    for work in dict.fromkeys(work for work, _ in held):
        whole, start_up = held[work, large], statistics.median(held[work, small])
        gross = [(_SMALL + size) / 1e9 / seconds for seconds in whole]
        net = [size / 1e9 / max(seconds - start_up, 1 / _RATE) for seconds in whole]
        figures = f"{spread(whole):>20}{start_up:12.2f}{spread(gross):>22}{spread(net):>22}"
        print(f"  {work:20}{figures}", flush=True)
    remove(large.parent)


def gil_bf16(bench: Bench) -> None:
    gil(bench, "BF16")

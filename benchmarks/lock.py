"""How many GB pass for each second in which the busiest process holds the interpreter lock.

Only one thread holds it at a time, so that is the most that any number of cores could move.
"""

import shlex
import statistics
from collections import Counter
from pathlib import Path

from benchmarks.bench import GIB, Bench, Buckets, remove
from benchmarks.inputs import digests, weights_checkpoint
from benchmarks.measuring import Entrant, in_turn, once, spread
from benchmarks.transfers import ARCHIVE

_RATE = 200  # samples a second
_SMALL = 16 << 20  # enough to import and set up all that a large save needs


def seconds_held(command: str, record: Path) -> float:
    """py-spy counts a thread that waits for a core with the lock, so the machine must be idle."""
    record.unlink(missing_ok=True)
    ended_well = record.with_suffix(".ok")  # py-spy does not pass the command's status on
    script = shlex.quote(f"{command} && touch {ended_well}")
    once(
        f"py-spy record --gil --subprocesses --nonblocking --rate {_RATE} --format raw "
        f"--output {record} -- sh -c {script}; rm {ended_well}"
    )
    return max(samples_by_process(record.read_text()).values()) / _RATE


def samples_by_process(stacks: str) -> Counter[str]:
    """Each line has the processes from the outermost on, then the frames, and then a count."""
    samples = Counter[str]()
    for stack, _, count in (line.rpartition(" ") for line in stacks.splitlines()):
        process = [frame for frame in stack.split(";") if frame.startswith("process ")][-1]
        samples[process.partition(":")[0]] += int(count)
    return samples


def _there_and_back(buckets: Buckets, source: Path, flag: str, out: Path) -> Entrant:
    def clear() -> None:
        buckets.empty()
        remove(out)

    def check() -> None:
        if digests(out) != digests(source):
            raise SystemExit(f"{out} differs from {source}")

    return Entrant(f"ckptflow archive {source} {ARCHIVE} {flag}", clear, check)


def gil(bench: Bench, dtype: str = "F32") -> None:
    """Start-up is what the same command holds for a small save."""
    size, out, record = bench.scaled(4 * GIB), bench.scratch / "out", bench.scratch / "stacks"
    large = weights_checkpoint(bench.scratch / "large/run", dtype, _SMALL + size)
    small = weights_checkpoint(bench.scratch / "small-save/run", dtype, _SMALL, files=1)

    def both_ways(upload: str) -> tuple[float, float]:
        restore = f"ckptflow restore run {ARCHIVE} --to {out}"
        return seconds_held(upload, record), seconds_held(restore, record)

    forms = {"Compressed": "--compress", "Plain": "--no-compress"}
    with bench.minio() as buckets:
        entrants = {
            (form, source): _there_and_back(buckets, source, flag, out)
            for form, flag in forms.items()
            for source in (large, small)
        }
        held = in_turn(entrants, bench.repeats, both_ways)
    print(f"\nThe interpreter lock, for {size / GIB:g} GiB of {dtype} ({bench.repeats} rounds)")
    print(f"  {'':20}{'held s':>20}{'start-up s':>12}{'GB per s held':>22}{'less start-up':>22}")
    for form in forms:
        for way, name in enumerate(("upload", "restore")):
            whole, start = ([both[way] for both in held[form, each]] for each in (large, small))
            start_up = statistics.median(start)
            gross = [(_SMALL + size) / 1e9 / seconds for seconds in whole]
            net = [size / 1e9 / max(seconds - start_up, 1 / _RATE) for seconds in whole]
            figures = f"{spread(whole):>20}{start_up:12.2f}{spread(gross):>22}{spread(net):>22}"
            print(f"  {f'{form} {name}':20}{figures}", flush=True)
    remove(large.parent, small.parent, out)


def gil_bf16(bench: Bench) -> None:
    gil(bench, "BF16")

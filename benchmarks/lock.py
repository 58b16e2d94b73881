"""How many GB pass for each second in which the busiest process holds the interpreter lock.

Only one thread holds it at a time, so that is the most that any number of cores could move.
py-spy also counts a holder that has been pushed off its core, which a machine with cores to spare
would not do. Real-time scheduling does not do it either, so root measures with that too.
"""

import statistics
import subprocess
from collections import Counter
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from benchmarks.bench import GIB, Bench, remove
from benchmarks.inputs import digests, weights_checkpoint
from benchmarks.measuring import once, spread, turns
from benchmarks.transfers import ARCHIVE

_RATE = 50  # samples a second. At more, py-spy falls behind seven processes.
_SMALL = 16 << 20  # enough to set up all that a large save needs, but for the workers
_ON_100_CORES = (
    "python -c 'import os; os.sched_getaffinity = lambda _: range(100); import ckptflow.__main__'"
)
_FORMS = {  # the program, and the flag of its upload
    "Plain": ("ckptflow", "--no-compress"),
    "Compressed": ("ckptflow", "--compress"),
    "Compressed as on 100 cores,": (_ON_100_CORES, "--compress"),
}
_SCHEDULERS = {"": ("", ""), ", not preempted": ("chrt --fifo 2", "chrt --fifo 1")}
_START_UP = ("_find_and_load", "_make_contact", "_execute_child")  # frames


def _seconds_held(command: str, scheduler: str, record: Path, limit: int) -> tuple[float, float]:
    """In all, and without `_START_UP`. `--nonblocking` would drop stacks that are changing."""
    outer, inner = _SCHEDULERS[scheduler]
    spy = f"py-spy record --gil --subprocesses --rate {_RATE} -f raw -o {record}"
    once(f"{outer} timeout --signal KILL {limit} {spy} -- {inner} {command}")
    whole, steady = Counter[str](), Counter[str]()
    # Each line has the processes from the outermost on, then the frames, and then a count.
    for stack, _, count in (line.rpartition(" ") for line in record.read_text().splitlines()):
        process = [frame for frame in stack.split(";") if frame.startswith("process ")][-1]
        whole[process] += int(count)
        steady[process] += 0 if any(frame in stack for frame in _START_UP) else int(count)
    record.unlink()
    return max(whole.values()) / _RATE, max(steady.values()) / _RATE


def gil(bench: Bench, dtype: str = "F32") -> None:
    """Start-up also is what the same command holds for a small save."""
    size, out, record = bench.scaled(4 * GIB), bench.scratch / "out", bench.scratch / "stacks"
    large = weights_checkpoint(bench.scratch / "lock/large", dtype, _SMALL + size)
    small = weights_checkpoint(bench.scratch / "lock/small", dtype, _SMALL, files=1)
    expected, limit = {each: digests(each) for each in (large, small)}, 30 + bench.scaled(60)
    may_choose = subprocess.getstatusoutput("chrt --fifo 2 true")[0] == 0
    cases = [(form, each) for form in _FORMS for each in _SCHEDULERS if may_choose or not each]
    held: dict[str, dict[Path, list[tuple[float, float]]]] = {}

    # py-spy can leave a process stopped that it has caught in the middle of starting.
    @retry(retry=retry_if_exception_type(SystemExit), stop=stop_after_attempt(3), reraise=True)
    def both_ways(source: Path, program: str, flag: str, scheduler: str) -> list:
        buckets.empty()
        remove(out)
        commands = (
            f"{program} archive {source} {ARCHIVE} {flag}",
            f"{program} restore {source.name} {ARCHIVE} --to {out}",
        )
        return [_seconds_held(each, scheduler, record, limit) for each in commands]

    with bench.minio() as buckets:
        for _, (form, scheduler) in turns(cases, bench.repeats):
            for source in expected:
                measured = both_ways(source, *_FORMS[form], scheduler)
                if digests(out) != expected[source]:  # py-spy does not pass on an exit status
                    raise SystemExit(f"{out} differs from {source}")
                for way, seconds in zip(("upload", "restore"), measured, strict=True):
                    work = held.setdefault(f"{form} {way}{scheduler}", {})
                    work.setdefault(source, []).append(seconds)
    print(f"\nThe interpreter lock, for {size / GIB:g} GiB of {dtype} ({bench.repeats} rounds)")
    print(f"  {'':52}{'GB per s held':>22}{'less start-up':>22}")
    for work, rounds in held.items():
        start_up = statistics.median(steady for _, steady in rounds[small])
        gross = [(_SMALL + size) / 1e9 / whole for whole, _ in rounds[large]]
        net = [size / 1e9 / max(steady - start_up, 1 / _RATE) for _, steady in rounds[large]]
        print(f"  {work:52}{spread(gross):>22}{spread(net):>22}", flush=True)
    remove(large.parent, out)


def gil_bf16(bench: Bench) -> None:
    gil(bench, "BF16")

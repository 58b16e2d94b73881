"""This checkout against another one, for the cost of a change."""

from benchmarks import inputs
from benchmarks.bench import GIB, Bench, remove
from benchmarks.measuring import Entrant, once, race
from benchmarks.transfers import ARCHIVE
from tests.support import PROJECT


def _programs(bench: Bench) -> dict[str, str]:
    if bench.other is None:
        print("\nA comparison is left out, since --against names no checkout.")
        return {}
    for folder in (PROJECT, bench.other):  # or one may compile itself at each start
        once(f"python -m compileall -q {folder}/ckptflow {folder}/expectations")
    return {
        title: f"PYTHONPATH={folder} python -m ckptflow"
        for title, folder in (("this checkout", PROJECT), ("the other", bench.other))
    }


def against_small(bench: Bench) -> None:
    if not (programs := _programs(bench)):
        return
    count, out = bench.scaled(2000), bench.scratch / "out"
    source = inputs.sharded_checkpoint(bench.scratch / "few-bytes", count, 32_000)
    with bench.minio() as buckets:
        for title, (words, before) in {
            "Upload": (f"archive {source} {ARCHIVE}", buckets.empty),
            "Restore": (f"restore {source.name} {ARCHIVE} --to {out} && sync", lambda: remove(out)),
        }.items():
            entrants = {name: Entrant(f"{each} {words}", before) for name, each in programs.items()}
            race(f"{title} {count:,} files of 32 kB", entrants, bench.repeats)
    remove(source, out)


def against(bench: Bench) -> None:
    if not (programs := _programs(bench)):
        return
    for dtype in ("F32", "BF16"):
        source = inputs.weights_checkpoint(bench.scratch / "real", dtype, bench.scaled(4 * GIB))
        with bench.minio() as buckets:
            entrants = {
                title: Entrant(f"{program} archive {source} {ARCHIVE}", buckets.empty)
                for title, program in programs.items()
            }
            race(f"Upload {4 * bench.scale:g} GiB of {dtype}", entrants, bench.repeats)
        remove(source)
    tree = inputs.layered_runs(bench.scratch / "tree", 20, 10)
    for number, program in enumerate(programs.values()):
        once(f"{program} run --direct {tree} --archive archive-{number}")
    for run in ("", "tree/run-0"):
        entrants = {
            title: Entrant(f"{program} status {run} --archive archive-{number}")
            for number, (title, program) in enumerate(programs.items())
        }
        race(f"status {run}, 20 runs of 10 saves of 300 tensors", entrants, bench.repeats)
    remove(tree)

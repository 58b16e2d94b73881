"""An upload that reads the tensors' values, against one that does not and against s5cmd."""

from benchmarks.bench import GIB, Bench, remove
from benchmarks.inputs import weights_checkpoint
from benchmarks.measuring import Entrant, race
from benchmarks.transfers import ARCHIVE


def values(bench: Bench, dtype: str = "F32") -> None:
    source = weights_checkpoint(bench.scratch / "real", dtype, bench.scaled(4 * GIB))
    archive = f"ckptflow archive {source} {ARCHIVE}"
    commands = {
        "ckptflow archive": archive,
        "with on_bad = ignore": f"CKPTFLOW_ON_BAD=ignore {archive}",
        "s5cmd": f"s5cmd cp {source}/ s3://bench/plain/",
    }
    with bench.minio() as buckets:
        entrants = {name: Entrant(command, buckets.empty) for name, command in commands.items()}
        race(f"Upload {4 * bench.scale:g} GiB of {dtype}, values read", entrants, bench.repeats)
    remove(source)


def values_bf16(bench: Bench) -> None:
    values(bench, "BF16")

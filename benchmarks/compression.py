"""`--compress` against restic and s5cmd, on real fine-tunes."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from benchmarks.bench import Bench, Buckets, remove
from benchmarks.inputs import digests, weights_checkpoint
from benchmarks.measuring import Entrant, once, race
from benchmarks.slow_link import slow_link
from tests.support import PROJECT

RUNS = ("full-fp32", "full-bf16", "frozen", "lora-lightning")
ARCHIVE = "--archive s3://bench/archive"
LINK = 100e6  # bytes a second


def _real_run(name: str) -> Path:
    """They take minutes to train, so they are kept."""
    folder = PROJECT / ".real-runs" / name
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. `make bench` trains it.")
    return folder


@contextmanager
def _minio(bench: Bench):
    with bench.minio() as buckets:
        os.environ.update(
            RESTIC_REPOSITORY=f"s3:{os.environ['AWS_ENDPOINT_URL']}/bench/restic",
            RESTIC_PASSWORD="benchmark",
            RESTIC_CACHE_DIR=str(bench.scratch / "restic-cache"),
        )
        yield buckets


def _uploads(buckets: Buckets, source: Path) -> dict[str, Entrant]:
    def new_repository() -> None:
        buckets.empty()
        subprocess.run(["restic", "init"], check=True, capture_output=True)

    return {
        "ckptflow archive --compress": Entrant(
            f"ckptflow archive {source} {ARCHIVE} --compress", buckets.empty
        ),
        "restic backup": Entrant(f"cd {source} && restic backup .", new_repository),
        "s5cmd": Entrant(f"s5cmd cp {source}/ s3://bench/plain/", buckets.empty),
    }


def _store_with_all(buckets: Buckets, source: Path) -> None:
    entrants = _uploads(buckets, source)
    entrants["restic backup"].before()
    for entrant in entrants.values():
        once(entrant.command)


def stored(bench: Bench) -> None:
    print(
        f"\nStored over raw, records included\n  {'':16}{'raw MB':>8}{'ckptflow':>10}{'restic':>8}"
    )
    with _minio(bench) as buckets:
        for source in map(_real_run, RUNS):
            _store_with_all(buckets, source)
            raw, ours, theirs = map(buckets.size, ("plain", "archive", "restic"))
            print(
                f"  {source.name:16}{raw / 1e6:8.0f}{ours / raw:10.3f}{theirs / raw:8.3f}",
                flush=True,
            )


def _downloads(bench: Bench, source: Path, only: str = "") -> dict[str, Entrant]:
    """All saves, or `only` one folder."""
    out = bench.scratch / "out"

    def check() -> None:
        if digests(out / only) != digests(source / only):
            raise SystemExit(f"{out} differs from {source}")

    commands = {
        "ckptflow restore": f"ckptflow restore {source.name} {ARCHIVE} --to {out} "
        + (f"--checkpoint {only}" if only else "--all"),
        "restic restore": f"restic restore latest:/{only} --target {out / only}",
        "s5cmd": f"s5cmd cp 's3://bench/plain/{Path(only, '*')}' {out / only}/",
    }
    return {
        name: Entrant(f"{c} && sync", lambda: remove(out), check) for name, c in commands.items()
    }


def compressed(bench: Bench) -> None:
    with _minio(bench) as buckets:
        for source in map(_real_run, RUNS):
            race(f"Upload {source.name}, five saves", _uploads(buckets, source), bench.repeats)
            _store_with_all(buckets, source)
            race("Restore them, then sync", _downloads(bench, source), bench.repeats)
            if source.name == RUNS[0]:
                entrants = _downloads(bench, source, "checkpoint-200")
                race("Restore the last one alone, then sync", entrants, bench.repeats)
        tiny = weights_checkpoint(bench.scratch / "tiny", "F32", 1 << 20, files=1)
        _store_with_all(buckets, tiny)
        race("Restore 1 MiB, for the start-up", _downloads(bench, tiny), bench.repeats)
    remove(bench.scratch / "out", tiny)


def link(bench: Bench) -> None:
    with _minio(bench) as buckets, slow_link(os.environ["AWS_ENDPOINT_URL"], LINK) as endpoint:
        os.environ.update(AWS_ENDPOINT_URL=endpoint, S3_ENDPOINT_URL=endpoint)
        entrants = _uploads(buckets, _real_run("full-bf16"))
        del entrants["restic backup"]
        race(f"Upload full-bf16 at {LINK / 1e6:.0f} MB/s", entrants, bench.repeats)

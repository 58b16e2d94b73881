"""`archive` and `restore` against s5cmd, rclone and cp."""

from pathlib import Path

from benchmarks.bench import GIB, Bench, Buckets, remove
from benchmarks.inputs import digests, sharded_checkpoint
from benchmarks.measuring import Entrant, once, race

ARCHIVE = "--archive s3://bench/archive"


def _eight_files(bench: Bench) -> Path:
    return sharded_checkpoint(bench.scratch / "eight", 8, bench.scaled(GIB // 2))


def _uploads(buckets: Buckets, source: Path, *peers: str, rclone: str = "") -> dict[str, Entrant]:
    commands = {
        "ckptflow archive": f"ckptflow archive {source} {ARCHIVE}",
        "s5cmd": f"s5cmd cp {source}/ s3://bench/plain/",
        "rclone": f"rclone copy {rclone} {source} s3:bench/plain",
    }
    return {name: Entrant(commands[name], buckets.empty) for name in ("ckptflow archive", *peers)}


def _restore(bench: Bench, source: Path, command: str = "") -> Entrant:
    out = bench.scratch / "out"

    def check() -> None:
        if digests(out) != digests(source):
            raise SystemExit(f"{out} differs from {source}")

    command = command or f"ckptflow restore {source.name} {ARCHIVE} --to"
    return Entrant(f"{command} {out} && sync", lambda: remove(out), check)


def _downloads(
    bench: Bench, buckets: Buckets, source: Path, rclone: str = ""
) -> dict[str, Entrant]:
    buckets.empty()
    once(f"ckptflow archive {source} {ARCHIVE}")
    once(f"rclone copy {rclone} {source} s3:bench/plain")
    return {
        "ckptflow restore": _restore(bench, source),
        "s5cmd": _restore(bench, source, "s5cmd cp 's3://bench/plain/*'"),
        "rclone": _restore(bench, source, f"rclone copy {rclone} s3:bench/plain"),
    }


def _size(bench: Bench) -> str:
    return f"{4 * bench.scale:g} GiB in 8 files"


def upload(bench: Bench) -> None:
    with bench.minio() as buckets:
        entrants = _uploads(buckets, _eight_files(bench), "s5cmd")
        race(f"Upload {_size(bench)}, HTTP", entrants, bench.repeats)


def https(bench: Bench) -> None:
    with bench.minio(tls=True) as buckets:
        entrants = _uploads(buckets, _eight_files(bench), "s5cmd", "rclone")
        race(f"Upload {_size(bench)}, HTTPS", entrants, bench.repeats)


def latency(bench: Bench) -> None:
    with bench.minio(latency=0.05) as buckets:
        entrants = _uploads(buckets, _eight_files(bench), "s5cmd")
        race(f"Upload {_size(bench)}, 50 ms added to each request", entrants, bench.repeats)


def restore(bench: Bench) -> None:
    out = bench.scratch / "out"
    with bench.minio() as buckets:
        entrants = _downloads(bench, buckets, _eight_files(bench))
        unchecked = "rclone copy --ignore-checksum s3:bench/plain"
        entrants["rclone, checking no hash"] = _restore(bench, _eight_files(bench), unchecked)
        # What no restore can beat: its own start and end, and the disk's time for the bytes.
        tiny = sharded_checkpoint(bench.scratch / "tiny", 1, 1000)
        once(f"ckptflow archive {tiny} {ARCHIVE}")
        entrants["ckptflow, a tiny save"] = _restore(bench, tiny)
        zeros = f"dd if=/dev/zero bs=16M count={bench.scaled(256)} oflag=direct of={out}/zeros"
        entrants["dd of zeros"] = Entrant(f"mkdir {out} && {zeros} && sync", lambda: remove(out))
        race(f"Download {_size(bench)}, then sync", entrants, bench.repeats)
    remove(out, tiny)


def _both_ways(bench: Bench, title: str, sources: dict[str, Path]) -> None:
    with bench.minio() as buckets:
        ups = {name: _uploads(buckets, path)["ckptflow archive"] for name, path in sources.items()}
        race(f"archive: {title}", ups, bench.repeats)
        once(f"ckptflow archive {' '.join(map(str, sources.values()))} {ARCHIVE}")
        downs = {name: _restore(bench, path) for name, path in sources.items()}
        race(f"restore: {title}", downs, bench.repeats)
    remove(bench.scratch / "out")


def one_file(bench: Bench) -> None:
    single = sharded_checkpoint(bench.scratch / "single", 1, bench.scaled(4 * GIB))
    _both_ways(bench, "one file against eight", {"1 file": single, "8 files": _eight_files(bench)})
    remove(single)


def memory(bench: Bench) -> None:
    sources = {
        f"{size * bench.scale:g} GiB": sharded_checkpoint(
            bench.scratch / f"gib-{size}", 8, bench.scaled(size * GIB // 8)
        )
        for size in (10, 1)
    }
    _both_ways(bench, "ten times the size", sources)
    remove(*sources.values())


def small_files(bench: Bench) -> None:
    count = bench.scaled(2000)
    source = sharded_checkpoint(bench.scratch / "small", count, 32_000)
    with bench.minio() as buckets:
        entrants = _uploads(buckets, source, "rclone", rclone="--transfers 16")
        race(f"Upload {count:,} files of 32 kB", entrants, bench.repeats)
        entrants = _downloads(bench, buckets, source, "--transfers 16")
        race(f"Download {count:,} files of 32 kB, then sync", entrants, bench.repeats)
    remove(bench.scratch / "out")


def folder(bench: Bench) -> None:
    source, out = _eight_files(bench), bench.scratch / "out"
    entrants = {
        "ckptflow archive": Entrant(
            f"ckptflow archive {source} --archive {out}", lambda: remove(out)
        ),
        "cp -r, sync": Entrant(f"cp -r {source} {out} && sync", lambda: remove(out)),
    }
    race(f"{_size(bench)} to a folder, durably", entrants, bench.repeats)
    remove(out)

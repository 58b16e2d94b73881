"""ckptflow and its peers on the same inputs, with MinIO on loopback."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    changes,
    commands,
    compression,
    health,
    histories,
    lock,
    routes,
    scaling,
    transfers,
    watching,
)
from benchmarks.bench import GIB, Bench
from ckptflow.telemetry import switch_off_telemetry
from tests.support import PROJECT

# A benchmark is a function of a `Bench` that hands its commands to `measuring.race`.
BENCHMARKS = {
    function.__name__.replace("_", "-"): function
    for function in (
        *(transfers.upload, transfers.https, transfers.latency, transfers.restore),
        *(transfers.one_file, transfers.folder, transfers.small_files, transfers.memory),
        *(commands.latest, commands.query, commands.first_pass, commands.nothing_new),
        commands.flow,
        *(compression.stored, compression.compressed, compression.link),
        *(health.values, health.values_bf16),
        *(lock.gil, lock.gil_bf16),
        *(histories.long_history, histories.idle_requests),
        *(scaling.many_saves, scaling.many_deleted),
        watching.watch,
        routes.routes,
        *(changes.against, changes.against_small),
    )
}


def _roomy_memory_disk() -> str | None:
    roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 14 * GIB
    return "/dev/shm" if roomy else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; else all")
    parser.add_argument("--repeats", type=int, default=5, help="rounds, in turning order")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--scratch", help="a folder on a disk with 30 GB free")
    parser.add_argument("--server-scratch", default=_roomy_memory_disk(), help="for MinIO's data")
    parser.add_argument("--against", type=os.path.abspath, help="a checkout, for `against`")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    with (
        tempfile.TemporaryDirectory(dir=options.scratch) as scratch,
        tempfile.TemporaryDirectory(dir=options.server_scratch) as server_scratch,
    ):
        _isolate(scratch)
        bench = Bench(
            Path(scratch), Path(server_scratch), options.repeats, options.scale, options.against
        )
        for name in options.names or BENCHMARKS:
            BENCHMARKS[name](bench)


def _isolate(scratch: str) -> None:
    for name in [name for name in os.environ if name.startswith(("AWS_", "CKPTFLOW_", "PREFECT_"))]:
        del os.environ[name]
    switch_off_telemetry()
    programs = [Path(sys.executable).parent, PROJECT / ".tools/bin", os.environ["PATH"]]
    os.environ.update(
        PATH=os.pathsep.join(map(str, programs)),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        PREFECT_HOME=f"{scratch}/prefect",
        PREFECT_SERVER_EPHEMERAL_ENABLED="true",
        PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="120",
    )
    os.chdir(scratch)


main()

"""How soon `watch` has a save stored, and what it costs while there is none."""

import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.bench import Bench, remove
from benchmarks.inputs import weights_checkpoint
from benchmarks.measuring import once, spread
from tests.proxy import Proxy
from tests.support import Archive

SAVES, EVERY, SIZE = 24, 5.0, 100_000_000
IDLE = 120.0  # seconds
_ARCHIVE = "s3://bench/watched"


def watch(bench: Bench) -> None:
    source, out = bench.scratch / "template", bench.scratch / "out"
    template = next(weights_checkpoint(source, "F32", bench.scaled(SIZE)).iterdir())
    with bench.minio() as buckets:
        alone = [_upload_alone(source, buckets.empty) for _ in range(max(5, bench.repeats))]
        with _watching(out):
            written = dict(_train(template, out))
            time.sleep(EVERY)
        stored = _manifest_times()
        _print_delays([stored[step] - at for step, at in written.items() if step in stored], alone)
        port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
        with Proxy(port) as proxy, _watching(out, AWS_ENDPOINT_URL=proxy.endpoint) as pid:
            _save(template, out, SAVES + 1)
            _print_idle(pid, proxy)
    remove(source, out)


@contextmanager
def _watching(out: Path, **variables: str) -> Iterator[int]:
    command = ["ckptflow", "watch", str(out), "--archive", _ARCHIVE]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        try:
            yield process.pid
        finally:
            process.terminate()
            process.communicate()


def _upload_alone(source: Path, empty) -> float:
    """The whole command, less what the same command takes when it has nothing to send."""
    command = f"ckptflow archive {source} --archive {_ARCHIVE}"
    seconds = once(command).wall - once(command).wall
    empty()
    return seconds


def _save(template: Path, out: Path, step: int) -> float:
    """In place, with the state file last. Returns the time of its last byte."""
    folder = out / f"checkpoint-{step}"
    shutil.copytree(
        template, folder, ignore=lambda *_: ["trainer_state.json"], copy_function=shutil.copyfile
    )
    with open(max(folder.iterdir(), key=lambda path: path.stat().st_size), "r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(step.to_bytes(4, "little"))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    written = time.time()
    remove(out / f"checkpoint-{step - 1}")
    return written


def _train(template: Path, out: Path) -> Iterator[tuple[int, float]]:
    began = time.monotonic()
    for step in range(1, SAVES + 1):
        time.sleep(max(0, began + step * EVERY - time.monotonic()))
        yield step, _save(template, out, step)


def _manifest_times() -> dict[int, float]:
    archive = Archive(_ARCHIVE)
    manifests = (json.loads(archive.store.get(key)) for key in archive.keys("/manifests/"))
    return {manifest["step"]: manifest["archived_at"] for manifest in manifests}


def _print_delays(delays: list[float], alone: list[float]) -> None:
    more = statistics.median(delays) - statistics.median(alone)
    print(f"\n`watch`, a save every {EVERY:g} s, of which the trainer keeps one")
    print(f"  archived: {len(delays)} of {SAVES}")
    print(f"  last byte to manifest: {spread(delays)} s")
    print(f"  the upload alone: {spread(alone)} s; watching adds {more:.2f} s", flush=True)


def cpu_seconds(pid: int) -> float:
    """With those of the children that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def _print_idle(pid: int, proxy: Proxy) -> None:
    quiet_since, seen = time.monotonic(), -1
    while time.monotonic() - quiet_since < 30:
        if seen != (seen := len(proxy.requests)):
            quiet_since = time.monotonic()
        time.sleep(1)
    cpu = cpu_seconds(pid)
    time.sleep(IDLE)
    share = (cpu_seconds(pid) - cpu) / IDLE
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    print(
        f"  idle for {IDLE:g} s: {share:.1%} of a core, {pages * os.sysconf('SC_PAGE_SIZE') >> 20} "
        f"MiB, {len(proxy.requests) - seen} requests",
        flush=True,
    )

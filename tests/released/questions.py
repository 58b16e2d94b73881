"""What is asked of a frozen archive: once of the release that wrote it, and ever after of today's.

`freeze.py` loads this beside the release's own tests, so it imports nothing of the project.
A question gets `ask`, which runs a command on a fresh copy and does not check its exit status.
"""

import fcntl
import hashlib
import os
import shutil
import tarfile
from contextlib import contextmanager
from pathlib import Path

# Records name a folder by a hash of its host and path, so run folders cannot be unpacked elsewhere.
HOME = Path("/tmp/ckptflow-frozen")
COLUMNS = (
    "name, step, rank, attempt, version, status, resumable, health, is_latest, pinned, damaged, "
    "archive_uri IS NOT NULL AS archived, expired_at IS NOT NULL AS expired, "
    "slimmed_at IS NOT NULL AS slimmed, compressed, size_bytes"
)


@contextmanager
def at_home():
    """`HOME`, empty and for this process alone."""
    descriptor = os.open(HOME.with_suffix(".lock"), os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        shutil.rmtree(HOME, ignore_errors=True)
        HOME.mkdir(mode=0o755)
        try:
            yield HOME
        finally:
            shutil.rmtree(HOME)
    finally:
        os.close(descriptor)


def unpack(tarball, into, below=""):
    with tarfile.open(tarball) as tar:
        tar.extractall(into, [each for each in tar if each.name.startswith(below)], filter="data")


def hashes(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(f.relative_to(folder)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def choice(result, folder):
    """The exit status, the printed path, and a hash of what is there: a name has many versions."""
    if result.status or not result.out:
        return {"status": result.status, "path": None, "content": None}
    path = os.path.relpath(result.out.strip(), folder)
    files = [each for each in hashes(folder).items() if each[0].startswith(path)]
    return {"status": 0, "path": path, "content": hashlib.sha256(repr(files).encode()).hexdigest()}


def by_run(ask, sql):
    result, found = ask("query", sql, "--json"), {}
    assert result.status == 0, result
    for row in result.json:
        found.setdefault(row.pop("run"), []).append(row)
    return found


def rows(ask):
    return by_run(ask, f"SELECT run, {COLUMNS} FROM checkpoints ORDER BY run, series, sequence")


def rebuilt(ask):
    result = ask("rebuild")
    assert result.status == 0, result
    return rows(ask)


def restored(ask, run, *flags):
    folder = Path("restored", run.replace("/", "-")).absolute()
    return choice(ask("restore", run, "--to", folder, *flags), folder)


def resumed(ask, run):
    folder = Path("resumed", run.replace("/", "-")).absolute()
    return choice(ask("resume", folder, "--name", run), folder)


def resumed_in_place(ask, folder, host, flags):
    return choice(ask("resume", HOME / folder, *flags, host=host), HOME / folder)


def files_of(ask, run, row):
    """The hashes of the checkpoint's files, without the run files and pointers beside it."""
    folder, name = Path("versions", run, row["version"]), row["name"]
    which = ["--checkpoint", name, "--version", row["version"]]
    if ask("restore", run, "--to", folder, "--copy", *which).status:
        return None
    return {path: digest for path, digest in hashes(folder).items() if path.startswith(name)}

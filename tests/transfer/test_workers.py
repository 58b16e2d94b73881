"""With many jobs, other processes move the pieces. They change no result."""

import os
import signal
import subprocess
import sys

import pytest

from ckptflow.sources.processes import all_processes
from ckptflow.transfer import workers
from tests.flows.support import alive, eventually
from tests.support import Archive, contents
from tests.tuning import Tuner, assert_tidy

pytestmark = pytest.mark.slow
MANY = ("--jobs", 9)


@pytest.fixture
def started(monkeypatch):
    """The workers so far. Any compressed transfer is worth them."""
    processes, start = [], workers._start
    monkeypatch.setenv("CKPTFLOW_COMPRESS", "true")
    monkeypatch.setattr(workers, "WORTHWHILE", 1)
    monkeypatch.setattr(workers, "usable_cores", lambda: 64)
    monkeypatch.setattr(workers, "_start", lambda at: processes.append(start(at)) or processes[-1])
    return processes


def assert_round_trip(archive, tmp_path, *flags):
    folder = Tuner(tmp_path / "exp").save(10, 20).folder
    archive("archive", folder, *flags)
    archive("restore", "exp", "--all", "--copy", "--to", "back", *flags)
    for name in ("checkpoint-10", "checkpoint-20"):
        assert contents("back", name) == contents(folder, name)
    archive.run(folder)
    assert_tidy(archive)


def test_workers_do_the_work_and_end_with_it(archive, tmp_path, started, monkeypatch):
    calls, call = [], workers.Workers.call

    def noted(self, work, *rest):
        calls.append((work.__name__, (answer := call(self, work, *rest)) is not None))
        return answer

    monkeypatch.setattr(workers.Workers, "call", noted)

    assert_round_trip(archive, tmp_path, "--jobs", 12)

    assert set(calls) == {("_store_piece", True), ("_fetch_piece", True)}
    assert {each.returncode for each in started} == {-signal.SIGKILL}


@pytest.mark.parametrize(
    ("cores", "flags"), [(64, ("--jobs", 8)), (8, MANY), (64, (*MANY, "--max-bandwidth", "1GB"))]
)
def test_few_jobs_few_cores_or_a_limit_need_none(
    location, tmp_path, started, monkeypatch, cores, flags
):
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    assert_round_trip(Archive(location), tmp_path, *flags)
    assert started == []


@pytest.mark.parametrize("program", ["/bin/false", "/no/such/python"])
def test_work_that_a_worker_leaves_is_done_here(archive, tmp_path, started, monkeypatch, program):
    start = workers._start

    def with_another_program(lines):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", program)
            return start(lines)

    monkeypatch.setattr(workers, "_start", with_another_program)
    assert_round_trip(archive, tmp_path, *MANY)


def test_a_damaged_piece_is_named_as_without_them(archive, tmp_path, started):
    archive("archive", Tuner(tmp_path / "exp").save(10).folder)
    key = min(key for key in archive.store.list("runs/") if "/_pieces/" in key)
    archive.store.put(key, bytes(archive.store.head(key).size))

    assert key in archive("restore", "exp", "--copy", "--to", "back", *MANY, status=3).err
    assert started


def test_none_outlives_a_killed_parent(tmp_path):
    script = """
import os, sys
from ckptflow.stores.locations import open_store
from ckptflow.transfer import objects, pacing, workers
workers.usable_cores = lambda: 64
with workers.started(open_store("a"), pacing.Pace(objects.TransferOptions(jobs=12)), 1 << 40):
    print(flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        parent.stdout.readline()
        children = [each.pid for each in all_processes() if each.parent == parent.pid]
        os.kill(parent.pid, signal.SIGKILL)

    assert len(children) == 3
    eventually(lambda: not alive(children), "the workers end")

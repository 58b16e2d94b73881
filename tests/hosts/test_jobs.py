"""Several `exec`s around the hosts of one job."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.flows.conftest import receiver, start  # noqa: F401
from tests.hosts.support import Cluster
from tests.support import PROGRAM, PROJECT


@pytest.fixture
def cluster(folder_archive, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_TIMERS__LEASE", "20s")
    return Cluster(folder_archive)


@pytest.fixture
def launch(cluster, start):  # noqa: F811
    def launch(node, last, *told, flags=(), **variables):
        disk, nodes = cluster.disks[node], cluster.nodes
        where = "--name", "exp", "--node", f"{node}/{nodes}", "--archive", cluster.archive.location
        job = sys.executable, "-m", "tests.hosts.job", disk, node, nodes, last, *told
        line = *PROGRAM, "exec", disk, *where, *flags, "--", *job
        return start(*line, PYTHONPATH=str(PROJECT), CKPTFLOW_HOST=f"h{node}", **variables)

    return launch


def statuses(jobs):
    return [job.process.wait(120) for job in jobs]


def starts_of(node):
    return [*map(int, Path(f"journal{node}").read_text().split())]


@pytest.mark.slow
def test_a_host_that_is_alone_says_so_while_it_runs_and_at_its_end(cluster, launch, receiver):  # noqa: F811
    timers = {"CKPTFLOW_TIMERS__ALARM": "1s", "CKPTFLOW_TIMERS__QUIET": "0.5s"}
    flags = "--wait", "3s"
    job = launch(0, 14, "alone=1", flags=flags, CKPTFLOW_WEBHOOK=receiver.url, **timers)

    assert receiver.wait_for(1)[0] == "upload_failed"
    assert job.process.poll() is None
    assert statuses([job]) == [3]
    assert "awaits node 1" in job.output
    cluster.archive("status", "--fail-on", "error", status=1)


@pytest.mark.slow
def test_hosts_of_three_speeds_finish_the_same_saves(cluster, launch):
    cluster.nodes, cluster.disks = 3, [*cluster.disks, Path("host2/out").absolute()]
    told = "size=500000", "keep=3", "pause=1.5"
    speeds = ("250kB/s", "150kB/s", "80kB/s")

    jobs = [launch(n, 30, *told, flags=("--max-bandwidth", at)) for n, at in enumerate(speeds)]

    assert statuses(jobs) == [0, 0, 0], [job.output for job in jobs]
    assert len(cluster.steps()) >= 4 and cluster.steps()[-1] == 30


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_one_hosts_nan_takes_all_back_to_the_last_good_save(cluster, launch, is_shared):
    cluster.disks = [cluster.disks[0]] * 2 if is_shared else cluster.disks

    jobs = [launch(n, 12, "nan=3", flags=("--restarts", 1)) for n in range(2)]

    assert statuses(jobs) == [0, 0], [job.output for job in jobs]
    assert starts_of(0) == starts_of(1) == [0, 2]
    assert cluster.archive.names(is_latest=True) == ["step_12"]
    assert len(cluster.archive.table("starts")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_host_that_hangs_follows_one_that_has_restarted(cluster, launch, is_shared):
    cluster.disks = [cluster.disks[0]] * 2 if is_shared else cluster.disks
    flags = "--restarts", 1

    jobs = [launch(0, 5, flags=flags), launch(1, 5, "crash=3", flags=flags)]

    assert statuses(jobs) == [0, 0], [job.output for job in jobs]
    assert starts_of(0) == starts_of(1) == [0, 3]
    assert "another host has started it anew" in jobs[0].output


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash_from=3", "nan_from=3"])
def test_all_hosts_try_the_save_before_one_that_crashes_the_job(cluster, launch, fault):
    assert statuses([launch(n, 3) for n in range(2)]) == [0, 0]

    jobs = [launch(n, 4, fault, flags=("--restarts", 3)) for n in range(2)]

    assert statuses(jobs) == [0, 0], [job.output for job in jobs]
    assert starts_of(0) == starts_of(1) == [0, 3, 3, 2]
    assert all("from step_2 (step 2), the save before step_3." in job.output for job in jobs)


@pytest.mark.slow
def test_a_job_that_ignores_its_save_is_stopped_on_all_hosts(cluster, launch):
    assert statuses([launch(n, 4) for n in range(2)]) == [0, 0]

    jobs = [launch(n, 40, "ignore=1", "pause=3", flags=("--restarts", 1)) for n in range(2)]

    assert statuses(jobs) == [3, 3], [job.output for job in jobs]
    assert starts_of(0) == starts_of(1) == [0, 4]
    assert cluster.archive.names(is_latest=True) == ["step_4"]


def _run_workers(cluster, start, node, *scripts):  # noqa: F811
    """One after the other, below a launcher that stays."""
    disk, where = cluster.disks[node], ("--archive", cluster.archive.location)
    line = *PROGRAM, "exec", disk, "--name", "exp", "--node", f"{node}/2", *where, "--"
    launcher = "; ".join(shlex.join([sys.executable, "-c", _WORKER + each]) for each in scripts)
    return start(*line, "sh", "-c", f"{launcher}; true", PYTHONPATH=str(PROJECT))


_WORKER = """
import os, time
from pathlib import Path
from tests.hosts.support import Cluster
def wait(name):
    while not os.path.exists(name):
        time.sleep(0.05)
def save(node):
    Cluster(None).save(30, on=[node], after=time.time() - Cluster(None).clock)
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_late_part_is_of_the_same_try_unless_its_writer_is_new(cluster, start, is_restarted):  # noqa: F811
    first = "wait('up'); save(0); time.sleep(8); Path('saved').touch(); wait('done')"
    idle, late = (
        "Path('up').touch(); wait('saved');",
        "save(1); time.sleep(6); Path('done').touch()",
    )
    second = (idle, late) if is_restarted else (idle + late,)

    jobs = [_run_workers(cluster, start, 0, first), _run_workers(cluster, start, 1, *second)]

    assert statuses(jobs) == [3 * is_restarted] * 2, [job.output for job in jobs]
    for node in range(2):
        cluster(node, "archive", status=None)
    assert cluster.steps() == ([] if is_restarted else [30])

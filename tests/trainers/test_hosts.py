"""Real two-process FSDP jobs meet a fault on one host, and end with an unbroken run's weights."""

import json
import shutil
import signal
from itertools import product
from pathlib import Path

import pytest

from tests.flows.support import eventually
from tests.hosts.support import Cluster
from tests.support import PROGRAM, Archive
from tests.trainers.support import ON_THIS_MACHINE, PYTHON, SCRIPTS

pytestmark = pytest.mark.trainers

SCRIPT = [PYTHON, SCRIPTS / "train_on_hosts.py"]
CASES = [
    *product(["collectives", "per-rank"], ["separate", "shared"], ["killed", "replaced", "nan"]),
    ("no-collectives", "separate", "replaced"),
]
_unbroken = {}


def result_of(job):
    assert job.process.wait(300) == 0, job.output
    return json.loads(job.output.rpartition("\nresult ")[2].partition("\n")[0])


def weights_of_an_unbroken_run(mode, start):
    if mode not in _unbroken:
        common = ON_THIS_MACHINE | {"RENDEZVOUS": str(Path("unbroken").absolute())}
        jobs = [start(*SCRIPT, mode, f"u{n}", 10, RANK=str(n), **common) for n in range(2)]
        [_unbroken[mode]] = {result_of(job)[1] for job in jobs}
    return _unbroken[mode]


@pytest.mark.parametrize(("mode", "disks", "fault"), CASES)
def test_both_hosts_go_on_from_the_last_good_save(minio_location, start, mode, disks, fault):
    cluster, weights = Cluster(Archive(minio_location)), weights_of_an_unbroken_run(mode, start)
    cluster.disks = [cluster.disks[0]] * 2 if disks == "shared" else cluster.disks
    common = ON_THIS_MACHINE | {
        "RENDEZVOUS": str(Path("job").absolute()),
        "FAULT": "nan" if fault == "nan" else "kill",
    }

    def launch(node, host):
        folder, where = cluster.disks[node], ["--node", f"{node}/2", "--archive", minio_location]
        line = [*PROGRAM, "exec", folder, "--name", "exp", *where, "--restarts", 1, "--"]
        line += [*SCRIPT, mode, folder, 10, "{checkpoint}"]
        return start(*line, RANK=str(node), CKPTFLOW_HOST=host, **common)

    jobs = [launch(0, "a"), launch(1, "b")]
    eventually(lambda: cluster.steps() == [2, 4], "the first saves")
    Path("job-go").touch()
    if fault != "nan":
        assert jobs[1].process.wait(300) == -signal.SIGKILL
        if (fault, disks) == ("replaced", "separate"):
            shutil.rmtree(cluster.replace(1))
        jobs[1] = launch(1, "b" if fault == "killed" else "c")

    is_lost = fault == "nan" or (fault, disks) == ("replaced", "separate")
    assert list(map(result_of, jobs)) == [[[1, 5 if is_lost else 7], weights]] * 2
    assert cluster.steps() == [2, 4, 6, 8, 10]

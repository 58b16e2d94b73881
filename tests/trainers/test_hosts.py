"""A real two-process FSDP job loses a host between a save and its upload."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.flows.support import eventually
from tests.hosts.support import Cluster
from tests.support import PROGRAM, Archive
from tests.trainers.support import ON_THIS_MACHINE, PYTHON, SCRIPTS

pytestmark = pytest.mark.trainers

SCRIPT = [PYTHON, SCRIPTS / "train_on_hosts.py"]


def result_of(job):
    assert job.process.wait() == 0, job.output
    return json.loads(job.output.rpartition("\nresult ")[2].partition("\n")[0])


@pytest.mark.parametrize("mode", ["collectives", "no-collectives", "per-rank"])
def test_both_hosts_go_on_from_the_last_whole_save(minio_location, start, tmp_path, mode):
    cluster, starts = Cluster(Archive(minio_location)), itertools.count()

    def launch(line_of, **of_node_1):
        common = ON_THIS_MACHINE | {
            "RENDEZVOUS": f"file://{tmp_path}/start-{next(starts)}",
            "GO": str(tmp_path / "go"),
        }
        return [
            start(*line_of(node), RANK=str(node), **common, **(of_node_1 if node else {}))
            for node in range(2)
        ]

    def under_exec(node):
        folder, where = cluster.disks[node], ["--node", f"{node}/2", "--archive", minio_location]
        line = [*PROGRAM, "exec", folder, "--name", "exp", *where, "--"]
        return [*line, *SCRIPT, mode, folder, 10, "{checkpoint}"]

    unbroken = [result_of(job)[1] for job in launch(lambda node: [*SCRIPT, mode, f"u{node}", 10])]
    jobs = launch(under_exec, HOLD_AT="6", KILL_AT="6")
    eventually(lambda: cluster.steps() == [2, 4], "the first saves")
    Path("go").touch()
    assert jobs[1].process.wait() == -signal.SIGKILL
    assert jobs[0].process.wait() != 0
    assert cluster.pending()[6]["awaited"] == [1]
    shutil.rmtree(cluster.replace(1))

    assert [result_of(job) for job in launch(under_exec)] == [[5, total] for total in unbroken]
    assert cluster.steps() == [2, 4, 6, 8, 10]
    assert cluster.pending()[6]["hopeless"]

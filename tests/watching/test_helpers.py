"""A direct pass over small new runs gives its steps to forked helpers, and nothing else shows."""

import errno
import json
import os
import signal
from pathlib import Path

import pytest

from ckptflow.sources.processes import all_processes, process
from ckptflow.watching import helpers
from tests.pipeline.rivals import Rival, eventually, manifests, stopped_at
from tests.support import Archive, Trainer, backdate, names

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]
PASS = ("run", "--direct", "runs")
RUNS = "abcd"


@pytest.fixture(autouse=True)
def trainers(tmp_path):
    return [Trainer(tmp_path / "runs" / run, seed=ord(run)).save(10, 20) for run in RUNS]


def with_two_helpers():
    helpers._FEWEST_RUNS = 2
    os.sched_getaffinity = lambda _: {0, 1}


def uploading(proxy, s3, *flags):
    """A pass that is sending a save of the run `a`, the gate, and the id of the sender."""
    rival, gate = stopped_at(
        proxy, s3, "PUT", "runs/a/_data/checkpoint-20", *PASS, *flags, prepare=with_two_helpers
    )
    (claim,) = s3.keys("runs/a/_meta/claims/")
    sender = json.loads(s3.store.get(claim))["holder"][1]
    return rival, gate, sender


def test_helpers_change_neither_the_output_nor_what_is_stored(proxy, s3, trainers):
    trainers[1].save(30, loss=float("nan"))
    trainers[2].path(20, "model.safetensors").write_bytes(b"cut short")
    backdate(trainers[2].path(20), trainers[2].clock)
    proxy.inject("forbidden", None, method="PUT", match="runs/d/_data/checkpoint-10.*model")
    proxy.inject("ignore_checksums", None)
    one, two = Archive(f"{s3.location}/ä"), Archive(f"{s3.location}/ö")

    alone = Rival(one, *PASS).result()
    rival, gate, sender = uploading(proxy, two)
    gate.opened.set()
    helped = rival.result()

    def alike(text):
        return text.replace("ö", "ä")

    assert sender != rival.pid
    assert helped.status == alone.status == 3
    assert alike(helped.out).splitlines() == alone.out.splitlines()
    assert sorted(alike(helped.err).splitlines()) == sorted(alone.err.splitlines())
    assert helped.err.count("does not verify checksums") == 1
    assert two.keys("/_data/") == one.keys("/_data/")
    assert manifests(two) == manifests(one)
    assert two.open_findings() == one.open_findings() != []
    for column in ("version", "status", "health", "is_latest"):
        ours, theirs = ([row[column] for row in a.table("checkpoints")] for a in (two, one))
        assert ours == theirs
    assert not any(two.store.list("locks/").values())


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)]
)
def test_no_helper_outlives_the_pass(proxy, s3, number, status):
    rival, gate, sender = uploading(proxy, s3)
    children = [each.pid for each in all_processes() if each.parent == rival.pid]
    assert sender in children

    os.kill(rival.pid, number)

    assert rival.result().status == status
    eventually(lambda: not any(map(process, children)))
    gate.opened.set()
    s3.run("runs")
    assert manifests(s3) == sorted(names(10, 20) * len(RUNS))


def test_a_helper_that_is_killed_fails_only_its_run(proxy, s3):
    rival, gate, sender = uploading(proxy, s3, "--json")

    os.kill(sender, signal.SIGKILL)

    result = rival.result()
    gate.opened.set()
    assert result.status == 3
    assert result.json["errors"] == ["runs/a: a process of ckptflow's was killed. Run again."]
    assert [run["archived"] for run in result.json["runs"][1:]] == [2, 2, 2]
    s3.run("runs")
    assert manifests(s3) == sorted(names(10, 20) * len(RUNS))


@pytest.mark.parametrize(
    "config", ["jobs = 4", 'max_bandwidth = "1GB/s"', "[expire]\nkeep_last = 5"]
)
def test_a_pass_with_limits_or_policies_does_its_own_work(proxy, s3, config):
    Path("ckptflow.toml").write_text(config)

    rival, gate, sender = uploading(proxy, s3)
    gate.opened.set()

    assert (sender, rival.result().status) == (rival.pid, 0)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_pass_that_cannot_fork_does_the_work_itself(s3, allowed):
    def at_a_limit():
        with_two_helpers()
        forks = [os.fork] * allowed

        def fork():
            if not forks:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            return forks.pop()()

        os.fork = fork

    result = Rival(s3, *PASS, prepare=at_a_limit).result()

    assert result.status == 0, result.err
    assert manifests(s3) == sorted(names(10, 20) * len(RUNS))

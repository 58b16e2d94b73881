"""What a pass asks of the store when nothing has changed, and that it still sees what has."""

import pytest

from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from tests.formats.builders import tf_run
from tests.idle_runs import KINDS, make_runs
from tests.support import LONG_AGO, Trainer, backdate, ckptflow, names, run_direct

FIXED = 10


def requests_of(proxy, command):
    proxy.requests.clear()
    result = command()
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}
    return len(proxy.requests), result


@pytest.mark.parametrize(
    "runs",
    [pytest.param(1, marks=pytest.mark.slow), len(KINDS), pytest.param(20, marks=pytest.mark.slow)],
)
def test_an_idle_pass_writes_nothing_and_asks_twice_a_run(proxy, tmp_path, runs):
    tree = make_runs(tmp_path, proxy.location, runs)

    ckptflow("run", "--direct", status=None)
    asked, idle = requests_of(proxy, lambda: ckptflow("run", "--direct", status=None))
    assert asked <= 2 * runs + FIXED
    assert ("rank_lag" in idle.out) == (runs <= 10)  # of more, only those with errors are listed
    asked, exit_hook = requests_of(proxy, lambda: ckptflow("archive", tree, status=3))
    assert asked <= 2 * runs + FIXED
    assert "rank 1 has not made the newest save" in exit_hook.err


def test_archive_is_as_cheap_where_no_pass_ever_runs(proxy, tmp_path):
    trainers = [Trainer(tmp_path / "tree" / name).save(1, 2) for name in "abc"]

    def archive():
        return ckptflow("archive", tmp_path / "tree", "--archive", proxy.location)

    archive()
    asked, idle = requests_of(proxy, archive)
    assert asked <= 2 * len(trainers) + 4
    assert idle.out.count("2 archived (nothing new)") == 3
    trainers[1].save(3)
    assert "3 archived (1 new" in archive().out


def test_archive_sends_again_what_the_archive_has_lost(folder_archive, trainer):
    folder_archive("archive", trainer.save(1).folder)
    folder_archive.store.delete(folder_archive.keys("/manifests/"))

    assert "1 new" in folder_archive("archive", trainer.folder).out


def test_a_lag_that_was_skipped_still_becomes_a_finding(folder_archive, tmp_path):
    for rank, steps in enumerate(([10, 20], [10])):
        tf_run(tmp_path / f"run/rank_{rank}", steps)
    backdate(tmp_path / "run", LONG_AGO)
    settings = Settings(archive=folder_archive.location, settle=600)

    def pass_after(seconds):
        workspace = Workspace(settings, clock=lambda: LONG_AGO + seconds)
        [run] = run_direct(workspace, [str(tmp_path / "run")]).runs
        return run.skipped, "rank_lag" in [finding.kind for finding in run.findings]

    expected = [(False, False), (True, False), (False, True), (True, True)]
    assert list(map(pass_after, (10, 20, 601, 602))) == expected


def test_an_earlier_start_is_left_alone_until_a_later_one_saves(folder_archive, tmp_path):
    (tmp_path / "ckptflow.toml").write_text("allow_same_disk = true\nprune = { keep_last = 3 }")
    first = Trainer(tmp_path / "exp/version_0").save(1, 2, 3)
    second = Trainer(tmp_path / "exp/version_1", seed=1, clock=first.clock).save(4)

    def two_passes():
        runs = [run for _ in range(2) for run in folder_archive.run(tmp_path / "exp")["runs"]]
        return [name for run in runs for name in run["pruned"]]

    def notes():
        store = folder_archive.store
        return [store.get(key) for key in store.list("catalog/_passes/")]

    assert two_passes() == names(1)
    before = notes()
    assert two_passes() == [] and notes() == before
    second.save(5)
    assert two_passes() == names(2)

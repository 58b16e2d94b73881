"""What a pass asks of the store when nothing has changed, and that it still sees what has."""

import os

import pytest

from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Policy, Settings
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
@pytest.mark.slow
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


class TwoFolders:
    """Of one run, which saves in the second now."""

    def __init__(self, archive, tree):
        self.archive, self.tree = archive, tree
        self.first = Trainer(tree / "first").save(1, 2, 3)
        self.second = Trainer(tree / "second", seed=1, clock=self.first.clock)
        self.loaded()
        archive("resume", self.second.folder, "--name", "job/first")
        self.second.save(4)
        for _ in range(3):
            self.loaded()

    def loaded(self, **settings):
        """The folders that a pass does not skip."""
        workspace = Workspace(Settings(archive=self.archive.location, **settings))
        result = run_direct(workspace, [str(self.tree)])
        assert result.errors == [] and {run.name for run in result.runs} == {"job/first"}
        return [os.path.basename(run.run.scan.root) for run in result.runs if not run.skipped]


@pytest.fixture
def job(folder_archive, tmp_path):
    return TwoFolders(folder_archive, tmp_path / "job")


def test_a_folder_is_not_loaded_for_the_saves_of_another(job):
    job.second.save(5)
    assert [job.loaded(), job.loaded()] == [["second"], []]

    job.archive("archive", job.second.save(6).folder)  # as a watcher's lane does
    assert [job.loaded(), job.loaded()] == [["second"], []]
    assert job.archive.stored_names() == names(1, 2, 3, 4, 5, 6)


@pytest.mark.parametrize("command", [("run", "--direct"), ("archive",)])
def test_a_resting_folder_still_repairs_the_archive(job, command):
    [row] = job.archive.table("checkpoints", step=1)
    job.archive.store.delete(lost := job.archive.keys(f"/manifests/{row['version']}"))

    job.archive(*command, job.second.save(5).folder.parent)

    assert job.archive.keys(f"/manifests/{row['version']}") == lost != []


def test_a_resting_folder_is_loaded_only_if_it_has_something_to_prune(job):
    def loaded():
        return job.loaded(prune=Policy(keep_last=2), allow_same_disk=True)

    job.archive("pin", "job/first", "--step", 1)
    assert [loaded(), loaded(), loaded()][-1] == []
    job.second.save(5)
    assert [loaded(), loaded(), job.first.steps] == [["second"], [], [1, 2, 3]]

    job.archive("unpin", "job/first", "--step", 1)

    assert [loaded(), loaded(), loaded()][-1] == []
    assert job.first.steps == [2, 3]

"""The table `starts`, and where a run's time went."""

import shutil

import pytest

from ckptflow import catalog
from ckptflow.archive.starts import ENDS
from ckptflow.model.starts import End
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from tests.support import Archive, Trainer

PARTS = ("training", "redone", "waiting", "resuming", "paused")


class Job:
    """It saves every ten minutes, and `resume` reads the same clock."""

    def __init__(self, folder, monkeypatch):
        self.archive, self.trainer = Archive(folder / "archive"), Trainer(folder / "exp")
        self.patch, self.ahead = monkeypatch, 0

    def start(self, *steps, waits=0):
        def now(_):
            return next(times, ready)

        self.trainer.clock += waits * 60
        times, ready = iter([self.trainer.clock + self.ahead]), self.trainer.clock + self.ahead + 60
        with self.patch.context() as patch:
            patch.setattr(Workspace, "now", now)
            self.archive("resume", self.trainer.folder, "--name", "exp")
        self.trainer.clock += 60
        return self.save(*steps)

    def save(self, *steps, after=600):
        if steps:
            self.archive.run(self.trainer.save(*steps, after=after).folder, "--name", "exp")
        return self

    def end(self, by, status=None, *, after=0):
        self.trainer.clock += after * 60
        ledger = Run.of(Workspace(Settings(archive=self.archive.location)), "exp").open_ledger()
        end = End(self.trainer.clock + self.ahead, by, status)
        ledger.write(ENDS, self.status()["starts"][-1]["start_id"], end)
        return self

    def status(self, run="exp"):
        return self.archive("status", run, "--json").json

    def minutes(self):
        run = self.status()["run"]
        parts = {name: run[f"{name}_hours"] for name in PARTS}
        assert min(parts.values()) >= 0
        assert sum(parts.values()) == pytest.approx(run["elapsed_hours"])
        assert run["useful_share"] == pytest.approx(parts["training"] / run["elapsed_hours"])
        return {name: round(hours * 60) for name, hours in parts.items() if hours > 1e-6}

    def ask(self, query):
        return catalog.open(f"{self.archive.location}/catalog").sql(query).to_pylist()


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


def eventful(job):
    job.start(100, 200, 300).end("signal", 143, after=5)
    job.start(waits=30).end("exit_status", 1, after=2)
    job.archive("rollback", "exp", "--step", 100)
    return job.start(350, waits=20).end("finished", 0, after=3)


@pytest.mark.slow
def test_the_time_of_a_run_adds_up_and_each_start_says_how_it_ended(job):
    assert eventful(job).minutes() == {"training": 23, "redone": 27, "waiting": 50, "resuming": 3}
    text = job.archive("status", "exp").out
    for part in ("50 min waiting for a machine", "signal SIGTERM", "exit status 1", "200 steps"):
        assert part in text

    job.archive.run(job.trainer.folder, "--name", "exp")
    assert [tuple(row.values()) for row in job.ask("SELECT parent_step, ended_by FROM starts")] == [
        (None, "signal"),
        (300, "exit_status"),
        (100, "finished"),
    ]
    assert job.ask("SELECT start_step, discarded_steps FROM attempts") == [
        {"start_step": 0, "discarded_steps": 200},
        {"start_step": 100, "discarded_steps": 0},
    ]


@pytest.mark.slow
def test_a_branch_that_is_taken_up_again_was_not_thrown_away(job):
    job.start(100, 200, 300).archive("rollback", "exp", "--step", 100)
    job.start(150).archive("rollback", "exp", "--step", 300)

    assert job.start(400).status()["run"]["discarded_steps"] == 50
    assert job.minutes() == {"training": 40, "redone": 10, "resuming": 3}


def test_a_run_may_be_partly_inferred(job):
    job.save(100, 200, 300).start()
    assert job.status()["run"]["training_hours"] is None  # no job is known to have followed

    job.save(400, 500, 600).save(700, after=6600).save(800, 900)
    assert [start["inferred"] for start in job.status()["starts"]] == [True, False]
    assert job.minutes() == {"training": 80, "resuming": 1, "paused": 100}


@pytest.mark.parametrize("ahead", [-7200, pytest.param(7200, marks=pytest.mark.slow)])
def test_a_wrong_clock_makes_no_time_negative(job, ahead):
    job.start(100, 200).end("vanished", after=1)
    job.ahead = ahead

    minutes = job.start(300, 400, waits=10).end("nan", after=1).minutes()
    assert minutes["training"] + minutes["redone"] == 42
    assert minutes["training"] >= 30


def test_a_start_without_a_save_has_its_row(job):
    job.start().end("hang", after=4)

    assert job.minutes() == {"redone": 4, "resuming": 1}
    assert "hang" in job.archive("status", "exp").out
    assert "hang" in job.archive("report").path.read_text()


def test_the_rows_follow_their_run(job):
    job.start(100).start(200)
    query = "SELECT run, parent_run FROM starts WHERE number = 2"

    job.archive("rename", "exp", "new")
    assert job.ask(query) == [{"run": "new", "parent_run": "new"}]
    shutil.rmtree(f"{job.archive.location}/catalog")
    job.archive("rebuild")
    assert job.ask(query) == [{"run": "new", "parent_run": "new"}]
    job.archive("forget", "new", "--apply")
    assert job.archive.table("starts") == []


def test_a_catalog_without_the_table_answers_with_the_same_columns(job):
    described = job.start(100, 200).ask("DESCRIBE starts")
    shutil.rmtree(f"{job.archive.location}/catalog/starts")

    assert job.ask("DESCRIBE starts") == described
    assert job.ask("SELECT latest_step, training_hours FROM runs") == [
        {"latest_step": 200, "training_hours": None}
    ]

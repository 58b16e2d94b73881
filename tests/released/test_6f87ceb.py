"""Archives that release 6f87ceb wrote open whole. `freeze.py` tells each run's history.

Only commands and the documented tables are used. The answers are the release's own, and are never
regenerated: where today's are meant to differ, a test says so.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.released import questions
from tests.released.questions import HOME, hashes
from tests.servers import client_of
from tests.shortcuts import sample
from tests.support import PROJECT, Trainer, ckptflow, names

FIXTURES = PROJECT / "tests/fixtures"
ANSWERS = {
    v: json.loads((FIXTURES / f"archive-6f87ceb-{v}.json").read_text()) for v in ("v1", "v2")
}
FOLDERS = {folder: v for v, then in ANSWERS.items() for folder in then["folders"]}
LAST_DAY = 1_701_000_000  # of the fixtures' clocks

both_formats = pytest.mark.parametrize("version", ANSWERS)
first_format_is_slow = pytest.mark.parametrize("version", sample(ANSWERS, "v2"))


class Frozen:
    """A fresh copy of a fixture, and the commands that work on it."""

    def __init__(self, version, into, monkeypatch, folders=()):
        questions.unpack(
            FIXTURES / f"archive-6f87ceb-{version}.tar.gz", into, ("archive", *folders)
        )
        self.location, self.then, self._patch = into / "archive", ANSWERS[version], monkeypatch

    def ask(self, *words, host="visitor", status=None):
        self._patch.setenv("CKPTFLOW_HOST", host)
        return ckptflow(*words, "--archive", self.location, status=status)

    def __call__(self, *words, host="visitor", status=0):
        return self.ask(*words, host=host, status=status)

    def on(self, folder, command, *flags, status=0):
        job = self.then["folders"][folder]
        return self(command, HOME / folder, *job["flags"], *flags, host=job["host"], status=status)

    def archived(self, run):
        return [row for row in questions.rows(self.ask)[run] if row["archived"]]

    def steps(self, run):
        return [row["step"] for row in self.archived(run)]

    def data(self, run):
        """The names of the checkpoints that have data, by the documented layout."""
        folders = (self.location / "runs" / run / "_data").glob("checkpoint-*")
        return sorted(each.name.rpartition("-")[0] for each in folders if hashes(each))

    def assert_restores(self, run):
        """Every version that the release could restore and that is still archived."""
        expected = self.then["files"][run]
        rows = [row for row in self.archived(run) if row["version"] in expected]
        found = {row["version"]: questions.files_of(self.ask, run, row) for row in rows}
        assert found and found == {version: expected[version] for version in found}


@pytest.fixture
def old(version, tmp_path, monkeypatch):
    """The archive alone, on a host that has none of its folders."""
    return Frozen(version, tmp_path, monkeypatch)


@pytest.fixture
def at_home(monkeypatch):
    """Unpacks an archive with some of its run folders, all where they were."""
    with questions.at_home():
        yield lambda *folders: Frozen(FOLDERS[folders[0]], HOME, monkeypatch, folders)


def answers_to(question, old, runs):
    return {run: question(old.ask, run) for run in runs}


def every_file(old):
    return {
        run: {r["version"]: questions.files_of(old.ask, run, r) for r in rows if r["archived"]}
        for run, rows in old.then["rebuilt"].items()
    }


@both_formats
def test_the_catalog_has_the_same_rows_and_reading_it_changes_nothing(old):
    before = hashes(old.location)

    assert questions.rows(old.ask) == old.then["rows"]
    assert hashes(old.location) == before


@pytest.mark.slow
@both_formats
def test_queries_reports_and_plans_change_nothing(old):
    before = hashes(old.location)

    for table in ("runs", "attempts", "files", "metrics", "events"):
        assert old("query", f"FROM {table}", "--json").json
    old("status")
    old("report")
    old("expire", "*", "--keep-last", 1)
    old("slim", "*", "--keep-full", 1)

    assert hashes(old.location) == before


@pytest.mark.parametrize("version", ["v1"])
def test_resume_makes_the_same_choices_in_the_hardest_histories(old):
    runs = ("restart", "rollback", "restore-step", "replaced", "wrong-clock", "pointer", "ranks")

    assert answers_to(questions.resumed, old, runs) == {r: old.then["resumed"][r] for r in runs}


@pytest.mark.slow
@both_formats
def test_resume_makes_the_same_choices(old):
    assert answers_to(questions.resumed, old, old.then["resumed"]) == old.then["resumed"]


@pytest.mark.slow
@both_formats
def test_restore_makes_the_same_choices(old):
    assert answers_to(questions.restored, old, old.then["restored"]) == old.then["restored"]


@first_format_is_slow
def test_every_version_restores_byte_for_byte(old):
    assert every_file(old) == old.then["files"]


@first_format_is_slow
def test_every_byte_verifies(old):
    assert "sound" in old("verify", "--deep").out


@pytest.mark.slow
@both_formats
def test_rebuild_gives_the_same_rows(old):
    assert questions.rebuilt(old.ask) == old.then["rebuilt"]


@pytest.mark.slow
@both_formats
def test_the_records_alone_give_the_same_rows_and_choices(old):
    shutil.rmtree(old.location / "catalog")

    assert questions.rebuilt(old.ask) == old.then["rebuilt_from_nothing"]
    assert answers_to(questions.resumed, old, old.then["resumed"]) == old.then["resumed"]


@pytest.mark.slow
@both_formats
def test_read_only_credentials_are_enough(old, proxy, s3_server):
    bucket, _, prefix = proxy.location.removeprefix("s3://").partition("/")
    for key in hashes(old.location):
        body = (old.location / key).read_bytes()
        client_of(s3_server).put_object(Bucket=bucket, Key=f"{prefix}/{key}", Body=body)
    proxy.inject("read_only", times=None)
    old.location = proxy.location

    assert questions.rows(old.ask) == old.then["rows"]
    assert answers_to(questions.restored, old, old.then["restored"]) == old.then["restored"]
    assert answers_to(questions.resumed, old, old.then["resumed"]) == old.then["resumed"]
    assert every_file(old) == old.then["files"]
    old("verify", "[!d]*", "--deep")  # only a writer can take back the record of `damaged`


# These hosts hold the part that a newer save lacks, and `resume` now sends it.
AS_BEFORE = [each for each in FOLDERS if each not in ("jobs/elm/nodes", "jobs/elm/pieces-nodes")]


@pytest.mark.parametrize("folder", sample(AS_BEFORE, "jobs/ash/two-writers"))
def test_a_job_resumes_in_its_own_folder_as_before(at_home, folder):
    old = at_home(folder)

    found = questions.resumed_in_place(old.ask, folder, **old.then["folders"][folder])

    assert found == old.then["resumed_in_place"][folder]


GOING_ON = [
    *("plain", "restart", "rollback", "rollback-ended", "rollback-undone", "rejected"),
    *("rejected-redone", "nan", "finished", "replaced", "wrong-clock", "edited", "copied-back"),
    *("broken", "expired", "upgraded", "uncataloged", "compressed", "slimmed"),
]
GOING_ON = [f"jobs/ash/{run}" for run in GOING_ON]
GOING_ON += ["jobs/elm/restore-step", "jobs/elm/elsewhere", "jobs/ash/first-name"]


@pytest.mark.parametrize("folder", sample(GOING_ON, "jobs/ash/rollback"))
def test_a_run_goes_on(at_home, folder):
    old = at_home(folder)
    run = old.then["folders"][folder]["flags"][1]
    step = int(old.on(folder, "resume").path.name.removeprefix("checkpoint-"))
    trainer = Trainer(HOME / folder, clock=LAST_DAY).save(step + 1, step + 2)

    old.on(folder, "run", "--direct")

    rows = questions.rows(old.ask)
    assert rows.keys() - old.then["rebuilt"].keys() <= old.then["rows"].keys()
    assert [row["step"] for row in rows[run] if row["is_latest"]] == [step + 2]
    assert {row["version"] for row in old.archived(run)} > old.then["files"][run].keys()
    assert hashes(old("resume", "empty", "--name", run).path) == hashes(trainer.path(step + 2))
    old.assert_restores(run)
    old("verify", run, "--deep")


@pytest.mark.slow
@pytest.mark.parametrize("run", ["plain", "restart", "edited", "pointer", "ranks", "compressed"])
def test_a_pass_over_an_unchanged_folder_changes_no_row(at_home, run):
    old = at_home(folder := f"jobs/ash/{run}")

    old.on(folder, "run", "--direct")

    assert questions.rows(old.ask)[run] == old.then["rows"][run]


UNSENT = {
    "uncataloged": [10, 20, 30],
    "never-cataloged": [10, 20],
    "upload-killed": [10, 20],
    "upload-failed": [10, 20],
    "intent-upload": [10, 20],
    "pieces-upload-killed": [10, 20],
    "prune-killed": [10, 20, 30],
}


@pytest.mark.parametrize("run", sample(UNSENT, "upload-killed"))
def test_a_pass_finishes_what_was_cut_short(at_home, run):
    old = at_home(folder := f"jobs/ash/{run}")

    old.on(folder, "run", "--direct")

    assert old.steps(run) == UNSENT[run]
    assert old.data(run) == names(*UNSENT[run])
    assert sorted(os.listdir(HOME / folder)) == names(*UNSENT[run])
    old("restore", run, "--to", "all", "--all", "--copy")
    assert hashes("all") == hashes(HOME / folder)
    old("verify", run, "--deep")


@pytest.mark.slow
@pytest.mark.parametrize("is_recent", [False, True])
def test_an_upload_whose_save_is_gone_is_cleared_once_its_claim_has_ended(at_home, is_recent):
    old = at_home(folder := "jobs/ash/upload-orphaned")
    (claim,) = old.location.glob("runs/upload-orphaned/_meta/intents/*")
    if is_recent:
        claim.touch()

    old.on(folder, "run", "--direct")

    assert old.steps("upload-orphaned") == [10]
    assert old.data("upload-orphaned") == names(10, 20)[: 1 + is_recent]


LEFT_AFTER_EXPIRY = {
    "expiry-undecided": [10, 20, 30, 40, 50],
    "expiry-final": [40, 50],
    "intent-expiry": [40, 50],
    "pieces-expiry-final": [40, 50],
}


@pytest.mark.parametrize("command", sample(["run", "expire"], "expire"))
@pytest.mark.parametrize("run", sample(LEFT_AFTER_EXPIRY, "intent-expiry"))
def test_a_killed_expiry_is_finished_only_if_it_was_final(at_home, run, command):
    old = at_home(folder := f"jobs/ash/{run}")

    if command == "run":
        old.on(folder, "run", "--direct")
    else:
        old("expire", run, "--keep-last", 9, "--apply")

    assert old.steps(run) == LEFT_AFTER_EXPIRY[run]
    assert old.data(run) == names(*LEFT_AFTER_EXPIRY[run])
    old.assert_restores(run)
    old("verify", run, "--deep")


@pytest.mark.slow
@pytest.mark.parametrize(("run", "whole"), [("slim-undecided", 5), ("slim-final", 2)])
def test_a_killed_slim_is_finished_only_if_it_was_final(at_home, run, whole):
    old = at_home(folder := f"jobs/ash/{run}")

    old.on(folder, "run", "--direct")

    slimmed = [row["slimmed"] for row in old.archived(run)]
    assert slimmed == [True] * (5 - whole) + [False] * whole
    assert len(list(old.location.glob(f"runs/{run}/_data/*/*/optimizer.pt"))) == whole
    old("verify", run, "--deep")


@pytest.mark.slow
@pytest.mark.parametrize("run", ["nodes", "pieces-nodes"])
@pytest.mark.parametrize("command", sample(["archive", "resume"], "archive"))
def test_the_missing_host_completes_a_save(at_home, run, command):
    old = at_home(*(folders := [f"jobs/ash/{run}", f"jobs/elm/{run}"]))
    assert [each["step"] for each in old("status", run, "--json").json["pending"]] == [30]

    old.on(folders[1], command)

    for node, folder in enumerate(folders):
        path = old("resume", f"new{node}", "--name", run, "--node", f"{node}/2").path
        assert hashes(path).items() >= hashes(HOME / folder / "checkpoint-30").items()
    old("verify", run, "--deep")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1"])
def test_a_killed_forget_is_finished(old):
    old("forget", "forget-killed", "--apply")

    assert hashes(old.location / "runs/forget-killed") == {}


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2"])
def test_a_killed_rename_is_finished(old):
    old("rename", "before-rename", "rename-killed")

    rows = questions.rows(old.ask)
    assert "before-rename" not in rows
    assert rows["rename-killed"] == old.then["rows"]["before-rename"]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1"])
def test_pins_marks_and_rollbacks_bind_expire(old):
    for run in ("expired", "marked", "rollback", "two-writers", "replaced"):
        old("expire", run, "--keep-last", 2, "--grace", "3d" if run == "marked" else 0, "--apply")

    assert old.steps("expired") == [20, 40, 50]
    assert old.steps("marked") == [40, 50]  # their grace began with the release's marks
    assert 10 in old.steps("rollback")
    assert len(old.steps("two-writers")) == 6
    assert 300 in old.steps("replaced")


@pytest.mark.slow
def test_what_was_acknowledged_or_handed_over_stays_so(at_home, monkeypatch):
    old = at_home("jobs/ash/acked", "jobs/ash/told")
    old.on("jobs/ash/acked", "run", "--direct")
    monkeypatch.setenv("CKPTFLOW_ON_ARCHIVED", '["touch", "handed-{step}"]')
    Trainer(HOME / "jobs/ash/told", clock=LAST_DAY).save(40)

    old.on("jobs/ash/told", "run", "--direct")

    gaps = "SELECT run, acknowledged_at FROM findings WHERE kind = 'timestamp_gap'"
    (gap,) = questions.by_run(old.ask, gaps)["acked"]
    assert gap["acknowledged_at"].startswith("2023-11")
    assert [each.name for each in Path().glob("handed-*")] == ["handed-40"]

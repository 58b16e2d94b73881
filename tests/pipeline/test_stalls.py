import shutil

import pytest

from ckptflow.config.loading import load_settings
from ckptflow.pipeline.archive import archive_run
from ckptflow.pipeline.catalog import catalog_run
from ckptflow.pipeline.parse import parse_for_a_pass
from ckptflow.runs.workspace import Workspace
from tests.support import run_direct


@pytest.fixture
def stalls(folder_archive, trainer):
    """Make a pass some minutes after the trainer's last save; the names of the open stalls."""

    def after(minutes):
        settings = load_settings(archive=folder_archive.location)
        workspace = Workspace(settings, clock=lambda: trainer.clock + minutes * 60)
        work = run_direct(workspace, [str(trainer.folder)])
        assert work.errors == []
        return [finding.name for _, finding in work.findings if finding.kind == "stalled"]

    trainer.save(10, 20, 30)
    return after


def test_a_stall_is_raised_once_and_resolved_by_a_save(stalls, trainer, folder_archive):
    assert [stalls(1), stalls(19), stalls(21), stalls(500)] == [[], [], *[["checkpoint-30"]] * 2]

    trainer.save(40, after=31000)

    assert stalls(1) == []
    [row] = folder_archive.table("findings", kind="stalled")
    assert row["severity"] == "error"
    assert row["resolved_at"] > row["first_seen"]


def test_a_slow_pass_is_no_stall(folder_archive, trainer):
    settings = load_settings(archive=folder_archive.location)
    trainer.save(10, 20, 30)
    work = parse_for_a_pass(
        Workspace(settings, clock=lambda: trainer.clock + 60), [str(trainer.folder)]
    )
    trainer.save(40, 50, 60)

    assert work.through(archive_run, catalog_run).errors == []

    assert folder_archive.stored_names()
    assert folder_archive.open_findings() == []


def test_a_broken_save_does_not_end_a_stall(stalls, trainer):
    stalls(1)
    trainer.save(40).path(40, "trainer_state.json").unlink()

    assert stalls(60) == ["checkpoint-30"]


def test_a_run_long_idle_when_first_seen_is_not_stalled(stalls):
    assert stalls(30) == stalls(900) == []


def test_a_schedule_also_catches_a_job_that_hung_just_before(stalls, tmp_path):
    (tmp_path / "ckptflow.toml").write_text('[sources.a]\npath = "exp"\nevery = "5m"')

    assert stalls(30) == ["checkpoint-30"]


def test_a_final_model_ends_the_run(stalls, trainer):
    stalls(1)
    shutil.copy2(trainer.save(40).path(40, "model.safetensors"), trainer.folder)

    assert stalls(900) == []


def test_the_user_can_mark_a_run_as_finished(stalls, folder_archive):
    assert stalls(1) + stalls(60) == ["checkpoint-30"]

    folder_archive("finish", "exp")

    assert folder_archive.open_findings() == []
    assert stalls(900) == []

"""The file lists of a long history stay out of memory, which changes nothing else."""

import tempfile
import tracemalloc
from functools import partial

import pytest

from ckptflow.catalog import file_lists
from ckptflow.model import shelved
from ckptflow.runs.loading import load
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from tests.long_history import FIRST_STEP, add_expired, save

SAVES, FILES = 30, 60


@pytest.fixture
def long_run(archive, trainer, monkeypatch):
    monkeypatch.setattr(shelved, "MANY_FILES", 100)
    monkeypatch.setattr(file_lists, "_ROWS_AT_ONCE", 250)
    save(trainer, FIRST_STEP, FILES)
    archive("archive", trainer.folder)
    add_expired(archive.store, trainer.folder, SAVES)
    return Run.of(Workspace(Settings(archive=archive.location)), "exp")


def held_by(run):
    tracemalloc.start()
    state = load(run)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return state.history.versions, size


@pytest.mark.parametrize(
    "location", ["s3", pytest.param("folder", marks=pytest.mark.slow)], indirect=True
)
def test_the_history_is_the_same_in_less_memory(long_run, archive, trainer, monkeypatch):
    for is_cataloged in (False, True):
        if is_cataloged:
            archive.run(trainer.folder)
        load(long_run)  # imports are not to be counted
        lean, less = held_by(long_run)
        with monkeypatch.context() as patch:
            patch.setattr(shelved, "MANY_FILES", 10**9)
            whole, more = held_by(long_run)
        assert lean == whole
        assert [row.size for row in lean] == [row.size for row in whole]
        assert less < more / 2

    before = archive.table("files")
    save(trainer, FIRST_STEP + 1, FILES)
    archive.run(trainer.folder)
    assert len(before) == (SAVES + 1) * FILES
    assert archive.table("files")[:-FILES] == before


@pytest.mark.parametrize("location", ["folder"], indirect=True)
def test_without_temporary_files_and_with_damage(long_run, archive, trainer, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(tempfile.TemporaryFile, dir="absent"))
    archive("rebuild")
    archive("pin", "exp", "--step", FIRST_STEP)
    before = archive.table("files")
    assert len(before) == (SAVES + 1) * FILES

    [key] = archive.store.list("catalog/files/")
    archive.store.put(key, archive.store.get(key)[:-100])
    save(trainer, FIRST_STEP + 1, FILES)
    assert key in archive("run", "--direct", trainer.folder, status=3).err
    archive("rebuild")
    assert archive.table("files")[:-FILES] == before

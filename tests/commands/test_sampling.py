"""`verify --sample`."""

import time
from pathlib import Path

import pytest

from ckptflow.commands.verify import verify
from ckptflow.errors import AccessDeniedError
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from ckptflow.stores.folder.store import FolderStore
from ckptflow.transfer.objects import Content, StoredObject
from ckptflow.transfer.sampling import sample
from tests.support import ckptflow, flip_a_byte


def objects(numbers):
    return [StoredObject(f"file-{n}", Content(1000, 10, ("",) * 100)) for n in numbers]


def test_a_round_reads_every_block_however_the_archive_grows():
    read, start = set(), 12345
    for day in range(20):
        stored = objects(range(10 + day))
        blocks, start = sample(stored, 0.05, start)
        read |= {(each.key, span.number) for each, span in blocks}
        assert 0.05 <= len(blocks) / (100 * len(stored)) < 0.08

    assert read >= {(each.key, number) for each in objects(range(10)) for number in range(100)}


@pytest.fixture
def rotten(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20, 30).folder)
    path = Path(folder_archive.store.uri(folder_archive.keys("model.safetensors")[0]))
    path.write_bytes(flip_a_byte(path.read_bytes()))
    return folder_archive


def test_samples_go_on_until_they_find_what_sizes_hide(rotten):
    assert "sound" in rotten("verify").out

    results = [rotten("verify", "--sample", "25%", "--json", status=None) for _ in range(4)]

    [first] = results[0].json["runs"]
    assert first["bytes"] / 4 <= first["sampled_bytes"] < first["bytes"]
    assert [finding["kind"] for finding in results[-1].json["findings"]] == ["corrupt"]
    assert results[-1].status == 1


def test_a_reader_who_cannot_write_moves_on_by_the_day(rotten, monkeypatch):
    def refuse(*_):
        raise AccessDeniedError("read-only")

    monkeypatch.setattr(FolderStore, "put", refuse)
    settings, now = Settings(archive=rotten.location), time.time()
    days = [Workspace(settings, clock=lambda day=day: now + day * 86400) for day in range(4)]

    assert any(verify(day, sample=0.25).findings for day in days)


@pytest.mark.parametrize("flags", [["1"], ["0%"], ["101%"], ["nan%"], ["1%", "--deep"]])
def test_a_sample_that_makes_no_sense_is_refused(flags):
    message = ckptflow("verify", "--sample", *flags, status=2).err

    assert "write it like 1%" in message or "takes no sample" in message

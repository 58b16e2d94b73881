"""Telling a directory from another of the same name."""

import os

import pytest

from ckptflow.model.checkpoints import NO_TOKEN
from ckptflow.sources import kernel
from ckptflow.sources.locations import LOCAL

pytestmark = pytest.mark.real_disk


def test_a_folder_keeps_its_id_when_it_is_renamed_or_written_to(tmp_path):
    os.mkdir("a")
    before = LOCAL.folder_id(f"{tmp_path}/a")
    os.rename("a", "b")
    (tmp_path / "b/file").write_text("x")
    os.utime("b", (1, 1))
    os.symlink("b", "link")
    assert LOCAL.folder_id(f"{tmp_path}/b") == LOCAL.folder_id(f"{tmp_path}/link") == before


def test_a_folder_made_anew_is_another(tmp_path):
    found = []
    for _ in range(20):
        os.mkdir("a")
        found.append(LOCAL.folder_id(f"{tmp_path}/a"))
        os.rmdir("a")
    if not all(each.is_sure for each in found):
        pytest.skip("this file system tells only inodes")
    assert len({each.key for each in found}) == 20


def test_the_machine_counts_only_on_a_local_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "is_local", lambda descriptor: True)
    local = LOCAL.folder_id(str(tmp_path))
    monkeypatch.setattr(kernel, "is_local", lambda descriptor: False)
    assert local.machine
    assert LOCAL.folder_id(str(tmp_path)) == local._replace(machine="")


def test_an_inode_alone_is_not_sure(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "birth_ns", lambda descriptor: None)
    monkeypatch.setattr(kernel, "generation", lambda descriptor: None)
    assert not LOCAL.folder_id(str(tmp_path)).is_sure


def test_only_a_folder_has_an_id(tmp_path):
    os.mkfifo("pipe")
    assert [LOCAL.folder_id(f"{tmp_path}/{name}") for name in ("pipe", "no", "\0")] == [None] * 3


def test_the_time_of_a_change_is_not_the_mtime(tmp_path):
    (file := tmp_path / "a").write_text("x")
    os.utime(file, (1, 1))
    assert LOCAL.changed_at(LOCAL.stat(str(file)).token) == pytest.approx(file.stat().st_ctime)
    assert LOCAL.changed_at(NO_TOKEN) is None

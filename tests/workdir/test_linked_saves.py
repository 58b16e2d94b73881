"""Checkpoints that are links to another disk."""

import os
import shutil
from types import SimpleNamespace

import pytest

from ckptflow.errors import CkptflowError
from ckptflow.scan.discovery import discover
from ckptflow.scan.result import ScanOptions
from ckptflow.workdir.pruning import deleting, reason_to_keep
from tests.support import Trainer, contents, names, torch_file


@pytest.fixture(autouse=True)
def _short_watch(monkeypatch):
    monkeypatch.setenv("CKPTFLOW_TIMERS__WRITER", "50ms")


@pytest.fixture
def disk(tmp_path):
    return Trainer(tmp_path / "disk", seed=1).save(10, 20, 30, 40)


@pytest.fixture(params=["folders", "files"])
def run(request, disk, tmp_path):
    (run := tmp_path / "exp").mkdir()
    for name in os.listdir(disk.folder):
        if request.param == "folders":
            (run / name).symlink_to(disk.folder / name)
        else:
            shutil.copytree(disk.folder / name, run / name, copy_function=os.symlink)
    return run


def saves_in(folder):
    return {r.name: [s.name for s in r.checkpoints] for r in discover(folder, ScanOptions())}


def test_they_are_resumed_from_and_archived_and_never_pruned(folder_archive, run, disk):
    before = contents(disk.folder)
    assert folder_archive("resume", run).path == run / "checkpoint-40"
    folder_archive.run(run)
    folder_archive.prune(run, "--keep-last", 1)
    folder_archive("restore", "exp", "--to", run)
    folder_archive("restore", "exp", "--to", "out", "--all")

    assert sorted(os.listdir(run)) == folder_archive.stored_names() == names(10, 20, 30, 40)
    assert (run / "checkpoint-40/optimizer.pt").resolve() == disk.path(40, "optimizer.pt")
    assert contents("out") == contents(disk.folder) == before


def test_deleting_refuses_them(run):
    save = discover(run, ScanOptions())[0].checkpoints[0]
    row = SimpleNamespace(id="0", name=save.name, checkpoint=save)
    assert "is a link" in reason_to_keep(run, save)
    with pytest.raises(CkptflowError, match="is a link"), deleting(run, row, None):
        pass


@pytest.mark.parametrize("harm", ["cut", "file gone", "disk gone"])
def test_a_restore_moves_the_link_aside(folder_archive, run, disk, harm):
    folder_archive.run(run)
    archived = contents(disk.folder, "checkpoint-40")
    if harm == "cut":
        os.truncate(disk.path(40, "model.safetensors"), 100)
    elif harm == "file gone":
        disk.path(40, "model.safetensors").unlink()
    else:
        shutil.rmtree(disk.folder)
    before = contents(disk.folder)

    assert folder_archive("resume", run).path == run / "checkpoint-40"

    assert not (run / "checkpoint-40").is_symlink()
    assert contents(run, "checkpoint-40") == archived
    assert contents(disk.folder) == before


def test_force_removes_only_the_link(folder_archive, run, disk):
    folder_archive.run(run)
    before = contents(disk.save(40).folder)
    folder_archive("restore", "exp", "--to", run, status=3)
    folder_archive("restore", "exp", "--to", run, "--force")
    assert contents(disk.folder) == before


def test_single_files_and_their_aliases(folder_archive, tmp_path):
    (run := tmp_path / "exp").mkdir()
    for epoch in (1, 2):
        (tmp_path / f"blob{epoch}").write_bytes(torch_file({"epoch": epoch, "optimizer": {}}))
        (run / f"epoch_{epoch}.pt").symlink_to(f"../blob{epoch}")
    (run / "best.pt").symlink_to("epoch_1.pt")
    (run / "pretrained_model.pt").symlink_to("../blob2")

    assert discover(run, ScanOptions())[0].links["best.pt"] == "epoch_1.pt"
    folder_archive.run(run)
    assert folder_archive.stored_names() == ["epoch_1.pt", "epoch_2.pt"]


def test_a_linked_tensorflow_bundle(folder_archive, real_run, tmp_path):
    source = real_run("tf1-saver")
    shutil.copytree(source, tmp_path / "exp", copy_function=os.symlink)
    folder_archive.run(tmp_path / "exp")
    assert folder_archive.stored_names() == [f"model.ckpt-{step}" for step in (150, 200, 250)]


def test_aliases_inputs_and_other_folders_are_no_saves(trainer, disk):
    links = {"checkpoint-20": disk.path(20), "best": "checkpoint-20", "last": disk.path(20)}
    links |= {"base_model": disk.path(30), "old": disk.folder, "checkpoint-50": disk.folder}
    for name, target in links.items():
        (trainer.save(10).folder / name).symlink_to(target)
    [found] = discover(trainer.folder, ScanOptions())
    assert [save.name for save in found.checkpoints] == names(10, 20)
    assert found.links == {"best": "checkpoint-20", "last": "checkpoint-20"}


def test_links_within_a_tree_make_no_second_run(run, disk, tmp_path):
    os.symlink("disk/checkpoint-10", "production")
    os.symlink("disk/checkpoint-10", "best")
    assert saves_in(tmp_path) == {f"{tmp_path.name}/disk": names(10, 20, 30, 40)}


def test_a_run_looks_the_same_in_a_tree_and_alone(trainer, disk, tmp_path):
    trainer.save(50).path(40).symlink_to(disk.path(40))
    lender, borrower = discover(tmp_path, ScanOptions())
    assert borrower.checkpoints == discover(trainer.folder, ScanOptions())[0].checkpoints
    assert lender.linked == ("checkpoint-40",)

"""`resume` and `archive`."""

import re
import shutil
import threading

from tests.support import Archive, ckptflow, contents, names, torch_file


def test_a_run_that_never_saved_prints_nothing(archive):
    assert archive("resume", "out", "--name", "exp").out == ""
    assert archive("resume", "other").out == ""


def test_the_archive_outranks_an_older_disk(folder_archive, real_run, tmp_path):
    source = real_run("tf-manager")
    stale = shutil.copytree(source, tmp_path / "stale")
    for file in stale.glob("ckpt-1200.*"):
        file.unlink()
    (stale / "checkpoint").write_text('model_checkpoint_path: "ckpt-1100"\n')
    folder_archive("archive", source, "--name", "exp")
    shutil.rmtree(source)

    assert folder_archive("resume", stale, "--name", "exp").path == stale / "ckpt-1200"
    assert ckptflow("latest", stale).path == stale / "ckpt-1200"


def test_a_newer_disk_is_left_alone(folder_archive, trainer):
    folder_archive("archive", trainer.save(10).folder)
    before = contents(trainer.save(20).folder)

    assert folder_archive("resume", trainer.folder).path == trainer.path(20)
    assert contents(trainer.folder) == before


def test_a_damaged_copy_is_set_aside_and_restored(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20).folder)
    whole = contents(trainer.path(20))
    trainer.path(20, "optimizer.pt").write_bytes(b"PK")

    assert folder_archive("resume", trainer.folder).path == trainer.path(20)
    assert contents(trainer.path(20)) == whole
    assert b"PK" in contents(trainer.folder / ".ckptflow-displaced").values()


def test_a_newer_part_of_a_save_is_not_displaced_by_an_archived_one(folder_archive, tmp_path):
    (tmp_path / "gan").mkdir()
    for attempt in range(2):
        for part in ("generator", "discriminator"):
            state = {"model": {}, "optimizer": {"param_groups": [attempt]}}
            (tmp_path / f"gan/{part}_step_100.pt").write_bytes(torch_file(state))
        if attempt == 0:
            folder_archive("archive", "gan")
    before = contents("gan")

    folder_archive("resume", "gan")

    assert contents("gan") == before


def test_only_broken_saves_are_no_fresh_start(folder_archive, trainer):
    trainer.save(10).path(10, "trainer_state.json").unlink()

    assert folder_archive("resume", trainer.folder, status=3).out == ""


def test_an_unreadable_manifest_is_no_fresh_start(folder_archive, trainer):
    folder_archive("archive", trainer.save(10).folder)
    folder_archive.store.put(folder_archive.keys("/manifests/")[0], b"{")

    assert "manifest" in folder_archive("resume", "new", "--name", "exp", status=3).err


def test_an_unmounted_archive_is_no_fresh_start(tmp_path):
    assert "mounted" in Archive(tmp_path / "mnt/archive")("resume", "out", status=3).err


def test_an_empty_folder_known_from_another_host_needs_a_name(folder_archive, trainer, monkeypatch):
    folder_archive("archive", trainer.save(10).folder)
    shutil.rmtree(trainer.folder)
    monkeypatch.setenv("CKPTFLOW_HOST", "next")

    for folder in (trainer.folder, "somewhere/exp"):
        assert "--name exp" in folder_archive("resume", folder, status=2).err
    assert folder_archive("resume", trainer.folder, "--name", "exp").path == trainer.path(10)


def test_the_exit_hook_fails_unless_the_newest_save_is_stored(folder_archive, trainer):
    state = trainer.save(10, 20).path(20, "trainer_state.json")
    data = state.read_bytes()
    state.unlink()
    said = folder_archive("archive", trainer.folder, status=3).err
    assert re.search(r"it is not whole \(missing .*, and last changed \d+ s ago.*--wait", said)
    assert "is broken" in folder_archive("archive", trainer.folder, "--settle", 0, status=3).err
    assert len(folder_archive.keys("/manifests/")) == 1

    threading.Timer(0.3, state.write_bytes, [data]).start()
    folder_archive("archive", trainer.folder, "--wait", "1m")

    assert len(folder_archive.keys("/manifests/")) == 2


def test_an_old_broken_save_does_not_fail_the_exit_hook(folder_archive, trainer):
    trainer.save(10, 20).path(10, "model.safetensors").write_bytes(b"")

    result = folder_archive("archive", trainer.folder, "--settle", 0, "--json").json

    assert result["runs"][0]["uploaded"] == names(20)

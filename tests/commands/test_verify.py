"""verify, repair and rebuild."""

import shutil

import pytest

from tests.support import contents, flip_a_byte, names


def test_each_wrong_object_is_named_and_the_next_pass_repairs_it(archive, trainer):
    archive.run(trainer.save(10, 20, 30).folder)
    rows = archive.table("checkpoints")
    missing, cut, flipped = archive.keys("model.safetensors")
    archive.store.delete([missing])
    archive.store.put(cut, b"short")
    archive.store.put(flipped, flip_a_byte(archive.store.get(flipped)))

    quick = archive("verify", status=1).out
    deep = archive("verify", "exp", "--deep", "--json", status=1).json["findings"]

    assert missing in quick
    assert cut in quick
    assert (flipped in quick) == archive.location.startswith("s3:")
    assert sorted((f["kind"], f["step"]) for f in deep) == [
        ("corrupt", 30),
        ("missing_file", 10),
        ("truncated", 20),
    ]
    assert flipped in archive("verify", status=1).out
    archive.run(trainer.folder)
    archive("verify", "--deep")
    assert archive.table("checkpoints") == rows
    assert archive.open_findings() == []
    assert len(archive.table("events", action="repaired")) == 3


def test_resume_passes_over_a_version_that_is_known_to_be_damaged(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    shutil.rmtree(trainer.folder)
    folder_archive.store.delete(folder_archive.keys("checkpoint-20/optimizer"))
    folder_archive("resume", trainer.folder, status=3)

    folder_archive("verify", status=1)

    assert folder_archive("resume", trainer.folder).path == trainer.path(10)


def test_a_lost_manifest_is_reported_and_its_data_left_alone(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    trainer.remove(10)
    data = folder_archive.keys("/_data/")
    folder_archive.store.delete(folder_archive.keys("/manifests/"))

    assert folder_archive("verify", status=1).out.count("the manifest") == 2
    folder_archive.run(trainer.folder)

    assert folder_archive.stored_names() == names(20)
    assert folder_archive.open_findings() == [("missing_file", "checkpoint-10")]
    assert folder_archive.keys("/_data/") == data


def test_a_damaged_state_file_is_repaired(folder_archive, real_run):
    folder_archive.run(source := real_run("tf-manager"))
    [key] = folder_archive.keys("/_state/")
    folder_archive.store.put(key, b"junk")

    assert key in folder_archive("verify", status=1).out
    folder_archive.run(source)

    assert folder_archive.store.get(key) == contents(source)["checkpoint"]
    folder_archive("verify")


@pytest.mark.parametrize("table", ["checkpoints", "files", "metrics"])
def test_a_damaged_catalog_stops_no_restore_and_is_rebuilt(folder_archive, trainer, table):
    folder_archive.run(trainer.save(20, 30, 10).folder)
    before = {name: folder_archive.table(name) for name in ("checkpoints", "files", "metrics")}
    [key] = folder_archive.store.list(f"catalog/{table}/")
    folder_archive.store.put(key, b"PAR1")
    folder_archive("restore", "exp", "--to", "out", "--weights-only")
    folder_archive.store.put(key, b"PAR1")

    folder_archive("rebuild")

    assert {name: folder_archive.table(name) for name in before} == before
    assert folder_archive.open_findings() == [("step_reset", "checkpoint-10")]


def test_a_damaged_catalog_holds_back_no_upload(folder_archive, trainer):
    folder_archive.run(trainer.save(10).folder)
    folder_archive.store.put(next(iter(folder_archive.store.list("catalog/files/"))), b"PAR1")

    assert "rebuild" in folder_archive.run(trainer.save(20).folder, status=3)["errors"][0]
    assert len(folder_archive.keys("/manifests/")) == 2

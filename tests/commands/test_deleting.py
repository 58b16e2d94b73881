"""prune, expire, pins and the config's policies."""

import os
import shutil

import pytest

from ckptflow.stores.buckets.store import BucketStore
from ckptflow.workdir import pruning
from tests.shortcuts import s3_is_slow
from tests.support import Archive, contents, flip_a_byte, names, safetensors

STEPS = range(10, 70, 10)


@pytest.mark.quick_cases(1)
def test_prune_prints_its_plan_and_acts_only_with_apply(archive, trainer):
    archive.run(trainer.save(*STEPS).folder)
    shutil.copytree(trainer.path(10), trainer.folder / "checkpoint-10.backup")
    before = contents(trainer.save(70).folder)

    plan = archive("prune", trainer.folder, "--keep-last", 3, "--json").json["plan"]
    archive.prune(trainer.folder)

    assert contents(trainer.folder) == before
    assert [each["name"] for each in plan if each["action"] == "delete"] == names(10, 20, 30, 40)
    assert "not archived" in plan[-1]["reason"]
    archive.prune(trainer.folder, "--keep-last", 3)
    assert sorted(os.listdir(trainer.folder)) == ["checkpoint-10.backup", *names(50, 60, 70)]
    assert archive.names(on_disk=False) == names(10, 20, 30, 40)
    assert [e["name"] for e in archive.table("events", action="pruned")] == names(10, 20, 30, 40)
    assert archive.open_findings() == []


def test_prune_takes_a_tensorflow_bundle_and_leaves_the_state_file(folder_archive, real_run):
    folder_archive.run(source := real_run("tf1-saver"))
    before = contents(source)

    folder_archive.prune(source, "--keep-last", 1)

    assert contents(source) == {path: data for path, data in before.items() if "150" not in path}
    folder_archive.run(source)
    assert folder_archive.names(status="complete", on_disk=False) == ["model.ckpt-150"]


def test_a_checkpoint_that_holds_something_unarchived_stays(folder_archive, trainer):
    trainer.save(10, 20, 30).path(10, "notes.md").symlink_to("elsewhere")
    folder_archive.run(trainer.folder)

    assert "notes.md is not archived" in folder_archive.prune("exp", "--keep-last", 1).out
    assert trainer.steps == [10, 20, 30]


def test_prune_refuses_an_archive_on_the_same_disk(folder_archive, trainer):
    folder_archive.run(trainer.save(*STEPS).folder)

    result = folder_archive("prune", trainer.folder, "--keep-last", 1, "--apply", status=2)

    assert "--allow-same-disk" in result.err
    assert trainer.steps == list(STEPS)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("harm", ["flipped", "deleted", "manifest"])
def test_what_the_archive_cannot_give_back_is_not_pruned(archive, trainer, harm):
    archive.run(trainer.save(10, 20, 30, 40).folder)
    [row] = archive.table("checkpoints", step=10)
    [key] = [key for key in archive.keys(row["version"]) if key.endswith("model.safetensors")]
    if harm == "manifest":
        archive.store.put(archive.keys(f"manifests/{row['version']}")[0], b"[]")
    elif harm == "deleted":
        archive.store.delete([key])
    else:
        archive.store.put(key, flip_a_byte(archive.store.get(key)))

    assert (
        "checkpoint-10 was not pruned"
        in archive.prune(trainer.folder, "--keep-last=1", status=3).err
    )
    assert trainer.steps == [10, 30, 40]

    archive.run(trainer.folder)
    archive.prune(trainer.folder, "--keep-last=1")
    assert trainer.steps == [30, 40]
    archive("verify", "--deep")


@pytest.mark.parametrize("change", ["content", "new file", "saved again"])
def test_a_change_at_the_last_moment_is_put_back(folder_archive, trainer, monkeypatch, change):
    folder_archive.run(trainer.save(10, 20, 30).folder)
    compare, expected = pruning._entries_of, {}

    def change_then_compare(aside):
        folder = aside[""]
        name = "notes.txt" if change == "new file" else "model.safetensors"
        (folder / "checkpoint-10" / name).write_bytes(safetensors(bytes(256)))
        expected.update(contents(folder))
        if change == "saved again":
            trainer.save(10)
        return compare(aside)

    monkeypatch.setattr(pruning, "_entries_of", change_then_compare)
    folder_archive.prune(trainer.folder, "--keep-last", 1, status=3)

    where = trainer.folder
    if change == "saved again":
        [where] = (trainer.folder / ".ckptflow-displaced").iterdir()
    assert contents(where, "checkpoint-10") == expected
    assert trainer.steps == [10, 20, 30]


def test_a_store_without_locks_is_reported_and_nothing_is_deleted(proxy, trainer, monkeypatch):
    archive = Archive(proxy.location)
    proxy.inject("ignore_conditions", times=None)
    listing = BucketStore.list
    monkeypatch.setattr(
        BucketStore, "list", lambda s, at, **k: {} if "tickets" in at else listing(s, at, **k)
    )

    assert "conditional" in archive("run", "--direct", trainer.save(*STEPS).folder).err
    assert "conditional" in archive.prune(trainer.folder, "--keep-last", 1, status=3).err
    assert archive.stored_names() == names(*trainer.steps) == names(*STEPS)


@s3_is_slow
def test_expire_spares_the_disk_and_pins_and_survives_a_rebuild(archive, trainer):
    archive.run(trainer.save(*STEPS).folder)
    archive("pin", "exp", "--step", 20)
    archive("pin", "exp", "checkpoint-30")
    archive("unpin", "exp", "--checkpoint", "checkpoint-30")
    trainer.remove(10, 20, 30, 50)
    objects = archive.keys()
    assert "Would delete 2" in archive("expire", "exp", "--keep-last", 1).out
    assert archive.keys() == objects

    archive("expire", "exp", "--keep-last", 1, "--apply")

    assert archive.stored_names() == names(20, 40, 50, 60)
    assert len(archive.keys("/_data/")) == 4 * 4
    assert "expired" in archive("restore", "exp", "--to", "out", "--step", 10, status=2).err
    tables = {name: archive.table(name) for name in ("checkpoints", "files", "metrics", "events")}
    assert [row["name"] for row in tables["checkpoints"] if row["expired_at"]] == names(10, 30)
    archive.store.delete([*archive.store.list("catalog/"), "runs.json"])
    archive("rebuild")
    assert {name: archive.table(name) for name in tables} == tables


def test_expire_does_not_trust_a_newest_version_that_is_gone(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20, 30, 40).folder)
    shutil.rmtree(trainer.folder)
    folder_archive("finish", "exp", "--gone")
    folder_archive.store.delete(folder_archive.keys("checkpoint-40/model"))

    folder_archive("expire", "exp", "--keep-last", 1, "--apply")

    assert folder_archive.stored_names() == names(20, 30, 40)


@s3_is_slow
def test_policies_are_the_last_stage_of_a_pass(archive, trainer, tmp_path):
    (tmp_path / "ckptflow.toml").write_text(
        'allow_same_disk = true\n[sources.a]\npath = "ex*"\nprune = { keep_last = 3 }\n'
        'expire = { keep_every = 40, keep_best = 1, metric = "eval_loss" }'
    )
    trainer.save(10, loss=0.1).save(20, 30, 40, 50, 60)

    [first] = archive.run()["runs"]
    [second] = archive.run(trainer.save(70, 80).folder)["runs"]

    assert (first["pruned"], first["expired"]) == (names(10, 20, 30), names(20, 30))
    assert (second["pruned"], second["expired"]) == (names(40, 50), names(50))
    assert trainer.steps == [60, 70, 80]
    assert archive.stored_names() == names(10, 40, 60, 70, 80)


@pytest.mark.slow  # the stores' contract covers more than a page of keys too
def test_more_than_a_thousand_objects(s3_location, trainer):
    archive = Archive(s3_location)
    trainer.save(10, 20, 30)
    for number in range(1050):
        trainer.path(10, f"extra-{number}.txt").write_text(str(number))
    archive.run(trainer.folder)
    assert archive("verify", "--json").json["runs"][0]["objects"] == 1062
    archive.store.delete(archive.keys("extra-999."))
    assert "extra-999" in archive("verify", status=1).out
    trainer.remove(10)
    archive.store.delete(archive.keys("/damaged/"))

    archive("expire", "exp", "--keep-last", 1, "--apply")

    assert len(archive.keys("/_data/")) == 8

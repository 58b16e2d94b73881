import json
import os
import re
import shlex
import shutil

import pytest

from ckptflow.pipeline import fetch
from tests.support import (
    DATA,
    LONG_AGO,
    REAL_RUNS,
    Archive,
    Trainer,
    ckptflow,
    contents,
    flip_a_byte,
    names,
    torch_file,
)


def mtimes(folder, paths):
    return {path: (folder / path).stat().st_mtime_ns for path in paths}


SHAPES = ("hf-trainer", "tf-manager", "orbax")  # folders, bundles of files, and nested folders


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("location", "name"),
    [("folder", name) for name in REAL_RUNS]
    + [pytest.param("s3", n, marks=() if n in SHAPES else pytest.mark.slow) for n in REAL_RUNS],
    indirect=["location"],
)
def test_every_real_run_comes_back_identical(archive, real_run, tmp_path, name):
    source = real_run(name)
    original, latest = contents(source), ckptflow("latest", source).path.relative_to(source)
    times = mtimes(source, original)
    archive.run(source)
    shutil.rmtree(source)

    assert archive("restore", name, "--to", "some").path == tmp_path / "some" / latest
    archive("restore", name, "--to", "all", "--all")

    assert contents("all") == original
    assert mtimes(tmp_path / "all", original) == times
    assert ckptflow("latest", "some").path == tmp_path / "some" / latest
    expected = json.loads((DATA / f"runs/{name}.expected.json").read_text())
    assert (
        not expected["best"] or name == "orbax" or (tmp_path / "some" / expected["best"]).exists()
    )
    assert contents("some").items() <= original.items()


def test_repeating_it_does_nothing(folder_archive, trainer, tmp_path):
    folder_archive.run(trainer.save(10, 20).save(30, best=10).folder)
    for selection in ((), ("--step", "20")):
        folder_archive("restore", "exp", "--to", "out", *selection)
        stamps = {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*") if path.is_file()}

        folder_archive("restore", "exp", "--to", "out", *selection)

        assert {p: p.stat().st_ctime_ns for p in tmp_path.rglob("*") if p.is_file()} == stamps
    assert sorted(e["name"] for e in folder_archive.table("events", action="restored")) == names(
        10, 20, 30
    )


def test_choosing(folder_archive, trainer):
    folder_archive.run(trainer.save(10, loss=0.5).save(20, loss=3.0).save(30).folder)
    first = contents(trainer.folder, "checkpoint-20")
    folder_archive.run(trainer.save(20).folder)
    old, _ = folder_archive.table("checkpoints", name="checkpoint-20")

    def restored(*selection):
        shutil.rmtree("out", ignore_errors=True)
        folder_archive("restore", "exp", "--to", "out", *selection)
        return contents("out")

    assert restored("--step", 20) == contents(trainer.folder, "checkpoint-20")
    assert restored("--step", 20, "--attempt", 1) == first
    assert restored("--checkpoint", "checkpoint-20", "--version", old["version"]) == first
    assert restored("--best", "eval_loss") == contents(trainer.folder, "checkpoint-10")
    assert restored("--best", "eval_loss", "--mode", "max") == first
    for wrong, hint in [
        (("--step", 25), "20, 30"),
        (("--checkpoint", "checkpoint-2"), "Did you mean checkpoint-20"),
        (("--best", "loss"), "eval_loss"),
        (("--step", 10, "--best", "eval_loss"), "only one"),
    ]:
        assert hint in folder_archive("restore", "exp", "--to", "out", *wrong, status=2).err
    assert "Did you mean exp" in folder_archive("restore", "epx", "--to", "out", status=2).err


def test_weights_only_keeps_config_and_tokenizer(folder_archive, real_run):
    folder_archive.run(source := real_run("hf-deepspeed"))

    path = folder_archive("restore", "hf-deepspeed", "--to", "out", "--weights-only").path

    files = set(contents(path))
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= files
    assert not [file for file in files if "optim" in file or "rng" in file or "sched" in file]
    folder_archive("restore", "hf-deepspeed", "--to", "out")
    assert contents("out") == contents(source, "checkpoint-15")


def test_other_content_is_replaced_only_by_force(folder_archive, trainer, tmp_path):
    folder_archive.run(trainer.save(10).folder)
    other = contents(Trainer(tmp_path / "out", seed=1).save(10).folder)

    assert "--force" in folder_archive("restore", "exp", "--to", "out", status=3).err
    assert contents("out") == other

    folder_archive("restore", "exp", "--to", "out", "--force")
    assert contents("out") == contents(trainer.folder)


@pytest.mark.parametrize("path", ["../escape", "/tmp/escape", "checkpoint-10/../../escape", ""])
def test_a_manifest_cannot_lead_out_of_the_target(folder_archive, trainer, tmp_path, path):
    folder_archive.run(trainer.save(10).folder)
    [key] = folder_archive.keys("/manifests/")
    manifest = json.loads(folder_archive.store.get(key))
    manifest["files"][0]["path"] = path
    folder_archive.store.put(key, json.dumps(manifest).encode())

    assert "not a valid manifest" in folder_archive("restore", "exp", "--to", "a/out", status=3).err
    assert contents(tmp_path / "a") == {}


def test_a_link_in_the_target_cannot_lead_out_of_it(folder_archive, trainer, tmp_path):
    folder_archive.run(trainer.save(10).folder)
    (tmp_path / "outside").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/checkpoint-10").symlink_to(tmp_path / "outside")

    assert "outside" in folder_archive("restore", "exp", "--to", "out", "--force", status=3).err
    assert contents(tmp_path / "outside") == {}


def test_a_damaged_checkpoint_never_appears(archive, trainer, tmp_path):
    archive.run(trainer.save(10).folder)
    [key] = archive.keys("model.safetensors")
    archive.store.put(key, flip_a_byte(archive.store.get(key)))

    assert "model.safetensors" in archive("restore", "exp", "--to", "out", status=3).err
    assert not (tmp_path / "out/checkpoint-10").exists()


def test_a_rollback_is_the_latest_until_the_run_saves_again(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20, 30).folder)

    folder_archive("restore", "exp", "--to", trainer.folder, "--step", 10)
    folder_archive.run(trainer.folder)

    assert folder_archive.names(is_latest=True) == names(10)
    assert ckptflow("latest", trainer.folder).path == trainer.path(10)
    assert folder_archive("resume", trainer.folder).path == trainer.path(10)
    assert folder_archive("resume", "elsewhere", "--name", "exp").path.name == "checkpoint-30"
    folder_archive.run(trainer.save(15).folder)
    assert folder_archive.names(is_latest=True) == folder_archive.names(attempt=2) == names(15)
    assert ckptflow("latest", trainer.folder).path == trainer.path(15)


def test_a_step_restored_elsewhere_does_not_turn_the_job_back(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)

    folder_archive("restore", "exp", "--to", "evaluation", "--step", 10)

    assert folder_archive("resume", "evaluation").path.name == "checkpoint-10"
    assert folder_archive("resume", trainer.folder).path == trainer.path(20)


def test_a_restored_folder_continues_the_run(folder_archive, trainer, tmp_path):
    folder_archive.run(trainer.save(10, 20).folder)
    folder_archive("restore", "exp", "--to", "next")

    result = folder_archive.run(Trainer(tmp_path / "next", clock=trainer.clock).save(30).folder)

    assert result["runs"][0]["uploaded"] == names(30)
    assert folder_archive.names(run="exp") == names(10, 20, 30)


def test_a_tensorflow_state_file_works_in_the_new_folder(folder_archive, real_run, tmp_path):
    source = real_run("tf-ranks")
    state = source / "rank_01/checkpoint"
    state.write_text(state.read_text().replace('"iter', f'"{source}/rank_01/iter'))
    folder_archive.run(source)

    folder_archive("restore", "tf-ranks", "--to", "latest")
    path = folder_archive("restore", "tf-ranks", "--to", "old", "--step", 2000, "--rank", 1).path

    assert path == tmp_path / "old/rank_01/iter_ckpt_rank_01-2000"
    for folder, step in (("latest", 2500), ("old", 2000)):
        for rank in ("00", "01"):
            text = (tmp_path / folder / f"rank_{rank}/checkpoint").read_text()
            assert text.startswith(f'model_checkpoint_path: "iter_ckpt_rank_{rank}-{step}"\n')
            assert (tmp_path / folder / f"rank_{rank}/iter_ckpt_rank_{rank}-{step}.index").exists()


def test_deepspeed_and_megatron_get_their_pointers(folder_archive, real_run, tmp_path):
    source = real_run("hf-deepspeed")
    for step in (10, 15):
        tag = f"global_step{step}"
        shutil.copytree(source / f"checkpoint-{step}" / tag, tmp_path / "ds" / tag)
        rank = tmp_path / f"megatron/iter_{step:07d}/mp_rank_00"
        rank.mkdir(parents=True)
        shutil.copy2(source / f"checkpoint-{step}/scheduler.pt", rank / "model_optim_rng.pt")
    (tmp_path / "ds/latest").write_text("global_step15")
    (tmp_path / "megatron/latest_checkpointed_iteration.txt").write_text("15")
    folder_archive.run("ds", "megatron")

    for run in ("ds", "megatron"):
        folder_archive("restore", run, "--to", f"{run}-new")
        folder_archive("restore", run, "--to", f"{run}-old", "--step", 10)

    assert [(tmp_path / f"ds-{age}/latest").read_text() for age in ("new", "old")] == [
        "global_step15",
        "global_step10",
    ]
    trackers = [
        tmp_path / f"megatron-{a}/latest_checkpointed_iteration.txt" for a in ("new", "old")
    ]
    assert [tracker.read_text() for tracker in trackers] == ["15", "10"]


def test_a_link_comes_back_with_its_target(folder_archive, real_run):
    source, target = real_run("lightning"), "epoch=3-step=20-val_loss=0.296-v1.ckpt"
    (source / "last-v1.ckpt").unlink()
    (source / "last-v1.ckpt").symlink_to(target)
    folder_archive.run(source)

    folder_archive("restore", "lightning", "--to", "out")

    assert os.readlink("out/last-v1.ckpt") == target
    path = folder_archive("restore", "lightning", "--to", "out", "--step", 15).path
    assert os.readlink("out/last-v1.ckpt") == path.name


def test_read_only_credentials_are_enough(proxy, trainer):
    archive = Archive(proxy.location)
    archive.run(trainer.save(10, 20).folder)
    proxy.inject("read_only", times=None)

    archive("restore", "exp", "--to", "out", "--step", 10)

    assert archive("resume", "out", "--name", "exp").path.name == "checkpoint-10"
    assert archive("resume", "fresh", "--name", "exp").path.name == "checkpoint-20"
    assert "sound" in archive("verify", "--deep").out


def test_glacier_is_thawed_first(moto_location, moto_server, trainer):
    archive = Archive(moto_location)
    archive.run(trainer.save(10).folder, "--storage-class", "GLACIER")
    listing = moto_server.client().list_objects_v2(Bucket=moto_location.split("/")[2])["Contents"]
    assert {("/_data/" in each["Key"], each["StorageClass"]) for each in listing} == {
        (True, "GLACIER"),
        (False, "STANDARD"),
    }

    (error,) = archive("verify", "--deep", "--json", status=3).json["errors"]
    assert "data of checkpoint-10 is in cold storage" in error
    first = ckptflow(*shlex.split(error.partition(": ckptflow ")[2]), status=None)
    archive("restore", "exp", "--to", "out")  # moto thaws at once

    assert first.status == 0 or "That is: ckptflow restore exp " in first.err
    assert contents("out") == contents(trainer.folder)


@pytest.mark.parametrize("name", REAL_RUNS)
@pytest.mark.quick_cases(4)
def test_weights_only_leaves_what_loads(folder_archive, real_run, name):
    folder_archive.run(real_run(name))

    folder_archive("restore", name, "--to", "out", "--weights-only")

    rows = ckptflow("check", "out", "--settle", 0, "--json").json["checkpoints"]
    assert {row["status"] for row in rows} == {"complete"}


def test_the_parts_of_a_save_come_from_one_attempt(folder_archive, tmp_path):
    (tmp_path / "gan").mkdir()
    states = []
    for number, step in enumerate((100, 200, 100)):
        for part in ("generator", "discriminator"):
            path = tmp_path / f"gan/{part}_step_{step}.pt"
            path.write_bytes(torch_file({"model": {}, "optimizer": {"param_groups": [number]}}))
            os.utime(path, (LONG_AGO + 600 * number,) * 2)
        folder_archive.run("gan")
        states.append(contents("gan"))

    folder_archive("restore", "gan", "--to", "out", "--step", 100, "--attempt", 1)

    assert contents("out") == states[0]


def test_a_mended_state_file_lists_nothing_new_for_the_trainer_to_rotate(folder_archive, real_run):
    source = real_run("tf-manager")
    lines = (source / "checkpoint").read_text().splitlines(keepends=True)
    (source / "checkpoint").write_text("".join(lines[:1] + lines[2:5] + lines[6:]))
    (source / "ckpt-1200.index").write_bytes(b"")

    assert folder_archive("resume", source).path == source / "ckpt-1100"

    text = (source / "checkpoint").read_text()
    assert re.findall(r'"ckpt-(\d+)"', text) == ["1100", "1000", "1100"]


@pytest.mark.parametrize("command", [("restore", "exp", "--to"), ("resume", "--name", "exp")])
def test_what_was_just_fetched_is_not_read_again(folder_archive, tmp_path, monkeypatch, command):
    folder_archive("archive", Trainer(tmp_path / "exp").save(10).folder)
    shutil.rmtree("exp")
    monkeypatch.setattr("ckptflow.transfer.hashing.matches", lambda *call: pytest.fail(call[1]))

    folder_archive(*command, "out")

    assert [row["on_disk"] for row in folder_archive.table("checkpoints")] == [True]


@pytest.mark.parametrize("step", ["move_in", "clear_staging"])
def test_a_file_that_changes_right_after_its_fetch_is_read_again(
    folder_archive, tmp_path, monkeypatch, step
):
    folder_archive("archive", Trainer(tmp_path / "exp").save(10).folder)
    shutil.rmtree("exp")
    real, weights = getattr(fetch, step), tmp_path / "exp/checkpoint-10/model.safetensors"

    def and_write(*arguments):
        real(*arguments)
        data = weights.read_bytes()
        weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

    monkeypatch.setattr(fetch, step, and_write)
    read = []
    monkeypatch.setattr("ckptflow.transfer.hashing.matches", lambda *call: read.append(call[1]))

    folder_archive("restore", "exp", "--to", "exp")

    assert set(read) == {str(weights)}

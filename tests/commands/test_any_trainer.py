"""Restarts, run files and pointers of trainers that no format knows, through the commands."""

import json
import math
import os
import pickle
import shlex
import shutil

import pytest

from tests.commands.test_health import TIGHT, Floats
from tests.formats import builders as b
from tests.support import LONG_AGO, backdate, ckptflow, contents


@pytest.fixture
def archive(folder_archive):
    return folder_archive


def start(root, version, *steps, hparams="lr: 0.1\n", at=None):
    """One start of Lightning with its default folders."""
    folder = b.write(root / f"lightning_logs/version_{version}", {"hparams.yaml": hparams})
    for step in steps:
        path = folder / f"checkpoints/epoch=0-step={step}.ckpt"
        b.write(path.parent, {path.name: b.lightning_file(step, version=version)})
        backdate(path, LONG_AGO + (version * 10_000 if at is None else at) + step * 60)
    return path


def saves(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*.ckpt"))


def test_the_starts_of_a_run_are_one_at_their_root(archive, tmp_path):
    root = tmp_path / "exp"
    first, newest = start(root, 0, 10, 20), start(root, 1, 30, 40)
    start(root, 2, 50).write_bytes(b"PK\x03\x04 cut short")
    for command in ("latest", "resume"):
        result = archive(command, root)
        assert result.path == newest
        assert "attempts of one run" in result.err and "Passing over" in result.err
    assert {run["run"] for run in archive.run(root)["runs"]} == {
        f"exp/lightning_logs/version_{number}/checkpoints" for number in range(3)
    }
    shutil.rmtree(root)

    assert archive("resume", root).path == newest
    assert (newest.parent.parent / "hparams.yaml").is_file()
    for number, given in enumerate(("exp", root, root / "lightning_logs/version_1/checkpoints")):
        assert archive("restore", given, "--to", f"to{number}", "--copy").path.name == newest.name
    older = archive("restore", "exp", "--to", "old", "--step", 20, "--copy").path
    assert older == tmp_path / "old" / first.relative_to(root)


def test_a_start_on_each_of_three_machines(hosts, tmp_path):
    for version, host in enumerate("abc"):
        root = tmp_path / host / "out"
        found = hosts(host, "resume", root, "--name", "exp").out
        assert found.endswith(f"step={version * 10}.ckpt\n") if version else not found
        start(root, version, version * 10 + 10)
        hosts(host, "archive", root)


def test_retention_counts_the_saves_of_later_starts(archive, tmp_path):
    root = tmp_path / "exp"
    start(root, 0, 10, 20), archive("resume", root), start(root, 1, 30, 40)
    archive.run(root)
    rules = ("--keep-last", 1, "--min-keep", 1)

    archive.prune(root, *rules)
    assert saves(root) == ["lightning_logs/version_1/checkpoints/epoch=0-step=40.ckpt"]
    archive("expire", "exp", *rules, "--grace", "0s", "--apply")
    assert archive.stored_names() == ["epoch=0-step=40.ckpt"]
    assert "absent" not in archive("run", "--direct", root).err


def test_a_longer_experiment_deletes_nothing_of_the_one_before(archive, tmp_path):
    root = tmp_path / "exp"
    start(root, 0, 10, 20), start(root, 1, 30, 40)
    archive.run(root)
    rules = ("--keep-last", 1, "--min-keep", 1)

    archive.prune(root, *rules)
    archive("expire", "exp", *rules, "--grace", "0s", "--apply")

    last = [f"epoch=0-step={step}.ckpt" for step in (20, 40)]
    assert [path.rpartition("/")[2] for path in saves(root)] == last
    assert sorted(archive.stored_names()) == last


@pytest.mark.parametrize("second", [{"hparams": "lr: 0.2\n"}, {"at": 30}], ids=["lr", "at once"])
def test_a_sweep_over_versions_stays_separate(archive, tmp_path, second):
    root = tmp_path / "exp"
    start(root, 0, 10, 20), start(root, 1, 10, 20, **second)
    archive.run(root)

    for command in ("latest", "resume"):
        assert "holds 2 runs" in archive(command, root, status=2).err
    archive.prune(root, "--keep-last", 1, "--min-keep", 1)
    assert [path[-12:] for path in saves(root)] == ["step=20.ckpt"] * 2


def floats(root, version, *steps, scale=0.02):
    trainer = Floats(root / f"version_{version}", seed=version).save(*steps, scale=scale)
    for step in steps:
        backdate(trainer.path(step), LONG_AGO + version * 10_000 + step * 60)
    return trainer


@pytest.mark.parametrize("scale", [math.nan, 500])
def test_a_start_with_only_bad_saves_replaces_nothing(archive, tmp_path, scale):
    root = tmp_path / "exp"
    good = floats(root, 0, 10, 20).path(20)
    archive("resume", root)
    floats(root, 1, 30, 40, 50, scale=scale)

    assert archive("latest", root, "--deep").path == good
    assert archive("resume", root).path == good
    archive("archive", root)
    archive.prune(root, *TIGHT)
    archive("expire", "exp", *TIGHT, "--grace", "0s", "--apply")
    assert archive("latest", root).path == good
    assert archive("restore", "exp", "--to", "new", "--copy").path.name == good.name
    shutil.rmtree(root)
    assert archive("resume", root).path == good

    newest = floats(root, 2, 30, 40).path(40)
    archive("archive", root)
    archive.prune(root, *TIGHT)
    assert archive("resume", root).path == newest and not good.exists()


@pytest.mark.parametrize("scale", [math.nan, 500])
def test_stopping_at_a_bad_start(archive, tmp_path, monkeypatch, scale):
    good = floats(tmp_path / "exp", 0, 10, 20).path(20)
    floats(tmp_path / "exp", 1, 30, 40, scale=scale)
    monkeypatch.setenv("CKPTFLOW_ON_BAD", "stop")

    error = archive("resume", "exp", status=3).err
    ckptflow(*shlex.split(error[error.index("ckptflow reject") :])[1:])

    assert archive("resume", "exp").path == good


def test_values_that_cannot_be_read_are_no_error(archive, tmp_path):
    root = tmp_path / "exp"
    for step in (10, 20):
        files = {"policy.zip": b.zipped({"data": "{}"}), "params.pkl": pickle.dumps({"w": [step]})}
        backdate(b.write(root / f"checkpoint_{step}", files), LONG_AGO + step * 600)

    assert archive("resume", root).path == root / "checkpoint_20"
    archive.run(root)
    rows = archive.table("checkpoints")
    assert {(row["format"], row["status"], row["health"]) for row in rows} == {
        ("generic", "complete", None)
    }


def script_run(root, *steps, name="step_{}", parts=("actor.pt", "critic.pt")):
    for step in steps:
        folder = b.write(root / name.format(step), dict.fromkeys(parts, b.training_state(step)))
        backdate(folder, LONG_AGO + step * 600)
    return root


def test_a_missing_part_shows_after_the_earlier_saves_are_gone(archive, tmp_path):
    root = script_run(tmp_path / "exp", 1, 2)
    archive.run(root)
    for step in (1, 2):
        shutil.rmtree(root / f"step_{step}")
    script_run(root, 3, parts=["actor.pt"])

    archive.run(root)
    assert archive.open_findings() == [("missing_file", "step_3")]
    assert archive("resume", root).path.name == "step_2"

    archive.run(script_run(root, 4, parts=["actor.pt"]))
    assert archive.names(status="complete") == [f"step_{step}" for step in (1, 2, 3, 4)]


def test_a_save_by_resemblance_stays_one_when_it_is_alone(archive, tmp_path):
    root = script_run(tmp_path / "exp", 1, 2, name="2026-05-0{}_12-00-00")
    archive.run(root)
    archive.prune(root, "--keep-last", 1, "--min-keep", 1)
    restored = archive("restore", "exp", "--to", "new").path

    assert [path.name for path in root.glob("2026*")] == [restored.name]
    assert ckptflow("latest", root).path == root / restored.name
    assert ckptflow("latest", "new").path == restored
    assert "a part of the run exp" in archive("resume", root / "2026-05-01_12-00-00", status=2).err


def test_resume_takes_one_checkpoint_as_latest_does(archive, trainer):
    result = archive("resume", trainer.save(10, 20).path(10))
    assert result.path == trainer.path(10) and "nothing else was looked at" in result.err


def listing(*steps):
    entries = [{"dir": f"step_{step}", "loss": step} for step in steps]
    return json.dumps({"results": entries, "latest_result": entries[-1]})


def test_every_pointer_names_the_restored_save(archive, tmp_path):
    root = script_run(tmp_path / "exp", 1, 2)
    files = {"last_checkpoint": "/old/place/step_2", "latest_step.txt": "2\n"}
    b.write(root, files | {"checkpoint_manager.json": listing(1, 2)})
    (root / "latest").symlink_to("step_2")
    archive.run(root)

    for step, selection in ((2, ()), (1, ("--step", 1))):
        new = tmp_path / f"new{step}"
        path = archive("restore", "exp", "--to", new, *selection).path
        assert (new / "last_checkpoint").read_text() == str(path)
        assert (new / "latest_step.txt").read_text() == f"{step}\n"
        assert json.loads((new / "checkpoint_manager.json").read_text()) == json.loads(
            listing(step)
        )
        assert (new / "latest").resolve() == path == ckptflow("latest", new).path


def test_each_sister_folder_is_pointed_at_the_step_that_all_have(archive, tmp_path):
    root = tmp_path / "exp"
    for role, steps in (("_actor", (10, 20)), ("_critic", (10,))):
        for step in steps:
            backdate(b.deepspeed_checkpoint(root / role, step), LONG_AGO + step * 60)

    assert archive("resume", root).path.name == "global_step10"
    assert {path.read_text() for path in root.glob("*/latest")} == {"global_step10"}


TAKEN = {"config.yaml": "lr: 1", "tokenizer/vocab.txt": "a", ".hydra/config.yaml": "a: 1"}
LEFT = {
    **dict.fromkeys((".env", "aws_credentials.json", "keys/server.pem", "wandb/a.yaml"), "x"),
    **dict.fromkeys(("train.log", "logs/a.txt", "data/a.txt", "val.bin"), "x"),
    **dict.fromkeys(("venv/pyvenv.cfg", "venv/lib/a.py", "__pycache__/a.pyc"), "x"),
    "notes.txt": "-----BEGIN OPENSSH PRIVATE KEY-----",
}


def beside_saves(folder):
    return {path for path in contents(folder) if not path.startswith("checkpoint-")}


def test_run_files_come_back_with_any_save_and_replace_nothing(archive, trainer, tmp_path):
    b.write(trainer.save(10, 20).folder, TAKEN | LEFT)
    archive.run(trainer.folder)
    keys = archive.keys()
    archive.run(trainer.folder)
    assert archive.keys() == keys
    archive.run(b.write(trainer.folder, {"config.yaml": "lr: 22"}))

    archive("restore", "exp", "--to", "old", "--step", 10, "--copy")
    assert beside_saves("old") == set(TAKEN)
    assert contents("old")["config.yaml"] == b"lr: 22"
    archive("resume", b.write(tmp_path / "new", {"config.yaml": "mine"}), "--name", "exp")
    assert (beside_saves("new"), contents("new")["config.yaml"]) == (set(TAKEN), b"mine")


def test_include_and_exclude(archive, trainer, tmp_path):
    b.write(trainer.save(10).folder, TAKEN | LEFT)
    (tmp_path / "ckptflow.toml").write_text('exclude = "tokenizer"')
    archive(
        "archive",
        trainer.folder,
        "--include",
        "*.log",
        "--include",
        "logs/**",
        "--include",
        "*.pem",
    )

    archive("restore", "exp", "--to", "new")
    assert beside_saves("new") == {"config.yaml", ".hydra/config.yaml", "train.log", "logs/a.txt"}


def test_what_is_left_out_is_counted_and_listed(archive, trainer):
    b.write(trainer.save(10).folder, TAKEN | LEFT | {"large.md": ""})
    os.truncate(trainer.folder / "large.md", 51 << 20)
    archive.run(trainer.folder)

    for command in (("check", trainer.folder), ("status", "exp")):
        assert f"Left out of the archive: {len(LEFT) + 1} files" in archive(*command).out
        listed = archive(*command, "--left-out").out
        assert "large.md (too large" in listed and "venv/ (an environment, 2 files" in listed
    assert archive("status", "exp", "--json").json["left_out"]["files"] == len(LEFT) + 1


def test_a_damaged_run_file_is_found_and_stored_again(archive, trainer):
    archive.run(b.write(trainer.save(10).folder, TAKEN))
    archive.store.put(archive.keys("vocab.txt")[0], b"b")

    assert "vocab.txt was not restored" in archive("restore", "exp", "--to", "new", "--copy").err
    archive("verify", status=1)
    archive.run(trainer.folder)
    archive("verify")


def test_a_likely_save_beside_known_runs_is_archived(archive, tmp_path):
    root = script_run(tmp_path / "tree/known", 1).parent
    b.write(root, {"other/snap.xyz": bytes(range(256)), "other/skip.abc": bytes(range(256))})
    backdate(root / "other", LONG_AGO)

    archive.run(root, "--exclude", "*.abc")

    assert (len(archive.keys("snap.xyz")), archive.keys("skip.abc")) == (1, [])


def test_an_optimizer_that_is_written_over_is_archived_with_each_save(archive, tmp_path):
    root, states = tmp_path / "exp", {}
    for epoch in (1, 2, 3):
        states[epoch] = b.torch_file({"optimizer": b.OPTIMIZER, "epochs_run": epoch})
        files = {f"epoch_{epoch}/model.safetensors": b.safetensors_file(b"%d" % epoch)}
        for path, data in (files | {"recipe_state/recipe_state.pt": states[epoch]}).items():
            backdate(b.write(root, {path: data}) / path, LONG_AGO + epoch * 600)
        archive.run(root)
    assert archive.open_findings() == []

    archive.prune(root, "--keep-last", 1, "--min-keep", 1)
    assert sorted(os.listdir(root)) == ["epoch_3", "recipe_state"]
    path = archive("restore", "exp", "--to", "old", "--step", 1).path
    assert contents("old")["recipe_state/recipe_state.pt"] == states[1]
    assert ckptflow("latest", "old").path == path

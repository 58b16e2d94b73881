"""A pointer file that names no save is reported, and `resume` writes it anew."""

import json
import shutil

import pytest

from tests.formats import builders as b
from tests.support import ckptflow, contents

MALFORMED = {
    "garbage": lambda sound: b"oops!",
    "empty": lambda sound: b"",
    "binary": lambda sound: bytes(range(200, 256)) * 100,
    "zeros": lambda sound: bytes(len(sound)),
    "cut": lambda sound: b"x" if sound.isdigit() else sound[:6],
}
MANAGER = json.dumps({"latest_checkpoint": "checkpoint-20", "keep": 2}, indent=1)
TRACKER = "latest_checkpointed_iteration.txt"


def saved_with(make, folder, pointer, text):
    for step in (10, 20):
        make(folder, step)
    return b.write(folder, {pointer: text}) / pointer


POINTERS = {
    "one line": lambda at: saved_with(b.trainer_checkpoint, at, "latest", "checkpoint-20"),
    "json": lambda at: saved_with(b.trainer_checkpoint, at, "checkpoint_manager.json", MANAGER),
    "deepspeed": lambda at: saved_with(b.deepspeed_checkpoint, at, "latest", "global_step20"),
    "megatron": lambda at: saved_with(b.megatron_checkpoint, at, TRACKER, "20"),
    "tensorflow": lambda at: b.tf_run(at, [10, 20]) / "checkpoint",
}


def findings(folder):
    found = ckptflow("check", folder, "--json").json["findings"]
    return [(each["kind"], each["name"]) for each in found]


@pytest.mark.parametrize("kind", POINTERS)
@pytest.mark.parametrize(
    "how", ["garbage", *(pytest.param(how, marks=pytest.mark.slow) for how in [*MALFORMED][1:])]
)
def test_it_is_reported_and_mended(folder_archive, tmp_path, kind, how):
    pointer = POINTERS[kind](folder := tmp_path / "exp")
    sound, save = pointer.read_bytes(), ckptflow("latest", folder).path
    folder_archive("archive", folder)
    pointer.write_bytes(MALFORMED[how](sound))

    folder_archive.run(folder)
    assert folder_archive.open_findings() == [("bad_state_file", pointer.name)]
    for command in ("latest", "resume"):
        result = folder_archive(command, folder)
        assert (result.path, f" {pointer.name}: " in result.err) == (save, True)

    assert kind == "tensorflow" or pointer.read_bytes() == sound
    folder_archive.run(folder)
    assert folder_archive.open_findings() == []


@pytest.mark.parametrize(("name", "text"), [("latest", "checkpoint-20"), (TRACKER, "20")])
@pytest.mark.parametrize("is_lost", [False, True])
def test_one_that_was_never_sound(folder_archive, trainer, name, text, is_lost):
    folder = b.write(trainer.save(10, 20).folder, {name: "oops"})
    folder_archive("archive", folder)
    if is_lost:
        shutil.rmtree(folder)

    assert folder_archive("resume", folder).path == trainer.path(20)

    assert (folder / name).read_text() == text
    assert is_lost or b"oops" in contents(folder).values()


def test_one_that_is_cut_within_its_number_is_said(trainer):
    b.write(trainer.save(10, 20).folder, {"latest": "checkpoint-2"})

    result = ckptflow("latest", trainer.folder)

    assert result.path == trainer.path(20)
    assert "latest points to checkpoint-2, which is no known save" in result.err


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("latest", b"checkpoint-10\ncheckpoint-20\n"),
        ("latest", b"<<<<<<< HEAD\ncheckpoint-10\n=======\ncheckpoint-20\n>>>>>>> x\n"),
        ("latest", b"checkpoint-10checkpoint-20"),
        ("latest", b"checkpoint-10 garbage"),
        ("latest", bytes(70_000)),
        ("last_checkpoint", b"checkpoint-10\ngarbage"),
        ("last_checkpoint", b"checkpoint-10garbage"),
        ("last_checkpoint", b"checkpoint-10".ljust(70_000, b"\0")),
        ("latest.json", b'{"path": ""}'),
        ("latest.json", b'{"latest": null, "keep": 2}'),
    ],
    ids=lambda value: ascii(value[:28]),
)
def test_one_that_yields_no_save_is_mended(folder_archive, trainer, name, data):
    folder = b.write(trainer.save(10, 20).folder, {name: data})
    assert findings(folder) == [("bad_state_file", name)]

    assert folder_archive("resume", folder).path == trainer.path(20)

    assert (findings(folder), "checkpoint-20" in (folder / name).read_text()) == ([], True)


@pytest.mark.parametrize("name", ["latest", TRACKER, "checkpoint"])
def test_no_public_finding_quotes_a_private_one(folder_archive, tmp_path, name):
    folder = b.write(b.tf_run(tmp_path / "exp", [10]), {name: 'hush: "hush'})
    (folder / name).chmod(0o600)

    said = folder_archive("run", "--direct", folder).out

    [table] = (tmp_path / "archive/catalog/findings").iterdir()
    assert f"bad_state_file {name}" in said
    assert "hush" not in said or table.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("text", ["{}", "null", '{"latest": "oops"}', '{"step": "abc"}'])
def test_valid_json_that_names_nothing(trainer, text):
    folder = b.write(trainer.save(10).folder, {"latest.json": text})

    assert findings(folder) == [("bad_state_file", "latest.json")]


def test_files_of_a_like_name_are_left_alone(trainer):
    others = {
        "checkpoints.txt": "checkpoint-10\ncheckpoint-20\n",
        "last_checkpoint.txt": "step: 20\npath: checkpoint-20\n",
        "latest_ckpt": "epoch_20",
        "last_checkpoints.txt": "checkpoint-10\ncheckpoint-20\n",
        "newest_checkpoint": "# written by rank 0\n/runs/checkpoint-20\n2026-01-01 10:00:00\n",
        "last_ckpt": "checkpoint-20 loss=0.3",
        "latest_snapshot": b"weights" * 10_000,
        "latest.json": '{"loss": 0.3, "last_updated": "today", "last_checkpoint": null}',
        "last_epoch.txt": "3",
        "last_saved.txt": "Monday",
        "current_model.txt": "resnet",
        "resume": "",
    }

    assert findings(b.write(trainer.save(10, 20).folder, others)) == []

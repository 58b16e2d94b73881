"""Runs that the real frameworks wrote."""

import json
import re

import pytest

from tests.formats.support import DAMAGES, after_damage, messages, run_in, saves_in
from tests.support import DATA

RUNS = [
    *("hf-deepspeed", "hf-lora", "hf-sharded", "hf-trainer", "keras", "lightning", "orbax"),
    *("tf-manager", "tf-ranks", "tf-sharded", "tf1-saver", "torch-dcp", "torch-plain"),
]
NEVER_NEEDED = r"README\.md|zero_to_\w+\.py|commit_success\.txt"
OPTIONAL = (
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|training_args\.bin|rng_state\.pth"
    r"|.*\.meta|_sharding|process_0"
)


@pytest.mark.parametrize("name", RUNS)
def test_a_real_run_matches_its_expected_file(name, real_run):
    expected = json.loads((DATA / "runs" / f"{name}.expected.json").read_text())
    root = real_run(name)
    run, saves = run_in(root), saves_in(root, deep=True)
    assert not run.problems
    assert not any(save.problems or save.notes or not save.checkable for save in saves.values())

    final = saves.pop(".", None)
    others = final.files if final else run.state_files
    assert [file.path for file in others] == sorted(expected["other_files"])
    assert final is None or (final.resumable, final.step) == (False, None)
    assert saves.keys() == {checkpoint["name"] for checkpoint in expected["checkpoints"]}
    for checkpoint in expected["checkpoints"]:
        save = saves[checkpoint["name"]]
        paths = [file.path.removeprefix(f"{save.name}/") for file in save.files]
        assert paths == sorted(p.removeprefix(f"{save.name}/") for p in checkpoint["files"])
        counted = "epoch" if checkpoint["step"] is None else "step"
        assert (save.step, save.step_kind) == (checkpoint[counted], counted)
        assert save.rank == checkpoint.get("rank")
        assert (save.resumable is False) == checkpoint.get("weights_only", False)
        assert save.world_size == expected.get("world_size", save.world_size)
        assert save.recorded_at == checkpoint.get("timestamp", save.recorded_at)
        for metric, value in checkpoint.get("metrics", {}).items():
            # A Keras name holds the figure, but not what it measures.
            assert dict(save.metrics)["score" if name == "keras" else metric] == value

    latest = expected["latest"]
    if name.startswith("tf"):
        targets = list(latest.values()) if isinstance(latest, dict) else [latest]
        assert [pointer.target for pointer in run.pointers] == targets
    elif name.startswith(("hf", "lightning")):
        assert saves[latest].best == expected["best"]


@pytest.mark.parametrize("name", RUNS)
def test_damage_matrix(name, real_run):
    root = real_run(name)
    save = run_in(root).checkpoints[-1]
    unnoticed = []
    for file in save.files:
        base = file.path.rpartition("/")[2]
        if re.fullmatch(NEVER_NEEDED, base):
            continue
        ends_in_newline = base.endswith(".json") and (root / file.path).read_bytes()[-1:] == b"\n"
        # A restore reads the merged tree only, and these arrays are small enough to lie in it.
        is_optional = re.fullmatch(OPTIONAL, base) or "ocdbt.process_0" in file.path
        for damage in DAMAGES:
            if (damage, True) in (
                ("removed", bool(is_optional)),
                ("last byte cut", ends_in_newline),
            ):
                continue
            after = after_damage(root, save.name, file.path, damage)
            if after and not after.problems and after.resumable is not False:
                unnoticed.append((file.path, damage))
    assert unnoticed == []


def test_a_missing_last_rank_is_named(real_run):
    root = real_run("hf-deepspeed")
    for path in (root / "checkpoint-15").rglob("*"):
        if path.name.startswith(("rng_state", "zero_pp_rank_1")):
            path.unlink()
    assert "rank 1 of 2" in messages(saves_in(root)["checkpoint-15"])


def test_a_cut_between_the_zips_of_a_dcp_file_is_caught(real_run):
    root = real_run("torch-dcp")
    path = root / "step-15/__0_0.distcp"
    data = path.read_bytes()
    path.write_bytes(data[: data.index(b"PK\x05\x06") + 22])
    assert "__0_0.distcp: has" in messages(saves_in(root)["step-15"])

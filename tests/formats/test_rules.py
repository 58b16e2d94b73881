"""What a format says about restoring and moving its saves."""

import pytest

from ckptflow.formats import rules
from ckptflow.formats.containers.tf_state import parse_state, render_state
from ckptflow.formats.table import FORMATS
from ckptflow.model.checkpoints import Checkpoint, FileEntry, PointerFile, StateFile
from tests.formats import builders as b
from tests.formats import toy
from tests.formats.support import kinds, run_in, saves_in


def save_of(format_name, name, **fields):
    return Checkpoint(name, format_name, "series", **fields)


def weights_of(root):
    [save] = saves_in(root).values()
    return {file.path for file in rules.weights_only(save)}, {file.path for file in save.files}


def test_a_new_format_is_one_module_and_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", toy.FORMAT)
    files = {"a.toy/brain": "70", "a.toy/habits": "x", "b.toy/brain": "80", "NEWEST": "b.toy"}
    whole, broken = saves_in(b.write(tmp_path, files)).values()

    assert (whole.format, whole.step, whole.problems) == ("toy", 70, ())
    assert kinds(broken) == {"missing_file"}
    assert run_in(tmp_path).pointers == [("NEWEST", "b.toy")]
    assert rules.pointer_files(whole, 2.0, [], {}, False) == [PointerFile("NEWEST", b"a.toy", 2e9)]
    assert [file.path for file in rules.weights_only(whole)] == ["a.toy/brain"]


def test_an_unknown_format_gets_the_defaults():
    files = (FileEntry("a", "weights"), FileEntry("b", "optimizer"))
    save = save_of("of the future", "a", files=files)
    assert rules.weights_only(save) == files[:1]
    assert (rules.pointer_path(save), rules.pointer_files(save, 1, [], {}, False)) == (None, [])
    assert not rules.is_saved_in_parts(save)


@pytest.mark.parametrize("stage", [2, 3])
def test_only_zero_3_needs_its_optimizer_files_for_the_weights(tmp_path, stage):
    b.deepspeed_checkpoint(tmp_path, 10, stage=stage)
    wanted, every = weights_of(tmp_path)
    assert wanted == {path for path in every if stage == 3 or "optim" not in path}


def test_a_trainers_own_model_makes_the_tag_folder_needless(tmp_path):
    b.deepspeed_checkpoint(b.trainer_checkpoint(tmp_path, 10), 10, stage=3)
    wanted, _ = weights_of(tmp_path)
    assert "checkpoint-10/model.safetensors" in wanted
    assert not any("global_step" in path or path.endswith("latest") for path in wanted)


def test_no_file_is_left_out_from_under_one_index():
    files = (FileEntry("a", "weights"), FileEntry("b", "optimizer"))
    assert rules.weights_only(save_of("dcp", "a", files=files)) == files


def test_the_file_that_shows_a_save_moves_first():
    paths = ["a.data", "a.done", "a.index"]
    assert rules.move_order(paths) == ["a.index", "a.data", "a.done"]
    assert rules.move_order(paths, save_of("torch", "a", written_last="a.done")) == paths[::-1]


def test_names():
    names = ["Final.pt", "a.nemo", "final/a.pt"]
    assert [rules.ends_training(save_of("custom", name)) for name in names] == [True, True, False]
    assert rules.is_last_name("rank_0/a-last.ckpt") and not rules.is_last_name("last/a.pt")
    assert rules.is_needed_state_file("metadata/_ROOT_METADATA")
    assert not rules.is_needed_state_file(".gitattributes")


def test_a_tensorflow_list_gains_only_the_save_pointed_at():
    positions = {"r0/m-3": None, "r0/m-2": 1, "r0/m-1": 0, "r0/m-0": None, "r1/m-1": 0}
    beside = [(save_of("tensorflow", name, position=at), 5.0) for name, at in positions.items()]
    [file] = rules.pointer_files(beside[0][0], 5.0, beside, {}, False)
    assert (file.path, file.mtime_ns) == ("r0/checkpoint", 5e9)
    assert parse_state(file.data)[:2] == ("m-3", ["m-1", "m-2", "m-3"])


@pytest.mark.parametrize(("latest", "is_kept"), [("m-1", True), ("/gone/m-1", False)])
def test_an_archived_state_file_is_kept_if_it_works_anywhere(latest, is_kept):
    archived = StateFile(render_state(latest, [(latest, 1.0)]), 7)
    [file] = rules.pointer_files(
        save_of("tensorflow", "m-1"), 5, [], {"checkpoint": archived}, True
    )
    assert (file.data == archived.data, file.mtime_ns) == (is_kept, 7)


def test_megatrons_train_state_follows_its_tracker():
    save = save_of("megatron", "iter_0000010", step=10)
    tracker, state = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
    archived = {tracker: StateFile(b"10\n", 1), state: StateFile(b"state", 2)}
    assert rules.pointer_files(save, None, [], archived, True) == [
        PointerFile(tracker, b"10\n", 1),
        PointerFile(state, b"state", 2),
    ]
    assert rules.pointer_files(save, None, [], archived, False) == [
        PointerFile(tracker, b"10"),
        PointerFile(state, None, copy_of="iter_0000010/train_state.pt"),
    ]

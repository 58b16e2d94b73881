"""What is read from inside the files, and the limits on reading."""

import io
import math
import os
import pickle
import shutil
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.formats import tensorflow
from ckptflow.formats.common import reader
from ckptflow.formats.common.damage import DamageError
from ckptflow.formats.containers import pickles
from tests.formats import builders as b
from tests.formats.support import kinds, messages, run_in, saves_in


def only_save(folder, files=None):
    [save] = saves_in(b.write(folder, files or {})).values()
    return save


@pytest.mark.parametrize(
    ("name", "content", "step", "kind", "resumable"),
    [
        ("ckpt.pt", {"iter_num": 2000, "optimizer": b.OPTIMIZER}, 2000, "step", True),
        ("checkpoint-3.pth.tar", {"epoch": 3, "optimizer": b.OPTIMIZER}, 3, "epoch", True),
        ("epoch_3.pth", {"meta": {"epoch": 3, "iter": 900}, "state_dict": {}}, 900, "step", None),
        ("last.pt", {"epoch": -1, "model": {}, "optimizer": None}, None, "unknown", False),
        ("last.pt", {"epoch": 7, "adam": b.OPTIMIZER}, 7, "epoch", True),
        ("model.pt", {"model": {}, "solver": {"moments": []}}, None, "unknown", None),
        ("model.pt", {"state_dict": {"fc.weight": []}}, None, "unknown", False),
    ],
)
def test_facts_in_a_torch_file(tmp_path, name, content, step, kind, resumable):
    save = only_save(tmp_path, {name: b.torch_file(content)})
    assert (save.step, save.step_kind, save.resumable) == (step, kind, resumable)


def test_a_bare_state_dict_resumes_only_with_its_optimizer_file(tmp_path):
    assert only_save(tmp_path, {"model_5.pt": b.legacy_torch_file()}).resumable is False
    save = only_save(tmp_path, {"optim_5.pt": b.torch_file(b.OPTIMIZER)})
    assert (save.resumable, len(save.files)) == (True, 2)


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert only_save(tmp_path, {"model.pt": b.torch_file({"step": 4, "x": Trap()})}).step == 4
    assert not (tmp_path / "ran").exists()


def test_a_step_inside_a_bundle_outranks_a_save_counter(tmp_path):
    save = only_save(b.tf_bundle(tmp_path, "ckpt-3", global_step=3000))
    assert (save.step, save.step_kind) == (3000, "step")


def test_shards_left_by_an_earlier_save_do_no_harm(tmp_path):
    b.tf_bundle(b.tf_bundle(tmp_path, "ckpt-1", shards=3), "ckpt-1", shards=1)
    (tmp_path / "ckpt-1.data-00001-of-00003").unlink()
    assert not only_save(tmp_path).problems
    b.tf_bundle(tmp_path, "ckpt-1", shards=2)
    (tmp_path / "ckpt-1.data-00001-of-00002").unlink()
    assert "shard 1 of 2" in messages(only_save(tmp_path))


def test_the_old_single_file_form_is_checked(tmp_path):
    table = b.tf_table([(b"w", b.PAYLOAD)])
    assert not only_save(tmp_path, {"dqn-5": table, "dqn-5.meta": b"\x08\x01"}).problems
    assert kinds(only_save(tmp_path, {"dqn-5": table[:-1]})) == {"truncated"}


def test_hdf5_that_is_still_open_is_not_whole(tmp_path):
    assert "not closed" in messages(
        only_save(tmp_path, {"a.weights.h5": b.hdf5_file(still_open=True)})
    )


def test_trainer_metrics_belong_to_their_step(tmp_path):
    log = [
        {"step": 5, "loss": 2.0, "grad_norm": math.nan},
        {"step": 10, "eval_loss": 1.5},
        {"step": 15, "loss": 1.0},
    ]
    b.trainer_checkpoint(tmp_path, 10, log_history=log[:2], save_steps=500)
    b.trainer_checkpoint(tmp_path, 20, log_history=log, save_steps=500)
    first, second = saves_in(tmp_path).values()
    assert (dict(first.metrics), dict(second.metrics)) == (
        {"loss": 2, "eval_loss": 1.5},
        {"loss": 1},
    )
    assert "grad_norm is nan at step 5" in first.notes[0].message
    assert (first.problems, second.notes) == ((), ())


def test_a_stale_lightning_score_is_not_attributed_to_a_later_save(tmp_path):
    kept = {"/x/epoch=0-step=5.ckpt": 0.5}
    callbacks = {"cb": {"monitor": "val_loss", "current_score": 0.5, "best_k_models": kept}}
    for step, metrics in ((5, {"val_loss": 0.5}), (9, {})):
        save = only_save(tmp_path, {"last.ckpt": b.lightning_file(step, callbacks=callbacks)})
        assert dict(save.metrics) == metrics


def test_a_nan_in_a_name_is_noted(tmp_path):
    save = only_save(tmp_path, {"epoch=0-val_loss=nan.ckpt": b.lightning_file(1)})
    assert (save.problems, [note.kind for note in save.notes]) == ((), ["nonfinite_metric"])


def test_a_trainer_save_without_an_optimizer_is_whole_but_cannot_resume(tmp_path):
    (b.trainer_checkpoint(tmp_path, 10) / "optimizer.pt").unlink()
    save = only_save(tmp_path)
    assert (save.problems, save.resumable) == ((), False)


def test_a_missing_rank_is_reported_once(tmp_path):
    folder = b.trainer_checkpoint(tmp_path, 10, ranks=4)
    (folder / "rng_state_1.pth").unlink()
    (folder / "rng_state_3.pth").unlink()
    assert (
        messages(only_save(tmp_path)) == "missing ranks 1, 3 of 4: rng_state_1.pth, rng_state_3.pth"
    )


def test_sharded_fsdp_state_is_checked_inside_a_trainer_save(tmp_path):
    folder = b.trainer_checkpoint(tmp_path, 10, ranks=2)
    for name in ("model.safetensors", "optimizer.pt"):
        (folder / name).unlink()
    b.dcp_folder(folder / "pytorch_model_fsdp_0")
    b.dcp_folder(folder / "optimizer_0")
    assert (only_save(tmp_path).problems, only_save(tmp_path).resumable) == ((), True)
    (folder / "optimizer_0/__1_0.distcp").unlink()
    assert "rank 1 of 2: optimizer_0/__1_0.distcp" in messages(only_save(tmp_path))


def test_surplus_deepspeed_ranks_are_reported(tmp_path):
    b.deepspeed_checkpoint(tmp_path, 10, ranks=4)
    b.deepspeed_checkpoint(tmp_path, 10, ranks=2)
    assert "files of rank 2, 3 are there too" in messages(only_save(tmp_path))


def test_a_pipeline_layer_needs_all_its_slices(tmp_path):
    names = [
        f"layer_{layer}-model_{part}-model_states.pt"
        for layer in ("01", "03")
        for part in ("00", "01")
    ]
    b.write(b.deepspeed_checkpoint(tmp_path, 10), dict.fromkeys(names[:-1], b.torch_file()))
    assert names[-1] in messages(only_save(tmp_path))


def test_a_missing_last_megatron_stage_is_noticed(tmp_path):
    for stage in b.megatron_checkpoint(tmp_path, 10).glob("*_001"):
        shutil.rmtree(stage)
    assert "mp_rank_00_001/model_optim_rng.pt" in messages(only_save(tmp_path))


def test_megatrons_train_state_outranks_its_tracker(tmp_path):
    b.megatron_checkpoint(tmp_path, 10)
    assert run_in(tmp_path).pointers[0].target == "iter_0000010"
    b.write(tmp_path, {"latest_train_state.pt": b.torch_file({"step": 20})})
    assert [pointer.target for pointer in run_in(tmp_path).pointers] == ["iter_0000020"]


@pytest.mark.parametrize("content", ["", "\0\0\0", "a\nb"])
def test_a_garbled_pointer_file_is_a_finding(tmp_path, content):
    b.deepspeed_checkpoint(tmp_path, 10)
    run = run_in(
        b.write(tmp_path, {"latest": content, "latest_checkpointed_iteration.txt": content})
    )
    assert (run.pointers, [p.kind for p in run.problems]) == ([], ["bad_state_file"] * 2)


def test_dcp_without_an_optimizer_is_weights_only(tmp_path):
    assert only_save(b.dcp_folder(tmp_path, keys=["layers.0.weight"])).resumable is False


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("trainer_state.json", "[" * 100_000),
        ("model.safetensors", struct.pack("<Q", 2**40) + b"{}"),
        ("optimizer.pt", b"\x80\x02" + b"(" * 5000),
    ],
    ids=["json", "safetensors", "pickle"],
)
def test_absurd_files_are_refused(tmp_path, name, content):
    b.write(b.trainer_checkpoint(tmp_path, 10), {name: content})
    save = only_save(tmp_path)
    [refusal] = save.problems + save.notes
    assert refusal.kind == "unreadable" and "limit" in refusal.message


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_JSON_BYTES", 10)
    monkeypatch.setattr(tensorflow, "MAX_STATE_BYTES", 10)
    assert "limit of 10 bytes" in messages(only_save(b.trainer_checkpoint(tmp_path / "a", 1)))
    assert "limit of 10 bytes" in messages(run_in(b.tf_run(tmp_path / "b", [1])))


_plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(_plain, st.integers(0, 5))
def test_the_outline_of_plain_data_is_that_data(value, protocol):
    data = pickle.dumps(value, protocol)
    assert pickles.Outline(io.BytesIO(data), len(data)).value == value


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*b"()]}aesutdlRbQNK0123h\x00q\x85\x86\x81\x93\x94\x8eo"])))
def test_any_opcodes_are_outlined_or_refused(opcodes):
    data = bytes(opcodes) + b"."
    try:
        assert isinstance(pickles.Outline(io.BytesIO(data), len(data)).storages, list)
    except DamageError as error:
        assert error.kind in ("corrupt", "truncated")

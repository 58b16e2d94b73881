"""What counts as a run and as a checkpoint, and what is left alone."""

import errno
import os

import pytest

from ckptflow.errors import UsageError
from ckptflow.sources.locations import LOCAL
from tests.formats import builders as b
from tests.formats.support import kinds, messages, run_in, runs_in, saves_in


@pytest.fixture
def run(tmp_path):
    for step in (10, 20):
        b.trainer_checkpoint(tmp_path / "run", step)
    return tmp_path / "run"


def test_unusable_sources_are_refused_by_name(tmp_path):
    b.write(tmp_path, {"notes.txt": "hello", "empty": ""})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name in ("absent", "notes.txt", "empty", "pipe", "loop"):
        with pytest.raises(UsageError, match=name):
            runs_in(tmp_path / name)
    assert runs_in(tmp_path) == []


def test_things_that_only_look_like_checkpoints_are_ignored(tmp_path):
    tensors = b.torch_file([1, 2])
    b.write(
        tmp_path,
        {
            "data/train.pt": tensors,
            "data/00017.pt": tensors,
            "data/images.h5": b.hdf5_file(),
            "data/train-00000-of-00002": "records",
            "data/train.bin": "tokens",
            "data/docs.index": "faiss",
            "data/1/cat.png": "x",
            "out/features_epoch_3.pt": tensors,
            "out/epoch_3/sample.png": "x",
            "game/hero.png": "x",
            "game/hero.png.meta": "x",
            "bin/checkpoint": "#!/bin/sh\n",
            "env/pyvenv.cfg": "",
            "env/lib/model.pt": b.training_state(1),
            ".ckptflow-aside/model.pt": b.training_state(1),
            "store/ckptflow.json": "{}",
            "store/runs/a/model.pt": b.training_state(1),
            "excluded/model.pt": b.training_state(1),
            "tf/ckpt-1_temp/part-00000-of-00001.data-00000-of-00001": "x",
            "tf/ckpt-1.data-00000-of-00001.tempstate123": "x",
            "README.md": "Add this line:\n\nmodel.safetensors filter=lfs\n\nand commit.\n",
        },
    )
    assert runs_in(tmp_path, exclude=[tmp_path / "excluded"]) == []


def test_copies_beside_a_save_are_left_alone(tmp_path):
    for name in ("step-100", "step-100.backup", "foo-step-100", "step-100 (1)"):
        b.dcp_folder(tmp_path / name)
    assert list(saves_in(tmp_path)) == ["step-100"]
    assert [save.name for save in run_in(tmp_path / "step-100.backup").checkpoints] == ["."]


@pytest.mark.parametrize("name", ["checkpoint-5", "global_step5", "iter_0000005", "step-5"])
def test_a_first_save_that_wrote_nothing_is_a_save(name, tmp_path):
    (tmp_path / name).mkdir()
    [save] = run_in(tmp_path).checkpoints
    assert (save.step, kinds(save)) == (5, {"missing_file"})
    assert save.changed_at == (tmp_path / name).stat().st_mtime


def test_an_empty_step_is_known_by_its_siblings(tmp_path):
    b.orbax_step(tmp_path, 1)
    (tmp_path / "2").mkdir()
    save = saves_in(tmp_path)["2"]
    assert (save.format, kinds(save)) == ("orbax", {"missing_file"})


def test_staged_saves_are_never_whole(run):
    b.trainer_checkpoint(run, 30, name="tmp-checkpoint-30")
    b.orbax_step(run, 40).rename(run / "40.orbax-checkpoint-tmp")
    staged = [save for save in saves_in(run).values() if save.staging]
    assert [(save.step, bool(save.problems)) for save in staged] == [(30, True), (40, True)]


def test_an_unfinished_marker_holds_back_its_saves_on_every_rank(tmp_path):
    names = [f"mp_rank_0{rank}/gpt--step={step}.ckpt" for rank in (0, 1) for step in (1, 2)]
    b.write(tmp_path, {name: b.lightning_file(1) for name in names})
    b.write(tmp_path, {"gpt--step=2-unfinished": "", "gpt--step=3-unfinished": ""})
    marked = {name for name, save in saves_in(tmp_path).items() if save.problems}
    assert marked == {names[1], names[3], "gpt--step=3"}


def test_the_final_model_owns_only_its_files(run):
    model = {"config.json": "{}", "model.safetensors": b.safetensors_file()}
    b.write(run, model | {"trainer_state.json": "{}", "train.log": "x", "runs/events": "x"})
    assert [file.path for file in saves_in(run)["."].files] == list(model)


def test_a_diffusers_pipeline_is_one_model(tmp_path):
    files = {
        "model_index.json": "{}",
        "unet/config.json": "{}",
        "unet/diffusion_pytorch_model.safetensors": b.safetensors_file(),
    }
    b.accelerate_checkpoint(b.write(tmp_path, files), 500)
    run = run_in(tmp_path)
    assert [(save.name, save.problems) for save in run.checkpoints] == [
        (".", ()),
        ("checkpoint-500", ()),
    ]
    assert [file.path for file in run.checkpoints[0].files] == list(files)


def test_numbered_experiments_and_lora_sweeps_stay_runs(tmp_path):
    for name in ("iter_1", "rank_8", "rank_16"):
        b.trainer_checkpoint(tmp_path / "all" / name, 10)
    b.write(tmp_path / "all/exp_3", {"model.safetensors": b.safetensors_file()})
    names = [run.name for run in runs_in(tmp_path / "all")]
    assert names == ["all/exp_3", "all/iter_1", "all/rank_16", "all/rank_8"]


def test_a_tensorflow_checkpoint_is_found_by_its_index(tmp_path):
    run = run_in(b.tf_run(tmp_path, [1, 2]) / "ckpt-1.index")
    assert (run.only, run.pointers) == ("ckpt-1", [])


def test_real_files_outrank_a_listing(run):
    lines = [f"checkpoint-{step}/model.safetensors filter=lfs\n" for step in (10, 30)]
    b.write(run, {".gitattributes": "".join(lines)})
    listed = {name: save.listed for name, save in saves_in(run).items()}
    assert listed == {"checkpoint-10": False, "checkpoint-20": False, "checkpoint-30": True}


def test_links_are_aliases_unless_they_lead_to_a_save_outside(run, tmp_path):
    outside = b.trainer_checkpoint(tmp_path / "elsewhere", 99)
    links = {
        "best": "checkpoint-10",
        "model.safetensors": "checkpoint-20/model.safetensors",
        "checkpoint-99": outside,
        "up": "..",
        "last.ckpt": "last.ckpt",
    }
    for name, target in links.items():
        (run / name).symlink_to(target)
    (tmp_path / "current").symlink_to(run)
    found = run_in(tmp_path / "current")
    assert (found.name, found.root) == ("current", run)
    assert [save.step for save in found.checkpoints] == [10, 20, 99]
    assert found.links == {"best": "checkpoint-10", "model.safetensors": "checkpoint-20"}
    assert [(p.path, p.kind) for p in found.problems] == [("last.ckpt", "dangling_pointer")]


def test_a_link_from_elsewhere_in_the_source_protects_its_target(run, tmp_path):
    (tmp_path / "production").symlink_to(run / "checkpoint-10")
    assert run_in(tmp_path).linked_from_outside == {"checkpoint-10"}


@pytest.mark.parametrize("replace", [os.mkfifo, lambda path: path.symlink_to("scheduler.pt")])
def test_a_pipe_or_link_in_place_of_a_file_is_not_opened(run, replace):
    (run / "checkpoint-20/optimizer.pt").unlink()
    replace(run / "checkpoint-20/optimizer.pt")
    assert [kinds(save) for save in saves_in(run).values()] == [set(), {"unreadable"}]


def deny(function, suffixes):
    """Permissions do not bind root, which the tests may run as."""

    def denying(path):
        if str(path).endswith(suffixes):
            raise PermissionError(errno.EACCES, "Permission denied")
        return function(path)

    return denying


def test_an_unreadable_folder_costs_only_itself(run, monkeypatch):
    (run / "private").mkdir()
    monkeypatch.setattr(os, "scandir", deny(os.scandir, ("checkpoint-20", "private")))
    assert [kinds(save) for save in saves_in(run).values()] == [set(), {"unreadable"}]
    assert [(p.path, p.kind) for p in run_in(run).problems] == [("private", "unreadable")]


def test_an_unreadable_file_costs_only_its_save(run, monkeypatch):
    monkeypatch.setattr(LOCAL, "open", deny(LOCAL.open, "20/model.safetensors"))
    whole, denied = saves_in(run).values()
    assert not whole.problems
    assert "model.safetensors: cannot be read (Permission denied)" in messages(denied)


def test_names_that_are_not_utf8_keep_their_bytes(run):
    odd = os.fsdecode(b"caf\xe9")
    b.write(run, {f"checkpoint-20/{odd}": "x"})
    b.trainer_checkpoint(run / odd, 30)
    saves = saves_in(run)
    assert not any(save.problems for save in saves.values())
    assert f"checkpoint-20/{odd}" in [file.path for file in saves["checkpoint-20"].files]
    assert runs_in(run)[-1].name.endswith(r"/caf\xe9")


def test_a_pattern_finds_files_and_folders_of_unknown_content(tmp_path):
    b.write(tmp_path, {"snap_1.bin": "raw", "snap_2.bin": "", "dump-3/part": "raw"})
    saves = saves_in(tmp_path, ["snap_{step}.bin", "dump-{epoch}"])
    assert not saves["snap_1.bin"].checkable and not saves["snap_1.bin"].problems
    assert kinds(saves["snap_2.bin"]) == {"truncated"}
    assert (saves["dump-3"].step_kind, saves["dump-3"].checkable) == ("epoch", False)


def test_a_part_of_a_checkpoint_stands_for_the_whole(run):
    b.deepspeed_checkpoint(run / "checkpoint-20", 20)
    for part in ("model.safetensors", "global_step20"):
        found = run_in(run / "checkpoint-20" / part)
        assert (found.root, found.only) == (run, "checkpoint-20")


def test_an_export_does_not_swallow_the_run_around_it(tmp_path):
    b.write(b.tf_run(tmp_path, [1, 2]), {"saved_model.pb": b"\x08\x01", "common.pt": "x"})
    assert list(saves_in(tmp_path)) == ["ckpt-1", "ckpt-2"]


def test_the_shards_of_one_model_are_not_a_history(tmp_path):
    names = ["consolidated.00.pth", "consolidated.01.pth", "ema-00001-of-00002.pt"]
    llama, partial = saves_in(b.write(tmp_path, dict.fromkeys(names, b.torch_file()))).values()
    assert (llama.step, len(llama.files), llama.problems) == (None, 2, ())
    assert "shard 2 of 2" in messages(partial)


def test_the_old_sharded_form_is_listed_as_a_glob(tmp_path):
    state = 'model_checkpoint_path: "m.ckpt-5-?????-of-00001"'
    b.write(tmp_path, {"checkpoint": state, "m.ckpt-5-00000-of-00001": b.tf_table([])})
    assert run_in(tmp_path).pointers[0].target == "m.ckpt-5"
    assert [save.problems for save in saves_in(tmp_path).values()] == [()]


def test_names_stay_unique_within_a_run(tmp_path):
    b.write(b.tf_bundle(tmp_path, "model.ckpt"), {"model.ckpt": b.lightning_file(1)})
    assert [save.format for save in run_in(tmp_path).checkpoints] == ["tensorflow"]

"""Saves that no format knows by name, and the sweeps that look like them."""

import io
import json
import os
import pickle

import pytest

from ckptflow.scan.discovery import discover
from ckptflow.scan.result import ScanOptions
from ckptflow.sources.base import Status
from ckptflow.sources.local import LocalSource
from tests.formats import builders as b
from tests.formats.support import kinds, run_in, runs_in, saves_in


def folders(root, names, steps=(10, 20, 30), **more):
    for name, step in zip(names, steps, strict=False):
        b.write(root / name, {"model.pt": b.training_state(step), **more})
        os.utime(root / name / "model.pt", (1_700_000_000 + names.index(name) * 600,) * 2)
    return root


@pytest.mark.parametrize(
    "names",
    [
        ("2026-05-28_20-46-42", "2026-05-28_21-06-50"),
        ("checkpoint_20260528_2046", "checkpoint_20260528_2106"),
        ("a3f9c2d1", "07be44f0", "deadbeef"),
        ("ckpt_brave", "ckpt_calm"),
        ("gpt-000010-full", "gpt-000020-full"),
        ("save1", "save2"),
        ("10", "20"),
    ],
    ids=lambda names: names[0],
)
def test_alike_folders_are_the_saves_of_one_run(tmp_path, names):
    saves = saves_in(folders(tmp_path, names))
    assert not any(save.problems for save in saves.values())
    assert sorted(saves) == sorted(names)
    assert len({save.series for save in saves.values()}) == 1


def test_a_doubtful_reading_is_noted_with_the_way_to_change_it(tmp_path):
    names = ("net_1", "net_2")
    [note] = run_in(folders(tmp_path / "a", names)).notes
    assert "the saves of one run" in note and f"'{tmp_path}/a/*'" in note

    first, _ = runs_in(folders(tmp_path / "b", names, steps=(30, 30)))
    assert "separate runs" in first.notes[0] and "`patterns`" in first.notes[0]
    assert len(run_in(tmp_path / "b", ["net_{step}"]).checkpoints) == 2


@pytest.mark.parametrize(
    ("names", "more"),
    [
        (("seed_1", "seed_2"), {}),
        (("lr=0.1", "lr=0.2"), {}),
        (("baseline", "ablation"), {}),
        (("llama-7b", "llama-13b"), {}),
        (("2026-05-28", "2026-05-29"), {"train.log": "loss 1"}),
        (("2026-05-28", "2026-05-29"), {"best.pt": b.training_state(5)}),
    ],
)
def test_a_sweep_stays_separate_runs(tmp_path, names, more):
    assert sorted(run.root.name for run in runs_in(folders(tmp_path, names, **more))) == sorted(
        names
    )


def test_other_settings_show_a_sweep(tmp_path):
    for number in (1, 2):
        b.write(folders(tmp_path, ["1", "2"]), {f"{number}/config.yaml": f"lr: {number}"})
    assert "config.yaml files differ" in runs_in(tmp_path)[0].notes[0]


def test_a_final_folder_joins_the_saves_that_it_resembles(tmp_path):
    assert len(run_in(folders(tmp_path, ("step_10", "step_20", "final"))).checkpoints) == 3


def test_checkpoint_folders_of_a_script_need_no_trainer_state(tmp_path):
    files = {"model.safetensors": b.safetensors_file(), "optimizer.pt": b.torch_file(b.OPTIMIZER)}
    b.write(tmp_path / "checkpoint-1", files)
    assert kinds(saves_in(tmp_path)["checkpoint-1"]) == {"missing_file"}
    b.write(tmp_path / "checkpoint-2", files)
    assert [(s.problems, s.resumable) for s in saves_in(tmp_path).values()] == [((), True)] * 2


def test_a_cut_zarr_chunk_shows(tmp_path):
    array = json.dumps({"chunks": [2], "dtype": "<f4", "compressor": None})
    for step, size in ((1, 8), (2, 5)):
        b.write(tmp_path / f"step-{step}/params", {".zarray": array, "0": b"\1" * size})
    assert [kinds(save) for save in saves_in(tmp_path).values()] == [set(), {"truncated"}]


def test_exports_results_and_text_are_no_saves(tmp_path):
    b.write(b.trainer_checkpoint(tmp_path, 10), {"vocab.pt": "um\ndois\n"})
    zipped, pickled = b.zipped({"model.pth": "x"}), pickle.dumps([1])
    b.write(tmp_path, {"checkpoint-5.zip": zipped, "final_model.zip": zipped, "args.pkl": pickled})
    b.write(tmp_path, {"epoch_3/outputs.pkl": pickled, "rollout_step_5.pkl": pickled})
    b.write(tmp_path, {"model_notes.pth": "import site\n", "notes.ckpt": "to do: all\n"})
    b.write(tmp_path, {"other/code_snapshot.zip": b.zipped({"train.py": "pass"})})
    assert {name: save.problems for name, save in saves_in(tmp_path).items()} == {
        "checkpoint-10": ()
    }


def test_text_in_a_series_of_models_and_a_flax_file_of_zeros_are_broken(tmp_path):
    b.write(tmp_path, {"model_1.pt": b.training_state(1), "model_2.pt": "<html>404</html>"})
    b.write(tmp_path, {"checkpoint_3": bytes(5000)})
    broken = {name for name, save in saves_in(tmp_path).items() if kinds(save) == {"corrupt"}}
    assert broken == {"model_2.pt", "checkpoint_3"}


@pytest.mark.parametrize(
    ("sisters", "runs"),
    [(("ppo_actor", "ppo_critic"), 1), (("models", "optim"), 1), (("small", "large"), 2)],
)
def test_sister_folders_join_only_if_they_are_named_as_parts(tmp_path, sisters, runs):
    b.write(tmp_path, {f"{s}/net_{n}.pt": b.training_state(n) for s in sisters for n in (1, 2)})
    assert len(runs_in(tmp_path)) == runs


def test_one_optimizer_file_belongs_to_the_save_that_it_was_written_with(tmp_path):
    weights = b.torch_file({"model": {}})
    for name, at in (("model_1.pt", 100), ("optimizer.pt", 102), ("model_2.pt", 700)):
        b.write(tmp_path, {name: weights if "model" in name else b.torch_file(b.OPTIMIZER)})
        os.utime(tmp_path / name, (at, at))
    found = {name: (len(s.files), s.resumable) for name, s in saves_in(tmp_path).items()}
    assert found == {"model_1.pt": (2, True), "model_2.pt": (1, False)}


@pytest.mark.parametrize(
    "files",
    [
        ("model{0}.pt", "opt{0}.pt"),
        ("model_{0}.pt", "optim_{0}_rank0.pt", "optim_{0}_rank1.pt", "meta_{0}.json"),
        ("epoch_{0}/model.pt", "optimizer_{0}.pt"),
        ("model_{0}.pt", "optim_{0}/optimizer.pt", "model_{0}.yaml"),
        ("model_{0}.pt", "replay_buffer_{0}.pkl", "opt_state_{0}.pkl"),
    ],
    ids=lambda files: files[1],
)
def test_what_shares_a_step_is_one_save(tmp_path, files):
    for path in (file.format(step) for file in files for step in (10, 20)):
        content = b.torch_file(b.OPTIMIZER if "opt" in path else {"model": {}})
        b.write(tmp_path, {path: "{}" if path.endswith((".json", ".yaml")) else content})
    found = [(s.step, len(s.files), s.resumable, s.problems) for s in saves_in(tmp_path).values()]
    assert found == [(10, len(files), True, ()), (20, len(files), True, ())]


class WithDataSet(LocalSource):
    """200,000 files in 200 folders below any `samples`, which exist only in its answers."""

    def __init__(self):
        self.names = 0

    def list(self, location):
        if location.endswith("/samples"):
            return [(f"{number:04d}", "folder") for number in range(200)]
        if "/samples/" not in location:
            return super().list(location)
        self.names += 1000
        return [(f"{n:05d}.{('pt', 'npz', 'pkl', 'jpg')[n % 4]}", "file") for n in range(1000)]

    def stat(self, location, *, follow=False):
        is_made_up = "/samples/" in location and location[-1].isalpha() and "/." not in location
        return (
            Status("file", 200, 1, (1, 1)) if is_made_up else super().stat(location, follow=follow)
        )

    def open(self, location):
        if "/samples/" not in location:
            return super().open(location)
        return io.BytesIO(pickle.dumps([1]) if location.endswith("pkl") else b.torch_file([1]))


def test_a_data_set_gives_no_run_and_is_not_walked_for_one(tmp_path):
    b.trainer_checkpoint(tmp_path, 10)
    (tmp_path / "samples").mkdir()
    whole, nearest = WithDataSet(), WithDataSet()

    runs = discover(tmp_path, ScanOptions(), whole)
    assert [len(run.checkpoints) for run in runs] == [1]

    assert discover(tmp_path, ScanOptions(nearest=True), nearest) == runs
    assert nearest.names == 0


def test_a_data_set_under_any_name_is_not_walked_for_a_save(tmp_path):
    b.trainer_checkpoint(tmp_path, 10)
    (tmp_path / "blobs/samples").mkdir(parents=True)
    source = WithDataSet()
    assert len(discover(tmp_path, ScanOptions(nearest=True), source)) == 1
    assert source.names == 0


def test_state_goes_with_the_likeliest_model_of_its_step(tmp_path):
    b.write(tmp_path, dict.fromkeys(("actor_10.pt", "critic_10.pt"), b.torch_file({"model": {}})))
    b.write(tmp_path, dict.fromkeys(("critic_state_10.pkl", "replay_10.pkl"), pickle.dumps([1])))
    assert [[file.path for file in save.files] for save in saves_in(tmp_path).values()] == [
        ["actor_10.pt", "replay_10.pkl"],
        ["critic_10.pt", "critic_state_10.pkl"],
    ]


def test_an_optimizer_needs_no_suffix(tmp_path):
    files = {"10_actor": {"model": {}}, "10_actor_optimizer": b.OPTIMIZER}
    b.write(tmp_path, {name: b.torch_file(content) for name, content in files.items()})
    assert [(len(s.files), s.resumable) for s in saves_in(tmp_path).values()] == [(2, True)]

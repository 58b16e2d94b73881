"""What holds for every format."""

import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ckptflow.formats.table import FORMATS
from ckptflow.scan.discovery import discover
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import ScanOptions
from tests.formats import builders as b
from tests.formats.support import DAMAGES, after_damage, kinds, run_in, runs_in, saves_in

PATTERNS = ("snap@{step}.dat",)
KINDS = {"missing_file", "truncated", "corrupt", "lfs_pointer", "unreadable"}


def single(template, content):
    return lambda run, step: b.write(run, {template.format(step): content(step)})


def nemo_folder(run, step):
    folder = run / f"gpt--val_loss=1.50-step={step}-consumed_samples={step * 8}.0"
    b.megatron_distributed(folder / "weights", step)
    b.write(folder, {"context/model.yaml": "a: 1"})


def lightning_folder(run, step):
    b.deepspeed_checkpoint(run / f"epoch=0-step={step}.ckpt", step, tag="checkpoint")


LAYOUTS = {
    "tensorflow": lambda run, step: b.tf_bundle(run, f"model.ckpt-{step}", shards=2),
    "tensorflow snappy": lambda run, step: b.tf_bundle(run, f"model.ckpt-{step}", snappy=True),
    "keras": single("model-{}.keras", lambda _: b.keras_file()),
    "keras hdf5": single("weights.{}-0.53.hdf5", lambda _: b.hdf5_file()),
    "huggingface": lambda run, step: b.trainer_checkpoint(run, step, ranks=3),
    "huggingface accelerate": b.accelerate_checkpoint,
    "deepspeed": b.deepspeed_checkpoint,
    "deepspeed zero3": lambda run, step: b.deepspeed_checkpoint(run, step, stage=3, prefix="bf16_"),
    "deepspeed old": lambda run, step: b.deepspeed_checkpoint(run, step, optim="optim"),
    "deepspeed tag": lambda run, step: b.deepspeed_checkpoint(run, step, tag=f"warm up {step}"),
    "lightning": single("epoch=0-step={}.ckpt", b.lightning_file),
    "lightning deepspeed": lightning_folder,
    "nemo": nemo_folder,
    "nemo file": single("asr--val_wer=0.12-step={}-last.ckpt", b.lightning_file),
    "nemo export": single("asr-{}.nemo", lambda _: b.tar_file()[:22016]),
    "dcp": lambda run, step: b.dcp_folder(run / f"step-{step}"),
    "megatron": b.megatron_checkpoint,
    "megatron distributed": lambda run, s: b.megatron_distributed(run / f"iter_{s:07d}", s),
    "orbax": b.orbax_step,
    "flax": single("checkpoint_{}", lambda _: b.flax_file()),
    "torch": single("ckpt_{}.pt", b.training_state),
    "torch legacy": single("net_{}.pth", lambda _: b.legacy_torch_file()),
    "torch folder": single("step_{}/model.pt", b.training_state),
    "generic zip": single("rl_model_{}_steps.zip", lambda _: b.zipped({"policy.pth": b.PAYLOAD})),
    "generic pickle": single("agent_{}.pkl", lambda step: pickle.dumps({"step": step})),
    "generic torch": single("checkpoint_{}.bin", b.training_state),
    "generic folder": single("checkpoint_{}/state.pkl", lambda step: pickle.dumps({"a": step})),
    "guessed": single("model_{}.json", lambda _: '{"learner": {"trees": [1]}}'),
    "custom": single("snap@{}.dat", b.training_state),
}
OPTIONAL = ("config.json", "training_args.bin", "model.yaml", "process_0")


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def root(layout, tmp_path):
    root = tmp_path / "tree" / "exp"
    for step in (10, 20):
        LAYOUTS[layout](root, step)
    return b.write(root, {"train.log": "loss 1.0\n", "logs/events.out.tfevents.1": "x"})


def test_every_format_has_a_layout_here():
    assert {name.split()[0] for name in LAYOUTS} == set(FORMATS)


def test_saves_are_whole_and_of_one_series(root, layout):
    saves = list(saves_in(root, PATTERNS, deep=True).values())
    assert [(save.step, save.problems, save.checkable) for save in saves] == [
        (10, (), True),
        (20, (), True),
    ]
    assert {save.format for save in saves} == {layout.split()[0]}
    assert len({save.series for save in saves}) == 1


def test_each_file_has_one_owner_and_logs_have_none(root):
    run = run_in(root, PATTERNS)
    owned = [file.path for save in run.checkpoints for file in save.files]
    owned += [file.path for file in run.state_files]
    on_disk = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
    assert sorted([*owned, "train.log", "logs/events.out.tfevents.1"]) == sorted(on_disk)


def test_the_way_in_does_not_change_what_is_found(root):
    direct, from_above = run_in(root, PATTERNS), run_in(root.parent, PATTERNS)
    assert (direct.name, from_above.name) == ("exp", "tree/exp")
    assert (direct.root, direct.checkpoints) == (from_above.root, from_above.checkpoints)
    if direct.checkpoints[0].format != "guessed":  # nothing is guessed beside a known save
        b.write(root, {"final.safetensors": b.safetensors_file()})
    options = ScanOptions(patterns=PATTERNS)
    assert discover(root, replace(options, nearest=True)) == discover(root, options)
    save = direct.checkpoints[0]
    alone = run_in(root / save.name, PATTERNS)
    assert (alone.name, alone.root, alone.only, alone.checkpoints) == (
        "exp",
        root,
        save.name,
        [save],
    )


def test_inspection_keeps_the_identity_and_is_repeatable(root):
    run = run_in(root, PATTERNS)
    for save in run.checkpoints:
        after = inspect(run, save)
        assert (after.name, after.series, after.rank) == (save.name, save.series, save.rank)
        assert after.files == save.files
        assert inspect(run, after) == after


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_a_needed_file_is_caught(root, layout, damage):
    save = run_in(root, PATTERNS).checkpoints[-1]
    for file in save.files:
        if file.path.endswith(OPTIONAL):
            continue
        after = after_damage(root, save.name, file.path, damage, PATTERNS)
        if damage == "removed":
            assert after is None or after.problems or after.resumable is False, file.path
        else:
            assert after.problems, file.path
            assert kinds(after) <= KINDS
            assert (damage == "lfs pointer") == ("lfs_pointer" in kinds(after))


def test_files_that_vanish_cost_only_their_save(root):
    run = run_in(root, PATTERNS)
    kept, lost = run.checkpoints
    for file in lost.files:
        (root / file.path).unlink()
    assert kinds(inspect(run, lost)) == {"missing_file"}
    assert not inspect(run, kept).problems


@pytest.mark.quick_cases(19)
@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_no_mutation_makes_a_scan_fail(root, data):
    path = data.draw(st.sampled_from(sorted(p for p in root.rglob("*") if p.is_file())))
    original = path.read_bytes()
    start = data.draw(st.integers(0, len(original)))
    patch = data.draw(st.binary(min_size=1, max_size=12))
    path.write_bytes(original[:start] + patch + original[start + len(patch) :])
    try:
        saves = saves_in(root, PATTERNS, deep=True)
    finally:
        path.write_bytes(original)
    assert len(saves) == 2
    assert all(kinds(save) <= KINDS for save in saves.values())


@pytest.mark.parametrize(
    "layout", ["tensorflow", "keras", "deepspeed", "lightning", "dcp", "torch"]
)
def test_only_a_deep_check_sees_a_flipped_bit(root):
    save = run_in(root).checkpoints[-1]
    path = next(root / f.path for f in save.files if b.PAYLOAD in (root / f.path).read_bytes())
    path.write_bytes(path.read_bytes().replace(b.PAYLOAD, b.PAYLOAD.upper(), 1))
    assert not saves_in(root)[save.name].problems
    assert kinds(saves_in(root, deep=True)[save.name]) == {"corrupt"}


def test_a_tree_of_all_formats_gives_each_run_once(tmp_path):
    for name, build in LAYOUTS.items():
        build(tmp_path / "tree" / name, 10)
    shutil.copytree(tmp_path / "tree/huggingface", tmp_path / "tree/.ipynb_checkpoints")
    runs = runs_in(tmp_path / "tree", PATTERNS)
    assert [run.name for run in runs] == sorted(f"tree/{name}" for name in LAYOUTS)


def test_discovery_imports_no_parser_library(tmp_path):
    b.trainer_checkpoint(tmp_path / "a", 10)
    b.tf_run(tmp_path / "b", [1, 2])
    script = (
        "import sys, pathlib, ckptflow.scan.result as r, ckptflow.scan.inspection;"
        "from ckptflow.scan.discovery import discover;"
        "assert len(discover(pathlib.Path('.'), r.ScanOptions())) == 2; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {
        "google.protobuf",
        "google_crc32c",
        "pickletools",
        "backports.zstd",
        "numpy",
        "tarfile",
    }
    assert not heavy.intersection(modules)

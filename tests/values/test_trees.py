"""The formats that hold a tree of arrays: what is read, what it is taken for, and bad files."""

import gzip
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tracemalloc

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ckptflow.formats.containers import libraries
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.scan.inspection import inspect
from ckptflow.sources.local import LocalSource
from ckptflow.values.inflating import gunzipped
from ckptflow.values.ranges import region_of
from ckptflow.values.reading import read_values
from tests.formats import builders as b
from tests.formats.support import run_in, saves_in
from tests.support import contents
from tests.values import builders as v
from tests.values import zarr_cases
from tests.values.support import judged, tensors_in, values_in

NAN, INF = float("nan"), float("inf")
KERNEL = v.noise(6, 4)
TREE = {"params": {"kernel": v.noise(70, 70), "bias": v.noise(4)}, "opt_state": {"mu": KERNEL}}


def facts_of(array):
    with np.errstate(invalid="ignore"):
        wide = np.asarray(array, "float64")
    squares = np.square(wide[np.isfinite(wide)]).sum()
    return pytest.approx([wide.size, np.isnan(wide).sum(), np.isinf(wide).sum(), squares], rel=1e-5)


def fresh(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    return b.write(folder, files)


@st.composite
def any_array(draw):
    """Of any bits, and large enough at times to be stepped over in a pickle."""
    shape = draw(arrays.array_shapes(min_dims=0, max_side=5) | st.just((90, 101)))
    dtype = np.dtype(draw(st.sampled_from(["float32", "float16"])))
    bits = random.Random(draw(st.integers(0, 99))).randbytes(dtype.itemsize * int(np.prod(shape)))
    return np.frombuffer(bits, dtype).reshape(shape).copy(draw(st.sampled_from("CF")))


@pytest.mark.parametrize("kind", v.TREES)
def test_every_tensor_reads_as_it_was_written(tmp_path, kind, thorough):
    @settings(max_examples=40 if thorough else 6, derandomize=True, deadline=None, database=None)
    @given(st.lists(any_array(), min_size=1, max_size=3))
    def check(values):
        leaves = {f"leaf{index}": array for index, array in enumerate(values)}
        found = tensors_in(fresh(tmp_path / "run", v.TREES[kind]({"params": leaves}, 1)))
        expected = {name: facts_of(array) for name, array in leaves.items()}
        assert {name[-5:]: facts for name, facts in found.items()} == expected

    check()


@pytest.mark.parametrize("kind", ["pickle-2", "pickle-5", "npz", "npz-deflated", "hdf5"])
def test_big_endian_and_other_types(tmp_path, kind):
    tree = {"big": v.noise(5000).astype(">f8"), "count": np.arange(3), "none": np.zeros(0)}
    tree |= {} if kind == "hdf5" else {"brain": v.noise(9).astype(ml_dtypes.bfloat16)}
    expected = {name: facts_of(tree[name]) for name in tree.keys() & {"big", "brain"}}
    assert tensors_in(b.write(tmp_path, v.TREES[kind](tree, 1))) == expected


def test_a_tree_that_numpy_has_pickled_into_an_npz(tmp_path):
    np.savez(tmp_path / "checkpoint_1.npz", params=TREE["params"])
    assert values_in(tmp_path).parameters == 4904


@pytest.fixture(scope="module")
def zarr_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zarr")
    subprocess.run([sys.executable, zarr_cases.__file__, folder], check=True)
    return folder


@pytest.mark.parametrize("store", zarr_cases.STORES)
def test_zarr_reads_as_tensorstore_wrote_it(zarr_runs, store):
    expected = {name: facts_of(values) for name, (values, *_) in zarr_cases.arrays().items()}
    assert tensors_in(zarr_runs / store) == expected


def test_seeking_in_a_gzipped_file():
    data = np.random.default_rng(0).integers(0, 4, 20 << 20, "u1").tobytes()
    region = gunzipped(region_of(gzip.compress(data[:99], 1) + gzip.compress(data[99:], 0) + b"\0"))
    places = random.Random(0).sample(range(len(data) - 99_999), 20)
    assert region.size == len(data)
    assert all(region.part(at, 99_999).read() == data[at : at + 99_999] for at in places)


def mutations(files, count):
    """Each has one file cut, or a few of its bytes changed."""
    dice = random.Random(0)
    for _ in range(count):
        name = dice.choice(sorted(files))
        data = bytearray(files[name])
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(min(len(data), dice.choice([300, 3000, len(data)])))
            new = dice.choice([dice.randbytes(1), b"\0" * 4, b"\xff" * 8, b"9"])
            data[at : at + len(new)] = new
        yield files | {name: bytes(data[: dice.choice([None, None, dice.randrange(len(data))])])}


@pytest.mark.parametrize("kind", [*v.TREES, "ocdbt"])
def test_damaged_and_cut_files(tmp_path, kind, real_run, thorough):
    files = contents(real_run("orbax"), "100") if kind == "ocdbt" else v.TREES[kind](TREE, 1)
    [sound] = run_in(fresh(tmp_path / "run", files)).checkpoints
    for damaged in mutations(files, 150 if thorough else 12):
        folder = fresh(tmp_path / "run", damaged)
        entries = tuple(file._replace(size=len(damaged[file.path])) for file in sound.files)
        values = read_values(LocalSource(), str(folder), sound._replace(files=entries))
        assert not values.retry, values.unread  # it stands for an error that nobody foresaw
        assert values.unread or values.crc_errors or values.weights_mark or values.optimizer_mark


@pytest.mark.parametrize("kind", ["orbax", "nemo-gz", "npz-deflated"])
def test_what_cannot_be_decompressed_is_bad(tmp_path, kind):
    files = v.TREES[kind](TREE, 1)
    name = max(files, key=lambda name: len(files[name]))
    b.write(
        tmp_path,
        files | {name: files[name][:5] + files[name][5:99] + bytes(9000) + files[name][9099:]},
    )
    assert [judgement.health for _, judgement in judged(tmp_path).values()] == ["bad"]


def healths(folder, kind, *trees):
    for step, tree in enumerate(trees, 1):
        b.write(folder, v.TREES[kind](tree, step))
    return [judgement.health for _, judgement in judged(folder).values()]


@pytest.mark.parametrize(
    ("name", "shape", "value", "health"),
    [
        ("params.Dense_0.kernel", (4, 4), NAN, "bad"),
        ("params.Dense_0.kernel", (4, 4), INF, "bad"),
        ("params.odd_name", (4,), NAN, "bad"),
        ("params.history_encoder.score.kernel", (4, 4), NAN, "bad"),
        ("params.head.reward_w", (4,), NAN, "suspect"),
        ("linear.w", (4, 4), NAN, "bad"),
        ("optimizer.model.norm.scale.value", (4,), INF, "bad"),
        ("optimizer.target.odd_name", (4,), NAN, "bad"),
        ("opt_state.0.nu.params.kernel", (4, 4), NAN, "bad"),
        ("opt_state.0.nu.params.kernel", (4, 4), INF, "suspect"),
        ("batch_stats.norm.var", (4,), NAN, "suspect"),
        ("params.action_high", (4,), INF, "suspect"),
        ("params.causal_mask", (4, 4), -INF, "good"),
        ("opt_state.1.best_value", (8,), INF, "good"),
        ("opt_state.acc_grads.kernel", (4, 4), NAN, "good"),
        ("dynamic_scale.scale", (8,), INF, "good"),
        ("config.params.beta", (), INF, "good"),
        ("metrics.weight", (4,), NAN, "good"),
        ("val_loss_curve", (4,), NAN, "good"),
    ],
)
def test_what_a_leaf_is_taken_for(tmp_path, name, shape, value, health):
    first, second = (
        {"kernel": v.noise(9, 9, seed=n), name: v.noise(*shape, seed=n)} for n in (1, 2)
    )
    second[name] = v.with_first(second[name], value)
    assert healths(tmp_path, "flax", first, second) == ["good", health]


@pytest.mark.parametrize(
    ("name", "health"), [("params.mask_emb", "bad"), ("buffer.weights", "suspect")]
)
def test_the_rest_of_a_tree_tells_what_is_trained(tmp_path, name, health):
    names = ["params.kernel", "params.mask_emb", "opt_state.0.mu.mask_emb", "buffer.weights"]
    first, second = ({each: v.noise(8, seed=n) for each in names} for n in (1, 2))
    second[name] = v.with_first(second[name], NAN)
    assert healths(tmp_path, "flax", first, second) == ["good", health]


def keras_tree(step, **layers):
    layers = {"dense": [v.noise(6, 4, seed=step)]} | layers
    numbered = {
        name: {"vars": {str(n): a for n, a in enumerate(each)}} for name, each in layers.items()
    }
    return {"layers": numbered}


@pytest.mark.parametrize(
    ("layer", "variables", "health"),
    [
        ("conv2d_3", [v.with_first(KERNEL, NAN)], "bad"),
        ("my_own", [v.with_first(KERNEL, NAN)], "suspect"),
        ("my_own", [v.with_first(KERNEL, -INF), np.full(4, INF), np.array(NAN)], "good"),
        ("batch_normalization", [np.full(4, NAN), *[np.ones(4)] * 3], "bad"),
        ("batch_normalization", [*[np.ones(4)] * 3, np.full(4, INF)], "good"),
        ("my_metric", [np.full(4, NAN)], "good"),
    ],
)
def test_what_a_first_saves_keras_variable_is_taken_for(tmp_path, layer, variables, health):
    assert healths(tmp_path, "keras", keras_tree(1, **{layer: variables})) == [health]


@pytest.mark.parametrize("name", ["model-1.keras", "model-1.weights.h5", "model-1.h5"])
@pytest.mark.parametrize("place", [None, "optimizer", "critic/d_optimizer"])
def test_a_keras_save_can_resume_if_it_holds_an_optimizer(tmp_path, name, place):
    tree = keras_tree(1) | ({place: {"vars": {"0": np.array(7)}}} if place else {})
    data = v.keras_file(tree) if name.endswith(".keras") else v.hdf5_file(tree)
    assert saves_in(b.write(tmp_path, {name: data}))[name].resumable is bool(place)


@pytest.mark.parametrize("way", ["link", "storage", "virtual", "plugin"])
def test_hdf5_is_not_followed_out_of_its_file(tmp_path, way):
    os.mkfifo(other := str(tmp_path / "other"))  # to open it would be to wait for ever

    def add(root):
        if way == "link":
            root["kernel"] = h5py.ExternalLink(other, "kernel")
        elif way == "storage":
            root.create_dataset("kernel", (4,), "f4", external=[(other, 0, 16)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((4,), "f4")
            layout[:] = h5py.VirtualSource(other, "kernel", (4,))
            root.create_virtual_dataset("kernel", layout)
        else:
            root.create_dataset("kernel", (4,), "f4", compression=32001, allow_unknown_filter=True)

    files = {"model-1.h5": v.hdf5_file({"bias": np.full(4, NAN)}, add)}
    [(values, judgement)] = judged(b.write(tmp_path / "run", files)).values()
    assert values.unread.endswith("a plugin of HDF5" if way == "plugin" else "another file")
    assert judgement.health == "bad"


def test_zarr_and_ocdbt_are_not_followed_out_of_their_save(tmp_path):
    os.mkfifo(tmp_path / "other")
    step = b.orbax_step(tmp_path / "a", 1)
    path = b"../../../other"
    manifest = bytes(21) + bytes([1, len(path), 0]) + path + b"\1\1\1\0\0\x20"
    b.write(step, {"state/manifest.ocdbt": b.ocdbt_block("0cdb3a2a", manifest)})
    assert values_in(tmp_path / "a").unread.endswith("other is missing")

    files = v.TREES["orbax"]({"kernel": KERNEL}, 1)
    metadata = json.loads(files["1/kernel/.zarray"]) | {"order": "F"}
    metadata["kvstore"] = {"driver": "file", "path": str(tmp_path / "other")}
    b.write(tmp_path / "b", files | {"1/kernel/.zarray": json.dumps(metadata)})
    assert values_in(tmp_path / "b").parameters == KERNEL.size


@pytest.mark.parametrize("kind", ["orbax", "hdf5"])
def test_a_small_file_cannot_claim_endless_values(tmp_path, kind):
    if kind == "hdf5":
        files = {
            "model-1.h5": v.hdf5_file({}, lambda root: root.create_dataset("w", 1 << 50, "f4"))
        }
    else:
        metadata = {"shape": [1 << 50], "chunks": [1], "dtype": "<f4"}
        files = {"1/_METADATA": "{}", "1/w/.zarray": json.dumps(metadata)}
    values = values_in(b.write(tmp_path, files))
    assert values.unread and not values.is_provisional


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    b.write(tmp_path / "run", {"checkpoint_1.pkl": pickle.dumps([Trap(), TREE], 0)})
    assert values_in(tmp_path / "run").parameters == 4904
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("signal", "is_passing"), [("SIGSEGV", False), ("SIGKILL", True)])
def test_a_library_that_dies_costs_one_reading(tmp_path, monkeypatch, signal, is_passing):
    data = v.hdf5_file(TREE)
    save = Checkpoint("a.h5", "keras", "", files=(FileEntry("a.h5", "weights", len(data)),))
    program = f"import signal; signal.raise_signal(signal.{signal})"
    b.write(tmp_path, {"a.h5": data, "dying.py": program})
    libraries._LIBRARIES.end()
    with monkeypatch.context() as patch:
        patch.setattr(libraries, "_PROGRAM", str(tmp_path / "dying.py"))
        values = read_values(LocalSource(), str(tmp_path), save)
    assert values.unread and values.retry is is_passing
    assert read_values(LocalSource(), str(tmp_path), save).parameters == 4904


@pytest.mark.parametrize("kind", [kind for kind in v.TREES if kind != "pickle-1"])
@pytest.mark.quick_cases(6)
def test_memory_does_not_grow_with_a_tensor(tmp_path, kind):
    weight = np.frombuffer(b"????" * (12 << 20), "float32")
    run = run_in(b.write(tmp_path, v.TREES[kind]({"kernel": weight}, 1)))
    tracemalloc.start()
    try:
        values = read_values(run.source, str(run.root), inspect(run, run.checkpoints[0]))
        assert values.parameters == weight.size
        assert tracemalloc.get_traced_memory()[1] < 36 << 20
    finally:
        tracemalloc.stop()


def test_a_sum_that_lies_among_the_parameters_is_no_blown_up_model(tmp_path):
    trees = (
        {"params": {"kernel": v.noise(9, 9, seed=n), "sums": np.full(9, 1e4**n)}} for n in (0, 1)
    )
    assert healths(tmp_path, "flax", *trees) == ["good", "suspect"]

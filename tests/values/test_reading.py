"""What is read from each kind of file, however its bytes arrive."""

import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.model.values import Flaw, Values
from ckptflow.sources.local import LocalSource
from ckptflow.values.reading import begin_reading, read_values
from tests.formats import builders as b
from tests.values import builders as v
from tests.values.support import only_save, tensors_in, values_in

NAN, INF = float("nan"), float("inf")
CONTAINERS = {
    "safetensors": lambda tensors: {"model.safetensors": v.safetensors_file(tensors)},
    "torch": lambda tensors: {"model.pt": v.torch_file(tensors)},
    "legacy": lambda tensors: {"model.pt": v.legacy_torch_file(tensors)},
    "dcp": v.dcp_files,
}


def norm(*arrays):
    squares = sum(np.square(each, dtype="float64").sum() for each in arrays)
    return pytest.approx(np.sqrt(squares), rel=1e-5)


class CountingSource(LocalSource):
    count = 0

    def read_range(self, location, start, size, chunk_size):
        self.count += size
        return super().read_range(location, start, size, chunk_size)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_count_norm_and_flaws(tmp_path, container, dtype):
    first, second = v.noise(50, 41, dtype=dtype), v.noise(7, dtype=dtype)
    b.write(tmp_path / "a/step-1", CONTAINERS[container]({"a.weight": first, "a.bias": second}))
    values = values_in(tmp_path / "a")
    assert (values.parameters, values.norm, values.flaws) == (2057, norm(first, second), ())

    second[:3] = NAN, INF, -INF
    b.write(tmp_path / "b/step-1", CONTAINERS[container]({"a.weight": first, "a.bias": second}))
    assert values_in(tmp_path / "b").flaws == (Flaw("a.bias", "parameter", nan=1, inf=2),)


@pytest.mark.parametrize(
    ("dtype", "bits", "expected"),
    [
        ("BF16", [0x3F80, 0xC000, 0x4040, 0], [0, 0, 1 + 4 + 9]),
        ("BF16", [0x7F80, 0xFFC0, 0xFF00], [1, 1, 2.0**254]),
        ("F16", [0x0001, 0x8001], [0, 0, 2.0**-47]),
        ("F8_E4M3", [0x7F, 0xFF, 0xFE, 0x80], [2, 0, 448**2]),
        ("F8_E5M2", [0x7C, 0xFD, 0x7B], [1, 1, 57344**2]),
        ("F8_E4M3FNUZ", [0x80, 0xFF], [1, 0, 240**2]),
        ("F8_E5M2FNUZ", [0x80, 0x7F], [1, 0, 57344**2]),
        ("F8_E8M0", [0xFF, 127, 129, 0], [1, 0, 1 + 16]),
    ],
)
def test_narrow_types(tmp_path, dtype, bits, expected):
    array = np.array(bits, "u1" if dtype.startswith("F8") else "u2")
    b.write(tmp_path, {"model.safetensors": v.safetensors_file({"weight": array}, dtype)})
    assert tensors_in(tmp_path) == {"weight": pytest.approx([len(bits), *expected], abs=0)}


@pytest.mark.parametrize(
    "view",
    [
        lambda base: base[10:20],
        lambda base: base[:, 3:9],
        lambda base: base[1::3, ::2],
        lambda base: base[5:].T,
    ],
)
def test_a_view_leaves_out_the_rest_of_its_storage(tmp_path, view):
    base = v.with_first(v.noise(600, 501), NAN)
    values = values_in(b.write(tmp_path, {"model.pt": v.torch_file({"weight": view(base)})}))
    assert (values.parameters, values.norm) == (view(base).size, norm(view(base)))


def test_shared_values_count_once(tmp_path):
    table, row = v.noise(20, 8), v.noise(8)
    state = {"embed.weight": table, "head.weight": table, "part.weight": table[:5]}
    state["wide.weight"] = np.broadcast_to(row, (100, 8))
    values = values_in(b.write(tmp_path, {"model.pt": v.torch_file(state)}))
    assert (values.parameters, values.norm) == (168, norm(table, row))


def test_flat_partitions_stand_for_a_model_that_has_no_other_copy(tmp_path):
    folder, flat = b.deepspeed_checkpoint(tmp_path, 5, stage=3), v.noise(30)
    name = "zero_pp_rank_{}_mp_rank_00_optim_states.pt".format

    def write(rank, partition):
        state = {"optimizer_state_dict": v.adam(flat), "fp32_flat_groups": [partition]}
        b.write(folder, {name(rank): v.torch_file({"optimizer_state_dict": state})})

    write(0, flat)
    write(1, flat)
    values = values_in(tmp_path)
    assert (values.parameters, values.norm) == (60, norm(flat, flat))
    write(1, v.with_first(flat, INF))
    assert [flaw.kind for flaw in values_in(tmp_path).flaws] == ["parameter"]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("share", [1, 0.5])
def test_chunks_may_come_in_any_order_twice_or_never(tmp_path, container, share):
    weight = v.noise(100_001, dtype="float64")
    weight[30_000:40_000] = 0
    tensors = {"a.weight": v.noise(1, dtype="float16"), "b.weight": weight}
    files = CONTAINERS[container](tensors | {"mask": np.full(9000, -INF, "float32")})
    _, root, save = only_save(b.write(tmp_path / "step-1", files).parent)
    source, shuffled = CountingSource(), random.Random(0)
    reading = begin_reading(source, root, save)
    chunks = [
        (file.path, start, data[start : start + 8192])
        for file in save.files
        for data in [(tmp_path / file.path).read_bytes()]
        for start in range(0, len(data), 8192)
    ]
    chunks = shuffled.sample(chunks, int(share * len(chunks))) * 2
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda chunk: reading.tap(chunk[0])(*chunk[1:]), chunks))

    fed, alone = reading.result(), values_in(tmp_path)
    assert (fed.norm, fed.holes, fed.crc_errors) == (norm(*tensors.values()), 1, ())
    assert replace(fed, norm=alone.norm) == alone
    assert (source.count < weight.nbytes / 4) == (share == 1)


@pytest.mark.parametrize("container", ["torch", "dcp"])
@pytest.mark.parametrize("place", ["values", "pickle", "header"])
def test_a_zips_own_checks(tmp_path, container, place):
    weight = v.noise(64)
    files = CONTAINERS[container]({"a.weight": weight})
    name = max(files)
    data = bytearray(files[name])
    needle = {"values": weight.tobytes(), "pickle": b"cpu", "header": b"PK\3\4"}[place]
    data[data.rindex(needle)] ^= 1
    b.write(tmp_path / "step-1", files | {name: bytes(data)})
    assert values_in(tmp_path).crc_errors == (f"step-1/{name}",)


def test_what_is_not_read_says_why(tmp_path):
    packed = values_in(b.write(tmp_path / "a", {"model-1.pt": b"BZh9" + bytes(99)}))
    assert packed.unread == "model-1.pt: the values of this kind of file are not read"
    integers = values_in(b.write(tmp_path / "b", {"model.safetensors": b.safetensors_file()}))
    assert integers.unread == "no floating-point weights were found"
    assert not (packed.is_provisional or integers.is_provisional)


@pytest.mark.parametrize("mishap", ["removed", "cut"])
def test_a_file_that_fails_to_read_is_not_called_damaged(tmp_path, mishap):
    data = v.torch_file({"weight": v.noise(9000)})
    found = only_save(b.write(tmp_path, {"model.pt": data}))
    (tmp_path / "model.pt").unlink()
    b.write(tmp_path, {"model.pt": data[:9000]} if mishap == "cut" else {})
    values = read_values(*found)
    assert values.unread.startswith("model.pt: ") and values.retry and not values.crc_errors


def test_the_record_stays_small_and_can_be_stored(tmp_path):
    state = {f"{'layer' * 30}.{'abcd'[n]}.weight": np.full(2, NAN) for n in range(4)}
    data = v.torch_file({"model": state, "optimizer": v.adam(*state.values())})
    files = {f"rank_{rank}.pt": data for rank in range(300)}
    entries = tuple(FileEntry(name, "weights", len(data)) for name in files)
    save = Checkpoint("step-1", "torch", "", files=entries)
    values = read_values(LocalSource(), str(b.write(tmp_path, files)), save)
    stored = msgspec.json.encode(values)
    assert values.flawed == 1200 and len(stored) - len(values.figures) < 5000
    assert len(values.figures) < 12 * values.tensors
    assert msgspec.json.decode(stored, type=Values) == values


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    b.write(tmp_path, {"model.safetensors": v.safetensors_file({"weight": np.ones(1 << 22)})})
    tracemalloc.start()
    try:
        assert values_in(tmp_path).norm == 2048
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_importing_costs_no_numpy():
    modules = "ckptflow.values.judging, ckptflow.values.reading"
    code = f"import sys, {modules}; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

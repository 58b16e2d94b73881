"""Mutated and absurd files: no crash, no hang, and no more memory than a small file warrants."""

import io
import json
import os
import subprocess
import sys
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.formats.common import decoding
from ckptflow.formats.common.damage import LimitError
from ckptflow.formats.containers import tf_index
from ckptflow.model.values import Values
from ckptflow.scan.inspection import inspect
from ckptflow.values.judging import judge
from ckptflow.values.reading import read_values
from tests.formats import builders as b
from tests.formats.support import run_in, saves_in
from tests.support import PROJECT
from tests.values import builders as v
from tests.values.support import values_in

TABLE = v.noise(6, 4)
MODEL = {"a.weight": TABLE, "b.weight": TABLE[:, 1:3], "c.bias": v.noise(3, dtype="float16")}
STATE = {"step": 1, "model": MODEL, "optimizer": v.adam(TABLE)}
MEMBERS = v.torch_members(STATE)
DCP = v.dcp_files(MODEL)
ENTRY = b"\x08\x01\x12\x04\x12\x02\x08\x04\x28\x10"  # four floats
BUNDLE = {"ckpt-1.data-00000-of-00001": b.PAYLOAD}
# The bytes to mutate, and the files that hold them. Checksums are made afterwards where they would
# keep the mutation from the parser behind them.
CASES = {
    "safetensors": (v.safetensors_file(MODEL), lambda data: {"model_1.safetensors": data}),
    "zip": (v.torch_file(STATE), lambda data: {"model_1.pt": data}),
    "pickle": (
        MEMBERS["archive/data.pkl"],
        lambda data: {"model_1.pt": b.zipped(MEMBERS | {"archive/data.pkl": data})},
    ),
    "legacy": (v.legacy_torch_file(STATE), lambda data: {"model_1.pt": data}),
    **{name: (data, lambda data, name=name: DCP | {name: data}) for name, data in DCP.items()},
    "bundle": (
        ENTRY,
        lambda data: BUNDLE | {"ckpt-1.index": b.tf_table([(b"", b"\x08\x01"), (b"kernel", data)])},
    ),
    "json": (
        json.dumps({"global_step": 1, "log_history": [{"step": 1, "loss": 0.5}]}).encode(),
        lambda data: {"model.safetensors": b.safetensors_file(), "trainer_state.json": data},
    ),
    "keras": (b.keras_file(), lambda data: {"model-1.keras": data}),
    "hdf5": (b.hdf5_file(), lambda data: {"model-1.h5": data}),
    "msgpack": (b.flax_file(), lambda data: {"checkpoint_1": data}),
    "tar": (b.tar_file()[:22016], lambda data: {"model-1.nemo": data}),
}
EXTREMES = [b"", b"\0" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"9" * 20, b"-", b"null", b"[]"]
EDITS = st.tuples(
    st.integers(0, 9999),
    st.sampled_from(EXTREMES) | st.binary(min_size=1, max_size=2),
    st.booleans(),
)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("case", CASES)
def test_mutated_files(tmp_path, case):
    original, files = CASES[case]
    folder = tmp_path / ("checkpoint-1" if case == "json" else "")
    sound = values_in(b.write(folder, files(original)))

    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(st.lists(EDITS, min_size=1, max_size=3))
    def check(edits):
        data = bytearray(original)
        for place, new, overwrites in edits:
            start = place * 7919 % min(len(data) + 1, 4096)
            data[start : start + (len(new) if overwrites else 1)] = new
        run = run_in(b.write(folder, files(bytes(data))))
        for save in run.checkpoints:
            tracemalloc.reset_peak()
            values = read_values(run.source, str(run.root), inspect(run, save, deep=True))
            assert tracemalloc.get_traced_memory()[1] < 32 << 20
            assert not values.retry, values.unread  # it stands for an error that nobody foresaw
            assert msgspec.json.decode(msgspec.json.encode(values), type=Values) == values
            assert judge(values, 2, sound, [(1, sound)]).health or values.unread

    tracemalloc.start()
    try:
        check()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "body", [b"]" * 100_000 + b"a" * 99_999, b")" + b"\x85" * 100_000], ids=["lists", "tuples"]
)
def test_a_pickle_that_nests_without_marks_is_refused(tmp_path, body):
    [save] = saves_in(b.write(tmp_path, {"model_1.pt": b"\x80\x02" + body + b"."})).values()
    assert [(note.kind, "nesting" in note.message) for note in save.notes] == [("unreadable", True)]


def test_a_pickle_that_refers_to_itself_or_doubles_is_walked_once(tmp_path):
    doubling = b"]q\0h\0a" + b"2\x86" * 200
    b.write(tmp_path, {"model_1.pt": b.torch_file(pickled=b"\x80\x02" + doubling + b".")})
    assert values_in(tmp_path).unread == "no floating-point weights were found"


def test_views_cannot_make_a_file_be_measured_without_end(tmp_path):
    base = v.noise(100_000)
    b.write(tmp_path, {"model_1.pt": v.torch_file([base[start:] for start in range(200)])})
    assert "overlap" in values_in(tmp_path).unread


def test_a_small_index_cannot_spell_out_endless_names(monkeypatch):
    monkeypatch.setattr(tf_index, "_MAX_INDEX_BYTES", 10_000)
    data = b.tf_table([(b"", b"\x08\x01"), *[(b"name", b"")] * 100])
    with pytest.raises(LimitError):
        tf_index.read_index(io.BytesIO(data), len(data))


def test_json_of_too_many_values_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_JSON_VALUES", 100)
    with pytest.raises(LimitError):
        decoding.parse_json(json.dumps([[]] * 100).encode())


def test_running_out_of_memory_is_a_finding(tmp_path):
    os.truncate(b.trainer_checkpoint(tmp_path, 1) / "trainer_state.json", 200 << 20)
    code = (
        "import resource, sys; from tests.formats.support import messages, saves_in\n"
        "resource.setrlimit(resource.RLIMIT_AS, (200 << 20,) * 2)\n"
        "print(*map(messages, saves_in(sys.argv[1]).values()))"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=PROJECT, capture_output=True)
    assert done.stdout == b"trainer_state.json: there is too little memory to read it\n", done

"""State files, listings and JSON as people save them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.formats.common.damage import DamageError
from ckptflow.formats.containers import tf_state
from ckptflow.formats.containers.tf_state import parse_state, render_state
from ckptflow.scan.lfs_listing import parse_listing
from tests.formats import builders as b
from tests.formats.support import kinds, messages, run_in, saves_in

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
STATE = """model_checkpoint_path: "模型 [a]-2"
all_model_checkpoint_paths: "模型 [a]-1"
all_model_checkpoint_paths: "模型 [a]-2"
all_model_checkpoint_timestamps: 1700000000.5
all_model_checkpoint_timestamps: 1700000600.5
"""
LFS = " filter=lfs diff=lfs merge=lfs -text"
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "indented": lambda text: ("  " + text.replace("\n", " \n\t")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_text_is_read_however_it_was_saved(variant, tmp_path):
    save_as = SAVED_AS[variant]
    listing = f"# größe\ncheckpoint-5/model.safetensors{LFS}\n"
    b.write(tmp_path, {"a.txt": save_as("# notes\n" + STATE), "b.txt": save_as(listing)})
    folder = b.trainer_checkpoint(tmp_path / "run", 9)
    b.write(
        folder, {"trainer_state.json": save_as('{\n"global_step": 9,\n"best_metric": NaN\n}\n')}
    )
    b.deepspeed_checkpoint(tmp_path / "ds", 3)
    b.write(tmp_path / "ds", {"latest": save_as("global_step3\n")})
    saves = saves_in(tmp_path)
    assert {name: (save.step, save.recorded_at, save.problems) for name, save in saves.items()} == {
        "模型 [a]-1": (1, 1700000000.5, ()),
        "模型 [a]-2": (2, 1700000600.5, ()),
        "checkpoint-5": (5, None, ()),
        "checkpoint-9": (9, None, ()),
        "global_step3": (3, None, ()),
    }
    assert run_in(tmp_path / "ds").pointers[0].target == "global_step3"


@pytest.mark.parametrize(
    ("line", "paths"),
    [
        (f"| a/b.pt{LFS} | |", ["a/b.pt"]),
        (f"| 12 | `a/b\\_c.pt{LFS}` |", ["a/b_c.pt"]),
        (f'"","a/b.pt{LFS}",""\n;a/c.pt{LFS};;', ["a/b.pt", "a/c.pt"]),
        (f'"a b/\\303\\251.pt"{LFS}', ["a b/é.pt"]),
        (f"a\\b\\c.pt{LFS}", ["a/b/c.pt"]),
        (f"a\\[1\\].pt{LFS}", ["a[1].pt"]),
        (f"../a.pt{LFS}\n*.pt{LFS}\n# a.pt{LFS}\na.pt -text", []),
        (f"a.pt{LFS}\na.pt !filter", []),
    ],
)
def test_listing_lines(line, paths):
    assert parse_listing(line.encode()) == paths


@pytest.mark.parametrize(
    "text", [STATE.rpartition("all_")[0], STATE.replace("1700000000.5", "nan")]
)
def test_unusable_timestamps_are_dropped_with_a_finding(text, tmp_path):
    run = run_in(b.write(tmp_path, {"checkpoint": text}))
    assert [save.recorded_at for save in run.checkpoints] == [None, None]
    assert kinds(run) == {"bad_state_file"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (STATE + "oops: 1", "line 6: unknown field 'oops'"),
        (STATE[:40], "line 2"),
        (STATE.encode("gbk"), "line 1: not valid UTF-8"),
        (b.LFS_POINTER, "git lfs pull"),
        ("", "no model_checkpoint_path"),
    ],
)
def test_bundles_are_found_beside_a_bad_state_file(content, cause, tmp_path):
    run = run_in(b.write(b.tf_run(tmp_path, [1, 2]), {"checkpoint": content}))
    assert [save.name for save in run.checkpoints] == ["ckpt-1", "ckpt-2"]
    assert cause in messages(run)
    assert [file.path for file in run.state_files] == ["checkpoint"]


def test_a_name_listed_twice_keeps_its_last_entry(tmp_path):
    state = render_state("m-9", [("m-1", 10.0), ("m-2", 20.0), ("/old/m-1", 30.0)])
    run = run_in(b.write(tmp_path, {"checkpoint": state}))
    found = {save.name: (save.position, save.recorded_at) for save in run.checkpoints}
    assert found == {"m-1": (2, 30.0), "m-2": (1, 20.0), "m-9": (None, None)}
    b.tf_bundle(tmp_path, "m-2")
    assert {name: s.listed for name, s in saves_in(tmp_path).items()} == {"m-1": True, "m-2": False}


@seeded
@given(st.text(), st.lists(st.tuples(st.text(), st.floats(0, 4e9))))
def test_a_rendered_state_reads_back(latest, entries):
    state = parse_state(render_state(latest, entries))
    assert (state.latest, list(zip(state.paths, state.timestamps, strict=True))) == (
        latest,
        entries,
    )


_PIECES = [
    "a",
    "é",
    " ",
    "#",
    "'",
    '"',
    "\\\\",
    '\\"',
    "\\303\\251",
    "\\303",
    "\\n",
    "\\",
    "x4",
    "u",
]
_quoted = st.lists(st.sampled_from(_PIECES), max_size=5).map(lambda p: f'"{"".join(p)}"')
_number = st.sampled_from(["0", "1.5", "017", "1e9", "-1", "1700000000.123456789", "1.", "inf"])
_line = st.one_of(
    _quoted.map("model_checkpoint_path: {}".format),
    _quoted.map("all_model_checkpoint_paths: {}".format),
    _number.map("all_model_checkpoint_timestamps: {}".format),
    _number.map("last_preserved_timestamp: {}".format),
    st.sampled_from(["", " # note", '"more"', "}"]),
)


@settings(seeded, max_examples=1000)
@given(st.lists(_line, max_size=4).map("\n".join))
def test_the_fast_path_agrees_with_protobuf(text):
    fast = tf_state.parse_canonical(text)
    assert fast is None or fast == tf_state.parse_free_form(text)


@seeded
@given(st.one_of(st.binary(), st.lists(_line).map(lambda lines: "\n".join(lines).encode())))
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_any_bytes_are_parsed_or_refused(data):
    assert all(".." not in path.split("/") for path in parse_listing(data + LFS.encode()))
    try:
        assert isinstance(parse_state(data).latest, str)
    except DamageError as error:
        assert error.cause.startswith(("line ", "not valid protobuf text"))

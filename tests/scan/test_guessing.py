"""Numbered series that no format knows, and the data that looks like them."""

import io
import pickle

import pytest

from ckptflow.scan.discovery import discover
from ckptflow.scan.result import ScanOptions
from ckptflow.sources.base import Status
from ckptflow.sources.local import LocalSource
from tests.commands.test_health import TIGHT
from tests.commands.test_unseen_layouts import resumed, write
from tests.formats import builders as b
from tests.formats.support import runs_in, saves_in
from tests.support import ckptflow, contents

BLOB = bytes(range(1, 256))


@pytest.fixture
def archive(folder_archive):
    return folder_archive


def series(root, *names, content=BLOB, steps=(100, 200, 300)):
    return write(root, [{name.format(step): content for name in names} for step in steps])


@pytest.mark.parametrize(
    ("names", "content"),
    [
        (["chkpnt{}.pth"], b.torch_file([1])),
        (["model_{}.ubj"], BLOB),
        (["{}_zork"], BLOB),
        (["forest_40_{}.dat", "forest_40_{}.aux", "opt_{}.dat"], BLOB),
        (["booster_{}.json"], '{"learner": {}}'),
        (["model_{}.txt"], "a model as text"),
        (["gen{}/extra/pool.dat", "gen{}/brain.dat"], BLOB),
        (["lenet_{}.ckpt"], BLOB),
        (["step_{}/net.pt"], BLOB),
    ],
    ids=lambda each: each[0] if isinstance(each, list) else "",
)
def test_a_series_is_resumed_from_and_never_deleted(archive, tmp_path, names, content):
    (tmp_path / "ckptflow.toml").write_text('settle = "0s"')
    root = series(tmp_path / "exp", *names, content=content)
    latest = resumed(archive, root, tmp_path)
    assert "300" in latest and "opt" not in latest
    assert set(contents(tmp_path / "new")) >= {name.format(300) for name in names}
    archive("expire", "exp", *TIGHT, "--apply")
    assert {(row["format"], bool(row["archive_uri"])) for row in archive.table("checkpoints")} == {
        ("guessed", True)
    }


@pytest.mark.parametrize(
    "names", [("z_e0_s100", "z_e0_s200", "z_e1_s100"), ("s10_q9.dat", "s20_q7.dat", "s30_q8.dat")]
)
def test_a_series_with_two_numbers(tmp_path, names):
    root = write(tmp_path / "exp", [{name: BLOB} for name in names])
    assert ckptflow("latest", root).path == root / names[-1]


@pytest.mark.parametrize("rules", [TIGHT, ("--max-size", "1B", "--min-keep", 1), ("--finished",)])
def test_only_a_pattern_lets_a_guess_be_pruned(archive, tmp_path, rules):
    root = series(tmp_path / "exp", "zork{}.dat")
    archive("archive", root)
    archive("finish", "exp")
    archive.prune(root, *rules)
    assert len(contents(root)) == 3
    (tmp_path / "ckptflow.toml").write_text("patterns = ['zork{step}.dat']")
    archive("archive", root)
    archive.prune(root, *rules)
    assert set(contents(root)) <= {"zork300.dat", ".ckptflow-saves"}


@pytest.mark.parametrize(
    ("name", "content", "steps"),
    [
        ("eval_{}.json", "{}", (100, 200)),
        ("eval_step_{}.npy", BLOB, (100, 200)),
        ("samples_{}.png", BLOB, (3, 4)),
        ("notes_{}.txt", "some words", (100, 200)),
        ("dataset/x_{}.npy", BLOB, (100, 200)),
        ("epoch_{}/predictions.npy", BLOB, (1, 2)),
        ("fold_{}.dat", BLOB, (2, 3)),
        ("turn_{}.dat", BLOB, (0, 1)),
        ("zork_{}.dat", BLOB, (100,)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_results_data_and_slots_are_no_series(tmp_path, name, content, steps):
    assert runs_in(series(tmp_path / "exp", name, content=content, steps=steps)) == []


@pytest.mark.parametrize("known", ["ckpt_5.pt", "last.pt", "checkpoints/ckpt_5.pt", "nn/ckpt_5.pt"])
def test_a_guess_does_not_outrank_a_known_save(tmp_path, known):
    root = write(tmp_path / "exp", [{known: b.training_state(5), "config.yaml": "a: 1"}])
    names = ["dumps/act_{}.npy", "act_{}.npy", "vis/maps/step_{}.npy"]
    write(root, [{name.format(step): BLOB for name in names} for step in (100, 200)], 1)
    assert [len(save.files) for save in saves_in(root).values()] == [1]
    assert ckptflow("latest", root).path == root / known


def test_among_runs_the_known_one_is_chosen(tmp_path):
    root = write(tmp_path / "exp", [{"nn/ckpt_5.pt": b.training_state(5)}])
    series(root, "other/model_{}.dat")
    assert len(runs_in(root)) == 2
    assert ckptflow("latest", root).path == root / "nn/ckpt_5.pt"


def test_unknown_content_is_corrupt_only_where_a_known_kind_was(tmp_path):
    root = write(tmp_path / "exp", [{"net_1.pt": b.training_state(1)}, {"net_2.pt": BLOB}])
    assert ckptflow("latest", root).path == root / "net_1.pt"
    assert "not a checkpoint of a known kind" in ckptflow("check", root, status=1).out


class Tree(LocalSource):
    """Levels of numbered folders below `stuff`, which exist only in its answers."""

    def __init__(self, levels, name, content):
        self.levels, self.name, self.content = levels, name, content

    def list(self, location):
        if "/stuff" not in location:
            return super().list(location)
        path = location.partition("/stuff")[2].split("/")[1:]
        count = self.levels[len(path)]
        if len(path) + 1 < len(self.levels):
            return [(f"{number:03d}", "folder") for number in range(count)]
        first = int("".join(path) or 0) * count
        return [(self.name.format(first + number), "file") for number in range(count)]

    def stat(self, location, *, follow=False):
        if "/stuff/" not in location or "/." in location:
            return super().stat(location, follow=follow)
        number = int("0" + "".join(filter(str.isdecimal, location.partition("/stuff/")[2])))
        return Status("file" if "." in location[-5:] else "folder", 200, number * 10**9, (1, 1))

    def open(self, location):
        return io.BytesIO(self.content) if "/stuff/" in location else super().open(location)


DATA_FILES = {
    "{}.npy": b"\x93NUMPY\1\0",
    "item_{}.pt": b.torch_file([1]),
    "x{}.bin": BLOB,
    "{:x}.pkl": pickle.dumps([1]),
    "doc_{}.json": b"{}",
    "web-{:06d}.tar": b.tar_file(),
}


@pytest.mark.parametrize("name", DATA_FILES)
@pytest.mark.parametrize(
    "levels",
    [
        (300,),
        (6, 6, 6, 6),
        *(pytest.param(n, marks=pytest.mark.slow) for n in [(200_000,), (2000, 100), (50, 50, 80)]),
    ],
    ids=str,
)
def test_a_data_set_of_any_arrangement_gives_no_run(tmp_path, levels, name):
    (tmp_path / "exp/stuff").mkdir(parents=True)
    source = Tree(levels, name, DATA_FILES[name])
    assert discover(tmp_path / "exp", ScanOptions(), source) == []

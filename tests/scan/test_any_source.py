"""A scan reads through its source alone, and its result is a value."""

import pytest

from ckptflow.scan.discovery import discover
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import ScanOptions
from tests.formats import builders as b
from tests.sources.memory import MemorySource


def summary(runs):
    found = []
    for run in runs:
        for save in (inspect(run, save, deep=True) for save in run.checkpoints):
            files = tuple((file.path, file.role, file.size) for file in save.files)
            found.append((run.name, run.pointers, save._replace(files=files, changed_at=None)))
    return found


def test_runs_in_memory_are_read_like_those_on_disk(tmp_path):
    tree = tmp_path / "tree"
    b.tf_run(tree / "tf", [1, 2])
    b.deepspeed_checkpoint(tree / "ds", 10)
    b.write(b.trainer_checkpoint(tree / "hf", 10), {"optimizer.pt": b.torch_file()[:-1]})
    memory = MemorySource()
    for path in filter(lambda path: path.is_file(), tree.rglob("*")):
        memory.write(f"/in-memory/{path.relative_to(tmp_path)}", path.read_bytes())

    found = summary(discover("/in-memory/tree", ScanOptions(), memory))

    assert found == summary(discover(tree, ScanOptions()))
    assert [bool(save.problems) for *_, save in found] == [False, True, False, False]


@pytest.mark.parametrize("location", [".", "./", "../run", "checkpoint-10/..", "../run/"])
def test_a_relative_location_gives_the_same_scan(tmp_path, monkeypatch, location):
    root = b.trainer_checkpoint(tmp_path / "run", 10).parent
    (root / "best").symlink_to("checkpoint-10")
    monkeypatch.chdir(root)
    [run] = discover(location, ScanOptions())
    assert [run] == discover(root, ScanOptions())
    assert (run.locate("."), run.locate("best")) == (str(root), f"{root}/best")

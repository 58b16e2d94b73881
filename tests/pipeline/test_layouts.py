"""Small runs that are laid out as other trainers write them, each with the right answers."""

import json
import os
import tarfile

import pytest

from ckptflow.commands.check import check
from ckptflow.pipeline.validate import validate
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from tests.support import DATA, Archive, ckptflow

CASES = {
    name: {**case, "folder": folder}
    for folder in (DATA / "layouts", DATA / "field")
    for name, case in json.loads((folder / "expected.json").read_text()).items()
}


def answer(result, root):
    return os.path.relpath(result.path, root) if result.out else None


def holds(root, path, original):
    """Where several names hold the same save, any one will do."""
    wanted = original[path]
    return any(
        each.read_bytes() == wanted for each in (root / path).parent.glob("*") if each.is_file()
    )


@pytest.mark.quick_cases(26)
@pytest.mark.parametrize("name", CASES)
def test_a_layout_is_judged_archived_resumed_and_pruned(name, tmp_path):
    case, root, empty = CASES[name], tmp_path / name / "run", tmp_path / "new" / "run"
    with tarfile.open(case["folder"] / f"{name}.tar.gz") as tar:
        tar.extractall(tmp_path, filter="fully_trusted")
    archive = Archive(tmp_path / "archive")

    workspace = Workspace(Settings(archive=archive.location))
    rows = {
        os.path.relpath(f"{state.run.scan.root}/{row.name}", root): row
        for state in check(workspace, [str(root)], validate=validate, deep="deep" in case).states
        for row in state.history.versions
    }
    assert [each for each in case["whole"] if rows[each].status != "complete"] == []
    assert [each for each in case["not_whole"] if each in rows and rows[each].can_resume] == []

    status, right = (0, case["latest"]) if case["latest"] else (3, [None])
    flags = ["--deep"] if "deep" in case else []  # an upload reads every byte too
    latest = answer(ckptflow("latest", root, *flags, status=status), root)
    assert latest in right
    original = {path: (root / path).read_bytes() for path in case["needed"]}

    stored = archive("archive", root, "--json", status=None).json["checkpoints"]
    stored = {os.path.relpath(f"{r['run']}/{r['name']}", "run") for r in stored if r["archive_uri"]}
    assert stored >= set(case["whole"])

    archive.prune(root, "--keep-last", 1, "--min-keep", 1)
    assert [path for path in original if not (root / path).is_file()] == []
    assert answer(ckptflow("latest", root, *flags, status=status), root) == latest

    root.rename(root.with_name("gone"))
    if not (stored or latest):
        return  # the archive has nothing to offer
    assert answer(archive("resume", empty, "--name", "run", status=status), empty) == latest
    for path in original:
        is_pointer = "latest" in path or "snapshot" in path  # it is written for the save
        assert (empty / path).is_file() if is_pointer else holds(empty, path, original), path
    if latest:
        assert answer(ckptflow("latest", empty), empty) == latest

"""A NaN is found in a tree of arrays wherever the save lies, and whoever archived it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.formats import builders as b
from tests.sources.conftest import bucket  # noqa: F401
from tests.support import LONG_AGO, backdate
from tests.values import builders as v

KINDS = ("orbax", "keras", "nemo-gz", "flax", "npz-deflated", "pickle-2", "hdf5-gzip", "nemo-dcp")


def diverged(kind, folder="exp"):
    """Steps 1 and 2 are sound, and 3 to 5 have a NaN."""
    for step in range(1, 6):
        kernel, moment = v.noise(100, 90, seed=step), v.noise(100, 90, seed=step + 9)
        kernel = v.with_first(kernel, float("nan")) if step > 2 else kernel
        files = v.TREES[kind]({"params": {"kernel": kernel}, "optimizer": {"mu": moment}}, step)
        b.write(Path(folder), files)
        for path in {Path(folder, name.partition("/")[0]) for name in files}:
            backdate(path, LONG_AGO + 600 * step)
    return Path(folder)


def health(archive):
    return [row["health"] for row in sorted(archive.table("checkpoints"), key=lambda r: r["step"])]


def as_an_earlier_release_left_it(archive, **changes):
    for path in Path(archive.location).glob("runs/**/manifests/*.json"):
        manifest = json.loads(path.read_text())
        assert changes.keys() <= manifest.keys()
        path.write_text(json.dumps(manifest | changes))
    shutil.rmtree(Path(archive.location, "catalog"), ignore_errors=True)
    archive("rebuild")


@pytest.fixture(autouse=True)
def _folder(folder_archive):
    os.makedirs(folder_archive.location, exist_ok=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_cases(2)
def test_an_upload_reads_them_and_expiry_keeps_the_good_ones(folder_archive, kind):
    folder_archive("archive", diverged(kind), status=None)
    folder_archive("expire", "exp", "--keep-last", 2, "--apply")

    kept = {
        row["step"]: row["health"]
        for row in folder_archive.table("checkpoints")
        if row["archive_uri"]
    }
    assert kept.items() >= {1: "good", 2: "good", 5: "bad"}.items()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_cases(2)
def test_in_a_bucket(folder_archive, bucket, kind):  # noqa: F811
    folder_archive.run(bucket.upload(diverged(kind), "exp"), "--settle", 0)
    assert health(folder_archive) == ["good"] * 2 + ["bad"] * 3


@pytest.mark.parametrize("command", ["restore", "verify"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_cases(4)
def test_what_an_earlier_release_could_not_read_is_read_in_the_archive(
    folder_archive, kind, command
):
    Path("ckptflow.toml").write_text(f"compress = {str(command == 'restore').lower()}")
    folder_archive("archive", diverged(kind), status=None)
    as_an_earlier_release_left_it(folder_archive, values={"unread": "not read"})
    assert health(folder_archive) == [None] * 5
    shutil.rmtree("exp")

    if command == "restore":
        assert "2" in folder_archive("restore", "exp", "--to", "back").path.name
    else:
        folder_archive("verify", "--deep", status=None)
        assert health(folder_archive) == ["good"] * 2 + ["bad"] * 3


def test_expiry_reads_what_an_earlier_release_could_not(folder_archive):
    folder_archive("archive", diverged("orbax"), status=None)
    as_an_earlier_release_left_it(folder_archive, values={"unread": "not read"})
    shutil.rmtree("exp")
    folder_archive("finish", "exp", "--gone")

    folder_archive("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")
    assert folder_archive("restore", "exp", "--to", "back").path.name == "2"


def test_keras_weights_that_an_earlier_release_called_weights_only(folder_archive, real_run):
    folder = real_run("keras")
    for path in folder.glob("*.keras"):
        path.unlink()
    folder_archive("archive", folder)
    away = folder.rename(folder.with_name("away"))
    as_an_earlier_release_left_it(folder_archive, resumable=False)
    away.rename(folder)
    assert [row["resumable"] for row in folder_archive.table("checkpoints")] == [False] * 3

    assert folder_archive("resume", folder).path.name == "cp-0003.weights.h5"
    folder_archive.run(folder)
    assert [row["resumable"] for row in folder_archive.table("checkpoints")] == [True] * 3

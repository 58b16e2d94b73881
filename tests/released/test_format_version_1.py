"""An archive of format version 1, which every release must open. Never regenerate it."""

import tarfile

import pytest
from blake3 import blake3

from ckptflow import catalog
from ckptflow.catalog.schemas import SCHEMAS
from tests.support import PROJECT, Archive, Trainer, contents, names

ROWS = {"checkpoints": 11, "files": 36, "findings": 3, "metrics": 7, "events": 18}
NEWEST_WEIGHTS = "fe16ad09bf7cad78198f2ce540275e939ed214cc151f2bdec53394f433eec2a1"


@pytest.fixture
def old(tmp_path):
    with tarfile.open(PROJECT / "tests/fixtures/archive-v1.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    return Archive(tmp_path / "archive")


def test_the_catalog_opens_whole(old):
    tables = catalog.open(f"{old.location}/catalog")

    assert {name: tables.table(name).num_rows for name in ROWS} == ROWS
    assert tables.table("runs").num_rows == 2
    assert "exp" in old("status").out
    for name in ROWS:
        assert tables.table(name).schema.names == SCHEMAS[name].names
    sums = "SELECT sum(bytes_archived) = sum(bytes_stored) AS same FROM runs"
    assert tables.sql(sums).to_pylist() == [{"same": True}]


@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_archive_verifies_restores_and_grows(old, tmp_path, rebuilt):
    if rebuilt:
        old.store.delete(old.store.list("catalog/"))
        old("rebuild")

    old("verify", "--deep")
    path = old("resume", "exp", "--name", "exp").path
    old.run(Trainer(tmp_path / "exp", clock=1_700_013_200).save(70).folder)

    assert blake3(contents(path)["model.safetensors"]).hexdigest() == NEWEST_WEIGHTS
    assert old.names(run="exp") == names(10, 20, 30, 40, 50, 60, 60, 70)
    assert old.names(pinned=True) == names(30)
    assert [row["name"] for row in old.table("checkpoints") if row["expired_at"]] == names(10)
    assert old("restore", "tf", "--to", "tf").path.name == "ckpt-1000"  # it was rolled back

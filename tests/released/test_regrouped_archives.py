"""An archive from the first release, which took each role's folder and each dated save for a run.

The fixture holds the run folders as they were then, too. Never regenerate it.
"""

import shutil
import tarfile

import pytest

from tests.support import PROJECT, Archive

SAVE = "checkpoint_2026-05-02_12-00-00"


@pytest.fixture
def old(tmp_path):
    with tarfile.open(PROJECT / "tests/fixtures/archive-regrouped.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    for record in (tmp_path / "archive").rglob("*.json"):
        record.write_text(record.read_text().replace('"/tmp/jobs/', f'"{tmp_path}/jobs/'))
    (tmp_path / "ckptflow.toml").write_text('host = "node"')
    archive = Archive(tmp_path / "archive")
    archive("rebuild")
    return archive


def stored(archive):
    rows = archive.table("checkpoints")
    return {(row["run"], row["name"], row["version"]) for row in rows if row["archive_uri"]}


@pytest.mark.slow
def test_what_was_archived_stays_and_keeps_its_names(old, tmp_path):
    before = stored(old)
    policy = '\n[expire]\nkeep_last = 2\nmin_keep = 1\ngrace = "0s"'
    (tmp_path / "ckptflow.toml").write_text(f'host = "node"{policy}')

    result = old("run", "--direct", "jobs")
    old.prune("jobs", "--keep-last", 1, "--min-keep", 1)
    old.run("jobs")

    assert "absent" not in result.err
    assert {run for run, *_ in stored(old) - before} == {"jobs/ppo", "jobs/dated"}
    assert before <= stored(old)
    for run, name, version in before:
        old("restore", run, "--to", version, "--checkpoint", name, "--copy")
    shutil.rmtree("jobs")
    for run, name in {"ppo": "global_step20", "dated": SAVE, "pl": "step=40.ckpt"}.items():
        assert old("resume", f"jobs/{run}").path.name == name


def test_before_any_new_pass_nothing_starts_from_scratch(old):
    shutil.rmtree("jobs")

    assert old("resume", "jobs/pl").path.name == "step=40.ckpt"
    assert "holds 2 runs" in old("resume", "jobs/ppo", status=2).err
    assert f"restore jobs/dated/{SAVE} --all" in old("resume", "jobs/dated", status=2).err

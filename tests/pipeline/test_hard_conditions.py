"""Whole passes with rivals, a bad network, a full disk, or a trainer that will not hold still."""

import errno
import os
import shutil
from contextlib import contextmanager

import pytest

from ckptflow.archive.ledger import Ledger
from ckptflow.config.loading import load_settings
from ckptflow.expectations import stage
from ckptflow.pipeline import batches, parse
from ckptflow.runs.workspace import Workspace
from tests.pipeline.crashing import start, was_killed
from tests.proxy import TRANSIENT
from tests.shortcuts import sample
from tests.support import Archive, Trainer, contents, names, run_direct

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.parametrize("location", sample(["folder", "s3"], "folder"), indirect=True)
def test_eight_passes_at_once(archive, tmp_path):
    shared = Trainer(tmp_path / "shared-run").save(20, 30, 40, 10)
    own = [Trainer(tmp_path / f"run-{n}", seed=n).save(10, 20) for n in range(8)]

    children = [start(lambda each=each: archive.run(shared.folder, each.folder)) for each in own]

    assert not any([was_killed(child) for child in children])  # noqa: C419 - wait for them all
    for table in (archive.table("checkpoints"), archive.table("events")):
        assert len({(row["run"], row["name"]) for row in table}) == len(table) == 20
    assert len(archive.stored_names()) == 20
    assert [finding["kind"] for finding in archive.table("findings")] == ["step_reset"]
    archive("verify", "--deep")


@pytest.mark.parametrize("missed", ["/folders/", "/starts/"])
def test_a_listing_that_misses_what_came_before_a_manifest(
    folder_archive, trainer, monkeypatch, missed
):
    folder_archive("archive", trainer.save(20, 30, 40, 10).folder)
    manifests = {key: folder_archive.store.get(key) for key in folder_archive.keys("/manifests/")}
    folder_archive.store.delete(k for k, data in manifests.items() if b"checkpoint-10" not in data)
    real, listed = Ledger._list, set()

    def torn_at_first(ledger, *arguments):
        found = real(ledger, *arguments)
        if id(ledger) not in listed and len(listed) < 2:
            found.pop(missed.strip("/"), None)
        listed.add(id(ledger))
        return found

    monkeypatch.setattr(Ledger, "_list", torn_at_first)
    folder_archive.run(trainer.folder)

    assert [finding["kind"] for finding in folder_archive.table("findings")] == ["step_reset"]


def test_a_pass_that_sees_anothers_inferred_starts_but_not_yet_its_report(folder_archive, trainer):
    folder_archive("archive", trainer.save(20, 30, 40, 10).folder)
    starts = folder_archive.keys("/starts/")
    folder_archive.store.delete(key for key in folder_archive.keys("") if key not in starts)

    folder_archive.run(trainer.folder)

    assert folder_archive.keys("/starts/") == starts
    assert {row["arrival"] for row in folder_archive.table("checkpoints")} == {1}


@pytest.mark.parametrize("stored", [(10,), (10, 30), (40,), (20, 40)])
def test_a_restart_keeps_its_place_when_only_some_manifests_were_written(
    folder_archive, trainer, monkeypatch, stored
):
    trainer.save(20, 30, 40, 10)
    commit = Ledger.commit

    def commit_some(ledger, manifest):
        if manifest.version.step in stored:
            commit(ledger, manifest)

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "commit", commit_some)
        folder_archive("archive", trainer.folder, status=None)
    shutil.rmtree(f"{folder_archive.location}/catalog", ignore_errors=True)
    folder_archive.run(trainer.folder)

    assert folder_archive.names(is_latest=True) == names(10)
    assert [finding["kind"] for finding in folder_archive.table("findings")] == ["step_reset"]


@pytest.mark.parametrize(("module", "step"), [(parse, "name_runs"), (stage, "validate")])
def test_a_slow_pass_does_not_undo_a_faster_one(folder_archive, trainer, monkeypatch, module, step):
    original = getattr(module, step)

    def overtaken(*arguments, **options):
        if getattr(module, step) is overtaken:  # a pass may call what it was given twice
            monkeypatch.setattr(module, step, original)
            folder_archive.run(trainer.save(20).folder)
        return original(*arguments, **options)

    monkeypatch.setattr(module, step, overtaken)
    folder_archive.run(trainer.save(10).folder)

    assert folder_archive.names(on_disk=True) == folder_archive.stored_names() == names(10, 20)


def whole_life(archive, trainer, before_each=lambda: None):
    original = contents(trainer.save(10, 20, 30, 40).folder)
    for command in (
        ("run", "--direct", trainer.folder),
        ("prune", trainer.folder, "--keep-last", 1, "--apply"),
        ("verify", "--deep"),
        ("restore", "exp", "--to", "out", "--all"),
        ("expire", "exp", "--keep-every", 20, "--apply"),
    ):
        before_each()
        archive(*command)
    assert contents("out") == original
    assert trainer.steps == [30, 40]
    assert archive.open_findings() == []


@pytest.mark.parametrize("fault", sample(TRANSIENT, "flip_down"))
def test_a_whole_life_through_a_faulty_network(proxy, trainer, monkeypatch, fault):
    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "1")
    faults = []

    def disturb():
        proxy.heal()
        targets = ("/_data/",) if fault == "stall" else ("/_data/", "/_meta/", "/catalog/")
        faults.extend(proxy.inject(fault, match=target) for target in targets)

    whole_life(Archive(proxy.location), trainer, disturb)

    assert any(each.hits for each in faults)


@pytest.mark.slow
def test_a_whole_life_over_https(tls_location, tmp_path):
    whole_life(Archive(tls_location), Trainer(tmp_path / "exp", size=3 << 20))


@contextmanager
def full_disk(monkeypatch, folder):
    """Writes below a folder fail as they do on a disk that filled up after they began."""

    def failing(function):
        def wrapper(descriptor, *rest):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(folder)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(descriptor, *rest)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("pwrite", "write", "fsync", "fdatasync"):
            patch.setattr(os, name, failing(getattr(os, name)))
        yield


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@pytest.mark.parametrize("full", ["archive/runs", "archive/catalog", "out"])
def test_a_full_disk(folder_archive, trainer, tmp_path, monkeypatch, full):
    folder_archive.run(trainer.save(10).folder)
    original = contents(trainer.save(20).folder)
    command = ("restore", "exp", "--to", "out") if full == "out" else ("run", "--direct", "exp")

    with full_disk(monkeypatch, tmp_path / full):
        error = folder_archive(*command, status=3).err

    assert str(tmp_path / full) in error
    assert "space" in error or "full" in error
    assert folder_archive.stored_names() == names(10)
    assert not list(tmp_path.glob("out/checkpoint-*"))
    folder_archive.run(trainer.folder)
    folder_archive("restore", "exp", "--to", "out", "--all")
    assert contents("out") == contents(trainer.folder) == original


@pytest.mark.parametrize("change", ["changes", "vanishes"])
def test_a_file_that_moves_during_its_upload_commits_nothing(archive, trainer, monkeypatch, change):
    trainer.save(10, 20)
    upload = batches.upload

    def disturbed(*arguments):
        if change == "changes":
            trainer.save(10)
        else:
            shutil.rmtree(trainer.path(10))
        return upload(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(batches, "upload", disturbed)
        work = run_direct(Workspace(load_settings(archive=archive.location)), [str(trainer.folder)])

    assert work.errors == []
    assert archive.stored_names() == names(20)
    archive.run(trainer.folder)
    if change == "vanishes":
        assert archive.open_findings() == [("deleted_unarchived", "checkpoint-10")]
        assert archive.keys("checkpoint-10") == []
    else:
        [row] = archive.table("checkpoints", step=10)
        assert archive.contents(row) == contents(trainer.folder, "checkpoint-10")
    assert archive.keys("/claims/") == []

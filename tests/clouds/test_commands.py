"""The commands, with an archive or a source on gs:// and az://."""

import os
import random
import signal
import sys
from pathlib import Path

import pytest

from ckptflow.catalog.reader import Catalog
from ckptflow.stores.spilling import chunks_of, fetch_file
from ckptflow.transfer import hashing
from tests.clouds.conftest import BLOCK
from tests.pipeline import crashing
from tests.pipeline.rivals import Rival, manifests
from tests.stores import cycle
from tests.stores.helpers import content, fetch, interrupt, send, source
from tests.support import (
    Archive,
    Trainer,
    backdate,
    ckptflow,
    contents,
    flip_a_byte,
    names,
    safetensors,
)
from tests.watching.test_helpers import with_two_helpers

pytestmark = pytest.mark.slow
RULES = ("--keep-last", 1, "--min-keep", 1)


@pytest.fixture
def archive(cloud):
    return Archive(cloud.location)


@pytest.fixture
def trainer():
    return Trainer("exp", size=4 * BLOCK)


def is_restored(archive, trainer):
    archive("restore", "exp", "--all", "--copy", "--to", "back")
    return all(contents("back", n) == contents(trainer.folder, n) for n in names(*trainer.steps))


def test_the_whole_cycle(cloud, monkeypatch):
    monkeypatch.setattr(cycle, "BLOCK", BLOCK)
    cycle.configure(cloud.location)
    cycle.whole_cycle(monkeypatch)
    cycle.eight_writers()
    assert cloud.unfinished() == 0


def test_eight_processes_lose_no_count(cloud):
    cycle.count_at_once(cloud.location, processes=8, turns=3)


def test_a_killed_upload_is_resumed(cloud, proxy, archive, trainer):
    trainer.save(10)
    gate = proxy.hold(times=None, **cloud.commit_request)
    process = crashing.start(lambda: archive("archive", "exp"))
    assert gate.reached.wait(100)
    os.kill(process, signal.SIGKILL)
    assert crashing.was_killed(process) and cloud.unfinished() == 1
    gate.times = gate.hits  # what it holds never lands
    proxy.requests.clear()

    archive("archive", "exp")

    assert [each for each in proxy.seen(**cloud.part_request) if each.size >= BLOCK] == []
    assert is_restored(archive, trainer) and cloud.unfinished() == 0


def test_a_twin_does_not_cost_an_upload_its_parts(cloud, proxy, archive):
    store, data = archive.store, content(4 * BLOCK)
    twins = tuple(send(store, source("first", data)))
    interrupt(store, again := source("again", data, resume=True, twins=twins), 2 * BLOCK)
    proxy.requests.clear()

    assert fetch(store, *send(store, again)) == [data]

    assert len([each for each in proxy.seen(**cloud.part_request) if each.size >= BLOCK]) <= 2


def test_faults_on_the_way_change_nothing(cloud, proxy, archive, trainer, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "10")  # shortens the pauses
    faults = [proxy.inject(kind, match="_data/|uploadType") for kind in ("503", "reset")]
    faults += [proxy.inject("lost_reply", **cloud.commit_request)]
    archive("archive", trainer.save(10).folder)
    reads = {"method": "GET", "match": "_data/.*model"}
    faults += [proxy.inject("flip_down", **reads), proxy.inject("cut_reply", skip=2, **reads)]

    assert is_restored(archive, trainer) and all(fault.hits for fault in faults)


def test_a_catalog_file_is_checked_on_its_way_down(cloud, proxy, archive):
    archive.store.put("catalog/file", data := random.Random(0).randbytes(10_000))
    fault = proxy.inject("flip_down", match="^(?!/storage).*catalog/file")
    with fetch_file(archive.store, "catalog/file") as file:
        assert b"".join(chunks_of(file)) == data and fault.hits


def test_an_outage_is_no_first_start(cloud, proxy, archive, trainer, monkeypatch):
    archive("archive", trainer.save(10).folder)
    trainer.remove(10)
    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "1")
    proxy.inject("503", times=None)

    failed = archive("resume", "exp", status=3)

    assert failed.out == "" and "Run again" in failed.err and "127.0.0.1" not in failed.err


def test_damage_is_found_and_repaired(cloud, archive, trainer):
    archive("archive", trainer.save(10).folder)
    (key,) = (f"team/archive/{key}" for key in archive.keys("model.safetensors"))
    cloud.put(key, flip_a_byte(cloud.get(key)))

    assert archive("verify", "--json", status=None).json["findings"]
    archive("archive", "exp")

    assert is_restored(archive, trainer)


def test_compressed_saves_are_not_read_back(cloud, archive, trainer, monkeypatch):
    monkeypatch.setattr(hashing, "BLOCK_SIZE", 16 << 20)
    downloads = cycle.record_downloads(monkeypatch)
    trainer.save(10).path(10, "model.safetensors").write_bytes(safetensors(b"\1" * (3 << 20)))
    backdate(trainer.path(10), trainer.clock)
    archive("archive", "exp", "--compress")
    assert sum(archive.store.list("runs/").values()) < 1 << 20
    assert "sound" in archive("verify").out and downloads == []
    assert is_restored(archive, trainer)


def test_exec_resumes_on_a_new_disk(cloud, archive, trainer):
    archive("archive", trainer.save(10).folder)
    trainer.save(20).path(20).rename("next")
    trainer.remove(10)
    job = "import os, sys; print(sys.argv[1], file=open('given', 'w')); "
    job += "os.rename('next', 'exp/checkpoint-20')"
    command = ["exec", "exp", "--archive", cloud.location, "--", sys.executable, "-c", job]

    assert not crashing.was_killed(crashing.start(lambda: ckptflow(*command, "{checkpoint}")))

    assert Path(Path("given").read_text().strip()).samefile(trainer.path(10))
    trainer.remove(10, 20)
    assert archive("resume", "exp").path.name == "checkpoint-20"


def test_a_bucket_is_archived_and_pruned(cloud, folder_archive, trainer):
    cloud.server.is_hierarchical = True
    uri = cloud.upload(trainer.save(10, 20).folder, "exp")
    folder_archive("archive", uri, "--settle", "0s")

    folder_archive.prune(uri, *RULES, "--settle", "0s")

    assert {key.partition("/")[0] for key in cloud.keys("exp") if "/" in key} == {*names(20)}
    assert folder_archive.names(on_disk=False) == names(10) and is_restored(folder_archive, trainer)
    assert folder_archive("resume", uri).out == f"{uri}/checkpoint-20\n"


def test_awkward_names_are_restored(cloud, archive, trainer):
    for name in ("a b+c", "100%25", "模型", "q?x#y&z", "<a>'\"", "back\\slash"):
        trainer.save(10).path(10, name).write_text(name)
    backdate(trainer.path(10), trainer.clock)
    archive("archive", "exp")
    assert "sound" in archive("verify").out and is_restored(archive, trainer)


def test_doctor_leaves_nothing(cloud):
    cycle.configure(cloud.location, f'storage_class = "{cloud.cool_class}"')

    checks = {row["check"]: row["status"] for row in ckptflow("doctor", "--json").json["checks"]}

    assert checks.pop("lifecycle") == ("ok" if cloud.scheme == "gs" else "unknown")
    assert {"uploads", "versioning", "locks", "clock"} <= checks.keys()
    assert ({*checks.values()}, cloud.names(""), cloud.unfinished()) == ({"ok"}, [], 0)


@pytest.mark.parametrize("cloud", ["gcs"], indirect=True)
def test_expiring_does_not_need_the_buckets_settings(cloud, proxy, archive, trainer, monkeypatch):
    archive("archive", trainer.save(10, 20).folder)
    trainer.remove(10)
    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "5")
    fault = proxy.inject("503", times=None, match=rf"/b/{cloud.name}\?")

    archive("expire", "exp", *RULES, "--apply")

    assert fault.hits and archive.keys("checkpoint-10/model.safetensors") == []


def test_advice_names_the_clouds_own_tool(cloud, archive):
    said = archive("restore", "exp", "--to", f"{cloud.uri}/back", status=2).err
    assert "aws" not in said and ("gcloud" if cloud.scheme == "gs" else "az storage") in said


@pytest.mark.parametrize("prefix", ["llm.", "v1./llm", "team\\llm"])
def test_a_prefix_that_azure_would_change_is_refused(azure, prefix):
    refused = Archive(f"{azure.uri}/{prefix}")("resume", "exp", status=2)
    assert "Azure would change" in refused.err


@pytest.mark.parametrize("name", ["s3", "gs", "az"])
def test_a_folder_may_be_named_like_a_scheme(name):
    assert Catalog(name).location == os.path.abspath(name)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_first_pass_with_helpers(archive):
    for run in "abc":
        Trainer(f"runs/{run}", seed=ord(run)).save(10, 20)

    result = Rival(archive, "run", "--direct", "runs", prepare=with_two_helpers).result()

    assert result.status == 0, result.err
    assert manifests(archive) == sorted(archive.names()) == sorted(names(10, 20) * 3)

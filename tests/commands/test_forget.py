"""`forget` removes all of one run, and nothing else."""

import itertools
import json
import shlex
import shutil

import pytest

from ckptflow.archive.layout import run_prefix, run_token
from tests.hosts.support import Cluster
from tests.pipeline.crashing import start, was_killed
from tests.pipeline.rivals import end_leases, manifests, stopped_at
from tests.pipeline.test_rivals import PRUNE
from tests.servers import client_of
from tests.support import Archive, Trainer, ckptflow, contents, names

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def everything(archive):
    folders = ("runs/", "parts/", "catalog/")
    return {key: archive.store.get(key) for each in folders for key in archive.store.list(each)}


def listed(archive):
    return sorted(json.loads(archive.store.get("runs.json"))["runs"])


@pytest.mark.parametrize(
    "location", ["folder", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
def test_it_takes_all_of_the_run_and_nothing_of_others(archive, trainer, tmp_path):
    for name in ("exp/b", "exp2", "exp/_data"):
        archive(
            "archive", Trainer(tmp_path / run_token(name), seed=name).save(5).folder, "--name", name
        )
    others = everything(archive)
    (trainer.save(10, 20).folder / "config.yaml").write_text("lr: 1")
    (tmp_path / "ckptflow.toml").write_text('on_archived = ["true"]')
    archive.run("exp")
    trainer.remove(10)
    before = everything(archive)

    assert "is a tree" in archive("forget", "exp/", "--apply", status=2).err
    plan = archive("forget", "exp").out
    assert everything(archive) == before
    assert "lost for good: 1 checkpoint that exists nowhere else (checkpoint-10)" in plan
    assert "archived again as a new run" in plan
    ckptflow(*shlex.split(plan.partition("To do it: ckptflow ")[2]))

    assert everything(archive) == others
    assert listed(archive) == ["exp/_data", "exp/b", "exp2"]
    assert "is a tree" in archive("forget", "exp", "--apply", status=2).err
    assert [row["name"] for row in archive.run("exp")["checkpoints"]] == names(20)


@pytest.mark.slow
def test_a_run_in_a_bucket_leaves_no_scan_behind(folder_archive, trainer, s3_location):
    source = Archive(s3_location).store
    for path, data in contents(trainer.save(10).folder).items():
        source.put(f"exp/{path}", data)
    folder_archive.run(f"{s3_location}/exp")
    assert folder_archive.store.list("catalog/_scans/")

    folder_archive("forget", "exp", "--apply")

    assert (everything(folder_archive), len(source.list("exp/"))) == ({}, 4)


def test_a_pin_refuses_it_and_so_does_the_name_of_its_keys(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder, "--name", "my run")
    folder_archive("pin", "my run", "--step", 10)
    before = everything(folder_archive)

    folder_archive("forget", run_prefix("my run").split("/")[1], "--apply", status=2)
    refusal = folder_archive("forget", "my run", "--apply", status=2).err

    assert everything(folder_archive) == before
    ckptflow(*shlex.split(refusal.splitlines()[-1])[1:])
    folder_archive("forget", "my run", "--apply")
    assert everything(folder_archive) == {}


def test_the_parts_of_several_hosts_go_too(folder_archive):
    cluster = Cluster(folder_archive)
    cluster.on_all("resume")
    cluster.save(10).on_all("archive")
    cluster.save(20)(0, "archive")

    assert "not checked" in folder_archive("forget", "exp", "--apply").out
    assert everything(folder_archive) == {}


@pytest.mark.parametrize("renamed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_can_be_killed_at_any_write(folder_archive, trainer, thorough, renamed):
    folder_archive.run(trainer.save(10, 20).folder, "--name", "old" if renamed else "exp")
    if renamed:
        folder_archive("rename", "old", "exp")
    for number in itertools.count(0, 1 if thorough else 13):
        archive = Archive(shutil.copytree(folder_archive.location, f"copy{number}"))
        killed = was_killed(start(lambda a=archive: a("forget", "exp", "--apply"), die_at=number))
        if not killed:
            break
        for key in archive.keys("/manifests/"):
            manifest = json.loads(archive.store.get(key))
            assert len(archive.keys(f"-{manifest['version']}/")) == len(manifest["files"])
        if listed(archive):
            archive("forget", "exp", "--apply")
        assert (everything(archive), listed(archive)) == ({}, [])
    assert number > 20


@pytest.mark.slow
def test_an_upload_refuses_it_and_its_remains_go(proxy, s3, trainer, s3_server):
    s3("archive", trainer.save(10).folder)
    Trainer(trainer.folder, size=40 << 20, clock=trainer.clock).save(20)
    upload, gate = stopped_at(proxy, s3, "POST", "uploadId", "archive", "exp", host="far")

    refusal = s3("forget", "exp", "--apply", status=3).err
    assert manifests(s3) == names(10)
    upload.kill()
    shutil.rmtree(trainer.folder)
    ckptflow(*shlex.split(refusal.partition("is gone: ckptflow ")[2]))
    client, bucket = client_of(s3_server), s3.location.split("/")[2]
    assert client.list_multipart_uploads(Bucket=bucket).get("Uploads")
    s3("forget", "exp", "--apply")

    assert everything(s3) == {}
    assert not client.list_multipart_uploads(Bucket=bucket).get("Uploads")
    gate.opened.set()


@pytest.mark.slow
def test_a_prune_that_it_overtakes_keeps_the_save(proxy, s3, trainer):
    s3.run(trainer.save(10, 20, 30).folder)
    original = contents(trainer.folder)
    prune, gate = stopped_at(proxy, s3, "PUT", f"locks/{run_token('exp')}", *PRUNE)

    s3("forget", "exp", "--apply")
    gate.opened.set()

    assert "forgotten meanwhile" in prune.result().err
    assert contents(trainer.folder) == original
    assert everything(s3) == {}


@pytest.mark.slow
def test_a_late_delete_hits_no_new_upload(proxy, s3, trainer):
    s3.run(trainer.save(10).folder)
    late, gate = stopped_at(
        proxy, s3, "POST", "delete", "forget", "exp", "--apply", skip=2, host="a"
    )
    assert manifests(s3) == [] != s3.keys("/_data/")

    end_leases(s3)
    s3("forget", "exp", "--apply")
    s3("archive", "exp")
    gate.opened.set()

    assert late.result().status == 3
    assert manifests(s3) == names(10)
    s3("verify", "--deep")

"""Compressed saves share their pieces, and every command still works on them."""

import io
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from blake3 import blake3

from ckptflow.text import human_size
from ckptflow.transfer.packing import zstd
from ckptflow.transfer.reading import Reader
from ckptflow.workdir.incoming import IncomingFile
from tests.hosts.support import Cluster
from tests.pipeline.crashing import start, was_killed
from tests.pipeline.rivals import end_leases, manifests, stopped_at
from tests.shortcuts import s3_is_slow, sample
from tests.support import PROJECT, REAL_RUNS, Archive, contents, flip_a_byte, names
from tests.test_docs import blocks
from tests.tuning import TENSOR, Tuner, assert_tidy, data_keys, floats, needed_keys, torch_file_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
EXPIRE = ("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")


@pytest.fixture
def tuner(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_COMPRESS", "true")
    return Tuner(tmp_path / "exp")


def assert_restores(archive, written, *steps):
    for name in names(*steps):
        shutil.rmtree("copy", ignore_errors=True)
        archive("restore", "exp", "--to", "copy", "--checkpoint", name, "--copy")
        assert contents("copy", name) == {k: v for k, v in written.items() if f"{name}/" in k}


def archived_and_gone(archive, tuner, *steps):
    """All but the last are off the disk. Returns what was written."""
    for step in steps:
        archive("archive", tuner.save(step).folder)
    written = contents(tuner.folder)
    tuner.remove(*steps[:-1])
    archive("archive", tuner.folder)
    return written


@pytest.mark.quick_cases(1)
def test_an_unchanged_tensor_is_stored_once_and_forms_mix(archive, tuner):
    archive("archive", tuner.save(10).folder, "--no-compress")
    archive("archive", tuner.save(20, 30).folder)
    archive.run(tuner.save(40).folder)

    rows = archive.table("checkpoints")
    assert [row["compressed"] for row in rows] == [False, True, True, True]
    assert {row["health"] for row in rows} == {"good"}
    assert rows[0]["stored_bytes"] == rows[0]["size_bytes"]
    assert sum(row["stored_bytes"] for row in rows[1:]) < 0.86 * 10 * 4 * TENSOR  # of 15 written
    assert_tidy(archive)
    assert_restores(archive, contents(tuner.folder), 10, 20, 30, 40)
    archive.prune("exp", "--keep-last", 1)
    assert tuner.steps == [30, 40]
    assert "sound" in archive("verify", "--deep").out
    stored = human_size(sum(row["stored_bytes"] for row in rows))
    assert f"raw, {stored} stored" in archive("status").out
    assert f"raw, {stored} stored" in archive("status", "exp").out


def test_a_file_of_several_blocks_and_a_restore_that_goes_on(folder_archive, tuner):
    tuner.base = 9 << 20
    folder_archive("archive", tuner.save(10).folder)
    (version,) = (Path(key).stem for key in folder_archive.keys("/manifests/"))
    left = Path("out/.ckptflow-restoring", version, "checkpoint-10/model.safetensors")
    left.parent.mkdir(parents=True)
    left.write_bytes(tuner.path(10, "model.safetensors").read_bytes()[: 20 << 20])

    folder_archive("restore", "exp", "--to", "out")

    assert contents("out") == contents(tuner.folder)


@pytest.mark.parametrize("first", ["kept", "overwritten", "deleted"])
@pytest.mark.quick_cases(2)
def test_a_shared_piece_is_taken_from_the_save_before_if_that_still_has_it(
    folder_archive, tuner, monkeypatch, first
):
    folder_archive("archive", tuner.save(10, 20).folder)
    fetched, read, read_back = [], Reader._read, IncomingFile.read_back

    def after_a_mishap(file, extents):
        data = read_back(file, extents)
        return {"kept": data, "overwritten": data[::-1], "deleted": b""}[first]

    monkeypatch.setattr(Reader, "_read", lambda *call: fetched.append(call[1]) or read(*call))
    monkeypatch.setattr(IncomingFile, "read_back", after_a_mishap)

    folder_archive("restore", "exp", "--to", "out", "--all", "--jobs", 1)

    assert contents("out") == contents(tuner.folder)
    assert set(fetched) == set(folder_archive.keys("/_pieces/"))
    assert (len(fetched) == len(set(fetched))) == (first == "kept")


@pytest.mark.parametrize("name", sample(REAL_RUNS, "hf-trainer", "torch-dcp"))
@pytest.mark.quick_cases(1)
def test_real_runs_come_back_and_their_values_are_read_in_the_archive(
    folder_archive, real_run, name, monkeypatch
):
    for module in ("cutting", "upload"):  # their tensors are tiny
        monkeypatch.setattr(f"ckptflow.transfer.{module}.SMALLEST", 512)
    plain, source = Archive("plain"), real_run(name)
    plain.run(source)
    monkeypatch.setenv("CKPTFLOW_ON_BAD", "ignore")
    folder_archive("archive", source, "--compress")
    monkeypatch.delenv("CKPTFLOW_ON_BAD")

    folder_archive("verify", "--deep")

    def judged(archive):
        rows = [row for row in archive.table("checkpoints") if row["archive_uri"]]
        return {row["name"]: (row["health"], row["parameter_count"]) for row in rows}

    assert judged(folder_archive) == judged(plain)
    folder_archive("restore", name, "--to", "a"), plain("restore", name, "--to", "b")
    assert contents("a") == contents("b") and folder_archive.keys("/_pieces/")


@s3_is_slow
def test_expiry_frees_what_only_the_expired_used_and_says_how_much(archive, tuner):
    written = archived_and_gone(archive, tuner, 10, 20, 30, 40)
    before = archive.store.list("runs/exp/_data/")
    rules = ("expire", "exp", "--keep-every", 30, "--min-keep", 1, "--json")

    plan, done = archive(*rules).json, archive(*rules, "--apply").json

    assert manifests(archive) == names(30, 40)
    assert_tidy(archive)
    freed = sum(size for key, size in before.items() if key not in data_keys(archive))
    assert plan["freed_bytes"] == done["freed_bytes"] == freed
    assert_restores(archive, written, 30, 40)
    shutil.rmtree(tuner.folder)
    archive("archive", tuner.save(50).folder)
    archive(*EXPIRE)
    assert_tidy(archive)


@pytest.mark.parametrize("command", [EXPIRE, ("archive", "exp")], ids=["expire", "archive"])
@pytest.mark.slow
def test_killed_at_any_write(folder_archive, tuner, command, thorough):
    archived_and_gone(folder_archive, tuner, 10, 20, 30)
    tuner.save(*[40, 50] * (command != EXPIRE))
    shutil.copytree("archive", "before")
    for number in itertools.count(0, 1 if thorough else 7):
        shutil.rmtree("archive")
        shutil.copytree("before", "archive")
        if not was_killed(start(lambda: folder_archive(*command), die_at=number)):
            break
        assert set().union(*needed_keys(folder_archive).values()) <= data_keys(folder_archive)
        folder_archive(*command)
        folder_archive("verify", "--deep")
        assert_tidy(folder_archive)
        assert not list(Path("archive/runs/exp/_data").rglob("*.tmp"))
    assert number > 8


def test_an_upload_that_is_never_finished_leaves_only_what_others_use(folder_archive, tuner):
    tuner.save(10, 20)
    for number in itertools.count(8, 2):
        shutil.rmtree("archive", ignore_errors=True)
        was_killed(start(lambda: folder_archive("archive", "exp", "--jobs", 1), die_at=number))
        if len(folder_archive.keys("/_pieces/")) > 4:
            break
    tuner.remove(20)

    folder_archive.run("exp")

    assert_tidy(folder_archive)
    assert_restores(folder_archive, contents(tuner.folder), 10)


@s3_is_slow
def test_verify_names_every_user_of_a_damaged_piece_and_one_save_repairs_all(archive, tuner):
    written = archived_and_gone(archive, tuner, 10, 20, 30)
    needed = needed_keys(archive)
    (layer,) = needed["checkpoint-20"] & needed["checkpoint-30"] - needed["checkpoint-10"]
    archive.store.put(layer, flip_a_byte(archive.store.get(layer)))

    archive("verify", "--sample", "100%", status=1)
    assert archive.names(damaged=True) == names(20, 30)
    assert layer in archive("restore", "exp", "--to", "out", "--step", 20, status=None).err
    archive("archive", "exp")

    archive("verify")
    assert archive.names(damaged=True) == []
    assert_restores(archive, written, 20)


def test_a_piece_is_judged_by_what_it_unpacks_to(folder_archive, tuner):
    folder_archive("archive", tuner.save(10).folder)
    key = next(k for k in folder_archive.keys("/_pieces/") if blake3(floats(0)).hexdigest() in k)
    packed, store = folder_archive.store.get(key), folder_archive.store
    data, frames = io.BytesIO(zstd.decompress(packed)), []
    while plane := data.read(len(data.getvalue()) // 4):
        frames.append(zstd.compress(plane, 5))  # as another version of zstd might

    store.put(key, b"".join(frames))
    folder_archive("verify")
    assert_restores(folder_archive, contents(tuner.folder), 10)
    store.put(key, packed + b"more")
    folder_archive("verify", status=1)


def test_a_new_save_inherits_no_damage_and_prune_sees_it(folder_archive, tuner):
    folder_archive("archive", tuner.save(10).folder)
    for key in folder_archive.keys("/_pieces/"):
        folder_archive.store.put(key, flip_a_byte(folder_archive.store.get(key)))

    folder_archive("archive", tuner.save(20, 30).folder)
    folder_archive.prune("exp", "--keep-last", 1, status=3)

    assert tuner.steps == [10, 20, 30]
    assert_restores(folder_archive, contents(tuner.folder), 20, 30)


def test_a_manifest_that_cannot_be_read_keeps_the_pieces_until_it_is_mended(folder_archive, tuner):
    archived_and_gone(folder_archive, tuner, 10, 20, 30)
    folder_archive("pin", "exp", "--step", 20)
    (row,) = folder_archive.table("checkpoints", step=20)
    manifest = Path(f"archive/runs/exp/_meta/manifests/{row['version']}.json")
    text, pieces = manifest.read_text(), folder_archive.keys("/_pieces/")
    manifest.write_text(text.replace('"blake3":["', '"blake3":["00', 1))

    assert "shared pieces stay for now" in folder_archive(*EXPIRE).err
    assert folder_archive.keys("/_pieces/") == pieces
    manifest.write_text(text)
    folder_archive(*EXPIRE)

    assert manifests(folder_archive) == names(20, 30)
    assert_tidy(folder_archive)


@pytest.mark.slow
def test_a_version_stays_while_a_paused_upload_may_use_its_pieces(s3, proxy, tuner):
    archived_and_gone(s3, tuner, 20)
    tuner.remove(20), tuner.save(30)
    upload, gate = stopped_at(proxy, s3, "PUT", "/manifests/", "archive", "exp", host="far")
    end_leases(s3)
    s3("archive", tuner.save(40).path(40), "--no-compress")

    assert "is at work on it" in s3(*EXPIRE).out
    gate.opened.set()
    assert upload.result().status == 0

    s3(*EXPIRE)
    assert manifests(s3) == names(30, 40)
    assert_restores(s3, contents(tuner.folder), 30)


def test_cold_pieces_are_thawed_and_no_warm_save_depends_on_them(moto_location, tuner):
    archive = Archive(moto_location)
    archive("archive", tuner.save(10).folder, "--storage-class", "GLACIER")
    archive("archive", tuner.save(20).folder)

    assert not set.intersection(*needed_keys(archive).values())
    archive("restore", "exp", "--to", "out", "--step", 10, "--copy", status=None)
    assert_restores(archive, contents(tuner.folder), 10, 20)  # moto thaws at once


def test_hosts_share_pieces_with_their_earlier_saves(folder_archive, tuner):
    def layout(step, node, nodes, mark):
        state = {"step": step, "optimizer": {"state": {}, "param_groups": []}}
        data = torch_file_of(state, floats(node), floats([step, node]))
        return {f"step_{step}/rank{node}.pt": data}

    cluster = Cluster(folder_archive, layout)
    cluster.on_all("resume")
    for step in (10, 20, 30):
        cluster.save(step).on_all("archive")
    cluster.on_all("prune", "--keep-last", 1, "--min-keep", 1, "--apply", "--allow-same-disk")
    assert [path.name for disk in cluster.disks for path in disk.glob("step*")] == ["step_30"] * 2
    cluster.on_all("archive")
    folder_archive(*EXPIRE)

    assert [row["step"] for row in folder_archive.table("checkpoints") if row["archive_uri"]] == [
        30
    ]
    assert folder_archive.table("checkpoints", step=30)[0]["inherited_bytes"] > 6 * TENSOR
    assert_tidy(folder_archive)
    folder_archive("restore", "exp", "--to", "out")
    assert contents("out", "step_30") == layout(30, 0, 2, 0) | layout(30, 1, 2, 0)


def test_the_manuals_script_recovers_a_checkpoint(archive, tuner):
    ((_, script, _),) = blocks(PROJECT / "docs/archive.md", "python")
    tuner.base = (1 << 19) + 3
    archive("archive", tuner.save(10, 20).folder)

    archive.store.put("runs/exp/_meta/manifests/0.json", b"{")
    arguments = [f"{archive.location}/runs/exp", "checkpoint-10", "out"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)

    assert "ckptflow" not in script
    assert contents("out") == contents(tuner.folder, "checkpoint-10")


def test_a_version_that_is_archived_again_takes_its_pieces_back(folder_archive, tuner):
    folder_archive("archive", tuner.save(10).folder)
    folder_archive("archive", tuner.save(20).folder)
    tuner.path(10).rename("aside")
    folder_archive("archive", "exp")
    folder_archive(*EXPIRE)
    Path("aside").rename(tuner.path(10))

    assert folder_archive.run("exp")["runs"][0]["uploaded"] == names(10)
    assert_tidy(folder_archive)

"""The commands on a run that lies in a bucket."""

import io
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

import ckptflow as api
from ckptflow.settings import Settings
from ckptflow.sources.object_file import RECENT
from ckptflow.sources.objects import Node
from ckptflow.sources.requests import Requests
from ckptflow.stores.buckets.base import Object
from ckptflow.stores.s3 import listing
from ckptflow.stores.s3.client import S3Client
from ckptflow.watching import looking
from tests.commands.test_health import weights
from tests.shortcuts import sample
from tests.support import (
    PROGRAM,
    PROJECT,
    REAL_RUNS,
    Archive,
    ckptflow,
    contents,
    names,
    safetensors,
    torch_file,
)

MODEL = "exp/checkpoint-20/model.safetensors"

# They write an object twice in quick succession, and moto lists whole seconds.
within_a_second = pytest.mark.usefixtures("minio_server")


def _configure(uri, *lines):
    Path("ckptflow.toml").write_text("\n".join(["[sources.exp]", f'path = "{uri}"', *lines]))


@pytest.mark.parametrize("name", sample(REAL_RUNS, "hf-deepspeed", "tf-manager"))
def test_a_real_run_has_the_same_checkpoints_and_latest_as_on_disk(name, real_run, bucket):
    folder = real_run(name)
    uri = bucket.upload(folder, f"runs/{name}")

    def seen(source):
        columns = ("run", "name", "format", "step", "rank", "status", "size_bytes", "resumable")
        rows = ckptflow("check", source, "--json", status=None).json["checkpoints"]
        return sorted(repr([row[c] for c in (*columns, "is_latest")]) for row in rows)

    assert seen(uri) == seen(folder) != []
    on_disk = ckptflow("latest", folder).path.relative_to(folder)
    assert ckptflow("latest", uri).out == f"{uri}/{on_disk}\n"


def test_damage_is_found_and_passed_over(save, bucket):
    uri = save(10, 20)
    bucket.put(MODEL, bucket.get(MODEL)[:-9])

    found = ckptflow("check", uri, "--settle", "0s", "--json", status=1).json["findings"]

    assert ("truncated", "checkpoint-20") in [(each["kind"], each["name"]) for each in found]
    assert ckptflow("latest", uri).out == f"{uri}/checkpoint-10\n"


@pytest.mark.parametrize("size", [8 << 20, pytest.param(1 << 30, marks=pytest.mark.slow)])
def test_check_reads_little_of_a_large_checkpoint(size, save, bucket, proxy):
    uri = save(20)
    bucket.put(MODEL, safetensors(bytes(size // 4)))
    optimizer = io.BytesIO(torch_file({"state": {}, "param_groups": []}))
    with zipfile.ZipFile(optimizer, "a") as members:
        for number in range(300):
            members.writestr(f"archive/data/{number}", bytes(size // 400))
    bucket.put("exp/checkpoint-20/optimizer.pt", optimizer.getvalue())

    [row] = ckptflow("check", uri, "--json").json["checkpoints"]

    ranges = [r.headers["range"][6:].split("-") for r in proxy.seen("GET", "/exp/checkpoint")]
    assert row["status"] == "complete" and row["size_bytes"] > size
    assert 0 < sum(int(last) + 1 - int(first) for first, last in ranges) < size * 0.02


@pytest.mark.parametrize("table", sample(["", "archive = false"], ""))
def test_an_unchanged_source_costs_one_listing(table, real_run, bucket, proxy, folder_archive):
    for name in ("tf-manager", "hf-deepspeed"):
        bucket.upload(real_run(name), f"runs/{name}")
    bucket.put("runs/hf-deepspeed/config.yaml", b"lr: 1")
    _configure(f"{bucket.uri}/runs", table)
    first = folder_archive.run()
    proxy.requests.clear(), RECENT.clear()

    again = folder_archive.run()

    assert [(r.method, "list-type=2" in r.target) for r in proxy.requests] == [("GET", True)]
    assert [run["latest"] for run in again["runs"]] == [run["latest"] for run in first["runs"]]
    bucket.put("runs/hf-deepspeed/config.yaml", b"lr: 2")
    folder_archive.run()
    assert proxy.seen("GET", "config.yaml")


def test_it_is_one_run_from_every_host_and_comes_back_on_a_disk(save, hosts, trainer, tmp_path):
    uri, archive = save(10), Archive(tmp_path / "archive")
    hosts("a", "run", "--direct", uri)
    save(20)
    hosts("b", "run", "--direct", f"{uri}/")
    save(30)
    hosts("a", "run", "--direct", uri)

    rows = archive.table("checkpoints")
    assert {(r["run"], r["attempt"], r["on_disk"], r["run_path"]) for r in rows} == {
        ("exp", 1, True, uri)
    }
    assert archive.stored_names() == names(10, 20, 30) and archive.open_findings() == []
    hosts("c", "restore", uri, "--all", "--to", "back")
    assert contents("back") == contents(trainer.folder)


@within_a_second
def test_a_prefix_that_is_used_again_starts_a_new_job(save, bucket, folder_archive):
    uri = save(10, 20)
    folder_archive.run(uri)
    bucket.delete(*(f"exp/{key}" for key in bucket.keys("exp")))
    assert "empty or absent" in folder_archive("run", "--direct", uri, status=3).err

    save(10)
    folder_archive.run(uri)

    assert "run_replaced" in dict(folder_archive.open_findings())
    assert folder_archive("resume", uri).out == f"{uri}/checkpoint-10\n"


@pytest.mark.slow
def test_a_file_without_a_step_that_is_saved_over_stays_one_job(bucket, folder_archive):
    for number in range(2):
        bucket.put("exp/checkpoint.pt", torch_file({"optimizer": {"state": {}}, "x": number}))
        folder_archive.run(f"{bucket.uri}/exp", "--settle", "0s")

    assert len(folder_archive.stored_names()) == 2
    assert "run_replaced" not in dict(folder_archive.open_findings())


@pytest.mark.parametrize("ignores_conditions", sample([False, True], True))
def test_an_object_replaced_during_its_upload_is_not_archived(
    ignores_conditions, save, bucket, proxy, folder_archive, monkeypatch
):
    monkeypatch.setattr("ckptflow.transfer.hashing.BLOCK_SIZE", 1 << 20)
    uri, old, new = save(20), safetensors(b"a" * (2 << 20)), safetensors(b"b" * (2 << 20))
    bucket.put(MODEL, old)
    if ignores_conditions:
        proxy.inject("ignore_conditions", times=None)
    read = Requests.read

    def replace_after_a_block(self, seen, start, end, chunk_size):
        if seen.key == MODEL and start == 1 << 20 and bucket.get(MODEL) == old:
            bucket.put(MODEL, new)
        return read(self, seen, start, end, chunk_size)

    monkeypatch.setattr(Requests, "read", replace_after_a_block)
    said = folder_archive("archive", uri, "--jobs", 1, status=3).err

    assert "changed while it was being archived" in said and not folder_archive.keys("manifests")
    folder_archive.run(uri)
    [row] = folder_archive.table("checkpoints")
    assert folder_archive.contents(row)["checkpoint-20/model.safetensors"] == new


@within_a_second
def test_a_save_that_is_replaced_object_by_object_waits(save, bucket, folder_archive, trainer):
    uri = save(20)
    folder_archive.run(uri)
    bucket.put("exp/checkpoint-20/scheduler.pt", torch_file({"last_epoch": 21}))

    assert folder_archive.run(uri)["runs"][0]["uploaded"] == []
    save(20)
    assert folder_archive.run(uri)["runs"][0]["uploaded"] == names(20)


def test_a_mix_of_old_and_new_shards_is_broken(bucket, folder_archive):
    def save_over(number, *shards):
        for shard in shards:
            bucket.put(f"exp/last/model-{shard}-of-2.safetensors", safetensors(b"%4d" % number))
        return folder_archive.run(f"{bucket.uri}/exp", "--settle", "0s", status=None)["runs"][0]

    bucket.put(
        "exp/last/model.safetensors.index.json",
        b'{"weight_map": {"a": "model-1-of-2.safetensors"}}',
    )
    assert save_over(1, 1, 2)["uploaded"] == ["last"]
    assert save_over(2, 1)["uploaded"] == []
    assert save_over(2, 2)["uploaded"] == ["last"]


def test_the_archive_may_lie_under_the_source(save, bucket, proxy):
    uri = save(10, 20)
    archive = Archive(f"{uri}/backup")
    archive.run(uri)

    assert [run["run"] for run in archive.run(bucket.uri)["runs"]] == ["exp"]
    assert archive.stored_names() == names(10, 20)
    assert archive("check", uri, "--json").json["runs"][0]["left_out"]["files"] == 0
    assert "own folder" in archive("check", f"{uri}/backup/runs", status=2).err


def test_a_listing_jumps_over_the_archive_and_reads_every_page(save, bucket, proxy, monkeypatch):
    uri, call = save(10, 20), S3Client.list
    for number in range(30):
        bucket.put(f"exp/backup/runs/{number}", b"x")
    monkeypatch.setattr(S3Client, "list", lambda c, at, q: call(c, at, q | {"max-keys": "3"}))

    latest = ckptflow("latest", uri, "--archive", f"{uri}/backup")

    assert latest.out == f"{uri}/checkpoint-20\n"
    assert len(proxy.seen("GET", "prefix=exp/&.*max-keys=3")) == 4


@pytest.mark.slow
def test_patterns_checkpoints_and_odd_names(save, bucket, trainer):
    uri = save(10, 20)
    for prefix in ("sweep/a b+c=1%/out", "sweep/exp[1]"):
        bucket.upload(trainer.folder, prefix)
    bucket.put("exp/", b""), bucket.put("exp/checkpoint-10/", b"")

    def runs(source):
        found = ckptflow("check", source, "--json").json["checkpoints"]
        return sorted((row["run_path"].removeprefix(bucket.uri), row["step"]) for row in found)

    assert runs(f"{bucket.uri}/sweep/*/out") == [("/sweep/a b+c=1%/out", n) for n in (10, 20)]
    assert runs(f"{bucket.uri}/sweep/exp[1]") == [("/sweep/exp[1]", n) for n in (10, 20)]
    assert runs(f"{uri}/checkpoint-10") == runs(f"{uri}/checkpoint-10/optimizer.pt")
    assert runs(f"{uri}/checkpoint-10") == [("/exp", 10)]
    assert "no object has this prefix" in ckptflow("check", f"{bucket.uri}/ex", status=2).err


def test_resume_prints_the_latest_unless_the_archive_is_ahead(save, bucket, folder_archive):
    uri = f"{bucket.uri}/exp"
    assert (folder_archive("resume", uri).out, ckptflow("latest", uri, status=1).out) == ("", "")
    save(10, 20)
    assert folder_archive("resume", uri).out == f"{uri}/checkpoint-20\n"
    folder_archive("archive", uri)
    bucket.delete(MODEL)
    before = bucket.contents("exp")

    for flags in ([], ["--fresh"]):
        refused = folder_archive("resume", uri, *flags, status=3)
        assert refused.out == "" and "lacks checkpoint-20" in refused.err
    assert bucket.contents("exp") == before and not Path("s3:").exists()
    folder_archive("restore", "exp", "--copy", "--to", "back")
    bucket.upload("back", "exp")
    assert folder_archive("resume", uri).out == f"{uri}/checkpoint-20\n"


def test_resume_in_an_empty_bucket_does_not_forget_a_run(bucket, trainer, folder_archive):
    folder_archive("archive", trainer.save(10).folder)

    assert "--name exp" in folder_archive("resume", f"{bucket.uri}/exp", status=2).err
    assert "lacks" in folder_archive("resume", f"{bucket.uri}/x", "--name", "exp", status=3).err


def test_resume_passes_over_a_save_with_bad_values(save, bucket, folder_archive):
    uri = save(10, 20)
    bucket.put(MODEL, weights([float("nan")] * 64))

    assert folder_archive("resume", uri).out == f"{uri}/checkpoint-10\n"
    Path("ckptflow.toml").write_text('on_bad = "stop"')
    assert "ckptflow reject" in folder_archive("resume", uri, status=3).err


@pytest.mark.parametrize("command", sample(["latest", "resume"], "resume"))
@pytest.mark.parametrize(
    ("fault", "match"), [("503", "checkpoint-20/"), ("reset", "list-type"), ("forbidden", "list")]
)
def test_a_failing_store_is_never_an_older_save_or_a_first_start(
    command, fault, match, save, proxy, folder_archive, monkeypatch
):
    uri = save(10, 20)
    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "0.5")
    proxy.inject(fault, times=None, match=match)

    failed = folder_archive(command, uri, status=3)

    assert failed.out == "" and uri in failed.err


def test_passing_faults_are_retried_and_a_missing_bucket_stops_no_other_source(
    save, proxy, folder_archive, trainer
):
    uri = save(10)
    for kind in ("503", "cut_reply", "reset"):
        proxy.inject(kind, match="model.safetensors")

    result = folder_archive("run", "--direct", "s3://no-such-bucket/x", uri, status=3)

    assert "the bucket does not exist" in result.err
    [row] = folder_archive.table("checkpoints")
    assert folder_archive.contents(row) == contents(trainer.folder)


@pytest.mark.parametrize("by_profile", sample([False, True], False))
def test_a_source_may_have_its_own_endpoint_or_profile(
    by_profile, save, proxy, folder_archive, monkeypatch
):
    uri, keys = save(10), "aws_access_key_id=testkey123\naws_secret_access_key=testsecret123456"
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    if by_profile:
        Path("aws").write_text(f"[profile lab]\nendpoint_url={proxy.endpoint}\n{keys}")
        monkeypatch.setenv("AWS_CONFIG_FILE", "aws")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-archive's")
    _configure(uri, 'profile = "lab"' if by_profile else f'endpoint = "{proxy.endpoint}"')

    folder_archive.run()

    assert folder_archive.stored_names() == names(10)
    assert folder_archive("resume", uri).out == f"{uri}/checkpoint-10\n"


@pytest.mark.parametrize(
    ("path", "line", "cause"),
    [
        ("runs", 'profile = "lab"', "exp.profile: belongs to a source whose path is s3://"),
        ("s3://bucket/a", 'endpoint = "host:9000"', "exp.endpoint: must have the form"),
        ("s3://bucket//a", "", "exp.path: 's3://bucket//a' has an empty"),
        ("s3://bucket/a", 'archive = "s3://b/c"', "exp.archive: is true or false"),
        ("s3://bucket/a", "archive = false\nprune.keep_last = 1", "nothing may be pruned"),
    ],
)
def test_a_wrong_table_is_refused(path, line, cause):
    _configure(path, line)

    assert cause in ckptflow("check", status=2).err


def test_in_place_nothing_is_copied_and_nothing_pruned(save, bucket, folder_archive):
    uri = save(10, 20, 30)
    bucket.put("exp/config.yaml", b"lr: 1")
    _configure(uri, "archive = false")
    before = bucket.contents("exp")

    folder_archive.run()

    assert folder_archive.names(status="complete", archive_uri=None) == names(10, 20, 30)
    assert "archive = false" in folder_archive("archive", uri).err
    assert folder_archive.keys() == folder_archive.keys("/_meta/")
    assert folder_archive("resume", uri).out == f"{uri}/checkpoint-30\n"
    Path("ckptflow.toml").unlink()
    folder_archive.run(uri)
    _configure(uri, "archive = false")
    assert "archive = false" in folder_archive.prune(uri, "--keep-last", 1).out
    assert bucket.contents("exp") == before


@pytest.mark.slow
def test_in_place_an_old_save_is_not_opened_again(save, proxy, folder_archive):
    _configure(save(10), "archive = false")
    folder_archive.run()
    save(20), proxy.requests.clear(), RECENT.clear()

    folder_archive.run()

    assert folder_archive.names(status="complete") == names(10, 20)
    assert proxy.seen("GET", "checkpoint-20/") and not proxy.seen("GET", "checkpoint-10/")


def test_objects_that_no_file_can_stand_for_are_listed():
    keys = {"a//b": 1, "../c": 1, "d": 1, "d/e": 1, "f": 0, "f/": 0, "g/": 1}

    top = Node.of("", [Object(key, size, 0, "") for key, size in keys.items()])

    assert (list(top.folders), top.files) == (["a", "d", "f", "g"], {})
    odd = [each.key for node in (top, *top.folders.values()) for each in node.odd.values()]
    assert sorted(odd) == ["../c", "a//b", "d", "g/"]


@pytest.mark.slow
def test_a_local_folder_needs_no_boto3(trainer):
    code = "import sys, ckptflow; ckptflow.latest(sys.argv[1]); sys.exit('botocore' in sys.modules)"
    command = [sys.executable, "-c", code, trainer.save(10).folder]

    assert subprocess.run(command, cwd=PROJECT).returncode == 0


@pytest.mark.parametrize("command", sample(["archive", "resume", "prune"], "prune"))
def test_node_is_refused_for_a_bucket_and_in_place(command, trainer):
    Path("ckptflow-archive").mkdir()
    flags = ("--node", "0/2", "--name", "exp")
    _configure(trainer.save(10).folder, "archive = false")

    assert "leave out --node" in ckptflow(command, "s3://bucket/exp", *flags, status=2).err
    assert "archive = false" in ckptflow(command, trainer.folder, *flags, status=2).err


def test_the_functions_give_a_uri_as_a_string(save):
    uri = save(10)

    assert api.archive(uri)["runs"][0]["uploaded"] == names(10)
    assert api.check(Path(uri))["checkpoints"][0]["run_path"] == uri
    assert api.latest(uri) == api.resume(Path(uri)) == f"{uri}/checkpoint-10"
    assert api.restore(uri, "back") == Path("back/checkpoint-10").absolute()
    refused = ckptflow("restore", "exp", "--to", uri, status=2)
    assert "not into buckets" in refused.err and not Path("s3:").exists()


def test_the_watcher_lists_a_bucket_only_when_that_is_due(save, proxy, trainer):
    uri, began = save(10), time.monotonic()
    looker, ripe = looking.Looker(Settings(), [uri, str(trainer.folder)], None), set()
    for step in (20, 30, 40):
        trainer.save(step)  # which makes it scan
        ripe |= looker.look().ripe

    due = 1 + (time.monotonic() - began) // looking._BUCKET_INTERVAL  # 1, but on a busy machine
    assert 1 <= len(proxy.seen("GET", "prefix=exp/&encoding")) <= due and uri in ripe
    proxy.inject("forbidden", times=None)
    looker.look_closely(), looker.look()
    assert uri in looker.origins and len(looker.unreachable) == 1


@pytest.mark.slow
def test_exec_gives_the_uri_and_archives_what_the_job_saves(save, trainer, folder_archive):
    uri = save(10)
    trainer.save(20)
    job = (
        "import sys; from tests.sources.buckets import Bucket; print(sys.argv[1]);"
        f"Bucket({uri!r}).upload({str(trainer.folder)!r}, 'exp', 'checkpoint-20')"
    )
    command = ["exec", uri, "--archive", folder_archive.location, "--", sys.executable, "-c", job]
    environment = {**os.environ, "PYTHONPATH": str(PROJECT)}

    done = subprocess.run(
        [*PROGRAM, *command, "{checkpoint}"], capture_output=True, text=True, env=environment
    )

    assert (done.returncode, done.stdout) == (0, f"{uri}/checkpoint-10\n"), done.stderr
    assert folder_archive.stored_names() == names(10, 20)


def test_saves_behind_a_double_slash_are_not_passed_over_silently(
    save, bucket, folder_archive, monkeypatch
):
    uri = save(20)

    def as_aws_would(key, *rest):  # MinIO refuses such keys
        return Object(key.replace("/checkpoint-20", "//checkpoint-20"), *rest)

    monkeypatch.setattr(listing, "Object", as_aws_would)

    for command in ("resume", "latest"):
        assert "exp//checkpoint-20" in folder_archive(command, uri, status=3).err
    save(10)
    for command in ("resume", "latest"):
        assert "exp//checkpoint-20" in folder_archive(command, uri).err
    folder_archive.run(uri, status=None)
    assert "unrecognised" in dict(folder_archive.open_findings())


@pytest.mark.parametrize("stale", ["model.safetensors", "optimizer.pt"])
@within_a_second
def test_a_save_over_another_that_was_cut_short_never_settles(
    stale, bucket, trainer, folder_archive
):
    uri = bucket.upload(trainer.save(20, 30).path(20), "exp/last").removesuffix("/last")
    folder_archive.run(uri)
    for name, data in contents(trainer.path(30)).items():
        if name not in (stale, "optimizer.pt"):
            bucket.put(f"exp/last/{name}", data)

    folder_archive.run(uri, "--settle", "0s", status=None)

    assert [row["step"] for row in folder_archive.table("checkpoints", status="complete")] == [20]
    assert folder_archive("resume", uri, "--settle", "0s", status=3).out == ""
    bucket.upload(trainer.path(30), "exp/last")
    assert folder_archive("resume", uri).out == f"{uri}/last\n"


def test_a_part_that_arrives_after_the_trainers_last_file_is_awaited(save, bucket, trainer):
    for step in (10, 20):
        uri = save(step)
        bucket.put(f"exp/checkpoint-{step}/critic.safetensors", safetensors(bytes(8)))
    save(30)

    assert ckptflow("latest", uri).out == f"{uri}/checkpoint-20\n"
    bucket.put("exp/checkpoint-30/critic.safetensors", safetensors(bytes(8)))
    assert ckptflow("latest", uri).out == f"{uri}/checkpoint-30\n"


@pytest.mark.slow
def test_exec_starts_no_job_that_would_find_a_rejected_save(save, folder_archive):
    folder_archive("archive", uri := save(10, 20, 30))
    folder_archive("reject", "exp", "--step", 30)
    command = [*PROGRAM, "exec", uri, "--archive", folder_archive.location, "--", "echo", "began"]

    refused = subprocess.run(command, capture_output=True, text=True)
    told = subprocess.run([*command, "{step}"], capture_output=True, text=True)

    assert (refused.returncode, refused.stdout, "checkpoint-30" in refused.stderr) == (3, "", True)
    assert (told.returncode, told.stdout) == (0, "began 20\n")

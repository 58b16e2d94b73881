"""A run that goes NaN keeps its last good save, and resumes from it."""

import json
import math
import shlex
import shutil
import struct
import tarfile

import pytest

from tests.runs.test_many_folders import Saver
from tests.shortcuts import s3_is_slow
from tests.support import DATA, LONG_AGO, Trainer, backdate, ckptflow, names

HEALTH_RUNS = (
    *("healthy-dcp", "healthy-late-inf", "healthy-lightning-inf", "healthy-lora"),
    *("healthy-pruned", "healthy-trainer", "sick-blown-up", "sick-inf-optimizer"),
    *("sick-nan-hidden", "sick-stale-shard", "sick-zero-hole"),
)
TIGHT = ("--keep-last", 1, "--min-keep", 1)


def weights(values):
    tensor = {"dtype": "F32", "shape": [len(values)], "data_offsets": [0, 4 * len(values)]}
    header = json.dumps({"layer.weight": tensor}).encode()
    return struct.pack(f"<Q{len(header)}s{len(values)}f", len(header), header, *values)


class Floats(Trainer):
    def save(self, *steps, scale=0.02, **options):
        for step in steps:
            super().save(step, **options)
            values = [self.random.gauss(0, 1) * scale for _ in range(64)]
            self.path(step, "model.safetensors").write_bytes(weights(values))
            backdate(self.path(step), self.clock)
        return self


@pytest.fixture(params=[math.nan, 500])
def diverged(request, tmp_path):
    return Floats(tmp_path / "exp").save(10, 20).save(30, 40, 50, scale=request.param, loss=0.0)


@pytest.fixture
def nan(tmp_path):
    return Floats(tmp_path / "exp").save(10, 20).save(30, 40, 50, scale=math.nan, loss=0.0)


def kinds(archive):
    return [kind for kind, _ in archive.open_findings()]


@pytest.mark.parametrize("name", HEALTH_RUNS)
@pytest.mark.quick_cases(5)
def test_runs_of_real_trainers(folder_archive, tmp_path, name):
    expected = json.loads((DATA / "health/expected.json").read_text())[name]
    with tarfile.open(DATA / f"health/{name}.tar.gz") as tar:
        tar.extractall(tmp_path, filter="tar")

    folder_archive("archive", name)
    status = 0 if expected["latest"] else 3
    resumed = folder_archive("resume", "new", "--name", name, status=status)
    shutil.rmtree("new", ignore_errors=True)
    folder_archive.prune(name, *TIGHT)
    folder_archive("expire", name, *TIGHT, "--apply")

    assert resumed.path.name == (expected["latest"] or "")
    assert folder_archive.names(health="bad") == expected["bad"]
    suspect = folder_archive.names(health="suspect")
    assert expected["may_be_suspect"] or suspect[:1] == expected["suspect"][:1]
    assert (tmp_path / name / expected["last_good"]).exists()
    assert expected["last_good"] in folder_archive.stored_names()


@s3_is_slow
def test_the_pass_that_warns_keeps_the_good_saves(archive, diverged, tmp_path):
    (tmp_path / "ckptflow.toml").write_text(
        "allow_same_disk = true\nprune = { keep_last = 1, min_keep = 1 }\n"
        "expire = { keep_last = 1, min_keep = 1 }"
    )

    [finding] = archive.run(diverged.folder)["findings"]

    assert (finding["kind"], finding["severity"]) == ("bad_values", "error")
    assert all(part in finding["message"] for part in ("step 30", "step 20"))
    assert archive.stored_names() == names(*diverged.steps) == names(20, 50)
    resumed = archive("resume", "new", "--name", "exp")
    assert resumed.path.name == "checkpoint-20"
    assert "Passing over checkpoint-50, which is bad" in resumed.err
    [row] = archive.table("checkpoints", step=20)
    assert (row["health"], row["parameter_count"]) == ("good", 64)
    assert row["parameter_norm"] == pytest.approx(0.16, rel=0.3)


def test_every_choice_passes_over_bad_saves(folder_archive, nan):
    assert "layer.weight" in folder_archive("archive", "exp").err

    for command in (
        ("latest", "exp"),
        ("resume", "exp"),
        ("restore", "exp", "--to", "a"),
        ("restore", "exp", "--to", "b", "--best", "eval_loss"),
    ):
        result = folder_archive(*command)
        assert (result.path.name, "bad" in result.err) == ("checkpoint-20", True), command
    assert "is bad" in folder_archive("restore", "exp", "--to", "c", "--step", 40, "--copy").err
    folder_archive("rollback", "exp", "--step", 40, status=2)
    folder_archive.prune("exp", "--keep-best", 1, "--metric", "eval_loss", "--min-keep", 1)
    assert [row["step"] for row in folder_archive.table("checkpoints", on_disk=True)] == [20, 50]


def test_values_that_nobody_has_read(folder_archive, diverged):
    assert folder_archive("latest", "exp").path == diverged.path(20)
    assert folder_archive("latest", "exp", "--deep").path == diverged.path(20)
    [finding] = folder_archive("check", "exp", "--deep", "--json", status=1).json["findings"]
    assert (finding["kind"], finding["step"]) == ("bad_values", 30)
    assert not folder_archive.store.list("runs/")

    assert folder_archive("resume", "exp").path == diverged.path(20)
    assert folder_archive("latest", "exp").path == diverged.path(20)


@pytest.mark.parametrize("first", ["verify", "resume", "expire", "prune"])
@pytest.mark.quick_cases(4)
def test_saves_that_were_archived_without_their_values(
    folder_archive, diverged, monkeypatch, first
):
    with monkeypatch.context() as patch:
        patch.setenv("CKPTFLOW_ON_BAD", "ignore")
        assert folder_archive.run("exp")["findings"] == []
        assert folder_archive("resume", "exp").path == diverged.path(50)
    if first == "prune":
        folder_archive.prune("exp", *TIGHT)
        assert 20 in diverged.steps
    shutil.rmtree("exp")
    folder_archive("finish", "exp", "--gone")

    if first == "verify":
        assert "bad_values" in folder_archive("verify", "--deep").err
        assert folder_archive.names(health="bad") == names(30, 40, 50)
    elif first == "resume":
        assert folder_archive("resume", "new", "--name", "exp").path.name == "checkpoint-20"
    folder_archive("expire", "exp", *TIGHT, "--apply")

    folder_archive.store.delete(folder_archive.store.list("catalog/"))
    assert folder_archive("restore", "exp", "--to", "last").path.name == "checkpoint-20"


def test_only_bad_saves(folder_archive, tmp_path):
    folder_archive("archive", Floats(tmp_path / "exp").save(10, 20, scale=math.nan).folder)

    for command in (("resume", "exp"), ("latest", "exp"), ("restore", "exp", "--to", "a")):
        assert "is bad" in folder_archive(*command, status=3).err
    assert folder_archive("resume", "exp", "--fresh").out == ""


def test_stopping_until_a_person_has_looked(folder_archive, nan, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_ON_BAD", "stop")

    error = folder_archive("resume", "exp", status=3).err
    ckptflow(*shlex.split(error[error.index("ckptflow reject") :])[1:])

    assert folder_archive("resume", "exp").path == nan.path(20)


@pytest.mark.parametrize("cause", ["NaN", "rejected"])
def test_going_on_from_the_last_good_save(hosts, folder_archive, tmp_path, cause):
    trainer = Floats(tmp_path / "a").save(10, 20)
    trainer.save(30, 40, scale=math.nan if cause == "NaN" else 0.02)
    hosts("a", "run", "--direct", "a", "--name", "exp")
    trainer.save(50)  # the archive has not heard of it
    said = hosts("login", "reject", "exp", "--from-step", 30, "--reason", "wrong data").out
    assert "resumes from checkpoint-20" in said
    hosts("a", "archive", "a")

    for host in "ba":
        result = hosts(host, "resume", host, "--name", "exp")
        assert (result.path.name, "wrong data" in result.err) == ("checkpoint-20", True)
    for step in (30, 40):
        hosts("a", "run", "--direct", trainer.save(step).folder)
        assert hosts("a", "latest", "a").path == trainer.path(step)

    assert kinds(folder_archive) == []
    assert not {"overwritten", "step_reset"} & {f["kind"] for f in folder_archive.table("findings")}


def test_a_rejection_outlasts_an_added_file_and_the_catalog(folder_archive, tmp_path):
    trainer = Floats(tmp_path / "exp").save(10, 20)
    folder_archive.run("exp")
    folder_archive("reject", "exp", "--checkpoint", "checkpoint-20")
    trainer.path(20, "eval_results.json").write_text("{}")
    folder_archive.run("exp")
    folder_archive.store.delete(folder_archive.store.list("catalog/"))

    assert folder_archive("resume", "exp").path == trainer.path(10)
    folder_archive("accept", "exp", "--step", 20)
    assert folder_archive("resume", "exp").path == trainer.path(20)


def test_an_accepted_jump_is_the_new_measure(folder_archive, tmp_path):
    trainer = Floats(tmp_path / "exp").save(10).save(20, 30, scale=500)
    folder_archive.run("exp")

    folder_archive("accept", "exp", "--step", 20)

    assert kinds(folder_archive) == []
    folder_archive.run(trainer.save(40, scale=500).folder)
    assert folder_archive.names(health="good") == names(10, 20, 30, 40)
    assert kinds(folder_archive) == []


@pytest.mark.parametrize(("loss", "kind"), [(9.0, "loss_spike"), (math.nan, "nonfinite_metric")])
def test_a_metric_alone_only_makes_a_save_suspect(folder_archive, tmp_path, loss, kind):
    trainer = Floats(tmp_path / "exp").save(10, 20).save(30, 40, loss=loss)
    folder_archive.run("exp")

    folder_archive.prune("exp", *TIGHT)

    assert set(kinds(folder_archive)) == {kind}
    assert trainer.steps == [20, 40]
    result = folder_archive("resume", "exp")
    assert result.path == trainer.path(40)
    assert "The last good save is checkpoint-20" in result.err


def test_a_copy_of_a_blown_up_save_is_bad_too(folder_archive, tmp_path):
    trainer = Floats(tmp_path / "exp").save(10, 20).save(30, scale=500)
    backdate(shutil.copytree(trainer.path(30), trainer.folder / "last"), LONG_AGO + 9000)

    folder_archive.run("exp")

    assert kinds(folder_archive) == ["bad_values"]
    assert folder_archive("resume", "exp").path == trainer.path(20)


@pytest.mark.parametrize("command", [("resume", "x"), ("restore", "x", "--to", "x")])
def test_a_pointer_to_a_bad_save_is_mended(folder_archive, tmp_path, command):
    saver = Saver(tmp_path / "x", "pointer").save(100).save(200)
    folder_archive.run("x")
    folder_archive("reject", "x", "--step", 200)

    folder_archive(*command)

    assert (saver.folder / "latest").read_text() == "global_step100"


@pytest.mark.parametrize(
    "arguments", [(), ("--step", 7), ("--from-step", 99), ("--checkpoint", "x")]
)
def test_wrong_usage(folder_archive, trainer, arguments):
    folder_archive.run(trainer.save(10).folder)

    folder_archive("reject", "exp", *arguments, status=2)


@pytest.fixture
def unread(folder_archive, nan, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CKPTFLOW_ON_BAD", "ignore")
        folder_archive("archive", "exp")
    return nan


def test_a_sick_restart_does_not_cost_the_last_good_save(folder_archive, unread):
    folder_archive("archive", unread.save(5, scale=math.nan).folder)

    folder_archive.prune("exp", *TIGHT)

    assert folder_archive("resume", "exp").path == unread.path(20)
    assert 20 in unread.steps


def test_an_unread_save_is_not_taken_for_the_best(folder_archive, unread):
    folder_archive("archive", unread.save(60, loss=2.0).folder)

    best = folder_archive("restore", "exp", "--to", "best", "--best", "eval_loss", "--copy")
    folder_archive.prune("exp", "--keep-best", 1, "--metric", "eval_loss", "--min-keep", 1)

    assert (best.path.name, unread.steps) == ("checkpoint-20", [20, 50, 60])


def test_accepting_a_step_leaves_out_what_was_given_up(folder_archive, nan):
    folder_archive("archive", "exp")
    folder_archive("archive", nan.save(30, loss=9.0).folder)

    folder_archive("accept", "exp", "--step", 30)

    assert [row["health"] for row in folder_archive.table("checkpoints", step=30)] == [
        "bad",
        "good",
    ]


def test_a_rejection_covers_a_copy_under_another_name(folder_archive, tmp_path):
    trainer = Floats(tmp_path / "exp").save(10, 20)
    backdate(shutil.copytree(trainer.path(20), trainer.folder / "last"), LONG_AGO + 9000)
    folder_archive("archive", "exp")

    folder_archive("reject", "exp", "--checkpoint", "checkpoint-20")

    assert folder_archive("resume", "exp").path == trainer.path(10)

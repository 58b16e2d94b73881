"""`slim` drops the optimizer state of older archived saves, and of no others."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from tests.commands.test_health import weights
from tests.formats.builders import deepspeed_checkpoint, trainer_checkpoint, write
from tests.hosts.support import Cluster, deepspeed
from tests.pipeline.crashing import start, was_killed
from tests.pipeline.rivals import end_leases, stopped_at
from tests.shortcuts import sample
from tests.support import LONG_AGO, REAL_RUNS, backdate, contents, names, safetensors, torch_file
from tests.tuning import Tuner, assert_tidy, data_keys, needed_keys

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
SLIM = ("slim", "exp", "--keep-full", 2, "--apply")


@pytest.fixture(params=["plain", "compressed"])
def tuner(request, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_COMPRESS", str(request.param == "compressed"))
    return Tuner(tmp_path / "exp")


def test_only_older_saves_lose_only_their_training_state(folder_archive, tuner):
    archive = folder_archive
    archive("archive", tuner.save(10, 20, 30, 40, 50, 60, 70, best=20).folder)
    before_slimming = tuner.path(10, "model.safetensors").read_bytes()
    tuner.remove(10, 20, 30, 50, 60, 70)
    archive.run("exp")
    archive("pin", "exp", "--step", 30)
    before, files = archive.store.list("runs/exp/_data/"), len(archive.table("files"))

    plan = archive(*SLIM[:-1], "--json").json
    assert data_keys(archive) == before.keys()
    done = archive(*SLIM, "--json").json

    assert [row["name"] for row in plan["plan"] if row["action"] == "slim"] == names(10, 50)
    assert archive.names(resumable=False) == names(10, 50)
    freed = sum(size for key, size in before.items() if key not in data_keys(archive))
    assert plan["freed_bytes"] == done["freed_bytes"] == freed > 0
    assert_tidy(archive)
    dropped = {Path(row["path"]).name for row in archive.table("files", dropped=True)}
    assert (dropped, len(archive.table("files"))) == ({"optimizer.pt", "scheduler.pt"}, files)
    assert "Nothing to slim" in archive(*SLIM[:-1]).out

    cataloged = archive.table("checkpoints"), archive.table("files")
    assert archive.run("exp")["findings"] == []
    assert (archive.table("checkpoints"), archive.table("files")) == cataloged
    shutil.rmtree("archive/catalog")
    archive("rebuild")
    assert archive.table("files") == cataloged[1]
    assert len(archive.table("events", action="slimmed")) == 2

    archive("restore", "exp", "--to", "exp", "--step", 10, "--copy")
    assert tuner.path(10, "model.safetensors").read_bytes() == before_slimming
    assert archive.run("exp")["runs"][0]["uploaded"] == []
    archive("rollback", "exp", "--step", 50, status=2)
    archive("expire", "exp", "--keep-last", 1, "--apply")
    assert_tidy(archive)
    assert len(archive.keys("/slimmed/")) == 1


def test_a_whole_copy_that_turns_up_is_archived_before_it_is_pruned(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20, 30).folder)
    written = contents(trainer.folder, "checkpoint-10")
    trainer.path(10).rename("aside")
    folder_archive("archive", "exp")
    folder_archive(*SLIM)
    Path("aside").rename(trainer.path(10))

    folder_archive.prune("exp", "--keep-last", 1)
    assert trainer.steps == [10, 20, 30]
    folder_archive("archive", "exp")

    folder_archive("restore", "exp", "--to", "out", "--step", 10, "--copy")
    assert contents("out") == written
    assert folder_archive("resume", "new", "--name", "exp").path.name == "checkpoint-30"


@pytest.mark.quick_cases(1)
def test_as_a_policy(archive, trainer):
    Path("ckptflow.toml").write_text(
        "allow_same_disk = true\n[prune]\nkeep_last = 2\n[slim]\nkeep_full = 3"
    )

    (run,) = archive.run(trainer.save(10, 20, 30, 40, 50).folder)["runs"]

    assert run["slimmed"] == archive.names(resumable=False) == names(10, 20)
    assert "--keep-full must be" in archive("slim", "exp", "--keep-full", 0, status=2).err


@pytest.mark.quick_cases(1)
@pytest.mark.slow
def test_killed_at_any_write(folder_archive, tuner, thorough):
    folder_archive("archive", tuner.save(10, 20, 30, 40).folder)
    tuner.remove(10, 20)
    folder_archive("archive", "exp")
    shutil.copytree("archive", "before")
    expire = ("expire", "exp", "--keep-last", 3, "--apply")
    for number in itertools.count(0, 1 if thorough else 7):
        for commands in ([SLIM], [expire, SLIM]):
            shutil.rmtree("archive")
            shutil.copytree("before", "archive")
            is_killed = was_killed(start(lambda: folder_archive(*SLIM), die_at=number))
            assert set().union(*needed_keys(folder_archive).values()) <= data_keys(folder_archive)
            for command in commands:
                folder_archive(*command)
            assert_tidy(folder_archive)
            assert "checkpoint-20" in folder_archive.names(resumable=False)
        if not is_killed:
            break
    assert number > 8


@pytest.mark.slow
def test_a_pin_wins_against_a_slimming_that_lost_its_lease(s3, proxy, trainer):
    s3("archive", trainer.save(10, 20, 30).folder)
    written = contents(trainer.folder, "checkpoint-10")
    trainer.remove(10)
    s3("archive", "exp")
    slimming, gate = stopped_at(proxy, s3, "PUT", "/slimmed/", *SLIM, host="far")
    end_leases(s3)
    s3("pin", "exp", "--step", 10)
    gate.opened.set()

    assert slimming.result().status == 3
    s3("restore", "exp", "--to", "out", "--step", 10, "--copy")
    assert contents("out") == written


@pytest.mark.parametrize("name", sample(REAL_RUNS, "hf-deepspeed", "lightning"))
def test_what_is_left_of_real_saves_is_what_weights_only_brings(folder_archive, real_run, name):
    Path("ckptflow.toml").write_text("[expire]\nmin_keep = 1")
    folder_archive.run(real_run(name))
    shutil.rmtree("src")
    folder_archive("finish", name, "--gone")
    shutil.copytree("archive", "whole")

    plan = folder_archive("slim", name, "--keep-full", 1, "--apply", "--json").json["plan"]

    slimmed = [row["name"] for row in plan if row["action"] == "slim"]
    assert bool(slimmed) == name.startswith("hf-")
    for each in slimmed:
        wanted = ("restore", name, "--checkpoint", each, "--copy", "--to")
        folder_archive(*wanted, "slim")
        type(folder_archive)("whole")(*wanted, "weights", "--weights-only")
        assert contents("weights").items() <= contents("slim").items()
    folder_archive("verify", "--deep")


@pytest.mark.slow
def test_a_slimming_that_wakes_late_does_not_undo_anothers(s3, proxy, trainer):
    s3("archive", trainer.save(10, 20, 30).folder)
    trainer.remove(10)
    s3("archive", "exp")
    late, gate = stopped_at(proxy, s3, "PUT", "/claims/", *SLIM, host="far")
    end_leases(s3)
    s3(*SLIM)
    gate.opened.set()

    assert late.result().status == 3
    s3("verify")
    assert s3.names(resumable=False) == names(10)


def save_in_files(step, *files):
    """In no format that says which files a resume needs."""
    folder = Path(f"exp/step_{step}")
    write(folder, {name: torch_file({"step": step}) for name in ("model.pt", *files)})
    backdate(folder, LONG_AGO + 60 * step)


def archive_and_remove(archive, *steps):
    archive("archive", "exp")
    for step in steps:
        shutil.rmtree(f"exp/step_{step}")
    archive("archive", "exp")


def test_saves_without_an_optimizer_do_not_count_as_full(folder_archive):
    for step in range(10, 100, 10):
        save_in_files(step, *["optimizer.pt"] * (step % 30 == 10))
    archive_and_remove(folder_archive, *range(10, 90, 10))

    folder_archive(*SLIM)

    dropped = [row["path"] for row in folder_archive.table("files", dropped=True)]
    assert dropped == ["step_10/optimizer.pt"]


def test_names_that_mislead_and_a_later_save_that_is_cut_short(folder_archive):
    for step in (10, 20, 30):
        save_in_files(step, "optimizer.pt", "model_and_optimizer.pt", "optimized/model.pt")
    archive_and_remove(folder_archive, 10)
    folder_archive(*SLIM)
    save_in_files(40, "model_and_optimizer.pt", "optimized/model.pt")

    dropped = [row["path"] for row in folder_archive.table("files", dropped=True)]
    assert dropped == ["step_10/optimizer.pt"]
    assert folder_archive("latest", "exp").path.name == "step_30"
    assert "was slimmed" in folder_archive("pin", "exp", "--step", 10).err


@pytest.mark.parametrize(("stage", "model", "slimmed"), [(2, 8, 1), (3, 8000, 1), (3, 0, 0)])
def test_deepspeed_in_the_trainer(folder_archive, stage, model, slimmed):
    """Under ZeRO-3, a model that was not gathered has its only copy in the optimizer's files."""
    for step in (10, 20, 30):
        trainer_checkpoint(Path("exp"), step)
        folder = Path(f"exp/checkpoint-{step}")
        (folder / "optimizer.pt").unlink()
        deepspeed_checkpoint(folder, step, stage=stage, ranks=4)
        (folder / "model.safetensors").write_bytes(safetensors(b"w" * model))
        backdate(folder, LONG_AGO + 60 * step)
    folder_archive("archive", "exp")
    shutil.rmtree("exp/checkpoint-10")
    folder_archive("archive", "exp")

    folder_archive(*SLIM)
    folder_archive("restore", "exp", "--to", "exp", "--step", 10, "--copy")

    assert len(folder_archive.keys("/slimmed/")) == slimmed
    folder_archive("check", "exp")
    assert len(folder_archive.run("exp")["findings"]) == 0


def test_a_host_can_prune_its_share_of_a_slimmed_save(folder_archive):
    cluster = Cluster(folder_archive, deepspeed).save(10, 20, 30)
    cluster.on_all("archive")
    cluster(0, "prune", "--keep-last", 1, "--apply", "--allow-same-disk")
    folder_archive(*SLIM)
    assert folder_archive.names(resumable=False) == ["global_step10"]

    cluster(1, "prune", "--keep-last", 1, "--apply", "--allow-same-disk")

    assert not (cluster.disks[1] / "global_step10").exists()


def test_a_malformed_record_of_what_was_dropped(folder_archive):
    for step in (10, 20, 30):
        save_in_files(step, "optimizer.pt")
    archive_and_remove(folder_archive, 10)
    folder_archive(*SLIM)
    (key,) = folder_archive.keys("/slimmed/")
    record = json.loads(folder_archive.store.get(key))
    record["slimming"]["dropped"][0][0][2] = 2**70
    folder_archive.store.put(key, json.dumps(record).encode())
    shutil.rmtree("archive/catalog")

    assert key in folder_archive("verify", status=1).out


@pytest.mark.parametrize(
    "files", [("model{}.pt", "ema_0.99_{}.pt", "opt{}.pt"), ("model_{}.pt", "optimizer.pt")]
)
def test_no_other_part_or_version_stands_in_for_a_slimmed_save(folder_archive, files):
    for step in (10, 20, 30):
        for name in (each.format(step) for each in files):
            state = {"state": {}, "param_groups": []} if name.startswith("opt") else {}
            write(Path("exp"), {name: torch_file({**state, "mark": step})})
            backdate(Path("exp", name), LONG_AGO + 60 * step)
        folder_archive("archive", "exp")
    shutil.rmtree("exp")
    folder_archive("finish", "exp", "--gone")

    folder_archive(*SLIM)

    assert {row["resumable"] for row in folder_archive.table("checkpoints", step=10)} == {False}
    assert folder_archive.table("checkpoints", step=20, resumable=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model_optim.pt", torch_file({"model": {}, "optimizer": {"param_groups": [1]}})),
        ("optim_run.pt", torch_file({"state": {}, "param_groups": [1], "net": {"w": [0.5]}})),
        ("model_optim.pt", torch_file({"optimizer": {"model": {"fc.weight": [0.5]}}})),
        ("noise_scheduler.pt", torch_file({"betas.weight": [0.5]})),
        ("optim/model.safetensors", safetensors(b"quantised")),
        ("optim/model.safetensors", None),
    ],
    ids=range(6),
)
def test_a_file_that_holds_weights_stays_whatever_its_name(folder_archive, name, content):
    for step in (10, 20, 30):
        write(Path(f"exp/step_{step}"), {name: content or weights([1 + step / 100, 2.0])})
        save_in_files(step, "optimizer.pt")
    archive_and_remove(folder_archive, 10)

    folder_archive(*SLIM)

    dropped = [row["path"] for row in folder_archive.table("files", dropped=True)]
    assert dropped == ["step_10/optimizer.pt"]

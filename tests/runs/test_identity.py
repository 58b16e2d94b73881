"""A path alone does not say which run a folder is."""

import shutil

import pytest

from tests.shortcuts import s3_is_slow
from tests.support import LONG_AGO, Trainer, backdate, contents, names, safetensors


def kinds(archive):
    return {kind for kind, _ in archive.open_findings()}


@pytest.mark.parametrize("steps", [(10, 20, 30), (100, 200, 300), (900, 1000, 1100)])
@pytest.mark.parametrize("clock", [LONG_AGO - 9000, LONG_AGO + 9000])
@pytest.mark.quick_cases(3)
def test_an_unrelated_job_at_the_same_path(folder_archive, trainer, steps, clock):
    trainer.save(100, loss=0.9).save(200, loss=0.5).save(300, 400, 500, best=200)
    folder_archive.run(trainer.folder)
    last, best = (contents(trainer.folder, name) for name in names(500, 200))
    shutil.rmtree(trainer.folder)
    new = Trainer(trainer.folder, seed=1, clock=clock).save(*steps, loss=0.1)

    folder_archive.run(new.folder)
    folder_archive("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")

    assert ("run_replaced", names(steps[0])[0]) in folder_archive.open_findings()
    old = [row for row in folder_archive.table("checkpoints", attempt=1) if row["archive_uri"]]
    assert [folder_archive.contents(row) for row in old] == [best, last]
    assert folder_archive.names(attempt=2) == names(*steps)
    for folder in (new.folder, "elsewhere"):
        path = folder_archive("resume", folder, "--name", "exp").path
        assert contents(path) == contents(new.path(steps[-1]))


@pytest.mark.parametrize("next_is_known", [False, True])
@pytest.mark.parametrize("name", [(), ("--name", "exp")])
def test_folders_that_were_swapped(folder_archive, trainer, tmp_path, next_is_known, name):
    other = Trainer(tmp_path / "next", seed=1, clock=LONG_AGO - 9000).save(10, 20)
    folder_archive.run(trainer.save(100, 200).folder, *[other.folder] * next_is_known)
    old, own = contents(trainer.folder), contents(other.folder)
    trainer.folder.rename(tmp_path / "exp-old")
    other.folder.rename(trainer.folder)

    assert folder_archive("resume", "exp", *name).path == trainer.path(20)
    assert folder_archive("latest", "exp").path == trainer.path(20)
    folder_archive.run("exp")
    [moved] = folder_archive.run("exp-old")["runs"]

    assert (moved["run"], moved["uploaded"]) == ("exp", [])
    assert folder_archive("resume", "exp-old").path.name == "checkpoint-200"
    assert (contents("exp"), contents("exp-old")) == (own, old)


@pytest.mark.parametrize("how", ["renamed", "copied and deleted", "to another host"])
def test_a_moved_run_is_known_by_its_saves(hosts, folder_archive, tmp_path, how):
    trainer = Trainer(tmp_path / "a/exp").save(10, 20)
    hosts("a", "archive", trainer.folder)
    host = "b" if how == "to another host" else "a"
    if how == "renamed":
        trainer.folder.rename("a/moved")
    else:
        shutil.copytree(
            trainer.folder,
            f"{host}/moved",
            copy_function=shutil.copy2 if host == "b" else shutil.copy,
        )
        shutil.rmtree(trainer.folder)

    [run] = hosts(host, "run", "--direct", f"{host}/moved", "--json").json["runs"]

    assert (run["run"], run["uploaded"], folder_archive.open_findings()) == ("exp", [], [])


def test_a_tree_in_which_a_run_made_way_for_another(folder_archive, tmp_path):
    Trainer(tmp_path / "runs/exp").save(10, 20)
    folder_archive.run("runs")
    (tmp_path / "runs/exp").rename("runs/exp-old")
    Trainer(tmp_path / "runs/exp", seed=1).save(10)

    new, old = folder_archive.run("runs")["runs"]

    assert (old["run"], old["uploaded"], new["uploaded"]) == ("runs/exp", [], names(10))
    assert kinds(folder_archive) == {"name_taken"}


def test_a_copy_of_a_folder_that_is_still_there_is_a_run_of_its_own(folder_archive, trainer):
    folder_archive.run(trainer.save(10).folder)

    assert folder_archive.run(shutil.copytree(trainer.folder, "fork"))["runs"][0]["run"] == "fork"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("skew", [30, -86400])
@pytest.mark.parametrize("start", ["apart", "from one save"])
def test_two_live_jobs_with_one_name(hosts, folder_archive, tmp_path, start, skew):
    a = Trainer(tmp_path / "a").save(10)
    b = Trainer(tmp_path / "b", seed=1, clock=a.clock + skew)
    hosts("a", "archive", "a", "--name", "exp")
    if start == "from one save":
        hosts("b", "resume", "b", "--name", "exp")
    for step in (20, 30, 40):
        for host, trainer in (("b", b), ("a", a)):
            trainer.save(step).remove(*trainer.steps[:-1])
            hosts(host, "run", "--direct", host, "--name", "exp")

    assert "two_writers" in kinds(folder_archive)
    assert "Deleted 0" in hosts("a", "expire", "exp", "--keep-last", 1, "--apply").out
    for host, trainer in (("a", a), ("b", b)):
        own = contents(trainer.folder)
        shutil.rmtree(trainer.folder)
        assert "two_writers" in hosts(host, "resume", host, "--name", "exp").err
        assert contents(trainer.folder) == own
    assert "Two jobs" in hosts("c", "resume", "c", "--name", "exp", status=3).err

    for step in (50, 60, 70, 80):  # the other has stopped
        hosts("a", "run", "--direct", a.save(step).folder)
    assert "two_writers" not in kinds(folder_archive)


def test_a_job_that_goes_back_and_forth_has_one_writer(hosts, folder_archive, tmp_path):
    for number, host in enumerate("abacbab", 1):
        hosts(host, "resume", host, "--name", "exp")
        clock = LONG_AGO + 600 * number - 5000 * (host == "b")
        Trainer(tmp_path / host, seed=number, clock=clock).save(10 * number)
        hosts(host, "run", "--direct", host)

    assert kinds(folder_archive) <= {"timestamp_backwards", "timestamp_gap"}
    assert folder_archive.names(is_latest=True) == names(70)


def test_a_shared_folder_that_is_requeued_on_three_nodes(hosts, folder_archive, trainer):
    for node, steps in enumerate([(100, 200, 300), (400, 500, 600), (700, 800, 900)]):
        hosts(f"node{node}", "resume", trainer.folder)
        trainer.save(*steps).remove(*trainer.steps[:-2])
        hosts(f"node{node}", "archive", trainer.folder)

    assert hosts("node0", "resume", trainer.folder).path == trainer.path(900)
    hosts("node3", "run", "--direct", trainer.folder)
    assert folder_archive.names(run="exp", attempt=1) == names(200, 300, 500, 600, 800, 900)
    assert not kinds(folder_archive) & {"run_replaced", "two_writers", "name_taken"}


@pytest.mark.parametrize("lost", [["runs.json"], ["ckptflow.json"], ["runs.json", "ckptflow.json"]])
@s3_is_slow
def test_the_list_of_runs_is_recovered(archive, trainer, tmp_path, lost):
    archive("archive", trainer.save(10, 20).folder, "--name", "big model")
    shutil.rmtree(trainer.folder)
    archive.store.delete([*lost, *archive.keys("checkpoint-10/optimizer")])

    assert "optimizer.pt" in archive("verify", status=1).out
    archive("archive", Trainer(tmp_path / "other", seed=1).save(5).folder)
    archive.store.delete(lost)
    assert archive("resume", trainer.folder).path == trainer.path(20)


def test_a_moved_folder_does_not_resume_from_the_job_that_took_its_path(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    trainer.folder.rename("exp-old")
    folder_archive.run(Trainer("exp", seed=1, clock=trainer.clock).save(100, 200).folder)

    assert folder_archive("resume", "exp-old").path.name == "checkpoint-20"


@pytest.mark.parametrize("start", ["a base model", "step 0"])
@pytest.mark.parametrize("second", ["exp", "other"])
def test_a_common_start_does_not_join_two_experiments(folder_archive, tmp_path, start, second):
    def begin(folder):
        trainer = Trainer(tmp_path / folder).save(0, resumable=start == "step 0")
        if start == "a base model":
            trainer.path(0, "model.safetensors").rename(trainer.folder / "model.safetensors")
            trainer.remove(0)
            (trainer.folder / "config.json").write_text("{}")
            backdate(trainer.folder, LONG_AGO)

    begin("exp")
    folder_archive.run(Trainer("exp", seed=1, clock=LONG_AGO + 600).save(100, 200).folder)
    shutil.rmtree("exp")
    begin(second)
    Trainer(second, seed=2, clock=LONG_AGO + 9000).save(300, 400)

    assert folder_archive.run(second)["runs"][0]["run"] == second
    assert ("run_replaced" in kinds(folder_archive)) == (second == "exp")


@pytest.mark.parametrize(("copied", "steps"), [(200, (210, 220)), (300, (10, 20))])
def test_training_on_a_copy_on_another_host_is_another_run(hosts, tmp_path, copied, steps):
    hosts("a", "archive", Trainer(tmp_path / "a/exp").save(100, 200, 300).folder)
    hosts("b", "restore", "exp", "--to", "b/tune", "--step", copied, "--copy")

    hosts("b", "archive", Trainer("b/tune", seed=1, clock=LONG_AGO + 9000).save(*steps).folder)

    assert hosts("a", "resume", "a/exp").path.name == "checkpoint-300"


def test_a_dead_hosts_backlog_is_no_second_writer(hosts, folder_archive, tmp_path):
    a = Trainer(tmp_path / "a").save(100)
    hosts("a", "archive", "a", "--name", "exp")
    b = Trainer(tmp_path / "b", seed=1, clock=a.save(200, 300).clock + 600)
    hosts("b", "resume", "b", "--name", "exp")
    hosts("b", "archive", b.save(200, 300, 400).folder)
    hosts("a", "archive", "a")
    hosts("b", "run", "--direct", b.save(500).folder)

    assert "two_writers" not in kinds(folder_archive)


def test_an_export_alone_does_not_hide_the_run(folder_archive, trainer):
    folder_archive.run(trainer.save(10).folder)
    trainer.remove(10)
    (trainer.folder / "merged").mkdir()
    (trainer.folder / "merged/model.safetensors").write_bytes(safetensors(b"merged"))
    (trainer.folder / "merged/config.json").write_text("{}")

    assert folder_archive("resume", "exp").path == trainer.path(10)


def test_an_unarchived_save_is_not_taken_for_another_directorys(folder_archive, trainer):
    folder_archive("resume", trainer.save(100, 110).folder)
    trainer.folder.rename("old")
    new = Trainer(trainer.folder, seed=1, clock=trainer.clock).save(100)

    assert folder_archive("resume", "exp").path == new.path(100)


def test_a_job_that_outlasts_a_later_one_is_the_newest(hosts, tmp_path):
    a = Trainer(tmp_path / "a").save(100)
    hosts("a", "archive", "a", "--name", "exp")
    hosts(
        "b",
        "archive",
        Trainer(tmp_path / "b", seed=1, clock=a.clock).save(10).folder,
        "--name",
        "exp",
    )
    for step in (150, 200, 300):
        hosts("a", "archive", a.save(step).folder)

    assert hosts("c", "restore", "exp", "--to", "look", "--copy").path.name == "checkpoint-300"
    assert hosts("c", "resume", "c", "--name", "exp").path.name == "checkpoint-300"

"""A path alone does not say which run a folder is."""

import shutil

import pytest

from tests.support import LONG_AGO, Trainer, contents, names


def kinds(archive):
    return {kind for kind, _ in archive.open_findings()}


@pytest.mark.parametrize("steps", [(10, 20, 30), (100, 200, 300), (900, 1000, 1100)])
@pytest.mark.parametrize("clock", [LONG_AGO - 9000, LONG_AGO + 9000])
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
def test_the_list_of_runs_is_recovered(archive, trainer, tmp_path, lost):
    archive("archive", trainer.save(10, 20).folder, "--name", "big model")
    shutil.rmtree(trainer.folder)
    archive.store.delete([*lost, *archive.keys("checkpoint-10/optimizer")])

    assert "optimizer.pt" in archive("verify", status=1).out
    archive("archive", Trainer(tmp_path / "other", seed=1).save(5).folder)
    archive.store.delete(lost)
    assert archive("resume", trainer.folder).path == trainer.path(20)

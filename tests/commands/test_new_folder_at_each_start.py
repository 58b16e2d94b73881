"""A job that makes a folder at each start is one run. Other runs beside it stay their own."""

import shlex
import shutil
import time
from pathlib import Path

import pytest

from ckptflow.commands import readying, resume, run_to_resume
from ckptflow.config.loading import load_settings
from ckptflow.errors import UsageError
from ckptflow.model.starts import Launch
from ckptflow.pipeline.parse import Scan
from ckptflow.runs import naming
from ckptflow.runs.workspace import Workspace
from tests.commands.test_any_trainer import saves, start
from tests.formats import builders as b
from tests.support import LONG_AGO, Trainer, backdate, ckptflow

DATED = "outputs/2026-05-0{}/1{}-00-00"
VERSIONS = "outputs/version_{}"


@pytest.fixture
def archive(folder_archive, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_ARCHIVE", folder_archive.location)
    return folder_archive


def launch(name=None, folder="outputs", **options):
    """What `exec` does before it runs the job."""
    workspace = Workspace(load_settings())
    options["launch"] = Launch("exec", workspace.now())
    return resume.resume(workspace, folder, name, **options).path


def job(number, *steps, folder=DATED):
    clock = LONG_AGO + number * 1500
    return Trainer(Path(folder.format(number, number)).resolve(), seed=number, clock=clock).save(
        *steps
    )


def runs(archive):
    found = {}
    for row in archive.table("checkpoints"):
        found.setdefault(row["run"], []).append(row["step"])
    return {run: sorted(steps) for run, steps in found.items()}


def three_starts(archive, folder=DATED):
    path = None
    for number in (1, 2, 3):
        assert launch("exp") == path
        path = job(number, number * 20 - 10, number * 20, folder=folder).path(number * 20)
        archive("archive", "outputs", "--name", "exp")
    return path


@pytest.mark.parametrize("folder", [DATED, "outputs/version_{}", "outputs/job/41234{}"])
@pytest.mark.quick_cases(1)
def test_it_is_one_run_from_any_level_and_on_any_host(archive, tmp_path, monkeypatch, folder):
    last = three_starts(archive, folder)
    for source in ("outputs", last.parent, "."):
        archive.run(source)
    assert runs(archive) == {"exp": [10, 20, 30, 40, 50, 60]}
    assert archive.open_findings() == []
    assert archive("latest", "outputs").path == last

    monkeypatch.setenv("CKPTFLOW_HOST", "other")
    below = last.relative_to(tmp_path / "outputs")
    assert archive("restore", "exp", "--to", "look", "--copy").path == tmp_path / "look" / below
    assert launch("exp", "far") == tmp_path / "far" / below
    job(4, 70, folder=folder.replace("outputs", "far"))
    archive.run("far")
    assert runs(archive) == {"exp": [10, 20, 30, 40, 50, 60, 70]}


def test_a_rollback_holds_across_folders(archive):
    last = three_starts(archive)
    archive("rollback", "exp", "--step", 30)

    assert archive("latest", "outputs").path == job(2).path(30) == launch()
    assert sorted(path.name for path in Path("outputs").glob("*/*/checkpoint-*")) == [
        f"checkpoint-{step}" for step in (10, 20, 30)
    ]
    archive("rollback", "exp", "--undo")
    assert launch() == last and last.is_dir()


def test_a_start_that_ignores_its_save_is_not_the_latest(archive):
    launch("exp")
    first = job(1, 10, 20).path(20)
    assert launch("exp") == first
    job(2, 10)
    assert archive("latest", "outputs").path == first
    archive.run("outputs")

    assert ("resume_ignored", "checkpoint-10") in archive.open_findings()
    assert launch("exp") == first


def test_saves_that_no_pass_has_seen_keep_their_starts(archive):
    path = None
    for number in (1, 2, 3):
        assert archive("resume", "outputs").out.strip() == str(path or "")
        path = job(number, number * 10).path(number * 10)
    assert archive("latest", "outputs").path == path
    archive.run("outputs")

    assert runs(archive) == {DATED.format(1, 1): [10, 20, 30]}
    assert archive.open_findings() == []


def test_a_start_whose_only_save_was_cut_short_does_not_end_the_run(archive):
    launch("exp")
    first = job(1, 10).path(10)
    assert launch("exp") == first
    job(2, 20).path(20, "model.safetensors").write_bytes(b"cut")
    backdate(cut := job(2).path(20), LONG_AGO + 4000)
    assert launch("exp") == first and not cut.exists()
    archive("archive", "outputs", status=None)
    last = job(3, 20).path(20)

    assert launch("exp") == last
    assert list(runs(archive)) == ["exp"]


def test_a_resume_does_not_load_the_run_for_each_folder(archive, monkeypatch):
    last, loaded, load = three_starts(archive), [], run_to_resume.load
    for module in (run_to_resume, readying):
        monkeypatch.setattr(module, "load", lambda run: loaded.append(run) or load(run))

    assert launch("exp") == last
    assert {run.scan.root for run in loaded} == {str(last.parent)}


def trial(number, *steps):
    job(number, *steps).path(steps[0]).with_name("hparams.yaml").write_text(f"lr: {number}")


def test_the_trials_of_a_sweep_are_runs_of_their_own(archive):
    launch("sweep")
    trial(1, 10, 20), trial(2, 10, 30)
    archive.run("outputs", "--name", "sweep")
    trial(3, 40)
    archive.run("outputs", "--name", "sweep")

    others = (DATED.format(n, n).replace("outputs", "sweep") for n in (2, 3))
    assert runs(archive) == {"sweep": [10, 20], next(others): [10, 30], next(others): [40]}


def test_another_runs_folders_are_not_its_own(archive):
    launch("old")
    old = job(1, 10, 20)
    archive.run("outputs", "--name", "old")
    job(2, 90)
    archive.run("outputs")

    assert launch("new") is None and launch("new") is None
    new = job(3, 5)
    archive.run("outputs", "--name", "new")

    assert runs(archive) == {"old": [10, 20], DATED.format(2, 2): [90], "new": [5]}
    assert launch("new") == new.path(5)
    assert (launch("old"), old.steps, new.steps) == (old.path(20), [10, 20], [5])


@pytest.mark.parametrize("folder", [DATED, f"{DATED}/version_0/checkpoints", "outputs/job/41234{}"])
@pytest.mark.quick_cases(1)
def test_a_new_name_takes_an_unclaimed_folder_only_when_told(archive, folder):
    path = job(1, 10, 20, folder=folder).path(20)
    with pytest.raises(UsageError, match=r"may be another experiment's.*\n.*--fresh") as refusal:
        launch("new")

    ckptflow(*shlex.split(str(refusal.value).splitlines()[0].partition("run: ckptflow")[2]))
    assert launch("new") == launch("new", fresh=True) == path


@pytest.mark.parametrize("has_failed", [False, True])
def test_nor_beside_a_best_folder_or_after_a_job_that_never_saved(archive, has_failed):
    if has_failed:
        archive("exec", "outputs", "--name", "new", "--", "false", status=1)
    for folder in (DATED.format(1, 1), "outputs/best"):
        Trainer(Path(folder), clock=time.time()).save(10, after=0.1)

    with pytest.raises(UsageError, match="may be another experiment's"):
        launch("new")


def test_a_fresh_start_leaves_unclaimed_folders_to_runs_of_their_own(archive):
    old = job(1, 10, 90), job(2, 10, 20)
    assert launch("new", fresh=True) is None and launch("new") is None
    new = job(3, 5)
    archive.run("outputs", "--name", "new")

    assert runs(archive) == {DATED.format(1, 1): [10, 90], DATED.format(2, 2): [10, 20], "new": [5]}
    assert (launch("new"), old[0].steps, old[1].steps) == (new.path(5), [10, 90], [10, 20])


def test_the_folder_of_a_job_that_died_unseen_is_not_another_names(archive):
    launch("old")
    path = job(1, 10).path(10)

    assert (launch("new"), launch("old")) == (None, path)


@pytest.mark.parametrize("folder", ["outputs", "outputs/checkpoints", VERSIONS])
def test_a_first_exec_goes_on_where_a_job_had_saved_by_hand(archive, folder):
    path = job(0, 10, 20, folder=folder).path(20)

    assert launch("new") == path


def test_another_runs_saves_in_the_very_folder_are_refused(archive, trainer):
    trainer.save(10)
    assert launch("old", "exp") == trainer.path(10)
    archive.run("exp")

    with pytest.raises(UsageError, match=r"holds saves of the run old.*--name old"):
        launch("new", "exp")
    assert launch(None, "exp") == trainer.path(10)
    assert runs(archive) == {"old": [10]}


@pytest.mark.parametrize(("steps", "at", "wins"), [((50, 60), 0, 60), ((10, 20), 50_000, 25)])
def test_a_save_above_the_versions_counts_if_it_is_the_later(archive, tmp_path, steps, at, wins):
    root = b.write(tmp_path / "exp", {"hpc_ckpt_1.ckpt": b.lightning_file(25)})
    backdate(hpc := root / "hpc_ckpt_1.ckpt", LONG_AGO + at)
    path = start(root, 1, *steps)
    path = hpc if wins == 25 else path

    assert archive("latest", root).path == path
    archive("archive", root)
    assert archive("restore", "exp", "--to", "new", "--copy").path.name == path.name
    for _ in range(2):
        assert archive("resume", root).path == path
        assert ("hpc_ckpt_1.ckpt" in saves(root)) == (wins == 25)


def test_a_job_that_saves_above_and_below_is_one_run(archive, tmp_path):
    root = tmp_path / "exp"
    launch(None, "exp")
    start(root, 0, 10, 20)
    archive.run(root)
    b.write(root, {"hpc_ckpt_1.ckpt": b.lightning_file(25)})
    backdate(hpc := root / "hpc_ckpt_1.ckpt", LONG_AGO + 5000)
    assert launch(None, "exp") == hpc
    last = start(root, 1, 60)

    assert archive("latest", root).path == last == launch(None, "exp")
    assert not hpc.exists()
    archive.run(root)
    assert runs(archive) == {"exp": [10, 20, 25, 60]}
    assert {kind for kind, _ in archive.open_findings()} <= {"timestamp_gap"}


@pytest.mark.parametrize("answer", [0, 1])
def test_steps_against_times_are_a_tie_that_a_command_settles(archive, answer):
    paths = job(1, 10, 90).path(90), job(2, 10, 20).path(20)
    error = archive("resume", "outputs", status=3).err
    assert archive("latest", "outputs", status=3).err == error

    line = error.splitlines()[-1 - answer]
    ckptflow(*shlex.split(line[line.index("ckptflow rollback") :])[1:])

    assert archive("resume", "outputs").path == paths[answer]
    last = job(3, 100).path(100)
    archive("archive", "outputs")
    assert archive("resume", "outputs").path == last
    shutil.rmtree("outputs")
    assert archive("resume", "outputs").path == last


def test_a_pass_without_the_name_takes_no_folder_from_a_named_job(archive):
    launch("exp")
    path = job(1, 10, folder="outputs/policy").path(10)
    archive.run("outputs")

    assert (launch("exp"), runs(archive)) == (path, {"exp/policy": [10]})


@pytest.mark.slow
@pytest.mark.parametrize("host", ["first", "second"])
def test_a_run_does_not_go_on_in_a_folder_that_another_has_filled(archive, monkeypatch, host):
    for name, at, steps in (("b", "first", (10, 20)), ("a", host, (30, 40))):
        shutil.rmtree("outputs", ignore_errors=True)
        monkeypatch.setenv("CKPTFLOW_HOST", at)
        launch(name)
        trainer = job(0, *steps, folder=VERSIONS)
        archive.run("outputs", "--name", name)

    with pytest.raises(UsageError, match=r"version_0 holds saves of the run a.*--name a"):
        launch("b")
    archive("resume", "outputs", "--name", "b", status=2)
    assert (trainer.steps, runs(archive)) == ([30, 40], {"a": [30, 40], "b": [10, 20]})
    assert launch("b", "own") == Path("own/version_0/checkpoint-20").resolve()


def live(number, *steps, after=0):
    """Saves that are dated after the start."""
    trainer = job(number, *steps)
    for index, step in enumerate(steps):
        backdate(trainer.path(step), time.time() + after + index * 2)
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "after", "kept"),
    [((30, 40), 0, []), ((50, 100), 0, [10, 20]), ((30, 40), 86400, [10, 20])],
)
def test_after_a_resume_only_a_likely_folder_takes_the_place_of_others(archive, steps, after, kept):
    launch("exp")
    first = job(1, 10, 20)
    archive.run("outputs")
    archive("resume", "outputs", "--name", "exp")
    live(2, *steps, after=after)
    archive("archive", "outputs", status=None)
    archive("prune", "outputs", "--keep-last", 2, "--apply", "--allow-same-disk")

    assert (runs(archive), first.steps) == ({"exp": [10, 20, *steps]}, kept)


@pytest.mark.slow
def test_nothing_joins_after_an_exec_has_ended(archive):
    launch("exp")
    job(1, 10, 20)
    archive("exec", "outputs", "--name", "exp", "--", "false", status=1)
    live(2, 30)
    archive.run("outputs")

    assert runs(archive) == {"exp": [10, 20], DATED.format(2, 2): [30]}


@pytest.mark.slow
def test_nothing_joins_while_several_runs_await_a_folder(archive):
    for name in "abc":
        launch(name)
    job(1, 10)
    archive.run("outputs")

    assert runs(archive) == {DATED.format(1, 1): [10]}


@pytest.mark.slow
@pytest.mark.parametrize("is_seen_between", [True, False])
def test_a_job_that_begins_again_from_nothing_has_ignored_its_save(archive, is_seen_between):
    launch("exp")
    for number, steps in ((0, (10, 20, 30, 40)), (3, (10,)), (4, (20,))):
        job(number, *steps, folder=VERSIONS)
        if is_seen_between or number == 4:
            archive.run("outputs")

    assert list(runs(archive)) == ["exp"]
    if is_seen_between:  # else they all pass for the saves of one start
        assert "resume_ignored" in dict(archive.open_findings())
    assert launch("exp") == job(0, folder=VERSIONS).path(40)


@pytest.mark.slow
@pytest.mark.parametrize("make", [job, trial])
def test_a_rollback_holds_against_a_further_folder_of_one_start(archive, make):
    launch()
    make(1, 10, 20), make(2, 30, 40)
    archive.run("outputs")
    archive("rollback", "outputs", "--step", 10)

    assert len(runs(archive)) == (1 if make is job else 2)
    assert launch() == job(1).path(10)


@pytest.mark.slow
@pytest.mark.parametrize("to", ["outputs", "look"])
def test_a_restored_step_holds_for_the_folder_that_was_given(archive, to):
    last = three_starts(archive, VERSIONS)
    path = archive("restore", "exp", "--step", 10, "--to", to).path

    assert archive("latest", to).path == path == launch("exp", to)
    assert launch("exp", "far").name == last.name
    went_on = job(4, 20, folder=f"{to}/version_4").path(20)
    assert launch("exp", to) == went_on


@pytest.mark.slow
@pytest.mark.parametrize("by", ["exec", "resume"])
def test_a_folder_that_is_made_again_joins_when_two_processes_find_it(archive, monkeypatch, by):
    three_starts(archive, VERSIONS)
    archive("rollback", "exp", "--step", 20)
    shutil.rmtree("outputs")
    launch("exp") if by == "exec" else archive("resume", "outputs", "--name", "exp")
    last, find = job(4, 30, 40, folder="outputs/version_2").path(40), naming.new_folders_of_starts

    def overtaken(*arguments):
        monkeypatch.setattr(naming, "new_folders_of_starts", find)
        archive("archive", "outputs", "--name", "exp", status=None)
        return find(*arguments)

    monkeypatch.setattr(naming, "new_folders_of_starts", overtaken)
    Scan(Workspace(load_settings()), ["outputs"], "exp").to_work_on()

    assert (list(runs(archive)), launch("exp")) == (["exp"], last)

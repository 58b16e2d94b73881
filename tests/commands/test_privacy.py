"""A copy is never more public than its source."""

import json
import os
import shutil
import stat
import tempfile
import traceback
from pathlib import Path

import pytest

from ckptflow.stores.folder.writer import FolderWriter
from ckptflow.workdir.moving import move
from ckptflow.workdir.restoring import copy_save
from tests.hosts.support import Cluster
from tests.support import PROJECT, Archive, Trainer, ckptflow, contents

IS_ROOT = os.geteuid() == 0
ALICE, BOB, TEAM, LAB = 61001, 61002, 61100, 61200
FOR_ALL_RUNS = ("ckptflow.json", "runs.json", "locks/")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def chmod(folder, files, folders):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(folders if path.is_dir() else files)


def open_files(folder, bits=0o044):
    """Those whose own mode lets others read them."""
    paths = (p for p in Path(folder).rglob("*") if p.is_file() and p.stat().st_mode & bits)
    names = (str(path.relative_to(folder)) for path in paths)
    return sorted(name for name in names if not name.startswith(FOR_ALL_RUNS))


def within_reach(folder):
    """Of those, the ones in folders that others may enter."""

    def is_open(name):
        return all(Path(folder, each).stat().st_mode & 0o011 for each in Path(name).parents)

    return list(filter(is_open, open_files(folder)))


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.fixture(params=["files", "run folder", "home"])
def private(request, tmp_path):
    trainer = Trainer(tmp_path / "home/exp", size=100_000).save(10, 20)
    (trainer.folder / "train.yaml").write_text("rate: 0.1\n")
    (trainer.folder / "latest").write_text("checkpoint-20")
    if request.param == "files":
        chmod(trainer.folder, 0o600, 0o755)
    else:
        (trainer.folder.parent if request.param == "home" else trainer.folder).chmod(0o700)
    return trainer


@pytest.mark.parametrize("flags", [[], ["--compress"]], ids=["plain", "compressed"])
def test_nothing_of_a_private_run_is_open(private, folder_archive, flags, monkeypatch):
    unfinished, commit = [], FolderWriter.commit

    def noting(writer):
        if "runs" in writer._hidden.parts:
            unfinished.append(mode(writer._hidden))
        return commit(writer)

    monkeypatch.setattr(FolderWriter, "commit", noting)
    folder_archive("archive", private.folder, *flags)
    folder_archive("verify")  # it writes the catalog
    folder_archive("pin", "exp", "--step", 10)
    shutil.rmtree("archive/catalog")
    private.folder.rename("elsewhere")
    folder_archive("rebuild")
    folder_archive("rename", "exp", "new")

    assert (open_files("archive"), set(unfinished)) == ([], {0o600})
    assert {mode(path) for path in Path("archive/runs/exp").iterdir()} == {0o700}


def test_what_is_restored_is_as_private(private, archive):
    archive("archive", private.folder)

    archive("restore", "exp", "--all", "--copy", "--to", "back")
    archive("resume", "again", "--name", "exp")

    assert contents("back") == contents(private.folder)
    assert open_files("back") == open_files("again") == []
    is_closed = mode(private.path(10, "optimizer.pt")) == 0o644
    assert {mode("back"), mode("again"), mode("back/checkpoint-10")} == {
        0o700 if is_closed else 0o755
    }


def test_each_file_keeps_its_own_readers(archive, trainer):
    trainer.save(10).path(10, "optimizer.pt").chmod(0o600)
    trainer.path(10, "scheduler.pt").chmod(0o640)
    archive("archive", trainer.folder)

    archive("restore", "exp", "--copy", "--to", "back")

    for path in trainer.path(10).iterdir():
        assert mode(f"back/checkpoint-10/{path.name}") == mode(path)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("is_private", [True, False])
def test_the_catalog_the_report_and_the_data_docs(is_private, archive, trainer):
    chmod(trainer.save(10, 20).folder, 0o600 if is_private else 0o644, 0o755)
    archive.run(trainer.folder, "--data-docs", "site")
    archive("report", "--out", "page.html")
    archive("rebuild", "--catalog", "tables")

    pages = list(Path("site/validations").rglob("*.html"))
    made = [Path("page.html"), *pages, *Path("tables").rglob("*.parquet")]
    assert pages
    assert {mode(path) for path in made} == {0o600 if is_private else 0o644}


@pytest.mark.parametrize("closed", ["files", "folder", "one file"])
def test_a_chmod_closes_the_copies_and_makes_no_version(closed, folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    before = within_reach("archive")
    if closed == "files":
        chmod(trainer.folder, 0o600, 0o755)
    else:
        (trainer.folder if closed == "folder" else trainer.path(20, "optimizer.pt")).chmod(0o700)

    folder_archive.run(trainer.folder)

    data = [name for name in before if "/_data/" in name]
    others = [name for name in data if not name.endswith("-20/optimizer.pt")]
    assert (len(data), len(folder_archive.keys("/manifests/"))) == (8, 2)
    assert within_reach("archive") == (others if closed == "one file" else [])
    folder_archive("restore", "exp", "--copy", "--to", "back")
    assert mode("back/checkpoint-20/optimizer.pt") == 0o600


@pytest.mark.parametrize("top", [0o755, 0o700])
def test_a_save_without_recorded_readers_gets_those_of_its_copy(folder_archive, trainer, top):
    folder_archive("archive", trainer.save(10).folder)
    [path] = Path("archive").rglob("manifests/*.json")
    manifest = json.loads(path.read_text())
    for file in manifest["files"]:
        del file["access"]
    path.write_text(json.dumps(manifest))
    Path("archive").chmod(top)
    next(Path("archive").rglob("optimizer.pt")).chmod(0o600)

    folder_archive("restore", "exp", "--copy", "--to", "back")

    assert (contents("back"), mode("back")) == (contents(trainer.folder), top)
    assert len(open_files("back")) == (3 if top == 0o755 else 0)


def test_a_restored_copy_does_not_close_its_run(folder_archive, trainer):
    folder_archive.run(trainer.save(10).folder)
    before = within_reach("archive")
    Path("home").mkdir(0o700)

    folder_archive("resume", "home/copy", "--name", "exp")
    folder_archive.run("home/copy")

    assert set(before) <= set(within_reach("archive"))


def test_the_parts_of_hosts(folder_archive):
    cluster = Cluster(folder_archive)
    cluster.save(10)
    for node in range(2):
        chmod(cluster.disks[node], 0o644, 0o700)

    for node in range(2):
        cluster(node, "archive")
        assert open_files("archive") == []

    folder_archive("resume", "new", "--name", "exp", "--node", "1/2")
    assert contents("new")
    assert (open_files("new"), mode("new")) == ([], 0o700)


def test_what_leaves_a_private_folder_stays_private(trainer):
    trainer.save(10, 20).path(10).chmod(0o700)

    copy_save(trainer.folder, "checkpoint-10/model.safetensors", "last.ckpt")
    move(trainer.path(10, "optimizer.pt"), trainer.folder / ".ckptflow-aside-0/optimizer")
    move(trainer.path(20), trainer.folder / ".ckptflow-aside-0/whole")

    assert mode(trainer.folder / "last.ckpt") == 0o600
    aside = trainer.folder / ".ckptflow-aside-0"
    assert (mode(aside / "optimizer"), mode(aside / "whole")) == (0o600, 0o755)


def as_user(uid, groups, work):
    """What `work` returns in a child process of that user."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setgroups(groups)
            os.setgid(uid)
            os.setuid(uid)
            os.write(writing, json.dumps([work()]).encode())
        except BaseException:
            os.write(writing, json.dumps(traceback.format_exc()).encode())
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        result = json.load(pipe)
    os.waitpid(pid, 0)
    assert isinstance(result, list), result
    return result[0]


# Only root can be somebody else, who must then be able to read the code.
if IS_ROOT and all(each.stat().st_mode & 0o001 for each in (PROJECT, *PROJECT.parents)):

    @pytest.fixture
    def team(monkeypatch):
        """A group's archive, in a folder that every user can reach."""
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            os.chmod(folder, 0o1777)
            monkeypatch.chdir(folder)
            monkeypatch.setenv("XDG_STATE_HOME", f"{folder}/state")
            os.mkdir("archive")
            os.chown("archive", 0, TEAM)
            os.chmod("archive", 0o2775)
            yield Archive(f"{folder}/archive")

    def warm_up():
        """Others may not read Python's own files."""
        archive = Archive(Path("first").absolute())
        archive.run(Trainer("warm", seed="warm").save(10).folder)
        archive("resume", "warmer", "--name", "warm")
        archive("archive", "warmer")
        ckptflow("exec", "warmer", "--archive", "first", "--", "true")
        archive("rebuild")
        archive("status")

    def goes_on(team, trainer):
        assert team("resume", trainer.folder).path.name == "checkpoint-20"
        team("archive", trainer.save(40).folder)
        return team("rebuild").out

    @pytest.mark.quick_cases(1)
    @pytest.mark.parametrize(
        ("home", "umask"),
        [(0o700, 0o022), (0o755, 0o077), pytest.param(0o755, 0o027, marks=pytest.mark.slow)],
    )
    def test_a_colleague_cannot_shut_the_owner_out(team, home, umask):
        def visit():
            os.mkdir("bob", home)
            os.umask(umask)
            assert "--name" in team("resume", "bob/exp", "--name", "exp").err
            team("archive", "bob/exp")
            job = ["--archive", "archive", "--", "touch", "started"]
            refusal = ckptflow("exec", "bob/exp", *job, status=3).err
            own = Trainer("bob/exp", seed="bob").save(30)
            refusals = [refusal, team("archive", own.folder, status=3).err]
            team("run", "--direct", own.folder, status=3)
            team("archive", own.folder, "--name", "bobs")
            return ["--name" in each for each in refusals]

        def save():
            (alice.folder / "latest").write_text("checkpoint-20")
            team.run(alice.folder)

        warm_up()
        alice = Trainer("alice/exp").save(10, 20)
        for path in Path("alice").rglob("*"):
            os.chown(path, ALICE, ALICE)
        as_user(ALICE, [TEAM], save)

        assert as_user(BOB, [TEAM], visit) == [True, True]

        assert not Path("started").exists()
        assert "upload_failed" not in as_user(ALICE, [TEAM], lambda: goes_on(team, alice))
        theirs = list(Path("archive").rglob("checkpoint-30/*"))
        assert {(path.parts[2], mode(path) & 0o007) for path in theirs} == {("bobs", 0)}

    def private_run_of_alice(team):
        warm_up()
        os.chown("archive", ALICE, ALICE)
        os.chmod("archive", 0o755)
        alice = Trainer("alice/exp").save(10, 20)
        chmod(alice.folder, 0o600, 0o700)
        for path in Path("alice").rglob("*"):
            os.chown(path, ALICE, ALICE)
        as_user(ALICE, [], lambda: team("archive", alice.folder).status)
        return alice

    @pytest.mark.parametrize(
        "line",
        [
            ["verify"],
            pytest.param(["pin", "exp", "--step", 10], marks=pytest.mark.slow),
            pytest.param(["run", "--direct", "alice/exp"], marks=pytest.mark.slow),
        ],
    )
    def test_what_root_writes_of_a_private_run_is_its_users(team, line):
        alice = private_run_of_alice(team)

        team(*line)

        assert {path.stat().st_uid for path in Path("archive").rglob("*")} == {ALICE}
        assert "3 archived" in as_user(ALICE, [], lambda: goes_on(team, alice))

    @pytest.mark.quick_cases(1)
    @pytest.mark.parametrize("closed", ["catalog", "catalog/*/*"])
    def test_a_catalog_that_cannot_be_read_holds_back_no_job(team, closed):
        def job():
            team("resume", "new", "--name", "exp")
            team("archive", alice.save(30).folder)
            team("rebuild", status=3 if closed == "catalog" else 0)

        alice = private_run_of_alice(team)
        team.run(alice.folder)
        for path in Path("archive").glob(closed):
            os.chown(path, BOB, BOB)
            path.chmod(0o700)

        as_user(ALICE, [], job)

        assert Path("new/checkpoint-20").is_dir()
        assert len(team.keys("/manifests/")) == 3

    def test_users_of_one_archive_see_what_they_could_read(team):
        def work(archive, top):
            """Returns the runs that the user is shown."""
            archive.run(Trainer(f"{top}/{top}", seed=top).save(10, 20).folder)
            archive("verify", "--deep")
            archive("expire", "*", "--keep-last", 5, "--apply")
            archive("rebuild")
            archive("restore", top, "--copy", "--to", f"{top}/back")
            rows = archive("query", "SELECT DISTINCT run FROM checkpoints", "--json").json
            status = archive("status")
            assert not status.err
            assert all(row["run"] in status.out for row in rows)
            return sorted(row["run"] for row in rows)

        def save_as_alice():
            for name, group, files in (("own", ALICE, 0o600), ("lab", LAB, 0o640)):
                save(name, group, files)
            save("all", TEAM, 0o640)

        def save(name, group, files):
            folder = Trainer(f"runs/{name}", seed=name).save(10).folder
            (folder / "notes.yaml").touch(0o600)
            for path in folder.glob("*/*"):
                os.chown(path, -1, group)
                path.chmod(files)
            team.run(folder)

        def readable():
            paths = (Path(top, n) for top, _, names in os.walk("archive") for n in names)
            found = (p for p in paths if os.access(p, os.R_OK) and p.parts[1] != "locks")
            return sorted({n for p in found for n in ("own", "lab", "all") if f"/{n}" in str(p)})

        os.mkdir("first")
        work(Archive(Path("first").absolute()), "warm")  # others may not read Python's own files
        as_user(ALICE, [TEAM, LAB], save_as_alice)
        team("verify")  # root's work shuts nobody out

        assert as_user(BOB, [TEAM], readable) == ["all"]
        assert as_user(BOB, [LAB], readable) == ["lab"]
        assert as_user(BOB, [], readable) == []
        assert as_user(BOB, [TEAM], lambda: work(team, "bob")) == ["all", "bob"]
        as_user(BOB, [TEAM], lambda: team("restore", "all", "--copy", "--to", "copy").status)
        assert os.stat("copy/checkpoint-10/optimizer.pt").st_gid == TEAM
        refusal = as_user(BOB, [TEAM], lambda: team("pin", "own", "--step", 10, status=2).err)
        assert "another user's private run" in refusal
        mine = Trainer("bob/own", seed=1)
        as_user(BOB, [TEAM], lambda: team("resume", mine.folder).status)
        as_user(BOB, [TEAM], lambda: team("archive", mine.save(5).folder).status)
        seen = as_user(ALICE, [TEAM, LAB], lambda: work(team, "alice"))
        assert seen[:5] == ["alice", "all", "bob", "lab", "own"]

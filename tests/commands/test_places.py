"""Where the copies go: what is a location, who makes the archive, and which one may be trusted."""

import os
from pathlib import Path

import pytest

import ckptflow as api
from ckptflow import catalog
from ckptflow.errors import StoreError, UsageError
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from ckptflow.sources.uris import as_location
from ckptflow.stores import mounts
from tests.support import Trainer, ckptflow

MISSPELT = ["s3:/team/llm", "s3:team", "S3:/team/llm", "s3//team", " s3://team", "s3a://team"]
REMOTE = [
    *("remote:x", "remote:", "remote:2026/x", "remote:3d", ":s3:team", "me@nas:/x", "me@nas:1"),
    *("hdfs//team", "gs:team", "file:///x", "https://me:secret@host/x", "minio:9000/team"),
    *("10.0.0.1:80/x", "\\\\server\\share", "//no-such-server/x", "C:\\x", "C:/x", "/work/gs:/x"),
]
UNEXPANDED = [
    *("$SCRATCH/x", "${X}/x", "$(OUT)", "/scratch/$USER/x", "a/run-$ID", "`pwd`/x", "%X%/x"),
    *("run-%j", "{{ x }}/y", "runs/{name}", "s3://team/$RUN", "a/~/x"),
    *("{cfg.archive}", "{}", "{0}/x", "$1", "$(date +%F)", "%j_archive", "%x_1", "a-%4j", "<run>"),
]
MALFORMED = ["", "a\0", "s3://", "s3:///p", "s3://me:secret@host/b", "s3://abc/a/../b"]
CAUSES = {
    **dict.fromkeys(MISSPELT, "Write s3://bucket/prefix"),
    **dict.fromkeys(["gs//team", "gcs://team/x", "gs:/team"], "Write gs://bucket/prefix"),
    **dict.fromkeys(["abfss://team@a.dfs.core.windows.net/x", "azure://team"], "az://container"),
    **dict.fromkeys(REMOTE, "another machine"),
    **dict.fromkeys(UNEXPANDED, "was not expanded"),
    **dict.fromkeys(MALFORMED, "location|prefix"),
    "~no-such-user/x": "unknown user",
}
PLAIN = [
    *("runs/2026-01-01T10:00:00", "./lr:0.1", "my%20archive", "s3/x"),
    *("runs/model:big", "/a/b:c", "me@work", "c$/x", "50%", "a%2Fb", "x~", "runs/*/[ab]"),
    *("./remote:x", "./s3:/x", "./$X/y", "/a/./$X", "./~", "./~no-such-user", "s3://team/a:b"),
    *("gs://team/x", "az://team/x", "azure/x", "gs/x"),
]


def entries():
    return sorted(os.listdir())


@pytest.mark.parametrize(("given", "cause"), CAUSES.items())
def test_what_looks_remote_or_unexpanded_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        as_location(given)
    assert "secret" not in str(caught.value)


def test_other_names_are_taken_as_they_stand():
    assert [as_location(each, is_target=True) for each in PLAIN] == PLAIN
    assert as_location("s3://team/./$x/") == "s3://team/$x"


@pytest.mark.parametrize("given", ["gdrive:01_runs", "nas:1", "host:22/x", "lr:1e-3,bs:32/x"])
def test_a_number_after_a_colon_excuses_only_a_source(given):
    assert as_location(given) == given
    with pytest.raises(UsageError, match="another machine"):
        as_location(given, is_target=True)


@pytest.mark.parametrize("given", ["s3:/team/llm", "me@nas:/x", "$SCRATCH/x"])
def test_every_way_to_give_a_location_refuses_it(given, trainer, monkeypatch):
    ckptflow("run", "--direct", trainer.save(10).folder)
    before = entries()
    lines = [
        *(["archive", "exp", flag, given] for flag in ("--archive", "--catalog", "--config")),
        *([verb, given] for verb in ("archive", "check", "latest", "resume", "watch")),
        *([verb, given, "--name", "a", "--node", "0/2"] for verb in ("archive", "resume", "watch")),
        *(["init", flag, given] for flag in ("--archive", "--source", "--config")),
        ["exec", given, "--", "true"],
        ["restore", "exp", "--to", given],
        ["report", "--out", given],
        ["check", "exp", "--data-docs", given],
    ]
    for line in lines:
        assert repr(given) in ckptflow(*line, status=2).err
    for key in ("archive", "catalog", "data_docs", "sources.a.path"):
        Path("ckptflow.toml").write_text(f"{key} = '{given}'")
        assert f"ckptflow.toml: {key}: {given!r}" in ckptflow("archive", "exp", status=2).err
    Path("ckptflow.toml").unlink()
    for name in ("ARCHIVE", "CATALOG", "DATA_DOCS", "CONFIG"):
        with monkeypatch.context() as patch:
            patch.setenv(f"CKPTFLOW_{name}", given)
            assert repr(given) in ckptflow("archive", "exp", status=2).err
    for call in (api.resume, catalog.open, lambda to: api.restore("exp", Path(to))):
        with pytest.raises(UsageError, match="really has such a name"):
            call(given)
    assert entries() == before


def test_what_must_be_local_takes_no_bucket(trainer):
    ckptflow("run", "--direct", trainer.save(10).folder)
    for line in (["report", "--out"], ["check", "exp", "--data-docs"], ["status", "--config"]):
        assert "lies in a bucket" in ckptflow(*line, "s3://team/x", status=2).err
    assert entries() == ["ckptflow-archive", "exp"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    Trainer(home / "exp").save(10)
    (home / "c.toml").write_text("archive = '~/archive'")
    monkeypatch.setenv("CKPTFLOW_CONFIG", "~/c.toml")

    ckptflow("run", "--direct", "~/exp")
    ckptflow("report", "--out=~/r.html")
    ckptflow("archive", "~/exp", "--name", "parts", "--node", "0/1", "--archive=~/other")

    assert ckptflow("latest", "~/exp").path == home / "exp/checkpoint-10"
    assert ckptflow("restore", "~/exp", "--copy", "--to=~/x").path == home / "x/checkpoint-10"
    assert ckptflow("resume", "~/y", "--name", "exp").path == home / "y/checkpoint-10"
    assert (entries(), (home / "r.html").is_file()) == (["home"], True)


def test_odd_names_can_be_meant(tmp_path):
    Trainer("model:big/$x").save(10)
    Path("remote:x").mkdir()  # as an earlier typo left it

    ckptflow("archive", "model:big/$x", "--archive", "remote:x", status=2)
    ckptflow("archive", "model:big/$x", "--name", "exp", "--archive", "./remote:x")
    found = ckptflow("resume", "./$new", "--name", "exp", "--archive", tmp_path / "remote:x")

    assert found.path == tmp_path / "$new/checkpoint-10"
    assert "resume '/gone/./$x'" in Settings().commands.line("resume", "/gone/$x")


NEED_THE_FOLDER = [
    ["resume", "exp", "--fresh"],
    ["resume", "new", "--name", "exp"],
    ["resume", "new", "--name", "exp", "--node", "0/2"],
    ["watch", "exp"],
    ["watch", "exp", "--name", "exp", "--node", "0/2"],
    ["exec", "exp", "--", "touch", "started"],
]


def with_flags(line, *flags):
    return [line[0], *flags, *line[1:]]


@pytest.mark.parametrize("line", NEED_THE_FOLDER, ids=" ".join)
def test_a_job_makes_neither_archive_nor_catalog(line, trainer, tmp_path):
    trainer.save(10)
    assert f"`mkdir -p {tmp_path}/ckptflow-archive`" in ckptflow(*line, status=3).err
    Path("ckptflow-archive").mkdir()
    refused = ckptflow(*with_flags(line, "--catalog", "apart"), status=3)
    assert f"`mkdir -p {tmp_path}/apart`" in refused.err
    assert entries() == ["ckptflow-archive", "exp"]


def test_a_folder_made_by_hand_is_an_archive():
    with pytest.raises(StoreError, match="mkdir"):
        api.resume("out", name="exp")
    Path("ckptflow-archive").mkdir()
    assert api.resume("out", name="exp") is None


@pytest.mark.parametrize(
    "line", [["run", "--direct"], ["archive"], ["archive", "--name", "exp", "--node", "0/1"]]
)
def test_run_and_archive_make_only_the_last_folder(line, trainer):
    trainer.save(10)
    Path("link").symlink_to("disk/archive")
    for location in ("disk/archive", "link"):
        assert "mounted" in ckptflow(*line, "exp", "--archive", location, status=3).err
    ckptflow(*line, "typo", "--archive", "archive", status=2)
    assert entries() == ["exp", "link"]

    ckptflow(*line, "exp", "--archive", "archive", "--catalog", "apart")
    assert api.resume("new", name="exp", archive="archive", catalog="apart").name == "checkpoint-10"


def test_saves_are_stored_though_the_catalogs_disk_is_missing(trainer):
    failed = ckptflow("run", "--direct", trainer.save(10).folder, "--catalog", "a/b", status=3)
    assert ("mkdir -p" in failed.err, entries()) == (True, ["ckptflow-archive", "exp"])
    assert api.resume("new", name="exp").name == "checkpoint-10"


def test_other_commands_make_no_archive_and_say_that_it_is_missing(trainer):
    trainer.save(10, 20, 30)
    prune = ["prune", "exp", "--keep-last", 1, "--allow-same-disk"]
    for line in (["check", "exp"], ["latest", "exp", "--deep"], prune):
        assert "does not exist" in ckptflow(*line, "--archive", "gone").err
    assert "does not exist" in ckptflow(*prune, "--apply", "--archive", "gone", status=3).err
    for line in (["status"], ["verify"], ["rebuild"], ["report"], ["restore", "exp", "--to", "x"]):
        ckptflow(*line, "--archive", "gone", status=2)
    assert "mkdir" in ckptflow("doctor", "--archive", "gone").out
    assert (ckptflow("check", "exp").err, entries()) == ("", ["exp"])


@pytest.mark.parametrize("leaves_a_folder", [True, False])
def test_an_archive_that_vanishes_is_not_made_anew(folder_archive, leaves_a_folder):
    settings = Settings(archive=folder_archive.location)
    Workspace(settings).take_into_use()
    workspace = Workspace(settings, is_in_use=True)
    Path("archive").rename("unmounted")
    if leaves_a_folder:
        Path("archive").mkdir()

    for use in (
        workspace.registry,
        workspace.create_folders,
        lambda: workspace.archive.put("a/b", b""),
        lambda: workspace.catalog.put("a/b", b""),
        lambda: workspace.archive.writer("a/b", 1),
    ):
        with pytest.raises(StoreError, match="vanished"):
            use()

    assert (Path("archive").exists(), list(Path().glob("archive/*"))) == (leaves_a_folder, [])
    Path("unmounted").rename("archive")
    workspace.catalog.put("a/b", b"back")
    assert Path("archive/catalog/a/b").read_bytes() == b"back"


@pytest.fixture
def tables(monkeypatch, tmp_path):
    """What fstab lists and what is mounted. A `@` stands for the scratch folder."""

    def set_up(listed="", mounted=""):
        here = str(tmp_path.resolve())
        Path("fstab").write_text(f"UUID=1 / ext4 defaults 0 1\n{listed}\n".replace("@", here))
        table = f"/dev/a / ext4 rw 0 0\n{mounted}\n".replace("@", here)
        monkeypatch.setattr(mounts, "FSTAB", tmp_path / "fstab")
        monkeypatch.setattr(mounts, "_table", lambda: table)

    return set_up


DISK = "/dev/b\t@/my\\040disk/  xfs  noauto,nofail"
BIND = f"{DISK}\n@/my\\040disk/archive @/bound none bind"


@pytest.mark.parametrize(
    ("location", "listed", "mounted", "is_refused"),
    [
        ("my disk", DISK, "", True),
        ("my disk/archive", DISK, "", True),
        ("my disk/new", DISK, "", True),
        ("link/archive", DISK, "", True),
        ("my disk", "/dev/b @/link xfs defaults", "", True),
        ("bound", BIND, "/dev/a @/bound ext4 rw 0 0", True),
        ("bound", BIND, "/dev/b @/bound xfs rw 0 0\n/dev/b @/my\\040disk xfs rw 0 0", False),
        ("my disk", "/dev/b @/link xfs defaults", "/dev/b @/my\\040disk xfs rw 0 0", False),
        ("my disk", DISK, "systemd-1 @/my\\040disk autofs rw 0 0", False),
        ("my disk/archive", DISK, "volume @/my\\040disk/archive ext4 rw 0 0", False),
        ("my disk", f" # {DISK}\n#{DISK}\n/swap none swap sw", "", False),
        ("my disk 2", DISK, "", False),
    ],
)
def test_a_mount_that_fstab_lists_has_to_be_there(
    tables, trainer, location, listed, mounted, is_refused
):
    Path("my disk/archive").mkdir(parents=True)
    Path("bound").mkdir()
    Path("link").symlink_to("my disk")
    tables(listed, mounted)
    trainer.save(10)

    for line in (["archive", "exp"], ["resume", "new", "--name", "exp"]):
        done = ckptflow(*line, "--archive", location, status=3 if is_refused else 0)
        assert ("is not mounted" in done.err) == is_refused
    assert any(Path().rglob("runs.json")) != is_refused


def test_nothing_is_restored_below_an_absent_mount(tables, trainer):
    ckptflow("archive", trainer.save(10).folder)
    tables(DISK)
    for line in (
        ["restore", "exp", "--to"],
        ["resume", "--name", "exp"],
        ["latest"],
        ["report", "--out"],
        ["init", "--config"],
    ):
        assert "is not mounted" in ckptflow(*line, "my disk/out", status=3).err
    assert not Path("my disk").exists()


def test_latest_without_a_folder_warns_of_a_missing_archive():
    assert "does not exist" in ckptflow("latest", "gone", "--archive", "lost", status=1).err
    assert "does not exist" not in ckptflow("latest", "gone", status=1).err


OVERLAY = "overlay @/archive overlay rw,lowerdir=/a,upperdir=@/upper,workdir=@/work"


@pytest.mark.parametrize(
    ("mounted", "is_durable"),
    [
        ("tmpfs @/archive tmpfs rw 0 0", False),
        ("none @ ramfs rw 0 0", False),
        ("/dev/zram0 @/archive ext4 rw 0 0", False),
        (f"{OVERLAY} 0 0\ntmpfs @/upper tmpfs rw 0 0", False),
        (f"{OVERLAY},volatile 0 0", False),
        (f"{OVERLAY} 0 0", True),
        ("tmpfs @ tmpfs rw 0 0\n/dev/b @/archive xfs rw 0 0", True),
    ],
)
def test_nothing_is_pruned_on_the_word_of_memory(tables, trainer, monkeypatch, mounted, is_durable):
    monkeypatch.setattr("ckptflow.pipeline.prune.share_a_file_system", lambda *_: False)
    monkeypatch.setenv("CKPTFLOW_ARCHIVE", "link")
    for name in ("archive", "upper"):
        Path(name).mkdir()
    Path("link").symlink_to("archive")
    tables(mounted=mounted)
    ckptflow("archive", trainer.save(10, 20, 30).folder)
    prune = ["prune", "exp", "--keep-last", 2, "--apply"]

    if not is_durable:
        assert "is not durable" in ckptflow(*prune, status=2).err
        assert trainer.steps == [10, 20, 30]
    ckptflow(*prune, *["--allow-same-disk"] * (not is_durable))
    assert trainer.steps == [20, 30]


def test_policies_budgets_and_finished_runs_are_held_to_that_too(tables, trainer, monkeypatch):
    monkeypatch.setattr("ckptflow.pipeline.prune.share_a_file_system", lambda *_: False)
    tables(mounted="tmpfs @/ckptflow-archive tmpfs rw 0 0")
    ckptflow("run", "--direct", trainer.save(10, 20, 30).folder)
    ckptflow("finish", "exp")

    assert "is not durable" in ckptflow("prune", "exp", "--finished", "--apply", status=2).err
    for rule in ("keep_last = 1", "max_size = '1B'"):
        Path("ckptflow.toml").write_text(f"[prune]\n{rule}")
        assert "is not durable" in ckptflow("run", "--direct", "exp", status=None).err
    assert trainer.steps == [10, 20, 30]


def test_exec_makes_no_room_on_the_word_of_memory(tables, trainer, monkeypatch):
    monkeypatch.setattr("ckptflow.pipeline.making_room.room_lacking", lambda *_: 10**9)
    tables(mounted="tmpfs @/ckptflow-archive tmpfs rw 0 0")
    ckptflow("archive", trainer.save(10, 20).folder)
    ckptflow("rollback", "exp", "--step", 10)

    def set_aside():
        return len(list(trainer.folder.glob(".ckptflow-aside-0/*")))

    ckptflow("exec", "exp", "--", "false", status=1)
    assert set_aside() == 1
    tables()  # on the run's own disk
    ckptflow("exec", "exp", "--", "false", status=1)
    assert set_aside() == 0

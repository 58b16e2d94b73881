import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from ckptflow.config.loading import load_settings
from ckptflow.log import log
from ckptflow.pipeline.commit import Committer
from ckptflow.pipeline.validate import validate
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings, Timers
from ckptflow.watching.lanes import Lane
from ckptflow.watching.looking import Looker
from ckptflow.watching.watcher import _OncePerHour
from ckptflow.watching.work import Done, Work, tell
from tests.flows.support import alive, eventually
from tests.support import Archive, Trainer, ckptflow, contents, names, run_direct
from tests.watching.saving import save
from tests.watching.support import PROGRAM, job, stored


def is_uploading(archive, step):
    claims = (archive.store.get(key) or b"" for key in archive.keys("/claims/"))
    is_claimed = any(f"checkpoint-{step}/".encode() in claim for claim in claims)
    return is_claimed and archive.keys(f"checkpoint-{step}/optimizer")


def test_it_waits_for_a_first_save_then_validates_alerts_and_prunes(archive, start, receiver):
    hook = [sys.executable, "-c", "import sys; print(sys.argv[1], file=open('hooked', 'a'))"]
    Path("ckptflow.toml").write_text(f"""
        webhook = "{receiver.url}"
        on_archived = {json.dumps([*hook, "{step}"])}
        prune = {{ keep_last = 1, min_keep = 1, allow_same_disk = true }}
    """)
    watcher = start(*PROGRAM, "watch", "runs")
    watcher.wait_for("Watching")
    assert archive.keys() == []

    for age, step in enumerate((20, 30, 10), -3):
        for path in save(step, "staging").iterdir():
            os.utime(path, (time.time() + 60 * age,) * 2)
    os.mkdir("runs")
    os.rename("staging", "runs/exp")

    assert receiver.wait_for(1) == ["step_reset"]
    eventually(lambda: sorted(stored(archive)) == [10, 20, 30], "the uploads")
    eventually(lambda: "checkpoint-20" not in os.listdir("runs/exp"), "the policy")
    assert "pyarrow" not in Path(f"/proc/{watcher.process.pid}/maps").read_text()
    family = watcher.family()
    watcher.process.terminate()
    assert watcher.process.wait() == 0
    assert alive(family) == []
    assert set(Path("hooked").read_text().split()) == {"10", "20", "30"}
    assert sorted(archive.stored_names()) == names(10, 20, 30)
    assert receiver.kinds == ["step_reset"]


@pytest.mark.slow
def test_a_save_in_flight_survives_its_rotation(archive, start, tmp_path):
    expected = contents(save(10, size=1_500_000))
    start(*PROGRAM, "watch", "out", "--max-bandwidth", "500kB/s")
    eventually(lambda: is_uploading(archive, 10), "the upload")

    save(20)
    shutil.rmtree("out/checkpoint-10")

    assert stored(archive) == []
    eventually(lambda: stored(archive) == [10, 20], "both saves")
    archive("restore", "out", "--step", 10, "--copy", "--to", tmp_path / "back")
    assert contents("back/checkpoint-10") == expected


def test_a_newer_save_overtakes_the_backlog(archive, start):
    save(10, size=30_000_000), save(20)
    watcher = start(*PROGRAM, "watch", "out", "--max-bandwidth", "200kB/s")
    eventually(lambda: is_uploading(archive, 10), "the backlog")

    save(30, size=100_000)

    eventually(lambda: stored(archive) == [20, 30], "the newer save")
    watcher.process.send_signal(signal.SIGINT)
    assert (watcher.process.wait(), stored(archive)) == (0, [20, 30])


@pytest.mark.slow
def test_the_job_goes_on_while_the_store_is_down(proxy, start, receiver):
    archive = Archive(proxy.location)
    script = "print('ready', flush=True); await_file('go'); save(10); await_file('end'); save(20)"
    line = ["exec", "out", "--archive", proxy.location, "--", *job(script)]
    running = start(*PROGRAM, *line, CKPTFLOW_WEBHOOK=receiver.url)
    running.wait_for("ready")

    proxy.inject("reset", times=None)
    Path("go").touch()
    assert receiver.wait_for(1) == ["upload_failed"]
    Path("end").touch()
    eventually(Path("out/checkpoint-20").exists, "the job to end")
    proxy.heal()

    assert running.process.wait() == 0
    assert archive.stored_names() == names(10, 20)
    assert receiver.kinds == ["upload_failed"]


def test_a_wrong_bucket_is_reported_at_once(minio_location):
    assert "no-such" in ckptflow("watch", "out", "--archive", "s3://no-such/a", status=3).err


def looks(looker, number=3):
    sights = []
    for _ in range(number):
        looker.look_closely()
        sights.append(looker.look())
    return [any(each.ripe for each in sights), any(each.changed for each in sights)]


def test_only_a_whole_save_starts_an_upload():
    looker = Looker(Settings(), ["out"], None)
    assert looks(looker) == [False, False]
    save(10)
    assert looks(looker, 1) == [False, False]  # it may still be growing
    assert looks(looker) == [True, True]
    Path("out/train.log").write_text("loss 1")
    assert looks(looker) == [False, False]
    save(20, missing=5)
    assert (looks(looker), looker.has_unfinished_saves) == ([False, True], True)
    save(20)
    assert (looks(looker), looker.has_unfinished_saves) == ([True, True], False)
    shutil.rmtree("out/checkpoint-10")
    assert looks(looker) == [False, True]


@pytest.mark.slow
def test_a_save_in_flight_is_not_reported_as_lost(archive, start, receiver, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_WEBHOOK", receiver.url)
    archive.run(save(10, size=30_000_000).parent)
    save(20, size=30_000_000)
    watcher = start(*PROGRAM, "watch", "out", "--max-bandwidth", "200kB/s")
    eventually(lambda: is_uploading(archive, 20), "the upload")
    os.kill(watcher.process.pid, signal.SIGSTOP)  # its upload goes on, and it starts no other
    archive("finish", "out")  # so that the catalog has the save

    shutil.rmtree("out/checkpoint-20")
    archive.run("out")
    assert (archive.open_findings(), receiver.kinds) == (
        [("deleted_unarchived", "checkpoint-20")],
        [],
    )

    family = watcher.family()
    watcher.kill_all()
    eventually(lambda: not alive(family), "the upload to die")
    archive.run("out")
    assert receiver.kinds == ["deleted_unarchived"]


@pytest.mark.slow
def test_it_stops_though_the_trainer_saves_faster_than_it_uploads(archive, start):
    script = """
import shutil
for step in range(1, 500):
    save(step, size=300_000)
    shutil.rmtree(f"out/checkpoint-{step - 1}", ignore_errors=True)
    time.sleep(0.8)
"""
    trainer = start(*job(script))
    watcher = start(*PROGRAM, "watch", "out", "--wait", "1s", "--max-bandwidth", "100kB/s")
    eventually(lambda: archive.keys("/claims/"), "an upload")

    watcher.process.terminate()

    eventually(lambda: watcher.process.poll() is not None, "the watcher to end")
    assert trainer.process.poll() is None


def test_new_work_does_not_wait_for_the_retry_of_a_failure():
    lane = Lane(lambda given: Done(stored=set(given) - {"bad"}, again={"bad"}), Timers(retry=300))

    def turn(*meanwhile):
        lane.start_if_due()
        lane.add(meanwhile)
        return lane.children and eventually(lambda: list(lane.collect()), "its end")[0].stored

    lane.add(["bad"])
    assert (turn("a"), turn(), turn("b"), turn()) == (set(), {"a"}, {}, {"b"})


@pytest.mark.parametrize("first", [0, 1])
def test_the_order_does_not_depend_on_which_lane_ends_first(archive, trainer, monkeypatch, first):
    work = Work(load_settings(), [str(trainer.save(10, 20).folder)], None, validate)
    work.open_archive()
    lanes, add = [], Committer.add
    gates = [threading.Event(), threading.Event()]

    def add_later(self, row, objects):
        lanes.append(threading.current_thread())
        gates[len(lanes) - 1].wait(170)
        add(self, row, objects)

    monkeypatch.setattr(Committer, "add", add_later)
    monkeypatch.setattr("ckptflow.pipeline.uploads._backlog_lock", lambda *_: nullcontext())
    for send in (work.send_newest, work.send_backlog):
        (thread := threading.Thread(target=send, args=([str(trainer.folder)],))).start()
        eventually(lambda thread=thread: thread in lanes, "its upload")
    for index in (first, 1 - first):
        gates[index].set()
        lanes[index].join()

    shutil.rmtree(trainer.folder)
    assert archive("resume", trainer.folder).path == trainer.path(20)


def test_a_save_that_two_lanes_sent_is_told_once(tmp_path, caplog):
    caplog.set_level("INFO", "ckptflow")
    trainer, told = Trainer(tmp_path / "exp").save(10, 20), []
    workspace = Workspace(load_settings())
    (both,) = run_direct(workspace, [str(trainer.folder)]).runs
    (over,) = run_direct(workspace, [str(trainer.save(20).folder)]).runs
    log.addFilter(once := _OncePerHour())
    log.addFilter(note := lambda record: told.append(record.getMessage().partition(" (")[0]))
    try:
        for result in (both, replace(both, uploaded=both.uploaded[:1]), over):
            tell(result)
    finally:
        log.removeFilter(once)
        log.removeFilter(note)
    assert sorted(told) == [f"exp: archived checkpoint-{step}" for step in (10, 20, "20 anew")]


def test_an_archive_that_is_unmounted_meanwhile_is_waited_for(archive, start):
    watcher = start(*PROGRAM, "watch", "out")
    watcher.wait_for("Watching")
    top = Path(archive.location)
    top.rename("away")
    top.mkdir()  # the mount point

    save(10)
    watcher.wait_for("has vanished")
    assert list(top.iterdir()) == []

    Path("away").rename(top)
    eventually(lambda: stored(archive) == [10], "the upload")

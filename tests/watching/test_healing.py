"""The job ends with the right weights, though it goes NaN, hangs or meets a save it cannot load."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands.test_health import Floats
from tests.commands.test_setting_aside import aside
from tests.flows.support import eventually
from tests.shortcuts import sample
from tests.support import Trainer, ckptflow, contents, names
from tests.watching.support import PROGRAM, job, stored

# It finds its own save, as most scripts do. Its one weight counts the steps that went into it.
FINDS_ITS_SAVE = """
import glob, math, struct
def once(name):
    return name in sys.argv and not os.path.exists(name) and not open(name, "w").close()
steps = [int(path.rpartition("-")[2]) for path in glob.glob("out/checkpoint-*")]
first, weight = max(steps, default=0), 0.0
if first:
    data = open(f"out/checkpoint-{first}/model.safetensors", "rb").read()
    [weight] = struct.unpack("f", data[-4:])
print("from", first, flush=True)
for step in range(first + 10, 50, 10):
    weight += math.nan if step == 30 and once("nan") else 10
    if step == 30 and once("hang"):
        time.sleep(170)
    save(step, weight=weight)
    if math.isnan(weight) and "slowly" in sys.argv:
        time.sleep(170)
print("weight", weight)
"""


def execute(command, *flags):
    line = [*PROGRAM, "exec", "out", *flags, "--", *command]
    return subprocess.run(line, capture_output=True, text=True, timeout=170)


@pytest.mark.parametrize("faults", sample(["nan slowly", "hang", "nan"], "nan slowly"))
def test_it_goes_on_from_the_last_good_save(archive, faults):
    timeout = ["--save-timeout", "4s"] * (faults == "hang")

    done = execute(job(FINDS_ITS_SAVE, *faults.split()), "--restarts", "1", *timeout)

    lines = [line for line in done.stdout.splitlines() if line != "weight nan"]
    assert (done.returncode, lines) == (0, ["from 0", "from 20", "weight 40.0"]), done.stderr
    assert ckptflow("resume", "new", "--name", "out").path.name == "checkpoint-40"


@pytest.mark.parametrize("faults", ["nan", pytest.param("nan slowly", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_without_restarts_it_is_no_success(archive, faults):
    done = execute(job(FINDS_ITS_SAVE, *faults.split()))

    assert (done.returncode, "is bad (NaN" in done.stderr.splitlines()[-1]) == (3, True)
    assert archive.table("events", action="finished") == []
    assert {10, 20, 30} <= set(stored(archive))


@pytest.mark.slow
def test_on_bad_ignore_lets_it_run(monkeypatch):
    monkeypatch.setenv("CKPTFLOW_ON_BAD", "ignore")

    assert execute(job(FINDS_ITS_SAVE, "nan")).returncode == 0


@pytest.mark.slow
def test_a_blown_up_norm_stops_no_job_but_fails_it():
    script = "save(10, weight=1); time.sleep(1); save(20, weight=1e6); time.sleep(6); print('end')"

    done = execute(job(script))

    assert (done.returncode, done.stdout) == (3, "end\n")


@pytest.mark.slow
def test_a_job_with_saves_of_an_unknown_kind_does_not_hang():
    script = """
os.mkdir("out")
for _ in range(30):
    open("out/my.model", "wb").write(os.urandom(3_000_000))
    time.sleep(0.3)
print("end")
"""
    assert execute(job(script), "--save-timeout", "3s").stdout == "end\n"


FAILS = """
print(step := int(os.environ["CKPTFLOW_STEP"]), *sorted(os.listdir("out"))[-1:], flush=True)
if str(step) in sys.argv:
    sys.exit(7)
save(step + 5)
"""


def starts(done):
    found = [line.split() for line in done.stdout.splitlines()]
    assert all(name == f"checkpoint-{step}" for step, name in found)
    return [int(step) for step, _ in found]


@pytest.mark.slow
def test_a_save_that_fails_twice_makes_way_for_the_one_before():
    Trainer("out").save(10, 20, 30)

    done = execute(job(FAILS, "30"), "--restarts", "9")

    assert (done.returncode, starts(done)) == (0, [30, 30, 20])
    assert "from checkpoint-20 (step 20), the save before checkpoint-30" in done.stderr
    assert ckptflow("resume", "out").path.name == "checkpoint-25"


@pytest.mark.slow
def test_a_nan_save_that_no_upload_has_read_is_no_good_save():
    subprocess.run(job("save(10, weight=1); save(20, weight=1)"), check=True)
    script = """
print(step := int(os.environ["CKPTFLOW_STEP"]), *sorted(os.listdir("out"))[-1:], flush=True)
save(step + 5, weight=float("nan") if step == 20 else 1)
os._exit(7 if step == 20 else 0)
"""

    done = execute(job(script), "--restarts", "3")

    assert (done.returncode, starts(done)) == (0, [20, 20, 10]), done.stderr


@pytest.mark.slow
def test_if_that_fails_too_the_choice_stays():
    before = contents(Trainer("out").save(10, 20, 30).folder)

    done = execute(job(FAILS, "20", "30"), "--restarts", "9")

    assert (done.returncode, starts(done)) == (7, [30, 30, 20, 20])
    assert contents("out") == before
    assert ckptflow("resume", "new", "--name", "out").path.name == "checkpoint-30"


@pytest.mark.slow
def test_resume_moves_nothing_under_another_exec(archive, start):
    script = "save(10); save(20); await_file('end')"
    running = start(*PROGRAM, "exec", "out", "--", *job(script))
    eventually(lambda: len(stored(archive)) == 2, "the uploads")
    ckptflow("reject", "out", "--step", 20)

    assert "under `exec`" in ckptflow("resume", "out", status=3).err
    assert "checkpoint-20" in os.listdir("out")
    running.process.terminate()
    running.process.wait()
    assert ckptflow("resume", "out").path.name == "checkpoint-10"


@pytest.mark.parametrize("size", ["tight", pytest.param("roomy", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_what_is_set_aside_makes_room_for_the_next_save(archive, size, monkeypatch):
    """The disk fits five saves. Three are bad, and of those the archive has none yet."""
    monkeypatch.setenv("CKPTFLOW_ALLOW_SAME_DISK", "true")  # the archive may lie in memory
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("no small disk can be mounted here")
    trainer = Floats("before").save(10).save(20, 30, 40, scale=math.nan)
    for step in trainer.steps:
        trainer.path(step, "ballast.txt").write_bytes(os.urandom(1_000_000))
    script = """
for step in (20, 30, 40, 50):
    (save(step, "staging", weight=1) / "ballast.txt").write_bytes(os.urandom(1_000_000))
    shutil.copytree(f"staging/checkpoint-{step}", f"out/checkpoint-{step}")
    time.sleep(1)
    while "tight" in sys.argv and step < 50 and shutil.disk_usage("out").free < 1_100_000:
        time.sleep(0.1)
"""
    mount = f"mkdir out; mount -t tmpfs -o size={'5600k' if size == 'tight' else '99m'} none out"
    line = ["sh", "-ec", f'{mount}; cp -a before/* out; "$@"; cp -a out after', "sh", *PROGRAM]
    line += ["exec", "out", "--", *job("import shutil" + script, size)]

    done = subprocess.run([*unshare, *line], capture_output=True, text=True, timeout=170)

    assert done.returncode == 0, done.stderr
    assert aside("after") == ([] if size == "tight" else names(20, 30, 40))
    assert sorted(stored(archive)) == [10, 20, 20, 30, 30, 40, 40, 50]


@pytest.mark.slow
def test_an_archive_that_hangs(archive, start, receiver):
    """Opening a pipe that has no writer blocks, as opening a file on a dead mount does."""
    script = "save(10); await_file('hung'); save(20); await_file('end')"
    line = ["exec", "out", "--wait", "1s", "--", *job(script)]
    running = start(*PROGRAM, *line, CKPTFLOW_WEBHOOK=receiver.url, CKPTFLOW_TIMERS__ALARM="2s")
    eventually(lambda: stored(archive) == [10], "the first upload")
    os.mkfifo("pipe")
    os.replace("pipe", Path(archive.location, "ckptflow.json"))
    Path("hung").touch()

    assert receiver.wait_for(1) == ["upload_failed"]
    Path("end").touch()
    assert (running.process.wait(), "hangs" in running.output.splitlines()[-1]) == (3, True)


@pytest.mark.slow
def test_an_archive_that_hangs_from_the_start(archive):
    os.mkfifo(Path(archive.location, "ckptflow.json"))

    done = execute([sys.executable, "-c", "print('started')"], "--wait", "1s")

    assert (done.returncode, done.stdout, "does not answer" in done.stderr) == (3, "", True)


@pytest.mark.slow
def test_a_bad_save_that_was_set_aside_is_told_from_a_new_one_of_its_name():
    subprocess.run(job("save(20, weight=float('nan'))"), check=True)

    done = execute(job("save(20, weight=1)"), "--fresh")

    lines = [line for line in done.stderr.splitlines() if "out: " in line and " is bad" in line]
    assert (done.returncode, bool(lines)) == (0, True), done.stderr
    assert all("(set aside)" in line for line in lines), done.stderr
    assert "archived checkpoint-20 (set aside)" in done.stderr

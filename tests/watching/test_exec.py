import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.flows.support import alive, eventually
from tests.support import EXAMPLES, ckptflow
from tests.watching.saving import save
from tests.watching.support import PROGRAM, job, stored

ARCHIVE = "ckptflow-archive"


def execute(command, *flags, **options):
    line = [*PROGRAM, "exec", "out", "--name", "exp", *flags, "--", *command]
    return subprocess.run(line, capture_output=True, text=True, timeout=170, **options)


@pytest.mark.slow
def test_a_job_goes_on_from_the_archive_with_its_own_streams(archive, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_CHECKPOINT", "of an outer job")
    script = """
print(json.dumps([sys.argv[1:], os.environ.get("CKPTFLOW_CHECKPOINT"), step := int(input())]))
print("to stderr", file=sys.stderr)
save(step)
"""
    command = job(script, "--resume", "{checkpoint}", "--json", "--help")

    first = execute(command, "--on-resume", "--at {step}", input="10\n")
    shutil.rmtree("out")
    second = execute(command, "--on-resume", "--at {step}", input="20\n")

    path = str(tmp_path / "out/checkpoint-10")
    assert (first.returncode, second.returncode) == (0, 0)
    assert json.loads(first.stdout) == [["--json", "--help"], None, 10]
    assert json.loads(second.stdout) == [
        ["--resume", path, "--json", "--help", "--at", "10"],
        path,
        20,
    ]
    assert "starting from scratch" in first.stderr
    assert "to stderr" in second.stderr
    assert second.stderr.count("Waiting until its last save is stored") == 1
    assert archive.stored_names() == ["checkpoint-10", "checkpoint-20"]
    assert archive.table("events", action="finished")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("script", "status", "steps"),
    [
        ("pass", 0, []),
        ("save(10); sys.exit(7)", 7, [10]),
        ("save(10); os.kill(os.getpid(), 9)", 137, [10]),
        ("save(10); save(20, missing=5)", 3, [10]),
        ("os.mkdir('out'); open('out/my.model', 'wb').write(os.urandom(3_000_000))", 0, [None]),
    ],
)
def test_the_exit_status(archive, script, status, steps):
    assert (execute(job(script)).returncode, stored(archive)) == (status, steps)


@pytest.mark.slow
def test_a_dead_jobs_torn_save_was_cut_short(archive):
    ended = execute(job("save(10); save(20, missing=5); os.kill(os.getpid(), 9)")).stderr
    archived = archive("archive", "out", status=3).err

    for said in (ended, archived):
        assert "checkpoint-20 was not archived: it was cut short (" in said
        assert "--wait" not in said
    assert "checkpoint-20, which was cut short (" in archive("latest", "out").err
    os.truncate("out/checkpoint-20/model.safetensors", 100)  # another job may be at work
    assert "checkpoint-20, which is not whole (" in archive("latest", "out").err


@pytest.mark.slow
def test_a_save_that_cannot_be_checked_is_stored_though_the_job_has_failed(archive):
    Path("ckptflow.toml").write_text('patterns = ["snap_{step}.dat"]')
    script = "os.makedirs('out', exist_ok=True); open('out/snap_5.dat', 'w').write('x' * 99)"

    assert (execute(job(script + "; sys.exit(1)")).returncode, stored(archive)) == (1, [5])


@pytest.mark.parametrize("threads", [None, "7"])
@pytest.mark.slow
def test_the_job_and_the_hook_get_the_users_thread_count(monkeypatch, threads):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    if threads:
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", threads)
    hook = ["sh", "-c", "echo ${OPENBLAS_NUM_THREADS-None} > hooked"]
    Path("ckptflow.toml").write_text(f"on_archived = {json.dumps(hook)}")

    done = execute(job("save(10); print(os.environ.get('OPENBLAS_NUM_THREADS'))"))

    assert done.stdout == Path("hooked").read_text() == f"{threads}\n"


def test_the_command_is_not_started_if_resume_fails():
    save(10, missing=5)

    done = execute(["touch", "started"])

    assert (done.returncode, Path("started").exists()) == (3, False)
    assert "--fresh" in done.stderr


def test_wrong_usage():
    assert "FOLDER" in ckptflow("exec", "--", "true", "x", status=2).err
    assert "after --" in ckptflow("exec", "out", status=2).err
    done = execute(["no-such-trainer"])
    assert (done.returncode, "no-such-trainer cannot be started" in done.stderr) == (127, True)


def test_restarts_resume_after_a_crash(archive):
    script = """
step = int(os.environ.get("CKPTFLOW_CHECKPOINT", "-0").rpartition("-")[2]) + 10
save(step)
sys.exit(step)
"""
    assert execute(job(script), "--restarts", "2").returncode == 30
    assert sorted(stored(archive)) == [10, 20, 30]


COUNTS_SIGNALS = """
got = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: got.append(number))
print("ready", flush=True)
while signal.SIGTERM not in got:
    time.sleep(0.02)
save(10)
await_file("end")
print("got", *got, flush=True)
sys.exit(5)
"""


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_and_the_save_that_follows_is_stored_at_once(archive, start, send):
    running = start(*PROGRAM, "exec", "out", "--restarts", "3", "--", *job(COUNTS_SIGNALS))
    running.wait_for("ready")

    send(running.process.pid, signal.SIGTERM)
    eventually(lambda: stored(archive) == [10], "the upload while the job is alive")
    family = running.family()
    Path("end").touch()

    assert running.process.wait() == 5
    assert running.output.count("got") == running.output.count("got 15\n") == 1
    assert alive(family) == []


def test_ctrl_c_on_a_terminal(archive):
    script = """
try:
    print("in front" if os.tcgetpgrp(0) == os.getpgrp() and input() == "hi" else "no", flush=True)
    time.sleep(170)
finally:
    time.sleep(0.5)
    save(10)
"""
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(PROGRAM[0], [*PROGRAM, "exec", "out", "--", *job(script)])
    os.write(terminal, b"hi\n")
    seen = b""
    while b"in front" not in seen:
        seen += os.read(terminal, 1000)

    os.write(terminal, b"\x03")

    with suppress(OSError):  # the end of a terminal's output
        while more := os.read(terminal, 1000):
            seen += more
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGINT, seen.decode()
    assert stored(archive) == [10]
    os.close(terminal)


def test_a_killed_watcher_is_replaced_and_a_killed_exec_leaves_nothing(archive, start):
    script = "print('ready', os.getpid(), flush=True); await_file('go'); save(10); time.sleep(170)"
    running = start(*PROGRAM, "exec", "out", "--", *job(script))
    running.wait_for("ready")
    trainer = int(running.output.partition("ready")[2].split()[0])

    def others():
        return [pid for pid in running.family()[1:] if pid != trainer]

    eventually(lambda: len(others()) == 4, "the watcher")
    for pid in others():
        os.kill(pid, signal.SIGKILL)
    Path("go").touch()
    eventually(lambda: stored(archive) == [10], "the next watcher's upload")
    family = running.family()
    running.process.kill()

    assert trainer in family
    eventually(lambda: not alive(family), "all of it to end")


@pytest.mark.slow
def test_a_suspended_job_goes_on(archive, start):
    script = "print('ready', flush=True); await_file('end'); save(10)"
    running = start(*PROGRAM, "exec", "out", "--", *job(script))
    running.wait_for("ready")

    for _ in range(2):
        time.sleep(0.3)
        os.killpg(running.process.pid, signal.SIGSTOP)
        time.sleep(1.1)  # longer than any of its waits
        os.killpg(running.process.pid, signal.SIGCONT)
    Path("end").touch()

    assert (running.process.wait(), stored(archive)) == (0, [10])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hook_at_the_end_is_cut_off_with_all_that_it_started(archive, start, number):
    hook = ["sh", "-c", "sleep 600 & echo hooked; wait"]
    Path("ckptflow.toml").write_text(f"on_archived = {json.dumps(hook)}")
    running = start(*PROGRAM, "exec", "out", "--wait", "0s", "--", *job("save(10)"))
    running.wait_for("hooked")
    family = running.family()

    running.process.send_signal(number)

    eventually(lambda: not alive(family), "all of it to end")


@pytest.mark.slow
def test_the_last_save_is_not_sent_again_beside_the_final_model(archive):
    script = """
import glob, shutil
save(10, size=1_500_000)
while not glob.glob("ckptflow-archive/**/checkpoint-10/optimizer*", recursive=True):
    time.sleep(0.05)
shutil.copy(save(11, "other") / "model.safetensors", "out")
open("out/config.json", "w").write("{}")
"""
    done = execute(job(script), "--max-bandwidth", "300kB/s")

    assert (done.returncode, done.stderr.count("checkpoint-10")) == (0, 1)
    assert sorted(archive.stored_names()) == [".", "checkpoint-10"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "then",
    [
        "json.dump({'global_step': 10, 'max_steps': 99}, open(path / 'trainer_state.json', 'w'))",
        "signal.signal(10, lambda *_: sys.exit()); os.kill(os.getppid(), 10); time.sleep(170)",
    ],
)
def test_a_job_that_stops_at_its_time_limit_has_not_finished(archive, then):
    assert execute(job(f"path = save(10); {then}")).returncode == 0
    assert archive.table("events", action="finished") == []


@pytest.mark.slow
def test_the_saves_before_a_bad_one_are_stored_too(archive):
    train = [sys.executable, EXAMPLES / "train.py", "--seconds_per_step", "0", "--nan_at", "25"]

    assert execute(train).returncode == 3
    assert sorted(stored(archive)) == [10, 20, 30, 40, 50]

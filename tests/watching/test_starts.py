"""What `exec` does with starts: its lease, their ends, a used name, and a save that is ignored."""

import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.starts import ENDS, read_starts
from tests.flows.support import eventually
from tests.support import PROGRAM, Archive, Trainer, ckptflow, contents
from tests.watching.saving import save
from tests.watching.support import job, stored

slow = pytest.mark.slow
WAITS = "save(10); save(20); await_file('end'); save(30)"
SAYS = "print('from', os.environ.get('CKPTFLOW_STEP'))"


@pytest.fixture(autouse=True)
def _short_lease(monkeypatch):
    monkeypatch.setenv("CKPTFLOW_TIMERS__LEASE", "2s")


def execute(script, *flags, folder="out", **variables):
    line = [*PROGRAM, "exec", folder, *flags, "--", *job(script)]
    environment = os.environ | variables
    return subprocess.run(line, capture_output=True, text=True, timeout=170, env=environment)


def starts(archive, run="out"):
    return sorted(read_starts(Ledger(archive.store, run), ()), key=lambda start: start.order)


def ends(archive, run="out"):
    return [(s.by, s.end and s.end.by, s.end and s.end.exit_status) for s in starts(archive, run)]


def leases(archive):
    return list(archive.store.list("locks/leases/"))


@pytest.fixture
def running(archive, start):
    started = start(*PROGRAM, "exec", "out", "--name", "out", "--", *job(WAITS))
    eventually(lambda: len(stored(archive)) == 2, "the uploads")
    return started


def finish(running):
    Path("end").touch()
    assert running.process.wait() == 0, running.output


def as_if_on_another_host(archive):
    """Nobody here can tell whether the holder lives."""
    for key in leases(archive):
        text = archive.store.get(key).replace(os.uname().nodename.encode(), b"far")
        archive.store.put(key, text)


@pytest.mark.slow
def test_a_second_job_under_the_name_gets_nothing(archive, running):
    second = execute(SAYS, "--name", "out", folder="other")

    assert (second.returncode, second.stdout) == (3, "")
    assert f"process {running.process.pid} on" in second.stderr.splitlines()[-1]
    assert not Path("other").exists()
    assert b"/other" not in archive.store.get("runs.json")
    finish(running)
    assert (ends(archive), leases(archive)) == ([("exec", "finished", 0)], [])


@slow
@pytest.mark.parametrize("flags", [[], ["--name", "new"], ["--archive", "elsewhere"]])
def test_a_second_exec_in_the_folder_changes_nothing(archive, running, flags):
    Archive(Path("elsewhere").absolute())
    before = contents("out")

    second = execute(SAYS, *flags)

    assert (second.returncode, second.stdout, "is in use by" in second.stderr) == (3, "", True)
    assert (contents("out"), len(starts(archive))) == (before, 1)
    assert b"new" not in archive.store.get("runs.json").replace(os.getcwdb(), b"")


@slow
def test_of_two_at_once_in_a_new_folder_one_runs(start):
    script = "open('ran', 'a').write('x'); await_file('end')"
    both = [start(*PROGRAM, "exec", "out", "--name", name, "--", *job(script)) for name in "ab"]

    eventually(lambda: any(each.process.poll() for each in both), "a refusal")
    Path("end").touch()

    assert sorted(each.process.wait() for each in both) == [0, 3]
    assert Path("ran").read_text() == "x"


@slow
@pytest.mark.parametrize("host", ["here", "far"])
def test_a_requeue_goes_on_and_the_dead_start_has_vanished(archive, running, host):
    running.kill_all()
    killed_at = time.time()
    if host == "far":
        as_if_on_another_host(archive)

    again = execute(SAYS, "--name", "out", folder="other")

    assert (again.returncode, again.stdout) == (0, "from 20\n"), again.stderr
    assert host == "far" or "Waiting up to 2" not in again.stderr
    assert ends(archive) == [("exec", "vanished", None), ("exec", "finished", 0)]
    first = starts(archive)[0]
    assert first.ready_at <= first.end.at <= killed_at
    assert (len(Ledger(archive.store, "out").names(ENDS)), leases(archive)) == (2, [])


@slow
def test_the_lease_is_taken_up_again_and_changes_no_record(archive, running):
    held = leases(archive)
    shutil.rmtree(Path(archive.location, "locks/leases"))

    eventually(lambda: leases(archive) == held, "the lease")

    assert archive.keys("leases") == []
    finish(running)
    assert ends(archive) == [("exec", "finished", 0)]


@slow
def test_an_outage_longer_than_the_lease_stops_no_job(proxy, start):
    archive, flags = Archive(proxy.location), ["--name", "out", "--archive", proxy.location]
    running = start(*PROGRAM, "exec", "out", *flags, "--", *job(WAITS))
    eventually(lambda: len(stored(archive)) == 2, "the uploads")
    proxy.inject("reset", times=None)
    time.sleep(4)
    proxy.heal()

    eventually(lambda: archive.store.age(leases(archive)[-1]) < 2, "a renewal")

    assert execute(SAYS, *flags, folder="other").returncode == 3
    finish(running)
    assert (ends(archive), leases(archive)) == ([("exec", "finished", 0)], [])


@slow
def test_the_hosts_of_one_job_share_the_run(archive, start):
    def host(number):
        script = f"open('ran{number}', 'w'); await_file('end')"
        line = ["exec", f"h{number}", "--name", "out", "--node", f"{number}/2"]
        return start(*PROGRAM, *line, "--", *job(script), CKPTFLOW_HOST_NAME=f"h{number}")

    hosts = [host(0), host(1)]
    eventually(lambda: Path("ran0").exists() and Path("ran1").exists(), "both jobs")

    assert execute(SAYS, "--name", "out", "--node", "1/2", folder="third").returncode == 3
    for each in hosts:
        finish(each)
    assert ends(archive) == [("exec", "finished", 0)]


@slow
def test_a_resume_beside_the_job_does_not_end_a_rollback(archive, running):
    assert ckptflow("resume", "out").path.name == "checkpoint-20"
    ckptflow("rollback", "out", "--step", 10)
    ckptflow("resume", "out", status=3)
    finish(running)

    assert [start.by for start in starts(archive)] == ["exec", "rollback"]
    assert ckptflow("resume", "new", "--name", "out").path.name == "checkpoint-10"


@slow
def test_a_resume_in_the_script_is_part_of_the_start(archive):
    save(10)
    resume = f"os.system({shlex.join([*PROGRAM, 'resume', 'out'])!r})"

    done = execute(f"{resume}; save(20); save(30); {resume}; save(40)")

    assert done.returncode == 0, done.stderr
    assert ends(archive) == [("inference", None, None), ("exec", "finished", 0)]
    assert archive.open_findings() == []


@slow
@pytest.mark.parametrize(
    ("script", "flags", "end"),
    [
        ("sys.exit(7)", [], ("exit_status", 7)),
        ("os.kill(os.getpid(), 9)", [], ("signal", 137)),
        ("save(20, weight=float('nan'))", [], ("nan", 0)),
        ("save(20, weight=float('nan')); time.sleep(170)", [], ("nan", 143)),
        ("time.sleep(170)", ["--save-timeout", "3s"], ("hang", 143)),
    ],
)
def test_how_a_start_ended(archive, script, flags, end):
    execute(f"save(10, weight=1); {script}", *flags)

    assert ends(archive) == [("exec", *end)]


@slow
def test_each_restart_is_a_start_and_keeps_its_last_save(archive):
    script = "save(int(os.environ.get('CKPTFLOW_STEP', 0)) + 10); sys.exit(7)"

    execute(script, "--restarts", "2")

    assert ends(archive) == [("exec", "exit_status", 7)] * 3
    assert [start.parent and start.parent.step for start in starts(archive)] == [None, 10, 20]


@slow
def test_a_preempted_job_and_one_that_cannot_start(archive, running):
    running.process.send_signal(signal.SIGTERM)
    running.process.wait()
    subprocess.run([*PROGRAM, "exec", "out", "--", "./absent"], capture_output=True)

    assert ends(archive) == [("exec", "signal", 143), ("exec", "exit_status", 127)]


@slow
def test_an_end_that_cannot_be_written_changes_no_status(archive):
    script = f"save(10); os.symlink('absent', '{archive.location}/runs/out/_meta/ends')"

    assert execute(script).returncode == 0


@slow
def test_another_users_command_needs_take_over(archive):
    def status(user, script, *flags):
        return execute(script, "--name", "out", *flags, folder=user, LOGNAME=user)

    assert status("ann", "save(10, 'ann') # hunter2").returncode == 0
    refused = status("bob", SAYS)

    assert (refused.returncode, refused.stdout, Path("bob").exists()) == (2, "", False)
    assert "ann" in refused.stderr and "--take-over" in refused.stderr
    assert status("ann", "pass").returncode == status("cy", "pass").returncode == 0
    assert status("ann", "None").returncode == 0
    assert status("bob", SAYS, "--take-over").stdout == "from 10\n"
    assert (status("bob", SAYS).returncode, status("ann", "None").returncode) == (0, 2)
    assert not any(b"hunter2" in data for data in contents(archive.location).values())


@slow
@pytest.mark.parametrize("then", ["time.sleep(170)", "sys.exit(7)", "pass"])
def test_a_job_that_ignores_its_save_is_stopped_for_good(archive, then):
    Trainer("out").save(300, 400)
    script = f"print('ran', flush=True); import shutil; shutil.rmtree('out'); save(100); {then}"

    done = execute(script, "--restarts", "5")

    assert (done.returncode, done.stdout) == (3, "ran\n"), done.stderr
    assert ends(archive)[-1][:2] == ("exec", "resume_ignored")
    assert ckptflow("resume", "new", "--name", "out").path.name == "checkpoint-400"
    accept = shlex.split(done.stderr.splitlines()[-1].rpartition("anew: ")[2])
    assert accept[:2] == ["ckptflow", "accept"]
    ckptflow(*accept[1:])
    assert execute("save(50); time.sleep(3); save(60)").returncode == 0


@slow
def test_a_sweep_from_scratch_may_begin_again_in_a_new_folder(archive):
    script = """
save(10, "out/version_0"); save(20, "out/version_0"); await_file("2")
save(10, "out/version_1", size=999); await_file("3"); time.sleep(3)
save(15, "out/version_1"); open("done", "w")
"""
    with subprocess.Popen([*PROGRAM, "exec", "out", "--", *job(script)]) as process:
        for count in (2, 3):
            eventually(lambda n=count: len(stored(archive)) == n or process.poll(), "the uploads")
            Path(str(count)).touch()

    assert (process.returncode, Path("done").exists()) == (0, True)
    assert (ends(archive)[0][1], sorted(stored(archive))) == ("finished", [10, 10, 15, 20])


@slow
def test_a_job_that_its_launcher_restarts_from_nothing(archive):
    script = """
if "CKPTFLOW_STEP" not in os.environ:
    save(100); save(200); save(300); await_file("stored"); save(100, size=999); time.sleep(170)
save(400)
"""
    with subprocess.Popen([*PROGRAM, "exec", "out", "--", *job(script)]) as process:
        eventually(lambda: len(stored(archive)) == 3, "the uploads")
        Path("stored").touch()

    assert (process.returncode, ends(archive)[0][1]) == (3, "resume_ignored")
    assert execute(script).returncode == 0
    assert ckptflow("resume", "new", "--name", "out").path.name == "checkpoint-400"

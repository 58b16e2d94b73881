"""`exec` answers for every process of the job, whatever stands between them."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from ckptflow.sources.processes import Process
from ckptflow.watching.signalling import send_once
from tests.flows.support import alive, eventually
from tests.shortcuts import sample
from tests.watching.support import PROGRAM, job, stored

# The wake-up descriptor gets a byte for each delivery, which a handler in Python may not see.
COUNTS = """
counted, counting = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(counting)
got = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: got.append(number))
print("ready", os.getpid(), flush=True)
while signal.SIGTERM not in got:
    time.sleep(0.02)
    if got == [signal.SIGUSR1]:
        print("warned", got.pop(), flush=True)
time.sleep(1.5)
save(10)
print("got", *os.read(counted, 99), flush=True)
"""
PASSES_IT_ON = """
import subprocess
child = subprocess.Popen(sys.argv[2:], start_new_session=sys.argv[1] == "apart")
signal.signal(signal.SIGTERM, lambda number, frame: child.send_signal(number))
child.wait()
"""
LAUNCHERS = {
    "sh": lambda line: ["sh", "-c", f"{shlex.join(line)}; true"],
    "a trap": lambda line: ["bash", "-c", f"trap : TERM; {shlex.join(line)}; true"],
    "setsid": lambda line: ["sh", "-c", f"env -i setsid {shlex.join(line)} & wait"],
    "passes it on": lambda line: job(PASSES_IT_ON, "together", *line),
    "like torchrun": lambda line: job(PASSES_IT_ON, "apart", *line),
}
DEAF = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("ready", os.getpid(), flush=True)
time.sleep(170)
"""


def pid_of(running):
    running.wait_for("ready")
    return int(running.output.partition("ready ")[2].split()[0])


def to_every_process(running):
    for pid in reversed(running.family()):
        os.kill(pid, signal.SIGTERM)


SENDERS = {
    "exec": lambda running: running.process.terminate(),
    "group": lambda running: os.killpg(running.process.pid, signal.SIGTERM),
    "all": to_every_process,
}
CASES = [f"{to}: {by}" for to in ("exec", "group") for by in LAUNCHERS] + ["all: setsid", "all: sh"]
CASES.remove("group: passes it on")  # that gives it twice, with or without `exec`


@pytest.mark.parametrize("case", sample(CASES, "exec: like torchrun"))
@pytest.mark.slow
def test_the_trainer_gets_term_once_and_its_last_save_is_stored(archive, start, case):
    to, launcher = case.split(": ")
    running = start(*PROGRAM, "exec", "out", "--", *LAUNCHERS[launcher](job(COUNTS)))
    trainer = pid_of(running)

    SENDERS[to](running)
    running.process.wait()

    assert ("got 15\n" in running.output, stored(archive), alive([trainer])) == (True, [10], [])


def test_no_launcher_is_signalled_before_its_child_has_stopped():
    events = []

    class Slow(Process):
        """It takes three looks to get a processor, and to stop."""

        def send(self, number):
            events.append((self.name, number))

        def is_pending(self, number):
            events.append("look")
            return number != signal.SIGSTOP or events.count("look") < 3

        handles = local_pid = lambda self, *_: True

    members = [Slow(2, 0, "launcher", 1, 2, 0), Slow(3, 0, "trainer", 2, 2, 0)]

    send_once(signal.SIGTERM, members, [])

    assert events[:5] == [("trainer", signal.SIGSTOP), *["look"] * 3, ("launcher", signal.SIGTERM)]


@pytest.mark.slow
def test_a_warning_reaches_the_trainer_and_spares_its_shell(start):
    line = ["sh", "-c", f"{shlex.join(job(COUNTS))} | cat; echo after"]
    running = start(*PROGRAM, "exec", "out", "--", *line)
    trainer = pid_of(running)

    running.process.send_signal(signal.SIGUSR1)
    running.wait_for("warned")
    os.kill(trainer, signal.SIGTERM)

    running.wait_for("after")
    assert {"10", "15"} == set(running.output.partition("got ")[2].partition("\n")[0].split())
    running.process.terminate()


def test_what_ignores_term_is_killed_after_the_wait(start):
    running = start(*PROGRAM, "exec", "out", "--wait", "1s", "--", *LAUNCHERS["sh"](job(DEAF)))
    trainer = pid_of(running)

    running.process.terminate()

    assert (running.process.wait(), alive([trainer])) == (143, [])


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_exec(start, send):
    script = f"(setsid {shlex.join(job(DEAF))} &); sleep 170"
    running = start(*PROGRAM, "exec", "out", "--", "sh", "-c", script)
    trainer, family = pid_of(running), running.family()

    send(running.process.pid, signal.SIGKILL)

    assert trainer in family
    eventually(lambda: not alive(family), "all of it to end")


def test_nothing_runs_beside_a_restart(start):
    script = f"""
if [ -e first ]; then kill -0 $(cat first) && echo ALIVE; exit 9; fi
{shlex.join(job(DEAF))} > said & echo $! > first
until [ -s said ]; do sleep 0.1; done
exit 1"""
    flags = ["--restarts", "1", "--wait", "1s"]
    running = start(*PROGRAM, "exec", "out", *flags, "--", "sh", "-c", script)

    assert (running.process.wait(), "ALIVE" in running.output) == (9, False)


@pytest.mark.slow
def test_a_save_from_the_background_is_waited_for_and_other_processes_are_left(archive, start):
    hook = ["sh", "-c", "sleep 170 > /dev/null 2>&1 & echo $! > of-the-hook"]
    Path("ckptflow.toml").write_text(f"on_archived = {hook!r}")
    saver = shlex.join(job("save(10); await_file('of-the-hook'); time.sleep(1); save(20)"))
    line = shlex.join([*PROGRAM, "exec", "out", "--", "sh", "-c", f"{saver} &"])
    running = start("sh", "-c", f"sleep 170 & echo $! > before; exec {line}")

    assert (running.process.wait(), stored(archive)) == (0, [10, 20])
    others = [int(Path(name).read_text()) for name in ("before", "of-the-hook")]
    assert len(alive(others)) == 2
    for pid in others:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rest", "status"), [("time.sleep(170)", 0), ("while time.sleep(0.5) or save(10): pass", 3)]
)
def test_a_job_that_is_cut_off_in_the_background_is_no_success(start, rest, status):
    script = f"{shlex.join(job(rest))} &"
    running = start(*PROGRAM, "exec", "out", "--wait", "12s", "--", "sh", "-c", script)

    assert (running.process.wait(), "Stopping the rest" in running.output) == (status, True)


@pytest.mark.parametrize("own_proc", sample([True, False], False))
@pytest.mark.slow
def test_as_pid_1_it_reaps_orphans_and_passes_signals_on(archive, start, own_proc):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", *["--mount-proc"] * own_proc]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("no process namespace can be made here")
    script = f"(sleep 0.1 &); (sleep 0.2 &); sleep 0.5; {shlex.join(job(COUNTS))}; true"
    running = start(*unshare, *PROGRAM, "exec", "out", "--", "sh", "-c", script)
    running.wait_for("ready")

    eventually(lambda: len(alive(family := running.family())) == len(family), "no zombie")
    os.kill(running.family()[1], signal.SIGTERM)

    assert (running.process.wait(), stored(archive)) == (143, [10])
    assert "got 15\n" in running.output

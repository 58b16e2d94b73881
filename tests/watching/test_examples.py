"""The files in examples/ run as Slurm, systemd and Kubernetes would run and stop them."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from tests.flows.support import alive, eventually
from tests.minio import free_port
from tests.shortcuts import sample
from tests.support import EXAMPLES
from tests.watching.support import path_to_the_command, stored

STOP = 30

# examples/train.py, held at a step until TERM comes, so that no test depends on timing.
# "dies" has saved that step by then. "saves" saves it only then, and exits 0.
TRAIN = f"""
import os, signal, sys
os.environ["NNODES"] = os.environ.get("SLURM_NNODES", "1")
os.environ["NODE_RANK"] = os.environ.get("SLURM_NODEID", "0")
sys.path.insert(0, {str(EXAMPLES)!r})
import train

def save(folder, step, *rest, save=train.save):
    manner = step == {STOP} and os.environ.get("MANNER")
    if manner == "saves":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.write(1, b"held\\n")
        signal.sigwait([signal.SIGTERM])
    save(folder, step, *rest)
    if manner == "dies":
        os.write(1, b"held\\n")
        signal.pause()
    if manner:
        sys.exit(1 if manner == "crashes" else 0)

signal.alarm(300)  # a test that fails may leave it held
train.save = save
train.main()
"""

# As the real one: the tasks are outside its process group, TERM makes it kill them,
# and it exits with their highest status. Each node has a folder for its disk.
SRUN = """
import itertools, os, signal, subprocess, sys
command = list(itertools.dropwhile(lambda word: word.startswith("--"), sys.argv[1:]))
tasks = []
signal.signal(signal.SIGTERM, lambda *_: [os.killpg(task.pid, signal.SIGKILL) for task in tasks])
with open("srun.pid", "w") as file:
    file.write(str(os.getpid()))
for node in range(int(os.environ["SLURM_NNODES"])):
    variables = os.environ | {"SLURM_NODEID": str(node), "SLURM_STEP_ID": "0"}
    tasks.append(subprocess.Popen(command, cwd=f"node{node}", env=variables, process_group=0))
statuses = [task.wait() for task in tasks]
sys.exit(max(128 - status if status < 0 else status for status in statuses))
"""


def send(number, pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def ended(job):
    return job.process.wait(timeout=120)


class System:
    """Starts its example on a machine with an empty disk, and ends it as the system does."""

    nodes = 1
    out = "my output"

    def __init__(self, start, archive):
        self._start, self.archive = start, archive
        self.variables = {"PATH": path_to_the_command(), "CKPTFLOW_ARCHIVE": archive.location}
        self.starts = 0

    def start(self, **variables):
        for node in range(self.nodes):
            shutil.rmtree(f"node{node}", ignore_errors=True)
            Path(f"node{node}").mkdir()
            Path(f"node{node}/train.py").write_text(TRAIN)
        command, own = self.launch()
        self.starts += 1
        host = {"CKPTFLOW_HOST": f"machine{self.starts}"}
        return self._start(*command, **own | self.variables | host | variables)

    def start_and_hold(self, manner, **variables):
        job = self.start(MANNER=manner, **variables)
        eventually(
            lambda: job.output.count("held\n") == self.nodes or job.process.poll() is not None,
            "the trainer",
        )
        assert job.process.poll() is None
        return job

    def assert_goes_on(self, unbroken):
        job = self.start()

        assert ended(job) == 0
        assert not self.starts_again(0)
        assert re.findall(r"starting at step (\d+)", job.output) == [str(STOP)] * self.nodes
        final = Path().glob(f"node*/{self.out}/*-50/model*.safetensors")
        assert [each.read_bytes() for each in final] == [unbroken] * self.nodes
        assert 50 in stored(self.archive)


class Slurm(System):
    script = EXAMPLES / "slurm.sbatch"

    def __init__(self, start, archive):
        super().__init__(start, archive)
        self.options = dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(.*)", self.script.read_text()))
        self.requests = Path("scontrol.log").absolute()
        programs = {
            "srun": f'exec {shlex.join([sys.executable, "-c", SRUN])} "$@"',
            "scontrol": f'echo "$@" >> {shlex.quote(str(self.requests))}',
        }
        Path("bin").mkdir()
        for name, text in programs.items():
            Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
            Path("bin", name).chmod(0o755)
        self.variables["PATH"] = f"{Path('bin').absolute()}:{self.variables['PATH']}"

    def launch(self):
        self.requests.write_text("")
        return ["bash", self.script], {
            "OUT": self.out,
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NAME": self.options["job-name"],
            "SLURM_NNODES": str(self.nodes),
            "SLURM_RESTART_COUNT": str(self.starts),
        }

    def step(self, job):
        batch = (job.process.pid, int(Path("srun.pid").read_text()))
        return [pid for pid in job.family() if pid not in batch]

    def stop(self, job):
        """The warning before the time limit."""
        shell_only, name = re.fullmatch(r"(B:)?(\w+)@\d+", self.options["signal"]).groups()
        for number in (signal.SIGCONT, signal.Signals[f"SIG{name}"]):
            send(number, [job.process.pid] if shell_only else self.step(job))

    def preempt(self, job):
        """The start of GraceTime, whatever --signal says."""
        for number in (signal.SIGCONT, signal.SIGTERM):
            send(number, self.step(job))

    def starts_again(self, status):
        """Neither a time limit nor, before 24.05, an exit within GraceTime requeues a job."""
        return "requeue" in self.options and self.requests.read_text() == "requeue 7\n"


class Systemd(System):
    def __init__(self, start, archive):
        super().__init__(start, archive)
        text = (EXAMPLES / "train.service").read_text().replace("\\\n", " ")
        self.unit = defaultdict(list)
        for key, value in re.findall(r"(?m)^(\w+)=(.*)", text):
            assert "%" not in value.replace("%%", ""), "a specifier"
            self.unit[key] += shlex.split(value.replace("%%", "%"))

    def launch(self):
        variables = dict(each.split("=", 1) for each in self.unit["Environment"])
        program, *words = self.unit["ExecStart"]
        assert str(Path(program).parent) in variables["PATH"].split(":")
        variables["OUT"] = self.out

        def expanded(word):
            if re.fullmatch(r"\$\w+", word):
                return variables[word[1:]].split()
            return [re.sub(r"\$\$|\$\{(\w+)\}", lambda m: variables[m[1]] if m[1] else "$", word)]

        arguments = [each for word in words for each in expanded(word)]
        return ["env", "-C", "node0", Path(program).name, *arguments], variables

    def stop(self, job):
        pids = job.family() if self.unit["KillMode"] == ["control-group"] else [job.process.pid]
        for number in (signal.SIGTERM, signal.SIGCONT):
            send(number, pids)

    def starts_again(self, status):
        """Without a reboot."""
        assert self.unit["Restart"] == ["on-failure"]
        return str(status) not in ["0", *self.unit["RestartPreventExitStatus"]]


class Kubernetes(System):
    def __init__(self, start, archive):
        super().__init__(start, archive)
        self.spec = yaml.safe_load((EXAMPLES / "kubernetes-job.yaml").read_text())["spec"]
        self.pod = self.spec["template"]["spec"]
        (self.container,) = self.pod["containers"]
        self.as_pid_1 = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
        if subprocess.run(["env", *self.as_pid_1, "true"], capture_output=True).returncode:
            self.as_pid_1 = []

    def launch(self):
        variables = {each["name"]: each["value"] for each in self.container["env"]}
        variables["OUT"] = self.out
        words = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables[m[1]] if m[1] else "$", word)
            for word in self.container["command"] + self.container["args"]
        ]
        return ["env", "-C", "node0", *self.as_pid_1, *words], variables

    def stop(self, job):
        send(signal.SIGTERM, [job.family()[1 if self.as_pid_1 else 0]])

    def action(self, status, conditions=()):
        """A pod that exits 0 has succeeded, and meets no rule, even if it was evicted."""
        if status == 0:
            return "Complete"
        for rule in self.spec["podFailurePolicy"]["rules"]:
            if codes := rule.get("onExitCodes"):
                assert codes["containerName"] == self.container["name"]
                matches = (status in codes["values"]) == (codes["operator"] == "In")
            else:
                matches = any(each["type"] in conditions for each in rule["onPodConditions"])
            if matches:
                return rule["action"]
        return "Count"

    def starts_again(self, status):
        return self.action(status) in ("Count", "Ignore")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    subprocess.run([sys.executable, EXAMPLES / "train.py", "--output_dir", out], check=True)
    return (out / "checkpoint-50/model.safetensors").read_bytes()


@pytest.fixture
def slurm(start, folder_archive):
    return Slurm(start, folder_archive)


@pytest.fixture
def systemd(start, folder_archive):
    return Systemd(start, folder_archive)


@pytest.fixture
def kubernetes(start, folder_archive):
    return Kubernetes(start, folder_archive)


@pytest.fixture(params=["slurm", "systemd", "kubernetes"])
def system(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("manner", sample(["saves", "dies"], "saves"))
@pytest.mark.slow
def test_slurm_requeues_the_job_before_its_time_limit(slurm, manner, unbroken):
    slurm.stop(job := slurm.start_and_hold(manner))

    assert slurm.starts_again(ended(job))
    slurm.assert_goes_on(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(("manner", "nodes"), [("saves", 1), ("dies", 1), ("saves", 2)])
def test_slurm_requeues_a_preempted_job(slurm, manner, nodes, unbroken):
    slurm.nodes = nodes
    slurm.preempt(job := slurm.start_and_hold(manner))

    assert slurm.starts_again(ended(job))
    slurm.assert_goes_on(unbroken)


@pytest.mark.slow
def test_a_cancelled_job_stays_cancelled(slurm, unbroken):
    job = slurm.start_and_hold("dies")
    eventually(lambda: STOP in stored(slurm.archive), "the save")
    send(signal.SIGTERM, family := job.family())
    eventually(lambda: not alive(family), "the end of the job")

    assert not slurm.starts_again(ended(job))
    slurm.assert_goes_on(unbroken)


@pytest.mark.slow
def test_slurm_does_not_requeue_for_ever(slurm):
    slurm.stop(job := slurm.start_and_hold("dies", SLURM_RESTART_COUNT="100"))

    assert ended(job) == 143
    assert not slurm.starts_again(143)


@pytest.mark.slow
def test_slurm_does_not_requeue_a_crash(slurm):
    assert ended(slurm.start(MANNER="crashes")) == 1
    assert not slurm.starts_again(1)


@pytest.mark.slow
@pytest.mark.parametrize("manner", ["saves", "dies"])
def test_the_unit_goes_on_after_a_shutdown(systemd, manner, unbroken):
    systemd.stop(job := systemd.start_and_hold(manner))
    ended(job)

    assert "multi-user.target" in systemd.unit["WantedBy"]
    systemd.assert_goes_on(unbroken)


@pytest.mark.slow
def test_a_boot_after_the_end_trains_no_more(systemd):
    assert ended(systemd.start()) == 0
    assert ended(job := systemd.start()) == 0
    assert re.findall(r"train\.py: (.*)", job.output) == ["starting at step 50"]


@pytest.mark.parametrize("manner", sample(["saves", "dies"], "saves"))
@pytest.mark.slow
def test_an_evicted_pod_is_replaced_without_counting(kubernetes, manner, unbroken):
    kubernetes.stop(job := kubernetes.start_and_hold(manner))

    assert kubernetes.action(ended(job), ["DisruptionTarget"]) == "Ignore"
    kubernetes.assert_goes_on(unbroken)


@pytest.mark.slow
def test_a_job_survives_a_machine_that_vanishes(system, unbroken):
    job = system.start_and_hold("dies")
    eventually(lambda: STOP in stored(system.archive), "the save")
    job.kill_all()

    system.assert_goes_on(unbroken)


@pytest.mark.slow
def test_nothing_is_trained_while_the_archive_is_out_of_reach(system):
    nowhere = f"http://127.0.0.1:{free_port()}"
    job = system.start(CKPTFLOW_ARCHIVE="s3://team/llm", AWS_ENDPOINT_URL=nowhere)

    assert ended(job) == 3
    assert "train.py:" not in job.output
    assert system.starts_again(3) == isinstance(system, Kubernetes)


def test_each_system_waits_longer_than_exec(slurm, systemd, kubernetes):
    """Once for the trainer, and once for the uploads."""

    def wait(words):
        return int(words[words.index("--wait") + 1].removesuffix("s"))

    warning = int(slurm.options["signal"].partition("@")[2])
    assert warning > 2 * wait(slurm.script.read_text().split())
    assert int(*systemd.unit["TimeoutStopSec"]) > 2 * wait(systemd.unit["ExecStart"])
    grace = kubernetes.pod["terminationGracePeriodSeconds"]
    assert grace > 2 * wait(kubernetes.container["command"])


def test_the_unit_stops_before_the_network_and_does_not_loop(systemd):
    assert {"network.target", "network-online.target"} <= set(systemd.unit["After"])
    assert systemd.unit["Wants"] == ["network-online.target"]
    assert systemd.unit["KillMode"] == ["mixed"]
    assert [each for each in (0, 1, 2, 3, 137) if systemd.starts_again(each)] == [1, 137]


def test_the_job_counts_crashes_and_ends_at_a_wrong_command(kubernetes):
    assert kubernetes.container["command"][0] == "ckptflow"
    assert kubernetes.pod["restartPolicy"] == "Never"  # podFailurePolicy allows no other
    assert [kubernetes.action(each) for each in (1, 2, 3)] == ["Count", "FailJob", "Count"]
    assert kubernetes.action(2, ["DisruptionTarget"]) == "Ignore"

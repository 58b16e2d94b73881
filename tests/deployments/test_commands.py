"""The commands that start a Prefect server of their own, and what they refuse before that."""

import json
import os
import re
import signal
import subprocess
import threading
import tomllib
from pathlib import Path

import pytest

from ckptflow.config.loading import load_settings
from tests.flows.support import PREFECT, Api, alive, eventually
from tests.support import EXAMPLES, PROGRAM, Archive, Trainer, ckptflow, contents, names


def fails(*arguments, **environment):
    result = subprocess.run(
        [*PROGRAM, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.stdout == ""
    [message] = result.stderr.splitlines()
    return result.returncode, message


def test_init_writes_a_config_that_loads_and_never_overwrites(tmp_path):
    ckptflow("init", "--archive", "s3://team/llm", "--source", 'a "b"\\1/*')

    settings = load_settings()
    assert settings.archive == "s3://team/llm"
    assert settings.sources["runs"].path == f'{tmp_path}/a "b"\\1/*'
    assert "exists" in ckptflow("init", status=2).err
    assert load_settings() == settings


def test_every_line_that_init_comments_out_is_valid():
    ckptflow("init")
    config = Path("ckptflow.toml")
    text = re.sub(r"^# (?=[\w.]+ = )", "", config.read_text(), flags=re.MULTILINE)
    config.write_text(text.replace('every = "10m"\n', ""))
    for name in tomllib.loads(text)["expectations"]:
        Path(name).touch()

    assert load_settings().sources["runs"].expire.keep_best == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "has no [sources.NAME] table"),
        ('[sources.a]\npath = "x"\ncron = "61 * * * *"', "sources.a.cron: '61 * * * *' is not"),
        ('[sources."a/b"]\npath = "x"', "sources.a/b: 'a/b' cannot be a name"),
        ('[sources.a]\npath = "x"\nqueue = "%"', "sources.a.queue: '%' cannot be a name"),
        ('[sources.a]\npath = "x"', "No Prefect server is configured"),
    ],
)
def test_a_mistake_is_reported_with_its_key(table, message):
    Path("ckptflow.toml").write_text(table)

    assert message in ckptflow("deploy", status=2).err


@pytest.mark.slow
def test_bad_input_gives_one_message_and_opens_no_database(tmp_path, s3_location):
    home = {"PREFECT_HOME": str(tmp_path / "home")}

    status, message = fails("run", "nowhere", **home)
    assert (status, "nowhere" in message) == (2, True)
    status, message = fails("run", EXAMPLES, "--archive", "s3://no-such-bucket/a", **home)
    assert (status, "no-such-bucket" in message) == (3, True)
    status, message = fails("run", EXAMPLES, PREFECT_API_URL="http://u:pw@127.0.0.1:9/api", **home)
    assert (status, "server at http://127.0.0.1:9/api does not answer" in message) == (3, True)
    assert not (tmp_path / "home/prefect.db").exists()


@pytest.mark.slow
def test_runs_at_once_on_a_fresh_home_are_quiet_and_leave_no_server(start):
    runs = [start(*PROGRAM, "run", EXAMPLES, "--json") for _ in range(2)]
    families = [eventually(lambda run=run: run.family()[1:], "the server") for run in runs]

    assert [run.process.wait() for run in runs] == [0, 0]
    for run, family in zip(runs, families, strict=True):
        assert len(json.loads(run.output)["checkpoints"]) == 223  # standard error is in it too
        assert alive(family) == []
    assert len(Archive("ckptflow-archive").table("checkpoints")) == 223


@pytest.mark.slow
def test_a_killed_run_takes_its_server_with_it(start):
    Trainer("exp", size=1_000_000).save(10)
    for own in ("flows.py", "tasks.py"):  # a user's modules, which neither process may import
        Path(own).write_text("raise RuntimeError('the wrong module was imported')")
    run = start(*PROGRAM, "run", "exp", "--max-bandwidth", "10kB/s")
    eventually(lambda: Archive("ckptflow-archive").keys("/claims/"), "the upload")
    [_, server] = run.family()

    run.process.kill()

    eventually(lambda: not alive([server]), "the server to end")


class LiveTrainer(threading.Thread):
    """Saves every two seconds, until it hangs."""

    def __init__(self, folder):
        super().__init__(daemon=True)
        self.folder, self.hung, self.step = Path(folder), threading.Event(), 0
        self.folder.mkdir(parents=True)
        self.save()

    def save(self, missing_bytes=0):
        self.step += 10
        staged = Trainer("staging", seed=self.step).save(self.step).path(self.step)
        weights = staged / "model.safetensors"
        os.truncate(weights, weights.stat().st_size - missing_bytes)
        for path in (*staged.iterdir(), staged):
            os.utime(path)
        staged.rename(self.folder / staged.name)

    def run(self):
        while not self.hung.wait(2):
            self.save()


def serve(start):
    server = start(*PROGRAM, "serve", "--port", "0")
    server.wait_for("PREFECT_API_URL=")
    variables = signed_in(server)
    return server, Api(variables["PREFECT_API_URL"], variables["PREFECT_API_AUTH_STRING"])


def signed_in(server):
    """The variables that a shell has after the line that `serve` prints."""
    line = re.search(r"To trigger runs: (.*)", server.output)[1]
    shown = subprocess.check_output(["sh", "-c", f"{line}; env"], text=True)
    return dict(re.findall(r"^(PREFECT_API_\w+)=(.*)", shown, re.MULTILINE))


@pytest.mark.slow
def test_serve_looks_after_a_run_and_speaks_up_once(start, receiver, minio_location, tmp_path):
    archive = Archive(minio_location)
    Path("ckptflow.toml").write_text(f"""
        archive = "{minio_location}"
        webhook = "{receiver.url}"
        settle = "1s"
        [sources.live]
        path = "disk/*"
        every = "2s"
        thresholds.stall_minimum = "8s"
        prune = {{ keep_last = 2 }}
        [sources.manual]
        path = "other"
    """)
    trainer = LiveTrainer("disk/exp")
    server, api = serve(start)
    trainer.start()
    assert "<html" in api.http.get(api.url.removesuffix("api")).text

    def passes(*states):
        return len(api.runs_of("lifecycle/live", *states))

    def await_passes(number, state):
        wanted = passes(state) + number
        eventually(lambda: passes(state) >= wanted, f"{number} more passes")

    try:
        eventually(lambda: archive.table("events", action="pruned"), "a pruned checkpoint")
        assert receiver.kinds == []
    finally:
        trainer.hung.set()
        trainer.join()
    assert receiver.wait_for(1) == ["stalled"]
    saved = names(*range(10, trainer.step + 1, 10))
    assert archive.stored_names() == saved
    assert sorted(os.listdir("disk/exp")) == sorted(saved[-2:])
    trainer.save(missing_bytes=10)
    assert receiver.wait_for(2) == ["stalled", "truncated"]

    # An unmounted disk fails each pass, is reported once, and changes no row.
    rows = archive.table("checkpoints")
    os.rename("disk", "unmounted")
    await_passes(2, "FAILED")
    assert "Is its disk mounted?" in api.runs_of("lifecycle/live", "FAILED")[-1]["state"]["message"]
    assert receiver.wait_for(3) == ["stalled", "truncated", "failure"]
    assert "the deployment lifecycle/live failed" in receiver.messages[2]["text"]
    assert archive.table("checkpoints") == rows
    os.rename("unmounted", "disk")

    Trainer("other").save(10)
    triggers = [
        start(*PREFECT, "deployment", "run", *arguments, **signed_in(server))
        for arguments in (
            ["lifecycle/manual"],
            ["restore/archive", "-p", "run=exp", "-p", f"to={tmp_path}/back"],
        )
    ]
    assert [trigger.process.wait() for trigger in triggers] == [0, 0]
    for name in ("lifecycle/manual", "restore/archive"):
        eventually(lambda name=name: api.runs_of(name, "COMPLETED"), name)
    assert contents("back") == contents("disk/exp", saved[-1])
    assert archive.names(run="other") == names(10)
    assert receiver.kinds == ["stalled", "truncated", "failure"]

    # Killed in a pass, it leaves no server; restarted, it carries on; Ctrl-C ends it in order.
    eventually(lambda: passes("PENDING", "RUNNING"), "a pass in progress")
    family = server.family()
    os.killpg(server.process.pid, signal.SIGKILL)
    eventually(lambda: not alive(family), "the server to end")
    server, api = serve(start)
    await_passes(1, "COMPLETED")
    family = server.family()
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait() == 0
    assert alive(family) == []
    assert [receiver.kinds.count(kind) for kind in ("stalled", "truncated")] == [1, 1]
    assert "very-secret-token" not in server.output

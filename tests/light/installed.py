"""The light install, which `make test-light` builds and names in LIGHT_INSTALL."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.flows.conftest import receiver, start  # noqa: F401
from tests.flows.support import eventually
from tests.support import PROJECT, REAL_RUNS, Archive, contents
from tests.values.test_commands import KINDS, diverged
from tests.watching.saving import save
from tests.watching.support import job, stored

INSTALL = Path(os.environ["LIGHT_INSTALL"])
LIGHT = INSTALL / "bin/ckptflow"


def light(*arguments, status=0):
    done = subprocess.run([LIGHT, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_it_is_small_and_pinned_like_the_rest():
    files = [path for path in INSTALL.rglob("*") if path.is_file() and not path.is_symlink()]
    pins = (PROJECT / "requirements-light.txt").read_text().splitlines()
    pins = {line.partition(";")[0] for line in pins if line and not line.startswith("#")}

    assert sum(path.stat().st_size for path in files) < 450e6
    others = pins - set((PROJECT / "constraints.txt").read_text().split())
    assert [pin.partition("=")[0] for pin in others] == ["pyarrow"]


def test_a_job_survives_and_a_later_pass_validates(minio_location, receiver, start):  # noqa: F811
    archive = Archive(minio_location)
    Path("ckptflow.toml").write_text(f'archive = "{minio_location}"\nwebhook = "{receiver.url}"')

    light("exec", "out", "--name", "exp", "--", *job("save(20)"))
    watcher = start(LIGHT, "watch", "out", "--settle", 0)
    save(10)
    eventually(lambda: stored(archive) == [20, 10], "the upload")
    assert receiver.wait_for(1) == ["step_reset"]
    save(30, missing=5)
    assert receiver.wait_for(2) == ["step_reset", "truncated"]
    shutil.rmtree("out/checkpoint-30")
    watcher.process.terminate()

    assert watcher.process.wait() == 0
    archive.run("out")
    assert ("step_reset", "checkpoint-10") in archive.open_findings()
    assert contents(light("restore", "exp", "--to", "back").stdout.strip()) == contents(
        "out/checkpoint-10"
    )


@pytest.mark.parametrize("command", ["exec", "watch", "archive"])
def test_a_nan_is_announced_once(receiver, start, command):  # noqa: F811
    archive = Archive("ckptflow-archive")
    Path("ckptflow.toml").write_text(f'webhook = "{receiver.url}"')
    save(10, weight=1.0)
    light("archive", "out")

    if command == "exec":
        light("exec", "out", "--", *job("save(20, weight=float('nan')); time.sleep(60)"), status=3)
    elif command == "watch":
        watcher = start(LIGHT, "watch", "out")
        save(20, weight=float("nan"))
        receiver.wait_for(1)
        watcher.process.terminate()
        watcher.process.wait()
    else:
        save(20, weight=float("nan"))
        light("archive", "out")
    assert receiver.kinds == ["bad_values"]
    light("archive", "out")
    archive.run("out")

    assert receiver.kinds == ["bad_values"]
    assert archive.open_findings() == [("bad_values", "checkpoint-20")]


@pytest.mark.parametrize("name", REAL_RUNS)
def test_every_format_is_archived_and_resumed(real_run, name):
    folder = real_run(name)
    latest = Archive("unused")("latest", folder, status=None)

    light("archive", folder)
    shutil.rmtree(folder)

    assert light("resume", folder, status=latest.status).stdout == latest.out


@pytest.mark.parametrize("command", ["run", "check", "status", "query", "report", "serve"])
def test_other_commands_say_what_to_install(command):
    assert "`pip install .`" in light(command, status=2).stderr
    assert "Example:" in light(command, "--help").stdout


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "nemo" not in kind])
def test_a_nan_is_passed_over_in_every_format(kind):
    os.mkdir("archive")
    chosen = light("resume", diverged(kind), "--archive", "archive").stdout
    assert "2" in Path(chosen).name

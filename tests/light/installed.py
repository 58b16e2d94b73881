"""The light install, as `make test-light` has built it: with NumPy 2, and with NumPy 1."""

import json
import os
import shutil
import subprocess
from importlib.metadata import distribution, distributions
from pathlib import Path

import ml_dtypes
import pytest
from packaging.requirements import Requirement

from tests.flows.conftest import receiver, start  # noqa: F401
from tests.flows.support import eventually
from tests.support import LONG_AGO, PROJECT, REAL_RUNS, Archive, backdate, contents
from tests.values import builders as v
from tests.values.test_commands import KINDS, diverged
from tests.watching.saving import save
from tests.watching.support import job, stored

INSTALL, WITH_NUMPY_1 = PROJECT / ".venv-light", PROJECT / ".venv-numpy1"
LIGHT = INSTALL / "bin/ckptflow"
TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


@pytest.fixture(autouse=True)
def _away_from_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def light(*arguments, status=0, install=INSTALL):
    command = [install / "bin/ckptflow", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def packages_in(install):
    found = distributions(path=list(map(str, install.glob("lib/*/site-packages"))))
    return {each.name: each for each in found}


def size_of(packages):
    files = (file.locate() for each in packages for file in each.files)
    return sum(file.stat().st_size for file in files if file.exists())


def full_install():
    """What `pip install .` brings, of all that lies in the tests' own environment."""
    found, waiting = {}, [Requirement(name) for name in ("ckptflow", "pip", "setuptools")]
    while waiting:
        wanted = waiting.pop()
        package = distribution(wanted.name)
        for extra in ("", *wanted.extras):
            if (package.name, extra) not in found:
                found[package.name, extra] = package
                needs = map(Requirement, package.requires or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return [package for (_, extra), package in found.items() if not extra]


def test_it_is_under_half_the_full_one():
    assert size_of(packages_in(INSTALL).values()) < size_of(full_install()) / 2


def test_the_pins_are_all_that_it_needs_and_those_of_the_rest():
    lines = (PROJECT / "requirements-light.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    pins = {f"{p.name}{p.specifier}" for p in pins if not p.marker or p.marker.evaluate()}
    packages = packages_in(INSTALL)
    names = packages.keys() - {"ckptflow", "pip", "setuptools"}

    assert {f"{name}=={packages[name].version}" for name in names} == pins
    others = pins - set((PROJECT / "constraints.txt").read_text().split())
    assert [pin.partition("=")[0] for pin in others] == ["pyarrow"]


@pytest.mark.parametrize(("install", "numpy"), [(INSTALL, "2."), (WITH_NUMPY_1, "1.26.")])
def test_pip_finds_nothing_amiss_and_knows_the_extras(install, numpy):
    subprocess.run([install / "bin/pip", "check"], check=True)
    packages = packages_in(install)
    own, full = (each.metadata for each in (packages["ckptflow"], distribution("ckptflow")))

    assert packages["numpy"].version.startswith(numpy)
    assert set(own.get_all("Provides-Extra")) >= set(full.get_all("Provides-Extra"))


@pytest.mark.parametrize("install", [INSTALL, WITH_NUMPY_1])
def test_it_shows_how_runs_stand(install):
    save(10, weight=1.0), save(20, weight=2.0)
    light("archive", "out", install=install)

    assert light("status", install=install).stdout.splitlines()[1].split()[:3] == [
        "out",
        "ok",
        "20",
    ]
    assert "checkpoint-10" in light("status", "out", install=install).stdout
    metrics = light("status", "--format", "prometheus", install=install).stdout
    assert 'ckptflow_run_level{run="out"} 0' in metrics
    assert "1 tensor changed" in light("diff", "out@10", "out@20", install=install).stdout
    light("rebuild", install=install)
    assert "20" in light("query", "SELECT max(step) FROM checkpoints", install=install).stdout


def test_numpy_1_reads_the_same_values_and_stores_the_same_pieces():
    for name, dtype in TYPES.items():
        for step, first in enumerate([0.5, 400.0, float("nan")], 1):
            weights = v.with_first(v.noise(300, 301, seed=step), first).astype(dtype)
            (file := Path("runs", name, f"model-{step}.safetensors")).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_bytes(v.safetensors_file({"fc.weight": weights}, name))
            backdate(file, LONG_AGO + 600 * step)
    for kind in KINDS:
        diverged(kind, f"runs/{kind}")
    Path("ckptflow.toml").write_text("compress = true")

    def outcome(install):
        archive = Archive(install.name)
        light("archive", "runs", "--archive", archive.location, install=install)
        archive("rebuild")
        pieces = Path(archive.location).rglob("_pieces/*/*")
        return (
            archive("query", "FROM tensors ORDER BY ALL", "--json").json,
            {(row["run"], row["step"]): row["health"] for row in archive.table("checkpoints")},
            {piece.name: piece.read_bytes() for piece in pieces},
        )

    tensors, health, pieces = outcome(WITH_NUMPY_1)

    assert (tensors, health, pieces) == outcome(INSTALL)
    assert pieces and {row["run"] for row in tensors} >= {f"runs/{name}" for name in TYPES}
    assert (health["runs/BF16", 1], health["runs/BF16", 3]) == ("good", "bad")
    restore = ("restore", "runs/BF16", "--step", 1, "--to", "back", "--archive", INSTALL.name)
    back = json.loads(light(*restore, "--json", install=WITH_NUMPY_1).stdout)["path"]
    assert Path(back).read_bytes() == Path("runs/BF16/model-1.safetensors").read_bytes()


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


@pytest.mark.parametrize("command", ["run", "check", "report", "serve"])
def test_other_commands_say_what_to_install(command):
    assert "`pip install .`" in light(command, status=2).stderr
    assert "Example:" in light(command, "--help").stdout


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "nemo" not in kind])
def test_a_nan_is_passed_over_in_every_format(kind):
    os.mkdir("archive")
    chosen = light("resume", diverged(kind), "--archive", "archive").stdout
    assert "2" in Path(chosen).name

"""The package as users get it: from a wheel and from a git URL, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.shortcuts import sample
from tests.support import EXAMPLES, PROJECT, Archive

PACKAGES = ("ckptflow", "flows", "tasks", "expectations", "deployments")
OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a-checkout")
    for name in PACKAGES:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(PROJECT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*identity, "commit", "--no-gpg-sign", "-m", "Test")):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", sample(["wheel", "git"], "git"))
def test_the_main_job_runs_beside_a_users_own_flows_and_tasks(
    checkout, tmp_path, monkeypatch, origin
):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it could name the checkout
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    # The libraries are borrowed. A folder named in a .pth file does not bring the editable install.
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    wanted = f"git+file://{checkout}"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, wanted)
        [wanted] = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", wanted)
    (tmp_path / "flows").mkdir()
    for own in ("flows/__init__.py", "tasks.py"):
        (tmp_path / own).write_text("raise RuntimeError('the wrong module was imported')")

    # Through Prefect once: its temporary server is slow to start.
    options = () if origin == "wheel" else ("--direct",)
    environment = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_API_URL": ""}
    out = run(tmp_path / "env/bin/ckptflow", "run", EXAMPLES, *options, env=environment)

    assert [line.split(":")[0] for line in out.splitlines() if line.startswith("examples")] == [
        *("examples/hf-trainer", "examples/lfs-listing", "examples/tf-state")
    ]
    assert len(Archive(tmp_path / "ckptflow-archive").stored_names()) == 4
    assert str(packages) in run(python, "-c", "import ckptflow.flows as f; print(f.__file__)")
    for name in PACKAGES:
        installed = packages / "ckptflow" / ("" if name == "ckptflow" else name)
        for path in (checkout / name).rglob("*.*"):
            assert (installed / path.relative_to(checkout / name)).exists(), path

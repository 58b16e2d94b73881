"""No server that ckptflow starts takes orders from somebody without its password."""

import json
import os
import re
import sys
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from ckptflow.deployments import password
from ckptflow.errors import CkptflowError
from tests.deployments.test_commands import signed_in
from tests.flows.support import PREFECT, Api, eventually
from tests.support import PROGRAM, Trainer, contents


@pytest.fixture
def home(tmp_path, monkeypatch):
    """As an earlier release may have left it."""
    (home := tmp_path / "prefect").mkdir()
    home.chmod(0o755)
    monkeypatch.setenv("PREFECT_HOME", str(home))
    return home


def status_of(url, secret=None):
    auth = secret and tuple(secret.split(":", 1))
    return httpx.post(f"{url}/flows/filter", auth=auth, trust_env=False, timeout=300).status_code


def may_listen(url, secret):
    try:
        with connect(f"ws{url[4:]}/events/out", subprotocols=["prefect"], proxy=None) as socket:
            socket.send(json.dumps({"type": "auth", "token": secret}))
            return json.loads(socket.recv(60))["type"] == "auth_success"
    except WebSocketException:
        return False


def test_a_password_that_others_can_read_is_refused(tmp_path):
    first = password._read(file := tmp_path / "password")
    assert (password._read(file), os.listdir(tmp_path)) == (first, ["password"])
    file.chmod(0o644)
    with pytest.raises(CkptflowError, match="Remove it"):
        password._read(file)


@pytest.mark.slow
def test_serve_has_a_password_and_says_how_to_sign_in(start, home, receiver, tmp_path):
    Trainer("exp").save(10)
    Path("ckptflow.toml").write_text(
        f'archive = "archive"\nwebhook = "{receiver.url}"\n[sources.runs]\npath = "exp"\n'
    )
    Path("archive").mkdir()
    server = start(*PROGRAM, "serve", "--port", "0")
    server.wait_for("To trigger runs")
    variables = signed_in(server)
    url, secret = variables["PREFECT_API_URL"], variables["PREFECT_API_AUTH_STRING"]

    assert [status_of(url, each) for each in (None, "ckptflow:guess", secret)] == [401, 401, 200]
    assert [may_listen(url, each) for each in (None, "ckptflow:guess", secret)] == [0, 0, 1]
    assert start(*PREFECT, "deployment", "run", "lifecycle/runs", **variables).process.wait() == 0
    api = Api(url, secret)
    eventually(lambda: api.runs_of("lifecycle/runs", "COMPLETED"), "the pass")

    private = [home, home / "ckptflow-password", *home.glob("prefect.db*")]
    assert {path.stat().st_mode & 0o077 for path in private} == {0}
    lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in server.family()]
    assert secret not in "".join([server.output, *lines])
    kinds = ("flow_runs", "task_runs", "deployments", "artifacts", "logs", "automations")
    shown = [api.post(f"/{kind}/filter") for kind in kinds]
    assert "very-secret-token" not in f"{shown}{server.output}{contents('archive')}"


@pytest.mark.slow
def test_the_users_own_password_stays(start, home):
    Path("ckptflow.toml").write_text('archive = "archive"\n[sources.runs]\npath = "exp"\n')
    Path("archive").mkdir()
    (home / "profiles.toml").write_text(
        'active = "own"\n[profiles.own]\nPREFECT_SERVER_API_AUTH_STRING = "me:mine"\n'
    )
    server = start(*PROGRAM, "serve", "--port", "0")
    server.wait_for("To trigger runs")
    url = signed_in(server)["PREFECT_API_URL"]

    assert [status_of(url, each) for each in (None, "me:mine")] == [401, 200]
    assert not (home / "ckptflow-password").exists()


_HOOK = """
import httpx, sys
from prefect import get_client
from ckptflow.flows import job
publish = job.publish
def probing(*arguments, **options):
    url = str(get_client(sync_client=True).api_url).rstrip("/")
    print("stranger:", httpx.post(url + "/flows/filter", trust_env=False).status_code, flush=True)
    return publish(*arguments, **options)
job.publish = probing
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "from ckptflow.cli.main import execute; sys.exit(execute(['run', 'exp']))",
        "from ckptflow.flows.lifecycle import lifecycle; lifecycle('exp')",
    ],
    ids=["run", "python"],
)
def test_a_temporary_server_has_one_too(call, start, home):
    Trainer("exp").save(10)

    process = start(sys.executable, "-c", _HOOK + call)

    assert process.process.wait() == 0
    assert re.findall(r"stranger: (\d+)", process.output) == ["401"]
    assert not home.stat().st_mode & 0o077

"""`run`, `serve`, `deploy` and `doctor` against Prefect Cloud's routes."""

import time
from pathlib import Path

import pytest

from tests.deployments.cloud import Cloud
from tests.flows.conftest import api  # noqa: F401
from tests.flows.support import eventually
from tests.support import PROGRAM, Archive, Trainer, ckptflow, names


@pytest.fixture
def cloud(api, receiver, monkeypatch):  # noqa: F811
    from prefect.settings import temporary_settings

    Path("ckptflow.toml").write_text(f"""
        webhook = "{receiver.url}"
        settle = "0s"
        sources.exp = {{ path = "exp", every = "1h" }}
    """)
    with Cloud(api.url) as cloud:
        cloud.api, variables = api, cloud.environment
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        settings = {
            "api.url": variables["PREFECT_API_URL"],
            "api.key": variables["PREFECT_API_KEY"],
            "cloud.api_url": variables["PREFECT_CLOUD_API_URL"],
        }
        with temporary_settings(settings):
            yield cloud


def test_a_refusal_comes_with_clouds_reason(cloud):
    from prefect.settings import temporary_settings

    for route in ("/work_pools/", "/automations/", "/deployments/"):
        cloud.limits = {route: f"Your plan allows no more {route.strip('/')}."}
        assert cloud.limits[route][:-1] in ckptflow("deploy", status=3).err
    with temporary_settings({"api.key": "wrong"}):
        assert "(Invalid authentication credentials). Check" in ckptflow("doctor", status=3).out


def test_run_deploy_and_serve_need_no_other_routes(cloud, receiver, start):
    trainer = Trainer("exp", clock=time.time() - 7200).save(10, 20, 30, 40)
    assert "takes the credentials" in ckptflow("doctor").out

    ckptflow("run")
    assert receiver.wait_for(1) == ["stalled"]
    assert "lifecycle/exp" in ckptflow("deploy").out
    trainer.save(50)
    server = start(*PROGRAM, "serve")
    server.wait_for("PREFECT_API_URL=")
    eventually(lambda: cloud.api.runs_of("lifecycle/exp", "COMPLETED"), "the first pass")

    assert Archive("ckptflow-archive").stored_names() == names(10, 20, 30, 40, 50)
    assert cloud.not_found == []

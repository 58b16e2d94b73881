"""`run`, `serve`, `deploy` and `doctor` against Prefect Cloud's routes.

test_flows.py collects these, which spares a second Prefect server.
"""

import time
from pathlib import Path

import pytest

from tests.flows.cloud import Cloud
from tests.flows.support import eventually
from tests.support import PROGRAM, Archive, Trainer, ckptflow, names

APART = ("--prefix", "cloud")


@pytest.fixture
def cloud(api, receiver, monkeypatch):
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
        assert cloud.limits[route][:-1] in ckptflow("deploy", *APART, status=3).err
    with temporary_settings({"api.key": "wrong"}):
        assert "(Invalid authentication credentials). Check" in ckptflow("doctor", status=3).out


@pytest.mark.slow
def test_run_deploy_and_serve_need_no_other_routes(cloud, receiver, start, thorough):
    Trainer("exp", clock=time.time() - 7200).save(10, 20, 30, 40)
    assert "takes the credentials" in ckptflow("doctor").out

    ckptflow("run")
    assert receiver.wait_for(1) == ["stalled"]
    assert Archive("ckptflow-archive").stored_names() == names(10, 20, 30, 40)
    assert "lifecycle/cloud-exp" in ckptflow("deploy", *APART).out
    start(*PROGRAM, "serve", *APART).wait_for("PREFECT_API_URL=")
    # Its flow run is the one that `run` made, in a process that takes long to start.
    states = ["COMPLETED"] if thorough else ["PENDING", "RUNNING", "COMPLETED"]
    eventually(lambda: cloud.api.runs_of("lifecycle/cloud-exp", *states), "the first pass")

    # Prefect's engine asks for a default result storage, and does without.
    assert set(cloud.not_found) <= {"/admin/storage"}

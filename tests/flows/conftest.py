"""Prefect is imported only inside fixtures and tests, once its home is a scratch folder."""

import os

import pytest

from ckptflow.deployments.local_server import local_server
from tests.flows.support import Api, Background, Receiver

_SWITCHED_OFF = "PREFECT_SERVER_ANALYTICS_ENABLED"


@pytest.fixture(scope="module", autouse=True)
def _own_prefect_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [n for n in os.environ if n.startswith("PREFECT_") and n != _SWITCHED_OFF]:
            patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect-home")))
        patch.setenv("PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL", "1")
        patch.setenv("PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL", "1")
        patch.setenv("PREFECT_WORKER_QUERY_SECONDS", "1")
        yield


@pytest.fixture(scope="module")
def api(_own_prefect_home):
    """A real server, configured for this process and for those that it starts."""
    with local_server(with_password=False) as server, pytest.MonkeyPatch.context() as patch:
        server.proceed()
        from prefect.settings import temporary_settings

        from ckptflow.tasks.prefect_internals import flush_to_server

        server.wait_until_up()
        patch.setenv("PREFECT_API_URL", server.api_url)
        with temporary_settings({"api.url": server.api_url}):
            yield Api(server.api_url)
            flush_to_server()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
        receiver.shutdown()


@pytest.fixture
def start(tmp_path):
    """Start a command that is killed, with all its children, when the test ends."""
    started = []

    def start(*command, **environment):
        started.append(Background(command, tmp_path / f"process-{len(started)}.log", **environment))
        return started[-1]

    yield start
    for each in started:
        each.kill_all()
        print(each.output[-6000:])  # shown if the test failed

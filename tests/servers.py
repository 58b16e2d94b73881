"""S3 servers on loopback, and fixtures that give a test a fresh place on one."""

import functools
import logging
import os
import shutil
import uuid

import pytest

from tests.minio import Server, find_minio, running_minio
from tests.proxy import Proxy

client_of = functools.cache(Server.client)


def _minio(tmp_path_factory, **options):
    if find_minio() is None:
        pytest.skip("no minio program in $MINIO_BINARY, on the PATH or in .tools/bin")
    folder = tmp_path_factory.mktemp("minio")
    with running_minio(folder, **options) as server:
        yield server
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    yield from _minio(tmp_path_factory)


@pytest.fixture(scope="session")
def tls_server(tmp_path_factory):
    yield from _minio(tmp_path_factory, tls=True)


@pytest.fixture(scope="session")
def moto_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield Server(server.get_host_and_port()[1])
    server.stop()


def fresh_location(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    client_of(server).create_bucket(Bucket=bucket)
    return f"s3://{bucket}/team/archive"


@pytest.fixture
def minio_location(minio_server, monkeypatch):
    return fresh_location(minio_server, monkeypatch)


@pytest.fixture
def tls_location(tls_server, monkeypatch):
    return fresh_location(tls_server, monkeypatch)


@pytest.fixture
def moto_location(moto_server, monkeypatch):
    return fresh_location(moto_server, monkeypatch)


@pytest.fixture(scope="session")
def s3_server(request):
    """MinIO where it is installed, else moto, which checks no signature and no checksum."""
    real = find_minio() or os.environ.get("CI")
    return request.getfixturevalue("minio_server" if real else "moto_server")


@pytest.fixture
def s3_location(s3_server, monkeypatch):
    return fresh_location(s3_server, monkeypatch)


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    if request.param == "folder":
        (tmp_path / "archive").mkdir(exist_ok=True)
        return str(tmp_path / "archive")
    return request.getfixturevalue("s3_location")


@pytest.fixture
def proxy(s3_server, s3_location, monkeypatch):
    """A faulty proxy in front of `s3_location`, which is also `proxy.location`."""
    with Proxy(s3_server.port) as proxy:
        proxy.location = s3_location
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "2")  # shortens the pauses between retries too
        yield proxy

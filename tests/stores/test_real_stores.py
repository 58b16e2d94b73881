"""The contract and the whole cycle on real servers, one at a time. `make test-stores` runs them."""

import shutil
import tempfile
from pathlib import Path

import pytest

from ckptflow.stores.locations import open_store
from tests.servers import fresh_location
from tests.stores import cycle
from tests.stores.real_servers import SERVERS
from tests.stores.test_contract import *  # noqa: F403

pytestmark = pytest.mark.stores


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    folder = Path(tempfile.mkdtemp())  # short enough for the paths of sockets
    try:
        with SERVERS[request.param](folder) as server:
            yield server
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def place(server, monkeypatch, request):
    if request.node.name == "test_a_backslash_is_no_separator[seaweedfs]":
        request.applymarker(pytest.mark.xfail(strict=True, reason="it turns them into slashes"))
    return fresh_location(server, monkeypatch)


def test_the_whole_cycle(place, monkeypatch):
    cycle.configure(place)
    cycle.whole_cycle(monkeypatch)
    cycle.eight_writers()


def test_eight_processes_lose_no_count(place):
    cycle.count_at_once(place, processes=8, turns=10)


def test_doctor_leaves_nothing(place):
    cycle.configure(place, '[s3]\ntags = { kind = "data" }')

    checks = cycle.ckptflow("doctor", "--json").json["checks"]

    assert {row["check"] for row in checks if row["status"] != "ok"} <= {"lifecycle"}
    assert (open_store(place).list(""), unfinished(open_store(place))) == ({}, 0)  # noqa: F405

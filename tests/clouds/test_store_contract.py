"""The contract of stores, on gs:// and az://."""

import pytest

from ckptflow.stores.locations import open_store
from tests.clouds.conftest import BLOCK
from tests.stores import test_contract as contract
from tests.stores.helpers import interrupt
from tests.stores.test_contract import *  # noqa: F403

pytestmark = pytest.mark.slow
LIMITS = {
    "test_awkward_names_survive[gcs]": "it takes no line break",
    "test_a_backslash_is_no_separator[azurite]": "Azure turns them into slashes",
}


@pytest.mark.stores
def test_more_than_a_page_of_keys(store):
    contract.test_more_than_a_page_of_keys(store)


@pytest.fixture
def place(cloud, monkeypatch, request):
    monkeypatch.setattr(contract, "unfinished", lambda store: cloud.unfinished())
    # An upload leaves nothing until its first part is whole.
    monkeypatch.setattr(
        contract, "interrupt", lambda store, item, at: interrupt(store, item, BLOCK)
    )
    monkeypatch.setattr(contract, "LARGE", 3 * BLOCK)
    if reason := LIMITS.get(request.node.name):
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    return cloud.location


@pytest.fixture
def store(place):
    return open_store(place)

"""The contract of sources, on gs:// and az://."""

import pytest

from tests.sources.buckets import FreshSource
from tests.sources.test_contract import *  # noqa: F403

pytestmark = pytest.mark.slow
del test_links_and_pipes_on_a_disk_are_neither_followed_nor_awaited  # noqa: F821


@pytest.fixture
def source(cloud):
    return FreshSource(cloud)

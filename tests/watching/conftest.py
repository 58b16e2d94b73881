import pytest

from tests.flows.conftest import receiver, start  # noqa: F401
from tests.support import Archive


@pytest.fixture(autouse=True)
def archive(tmp_path):
    """The default one, which `exec` and `watch` have to find."""
    return Archive(tmp_path / "ckptflow-archive")

import pytest


@pytest.fixture(autouse=True)
def _short_wait_for_other_hosts(monkeypatch):
    """Most tests resume one host after the other, so the first would wait in vain."""
    monkeypatch.setenv("CKPTFLOW_TIMERS__LEASE", "0.4s")

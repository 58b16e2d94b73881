import contextlib
import functools
import os
import time
from typing import NamedTuple

import pytest

from tests.flows.conftest import start  # noqa: F401
from tests.flows.support import Background
from tests.trainers.gauntlet import ALL_STEPS, Job, status_of


class Unbroken(NamedTuple):
    weights: str
    seconds: float


@pytest.fixture(autouse=True)
def _default_timers(monkeypatch):
    """Other tests shorten them, but docs/launching.md speaks of the defaults."""
    for name in [name for name in os.environ if name.startswith("CKPTFLOW_TIMERS__")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Gives a trainer's run without faults and without ckptflow."""

    @functools.cache
    def run(trainer):
        with contextlib.chdir(tmp_path_factory.mktemp("unbroken")):
            job = Job(trainer, lambda *line, **variables: Background(line, "log", **variables))
            began, running = time.monotonic(), job.start_alone()
            try:
                assert status_of(running) == 0, running.output
            finally:
                running.kill_all()
            assert job.starts == [ALL_STEPS]
            return Unbroken(job.weights, time.monotonic() - began)

    return run

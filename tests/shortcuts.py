"""What keeps `make test` quick, and the option `--slow`, which leaves nothing out."""

import gc
from itertools import groupby

import pytest

SHORT_TIMERS = {
    "quiet": 0.7,
    "writer": 0.3,
    "review": 0.2,
    "retry": 0.3,
    "longest_retry": 0.3,
    "alarm": 1,
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add the slow tests; shorten nothing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        slow = {item for item in items if item.get_closest_marker("slow")}
        slow.update(_repeats([item for item in items if item not in slow]))
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


def _repeats(items):
    """The cases that the marker `quick_cases` leaves out. Those that stay are evenly spread."""
    for _, group in groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(group)
        if marker := cases[0].get_closest_marker("quick_cases"):
            (count,) = marker.args
            kept = {(number + 1) * len(cases) // count - 1 for number in range(count)}
            yield from (case for index, case in enumerate(cases) if index not in kept)


def sample(cases, *quick):
    """Parameters of which all but `quick` are slow."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


# For a test with `archive` or `location` whose S3 case mostly repeats the folder's.
s3_is_slow = pytest.mark.parametrize("location", sample(["folder", "s3"], "folder"), indirect=True)


@pytest.fixture(scope="session")
def thorough(pytestconfig):
    """Whether a sweep takes all its cases, rather than a fixed sample."""
    return pytestconfig.getoption("slow")


@pytest.fixture(scope="session", autouse=True)
def _frozen_imports():
    import ckptflow.expectations.runner  # noqa: F401  once, not in each forked child

    gc.freeze()  # or each full collection would walk, and each fork copy, all that was imported


@pytest.fixture(scope="session", autouse=True)
def _short_timers(thorough):
    with pytest.MonkeyPatch.context() as patch:
        for name, seconds in {} if thorough else SHORT_TIMERS.items():
            patch.setenv(f"CKPTFLOW_TIMERS__{name.upper()}", f"{seconds}s")
        yield


@pytest.fixture
def default_timers(monkeypatch):
    for name in SHORT_TIMERS:
        monkeypatch.delenv(f"CKPTFLOW_TIMERS__{name.upper()}", raising=False)

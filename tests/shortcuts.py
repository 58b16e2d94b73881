"""What keeps `make test` quick, and the option `--slow`, which leaves nothing out."""

import gc
from itertools import groupby

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add the slow tests; take no shortcuts")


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


@pytest.fixture(scope="session")
def thorough(pytestconfig):
    """Whether a sweep takes all its cases, rather than a fixed sample."""
    return pytestconfig.getoption("slow")


def _once_for_each_input(validate, default_suite):
    """Great Expectations is most of a small pass's time, and many tests make the same saves.

    An expectation of the default suite sees only its own columns, so they decide its result.
    """
    known = {}

    def remembering(context, frame, expectations, data_docs):
        if data_docs or tuple(map(type, expectations)) != default_suite:
            return validate(context, frame, expectations, data_docs)
        columns = frame.to_dict("list")
        inputs = {
            repr((type(each), vars(each), [columns[name] for name in each.column_list])): each
            for each in expectations
        }
        if new := {key: each for key, each in inputs.items() if key not in known}:
            known.update(zip(new, validate(context, frame, [*new.values()], None), strict=True))
        return [known[key] for key in inputs]

    return remembering


@pytest.fixture(scope="session", autouse=True)
def _shortcuts(thorough):
    from ckptflow.expectations import runner, suite

    gc.freeze()  # or each full collection would walk, and each fork copy, all that was imported
    with pytest.MonkeyPatch.context() as patch:
        if not thorough:
            remembering = _once_for_each_input(runner._validate, suite.DEFAULT_SUITE)
            patch.setattr(runner, "_validate", remembering)
            patch.setenv("CKPTFLOW_TIMERS__WRITER", "0.3s")
        yield

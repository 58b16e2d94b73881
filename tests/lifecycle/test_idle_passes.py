"""What a pass asks of the store when nothing has changed."""


import pytest

from tests.idle_runs import KINDS, make_runs
from tests.support import ckptflow

FIXED = 8


def requests_of(proxy, command):
    proxy.requests.clear()
    result = command()
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}
    return len(proxy.requests), result


@pytest.mark.parametrize("runs", [1, len(KINDS), pytest.param(20, marks=pytest.mark.slow)])
def test_an_idle_pass_writes_nothing_and_asks_twice_a_run(proxy, tmp_path, runs):
    tree = make_runs(tmp_path, proxy.location, runs)
    first = ckptflow("run", "--direct", status=None)

    asked, idle = requests_of(proxy, lambda: ckptflow("run", "--direct", status=first.status))
    assert asked <= 2 * runs + FIXED
    assert "rank_lag" in idle.out
    asked, exit_hook = requests_of(proxy, lambda: ckptflow("archive", tree, status=3))
    assert asked <= 2 * runs + FIXED
    assert "rank 1 has not made the newest save" in exit_hook.err

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from ckptflow.errors import LockError
from ckptflow.stores import holder
from ckptflow.stores.buckets import lease, ticket
from ckptflow.stores.locations import open_store
from ckptflow.stores.s3 import scratch
from ckptflow.stores.s3.conditions import Conditions
from ckptflow.stores.traits import Proof
from tests.shortcuts import sample
from tests.stores import cycle

HOLD = """
import sys
from ckptflow.stores.locations import open_store
with open_store(sys.argv[1]).lock("run", 30):
    print("held", flush=True)
    sys.stdin.read()
"""
COUNT = """
import sys
from ckptflow.stores.locations import open_store
store = open_store(sys.argv[1])
print("ready", flush=True)
sys.stdin.read()
for _ in range(8):
    with store.lock("run", 60) as lock:
        seen = int(store.get("count") or 0)
        lock.check()
        store.put("count", b"%d" % (seen + 1))
"""


def start(script, location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script, location], **pipes)


@contextmanager
def held_by_another_process(location):
    with start(HOLD, location) as process:
        assert process.stdout.readline() == b"held\n"
        yield process


def claim(seconds=60, **changes):
    """A lease of a process that does not exist here."""
    owner = holder.this_process()._replace(**{"pid": 2**22 + 1, **changes})
    return json.dumps({"token": "theirs", "holder": owner, "seconds": seconds}).encode()


def test_a_killed_holder_is_succeeded_at_once(location):
    store = open_store(location)
    with held_by_another_process(location) as process:
        with pytest.raises(LockError, match="is held by"), store.lock("run", 0.1):
            pass
        process.kill()  # and not yet waited for
        with store.lock("run", 10) as lock:
            lock.check()


def test_processes_take_turns(location):
    processes = [start(COUNT, location) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 3
    assert open_store(location).get("count") == b"24"


@pytest.mark.parametrize(
    "theirs",
    [claim(host="elsewhere"), claim(pid_space="a container"), claim(pid_space=None), b"garbage"],
    ids=["other host", "same host name", "unknown", "unreadable"],
)
def test_a_holder_that_cannot_be_seen_keeps_the_lease(s3_location, theirs):
    store = open_store(s3_location)
    store.put("locks/run", theirs)
    with pytest.raises(LockError, match="is held by"), store.lock("run", 0.1):
        pass
    assert store.get("locks/run") == theirs


@pytest.mark.skipif(sys.platform != "linux", reason="start times come from /proc")
def test_a_reused_pid_is_not_the_holder():
    me = holder.this_process()
    assert not holder.is_dead(me)
    assert holder.is_dead(me._replace(started="1"))


def test_a_lease_that_is_not_renewed_runs_out(s3_location):
    store = open_store(s3_location)
    store.put("locks/run", claim(0.3, host="elsewhere"))
    with store.lock("run", 10) as lock:
        lock.check()


def test_a_lease_long_dead_by_the_stores_clock_needs_no_waiting(s3_location, monkeypatch):
    store = open_store(s3_location)
    store.put("locks/run", claim(host="elsewhere"))
    fetch = store.fetch

    def much_later(key):
        found, body = fetch(key)
        return found._replace(age=found.age + 3600), body

    monkeypatch.setattr(store, "fetch", much_later)
    with store.lock("run", 0) as lock:
        lock.check()


def test_a_holder_renews_unasked_and_leaves_a_successor_alone(s3_location, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.0)
    store = open_store(s3_location)
    with store.lock("run", 1) as lock:
        first, deadline = store.get("locks/run"), time.monotonic() + 20
        while store.get("locks/run") == first:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        store.put("locks/run", claim(host="elsewhere"))
        with pytest.raises(LockError, match="was lost"):
            lock.check()
    assert store.get("locks/run") == claim(host="elsewhere")


@pytest.mark.parametrize("skip", range(6))  # four of the trial, then the lease's own
@pytest.mark.parametrize("kind", ["lost_reply", "flip_up"])
def test_a_lease_outlasts_a_fault_in_any_of_its_writes(proxy, proxied, kind, skip):
    fault = proxy.inject(kind, match="locks/", method="PUT", skip=skip)
    for _ in range(2):
        with proxied.lock("run", 0) as lock:
            lock.check()
            assert lock.exclusive
        assert proxied.get("locks/run") == b""
    assert (fault.hits, proxied.traits.conditions()) == (1, Conditions.HONOURED)


@pytest.mark.slow
def test_a_lease_that_cannot_be_seen_does_not_count(proxy, proxied):
    with proxied.lock("run", 0) as lock:
        proxy.inject("503", None)
        with pytest.raises(LockError, match="could not be kept"):
            lock.check()
    proxy.heal()
    with proxied.lock("run", 0) as lock:  # what this process could not release
        lock.check()


TICKET = "locks/.tickets/run/theirs"


@pytest.fixture
def unconditional(proxy, proxied):
    proxy.inject("ignore_conditions", None)
    return proxied


@pytest.mark.parametrize(
    "kind", sample(["ignore_conditions", "refuse_conditions"], "ignore_conditions")
)
def test_tickets_keep_processes_apart_where_conditions_do_not(proxy, proxied, kind):
    proxy.inject(kind, None)

    cycle.count_at_once(proxy.location, processes=4, turns=2)

    assert proxied.list("locks/") == {}


def test_without_conditions_a_live_holder_is_awaited_and_a_dead_one_is_not(unconditional):
    unconditional.put(TICKET, claim(host="elsewhere"))
    with pytest.raises(LockError, match="on elsewhere"), unconditional.lock("run", 0.1):
        pass
    assert list(unconditional.list("locks/")) == [TICKET]

    for over in (claim(), claim(0.3, host="elsewhere")):
        unconditional.put(TICKET, over)
        with unconditional.lock("run", 10) as lock:
            lock.check()
        assert unconditional.list("locks/") == {}


def test_a_rival_that_came_while_a_ticket_was_on_its_way_wins(proxy, unconditional):
    gate = proxy.hold(method="PUT", match="tickets")

    def take():
        with unconditional.lock("run", 0):
            pass

    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(take)
        assert gate.reached.wait(60)
        unconditional.put(TICKET, claim(host="elsewhere"))
        gate.opened.set()
        assert isinstance(late.exception(), LockError)
    assert list(unconditional.list("locks/")) == [TICKET]


def test_a_ticket_is_renewed_in_time_or_never(unconditional, monkeypatch):
    with unconditional.lock("run", 0) as lock:
        [key] = unconditional.list("locks/.tickets/")
        first, uptime = unconditional.get(key), ticket.uptime
        monkeypatch.setattr(ticket, "uptime", lambda: uptime() + 20)
        lock.check()
        assert unconditional.get(key) != first
        monkeypatch.setattr(ticket, "uptime", lambda: uptime() + 80)
        with pytest.raises(LockError, match="was lost"):
            lock.check()


def test_a_store_that_lists_late_gives_no_exclusive_lock(unconditional, monkeypatch):
    monkeypatch.setattr(unconditional, "list", lambda prefix: {})
    with unconditional.lock("run", 0) as lock:
        assert not lock.exclusive
    assert ["lists new objects late" in text for text in unconditional.traits.warnings()] == [True]


def test_only_old_leftovers_of_trials_are_cleared_away(minio_location, monkeypatch):
    open_store(minio_location).put("locks/.probe-left", b"")
    for limit, left in ((3600, ["locks/.probe-left"]), (-10, [])):
        monkeypatch.setattr(scratch, "_ABANDONED", limit)
        store = open_store(minio_location)
        assert store.traits.proof() is Proof.CRC32
        assert list(store.list("")) == left

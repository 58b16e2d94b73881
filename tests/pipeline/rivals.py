"""A second ckptflow process, which a test can stop at any request."""

import json
import os
import signal
import socket
import sys
import time
import uuid
from pathlib import Path

from ckptflow.cli.main import execute
from tests.support import Result


class Rival:
    """Forked, to start at once. With `host`, no other process can tell whether it lives."""

    def __init__(self, archive, *arguments, host=None, prepare=lambda: None):
        self._out, self._err = (Path(f"rival-{uuid.uuid4().hex}") for _ in range(2))
        self._err.touch()
        self.pid = os.fork()
        if self.pid:
            return
        status = 99
        try:
            signal.alarm(120)
            sys.stdout, sys.stderr = (open(p, "w", buffering=1) for p in (self._out, self._err))  # noqa: SIM115
            if host:
                socket.gethostname = lambda: host
            prepare()
            status = execute([*map(str, arguments), "--archive", archive.location])
        finally:
            os._exit(status)

    def result(self):
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return Result(status, self._out.read_text(), self._err.read_text())

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)

    def says(self, text):
        eventually(lambda: text in self._err.read_text())
        return self._err.read_text()


def stopped_at(proxy, archive, method, match, *arguments, skip=0, times=1, **options):
    """A rival whose request is kept back, and the gate that does it."""
    gate = proxy.hold(times, method=method, match=match, skip=skip)
    rival = Rival(archive, *arguments, **options)
    assert gate.reached.wait(60), rival.result()
    return rival, gate


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def end_leases(archive):
    """As when their time has run out."""
    for key in archive.store.list("locks/"):
        archive.store.put(key, b"")


def manifests(archive):
    """The names of what is archived, whether or not it is cataloged."""
    records = map(archive.store.get, archive.keys("/manifests/"))
    return sorted(json.loads(record)["name"] for record in records)

"""Runs a command in a child process that dies without any clean-up."""

import itertools
import os
import signal
import time
import traceback

from ckptflow.stores.buckets.store import BucketStore
from ckptflow.stores.folder.store import FolderStore

_WRITES = [
    *itertools.product(
        (FolderStore, BucketStore), ("put", "delete", "abort_uploads", "writer", "flush", "lock")
    ),
    *((os, name) for name in ("rename", "replace", "unlink", "rmdir")),
]


def _die_at(number):
    counter = itertools.count()

    def deadly(function):
        def wrapper(*arguments, **options):
            if next(counter) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return wrapper

    for owner, name in _WRITES:
        setattr(owner, name, deadly(getattr(owner, name)))


def start(command, *, die_at=None):
    """Forking spares each child the seconds that importing Great Expectations takes."""
    import ckptflow.expectations.runner  # noqa: F401

    if pid := os.fork():
        return pid
    try:
        signal.alarm(120)
        if die_at is not None:
            _die_at(die_at)
        command()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def was_killed(pid):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def kill_after(command, seconds):
    pid = start(command)
    time.sleep(seconds)
    os.kill(pid, signal.SIGKILL)
    return was_killed(pid)

"""Runs command lines: in this process, or in a child that is killed or paused at a write."""

import contextlib
import functools
import importlib
import io
import itertools
import json
import os
import signal
import sys
import threading
import traceback
from typing import NamedTuple
from unittest import mock

_TIME_LIMIT = 90  # seconds
# As this code and the last release have them.
_STORES = {"folder": "FolderStore", "buckets": "BucketStore", "s3": "S3Store"}
_STORE_WRITES = ("put", "delete", "abort_uploads", "writer")
_FILE_WRITES = ("rename", "replace", "unlink", "rmdir")


class Result(NamedTuple):
    status: int | str  # or "killed", "paused", "crashed"
    out: str = ""
    err: str = ""


class Trap(NamedTuple):
    signal: int  # SIGKILL or SIGSTOP
    at: int  # the number of writes that go through
    below: str = ""  # only writes of keys that hold this text count

    def __str__(self):
        return f"at write {self.at}" + (f" in {self.below}" if self.below else "")


class _Hung(BaseException):
    pass


def use_code_in(folder):
    """Call it before anything else here."""
    assert "ckptflow" not in sys.modules
    sys.path.insert(0, str(folder))


def _module(name):
    with contextlib.suppress(ModuleNotFoundError):
        return importlib.import_module(name)
    return None


@functools.cache
def load():
    """Import what takes seconds, once for all workers and children. Returns the code's place."""
    _store_classes()
    importlib.import_module("boto3")
    importlib.import_module("ckptflow.expectations.runner")
    return os.path.dirname(sys.modules["ckptflow"].__path__[0])


@functools.cache
def _store_classes():
    modules = {name: _module(f"ckptflow.stores.{place}.store") for place, name in _STORES.items()}
    return [getattr(module, name) for name, module in modules.items() if module]


@functools.cache
def offers(command, flag):
    return flag in run([command, "--help"], {"COLUMNS": "200"}).out


def short_waits():
    """No trainer here writes while a command runs, so watching for one only costs time."""
    return mock.patch.dict(os.environ, CKPTFLOW_TIMERS__WRITER="10ms")


def run(words, environment):
    from ckptflow.cli.main import execute

    def give_up(*_):
        raise _Hung(f"no end after {_TIME_LIMIT} s")

    out, err = io.StringIO(), io.StringIO()
    handler = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_TIME_LIMIT)
    try:
        with (
            mock.patch.dict(os.environ, environment),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            status = execute(words)
    except (Exception, _Hung):
        return Result("crashed", out.getvalue(), traceback.format_exc())
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
    return Result(status, out.getvalue(), err.getvalue())


class Child:
    """A command that sends itself a signal just before a write."""

    def __init__(self, words, environment, trap, notes):
        self._notes = notes
        self._pid = os.fork()
        if not self._pid:
            try:
                self._set(trap)
                notes.write_text(json.dumps(run(words, environment)))
            finally:
                os._exit(0)

    def _set(self, trap):
        counter, locks, deadly = itertools.count(), [], trap.signal == signal.SIGKILL

        def tripping(function):
            def wrapper(*arguments, **options):
                if trap.below in str(arguments[1:2]) and next(counter) == trap.at:
                    self._notes.write_text(json.dumps([function.__name__, bool(locks)]))
                    signal.alarm(0)
                    signal.pthread_kill(threading.get_ident(), trap.signal)
                return function(*arguments, **options)

            return wrapper

        def counting(function):
            @contextlib.contextmanager
            def lock(*arguments, **options):
                with function(*arguments, **options) as held:
                    locks.append(held)
                    try:
                        yield held
                    finally:
                        locks.remove(held)

            return lock

        for store in _store_classes():
            store.lock = tripping(counting(store.lock))
            for name in (*_STORE_WRITES, *["flush"] * deadly):
                setattr(store, name, tripping(getattr(store, name)))
        for name in _FILE_WRITES if deadly else ():
            setattr(os, name, tripping(getattr(os, name)))

    def wait(self):
        status = os.waitpid(self._pid, os.WUNTRACED)[1]
        if not os.WIFSTOPPED(status):
            self._pid = None
        if os.WIFEXITED(status):
            return Result(*json.loads(self._notes.read_text()))
        if self._pid is None and os.WTERMSIG(status) != signal.SIGKILL:
            return Result("crashed", err=f"signal {os.WTERMSIG(status)}")
        write, self.holds_a_lock = json.loads(self._notes.read_text())
        return Result("paused" if self._pid else "killed", err=f"before {write}")

    def go_on(self):
        os.kill(self._pid, signal.SIGCONT)
        return self.wait()

    def close(self):
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

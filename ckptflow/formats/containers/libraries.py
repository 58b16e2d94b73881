"""Asks h5py and tensorstore, which run in a process of their own.

A damaged file can crash libhdf5 or send it into a loop, and tensorstore's threads do not survive
a fork. That process is never told a path: it asks this one for the bytes of the one file.
"""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Generator
from typing import IO, Any

from ckptflow.formats.common.damage import DamageError
from ckptflow.formats.containers.slices import read_from

_PROGRAM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libraries_main.py")
_ENVIRONMENT = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"}  # "::" is no plugins
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGPROF)


class LibraryError(Exception):
    """The cause is not in the file."""


class _Process:
    """It ends when its pipe is closed."""

    def __init__(self) -> None:
        from multiprocessing import Pipe
        from subprocess import DEVNULL, Popen

        self.pipe, theirs = Pipe()
        with theirs:
            self.child = Popen(
                [sys.executable, "-P", _PROGRAM],
                stdin=theirs.fileno(),
                stdout=DEVNULL,
                stderr=DEVNULL,
                env=os.environ | _ENVIRONMENT,
                cwd="/",
                start_new_session=True,  # signals to the job are not for it
            )

    def end(self) -> int:
        self.pipe.close()
        self.child.kill()
        return self.child.wait()


class _Libraries:
    """One process serves every request in turn, since starting it takes longer than most."""

    def __init__(self) -> None:
        self._process: _Process | None = None
        self._turn = threading.Lock()

    def ask(self, file: IO[bytes], size: int, *request: object) -> Generator[Any]:
        """The answers of a function of libraries_main.py. Take them all, or close the generator."""
        from msgspec.msgpack import decode, encode

        with self._turn:
            if self._process is None or self._process.child.poll() is not None:
                self.end()
                try:
                    self._process = _Process()
                except OSError as error:
                    raise LibraryError(f"no process could be started: {error}") from None
            process, kind = self._process, None
            answer: bytes | None = encode((size, *request))
            try:
                while True:
                    try:
                        if answer is not None:
                            process.pipe.send_bytes(answer)
                        kind, content = decode(process.pipe.recv_bytes())
                    except (EOFError, OSError):
                        if -process.end() in _CRASHES:
                            raise DamageError("unreadable", "its library gave up on it") from None
                        raise LibraryError("the process that was reading it has ended") from None
                    if kind == "end":
                        return
                    if kind == "refused":
                        raise DamageError("unreadable", content)
                    if kind == "failed":
                        raise LibraryError(content)
                    answer = read_from(file, *content) if kind == "read" else None
                    if kind == "item":
                        yield content
            finally:
                if kind not in ("end", "refused", "failed"):
                    self.end()

    def end(self) -> None:
        if process := self._process:
            self._process = None
            process.end()

    def after_fork(self) -> None:
        if self._process:
            self._process.pipe.close()
            self._process.child.poll()  # shows it that the process is no child of this one
        self._process, self._turn = None, threading.Lock()


_LIBRARIES = _Libraries()
ask = _LIBRARIES.ask
atexit.register(_LIBRARIES.end)
os.register_at_fork(after_in_child=_LIBRARIES.after_fork)

"""Processes that pack and send pieces, or fetch and unpack them, beyond what one interpreter can.

A worker only spares this process work. Whatever fails there is done again here, which then
reports it. It is a new interpreter, since a fork would inherit the locks of other threads.
"""

import os
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from ckptflow.errors import CkptflowError
from ckptflow.stores.base import Store
from ckptflow.transfer.cores import FEWEST, usable_cores
from ckptflow.transfer.objects import Buffer
from ckptflow.transfer.pacing import Pace

T = TypeVar("T")

WORTHWHILE = 1 << 30  # bytes. A worker takes most of a second to start.
_JOBS_EACH = 4
_SIZES = struct.Struct("QQ")


class Workers:
    def __init__(self) -> None:
        self.lines: SimpleQueue[socket.socket] = SimpleQueue()  # the idle ones, one for each job

    def call(
        self, work: Callable[..., tuple[T, Buffer]], data: Buffer, *arguments: object
    ) -> tuple[T, memoryview] | None:
        """`work` is given a store, the data and the arguments. None if it is left to the caller."""
        try:
            line = self.lines.get_nowait()
        except Empty:
            return None
        with suppress(OSError, EOFError):
            _send(line, (work, arguments), data)
            answer: tuple[T, memoryview] = _receive(line)
            self.lines.put(line)  # not one that has failed, or each piece would wait twice
            return answer
        return None


@contextmanager
def started(store: Store, pace: Pace, size: int) -> Iterator[Workers]:
    """For a transfer with this many bytes in pieces. Most need none."""
    workers, processes, lines = Workers(), [], list[socket.socket]()
    jobs = min(pace.jobs, usable_cores())  # on few cores, workers only add to the work
    is_needed = jobs > FEWEST and size >= WORTHWHILE and not pace.is_limited
    try:
        with suppress(OSError):  # at a limit on processes or files, fewer will do
            for _ in range(jobs // _JOBS_EACH if is_needed else 0):
                ours, theirs = zip(*(socket.socketpair() for _ in range(_JOBS_EACH)), strict=True)
                lines += ours
                processes.append(process := _start(theirs))
                assert process.stdin
                process.stdin.write(pickle.dumps((store.open_again, store.traits.exchange())))
                for line in ours:
                    workers.lines.put(line)
        yield workers
    finally:
        for process in processes:
            with process:
                process.kill()
        for line in lines:
            line.close()


def _start(lines: tuple[socket.socket, ...]) -> "subprocess.Popen[bytes]":
    descriptors = [line.fileno() for line in lines]
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # the job's signals are not meant for it
        )
    finally:
        for line in lines:
            line.close()


def _send(line: socket.socket, value: object, data: Buffer) -> None:
    pickled = pickle.dumps(value)
    line.sendall(_SIZES.pack(len(pickled), len(data)) + pickled)
    if data:
        line.sendall(data)


def _receive(line: socket.socket) -> tuple[Any, memoryview]:
    from ckptflow.transfer.buffers import new_buffer  # it needs numpy

    def exactly(size: int) -> memoryview:
        data = rest = new_buffer(size)
        while rest:  # one call, unless a signal cuts it short
            if not (count := line.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return data

    pickled, data = map(exactly, _SIZES.unpack(exactly(_SIZES.size)))
    return pickle.loads(pickled), data


def _serve(store: Store, line: socket.socket) -> None:
    with line, suppress(CkptflowError):
        while True:
            (work, arguments), data = _receive(line)
            _send(line, *work(store, data, *arguments))


def _main() -> None:
    open_again, traits = pickle.load(sys.stdin.buffer)
    (store := open_again()).traits.exchange(traits)
    for descriptor in map(int, sys.argv[1:]):
        Thread(target=_serve, args=[store, socket.socket(fileno=descriptor)]).start()
    sys.stdin.buffer.read()  # it ends with the parent, however that dies
    os._exit(0)


if __name__ == "__main__":
    _main()

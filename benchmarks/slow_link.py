"""A relay on loopback whose connections share one rate towards the server."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

_BURST = 0.01  # seconds of an idle link that can be made up for


@contextmanager
def slow_link(endpoint: str, rate: float) -> Iterator[str]:
    server, turn, free_at = ("127.0.0.1", urlsplit(endpoint).port), threading.Lock(), 0.0

    def pace(size: int) -> None:
        nonlocal free_at
        with turn:
            now = time.monotonic()
            free_at = max(free_at, now - _BURST) + size / rate
            wait = free_at - now
        time.sleep(max(0, wait))

    def serve(client: socket.socket) -> None:
        with client, socket.create_connection(server) as upstream:
            for each in (client, upstream):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = _in_thread(_relay, upstream, client, lambda size: None)
            _relay(client, upstream, pace)
            replies.join()

    def accept() -> None:
        with suppress(OSError):
            while True:
                _in_thread(serve, listener.accept()[0])

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        _in_thread(accept)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def _relay(source: socket.socket, target: socket.socket, pace: Callable[[int], None]) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 18):
            pace(len(data))
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _in_thread(function: Callable, *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread

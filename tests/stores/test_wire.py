"""Replies in every framing, and broken ones, from a server that says what it is told to."""

import os
import socket
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPException

import pytest
from botocore.exceptions import ParamValidationError, SSLError

from ckptflow.stores.locations import open_store
from ckptflow.stores.s3.wire import Wire

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@contextmanager
def serving(*connections):
    """Each connection gives its replies and hangs up. Yields a wire, and a count of hang-ups."""
    ended = threading.Semaphore(0)

    def serve():
        for replies in connections:
            with suppress(OSError), listener.accept()[0] as peer:
                for reply in replies:
                    peer.recv(1000)
                    peer.sendall(reply)
            ended.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield Wire(f"http://127.0.0.1:{listener.getsockname()[1]}", 5, None), ended


def ask(wire, method="GET", body=None, size=None):
    response = wire.send(method, "/key", {}, body)
    try:
        return response.status, response.read(size)
    finally:
        response.close()
        response.release_conn()


@pytest.mark.parametrize(
    "reply",
    [
        SIZED,
        b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED,
        CHUNKED + b"2;note\r\nhe\r\n3\r\nllo\r\n0\r\nTrailer: x\r\n\r\n",
    ],
)
def test_a_connection_serves_one_request_after_another(reply):
    with serving([reply, OK + b"Content-Length: 9\r\n\r\n", reply]) as (wire, _):
        replies = [ask(wire), ask(wire, "HEAD"), ask(wire)]
    assert replies == [(200, b"hello"), (200, b""), (200, b"hello")]


@pytest.mark.parametrize("reply", [SIZED, OK + b"\r\nhello", b"HTTP/1.0 200 OK\r\n\r\nhello"])
def test_a_connection_that_the_store_has_ended_is_not_used_again(reply):
    with serving([reply], [SIZED]) as (wire, ended):
        assert ask(wire) == (200, b"hello")
        ended.acquire()
        assert ask(wire) == (200, b"hello")


@pytest.mark.parametrize("reply", [SIZED, CHUNKED + b"1\r\nh\r\n4\r\nello\r\n0\r\n\r\n"])
def test_the_rest_of_a_reply_is_never_taken_for_the_next(reply):
    with serving([reply, b"never sent"], [SIZED]) as (wire, _):
        assert [ask(wire, size=2), ask(wire)] == [(200, b"he"), (200, b"hello")]


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"SSH-2.0\r\n",
        SIZED[:25],
        SIZED[:-1],
        OK + b"Content-Length: -1\r\n\r\n",
        OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        CHUNKED + b"2\r\nhe\r\n",
        CHUNKED + b"2\r\nhello\r\n0\r\n\r\n",
        CHUNKED + b"-2\r\nhe\r\n0\r\n\r\n",
    ],
)
def test_a_broken_reply_is_an_error(reply):
    with serving([reply]) as (wire, _), pytest.raises(HTTPException):
        ask(wire)


def test_a_refusal_is_heard_though_the_store_did_not_wait_for_the_body():
    with serving([b"HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\nno"]) as (wire, _):
        assert ask(wire, "PUT", bytes(32 << 20)) == (403, b"no")


def test_a_line_break_in_a_setting_is_not_sent():
    with serving() as (wire, _), pytest.raises(ParamValidationError):
        wire.send("PUT", "/key", {"x-amz-storage-class": "COLD\r\nOther: header"}, b"")


def test_only_a_trusted_certificate_is_taken(tls_location, monkeypatch):
    endpoint, bundle = os.environ["AWS_ENDPOINT_URL"], os.environ["AWS_CA_BUNDLE"]
    assert ask(Wire(endpoint, 5, bundle))[0] == 400  # it has no Host
    with pytest.raises(SSLError):
        ask(Wire(endpoint, 5, None))
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    with pytest.raises(SSLError):
        ask(Wire(endpoint.replace("127.0.0.1", "other.invalid"), 5, bundle))


def test_a_listing_of_several_pages_keeps_odd_names(minio_location, monkeypatch):
    store = open_store(minio_location)
    keys = [f"a +%é&=/{name}" for name in ("b c", "b+c", "%20", "<&>", "日本", "~*?#")]
    for key in keys:
        store.put(key, b"x")
    page = store.client.list_as_xml
    monkeypatch.setattr(store.client, "list_as_xml", lambda at, q: page(at, f"{q}&max-keys=2"))
    assert store.list("a +%é&=/") == dict.fromkeys(keys, 1)

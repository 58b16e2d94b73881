"""A stand-in for Prefect Cloud in front of a real Prefect server.

Prefect's own compatibility tests (PrefectHQ/compat-tests) hold Cloud to every route of the server
below a workspace's address, but for its Admin, Root, UI, CSRF and experimental ones. Of those,
Cloud's schema has /hello and /health.
"""

import json
import re
import select
import socket
import threading
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit
from uuid import uuid4

KEY = "pnu_dummy"
_LACKING = re.compile(r"/(admin|version|ready|csrf-token|ui)\b|.*experimental")


class Cloud(ThreadingHTTPServer):
    def __init__(self, server_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(server_url).port
        self.workspace = f"/api/accounts/{uuid4()}/workspaces/{uuid4()}"
        address = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "PREFECT_CLOUD_API_URL": f"{address}/api",
            "PREFECT_API_URL": address + self.workspace,
            "PREFECT_API_KEY": KEY,
            "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
        }
        self.limits = {}  # the reason for refusing each POST, by route
        self.not_found = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError, HTTPException):
            super().handle()

    def relay(self):
        cloud, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = self.path.removeprefix(cloud.workspace)
        if route == self.path or _LACKING.match(route):
            cloud.not_found.append(route)
            self.refuse(404, "Not Found")
        elif "Upgrade" in self.headers:  # a subscriber gives its key in the first message
            self.splice(f"/api{route}")
        elif self.headers.get("Authorization", "").lower() != f"bearer {KEY}":
            self.refuse(401, "Invalid authentication credentials")
        elif self.command == "POST" and route in cloud.limits:
            self.refuse(403, cloud.limits[route])
        else:
            upstream = HTTPConnection("127.0.0.1", cloud.upstream, timeout=120)
            headers = {n: v for n, v in self.headers.items() if n.lower() != "accept-encoding"}
            upstream.request(self.command, f"/api{route}", body, headers)
            reply = upstream.getresponse()
            self.send(reply.status, reply.read())
            upstream.close()

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def refuse(self, status, detail):
        self.send(status, json.dumps({"detail": detail}).encode())

    def send(self, status, body):
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def splice(self, path):
        """A websocket."""
        self.close_connection = True
        head = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            upstream.sendall(f"GET {path} HTTP/1.1\r\n{head}\r\n".encode())
            other = {upstream: self.connection, self.connection: upstream}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

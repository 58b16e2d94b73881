"""A Prefect server's API, a webhook receiver and long-lived processes, as the tests see them."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

PREFECT = [sys.executable, "-m", "prefect"]
DEADLINE = 180  # seconds; only a failing test waits this long


def eventually(check, what):
    """The first true result of `check`."""
    deadline = time.monotonic() + DEADLINE
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.3)
    return result


class Api:
    def __init__(self, url, password=None):
        self.url = url
        auth = password and tuple(password.split(":", 1))
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False, auth=auth)

    def request(self, method, path, body=None):
        def answer():
            reply = self.http.request(method, path, json=body)
            return reply.status_code != 503 and reply  # 503: SQLite is busy

        reply = eventually(answer, path).raise_for_status()
        return reply.content and reply.json()

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, **body):
        return self.request("POST", path, body)

    def deployment(self, name):
        return self.get(f"/deployments/name/{name}")

    def trigger(self, name, **parameters):
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.post(path, parameters=parameters, state={"type": "SCHEDULED"})

    def runs_of(self, name, *states):
        return self.post(
            "/flow_runs/filter",
            deployments={"id": {"any_": [self.deployment(name)["id"]]}},
            flow_runs={"state": {"type": {"any_": states}}},
            sort="START_TIME_ASC",
        )

    def ended(self, run):
        def final():
            current = self.get(f"/flow_runs/{run['id']}")
            is_final = current["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
            return is_final and current

        return eventually(final, "the flow run to end")

    def last_run(self):
        started = {"start_time": {"is_null_": False}}
        return self.post("/flow_runs/filter", flow_runs=started, sort="START_TIME_DESC", limit=1)[0]

    def tasks(self, run):
        found = self.post("/task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})
        return {task["name"]: (task["state_name"], task["run_count"]) for task in found}

    def artifacts(self, run, kind):
        wanted = {"flow_run_id": {"any_": [run["id"]]}, "type": {"any_": [kind]}}
        return [artifact["data"] for artifact in self.post("/artifacts/filter", artifacts=wanted)]

    def events(self, prefix, **labels):
        wanted = {"event": {"prefix": [prefix]}, "order": "ASC"}
        wanted |= {"resource": {"labels": labels}} if labels else {}
        return self.post("/events/filter", filter=wanted)["events"]


class Receiver(ThreadingHTTPServer):
    """Takes what a Slack webhook would."""

    def __init__(self):
        self.messages = messages = []
        self.refusals = []  # the statuses with which the next requests are answered

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                status = self.server.refusals.pop(0) if self.server.refusals else 200
                if status == 200 and self.headers["Content-Type"] == "application/json":
                    messages.append(json.loads(body))
                self.send_response(status)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/very-secret-token"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def kinds(self):
        return [message.get("finding", {}).get("kind", "failure") for message in self.messages]

    def wait_for(self, number):
        eventually(lambda: len(self.messages) >= number, f"webhook message {number}")
        return self.kinds


class Background:
    """A command in a session of its own, with its output in a file."""

    def __init__(self, command, log, **environment):
        self.log = Path(log)
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None, text)
        assert text in self.output

    def family(self):
        """The ids of the process and of all its descendants."""
        parents = {pid: int(fields[1]) for pid, fields in _processes().items()}
        family = [self.process.pid]
        for pid in family:
            family += [child for child, parent in parents.items() if parent == pid]
        return family

    def kill_all(self):
        if self.process.poll() is None:
            for pid in self.family():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.process.wait()


def _processes():
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            found[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    return found


def alive(pids):
    return [pid for pid, fields in _processes().items() if pid in pids and fields[0] != "Z"]

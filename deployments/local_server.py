"""A Prefect server on loopback, as a child process that cannot outlive this one.

This module does not import Prefect, so the server can be starting while the caller does.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import IO

from ckptflow.deployments.server_home import local_home
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.telemetry import switch_off_telemetry

_START_TIMEOUT = 600.0  # seconds
_STOP_TIMEOUT = 60.0  # it may have a migration to finish


class LocalServer:
    def __init__(self, process: "subprocess.Popen[bytes]", port: int, output: IO[bytes]) -> None:
        self._process, self._port, self._output = process, port, output
        self.api_url = f"http://127.0.0.1:{port}/api"

    def proceed(self) -> None:
        """Let it open its database. Until then it only imports, and stops at once."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")

    def wait_until_up(self) -> None:
        """The port listens from the start, so one request simply waits for its answer."""
        self.proceed()
        connection = HTTPConnection("127.0.0.1", self._port, timeout=_START_TIMEOUT)
        is_up = False
        with suppress(OSError, HTTPException):
            connection.request("GET", "/api/health")
            is_up = connection.getresponse().status == 200
        connection.close()
        if not is_up:
            self.stop()
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
            cause = re.search(r"^[\w.]+Error: .*", output, re.MULTILINE)
            raise CkptflowError(
                f"The local Prefect server did not start: {cause[0] if cause else 'no answer'}. "
                "PREFECT_HOME chooses the folder of its database; PREFECT_API_URL, another server."
            )

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_TIMEOUT)
        finally:
            self._process.kill()
            self._process.wait()


@contextmanager
def local_server(
    port: int = 0, *, temporary: bool = False, with_password: bool = True
) -> Iterator[LocalServer]:
    """Start one without waiting for it. A temporary one has neither a UI nor a scheduler.

    Its clients call `password.sign_in`.
    """
    switch_off_telemetry()
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        reason = os.strerror(error.errno or 0) if isinstance(error, OSError) else "no such port"
        raise UsageError(
            f"127.0.0.1:{port}: {reason}. Choose another --port; or, if a Prefect server runs "
            f"there, set PREFECT_API_URL=http://127.0.0.1:{port}/api."
        ) from None
    with tempfile.TemporaryFile() as output:
        with listener:
            module = "ckptflow.deployments.server_process"
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(listener.fileno())]
                + (["--temporary"] if temporary else [])
                + ([] if with_password else ["--no-password"]),
                env=os.environ | local_home(),
                stdin=subprocess.PIPE,  # its end is the signal to stop, and a SIGKILL sends it too
                stdout=output,
                stderr=output,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # after Ctrl-C it still has to record how flow runs ended
            )
            server = LocalServer(process, listener.getsockname()[1], output)
        try:
            yield server
        finally:
            server.stop()

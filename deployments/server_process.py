"""The process that `local_server` starts.

It imports at once, opens the database when a byte arrives on its standard input, and serves until
that is closed.
"""

import asyncio
import fcntl
import gc
import os
import socket
import sys
import threading
import time

from ckptflow.deployments.password import sign_in
from ckptflow.deployments.server_home import prefect_home
from ckptflow.tasks.prefect_internals import server_app

_GRACE = 10.0  # seconds to write what is buffered


class _Lifeline(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.wanted, self.dropped = threading.Event(), threading.Event()
        self.migrating = threading.Lock()  # a migration that is cut short breaks the database
        self.is_serving = False

    def run(self) -> None:
        while os.read(sys.stdin.fileno(), 1):
            self.wanted.set()
        self.dropped.set()
        with self.migrating:
            time.sleep(_GRACE if self.is_serving else 0)
            os._exit(0)


def _set_defaults(port: int) -> None:
    defaults = {
        "PREFECT_UI_API_URL": "/api",  # also right at the far end of a tunnel
        "PREFECT_UI_STATIC_DIRECTORY": str(prefect_home() / "ui"),  # its own may be read-only
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # Prefect's default lets any page in the user's browser call the API.
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port}",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


async def _serve(listener: socket.socket, lifeline: _Lifeline, temporary: bool) -> None:
    gc.disable()  # it finds nothing among the objects of an import, and slows it down
    import uvicorn
    from prefect.settings import get_current_settings

    if "--no-password" not in sys.argv:
        sign_in()
    app = server_app(temporary=temporary)
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=2)
    )
    lifeline.wanted.wait()
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "ckptflow-start.lock", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # servers that migrate one database at once break it
        with lifeline.migrating:
            serving = asyncio.create_task(server.serve([listener]))
            while not (server.started or serving.done()):
                await asyncio.sleep(0.02)
            lifeline.is_serving = True
    gc.freeze()
    gc.enable()
    while not (lifeline.dropped.is_set() or serving.done()):
        await asyncio.sleep(0.1)
    server.should_exit = True
    await serving
    os._exit(0)  # all is written, and tearing the interpreter down takes seconds


def main(descriptor: int, temporary: bool) -> None:
    lifeline, listener = _Lifeline(), socket.socket(fileno=descriptor)
    lifeline.start()
    os.umask(0o077)
    _set_defaults(listener.getsockname()[1])
    asyncio.run(_serve(listener, lifeline, temporary))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--temporary" in sys.argv)

"""Lets one thread call off the waits and retries of another, however deep in a store it is."""

import threading

from ckptflow import pulse
from ckptflow.errors import CkptflowError


class StoppedError(CkptflowError):
    """Nobody waits for the result any more."""


class _Local(threading.local):
    def __init__(self) -> None:
        self.stop = threading.Event()


_local = _Local()


def stop_on(stop: threading.Event) -> None:
    """From now on, `pause` in this thread raises once `stop` is set."""
    _local.stop = stop


def pause(seconds: float = 0) -> None:
    pulse.beat()  # every transfer comes by here for each chunk
    if _local.stop.is_set() or (seconds > 0 and _local.stop.wait(seconds)):
        raise StoppedError("The transfer was stopped.")

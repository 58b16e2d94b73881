"""Output. Names from disks reach a terminal only as printable text, never as markup."""

import json
import logging
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

from ckptflow.errors import CkptflowError, UsageError
from ckptflow.model.command_lines import quoted, with_flags
from ckptflow.text import is_printable, printable, without_controls

if TYPE_CHECKING:
    from ckptflow.transfer.objects import Progress

_COLOURS = {"error": "31", "warning": "33", "info": "2", "good": "32", "title": "1"}
# By command, the flag that it has for getting past a refusal.
_WAYS_ON = {
    "archive": ["--wait", "2m"],
    "prune": ["--allow-same-disk"],
    "restore": ["--force"],
    "resume": ["--fresh"],
}
_has_bar = threading.Lock()  # small runs are uploaded side by side, and two bars would mix


def has_colour(stream: TextIO | None = None) -> bool:
    is_refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not is_refused and (stream or sys.stdout).isatty()


def styled(text: str, style: str, stream: TextIO | None = None) -> str:
    text = printable(text)
    return f"\x1b[{_COLOURS[style]}m{text}\x1b[0m" if has_colour(stream) else text


def again(*flags: str) -> str:
    """The command that is running, with more flags."""
    return with_flags(sys.argv[1:], *flags)


def _way_on(error: CkptflowError) -> list[str]:
    """Errors also reach Python and Prefect, so only here is the command known that they mean."""
    verb = "".join(sys.argv[1:2])
    flag, *value = _WAYS_ON.get(verb, [""])
    if (error.way_on, verb) == ("--weights-only", "resume"):
        flag, value = "--weights-only", []
    if error.way_on == flag and flag not in sys.argv:
        return [f"With {flag}: {again(flag, *value)}"]
    # Not for `exec`: its job's arguments may hold secrets.
    return [f"That is: {again()}"] if error.way_on == "again" and verb != "exec" else []


def complain(message: object, level: str = "error") -> None:
    way_on = _way_on(message) if isinstance(message, CkptflowError) else []
    lines = map(printable, [*str(message).split("\n"), *way_on])
    print(f"{styled(level, level, sys.stderr)}:", "\n  ".join(lines), file=sys.stderr)


def print_path(path: object) -> None:
    """Its very bytes for a script that captures it. A person gets it as a shell would take it."""
    text = str(path)
    if sys.stdout.isatty():
        print(text if is_printable(text) else quoted(text))
    elif without_controls(text) != text:
        # A pipe may lead to a terminal, and a script must not be given another path.
        raise UsageError(f"{quoted(text)} holds control characters. Rename it, or use --json.")
    elif hasattr(sys.stdout, "buffer"):
        sys.stdout.flush()
        sys.stdout.buffer.write(os.fsencode(f"{text}\n"))
    else:
        print(text)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: Any) -> str:
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def print_json(value: Any) -> None:
    """Strict JSON: times in ISO 8601, NaN and infinity as null."""
    try:
        text = json.dumps(value, default=_as_text, allow_nan=False)
    except ValueError:
        text = json.dumps(_plain(value), default=_as_text)
    print(text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a terminal that has hung up must not stop an upload
            complain(record.getMessage(), "warning" if record.levelno > logging.INFO else "info")


def show_logs() -> None:
    logger = logging.getLogger("ckptflow")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)


@contextmanager
def progress_meter(label: str, total: int) -> Iterator["Progress"]:
    if not total or not sys.stderr.isatty() or not _has_bar.acquire(blocking=False):
        yield lambda done: None
        return
    try:
        yield from _bar(label, total)
    finally:
        _has_bar.release()


def _bar(label: str, total: int) -> Iterator["Progress"]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(label)[-30:], total=total)
        yield lambda done: bar.advance(task, done)

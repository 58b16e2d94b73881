"""Runs the `on_archived` command."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence

from ckptflow.log import log
from ckptflow.notify.messages import Message, Owed
from ckptflow.text import human_duration

TIME_LIMIT = 1800.0  # seconds
_STANDARD_ERROR = 2  # standard output belongs to paths and JSON


def run_for_each(command: Sequence[str], owed: Owed) -> Iterator[Sequence[Message]]:
    for save in owed.messages:
        try:
            status = _status_of([_filled_in(argument, save) for argument in command])
            cause = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            cause = f"was stopped after {human_duration(TIME_LIMIT)}"
        except (OSError, ValueError) as error:
            cause = f"cannot be started: {getattr(error, 'strerror', None) or error}"
        if cause:
            what = f"{save.run}: on_archived for {save.payload['name']}"
            log.warning(f"{what}: {command[0]} {cause}. It will be run again.")
        else:
            yield [save]


def _filled_in(argument: str, save: Message) -> str:
    def value(match: re.Match[str]) -> str:
        return "" if (found := save.payload[match[1]]) is None else str(found)

    return re.sub(r"\{(run|step|version|uri|path)\}", value, argument)


def _status_of(words: Sequence[str]) -> int:
    """A command that is cut off takes what it has started with it, even if this process is killed.

    They share a group with a guard, which kills them all when its pipe closes.
    """
    guard = subprocess.Popen(
        ["/bin/sh", "-c", "read -r word || kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
    )
    try:
        status = subprocess.call(
            words,
            env=os.environ,  # without what this process has set for its own libraries
            stdin=subprocess.DEVNULL,
            stdout=_STANDARD_ERROR,
            timeout=TIME_LIMIT,
            process_group=guard.pid,
        )
        guard.kill()  # what it leaves in the background is meant to stay
        return status
    finally:
        guard.communicate()

"""Runs the `on_archived` command."""

import os
import re
import subprocess
from collections.abc import Sequence
from functools import partial

from ckptflow.catalog.last_pass import LastPass
from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.handover import NewSave, begin_handover, hand_over
from ckptflow.log import log
from ckptflow.runs.state import Run, RunState
from ckptflow.text import human_duration

TIME_LIMIT = 1800.0  # seconds
_STANDARD_ERROR = 2  # standard output belongs to paths and JSON


def prepare_hook(state: RunState) -> None:
    if state.run.settings.on_archived:
        begin_handover(state, "hook")


def run_hook(run: Run, known: RunState | LastPass) -> bool:
    """For each save that it is owed. False if a later pass has to try again."""
    if not (command := run.settings.on_archived):
        return True
    try:
        return hand_over(run, known, "hook", partial(_call, command))
    except CkptflowError as error:
        log.warning(f"{run.name}: on_archived is left to the next pass. {error}")
        return False


def _filled_in(argument: str, save: NewSave) -> str:
    def value(match: re.Match[str]) -> str:
        return "" if (found := getattr(save, match[1])) is None else str(found)

    return re.sub(r"\{(run|step|uri|path)\}", value, argument)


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


def _call(command: Sequence[str], saves: Sequence[NewSave]) -> bool:
    [save] = saves
    try:
        status = _status_of([_filled_in(argument, save) for argument in command])
        cause = f"ended with status {status}" if status else None
    except subprocess.TimeoutExpired:
        cause = f"was stopped after {human_duration(TIME_LIMIT)}"
    except (OSError, ValueError) as error:
        cause = f"cannot be started: {getattr(error, 'strerror', None) or error}"
    if cause:
        log.warning(
            f"{save.run}: on_archived for {save.name}: {command[0]} {cause}. It will be run again."
        )
    return cause is None

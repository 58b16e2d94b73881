"""Gives each process of a job a signal once, though some launchers pass it on and others do not.

Nothing shows whether a running process has had a signal. But a stopped one keeps it pending, and
two that are pending count as one. So the children of a process that handles the signal are stopped
until it has had its chance to pass the signal on.
"""

import signal
import time
from collections.abc import Callable, Sequence

from ckptflow.sources.processes import Process, with_descendants
from ckptflow.watching.children import STOP_SIGNALS

_CHANCE = 1.0  # seconds
# PyTorch raises an error in the trainer, even in its last save, when one of these is killed.
_DATA_LOADER = "pt_data_worker"


def send_once(number: int, members: Sequence[Process], reached: Sequence[Process]) -> list[Process]:
    """`reached` have had it from elsewhere. Returns those that were left to their parents."""
    handlers = {each.pid for each in members if each.handles(number)}
    had_it = {each.pid for each in reached}
    pending = [each for each in members if each.pid not in had_it]
    # It is too late to stop these, and their launcher may have passed it on.
    passed_on = [each for each in pending if each.parent in had_it & handlers]
    loaders = [each for each in pending if each.name == _DATA_LOADER and each.parent in handlers]
    left = with_descendants([*passed_on, *loaders], members)
    pending = [each for each in pending if each not in left]
    # A warning of a time limit must not kill the shell or the `tee` around the trainer.
    if number not in STOP_SIGNALS and handlers:
        pending = [each for each in pending if each.pid in handlers]
    launchers = {each.pid for each in pending} & handlers
    held = with_descendants((each for each in members if each.parent in launchers), members)
    held = [each for each in pending if each in held]
    for each in held:
        each.send(signal.SIGSTOP)
    try:
        # One that has yet to stop would take the signal first, since its number is lower.
        _wait_while(lambda child: child.is_pending(signal.SIGSTOP), held)
        _send_from_the_top(number, pending, held, members)
    finally:
        for each in held:
            each.send(signal.SIGCONT)
    return left


def _send_from_the_top(
    number: int, pending: list[Process], held: list[Process], members: Sequence[Process]
) -> None:
    turn = [each for each in pending if each not in held]
    while turn:
        launchers = {each.pid for each in turn if each.handles(number)}
        for each in turn:
            each.send(number)
        for each in [each for each in turn if each in held]:
            each.send(signal.SIGCONT)
            held.remove(each)
        below = with_descendants(held, members)[len(held) :]
        waiting = {each.pid for each in (*held, *below)}
        turn = [each for each in held if each.parent not in waiting]
        awaited = [each for each in turn if each.parent in launchers]
        _wait_while(lambda child: not child.is_pending(number), awaited)


def _wait_while(is_awaited: Callable[[Process], bool], children: Sequence[Process]) -> None:
    deadline = time.monotonic() + _CHANCE
    while time.monotonic() < deadline and any(is_awaited(c) and c.local_pid() for c in children):
        time.sleep(0.01)

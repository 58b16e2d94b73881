"""The user's command under `exec`. It runs in this process group, with this terminal."""

import os
import re
import resource
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from ckptflow.errors import CkptflowError
from ckptflow.watching.children import JOB_SIGNALS, die_with

PLACEHOLDER = "{checkpoint}"
VARIABLE = "CKPTFLOW_CHECKPOINT"
_FLAG = re.compile(r"--?[A-Za-z_][^=\s]*")
_SI_KERNEL = 0x80
_SPREAD = 0.1  # seconds in which a signal to a whole job reaches all of its processes


class NotStartedError(CkptflowError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program} cannot be started: {error.strerror}.")
        self.exit_status = 127 if isinstance(error, FileNotFoundError) else 126  # as in a shell


def filled_in(command: Sequence[str], checkpoint: Path | str | None) -> list[str]:
    if checkpoint:
        return [word.replace(PLACEHOLDER, str(checkpoint)) for word in command]
    kept = [command[0]]
    for before, word in pairwise(command):
        if PLACEHOLDER not in word:
            kept.append(word)
        elif word == PLACEHOLDER and _FLAG.fullmatch(before) and kept[1:][-1:] == [before]:
            kept.pop()
    return kept


class Command:
    def __init__(
        self, words: Sequence[str], checkpoint: Path | str | None, mask: Iterable[int]
    ) -> None:
        """`mask` has the signals that were blocked before `exec` blocked its own."""
        environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
        environment |= {VARIABLE: str(checkpoint)} if checkpoint else {}
        parent = os.getpid()

        def prepare() -> None:
            die_with(parent)
            if callable(signal.getsignal(signal.SIGINT)):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        self._witness = _start_witness()
        try:
            self._process = subprocess.Popen(
                filled_in(words, checkpoint), env=environment, close_fds=False, preexec_fn=prepare
            )
        except OSError as error:
            self._dismiss_witness()
            raise NotStartedError(words[0], error) from None
        self._before_its_start: set[int] = set(signal.sigpending())

    def status(self) -> int | None:
        """Negative for the signal that killed it; None while it runs."""
        if (status := self._process.poll()) is not None:
            self._dismiss_witness()
        return status

    def pass_on(self, received: signal.struct_siginfo) -> None:
        """Unless it has had the signal too: a second Ctrl-C would cut a last save short."""
        number = received.si_signo
        is_from_a_key = received.si_code == _SI_KERNEL and number in (signal.SIGINT, signal.SIGQUIT)
        time.sleep(_SPREAD)
        went_to_all = self._dismiss_witness() == -number or is_from_a_key
        went_to_all = went_to_all and number not in self._before_its_start
        self._before_its_start.discard(number)
        self._witness = _start_witness()
        with suppress(ProcessLookupError):
            if not (went_to_all and os.getpgid(self._process.pid) == os.getpgrp()):
                self._process.send_signal(number)

    def _dismiss_witness(self) -> int | None:
        """Its status tells the first signal that it got."""
        witness, self._witness = self._witness, None
        if witness:
            witness.kill()
            witness.communicate()
        return witness.returncode if witness else None


def _start_witness() -> "subprocess.Popen[bytes] | None":
    """An idle process beside the command. What kills it went to the whole job, not to `exec`."""
    parent = os.getpid()

    def prepare() -> None:
        die_with(parent)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in JOB_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    try:
        return subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, preexec_fn=prepare
        )
    except OSError:
        return None

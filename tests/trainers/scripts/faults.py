"""All that the gauntlet adds to an ordinary script: a journal, and one fault that fires once.

GAUNTLET_JOURNAL names the journal, and GAUNTLET_FAULT the fault, which comes after step 5:

    wait   stands still until the job is told to stop
    hang   stands still for good
    cut    stands still in the middle of a file of the next save
    nan    makes the weights NaN, and after their save waits for GAUNTLET_PATIENCE seconds
"""

import ctypes
import hashlib
import os
import resource
import select
import signal
import threading
from pathlib import Path

FAULT_STEP = 5
CUT_AT = 96_000  # bytes: more than a toy's weights, and less than its optimizer

_journal = Path(os.environ["GAUNTLET_JOURNAL"])
_is_first_rank = os.environ.get("RANK", "0") == "0"
_has_fired = "fault" in _journal.read_text().split()
_fault = os.environ.get("GAUNTLET_FAULT") if _is_first_rank and not _has_fired else None


def _note(line):
    if _is_first_rank:
        with _journal.open("a") as file:
            print(line, file=file)


def _hang():
    _note("fault")
    threading.Event().wait()


def _wait_for_a_signal(patience=None):
    """Leaves the script's own handlers in place."""
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    _note("fault")
    select.select([reader], [], [], patience)
    # The Trainer acts on TERM only after a timer, by which time a toy would have finished.
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()


# A handler in C runs inside the write that is too long, in whatever thread and library.
_hang_in_the_write = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: _hang())


def after_step(step):
    """Call it before the step is saved, and multiply a weight by what it returns."""
    _note(f"step {step}")
    match _fault, step - FAULT_STEP:
        case "wait", 0:
            _wait_for_a_signal()
        case "hang", 0:
            _hang()
        case "cut", 0:
            _wait_for_leave()
            ctypes.CDLL(None).signal(signal.SIGXFSZ, _hang_in_the_write)
            resource.setrlimit(resource.RLIMIT_FSIZE, (CUT_AT, CUT_AT))
        case "nan", 0:
            _wait_for_leave()
            _note("fault")
            return float("nan")
        case "nan", 2:
            _wait_for_a_signal(float(os.environ["GAUNTLET_PATIENCE"]))
    return 1.0


def _wait_for_leave():
    """The next save may replace the last good one, so that has to be archived first."""
    while "go" not in _journal.read_text().split():
        threading.Event().wait(0.1)


def finished(arrays):
    _note("weights " + hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest())


_note("start")

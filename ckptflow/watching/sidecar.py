"""`watch`: a watcher that runs until it is told to stop."""

import signal
from multiprocessing import Pipe

from ckptflow.errors import StoreError
from ckptflow.log import log
from ckptflow.runs.search import search
from ckptflow.text import some
from ckptflow.watching.children import STOP_SIGNALS, Child, Failure
from ckptflow.watching.watcher import Ending, Watcher
from ckptflow.watching.work import Work


def watch(work: Work, wait: float) -> list[Failure]:
    """Returns why it could not start, or why a newest save is not stored at the end."""
    control, orders = Pipe(duplex=False)
    is_stopping = False

    def stop(number: int, frame: object) -> None:
        nonlocal is_stopping
        if number == signal.SIGINT and is_stopping:
            raise KeyboardInterrupt
        is_stopping = True
        # A scheduler stops the trainer at the same moment, and that may make it save.
        terminated = Ending("terminated", wait, may_still_save=True)
        orders.send(Ending("interrupted", wait) if number == signal.SIGINT else terminated)

    results = search(work.sources, work.settings, work.name)
    paths = [each.path for each in results]
    refusals = [Failure.of(r.error) for r in results if isinstance(r.error, StoreError)]
    if len(refusals) == len(results) and not any(each.may_pass for each in refusals):
        return refusals
    if (failure := _try_the_archive(work)) and not failure.may_pass:
        return [failure]
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    log.info(f"Watching {some(paths, 3)} for saves to archive in {work.settings.archive}.")
    return Watcher(work, control).run()


def _try_the_archive(work: Work) -> Failure | None:
    """A wrong bucket or key is reported now, not at the first save."""

    def reach(_: object) -> None:
        work.open_archive()
        workspace = work.workspace()
        workspace.archive.reach()
        workspace.registry()

    child = Child(reach)
    try:
        while not child.has_ended():
            child.pipe.poll(None)
    finally:
        child.stop()
    return child.outcome

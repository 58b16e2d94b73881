"""What goes into a flow run's log in Prefect."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ckptflow.errors import CkptflowError
from ckptflow.log import log
from ckptflow.tasks.sdk import get_run_logger
from ckptflow.tasks.wording import wording
from ckptflow.text import printable


class _ToFlowRun(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._logger = get_run_logger()  # kept, since transfer threads have no run context
        self._worded = wording()

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.log(record.levelno, printable(self._worded(record.getMessage())))


def _drop_traceback(record: logging.LogRecord) -> bool:
    """An error raised on purpose says all that there is to say."""
    if record.exc_info and isinstance(record.exc_info[1], CkptflowError):
        record.exc_info = None
    return True


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_drop_traceback)
    handler, propagated = _ToFlowRun(), log.propagate
    log.addHandler(handler)
    log.propagate = False  # Prefect prints the copy
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = propagated

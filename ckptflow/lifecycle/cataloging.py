"""The catalog stage."""

from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import log

_PATIENCE = 10.0  # seconds


def catalog_run(run: RunWork) -> None:
    """Write the run's rows, merging once more if anything was written since they were read."""
    if run.is_loaded:
        with run.guarded(), run.locked() as lock:
            run.write_catalog(lock)


def catalog_if_possible(run: RunWork) -> None:
    """For work that is done and on record in the archive: the next pass can catalog it too."""
    try:
        with run.locked(_PATIENCE, fresh=True) as lock:
            run.write_catalog(lock)
    except CkptflowError as error:
        log.info(f"The catalog of {run.name} was not updated: {error}")

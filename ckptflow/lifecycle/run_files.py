"""Archives the files that belong to no checkpoint, and brings them back with any save."""

import os
from pathlib import Path

from ckptflow.archive.run_files import (
    OUTER_FILES,
    OWN_FILES,
    archive_batch,
    changed_batches,
    fetch_run_file,
)
from ckptflow.errors import DamagedObjectError
from ckptflow.log import log
from ckptflow.model.versions import Place
from ckptflow.runs.state import RunState
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.text import count, some
from ckptflow.workdir.pointers import write_if_absent


def archive_run_files(state: RunState, *, anew: bool) -> None:
    """With `anew`, what is stored is not trusted."""
    run, ledger = state.run, state.ledger
    if run.folder is None or run.folder.run_files is None:
        return
    place = Place(run.workspace.host, run.scan.origin)
    for batch in list(changed_batches(ledger, run.scan, place, run.folder.run_files, anew=anew)):
        archive_batch(ledger, run.scan, batch, anew=anew)


def restore_run_files(state: RunState, root: Path, top: Path | None = None) -> None:
    """Never over a file that is there. `top` is the folder that was given, if `root` lies below."""
    for kind in (OWN_FILES, OUTER_FILES):
        names = state.ledger.names(kind)
        record = state.ledger.read_or_warn(kind, names[-1]) if names else None
        if record is None or not record.files:
            continue
        home = Path(str(root).removesuffix(f"/{record.below}")) if record.below else root
        if record.below and (home == root or not home.is_relative_to(top or root)):
            if home == root or not all(_is_there(home, file.path) for file in record.files):
                log.info(
                    f"{count(len(record.files), 'file')} from the folder above {record.below} "
                    f"({some(file.path for file in record.files)}) would lie outside {root}. "
                    "Restore or resume that folder to get them."
                )
            continue
        for file in (file for file in record.files if not _is_there(home, file.path)):
            try:
                write_if_absent(home, file.path, fetch_run_file(state.ledger, file), file.mtime_ns)
            except (DamagedObjectError, NotADirectoryError, FileExistsError) as error:
                log.warning(f"{file.path} was not restored: {error}")


def _is_there(home: Path, path: str) -> bool:
    """Or a link stands on the way to it, through which nothing is written."""
    location = os.path.join(home, path)
    return kind_at(LOCAL, location) is not None or LOCAL.resolve(location) != location

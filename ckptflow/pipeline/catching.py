"""Catches a save that is replaced faster than it uploads, by working from a local copy."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from ckptflow.errors import CkptflowError, SourceChangedError
from ckptflow.lineage.times import size_of
from ckptflow.log import log
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.runs.resting import Lookout, changed_at
from ckptflow.runs.state import Run
from ckptflow.scan.result import RunScan
from ckptflow.sources.held import CopiedFiles, reserve_for
from ckptflow.text import some


class Caught(NamedTuple):
    scan: RunScan  # its source is the copy, if there is one
    saves: Sequence[Checkpoint]
    copy: CopiedFiles | None


@contextmanager
def catching(run: Run, lookout: Lookout, *, with_copy: bool) -> Iterator[Caught | None]:
    """None if no whole save comes, and an error if none stays for long enough.

    `with_copy`, it waits for one that is being written, and copies it if there is room.
    """
    caught = _catch(run, lookout, with_copy)
    try:
        yield caught
    finally:
        if caught and caught.copy:
            caught.copy.close()


def _catch(run: Run, lookout: Lookout, with_copy: bool) -> Caught | None:
    with run.workspace.meter(f"copy {run.name}", sum(map(size_of, lookout.earlier))) as progress:
        for scan, saves in lookout.rests(patient=with_copy):
            files = {scan.locate(file.path): file for save in saves for file in save.files}
            with ExitStack() as stack:
                copy = CopiedFiles(files, reserve_for(scan.saves), patient=True)
                if not (with_copy and stack.enter_context(closing(copy)).fill(scan.root, progress)):
                    return Caught(scan, saves, None)
                if copy.is_true():
                    stack.pop_all()
                    return Caught(replace(scan, source=copy), saves, copy)
    if lookout.is_restless:
        series = some(sorted({save.series for save in lookout.earlier}), 4)
        raise CkptflowError(
            f"{run.name}: {series} is written again and again, and is never whole for long enough "
            "to be archived. Have the trainer save less often, or keep more saves."
        )
    return None


def starved(run: str) -> CkptflowError:
    return CkptflowError(
        f"{run}: its saves are replaced before they are uploaded, and there is no room for a copy. "
        "Free space on its disk or in TMPDIR, keep more saves, or save less often."
    )


def say_lost(
    run: str, name: str, lost: Sequence[Checkpoint], error: SourceChangedError, now: RunScan | None
) -> None:
    """It is no warning if the trainer has begun a newer save since."""
    names, files = {save.name for save in lost}, {file for save in lost for file in save.files}
    if now and any(
        not files.issuperset(save.files)
        if save.name in names
        else changed_at(now, save.files) > changed_at(now, files)
        for save in now.saves
    ):
        log.info(f"{run}: {name} gave way to a newer save during its upload.")
    else:
        log.warning(f"{run}: {name} was not archived: {error}")

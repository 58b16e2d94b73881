"""Gives the adviser what a run's history says."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ckptflow.archive.records import MANIFESTS
from ckptflow.catalog.last_pass import Totals, last_saved
from ckptflow.errors import CkptflowError
from ckptflow.model.advice import Adviser, Entry
from ckptflow.model.findings import Finding
from ckptflow.model.nodes import WRITER, Node
from ckptflow.model.versions import Place, Version
from ckptflow.runs.state import Run


def adviser_of(
    run: Run, findings: Sequence[Finding], totals: Totals, versions: Sequence[Version] = ()
) -> Adviser:
    """Without `versions`, they are read from the catalog, and only if a command needs them."""

    def read() -> Sequence[Version]:
        with suppress(CkptflowError):
            return versions or run.tables.read()[0].versions
        return ()

    def entries() -> Iterator[Entry]:
        for v in read():
            yield Entry(v.series, v.name, v.id, v.status, v.health, v.restorable, v.step)

    folder, node = totals.folder, None
    if findings and totals.archived and not folder and (last := last_saved(read())):
        folder, node = folder_and_node(run, last.id, last.place, last.writer)
    elif findings and not totals.statuses:  # only the archive knows where it will save
        with suppress(CkptflowError):
            folder = [None, *run.workspace.registry().runs.get(run.name, ())][-1]
    commands, can_resume = run.settings.commands, totals.latest is not None
    return Adviser(commands, run.name, folder, node, findings, entries(), can_resume)


def folder_and_node(
    run: Run | None, version_id: str, place: Place, writer: str | None
) -> tuple[Place | None, Node | None]:
    """Of several hosts, the first. Only a manifest says how many they are."""
    if writer != WRITER:
        return place, None
    with suppress(CkptflowError):
        if run and (total := run.open_ledger().read_manifest(MANIFESTS, version_id).nodes):
            return place, Node(0, total)
    return None, None

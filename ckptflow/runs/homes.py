"""Where the commands go that advice gives for a run's folder."""

from collections.abc import Sequence
from contextlib import suppress

from ckptflow.archive.records import MANIFESTS
from ckptflow.errors import CkptflowError
from ckptflow.history.cases import last_saved
from ckptflow.model.nodes import WRITER, Node
from ckptflow.model.versions import Place, Version
from ckptflow.runs.state import Run

Site = tuple[Place | None, Node | None]


def site_of(run: Run, versions: Sequence[Version]) -> Site:
    newest = last_saved(versions)
    return site_of_a_save(run, newest.id, newest.place, newest.writer) if newest else (None, None)


def site_of_a_save(run: Run | None, version_id: str, place: Place, writer: str | None) -> Site:
    """Of several hosts, the first. Only a manifest says how many they are."""
    if writer != WRITER:
        return place, None
    with suppress(CkptflowError):
        if run and (total := run.open_ledger().read_manifest(MANIFESTS, version_id).nodes):
            return place, Node(0, total)
    return None, None

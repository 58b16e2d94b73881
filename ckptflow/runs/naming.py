"""Which run a folder is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.registry import Registry
from ckptflow.archive.view import read_archive
from ckptflow.catalog.run_tables import RunTables
from ckptflow.model.versions import Place
from ckptflow.runs.identify import shares_a_checkpoint
from ckptflow.runs.search import RunFolder
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan


def name_runs(
    workspace: Workspace, registry: Registry, folders: Sequence[RunFolder], *, record: bool
) -> tuple[list[str], Registry]:
    """Each folder's run. With `record`, the archive remembers the folders that are new to it."""
    places = [Place(workspace.host, folder.scan.origin) for folder in folders]
    pairs, known = list(zip(folders, places, strict=True)), registry.by_place()
    if not all(place in known and folder.name in (None, known[place]) for folder, place in pairs):
        # This can read whole checkpoints, so it happens before the registry is locked.
        continued = {
            place: folder.name
            or known.get(place)
            or continued_run(workspace, registry, folder.scan)
            for folder, place in pairs
        }
        assign = partial(_assigned, pairs=pairs, continued=continued)
        registry = workspace.update_registry(assign) if record else assign(registry)
        known = registry.by_place()
    return [known[place] for place in places], registry


def _assigned(
    registry: Registry, pairs: list[tuple[RunFolder, Place]], continued: dict[Place, str | None]
) -> Registry:
    known, taken, wanted = registry.by_place(), set(registry.runs), dict(registry.wanted)
    owners: dict[Place, str] = {}
    # Names that the user chose come first, so that a folder's own name does not take one.
    for folder, place in sorted(pairs, key=lambda pair: continued[pair[1]] is None):
        name = folder.name or known.get(place) or continued[place]
        if name is None and folder.scan.name in taken:
            name = f"{folder.scan.name}-{short_hash(*place, size=3)}"
            wanted[name] = folder.scan.name
        name = name or folder.scan.name
        if known.get(place) != name:
            owners[place] = known[place] = name
            taken.add(name)
    return replace(registry.with_places(owners), wanted=wanted)


def continued_run(workspace: Workspace, registry: Registry, scan: RunScan) -> str | None:
    """The run that another host saw at this very path, if the folder has one of its saves."""
    for run, places in registry.runs.items():
        if any(place.path == scan.origin for place in places):
            ledger = Ledger(workspace.archive, run)
            known, _ = RunTables(workspace.catalog, run).read()
            rows = [*known.versions, *read_archive(ledger, known).uncataloged]
            if shares_a_checkpoint(scan, rows, ledger):
                return run
    return None

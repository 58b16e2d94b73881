"""Which run a folder is."""

from collections.abc import Sequence

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.registry import Registry
from ckptflow.catalog.run_files import PassNote, RunFiles
from ckptflow.lifecycle.identify import shares_a_checkpoint
from ckptflow.lifecycle.sources import Found
from ckptflow.lifecycle.workspace import Workspace
from ckptflow.model.history import Place
from ckptflow.model.saves import RunScan


def name_runs(
    workspace: Workspace, registry: Registry, runs: Sequence[Found], *, record: bool
) -> tuple[list[str], Registry]:
    """Each folder's run. With `record`, the archive remembers the folders that are new to it."""
    places = [Place(workspace.host, str(run.scan.origin)) for run in runs]
    known = registry.by_place()
    if all(
        p in known and run.name in (None, known[p]) for run, p in zip(runs, places, strict=True)
    ):
        return [known[place] for place in places], registry
    # This can read whole checkpoints, so it happens before the registry is locked.
    continued = [
        run.name or known.get(place) or continued_run(workspace, registry, run.scan)
        for run, place in zip(runs, places, strict=True)
    ]

    def assign(registry: Registry) -> list[str]:
        known = registry.by_place()
        # Names that the user chose come first, so that a folder's own name does not take one.
        for run, place, name in sorted(
            zip(runs, places, continued, strict=True), key=lambda each: each[2] is None
        ):
            name = (
                run.name or known.get(place) or name or _free_name(registry, run.scan.name, place)
            )
            if known.get(place) != name:
                registry.bind(name, place)
                known[place] = name
        return [known[place] for place in places]

    if not record:
        return assign(registry), registry
    with workspace.editing_registry() as fresh:
        return assign(fresh), fresh


def _free_name(registry: Registry, wanted: str, place: Place) -> str:
    if wanted not in registry.runs:
        return wanted
    name = f"{wanted}-{short_hash(*place, size=3)}"
    registry.wanted[name] = wanted
    return name


def continued_run(workspace: Workspace, registry: Registry, scan: RunScan) -> str | None:
    """The run that another host saw at this very path, if the folder has one of its saves."""
    path = str(scan.origin)
    for run, places in registry.runs.items():
        if any(place.path == path for place in places):
            ledger = Ledger(workspace.archive, run)
            known = RunFiles(workspace.catalog, run).read(PassNote())
            if shares_a_checkpoint(scan, [*known.versions, *ledger.facts(known).news], ledger):
                return run
    return None

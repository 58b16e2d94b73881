"""Removes a run from archive and catalog: a plan, carried out only with `apply`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptflow.archive.layout import run_prefix
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.registry import NAMES, Registry, ending_of
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.log import log
from ckptflow.model.versions import Place, Version
from ckptflow.pipeline.forget import Holdings, delete_run, refuse_if_held
from ckptflow.runs.loading import load, scanned_again
from ckptflow.runs.opening import open_run, runs_in_tree
from ckptflow.runs.renames import finish_renames
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.text import some


@dataclass(frozen=True, slots=True)
class Doomed:
    """An archived version, and where else it is."""

    version: Version
    copy: Place | None
    is_seen: bool  # that copy was seen just now, and not only when its host last reported


@dataclass(frozen=True, slots=True)
class Forgetting:
    run: str
    versions: Sequence[Doomed]
    holdings: Holdings
    folders: Sequence[Place]  # those from which a pass could archive it again
    nested: Sequence[str]  # the runs below its name, which stay
    applied: bool = False


def forget(workspace: Workspace, name: str, *, apply: bool) -> Forgetting:
    registry = workspace.require_archive()
    registry = finish_renames(workspace, registry) if apply else registry
    # `exp/` may be what is left of `exp/$NAME`, so it is no name for `exp` if that is a tree too.
    is_exact = name in registry.runs or _nested(registry, name)
    run = _open(workspace, registry, name if is_exact else name.rstrip("/"))
    if not apply:
        if doubt := workspace.archive.traits.doubt():
            log.warning(doubt)
        return _plan(run, registry)
    with workspace.lock(run.name) as lock:
        plan = _plan(run, registry)
        return replace(plan, holdings=delete_run(run, lock), applied=True)


def _open(workspace: Workspace, registry: Registry, name: str) -> Run:
    if name in registry.runs:
        return open_run(workspace, registry, name)
    run = Run.of(workspace, name)
    if not name.endswith("/") and _has_remains(run, registry):
        return run
    if nested := _nested(registry, name):
        raise UsageError(f"{name} is a tree, and `forget` takes one run. It has {some(nested)}.")
    raise registry.lack_of(name, workspace.archive.uri())


def _has_remains(run: Run, registry: Registry) -> bool:
    """The list of runs may have lost it, or a pass may have written to it as it was forgotten."""
    ledger = run.open_ledger()
    # Another name can lead to a listed run's keys, as on a disk that ignores case.
    listed = {run_prefix(registry.home_of(name)).casefold() for name in registry.runs}
    has_other_name = any(
        not each.endswith(ending_of(run.name)) for each in ledger.names(NAMES)[-1:]
    )
    if has_other_name or run_prefix(ledger.home).casefold() in listed:
        return False
    return bool(Holdings.of(ledger).objects or run.tables.store.head(run.tables.key("checkpoints")))


def _nested(registry: Registry, name: str) -> list[str]:
    return sorted(runs_in_tree(name.rstrip("/"), registry.runs))


def _plan(run: Run, registry: Registry) -> Forgetting:
    ledger = run.open_ledger()
    refuse_if_held(run, ledger)
    try:
        run = scanned_again(run)
    except CkptflowError:  # its folder has gone meanwhile
        run = replace(run, folder=None)
    places = registry.runs.get(run.name, ())
    # Of its folders on this host only the last is looked at.
    folders = [place for place in places if run.folder or not _is_home(run, registry, place)]
    versions = _doomed(run, ledger, folders)
    return Forgetting(run.name, versions, Holdings.of(ledger), folders, _nested(registry, run.name))


def _is_home(run: Run, registry: Registry, place: Place) -> bool:
    return place == registry.runs[run.name][-1] == run.workspace.place(place.path)


def _doomed(run: Run, ledger: Ledger, folders: Sequence[Place]) -> list[Doomed]:
    state = load(run, ledger)
    here = state.here
    gone = set(run.workspace.registry().runs.get(run.name, ())) - set(folders)

    def doomed(row: Version) -> Doomed:
        if state.disk and row.id in here:
            return Doomed(row, state.disk.place, True)
        copies = (each.place for each in row.presence if each.on_disk and each.place not in gone)
        return Doomed(row, next(copies, None), False)

    return [doomed(row) for row in state.history.versions if row.stored]

"""What the archive knows and the catalog does not yet. Nothing is written."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from ckptflow.archive.holds import forks_among
from ckptflow.archive.layout import short_hash
from ckptflow.catalog.failures import FailureNotes
from ckptflow.catalog.last_pass import LastPass
from ckptflow.catalog.reader import Catalog
from ckptflow.errors import AccessDeniedError, CkptflowError
from ckptflow.log import log
from ckptflow.model.access import PRIVATE, Access
from ckptflow.model.findings import finding_on
from ckptflow.model.history import History
from ckptflow.model.versions import Place
from ckptflow.rules.findings import reconcile
from ckptflow.rules.unsafe import failure_findings
from ckptflow.runs.loading import load
from ckptflow.runs.opening import run_in_archive
from ckptflow.runs.privacy import access_of_run
from ckptflow.runs.skipping import archive_inputs
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Policy
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import is_uri
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import some


@dataclass(frozen=True, slots=True)
class Fresh:
    history: History | None = None  # None if the catalog has it all
    uncataloged: int = 0  # archived versions
    seen_at: float | None = None
    folder: Place | None = None  # for a run without a save
    policy: Policy | None = None  # one that says by which metric a save is the best
    run: Run | None = None  # None if the archive is out of reach
    access: Access = PRIVATE  # of `history`
    forks: Mapping[str, str] = field(default_factory=dict)  # each with the version that it holds


def bring_up_to_date(catalog: Catalog, only: str | None) -> dict[str, Fresh]:
    """From then on, queries on `catalog` count what no pass has cataloged."""

    def is_wanted(name: str) -> bool:
        return only in (None, name) and (catalog.among is None or name in catalog.among)

    settings = replace(
        catalog.settings, archive=catalog.commands.archive or "", catalog=catalog.location
    )
    workspace = Workspace(settings)
    failed = FailureNotes(workspace.catalog).runs()
    try:
        registry = workspace.registry()
    except CkptflowError as error:
        if not isinstance(error, AccessDeniedError):  # analysts may be allowed only the catalog
            log.warning(f"Going by the catalog alone, which may lag behind. {error}")
        runs = [Run.of(workspace, name) for name in failed if is_wanted(name)]
        found = {run.name: _from_the_catalog(run) for run in runs}
    else:
        names = list(filter(is_wanted, registry.readable))
        runs = [run_in_archive(workspace, registry, name) for name in names]
        homes = {short_hash(registry.home_of(name)): name for name in registry.readable}
        found = _from_the_archive(runs, failed, homes)
        for name in (name for name in names if name in found and registry.runs[name]):
            found[name] = replace(found[name], folder=registry.runs[name][-1])
    catalog.newer = {name: each.history for name, each in found.items() if each.history}
    catalog.newer_access = {name: found[name].access for name in catalog.newer}
    return found


def _from_the_archive(
    runs: Sequence[Run], failed: set[str], homes: Mapping[str, str]
) -> dict[str, Fresh]:
    found, errors = {}, {}
    looks = in_parallel(partial(_look, failed, homes), runs)
    for run, (note, forks, to_load) in zip(runs, looks, strict=True):
        policies = (run.settings.expire, run.settings.prune)
        policy = next((each for each in policies if each and each.metric), None)
        found[run.name] = Fresh(seen_at=note.last_seen, policy=policy, run=run, forks=forks)
        try:
            # One at a time: loading imports pyarrow, which two threads must not do at once.
            if to_load and (state := load(to_load)).catalog_damage is None:
                found[run.name] = _with(found[run.name], state)
        except CkptflowError as error:
            errors[run.name] = error
    if errors:
        cause = next(iter(errors.values()))
        log.warning(f"For {some(errors, 3)}, going by the catalog alone, which may lag. {cause}")
    return found


def _look(
    failed: set[str], homes: Mapping[str, str], run: Run
) -> tuple[LastPass, dict[str, str], Run | None]:
    """With its forks, and with the run if it has to be loaded."""
    note, forks = LastPass(), {}
    with suppress(CkptflowError):  # loading it will say why
        note = run.last_pass()
        forks = forks_among(ledger := run.open_ledger(), homes)
        if (folder := note.totals.folder) and note.totals.on_disk and _is_absent(run, folder):
            return note, forks, replace(run, absent=folder)
        if archive_inputs(run, ledger) in (note.reflects, note.judged) and run.name not in failed:
            return note, forks, None
    return note, forks, run


def _is_absent(run: Run, folder: Place) -> bool:
    if folder.host != run.workspace.host or is_uri(folder.path):
        return False
    try:
        return not LOCAL.list(folder.path)
    except OSError as error:  # another user's folder is not gone
        return isinstance(error, FileNotFoundError) and kind_at(LOCAL, folder.path) != "file"


def _with(fresh: Fresh, state: RunState) -> Fresh:
    history, run = state.history, state.run
    new = [row for row in state.archive.uncataloged if row.stored]
    sick = [
        finding_on(row, kind, message, "suite")
        for row in history.unacknowledged_stretches
        if (kind := row.diagnosis.kind) and (message := row.diagnosis.finding)
    ]
    known = {finding.key for finding in history.unacknowledged}
    sick = [finding for finding in sick if finding.key not in known]
    history = reconcile(history, sick, lambda finding: False, run.settings, run.scanned_at)
    times = [fresh.seen_at, *(row.archived_at for row in new)]
    seen_at = max(filter(None, times), default=None)
    has_rows = history.versions or history.findings or any(s.is_launch for s in history.starts)
    return replace(
        fresh,
        history=history if has_rows else None,
        uncataloged=len(new),
        seen_at=seen_at,
        access=access_of_run(state),
    )


def _from_the_catalog(run: Run) -> Fresh:
    """The archive is out of reach, and an upload has said so too."""
    with suppress(CkptflowError):
        history, damage = run.tables.read()
        if not damage:
            raised = failure_findings(history, FailureNotes(run.workspace.catalog).read(run.name))
            history = reconcile(history, raised, lambda _: False, run.settings, run.scanned_at)
            return Fresh(history, seen_at=run.last_pass().last_seen)
    return Fresh()

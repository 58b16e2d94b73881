"""Which save of a run a job goes on from, what has to be fetched for it, and why."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from ckptflow.errors import CkptflowError
from ckptflow.lineage.grouping import is_regular
from ckptflow.log import log
from ckptflow.model.history import FolderReport
from ckptflow.model.saves import ranks_of
from ckptflow.model.versions import Group, Version, known_saves
from ckptflow.pipeline.catalog import catalog_if_possible
from ckptflow.pipeline.explaining import explain_choice, warn_of_hidden_saves
from ckptflow.pipeline.in_doubt import kept_as_a_guess
from ckptflow.rules.experiments import in_doubt
from ckptflow.rules.in_the_way import saved_before, written_with
from ckptflow.rules.selection import newest_model, trainers_best, untied
from ckptflow.runs.reporting import if_writable, record_restore
from ckptflow.runs.state import RunState
from ckptflow.sources.uris import is_uri
from ckptflow.text import some

_MOST_EARLIER_BYTES = 4 << 30


def latest_but(state: RunState, before: frozenset[str]) -> Group:
    """The latest or, if that has the versions `before`, the save before it."""
    latest, here = state.history.latest, state.here
    if not latest or not before or not before <= {row.id for row in latest}:
        return latest

    def is_candidate(row: Version) -> bool:
        return (row.restorable or row.id in here) and saved_before(row, latest[0])

    earlier = (s.to_resume(is_candidate, here) for s in reversed(state.history.saves))
    groups = [group for group in earlier if group and group[0].job == latest[0].job]
    return next((group for group in groups if not group[0].standing.is_left), latest)


def with_weights_alone(state: RunState, latest: Group) -> Group:
    """The newest that is no export beside the `latest`. The best may be from long before."""
    history, here = state.history, state.here
    rows = [v for v in known_saves(history.versions) if not latest or v.series == latest[0].series]
    rows = [row for row in rows if is_regular(row)] or rows
    if latest and history.choice.why == "rollback":
        return latest
    group = newest_model(replace(history, versions=tuple(rows)), here)
    if not group or (latest and group[0].can_resume):
        return latest
    return history.save_of(group[0]).pick(lambda v: v.restorable or v.id in here, here) or group


def choose(state: RunState, before: frozenset[str] = frozenset()) -> Group:
    """Of a state whose choice has been read. Raises where only a person can decide."""
    history, here, run = state.history, state.here, state.run
    if rival := history.choice.rival:
        is_here = rival.id in here and history.latest[0].id in here
        untied(history.choice, run.scan.root if is_here else run.name, run.settings.commands)
    group = latest_but(state, before)
    if not (group and all(row.restorable or row.id in here for row in group)):
        return []
    if history.choice.why != "rollback":  # then a person has seen them
        newer = (v for v in history.versions if v.job == group[0].job and v.turn > group[0].turn)
        stop_at_bad_saves(state, newer, group[0].name)
    own = state.disk and state.disk.report
    if own and history.rivals and group[0].id not in here and history.choice.why != "rollback":
        _refuse_a_third_folder(state, own, group[0])
    return group


def stop_at_bad_saves(state: RunState, passed: Iterable[Version], instead: str) -> None:
    """With `on_bad = "stop"`, no bad save is passed over that a person has not rejected."""
    name, settings = state.run.name, state.run.settings
    newest_of_name = {row.name: row for row in passed if row.is_bad and settings.on_bad == "stop"}
    bad = [row for row in newest_of_name.values() if not row.diagnosis.is_decided]
    if first := min(bad, key=lambda row: row.step or math.inf, default=None):
        step = first.step
        which = {"checkpoint": first.name} if step is None else {"from_step": step}
        if state.here:  # so that `reject` knows the saves, even if they were never archived
            put_on_record(state)
        raise CkptflowError(
            f'{first.name} of {name} is bad ({first.diagnosis.reason}), and on_bad is "stop". '
            f"To go on from {instead}: {settings.commands.line('reject', name, **which)}"
        )


def put_on_record(state: RunState) -> None:
    with if_writable():
        record_restore(state)
        catalog_if_possible(state.run)


def _refuse_a_third_folder(state: RunState, own: FolderReport, newest: Version) -> None:
    rivals, name, to = state.history.rivals, state.run.name, state.run.scan.root
    if any(rival.writer == own.writer or rival.place == own.place for rival in rivals):
        return
    commands = state.run.settings.commands
    folders = some(f"{rival.place.path} on {rival.place.host}" for rival in rivals)
    restore = commands.hint("restore", name, checkpoint=newest.name, version=newest.id, to=to)
    raise CkptflowError(
        f"Two jobs save into {name}, in {folders}, and {to} is neither's folder. Choose a save, "
        f"such as the newest with {restore}, or stop one job and run "
        f"{commands.hint('finish', name)}."
    )


def to_fetch(state: RunState, group: Group) -> list[Version]:
    """A file such as `best.pt` comes along only if the folder has none."""
    here, in_sight, ranks = state.here, state.in_sight, ranks_of(group)
    names = {row.name for row in state.history.versions if row.id in in_sight}
    needed = [row for row in group if row.id not in here and (row in ranks or is_regular(row))]
    extras = [*group, *(trainers_best(state.history, group) if ranks[0] in needed else ())]
    extras += (
        [*written_with(state.history, group), *_not_superseded(state, group)] if needed else []
    )
    extras = [v for v in extras if v.id not in here and v.name not in names and v not in needed]
    return [*needed, *extras]


def _not_superseded(state: RunState, group: Group) -> list[Version]:
    """What lay beside the save and is an earlier one only by a guess may be a peer or a delta."""
    history, first, root = state.history, group[0], state.run.scan.root
    held = {
        v
        for report in state.archive.folders
        if first.id in report.versions
        for v in report.versions
    }
    rows = [v for v in history.versions if v.id in held and v.restorable and not v.is_bad]
    rows = [row for row in rows if row.turn < first.turn and row not in group]
    doubts = in_doubt(history) if rows else {}
    rows = [v for v in reversed(rows) if v.id in doubts or kept_as_a_guess(state, v)]
    sizes = accumulate(row.size or 0 for row in rows)
    fitting = [row for row, total in zip(rows, sizes, strict=True) if total <= _MOST_EARLIER_BYTES]
    if left := [row.name for row in rows[len(fitting) :] if row.id not in state.here]:
        fetch = state.run.settings.commands.hint("restore", state.run.name, all=True, to=root)
        log.warning(f"Left in the archive as earlier saves: {some(left, 4)}. To fetch: {fetch}")
    return fitting


def say_choice(
    state: RunState,
    group: Group,
    wanted: Sequence[Version],
    moved: Sequence[Version] = (),
    before: frozenset[str] = frozenset(),
) -> None:
    """`moved` were watched for a writer, and then set aside. `before` is as for `choose`."""
    run, first, history = state.run, group[0], state.history
    warn_of_hidden_saves(history, run.scan, state.archive)
    for finding in history.open_findings:
        if finding.kind == "run_replaced" and finding.version in state.here:
            log.warning(f"{finding.kind}: {finding.message}.")
    if group == history.latest:
        abandoned = state.aside | {row.id for row in moved}
        explain_choice(run, history, group, state.here, fetches=True, abandoned=abandoned)
    kind = "epoch" if first.checkpoint.step_kind == "epoch" else "step"
    step = "" if first.step is None else f" ({kind} {first.step})"
    why = "the newest save that can be resumed"
    if not first.can_resume:
        why = "the newest save, which holds weights only"
    elif state.run.node and first not in (*history.latest, *latest_but(state, before)):
        why = "as decided for all hosts of this start, though a newer save has become whole since"
    elif first not in history.latest:
        why = f"the save before {history.latest[0].name}"
    elif history.choice.why == "rollback":
        why = "the save that the run was rolled back to"
    elif first.name in history.pointers:
        why = "the save that the pointer file names"
    archive = run.workspace.archive.uri()
    place = "in the bucket" if is_uri(run.scan.root) else "on disk"
    where = f"It is {place}, and {'also' if first.restorable else 'not yet'} in {archive}"
    where = f"It is {place} only" if run.in_place and not first.restorable else where
    where = f"It comes from {archive}" if first in wanted else where
    log.info(f"Resuming {run.name} from {first.name}{step}, {why}. {where}.")

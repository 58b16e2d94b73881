"""Which saves may take another's place in retention.

Those of a later `version_N` count toward an earlier one's rules. Those of a sweep do not.
"""

from collections.abc import Callable, Collection
from posixpath import basename

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import EVENTS, FOLDERS
from ckptflow.archive.registry import Registry
from ckptflow.history.doubts import in_doubt
from ckptflow.history.retention import Decision, Scope
from ckptflow.history.starts import (
    Start,
    continued_by,
    continuing,
    counter_aside,
    in_order,
    judged_together,
)
from ckptflow.lifecycle.rank_folders import with_the_last_shared_step
from ckptflow.model.history import History
from ckptflow.model.versions import Version
from ckptflow.runs.loading import load
from ckptflow.runs.starts import Below, archived_settings, runs_named, settings_of
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.patterns import compile_pattern

# Given a history and the ids of the versions in it that are other starts'.
Planner = Callable[[History, Collection[str]], list[Decision]]


def across_starts(state: RunState, scope: Scope, plan: Planner) -> list[Decision]:
    """The decisions on this run's own versions."""
    decisions = _with_later_starts(state, scope, plan)
    if all(decision.keep for decision in decisions):
        return decisions
    doubts = in_doubt(state.history)
    patterns = [compile_pattern(text) for text in state.run.settings.patterns]

    def unless_in_doubt(decision: Decision) -> Decision:
        row, keep, _ = decision
        if keep or row.id not in doubts or any(p.parse(basename(row.name)) for p in patterns):
            return decision
        why = f"may be an experiment of its own ({doubts[row.id]}); `patterns` says that it is none"
        return Decision(row, True, why)

    return with_the_last_shared_step(state, list(map(unless_in_doubt, decisions)))


def _with_later_starts(state: RunState, scope: Scope, plan: Planner) -> list[Decision]:
    alone = plan(state.history, ())
    if not (later := _later_starts(state)):
        return alone
    own = {row.id for row in state.history.versions}
    later = [s._replace(versions=[v for v in s.versions if v.id not in own]) for s in later]
    others = {row.id for start in later for row in start.versions}
    together = {d.version.id: d for d in plan(continued_by(state.history, later), others)}

    def final(decision: Decision) -> Decision:
        row = decision.version
        # What an earlier release archived, it kept by the rules of its own folder.
        is_exempt = "trainer's best" in decision.reason or (scope == "archive" and not row.arrival)
        if not decision.keep or is_exempt or row.id not in together:
            return decision
        _, keep, reason = together[row.id]
        return Decision(row, keep, reason if keep else f"{later[-1].path} has gone on from it")

    return list(map(final, alone))


def _may_have_other_starts(run: Run) -> bool:
    path = run.path_below
    return bool(path and counter_aside(path) and run.name.endswith(f"/{path}"))


def _other_starts(run: Run, registry: Registry) -> list[Below]:
    path = run.path_below
    found = runs_named(registry, run.name[: -len(path) - 1]) if _may_have_other_starts(run) else ()
    return [e for e in found if e.run != run.name and counter_aside(e.path) == counter_aside(path)]


def digest_of_other_starts(run: Run, registry: Registry, ledger_of: Callable[[str], Ledger]) -> str:
    """While it stays the same, they give no reason to apply the policies again."""
    names = sorted(each.run for each in _other_starts(run, registry))
    return short_hash([ledger_of(n).digest_without(FOLDERS.folder, EVENTS.folder) for n in names])


def _later_starts(state: RunState) -> list[Start]:
    run, path = state.run, state.run.path_below
    if not _may_have_other_starts(run):
        return []

    def settings(of: str, known: RunState) -> bytes | None:
        found = None
        if run.folder and run.scan.root.endswith(f"/{path}"):
            found = settings_of(run.scan.source, run.scan.root[: -len(path) - 1], of)
        return archived_settings(known.ledger, of) if found is None else found

    starts = []
    for other, name in _other_starts(run, run.workspace.registry()):
        known = load(Run.of(run.workspace, name))
        starts.append(Start(other, known.history.versions, settings(other, known)))

    def is_safe(row: Version) -> bool:
        """Only a save that is known to be whole, good and archived may take another's place."""
        is_unknown = row.is_unread and run.settings.reads_values
        return row.restorable and row.counts_as_good and not is_unknown

    own = Start(path, state.history.versions, settings(path, state))
    others = (start for start in judged_together(in_order([own, *starts])) if start.path != path)
    return continuing(own, [s._replace(versions=[*filter(is_safe, s.versions)]) for s in others])

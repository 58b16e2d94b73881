"""Retention across restarts: a later `version_N`'s saves count toward an earlier one's rules."""

from collections.abc import Callable, Collection

from ckptflow.history.retention import Decision, Scope
from ckptflow.history.starts import (
    Start,
    continued_by,
    continuing,
    counter_aside,
    in_order,
    judged_together,
)
from ckptflow.model.history import History
from ckptflow.model.versions import Version
from ckptflow.runs.loading import load
from ckptflow.runs.starts import runs_named, settings_of
from ckptflow.runs.state import Run, RunState

# Given a history and the ids of the versions in it that are other starts'.
Planner = Callable[[History, Collection[str]], list[Decision]]


def across_starts(state: RunState, scope: Scope, plan: Planner) -> list[Decision]:
    """The decisions on this run's own versions."""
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


def _later_starts(state: RunState) -> list[Start]:
    run, path = state.run, state.run.path_below
    if not (path and counter_aside(path) and run.name.endswith(f"/{path}")):
        return []

    def settings(of: str) -> bytes | None:
        if run.folder is None or not run.scan.root.endswith(f"/{path}"):
            return None
        return settings_of(run.scan.source, run.scan.root[: -len(path) - 1], of)

    starts = []
    for other, name in runs_named(run.workspace.registry(), run.name[: -len(path) - 1]):
        if name != run.name and counter_aside(other) == counter_aside(path):
            rows = load(Run.of(run.workspace, name)).history.versions
            starts.append(Start(other, rows, settings(other)))

    def is_safe(row: Version) -> bool:
        """Only a save that is known to be whole, good and archived may take another's place."""
        is_unknown = row.is_unread and run.settings.reads_values
        return row.restorable and row.counts_as_good and not is_unknown

    own = Start(path, state.history.versions, settings(path))
    others = (start for start in judged_together(in_order([own, *starts])) if start.path != path)
    return continuing(own, [s._replace(versions=[*filter(is_safe, s.versions)]) for s in others])

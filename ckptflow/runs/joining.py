"""A job that makes a new folder at each start is one run: each start is joined by one folder."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from msgspec import structs

from ckptflow.archive.records import Top
from ckptflow.archive.registry import Registry
from ckptflow.formats.common.hints import is_plain_save_name
from ckptflow.formats.common.start_names import are_alike, is_named_like_a_start, shapes_of
from ckptflow.lineage.times import last_activity
from ckptflow.model.history import History
from ckptflow.model.versions import CLOCK_SLACK, Place
from ckptflow.rules.retention import Decision, plan
from ckptflow.runs.loading import load
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan
from ckptflow.settings import Policy


def _below(path: str, top: str) -> str:
    return path.removeprefix(f"{top}/") if path.startswith(f"{top}/") else ""


def are_of_one_job(a: str, b: str) -> bool:
    """For two folders of one run: whether neither is a copy of the other."""
    return are_alike(a, b) or is_named_like_a_start(_below(a, b) or _below(b, a))


def await_a_folder(workspace: Workspace, registry: Registry, run: str, top: Top) -> None:
    """In the place of any other run that awaited one there."""

    def change(now: Registry) -> Registry:
        others = {name: _closed(each) for name, each in now.tops.items() if each.place == top.place}
        return replace(now, tops={**now.tops, **others, run: top})

    if registry.tops.get(run) != top:
        workspace.update_registry(change)


def _closed(top: Top) -> Top:
    return structs.replace(top, beside=(), is_open=False)


def new_folders_of_starts(
    workspace: Workspace, registry: Registry, new: Mapping[Place, RunScan]
) -> dict[Place, str]:
    """Of the folders that belong to no run yet, those that a start has made, with its run."""
    joining: dict[Place, str] = {}
    hosts = {place.host for place in new}
    tops = [(run, top) for run, top in registry.tops.items() if top.is_open and new]
    # Another host may see the same disk. The start that was given the nearest folder comes first.
    tops.sort(key=lambda each: (each[1].place.host not in hosts, -len(each[1].place.path)))
    for run, top in tops:
        paths = {at: _below(at.path, top.place.path) for at in new if at not in joining}
        paths = {at: p for at, p in paths.items() if p and p not in top.beside and new[at].saves}
        times = {at: min(map(last_activity, new[at].saves)) for at in paths}
        if not (paths and _may_have_made(workspace, registry, run, min(times.values()))):
            continue
        own = {_below(place.path, top.place.path) for place in registry.runs[run]} - {""}
        fitting = (at for at, p in paths.items() if _is_shaped_like(p, own))
        if first := min(fitting, key=lambda at: (times[at], at), default=None):
            joining[first] = run
        elif top.is_alone and top.place in registry.runs[run]:  # as `exec` itself would name them
            joining |= {at: f"{run}/{p}" for at, p in paths.items() if not is_named_like_a_start(p)}
    return joining


def _is_shaped_like(path: str, others: set[str]) -> bool:
    shape, *more = shapes_of([path, *others])
    return shape != path and not (more or is_plain_save_name(path))


def _may_have_made(workspace: Workspace, registry: Registry, run: str, saved_at: float) -> bool:
    """The last start there, if it has not saved. A plain `resume` from scratch names no run."""
    history = load(Run.of(workspace, run)).history if run in registry.readable else History()
    starts = [s for s in history.starts if s.is_launch and s.place == registry.tops[run].place]
    if not (starts and ((start := starts[-1]).parent or start.by == "exec")):
        return False
    has_ended = start.end is not None and start.end.at + CLOCK_SLACK < saved_at
    return not (has_ended or any(v.start == start.id and v.sound for v in history.versions))


def with_joined(
    registry: Registry, joining: Mapping[Place, str]
) -> tuple[Registry, dict[Place, str]]:
    """Those that no other process has forestalled."""
    tops = registry.tops
    joined = {at: run for at, run in joining.items() if run not in tops or tops[run].is_open}
    closed = {run: _closed(tops[run]) for run in joined.values() if run in tops}
    return replace(registry, tops={**tops, **closed}), joined


def plan_for_a_folder(
    history: History, policy: Policy, now: float, here: set[str]
) -> list[Decision]:
    """The good, archived saves of later starts' folders count too. Copies elsewhere do not."""
    own = [row for row in history.versions if row.id in here]
    first = {row.standing.line: row for row in sorted(own, key=lambda row: -row.turn)}
    is_beside = cache(are_of_one_job)
    later = {
        row.id
        for row in history.versions
        if row.on_disk and row.restorable and row.counts_as_good and row.id not in here
        if (since := first.get(row.standing.line)) and row.turn > since.turn
        if row.place.host == since.place.host and is_beside(row.place.path, since.place.path)
    }
    decisions = plan(history, policy, "disk", now, here | later)
    return [each for each in decisions if each.version.id in here]

"""A job that makes a new folder at each start is one run: the folders of a start join its run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from msgspec import structs

from ckptflow.archive.records import Top
from ckptflow.archive.registry import Registry
from ckptflow.formats.common.hints import is_plain_save_name
from ckptflow.formats.common.start_names import are_alike, is_named_like_a_start, shapes_of
from ckptflow.lineage.times import last_activity
from ckptflow.lineage.tree import Tree
from ckptflow.model.history import History
from ckptflow.model.starts import Start
from ckptflow.model.versions import Place, Version
from ckptflow.rules.retention import Decision, plan
from ckptflow.runs.hyperparameters import settings_of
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
    """If another run still awaits one there, nothing would tell whose the next one is."""
    others, now, is_contested = {}, workspace.now(), False
    for name, other in registry.tops.items():
        if name == run or other.place != top.place or not other.is_open:
            continue
        launch = _last_launch(workspace, registry, name)
        if not (launch and launch.is_at_work(now)):
            others[name] = _closed(other)
        elif not launch.saves:
            others[name], is_contested = structs.replace(other, is_contested=True), True
    tops = {**others, run: structs.replace(top, is_contested=is_contested)}
    if any(registry.tops.get(name) != each for name, each in tops.items()):
        workspace.update_registry(lambda now: replace(now, tops={**now.tops, **tops}))


def _closed(top: Top) -> Top:
    return structs.replace(top, beside=(), is_open=False)


class _Launch(NamedTuple):
    start: Start
    saves: Sequence[Version]  # also those since its job began again
    history: History

    def is_at_work(self, now: float) -> bool:
        """Nothing ends a `resume`'s start, so its job may never have been launched."""
        if self.start.by == "exec":
            return self.start.end is None
        return not self.saves and now <= Tree(self.history).first_save_due(self.start)

    def may_have_made(self, saved_at: float) -> bool:
        """A folder that was first saved into then. One job saves into one folder at a time."""
        if self.start.end and self.start.end.is_before(saved_at):
            return False
        is_after = all(row.source_time <= saved_at for row in self.saves)
        return not self.saves or (self.start.by == "exec" and is_after)


def _last_launch(workspace: Workspace, registry: Registry, run: str) -> _Launch | None:
    """In its top folder. A plain `resume` from scratch names no run."""
    history = load(Run.of(workspace, run)).history if run in registry.readable else History()
    starts = [s for s in history.starts if s.is_launch and s.place == registry.tops[run].place]
    if not (starts and ((start := starts[-1]).parent or start.by == "exec")):
        return None
    own = {each.id for each in history.starts if start.id in (each.id, each.within)}
    return _Launch(start, [v for v in history.versions if v.start in own and v.sound], history)


def new_folders_of_starts(
    workspace: Workspace, registry: Registry, new: Mapping[Place, RunScan]
) -> dict[Place, str]:
    """Of the folders that belong to no run yet, those that a start has made, with its run."""
    joining: dict[Place, str] = {}
    hosts = {place.host for place in new}
    tops = [(run, top) for run, top in registry.tops.items() if top.is_open and new]
    starts_at = Counter(top.place for _, top in tops)
    # Another host may see the same disk. The start that was given the nearest folder comes first.
    tops.sort(key=lambda each: (each[1].place.host not in hosts, -len(each[1].place.path)))
    for run, top in tops:
        paths = {at: _below(at.path, top.place.path) for at in new if at not in joining}
        paths = {
            at: p for at, p in paths.items() if p and p not in top.beside and new[at].checkpoints
        }
        if top.is_contested or not (paths and (launch := _last_launch(workspace, registry, run))):
            continue
        times = {at: min(map(last_activity, new[at].checkpoints)) for at in paths}
        made = [at for at in paths if launch.may_have_made(times[at])]
        made.sort(key=lambda at: (times[at], at))
        own = {_below(place.path, top.place.path) for place in registry.runs[run]} - {""}
        fitting = [at for at in made if _is_shaped_like(paths[at], own)]
        if not (launch.saves or fitting) and top.is_alone and top.place in registry.runs[run]:
            # As `exec` itself would name them.
            named = (at for at in made if not is_named_like_a_start(paths[at]))
            joining |= {at: f"{run}/{paths[at]}" for at in named}
        # Beside another run's job, a further folder may as well be that one's.
        takes_more = launch.start.by == "exec" and starts_at[top.place] == 1
        scans = {paths[at]: new[at] for at in fitting}
        taken = set(_taken_by(launch, top, scans, takes_more=takes_more))
        joining |= {at: run for at in fitting if paths[at] in taken}
    return joining


def _taken_by(
    launch: _Launch, top: Top, scans: Mapping[str, RunScan], *, takes_more: bool
) -> Iterator[str]:
    """Its first folder, and those in which its job began again. `scans` are in order of time."""
    last = max(launch.saves, key=lambda row: row.turn, default=None)
    before, until = _below(last.place.path, top.place.path) if last else None, 0.0
    steps = {0, *(row.step or 0 for row in launch.history.versions)}
    for path, scan in scans.items():
        own, times = (
            {save.step or 0 for save in scan.checkpoints},
            [*map(last_activity, scan.checkpoints)],
        )
        if before is not None:
            stride = max((b - a for a, b in pairwise(sorted(steps))), default=1)
            follows = until <= min(times) and min(own) <= max(steps) + stride
            if not (takes_more and follows and are_alike(before, path)):
                continue
            settings = {settings_of(scan.source, top.place.path, each) for each in (before, path)}
            if len(settings - {None}) > 1:  # the next trial of a sweep
                continue
        yield path
        before, until, steps = path, max(times), steps | own


def _is_shaped_like(path: str, others: set[str]) -> bool:
    shape, *more = shapes_of([path, *others])
    return shape != path and not (more or is_plain_save_name(path))


def with_joined(
    registry: Registry, joining: Mapping[Place, str]
) -> tuple[Registry, dict[Place, str]]:
    """Those that no other process has forestalled."""
    tops = registry.tops
    joined = {at: run for at, run in joining.items() if run not in tops or tops[run].is_open}
    done = (run for run in joined.values() if run in tops and not tops[run].is_watched)
    closed = {run: _closed(tops[run]) for run in done}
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

"""The rows of the table `starts`, and what each start's time went into (docs/monitoring.md)."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median

from ckptflow.catalog.rows import Row
from ckptflow.lineage.order import is_best
from ckptflow.lineage.tree import Tree
from ckptflow.model.history import History
from ckptflow.model.starts import End, Start
from ckptflow.model.versions import Version


def start_rows(run: str, history: History) -> list[Row]:
    """The launches, and other starts with a save of their own. A row lacks what is unknown."""
    if not history.starts:
        return []
    tree = Tree(history)
    have_saved = {save.last.start for save in history.saves if not save.last.is_copy}
    starts = [start for start in history.starts if start.is_launch or start.id in have_saved]
    rows = [
        _as_recorded(run, start, history) | {"number": number, "saves": len(tree.saves[start.id])}
        for number, start in enumerate(starts, 1)
    ]
    # Until the last start has saved or ended, nothing tells that its job has run at all.
    while starts and not (tree.saves[starts[-1].id] or starts[-1].end):
        starts.pop()
    if any(start.is_launch for start in starts):
        for row, figures in zip(rows, _Accounts(tree, starts).figures(), strict=False):
            row |= figures
    return rows


def _as_recorded(run: str, start: Start, history: History) -> Row:
    row: Row = {"start_id": start.id, "made_by": start.by, "inferred": start.is_inferred}
    row |= {"host": start.place.host, "user": start.user}
    row |= {"started_at": start.started_at, "ready_at": start.ready_at}
    if (origin := history.origin) and history.begins_the_fork(start):
        row |= {"parent_run": origin.run, "parent_name": origin.name}
        row |= {"parent_step": origin.step, "parent_version": origin.versions[0]}
    elif parent := start.parent:
        row |= {"parent_run": run, "parent_name": parent.name}
        row |= {"parent_step": parent.step, "parent_version": parent.version}
    return row | _ending(start.end)


def _ending(end: End | None) -> Row:
    return {"ended_at": end.at, "ended_by": end.by, "exit_status": end.exit_status} if end else {}


class _Accounts:
    """Each start is timed by its own host's clock. Only a wait compares two clocks."""

    def __init__(self, tree: Tree, starts: Sequence[Start]) -> None:
        self._tree, self._starts, history = tree, starts, tree.history
        jobs: dict[int, list[Start]] = {}
        for start in history.starts:
            jobs.setdefault(tree.jobs[start.id], []).append(start)
        self._tips = {tip.id: tip for each in jobs.values() if (tip := tree.tip(each))}
        # By start, how many of its saves lie on the branch that its job went on with.
        self._kept = dict(each for tip in self._tips.values() for each in _of_use(tree, tip))
        kinds = Counter(v.checkpoint.step_kind for v in history.versions if v.step is not None)
        self._unit = max(kinds, key=kinds.__getitem__, default=None)
        self._pauses: dict[int, float] = {}  # by the number of the save that ends one
        for gap in (each for each in history.open_findings if each.kind == "timestamp_gap"):
            if gap.lost_seconds and (row := history.version(gap.version or "")):
                self._pauses[row.standing.save] = gap.lost_seconds
        paces = [pace for start in starts for pace in _paces(self._saves(start))]
        self._pace = median(paces) if paces else 0

    def _saves(self, start: Start, count: int | None = None) -> list[Version]:
        rows = (save.last for save in self._tree.saves[start.id][:count])
        return [row for row in rows if row.sound and not row.is_copy]

    def _steps(self, saves: Sequence[Version]) -> list[int]:
        saves = [
            row for row in saves if row.checkpoint.step_kind == self._unit and not is_best(row)
        ]
        return [row.step for row in saves if row.step is not None]

    def figures(self) -> Iterator[Row]:
        # If a job began again within its launch, the launch's end is that of its last start.
        launches: dict[str, Start] = {}
        for start in self._starts:
            launches[start.id] = launches.get(start.within or "", start)
        last_of = {launch.id: start_id for start_id, launch in launches.items()}
        last_saver = max((s.order for s in self._tips.values()), default=None)
        busy_until: float | None = None
        for start in self._starts:
            launch = launches[start.id]
            end = launch.end if last_of[launch.id] == start.id else None
            saves, kept = self._saves(start), self._saves(start, self._kept.get(start.id, 0))
            steps = self._steps(saves)
            given = (start.parent.step or 0) if start.parent else 0
            if (origin := self._tree.history.origin) and not start.parent:
                given = origin.step or 0
            base = given if steps and given <= steps[0] else 0
            thrown = max(steps, default=0) - max(self._steps(kept), default=base)
            row: Row = {"discarded_steps": max(thrown, 0)} | _ending(end)
            lead = self._pace * (steps[0] - base) if steps else 0
            if (ready := _ready_at(start, saves, lead, busy_until)) is None:
                yield row
                continue
            times = _times_of(saves, ready, end, is_launch=start.is_launch)
            until = max(ready, end.at) if end else max([ready, *times.values()])
            kept_until = max([ready, *(times.get(each.id, ready) for each in kept)])
            is_final = last_saver is None or start.order >= last_saver
            if end and end.by == "finished" and is_final and len(kept) == len(saves):
                kept_until = until  # nothing is left to do again
            began = min(start.started_at or ready, ready) if start.is_launch else ready
            idle = max(began - busy_until, 0) if busy_until else 0
            had_a_machine = launch is not start and launch.by == "exec"
            pauses = list(self._pauses_among(saves, times))
            paused = sum(seconds for _, seconds in pauses)
            paused_early = sum(seconds for at, seconds in pauses if at <= kept_until)
            yield row | {
                "ready_at": ready,
                "kept_until": kept_until,
                "waiting_seconds": 0 if had_a_machine else idle,
                "resuming_seconds": ready - began + (idle if had_a_machine else 0),
                "training_seconds": max(kept_until - ready - paused_early, 0),
                "redone_seconds": max(until - kept_until - (paused - paused_early), 0),
                "paused_seconds": paused,
            }
            busy_until = max(until, busy_until or until)

    def _pauses_among(
        self, saves: Sequence[Version], times: Mapping[str, float]
    ) -> Iterator[tuple[float, float]]:
        """When each ended, and its length. A slower series reports the same one again later."""
        timed = sorted((times[row.id], row.standing.save) for row in saves if row.id in times)
        for (before, _), (at, number) in pairwise(timed):
            if 0 < (lost := self._pauses.get(number, 0)) <= 2 * (at - before):
                yield at, min(lost, at - before)


def _of_use(tree: Tree, tip: Start) -> Iterator[tuple[str, int]]:
    """The stretches of its branch, without the bad saves that it ends in."""
    is_at_the_end = True
    for start, count in tree.stretches(tip):
        while is_at_the_end and count:
            row = tree.saves[start.id][count - 1].last
            is_at_the_end = row.is_bad or not row.sound
            count -= is_at_the_end
        yield start.id, count


def _paces(saves: Sequence[Version]) -> Iterator[float]:
    """Seconds a step."""
    last: dict[str, tuple[float, int]] = {}
    for row in saves:
        if (at := row.trusted_time) and (step := row.step) is not None:
            before, step_before = last.get(row.series, (at, step))
            if at > before and step > step_before:
                yield (at - before) / (step - step_before)
            last[row.series] = at, step


def _ready_at(
    start: Start, saves: Sequence[Version], lead: float, busy_until: float | None
) -> float | None:
    """Without a launch, the job is taken to have begun `lead` seconds before its first save."""
    if start.is_launch:
        return start.ready_at or start.started_at
    first = next(filter(None, (row.trusted_time for row in saves)), None)
    return first and min(max(first - lead, busy_until or first, start.ready_at or 0), first)


def _times_of(
    saves: Sequence[Version], ready: float, end: End | None, *, is_launch: bool
) -> dict[str, float]:
    """By version, within the start's life: the clock of the disk may be another."""
    # A launch's saves were made here, even where their times look like those of a copy.
    known = (v for v in saves if v.trusted_time or (is_launch and (end or not v.is_ahead())))
    times = {row.id: row.saved_at for row in known if row.saved_at}
    latest = max(end.at, ready) if end else float("inf")
    first, last = min(times.values(), default=ready), max(times.values(), default=ready)
    shift = ready - first if last < ready else min(latest - last, 0)
    return {key: min(max(at + shift, ready), latest) for key, at in times.items()}

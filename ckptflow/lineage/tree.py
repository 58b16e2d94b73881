"""A run's history as a tree of starts: what led to each save, and which start counts last."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from statistics import median_high, median_low

from ckptflow.formats.rules import ends_training
from ckptflow.lineage.grouping import grouped
from ckptflow.lineage.inference import is_doubtful
from ckptflow.lineage.order import comparable_steps, in_order, is_best, is_other_model, steps_ahead
from ckptflow.lineage.writers import has_outlasted
from ckptflow.model.history import History
from ckptflow.model.saves import Save
from ckptflow.model.starts import Start
from ckptflow.model.versions import Version, by_series

# A number up to this, if nothing says what it counts, may be a slot that is used in turn.
_MAY_BE_A_SLOT = 9
_SAVES_COMPARED = 16
_TO_GET_GOING = 300.0  # seconds between a `resume` and its job's first step


class Tree:
    def __init__(self, history: History) -> None:
        self.history = history
        self.starts = {start.id: start for start in history.starts}
        self.saves: dict[str, list[Save]] = {start.id: [] for start in history.starts}
        for save in history.saves:
            self.saves[save.last.start].append(save)
        self.jobs = jobs_of(history.starts)
        self._last = {
            start: last
            for start, saves in self.saves.items()
            if (last := next((save.last for save in reversed(saves) if save.counts), None))
        } or {  # a run of weights alone, or a list of saves
            row.start: row for save in history.saves for row in save.versions if row.sound
        }
        self._ignored: dict[str, Version] = {}
        # Those that ignored their parent, and have not come as far since.
        self.held_back: dict[str, Version] = {}
        for start in history.starts:
            if ignored := self._ignored_by(start):
                self._ignored[start.id] = ignored
                ignored = self.held_back.get(ignored.start, ignored)
                own = (v for v in _telling(self.saves[start.id]) if v.part == ignored.part)
                if all((steps_ahead(v, ignored) or 0) < 0 for v in own if not v.is_bad):
                    self.held_back[start.id] = ignored

    def _ignored_by(self, start: Start) -> Version | None:
        """The save below which a job has begun one of the series that it was to go on with."""
        is_told = start.is_launch or start.within
        if self.history.counts_anew or not (is_told and start.parent and start.id in self._last):
            return None
        if (origin := self.history.origin) and origin.given and self.history.begins_the_fork(start):
            return None  # it may count its steps anew
        own = self.saves[start.id]
        firsts = {row.part: row for row in reversed([*_telling(own[:_SAVES_COMPARED])])}
        for row in self._before(start):
            first = firsts.pop(row.part, None)
            is_a_slot = row.checkpoint.step_kind == "unknown" and (row.step or 0) <= _MAY_BE_A_SLOT
            if first and not is_a_slot and (steps_ahead(first, row) or 0) < 0:
                return row
        return None

    def has_saved(self, start: Start) -> bool:
        return start.id in self._last and start.id not in self.held_back

    def tip(self, starts: Iterable[Start]) -> Start | None:
        """The last of them that has saved, unless it has stopped and an earlier one went on."""
        saved = [start for start in starts if self.has_saved(start)]
        if not saved:
            return None
        tip = saved[-1]
        since = max((s.order for s in self.history.starts if s.by == "rollback"), default=(-1, 0))
        for other in (each for each in reversed(saved) if each.order > since):
            if other.writer != tip.writer and has_outlasted(
                self.saves[other.id], tip, self.saves[tip.id], self.history.finished_at
            ):
                tip = other
        return tip

    def stretches(self, start: Start | None) -> Iterator[tuple[Start, int]]:
        """It and its ancestors, each with the number of its saves that lie on this branch."""
        count, passed = len(self.saves[start.id]) if start else 0, set[str]()
        while start and start.id not in passed:
            passed.add(start.id)
            yield start, count
            if (parent := start.parent) is None or start.id in self._ignored:
                return
            row = self.history.version(parent.version)
            start = self.starts.get(parent.start)
            saves = self.saves[start.id] if start else []
            if row and row.start == parent.start:  # else it was saved over, or never cataloged
                count = bisect_right(saves, row.standing.save, key=lambda s: s.last.standing.save)
            else:
                count = sum((save.last.step or 0) <= (parent.step or 0) for save in saves)

    def branch(self, start: Start | None) -> Iterator[Save]:
        """Its saves and those that led to them, the newest first."""
        for each, count in self.stretches(start):
            yield from (self.saves[each.id][index] for index in reversed(range(count)))

    def lines(self) -> dict[str, int]:
        """By start. Only within a line is it known that a later save went on from the earlier."""
        lines: dict[str, int] = {}
        for number, start in enumerate(self.history.starts):
            is_cut = start.is_apart or start.id in self._ignored or self._has_another_model(start)
            parent = None if is_cut or self._may_be_another_job(start) else start.parent
            lines[start.id] = lines.get(parent.start, number) if parent else number
        return lines

    def _may_be_another_job(self, start: Start) -> bool:
        """Nobody saw who made the folder that joined a `resume`. Only its first save tells."""
        own = self.saves[start.id]
        if start.by != "resume" or not own or not start.parent:
            return False
        first = next(_telling(own), own[0].last)
        if first.writer == start.writer or not first.place.path.startswith(f"{start.place.path}/"):
            return False
        steps = [row.step or 0 for row in self._before(start) if row.part == first.part]
        strides = [a - b for a, b in pairwise([*steps, 0] if len(steps) == 1 else steps)]
        if not strides or first.source_time > self.first_save_due(start):
            return True
        # A save on a signal lies between two regular ones, and the next is then the sooner.
        return not 0 < (first.step or 0) - steps[0] <= median_high(strides)

    def first_save_due(self, start: Start) -> float:
        """The time by which a job that was launched at once will have saved."""
        rows = self._before(start)
        times = [row.source_time for row in rows if row.part == rows[0].part]
        interval = median_low([a - b for a, b in pairwise(times)] or [0])
        return (start.ready_at or 0) + _TO_GET_GOING + 2 * max(interval, 0)

    def _before(self, start: Start) -> list[Version]:
        """The last saves that led to it, the newest first."""
        own = len(self.saves[start.id])
        return [*_telling(islice(self.branch(start), own, own + _SAVES_COMPARED))]

    def _has_another_model(self, start: Start) -> bool:
        """Then it has not gone on from its parent, whatever it was given."""
        parent = self.history.version(start.parent.version) if start.parent else None
        own = (v for v in _telling(self.saves[start.id]) if parent and v.part == parent.part)
        first = next(own, None) if parent and not parent.slimming else None
        return bool(parent and first and is_other_model(first, parent))


def _telling(saves: Iterable[Save]) -> Iterator[Version]:
    """Not step 0, which some trainers save before they load anything, nor a model that is kept."""
    for row in (row for save in saves for row in save.versions if row.sound):
        is_kept = row.checkpoint.resumable is False or is_best(row) or ends_training(row.checkpoint)
        if not is_kept and (row.step or row.checkpoint.step_kind == "epoch"):
            yield row


def jobs_of(starts: Sequence[Start]) -> dict[str, int]:
    """By start. A stranger brings a job of its own, until a start ties it to another."""
    roots: dict[object, object] = {}

    def root(key: object) -> object:
        while (above := roots.get(key, key)) != key:
            roots[key] = roots.get(above, above)
            key = above
        return key

    for before, start in zip([None, *starts], starts, strict=False):
        ties: list[object] = [("folder", start.writer)] if start.writer else []
        if start.parent:
            ties.append(start.parent.start)
        elif before and not start.is_inferred:
            ties.append(before.id)
        for other in ties:
            roots[root(other)] = root(start.id)
    numbers: dict[object, int] = {}
    return {start.id: numbers.setdefault(root(start.id), len(numbers)) for start in starts}


def arranged(history: History) -> History:
    """With all that follows from the starts set on each version."""
    starts = tuple(sorted(history.starts, key=lambda start: (start.order, start.id)))
    rows = grouped(in_order(history.versions, starts), jobs_of(starts))
    tree = Tree(replace(history, versions=tuple(rows), starts=starts))
    lines, versions = tree.lines(), list[Version]()
    jobs = {row.job for row in rows}
    tips = {job: tree.tip(s for s in starts if tree.jobs[s.id] == job) for job in jobs}
    rolled_back = _rolled_back(tree, tips, lines)
    for _, series in sorted(by_series(rows).items()):
        descent = _Descent(tree, series)
        led = {key for tip in tips.values() for key in descent.leading_to(tip)}
        attempt, last, last_step = 1, None, None
        for sequence, (row, step) in enumerate(zip(series, comparable_steps(series), strict=True)):
            previous = descent.previous.get(row.save_key)
            if row.sound:
                if last and step is not None and last_step is not None and step != last_step:
                    has_left = last.start != row.start and previous != last.save_key
                    attempt += step < last_step or has_left
                elif last:
                    attempt += row.job != last.job
                last, last_step = row, last_step if step is None else step
            is_left = row.sound and row.save_key not in led
            standing = row.standing._replace(
                previous=previous,
                line=lines[row.start],
                is_left=is_left,
                is_rolled_back=is_left and row.start in rolled_back,
            )
            versions.append(row._replace(sequence=sequence, attempt=attempt, standing=standing))
    return replace(tree.history, versions=tuple(versions), ignored=tree.held_back)


def _rolled_back(tree: Tree, tips: dict[int, Start | None], lines: dict[str, int]) -> set[str]:
    """The starts before a rollback from which their line has since gone on."""
    starts, until = tree.history.starts, dict[int, tuple[int, ...]]()
    targets = {start.parent.version: start for start in starts if start.goes_back and start.parent}
    for start, _ in (each for tip in tips.values() if targets for each in tree.stretches(tip)):
        back = targets.get(start.parent.version) if start.parent else None
        if back and back.order <= start.order and not is_doubtful(start, tree.history.versions):
            until.setdefault(lines[start.id], back.order)
    # The answer to a tie does not say whether the other saves led to the chosen one.
    untied = (start for start in starts if not start.is_tied)
    return {start.id for start in untied if start.order < until.get(lines[start.id], start.order)}


class _Descent:
    """For each save of one series, the one before it on its branch."""

    def __init__(self, tree: Tree, series: Sequence[Version]) -> None:
        self._tree = tree
        self._own: dict[str, list[Version]] = {}
        self.previous: dict[str, str | None] = {}
        for row in (each for each in series if each.sound):
            own = self._own.setdefault(row.start, [])
            before = own[-1] if own else self._last_on(tree.starts[row.start])
            if before and steps_ahead(row, before) == 0:  # it was saved over
                self.previous.setdefault(row.save_key, self.previous.get(before.save_key))
            elif before is None or before.save_key != row.save_key:
                self.previous.setdefault(row.save_key, before and before.save_key)
            own.append(row)

    def _last_on(self, start: Start | None) -> Version | None:
        for each, count in self._tree.stretches(start):
            if count and (rows := self._own.get(each.id)):
                limit = self._tree.saves[each.id][count - 1].last.standing.save
                if row := next((v for v in reversed(rows) if v.standing.save <= limit), None):
                    return row
        return None

    def leading_to(self, start: Start | None) -> Iterator[str]:
        key = last.save_key if (last := self._last_on(start)) else None
        while key:
            yield key
            key = self.previous[key]

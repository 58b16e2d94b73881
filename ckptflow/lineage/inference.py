"""Gives each save its start, once, when it is first seen. Nothing else guesses at order or descent.

A save belongs to the last start of its folder while the steps rise. One that falls back and is
dated later begins an inferred start. One that falls back and is dated earlier is an old save.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple

from ckptflow.formats.rules import is_saved_in_parts
from ckptflow.lineage.order import (
    comparable_steps,
    is_best,
    is_other_model,
    is_plainly_later,
    steps_ahead,
)
from ckptflow.lineage.times import progress_of
from ckptflow.model.nodes import WRITER
from ckptflow.model.starts import Parent, Start
from ckptflow.model.versions import Version, by_series, known_saves

_SLOTS = 2  # with more, a number that comes again is taken for a step back


class Look(NamedTuple):
    """What only a look at the folder tells of its new saves."""

    shared: Sequence[Version]  # the run's earlier saves that it holds
    is_emptied: bool = False  # a trainer would find none of them
    held_one: bool = False  # at the last look
    is_sure: bool = True  # False if it may be another folder at the same place


def with_starts(
    starts: Iterable[Start], placed: Iterable[Version], new: Iterable[Version], look: Look | None
) -> tuple[list[Start], list[Version]]:
    """All starts, and the `new` versions with theirs. Without a `look`, they are from records."""
    inference = _Inference(starts, placed, look)
    batch_of = attrgetter("arrival", "writer")
    rows = []
    for _, batch in groupby(sorted(new, key=batch_of), batch_of):
        rows += inference.place(_as_saved(list(batch)))
    return inference.starts(), rows


def _as_saved(rows: list[Version]) -> list[Version]:
    """Saves that are seen together go by their times, where those are real, and else by step."""
    rows.sort(key=lambda row: (row.saved_at or 0, progress_of(row.checkpoint), row.name))
    ordered: list[Version] = []
    for _, alike in groupby(rows, lambda row: row.trusted_time is None):
        ordered += sorted(
            alike, key=lambda row: () if row.trusted_time else progress_of(row.checkpoint)
        )
    # A state file's list outranks its times: that is how a clock that went back shows.
    lists = by_series(row for row in ordered if row.checkpoint.position is not None)
    turns = {
        name: iter(sorted(of, key=attrgetter("checkpoint.position"))) for name, of in lists.items()
    }
    return [row if row.checkpoint.position is None else next(turns[row.series]) for row in ordered]


class _Inference:
    def __init__(self, starts: Iterable[Start], placed: Iterable[Version], look: Look | None):
        self._starts, self._look = {start.id: start for start in starts}, look
        self._recorded = set(self._starts)
        self._known: dict[str, Version] = {}
        self._rows: dict[str, list[Version]] = {}  # the sound ones, by start
        self._tops: dict[str, dict[str, Version]] = {}  # by start and series, the highest step
        self._firsts: dict[str, Version] = {}  # by series, the lowest
        self._looks: set[tuple[str, int]] = set()  # the writers and arrivals of the sound ones
        self._used: set[str] = set()
        self._used_in: dict[str, set[str]] = {}  # by writer
        self._current: Start | None = None
        for row in placed:
            self._note(row)

    def starts(self) -> list[Start]:
        return [s for s in self._starts.values() if s.id in self._recorded or s.id in self._used]

    def _note(self, row: Version) -> Version:
        self._known[row.id] = row
        self._used.add(row.start)
        if not row.is_unknown:
            self._used_in.setdefault(row.writer, set()).add(row.start)
        if _tells_the_step(row):
            self._rows.setdefault(row.start, []).append(row)
            self._looks.add((row.writer, row.arrival))
            tops, series = self._tops.setdefault(row.start, {}), row.series
            top = tops.setdefault(series, row)
            if (steps_ahead(row, top) or row.arrival - top.arrival) >= 0:
                tops[series] = row
            if (steps_ahead(row, self._firsts.setdefault(series, row)) or 0) < 0:
                self._firsts[series] = row
        return row

    def place(self, batch: Sequence[Version]) -> list[Version]:
        first = next(filter(_tells_the_step, batch), batch[0])
        earlier = [start for start in self._starts.values() if start.seen < first.arrival]
        if first.writer == WRITER:  # saves of one arrival become whole one by one
            earlier += [
                s for s in self._starts.values() if s.is_inferred and s.seen == first.arrival
            ]
        own = (start for start in earlier if self._covers(start, first))
        self._current = max(own, key=attrgetter("order"), default=None)
        saving = [start for start in self._starts.values() if start.writer]
        if self._current is None and saving and all(row.is_unknown for row in batch):
            # They may be what the folder was set up with, so they show no job of their own.
            self._current = max(saving, key=attrgetter("order"))
        elif self._current is None:
            self._begin_in_a_new_folder(first, batch)
        elif base := self._copied_in(first):
            self._current = self._starts[base.start]
            self._begin(first, base)
        elif self._has_ended_before(first) and _tells_the_step(first):
            last = max(self._tops.get(self._current.id, {}).values(), key=_recency, default=None)
            self._begin(first, last or self._parent_of(self._current))
        return [self._note(row._replace(start=self._start_for(row).id)) for row in batch]

    def _covers(self, start: Start, row: Version) -> bool:
        """Whether it saves into that folder. A launch may use any of the run's below its own."""
        used = self._used_in.get(row.writer, ())
        if start.writer == row.writer or ((start.is_launch or start.within) and start.id in used):
            return True
        if start.is_inferred and not used:  # the job that began again may make a further folder
            start = self._starts.get(start.within or "", start)
        if not start.is_launch or (used and start.place.host != row.place.host):
            return False
        top, parent = f"{start.place.path}/", self._parent_of(start)
        if start.place == row.place:  # above the folder that it went on in
            return bool(parent and parent.place.path.startswith(top))
        return row.place.path.startswith(top)

    def _copied_in(self, row: Version) -> Version | None:
        """A save of a later start that someone has brought here, and that this one follows."""
        assert self._current
        shared = (
            self._known.get(each.id)
            for each in known_saves(self._look.shared if self._look else ())
        )
        base = max(filter(None, shared), key=self._order_of, default=None)
        is_later = base and self._starts[base.start].order > self._current.order
        return base if base and is_later and (steps_ahead(row, base) or 0) > 0 else None

    def _has_ended_before(self, row: Version) -> bool:
        """Then the job was launched again by hand."""
        assert self._current
        end = self._starts.get(self._current.within or "", self._current).end
        # Each host of several has an end of its own, and only one is recorded.
        return end is not None and end.is_before(row.source_time) and row.writer != WRITER

    def _begin_in_a_new_folder(self, first: Version, batch: Sequence[Version]) -> None:
        others = [row for rows in self._rows.values() for row in rows]
        shared = self._look.shared if self._look else [v for v in others if v.job == first.job]
        shared = [self._known[row.id] for row in known_saves(shared) if row.id in self._known]
        if base := max(shared, key=self._order_of, default=None):
            self._current = self._starts[base.start]
            self._begin(first, base)
            return
        start = self._begin(first, None, is_stranger=bool(others))
        # It comes last, unless steps and times agree that it came before all others, elsewhere.
        newest = max(batch, key=_recency)
        is_its_heir = any(row.place == first.place for row in others)
        if (
            others
            and not is_its_heir
            and all((steps_ahead(v, newest) or 0) > 0 < _since(v, newest) for v in others)
        ):
            lowest = min(each.order[0] for each in self._starts.values())
            self._current = replace(start, order=(lowest - 1, start.order[1]))
            self._starts[start.id] = self._current

    def _order_of(self, row: Version) -> tuple[object, ...]:
        return self._starts[row.start].order, row.checkpoint.resumable is not False, _recency(row)

    def _start_for(self, row: Version) -> Start:
        current = self._current
        assert current
        if not _tells_the_step(row):
            return current
        tops = self._tops.get(current.id, {}).values()
        if tops and not row.is_copy and all(each.is_copy for each in tops):  # a fork's first save
            return self._begin(row, max(tops, key=_recency))
        if (top := self._top_for(row)) is None or (top.is_copy and not row.is_copy):
            return current
        ahead, launch = steps_ahead(row, top), self._launch()
        is_watched = launch is not None and launch.by == "exec"
        if launch and not is_watched and self._is_overruled(launch, row):
            launch = None
        is_first = current.is_launch and top.start != current.id and bool(launch or current.end)
        look = self._look
        is_emptied = (
            bool(look and look.is_emptied) and top.arrival != row.arrival and not is_watched
        )
        as_saved = self._known.get(top.save_key, top)  # before an export was put into it
        is_another = is_emptied and is_other_model(row, as_saved)
        if ahead is None or ahead > 0:
            has_grown = ahead is not None and row.name == top.name
            is_another = is_another and not has_grown
            return self._begin(row, None) if is_another else self._going_on(row, top)
        if ahead == 0:
            is_saved_over = row.name == top.name and "{" in row.series and not is_first
            if not is_saved_over or (is_watched and len(self._tops[top.start]) == 1):
                return current
        elif not self._is_later(row, top):
            return self._start_at_the_time_of(row, top)
        if is_first:
            return current
        if ahead and self._is_a_slot(row):
            return self._begin(row, top, within=launch and launch.id)
        # Where a trainer keeps one save, the next always takes the place of all.
        if is_emptied and not (launch and look and look.held_one and not is_another):
            is_stranger = bool(look and not look.is_sure) and "{" in row.series
            return self._begin(row, None, is_stranger=is_stranger)
        is_listed = row.checkpoint.position is not None or row.time_source == "recorded"
        has_company = (row.writer, row.arrival) in self._looks
        is_tied = bool(look) and has_company and not (is_watched or is_listed)
        parent = self._save_before(row, top)
        if launch and ahead and self._is_from_nothing(row, launch):
            parent, is_tied = top, False  # which it has ignored
        elif ahead and (target := self._target_for(row)) and not is_watched:
            parent, launch, is_tied = target, None, False
        return self._begin(row, parent, within=launch and launch.id, is_tied=is_tied)

    def _going_on(self, row: Version, top: Version) -> Start:
        """It settles a tie: a job that had gone back would have saved the rival's steps again."""
        current = self._current
        assert current
        if current.is_tied and row.arrival != top.arrival:
            rival = rival_in_a_tie(current, top, chain(*self._rows.values()))
            if rival and (steps_ahead(row, rival) or 0) > 0:
                return self._begin(row, rival, within=current.within)
            if rival and self._target_for(row) == top:  # that rollback only answered the tie
                return self._begin(row, top, within=current.within)
        return current

    def _is_overruled(self, launch: Start, row: Version) -> bool:
        """Nothing ends a `resume`'s start. After a person's word, a step back is no accident."""
        parent = self._parent_of(launch)
        return bool(parent and parent.is_bad) or self._target_for(row) is not None

    def _is_a_slot(self, row: Version) -> bool:
        """As in `ckpt_1`, `ckpt_2`, `ckpt_1`."""
        if row.checkpoint.step_kind != "unknown" or (row.step or 0) > _SLOTS:
            return False
        steps = {v.step for v in self._known.values() if v.series == row.series}
        return row.step in steps and all((step or 0) <= _SLOTS for step in steps)

    def _launch(self) -> Start | None:
        """The recorded one that the folder's job is part of, as far as anybody knows."""
        start = self._current and self._starts.get(self._current.within or "", self._current)
        return start if start and start.is_launch and not start.end else None

    def _parent_of(self, start: Start) -> Version | None:
        return self._known.get(start.parent.version) if start.parent else None

    def _top_for(self, row: Version) -> Version | None:
        """The save that it has to get beyond."""
        assert self._current
        tops, parent = self._tops.get(self._current.id, {}), self._parent_of(self._current)
        rows = [*tops.values()] or ([parent] if parent else [])
        is_export = row.checkpoint.resumable is False and not is_saved_in_parts(row.checkpoint)
        if is_export and any(other.checkpoint.resumable is not False for other in rows):
            return None  # it says nothing of where the training is
        if own := [other for other in rows if other.series == row.series]:
            return own[0]
        # The first of its series: a rank or a part may lag, and a copy may trail.
        top = max((v for v in rows if steps_ahead(row, v) is not None), key=_recency, default=None)
        if top and tops and (row.rank is not None or not is_plainly_later(row, top)):
            return None
        return top if row.checkpoint.resumable or row.rank is not None else None

    def _is_later(self, row: Version, top: Version) -> bool:
        """For a save with a lower step."""
        if None not in (row.checkpoint.position, top.checkpoint.position) and (
            (row.checkpoint.position or 0) > (top.checkpoint.position or 0)
        ):
            return True
        if row.arrival != top.arrival and (row.name == top.name or self._target_for(row)):
            return True  # it was saved over that, or since a rollback
        if row.time is None or (row.arrival == top.arrival and row.is_ahead()):
            return False
        rows = self._rows.get(top.start, ()) if top.is_ahead() else [top]
        if top.is_ahead() and row.arrival == top.arrival:
            return False
        return row.time > max((v.saved_at or 0 for v in rows if not v.is_ahead()), default=0)

    def _start_at_the_time_of(self, row: Version, top: Version) -> Start:
        began = {
            start_id: rows[0].saved_at or 0
            for start_id, rows in self._rows.items()
            if row.time and rows[0].writer in (row.writer, top.writer) and rows[0].trusted_time
        }
        if row.writer == WRITER and self._current:  # its arrival tells its launch
            launch = self._starts.get(self._current.within or "", self._current)
            began = {k: at for k, at in began.items() if self._starts[k].order >= launch.order}
        before = [each for each in began if began[each] <= (row.time or 0)]
        found = max(before, key=began.__getitem__, default=None)
        return self._starts[found or min(began, key=began.__getitem__, default=top.start)]

    def _is_from_nothing(self, row: Version, launch: Start) -> bool:
        parent, first = self._parent_of(launch), self._firsts.get(row.series, row)
        is_below = parent is not None and (steps_ahead(row, parent) or 0) < 0
        return is_below or (steps_ahead(row, first) or 0) <= 0

    def _save_before(self, row: Version, top: Version | None) -> Version | None:
        """On the branch of `top`."""
        passed = set()
        while top and top.start not in passed:
            passed.add(top.start)
            rows = (v for v in self._rows.get(top.start, ()) if (steps_ahead(v, top) or 0) <= 0)
            if lower := [other for other in rows if (steps_ahead(row, other) or 0) > 0]:
                return max(lower, key=lambda v: (v.series == row.series, _recency(v)))
            top = self._parent_of(self._starts[top.start])
        return None

    def _rollback(self, row: Version) -> Start | None:
        """One that no start of this folder has followed yet."""
        starts = (s for s in self._starts.values() if not s.writer and s.seen < row.arrival)
        last = max(starts, key=attrgetter("order"), default=None)
        is_new = last and (self._current is None or last.order > self._current.order)
        return last if last and is_new and last.parent else None

    def _target_for(self, row: Version) -> Version | None:
        """The save that the run was rolled back to, if this one can have come from it since."""
        rollback = self._rollback(row)
        target = rollback and _has_begun_before(rollback, row) and self._parent_of(rollback)
        return target if target and (steps_ahead(row, target) or 0) > 0 else None

    def _begin(self, row: Version, parent: Version | None, **facts: Any) -> Start:
        before = self._current
        # Repeatable, so that two processes which see the same infer one start.
        text = repr((row.writer, before and before.id)).encode(errors="backslashreplace")
        start_id = blake2b(text, digest_size=8).hexdigest()
        turn = before.order[:2] if before and not self._comes_last(row, parent) else (row.arrival,)
        start = Start(
            id=start_id,
            by="inference",
            seen=row.arrival,
            order=(*turn, next_number(self._starts.values())),
            place=row.place,
            writer=row.writer,
            parent=parent and Parent.of(parent),
            started_at=row.time,
            is_apart=bool(self._look and parent and parent.writer != row.writer),
            **facts,
        )
        self._current = self._starts.setdefault(start_id, start)
        return self._current

    def _comes_last(self, row: Version, parent: Version | None) -> bool:
        """Not if it is only seen late, nor if it goes on with what a rollback gave up."""
        assert self._current
        rollback, launch = self._rollback(row), self._launch()
        if launch and launch.by == "exec":
            return False
        if rollback and parent and parent != self._parent_of(rollback):
            return False
        later = (s for s in self._starts.values() if s.order > self._current.order)
        return all(_has_begun_before(start, row) for start in later if start.seen < row.arrival)


def next_number(starts: Iterable[Start]) -> int:
    return max((start.order[-1] for start in starts), default=0) + 1


def _tells_the_step(row: Version) -> bool:
    """Damage changes mtimes too, and a `best` file may hold any earlier step."""
    is_whole = row.status != "broken" and not (row.checkpoint.problems or row.is_unknown)
    return is_whole and (not is_best(row) or "{" in row.series)


def _recency(row: Version) -> tuple[object, ...]:
    return progress_of(row.checkpoint)[:2], row.arrival, row.saved_at or 0


def _since(a: Version, b: Version) -> float:
    return a.trusted_time - b.time if a.trusted_time and b.time else 0


def _has_begun_before(start: Start, row: Version) -> bool:
    return (start.started_at or 0) <= (row.saved_at or 0 if start.is_inferred else row.source_time)


def is_doubtful(start: Start, rows: Iterable[Version]) -> bool:
    """Whether only times put it after saves that were first seen together with its own."""
    together = (row for row in rows if (row.writer, row.arrival) == (start.writer, start.seen))
    return start.is_inferred and any(row.start != start.id and row.sound for row in together)


def rival_in_a_tie(start: Start, chosen: Version, others: Iterable[Version]) -> Version | None:
    """The save with a higher step that was first seen with it, and may as well be the newer."""
    if not start.is_tied or chosen.arrival != start.seen:
        return None
    together = (v for v in others if (v.writer, v.arrival) == (chosen.writer, chosen.arrival))
    higher = (row for row in together if (steps_ahead(row, chosen) or 0) > 0)
    return max(higher, key=_recency, default=None)


def may_be_the_last(series: Sequence[Version], count: int) -> Iterator[tuple[Version, str]]:
    """Those that would be the last ones if an inference were wrong, and what speaks for each."""
    signs: dict[str, Sequence[float | None]] = {
        "step": comparable_steps(series),
        "time": [row.time for row in series],
        "arrival": [row.arrival for row in series],
    }
    for name, values in signs.items():
        if known := [value for value in values[-count:] if value is not None]:
            order = sorted((value, i) for i, value in enumerate(values) if value is not None)
            yield from ((series[i], name) for value, i in order[-count:] if value > min(known))

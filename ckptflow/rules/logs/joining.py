"""Joins the rows of logs to saves. A wrong value gets the best save deleted, so a doubt joins none.

It is pure, but takes each log's rows as a stream and keeps only those near a save.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ckptflow.model.checkpoints import FINAL_MODEL
from ckptflow.model.history import History
from ckptflow.model.labels import is_a_metrics_name
from ckptflow.model.logs import Entry, Log, Omissions, Style
from ckptflow.model.versions import Version, known_saves
from ckptflow.rules.logs.addresses import Addresses, is_of_another_start, is_this_run
from ckptflow.rules.logs.attempts import Leg, Passing, is_same, legs_of
from ckptflow.rules.logs.counting import (
    NAME_THE_SAVE,
    Counting,
    UncertainError,
    counting_of,
    is_at_the_save,
    number_of,
)
from ckptflow.rules.logs.curves import Axis, Course, Curve, Point
from ckptflow.rules.ranking import by_importance

MOST_METRICS = 100
_AXES: tuple[Axis, ...] = ("step", "epoch")
_WITHOUT_A_UNIT = ("events", "chart")  # their step is whatever the script passed

_SAY_WHICH = "A `checkpoint` column, with `attempt` or `version` from the catalog, settles it"
_NO_KEY = "the rows have no step, epoch or checkpoint. Add one, or name their save as RUN@STEP"
_NO_SAVE = "no whole save of the run is known there"
_NO_SUCH_SAVE = (
    f"no whole save of this run has that name, path, attempt or version. {NAME_THE_SAVE}"
)
_OTHER_RUN = "the `run` column names another run"
_OTHER_START = "it lies in the folder of another start than the saves"
_SEVERAL_SAVES = f"several saves fit. {_SAY_WHICH}"
_SEVERAL_VALUES = "there are several values for one save. Leave one"
_STALE = f"the row was written before the start that made the save. {NAME_THE_SAVE}"
_ANOTHER_ROW = f"one row there was taken, and another differs from it. {_SAY_WHICH}"
_PASSED_TWICE = (
    "the run or the file passes there more than once, and nothing shows which row is which "
    f"save's. {_SAY_WHICH}"
)
_OTHER_COUNT = (
    "the log does not keep pace with the saves, as after a restart, or with several optimizers. "
    f"{NAME_THE_SAVE}"
)
_ONE_LATER = (
    "by Lightning's count that is one step after the save. To validate at the saves, make "
    "val_check_interval a multiple of accumulate_grad_batches"
)
_NO_UNIT = (
    "TensorBoard's step may count anything, and the times do not show that it counts as the "
    "saves do. Give a CSV file with a `checkpoint` column"
)
_EITHER_AXIS = f"the saves may count steps or epochs. {NAME_THE_SAVE}"
_NO_NAME = "that cannot name a score. Use a short text, in UTF-8"
_TOO_MANY = f"at most {MOST_METRICS} metrics are taken, losses and scores first"
_BEGUN_ANEW = "the save has another value from an earlier log"


class Joined(NamedTuple):
    row: Version
    values: dict[str, float]


def joinable(history: History) -> list[Version]:
    return [row for row in known_saves(history.versions) if row.sound]


def join(
    run: str,
    history: History,
    logs: Iterable[Log],
    omissions: Omissions,
    *,
    only: Version | None = None,
    wanted: Collection[str] = (),
    is_logged: bool = False,
) -> list[Joined]:
    """`logs` are oldest first. With `only`, rows that name no save are about that one.

    The `wanted` metrics are taken however many there are.
    """
    found, rows = _Values(history, omissions), joinable(history)
    folders = {each.place.path for row in rows for each in row.presence}
    readers: dict[frozenset[str], _Reader] = {}
    for log in logs:
        own = frozenset(each for each in folders if not is_of_another_start(log.path, each))
        if not own:
            omissions.add(_OTHER_START if rows else _NO_SAVE, row=log.path)
            continue
        if own not in readers:
            saves = [row for row in rows if any(each.place.path in own for each in row.presence)]
            readers[own] = _Reader(run, history, saves, found, only, is_logged)
        readers[own].read(log)
    for reader in readers.values():
        reader.match()
    joined = found.certain(wanted)
    return [each for each in joined if not only or each.row.standing.save == only.standing.save]


class _Values:
    def __init__(self, history: History, omissions: Omissions) -> None:
        self._history, self.omissions = history, omissions
        self._found: dict[int, dict[str, float | None]] = {}  # None: there are several

    def add(self, row: Version, metric: str, value: float) -> None:
        own = self._found.setdefault(row.standing.save, {})
        if (first := own.setdefault(metric, value)) is not None and not is_same(first, value):
            own[metric] = None
            self.omissions.add(_SEVERAL_VALUES, [metric], row.name)

    def certain(self, wanted: Collection[str]) -> Iterator[Joined]:
        names = {metric for own in self._found.values() for metric in own}
        if unusable := {name for name in names if "\ufffd" in name or not is_a_metrics_name(name)}:
            self.omissions.add(_NO_NAME, sorted(unusable))
        taken = {*by_importance(names - unusable)[:MOST_METRICS], *wanted}
        if rest := names - unusable - taken:
            self.omissions.add(_TOO_MANY, sorted(rest))
        for save, own in sorted(self._found.items()):
            if values := {m: v for m, v in own.items() if v is not None and m in taken}:
                yield Joined(self._history.saves[save].last, values)


class _Reader:
    """Of the files that can be about the same saves."""

    def __init__(
        self,
        run: str,
        history: History,
        saves: Sequence[Version],
        found: _Values,
        only: Version | None,
        is_logged: bool,
    ) -> None:
        self._run, self._history, self._only = run, history, only
        self._found, self._omit = found, found.omissions.add
        self._addresses = Addresses(run, saves)
        # A final model may be the best one, and a copy of a fork's parent has that run's step.
        self._saves = [v for v in saves if v.step is not None and v.name != FINAL_MODEL]
        self._saves, self._all = [row for row in self._saves if not row.is_copy], saves
        self._kinds = {row.checkpoint.step_kind for row in self._saves}
        self._time_of = {(v.start, v.step): at for v in self._saves if (at := v.trusted_time)}
        self._times = sorted(self._time_of.values())
        self._logged: dict[str, list[Version]] = {}
        for row in self._saves if is_logged else ():
            for score in (each for each in row.scores if each.is_logged):
                self._logged.setdefault(score.metric, []).append(row)
        self._courses: dict[tuple[Style, bool, bool], list[Course]] = {}

    def read(self, log: Log) -> None:
        opened = None
        for entry in log.entries:
            if not entry.values:
                opened = opened or entry.time
            elif entry.run and not is_this_run(entry.run, self._run, self._all):
                self._omit(_OTHER_RUN, row=entry.run)
            elif entry.address:
                self._add_by_address(entry)
            elif entry.step is not None or entry.epoch is not None:
                self._add_by_number(entry, log, opened)
            elif self._only:
                for metric, value in entry.values.items():
                    self._found.add(self._only, metric, value)
            else:
                self._omit(_NO_KEY, entry.values)
        for course in self._every_course():
            course.end_file(log)

    def _every_course(self) -> list[Course]:
        return [course for courses in self._courses.values() for course in courses]

    def _add_by_address(self, entry: Entry) -> None:
        assert entry.address
        rows = self._addresses.meant_by(entry)
        if len({(row.start, row.step) for row in rows}) != 1 or _is_saved_over(rows):
            why = _SEVERAL_SAVES if rows else _NO_SUCH_SAVE
            self._omit(why, row=entry.address.checkpoint or _said(entry))
        else:
            for row in rows:
                for metric, value in entry.values.items():
                    self._found.add(row, metric, value)

    def _add_by_number(self, entry: Entry, log: Log, opened: float | None) -> None:
        shape = entry.style, entry.step is not None, entry.epoch is not None
        if (courses := self._courses.get(shape)) is None:
            courses = self._courses[shape] = list(self._courses_for(*shape))
        if not courses:
            self._omit(self._why_no_course(entry), entry.values)
        for course in courses:
            number = entry.step if course.axis == "step" else entry.epoch
            if number is not None and number % 1 == 0:
                course.add(int(number), entry, log, opened)

    def _courses_for(self, style: Style, has_step: bool, has_epoch: bool) -> Iterator[Course]:
        """A step says more than an epoch, so a row's epoch is for the saves that have no step."""
        is_free = style.kind in _WITHOUT_A_UNIT
        has_epoch_saves = not self._kinds.isdisjoint(("epoch", "unknown"))
        for axis in _AXES:
            saved = {n for v in self._saves if (n := _number(v, axis, style)) is not None}
            is_given = has_step if axis == "step" else has_epoch and not is_free
            if saved and is_given and (axis == "step" or not has_step or has_epoch_saves):
                wanted = {number + side for number in saved for side in (-1, 0, 1)}
                yield Course(style, axis, has_step and has_epoch, saved, wanted)

    def _why_no_course(self, entry: Entry) -> str:
        if not self._saves:
            return f"no save has a step or an epoch. {NAME_THE_SAVE}"
        theirs, ours = ("epochs", "steps") if entry.step is None else ("steps", "epochs")
        return f"the rows count {theirs} and the saves {ours}. {NAME_THE_SAVE}"

    def match(self) -> None:
        every = self._every_course()
        for courses in self._courses.values():
            meeting = [each for each in courses if any(n in each.saved for n in each.numbers)]
            for course in courses:
                try:
                    if len(meeting) > 1 and "unknown" in self._kinds:
                        raise UncertainError(_EITHER_AXIS)
                    counting = counting_of(course, self._saves, every)
                    pairs = list(self._pairs(course, counting))
                except UncertainError as doubt:
                    self._omit(str(doubt), course.curves)
                    continue
                for row, metric, value in pairs:
                    self._found.add(row, metric, value)

    def _pairs(self, course: Course, counting: Counting) -> Iterator[tuple[Version, str, float]]:
        def logged_as(row: Version) -> int | None:
            if course.has_both and course.axis == "epoch" and row.checkpoint.step_kind == "step":
                return None
            number = _number(row, course.axis, course.style)
            return None if number is None else number - counting.behind

        legs = legs_of(self._history, self._saves, logged_as)
        numbers = {number for leg in legs for number in leg.saves}
        for metric, curve in course.curves.items():
            # A log that lacks a row which it once had was begun anew, by another start.
            had = self._logged.get(metric, ())
            is_anew = any(logged_as(row) not in curve.points for row in had)
            kept = {row.id for row in had} if is_anew else ()
            for row, point in self._matched(course, counting, legs, metric):
                if row.id not in kept:
                    yield row, metric, point.value
                elif not is_same(row.metrics[metric], point.value):
                    self._omit(_BEGUN_ANEW, [metric], row.name)
            self._note_strays(course, counting, metric, numbers)

    def _matched(
        self, course: Course, counting: Counting, legs: Sequence[Leg], metric: str
    ) -> Iterator[tuple[Version, Point]]:
        curve, has_slack = course.curves[metric], course.axis == "step"
        numbers = sorted(curve.points.keys() & {n for leg in legs for n in leg.saves})
        is_ordered = counting.is_trainers or _is_in_order(course, curve, legs, numbers)
        for number in numbers:
            passing = Passing(
                number, legs, curve, counting, is_ordered=is_ordered, has_slack=has_slack
            )
            where = f"{course.axis} {number}"
            found = passing.match(curve.points[number], metric, is_fork=bool(self._history.origin))
            values = {repr(point.value) for point in curve.points[number]}
            if 0 < len(found) < len(values) and not passing.is_live:
                self._omit(_ANOTHER_ROW, [metric], where)
            for leg in (each for each in passing.legs if number in each.saves):
                rows, point = leg.saves[number], found.get(leg)
                if point is None:
                    if len(found) < len(curve.points[number]):
                        why = _OTHER_COUNT if passing.is_outrun else _PASSED_TWICE
                        self._omit(_STALE if passing.is_stale else why, [metric], where)
                elif _is_saved_over(rows) or (not has_slack and len({v.step for v in rows}) > 1):
                    self._omit(f"several saves fit. {NAME_THE_SAVE}", [metric], where)
                else:
                    fitting = (v for v in rows if self._fits(course, counting, metric, point, v))
                    yield from ((row, point) for row in fitting)

    def _fits(
        self, course: Course, counting: Counting, metric: str, point: Point, row: Version
    ) -> bool:
        """Whether all else that the row and the save tell agrees."""
        save, curve, why = row.checkpoint, course.curves[metric], None
        if course.axis == "step" and point.epoch is not None and save.epoch is not None:
            if counting.behind and save.epoch < point.epoch:
                raise UncertainError(_OTHER_COUNT)  # each optimizer adds to a save's step
            if abs(save.epoch - point.epoch) > 1:
                why = "the row has another epoch than the save"
        is_unsure = save.step_kind == "epoch" or (save.step_kind == "unknown" and curve.strays)
        if course.style.kind in _WITHOUT_A_UNIT and is_unsure:
            at = self._time_of.get((row.start, row.step))
            why = None if is_at_the_save(point, curve, at, self._times) else _NO_UNIT
        if why:
            self._omit(why, [metric], f"{course.axis} {point.number}")
        return why is None

    def _note_strays(
        self, course: Course, counting: Counting, metric: str, numbers: set[int]
    ) -> None:
        """A trainer logs between its saves, which is worth a word only if no row meets one."""
        curve = course.curves[metric]
        if counting.behind and course.axis == "step":
            for number in sorted(n + 1 for n in numbers - curve.points.keys()):
                if number in curve.points:
                    self._omit(_ONE_LATER, [metric], f"step {number}")
        is_trainers = counting.is_trainers or course.style.kind in _WITHOUT_A_UNIT
        if numbers.isdisjoint(curve.points) or not is_trainers:
            for number in curve.first_strays:
                if number not in numbers:
                    self._omit(_NO_SAVE, [metric], f"{course.axis} {number}")


def _number(row: Version, axis: Axis, style: Style) -> int | None:
    return row.step if style.kind in _WITHOUT_A_UNIT else number_of(row, axis)


def _said(entry: Entry) -> str:
    return f"epoch {entry.epoch:g}" if entry.step is None else f"step {entry.step}"


def _is_saved_over(rows: Sequence[Version]) -> bool:
    """A name or an epoch may have stood for several models, and a step for one in each epoch."""
    saves = {
        (v.part, v.checkpoint.epoch if v.checkpoint.step_kind == "step" else v.standing.save)
        for v in rows
    }
    return len(saves) > len({part for part, _ in saves})


def _is_in_order(course: Course, curve: Curve, legs: Sequence[Leg], numbers: list[int]) -> bool:
    """Whether a program appended its rows as the run went. A sheet may be sorted by anything."""
    if not (curve.is_dense or curve.last_time or course.style.kind == "json"):
        return False
    return all(len(curve.points[n]) <= max(1, sum(leg.after < n for leg in legs)) for n in numbers)

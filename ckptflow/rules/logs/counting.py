"""How a log's numbers stand to those of the saves."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from ckptflow.formats import keras, lightning, nemo
from ckptflow.model.versions import Version
from ckptflow.rules.logs.curves import Axis, Course, Curve, Point

NAME_THE_SAVE = "A `checkpoint` column with each save's name settles it"
_OTHER_BASE = f"one of file and saves may count epochs from 0, the other from 1. {NAME_THE_SAVE}"
_MAYBE_LIGHTNING = f"this may be Lightning's log, whose steps are one behind. {NAME_THE_SAVE}"
_OWN_COUNTER = "Lightning logged it without an epoch, and so by a counter that is not the saves'"
_WANDB = "W&B's own step may count calls. Export by the trainer's, such as train/global_step"


class Counting(NamedTuple):
    behind: int = 0  # by which a row's number is less than its save's
    is_trainers: bool = False  # the trainer wrote each row when it got there


class UncertainError(Exception):
    """Why no row of a course joins."""


def number_of(row: Version, axis: Axis) -> int | None:
    """As its name counts."""
    save = row.checkpoint
    if save.step_kind in (axis, "unknown"):
        return save.step
    is_named = axis == "epoch" and "{epoch}" in save.series and save.epoch is not None
    return int(save.epoch or 0) if is_named else None


def counting_of(course: Course, saves: Sequence[Version], others: Sequence[Course]) -> Counting:
    """`others` are all the courses of its log."""
    formats, kind = {row.checkpoint.format for row in saves}, course.style.kind
    numbers = {n for row in saves if (n := number_of(row, course.axis)) is not None}
    if course.axis == "epoch":
        paths = (file.path for row in saves for file in row.checkpoint.files)
        is_keras = keras.NAME in formats or any(p.endswith((".keras", ".h5")) for p in paths)
        return _of_epochs(course, numbers, is_keras=is_keras)
    if kind == "wandb" and course.has_strays:
        raise UncertainError(_WANDB)
    if kind == "lightning" or not formats.isdisjoint((lightning.NAME, nemo.NAME)):
        fuller = (each for each in others if each.style == course.style and each.has_both)
        if (rest := next(fuller, course)) is not course and _is_lightnings(rest, numbers):
            if course.has_strays:
                raise UncertainError(_OWN_COUNTER)
        elif _is_lightnings(course, numbers):
            return Counting(1, is_trainers=True)
    return Counting(is_trainers=kind == "trainer_events")


def _is_lightnings(course: Course, saved: set[int]) -> bool:
    """It logs the number of steps that were done before this one, and saves that with it."""
    kind, logged = course.style.kind, course.numbers
    if kind == "lightning" or (kind == "events" and course.has_both):
        return True
    if not course.has_strays:
        return False
    if not course.has_both:
        return kind == "chart"
    fits_behind = any(number + 1 in saved for number in logged)
    signs = course.style.lightning_signs + course.is_sparse
    if signs > 1 and (course.is_sparse or fits_behind):
        return True
    if fits_behind and logged & saved:
        raise UncertainError(_MAYBE_LIGHTNING)
    return fits_behind


def _of_epochs(course: Course, saved: set[int], *, is_keras: bool) -> Counting:
    """Keras logs epochs from 0, and names its saves from 1."""
    curves, is_its_events = course.curves.values(), course.style.kind == "keras_events"
    has_no_gaps, lowest = any(curve.gap <= 1 for curve in curves), course.lowest
    last, is_typed = max(c.last for c in curves), all(c.is_typed for c in curves)
    is_rearranged = lowest == 0 and "loss" in course.curves and not is_typed and last + 1 in saved
    is_its_table = has_no_gaps and (course.style.has_keras_columns or is_rearranged)
    if is_keras and (is_its_events or is_its_table):
        # A fit that is resumed may begin its log anew, and then it looks like a person's sheet.
        is_resumed = not is_typed and (last + 1 in saved or (lowest > 1 and course.has_strays))
        if is_its_events or lowest == 0 or is_resumed:
            return Counting(int(0 not in saved), is_trainers=True)
        is_sure = is_typed and last == max(saved) and not course.has_strays
    elif lowest == 0:
        is_sure = 0 in saved and not is_its_events
    else:
        begins_late = lowest == 1 and 0 in saved and course.has_strays and has_no_gaps
        is_sure = not (begins_late or is_its_events)
    if not is_sure:
        raise UncertainError(_OTHER_BASE)
    return Counting()


def is_at_the_save(point: Point, curve: Curve, at: float | None, saves: Sequence[float]) -> bool:
    """Whether a row and a save are nearer in time than either is to the other's neighbours.

    `saves` has the sorted times of all, one for each number.
    """
    if not (point.time and at):
        return False
    beside = (each for n in (-1, 1) for each in curve.points.get(point.number + n, ()))
    times = [each.time for each in beside] + [curve.last_time] * (curve.last != point.number)
    place = bisect_left(saves, at)
    gaps = [abs(time - at) for time in times if time]
    gaps += [abs(point.time - t) for t in saves[max(place - 1, 0) : place + 2] if t != at]
    return bool(gaps) and abs(point.time - at) < min(gaps)

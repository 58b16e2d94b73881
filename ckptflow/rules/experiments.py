"""Saves that stand in one series and may yet be separate experiments: folds, seeds or settings.

A later save takes an earlier one's place only if something shows that training went on.
"""

import math
import posixpath
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import attrgetter

from ckptflow.formats.common import hints
from ckptflow.formats.common.names import group_by, parse_name, word_set, words_of
from ckptflow.formats.rules import is_saved_in_parts
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint
from ckptflow.model.history import History
from ckptflow.model.versions import Version, by_series, fullest_versions

_COUNTED = word_set("save round episode generation cycle")


def in_doubt(history: History) -> dict[str, str]:
    """By version, why no other save of its series can stand for it."""
    whole = (v for v in history.versions if v.status == "complete" and v.name != FINAL_MODEL)
    doubts: dict[str, str] = {}
    for series in by_series(v for v in whole if not v.is_bad).values():
        rows = fullest_versions(series)
        last_of_name = {row.name: row for row in rows}
        if len(last_of_name) < 2:
            continue
        by_setting = {_settings_of(row.checkpoint): row for row in rows}
        if len(by_setting) > 1:
            doubts |= {row.id: f"the last with {' '.join(of)}" for of, row in by_setting.items()}
        elif last_of_name.keys().isdisjoint(history.pointers) and (why := _why(rows)):
            doubts |= {row.id: why for row in last_of_name.values()}
    return doubts


def _name(save: Checkpoint) -> str:
    return posixpath.basename(save.name)


def _settings_of(save: Checkpoint) -> tuple[str, ...]:
    """The 500 of `my_exp_500.pt` is none, while the 5 of `exp_5.pt` is, unless it is the step."""

    def is_step(setting: str) -> bool:
        number = re.fullmatch(r"\D+(\d{1,18})", setting)
        is_counter = save.step_kind != "unknown" or (save.step or 0) % 100 == 0
        is_only_number = parse_name(_name(save)).step_kind == "unknown"
        return bool(number and int(number[1]) == save.step and is_counter and is_only_number)

    return tuple(each for each in hints.settings_in(_name(save)) if not is_step(each))


def _why(rows: Sequence[Version]) -> str | None:
    saves = [row.checkpoint for row in rows]
    names = [parse_name(_name(save)) for save in saves]
    if any(name.step_kind != "unknown" for name in names) or _are_spaced(n.step for n in names):
        return None
    if _are_saved_over_together(rows):
        return "they are saved over together"
    if saves[-1].is_folder and _is_named_as_a_save(_name(saves[-1])):
        return None
    if all(save.step is not None and save.step == save.final_step for save in saves):
        return "each has reached its last step"
    if not is_saved_in_parts(saves[-1]):
        return None  # a known trainer's own numbers
    inside = [(s.name, s.step if s.step_kind != "unknown" else s.epoch) for s in saves]
    if all(at == name.step for (_, at), name in zip(inside, names, strict=True) if at is not None):
        # Scripts number their files by epoch, but their folders by experiment just as often.
        is_shown = not saves[-1].is_folder or any(at is not None for _, at in inside)
        return None if is_shown else "neither names nor files show a step"
    counts = [(name, at) for name, at in inside if at is not None]
    rises = [a < b for (first, a), (second, b) in pairwise(counts) if first != second]
    # Saves that are named by their time may well share an epoch.
    by_time = names[-1].step is None and saves[-1].step_kind != "step"
    if by_time and not saves[-1].is_folder:
        return None
    return "the steps inside do not rise" if 3 * sum(rises) < 2 * len(rises) else None


def _are_saved_over_together(rows: Sequence[Version]) -> bool:
    """As the agents of one job are. A job that starts anew takes its time for each name."""
    times = [[v.saved_at or 0 for v in own] for own in group_by(rows, attrgetter("name")).values()]
    if any(len(each) < 2 for each in times):
        return False
    last = [each[-1] for each in times]
    return max(last) - min(last) < min(last) - max(each[-2] for each in times)


def _is_named_as_a_save(name: str) -> bool:
    return hints.is_plain_save_name(name) or bool(words_of(name) & _COUNTED)


def _are_spaced(numbers: Iterable[int | None]) -> bool:
    """As steps are, and no count of experiments or list of sizes: 500, 1000 or 249, 499, 749."""
    found = sorted({number for number in numbers if number is not None})
    if len(found) < 2:
        return False
    gaps = [b - a for a, b in pairwise(found)]
    is_even = len(gaps) > 1 and gaps.count(min(gaps)) > len(gaps) / 2 and min(gaps) >= 5
    return is_even or math.gcd(*gaps) % 10 == 0

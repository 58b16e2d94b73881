"""Whose values must be read before a choice can rest on a save."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ckptflow.model.history import History
from ckptflow.model.values import Values
from ckptflow.model.versions import Version, by_line, by_series
from ckptflow.rules.ranking import ends_to_keep, rank_by_metric
from ckptflow.settings import Policy

T = TypeVar("T")
Readable = Callable[[Version], bool]


def until_sure(
    known: T,
    view: Callable[[T], tuple[History, Sequence[Version]]],
    at_hand: Readable,
    read: Callable[[T, list[Version]], T],
) -> T:
    """Each bad save among those relied on makes way for an earlier one, which is read next."""
    tried = set[str]()
    while rows := _to_read(*view(known), lambda v: v.id not in tried and at_hand(v), len(tried)):
        tried.update(row.id for row in rows)
        known = read(known, rows)
    return known


def _to_read(
    history: History, relied_on: Sequence[Version], readable: Readable, read_so_far: int
) -> list[Version]:
    """Those saves and then, if their size leaves a doubt, an early one to compare them with."""
    if unread := [version for version in relied_on if version.is_unread and readable(version)]:
        # Each round judges the whole history, so in a long bad stretch the rounds grow.
        first, more = unread[0], read_so_far // 8 if len(unread) == 1 else 0
        series = by_series(history.versions)[first.series] if more else ()
        before = [v for v in series if v.is_unread and (v.sequence or 0) < (first.sequence or 0)]
        return [*unread, *filter(readable, before[-more:])]
    doubtful = (v for v in relied_on if v.values and may_have_blown_up(v.values))
    references = (_reference(history, version, readable) for version in doubtful)
    return list({version.id: version for version in references if version}.values())


def may_have_blown_up(values: Values) -> bool:
    """Healthy weights are mostly well below 1."""
    return (values.norm or 0) ** 2 >= (values.parameters or math.inf)


def _reference(history: History, version: Version, readable: Readable) -> Version | None:
    save = version.checkpoint
    related = [v for v in history.versions if (v.job, v.rank) == (version.job, save.rank)]
    related = [v for v in related if v.status == "complete" and v.save_key != version.save_key]
    own = [v for v in related if v.series == save.series]
    earlier = [v for v in own if (v.sequence or 0) < (version.sequence or 0)]
    earlier = earlier or [v for v in related if (v.step or 0) < (save.step or 0)]
    first = min(
        (v for v in earlier if not v.is_bad and (readable(v) or not v.is_unread)),
        key=lambda v: v.step or 0,
        default=None,
    )
    is_compared = version.diagnosis.is_decided or any(
        v.values and not v.values.unread and not may_have_blown_up(v.values) for v in earlier
    )
    return first if first and first.is_unread and not is_compared else None


def _lines_in(series: Sequence[Version]) -> Iterator[list[Version]]:
    for rows in by_line(series):
        yield from (rows, [row for row in rows if not row.standing.is_left])


def relied_on_by_retention(
    history: History, policies: Sequence[Policy | None], places: Sequence[Readable]
) -> list[Version]:
    """What stays in the place of others: the latest, and each series' last good and best saves."""
    found = list(history.latest)
    for series in by_series(v for v in history.versions if v.status == "complete").values():
        for is_there in places if len(series) > 1 else ():
            for rows in _lines_in(series):
                good = [v for v in rows if v.counts_as_good and is_there(v)]
                found += ([version for version in good if version.can_resume] or good)[-1:]
            usable = [version for version in series if not version.is_bad and is_there(version)]
            for policy in policies:
                if policy and policy.metric:
                    for mode in ends_to_keep(history.versions, policy.metric, policy.mode):
                        found += rank_by_metric(usable, policy.metric, mode)[: policy.keep_best]
    return list({version.id: version for version in found}.values())

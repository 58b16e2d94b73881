"""Which scores each save has, and which saves still await one."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ckptflow.model.history import History
from ckptflow.model.labels import PATIENCE, Score
from ckptflow.model.versions import Version


def with_scores(history: History, scores: Mapping[str, Sequence[Score]]) -> History:
    """All ranks, parts and versions of a save have the same."""
    if not (scores or any(row.scores for row in history.versions)):
        return history
    by_save: dict[int, dict[str, Score]] = {}
    for save in history.saves:
        own = by_save[save.last.standing.save] = {}
        for key in dict.fromkeys(key for row in save.versions for key in (row.id, row.save_key)):
            own |= {each.metric: each for each in scores.get(key, ())}

    def scored(row: Version) -> Version:
        trainers = dict(row.checkpoint.metrics)
        own = by_save[row.standing.save].values()
        new = tuple(each for each in own if not (each.is_logged and each.metric in trainers))
        return row._replace(scores=new)

    return replace(history, versions=tuple(map(scored, history.versions)))


def keys_of(rows: Iterable[Version]) -> list[str]:
    """Under which their save's scores are kept."""
    return list(dict.fromkeys(row.save_key for row in rows))


def awaiting_a_score(
    history: History, rows: Iterable[Version], metric: str | None, now: float
) -> Iterator[tuple[Version, float]]:
    """Each with the time at which it stops waiting. Only if the metric may come from scores.

    While its log cannot be read, the wait has no end in the archive. A disk would fill.
    """
    unlogged, scores = history.unlogged, (each for row in history.versions for each in row.scores)
    if metric and (unlogged is not None or any(each.metric == metric for each in scores)):
        scored = {row.standing.save for row in history.versions if metric in row.metrics}
        for row in (each for each in rows if each.standing.save not in scored):
            # Not from its files' time: no evaluator could fetch it before it was archived.
            until = (row.archived_at or row.first_seen or now) + PATIENCE
            if (
                unlogged
                and not row.on_disk
                and any(each.place in unlogged for each in row.presence)
            ):
                yield row, math.inf
            elif now < until:
                yield row, until

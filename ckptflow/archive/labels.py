"""The records of a run's scores and names.

Each record repeats those that its writer saw, so a load reads one, however many were written.
Nothing is lost if two are written at once, since neither claims to include the other.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import Kind, Real, Record, Text, Time, as_real
from ckptflow.errors import StoreError
from ckptflow.model.checkpoints import Mode
from ckptflow.model.labels import Naming, Score

T = TypeVar("T")
_KEPT = 3  # so that a damaged one can be deleted


class Journal(Record, Generic[T], frozen=True):
    entries: list[T]  # oldest first
    includes: list[str]  # the names of the records that it makes superfluous


_ScoreEntry = tuple[str, Text, Real, Mode | None, bool]  # a save's key, and its `Score`
_NameEntry = tuple[Text, tuple[Text, ...], Time, Text | None, Text | None]

SCORES = Kind("scores", Journal[_ScoreEntry])
NAMINGS = Kind("namings", Journal[_NameEntry])


def _read(ledger: Ledger, kind: Kind[Journal[T]]) -> list[T]:
    entries: list[T] = []
    included: set[str] = set()
    for name in reversed(names := ledger.names(kind)):
        if name in included:
            continue
        if (journal := ledger.read(kind, name)) is None:  # a newer one has replaced it
            ledger.list_again(kind)
            if ledger.names(kind) != names:
                return _read(ledger, kind)
        else:
            entries[:0] = journal.entries
            included.update(journal.includes)
    return entries


def _write(ledger: Ledger, kind: Kind[Journal[T]], entries: list[T]) -> None:
    earlier = ledger.names(kind)
    ledger.append(kind, short_hash(entries), Journal(entries, earlier))
    with suppress(StoreError):  # an archive may well forbid deleting
        ledger.remove(kind, earlier[: 1 - _KEPT])


def read_scores(ledger: Ledger) -> dict[str, list[Score]]:
    """By a save's key. A later value replaces an earlier one."""
    scores: dict[str, dict[str, Score]] = {}
    for key, metric, value, mode, is_logged in _read(ledger, SCORES):
        scores.setdefault(key, {})[metric] = Score(metric, float(value), mode, is_logged)
    return {key: list(own.values()) for key, own in scores.items()}


def add_scores(ledger: Ledger, new: Mapping[str, Iterable[Score]]) -> None:
    """Writes nothing if they are on record. A mode holds for all scores of its metric."""

    def entries(scores: Mapping[str, Iterable[Score]]) -> dict[tuple[str, str], _ScoreEntry]:
        return {
            (key, metric): (key, metric, as_real(value), mode, is_logged)
            for key, own in scores.items()
            for metric, value, mode, is_logged in own
        }

    before = entries(read_scores(ledger))
    added = entries(new)
    modes = {metric: mode for _, metric, _, mode, _ in (*before.values(), *added.values()) if mode}
    after = [
        (key, metric, value, modes.get(metric), is_logged)
        for key, metric, value, _, is_logged in (before | added).values()
    ]
    if after != list(before.values()):
        _write(ledger, SCORES, after)


def read_namings(ledger: Ledger) -> list[Naming]:
    """Oldest first."""
    return list(dict.fromkeys(map(Naming._make, _read(ledger, NAMINGS))))


def add_namings(ledger: Ledger, new: Sequence[Naming]) -> None:
    if new:
        entries: list[_NameEntry] = [*read_namings(ledger), *new]
        _write(ledger, NAMINGS, entries)

"""Formats 1 and 2 record no starts. They are inferred from the order that those stored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import Count, Kind, Number, Record, Time
from ckptflow.errors import DamagedObjectError
from ckptflow.lineage.folders import new_writer
from ckptflow.lineage.inference import with_starts
from ckptflow.model.history import ArchiveView, History
from ckptflow.model.nodes import WRITER
from ckptflow.model.starts import Maker, Parent, Start
from ckptflow.model.versions import Place, Version


class _Rollback(Record, frozen=True):
    versions: tuple[tuple[str, str], ...]  # name and version; none if it undoes a rollback
    newest: Time  # the time of the newest save when it was made
    path: str
    everywhere: bool = False
    step: Number | None = None
    highest_step: Number | None = None
    arrival: Count | None = None
    host: str = ""
    at: Time = 0.0


class _Folder(Record, frozen=True):
    took_over: Count = 0  # it went on from other folders' saves up to this arrival


ROLLBACKS, _FOLDERS = Kind("rollbacks", _Rollback), Kind("folders", _Folder)


def with_old_starts(
    known: History, archive: ArchiveView, ledger: Ledger
) -> tuple[History, ArchiveView]:
    """The next write stores them."""
    rows = {row.id: row for row in known.versions}
    rows |= {v.id: v for v in archive.uncataloged if v.start or v.id not in rows}
    old = [row for row in rows.values() if not row.start and row.writer != WRITER]
    if not (old or ledger.names(ROLLBACKS)):
        return known, archive
    unreported = new_writer(max(old, key=lambda v: v.saved_at or 0).place) if old else ""
    # A catalog's order is taken as a state file's list would be.
    old = [
        v._replace(writer=v.writer or unreported, save=v.save._replace(position=v.sequence))
        for v in old
    ]
    rows |= {row.id: row for row in old}
    usable = [v for v in rows.values() if v.status == "complete" and v.save.resumable is not False]
    usable.sort(key=lambda row: (row.arrival, row.sequence or 0, row.saved_at or 0))
    try:
        recorded = [*_rollbacks(ledger, usable), *_take_overs(ledger, usable if old else ())]
    except DamagedObjectError as error:
        unreadable = {**archive.unreadable, "rollbacks": f"{error}. Mend that file or delete it."}
        recorded, archive = [], replace(archive, unreadable=unreadable)
    given = {start.id: start for start in (*recorded, *archive.starts)}
    starts, placed = with_starts(given.values(), (v for v in rows.values() if v.start), old, None)
    rows |= {row.id: row for row in placed}

    def with_its_parent(start: Start) -> Start:
        parent = rows.get(start.parent.version) if start.parent else None
        return replace(start, parent=Parent.of(parent)) if parent else start

    def upgraded(row: Version) -> Version:
        return row._replace(start=rows[row.id].start, writer=rows[row.id].writer)

    return replace(known, versions=tuple(map(upgraded, known.versions))), replace(
        archive,
        starts=list(map(with_its_parent, starts)),
        uncataloged=list(map(upgraded, archive.uncataloged)),
    )


def _start(name: str, by: Maker, seen: int, place: Place, parent: Version | None) -> Start:
    order, start_id = (seen + 1, 0), short_hash(name)
    of = parent and Parent.of(parent)
    return Start(id=start_id, by=by, seen=seen, order=order, place=place, parent=of)


def _take_overs(ledger: Ledger, usable: Sequence[Version]) -> Iterator[Start]:
    for writer in ledger.names(_FOLDERS) if usable else ():
        seen = (ledger.read_or_warn(_FOLDERS, writer) or _Folder()).took_over
        before = [row for row in usable if row.arrival <= seen and row.writer != writer]
        first = next((row for row in usable if row.arrival > seen and row.writer == writer), None)
        if seen and before and first:
            yield replace(_start(writer, "restore", seen, first.place, before[-1]), writer=writer)


def _rollbacks(ledger: Ledger, usable: Sequence[Version]) -> Iterator[Start]:
    """Any save ended one. That of `restore --step` now counts only for the run's own folder."""
    names = ledger.names(ROLLBACKS)
    for name in reversed(names[-1:] + [name for name in names if name.endswith("-all")][-1:]):
        if (old := ledger.read(ROLLBACKS, name)) is None:
            continue
        target = next((row for row in usable if (row.name, row.id) in old.versions), None)
        since = [row for row in usable if _is_saved_since(row, old)]
        seen = max((v.arrival for v in usable if v not in since[:1] and not v.start), default=0)
        start = _start(name, "rollback", old.arrival or seen, Place(old.host, old.path), target)
        if target and since and old.arrival:
            yield replace(start, by="restore", writer=since[0].writer, goes_back=True)
        elif target and not since and (old.everywhere or name == names[-1]):
            yield replace(start, started_at=old.at, goes_back=True)


def _is_saved_since(row: Version, old: _Rollback) -> bool:
    is_later, step = (row.saved_at or 0) > old.newest, row.save.step
    if row.start or old.arrival is None:
        return is_later and not row.start
    goes_on = step is None or old.step is None or step > old.step
    return row.arrival > old.arrival and (is_later or goes_on)

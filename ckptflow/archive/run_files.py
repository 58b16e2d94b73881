"""A run's configs, tokenizers and other small files, stored again whenever they change.

Those of the run's own folder and those around it have records of their own, since only a scan
from further up sees the latter. A record's name says after which arrival it was made, and whether
the folder held a save then. That ties it to a job and an attempt without a clock.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Annotated

from msgspec import Meta

from ckptflow.archive.layout import run_prefix, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import MANIFESTS, Count, Kind, Number, Record, Text, require_inside
from ckptflow.archive.snapshots import fetch_checked, hash_of
from ckptflow.archive.view import read_reports
from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.model.access import Access
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.versions import Place, Version
from ckptflow.scan.result import RunScan
from ckptflow.scan.run_files import LeftOut
from ckptflow.sources.local import access_at
from ckptflow.stores.base import Lock


class RunFileRecord(Record, frozen=True):
    path: Text
    size: Count
    mtime_ns: Number
    blake3: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    access: Access | None = None

    def __post_init__(self) -> None:
        require_inside(self.path)


class LeftOutRecord(Record, frozen=True):
    path: Text
    why: Text
    files: Count | None
    size: Count | None


class RunFilesRecord(Record, frozen=True):
    files: list[RunFileRecord]
    below: Text = ""  # the run's folder, seen from the one that these paths start at

    def __post_init__(self) -> None:
        require_inside(self.below or "run")


# Numbered. Of those that were made during an attempt, only the newest counts.
OWN_FILES = Kind("files", RunFilesRecord)
OUTER_FILES = Kind("outer-files", RunFilesRecord)
LEFT_OUT = Kind("left-out", list[LeftOutRecord])
_OCCASION = re.compile(r"-(?P<how>with|after)(?P<seen>\d+)")


def files_prefix(ledger: Ledger) -> str:
    return f"{run_prefix(ledger.home)}_files/"


def key_of(ledger: Ledger, file: RunFileRecord) -> str:
    return f"{files_prefix(ledger)}{file.blake3[:16]}/{escape_non_utf8(file.path)}"


def levels_up(path: str) -> int:
    return path.split("/").count("..")


def _levels(files: Sequence[FileEntry]) -> int:
    return max((levels_up(file.path) for file in files), default=0)


def _token_of(place: Place) -> str:
    """How a record's name says which folder it is from."""
    return short_hash(*place, size=4)


def archive_changed(
    ledger: Ledger,
    place: Place,
    scan: RunScan,
    files: Sequence[FileEntry],
    turn: Callable[[], AbstractContextManager[Lock]],
    *,
    anew: bool,
) -> None:
    """Those that are neither as in the newest record, nor as in the newest from this folder.

    Files are sent before the `turn` under the run's lock, in which none can be tidied away.
    """
    access_of = access_at(scan.source, scan.root)
    own = [file for file in files if not file.path.startswith("../")]
    outer = [file for file in files if file.path.startswith("../")]
    for kind, batch in [(OWN_FILES, own), *([(OUTER_FILES, outer)] if outer else [])]:
        limits = [access_of(scan.locate(file.path)).limits for file in batch]
        stamp = short_hash([(file.path, file.size, file.mtime_ns) for file in batch], limits)
        folder = _token_of(place) + (f"-up{_levels(batch)}" if kind is OUTER_FILES else "")
        names = ledger.names(kind)
        from_here = [name for name in names if f"-{folder}-" in name]
        is_known = any(name.endswith(stamp) for name in names[-1:] + from_here[-1:])
        if not (batch or from_here) or (is_known and not anew):
            continue
        record = _store_files(ledger, scan, batch, anew)
        name = f"{folder}-{_occasion(ledger, scan, folder)}-{stamp}"
        with turn() as lock:
            stored = ledger.store.list(files_prefix(ledger))
            if any(key_of(ledger, file) not in stored for file in record.files):
                record = _store_files(ledger, scan, batch, False)
            ledger.list_again(kind)
            lock.check()
            ledger.append(kind, name, record)


def _occasion(ledger: Ledger, scan: RunScan, folder: str) -> str:
    """A save that is not archived may be the next job's first, so it does not count."""
    reports = read_reports(ledger)
    own = [each for each in reports if folder.startswith(_token_of(each.place))]
    has_save = any(ledger.has(MANIFESTS, v) for each in own for v in each.versions)
    how = "with" if (has_save if own else scan.checkpoints) else "after"
    return f"{how}{max((each.seen for each in reports), default=0)}"


def _store_files(
    ledger: Ledger, scan: RunScan, files: Sequence[FileEntry], anew: bool
) -> RunFilesRecord:
    top = scan.root.rsplit("/", _levels(files))[0]
    stored, records = {} if anew else ledger.store.list(files_prefix(ledger)), []
    access_of = access_at(scan.source, scan.root)
    for file in files:
        folder, path = scan.root, file.path
        while path.startswith("../"):
            folder, path = folder.rpartition("/")[0], path.removeprefix("../")
        location = f"{folder}/{path}"
        try:
            with scan.source.open(location) as stream:
                data = stream.read(file.size or 0)  # a log may have grown since
        except OSError:
            continue  # the next scan finds it gone, or counts it as unreadable
        path, access = location[len(top) + 1 :], access_of(location)
        record = RunFileRecord(path, len(data), file.mtime_ns, hash_of(data), access)
        if stored.get(key := key_of(ledger, record)) != len(data):
            ledger.store.put(key, data, access)
        ledger.store.permissions.restrict(key, access)
        records.append(record)
    return RunFilesRecord(records, scan.root[len(top) + 1 :])


def note_left_out(ledger: Ledger, entries: Sequence[LeftOut]) -> None:
    """For other machines. A log that grows changes nothing, so sizes are as first seen."""
    stamp, before = short_hash([(each.path, each.why) for each in entries]), ledger.names(LEFT_OUT)
    if (entries or before) and stamp not in before:
        ledger.write(LEFT_OUT, stamp, [LeftOutRecord(*each) for each in entries])
        ledger.remove(LEFT_OUT, before)


def noted_left_out(ledger: Ledger) -> list[LeftOut] | None:
    names = ledger.names(LEFT_OUT)
    records = ledger.read_or_warn(LEFT_OUT, names[-1]) if names else None
    return None if records is None else [LeftOut(r.path, r.why, r.files, r.size) for r in records]


def folder_of(name: str) -> str:
    """Of a record, with how far up it looked."""
    return _OCCASION.sub("", name[9:].rpartition("-")[0])


def in_force(
    ledger: Ledger, save: Version | None = None, versions: Sequence[Version] = ()
) -> list[tuple[Kind[RunFilesRecord], str]]:
    """Oldest first. A pass from further down does not see all that an earlier one stored.

    With a `save` and the run's `versions`, those of its attempt, if there are any.
    """
    own, outer = ledger.names(OWN_FILES), ledger.names(OUTER_FILES)
    if save:
        own, outer = (_of_attempt(names, save, versions) or names for names in (own, outer))
    newest = {tuple(re.findall(r"-up\d+-", name)): name for name in outer}
    return [
        *((OWN_FILES, name) for name in own[-1:]),
        *((OUTER_FILES, name) for name in sorted(newest.values())),
    ]


def _of_attempt(names: list[str], save: Version, versions: Sequence[Version]) -> list[str]:
    """Those made before the run went on otherwise. An emptied folder speaks for no earlier save."""
    job = [v for v in versions if v.job == save.job and v.sound]
    others = [v for v in versions if v.job != save.job and v.sound]
    series = [v for v in job if v.series == save.series]
    last = max((v.arrival for v in series if v.attempt == save.attempt), default=0)
    arrivals = (v.arrival for v in [*others, *series])
    end = min((arrival for arrival in arrivals if arrival > last), default=math.inf)

    def is_in_time(name: str) -> bool:
        made = _OCCASION.search(name)
        return made is None or int(made["seen"]) < (end if made["how"] == "with" else last)

    names = list(filter(is_in_time, names))
    places = {place for v in job for place, _ in v.presence} if others else ()
    folders = tuple(map(_token_of, places))
    return [name for name in names if folder_of(name).startswith(folders)] or names


def _from_below(path: str, below: str) -> str:
    names, way = path.split("/"), below.split("/") if below else []
    while way and way[0] == names[0] and len(names) > 1:
        del way[0], names[0]
    return "../" * len(way) + "/".join(names)


def archived_run_files(
    ledger: Ledger, save: Version | None = None, versions: Sequence[Version] = ()
) -> dict[str, RunFileRecord]:
    """Those in force, by their paths from the run's folder."""
    found: dict[str, RunFileRecord] = {}
    for kind, name in in_force(ledger, save, versions):
        if not (record := ledger.read_or_warn(kind, name)):
            ledger.list_again(kind)
            if not ledger.has(kind, name):  # it has been tidied away, so there are newer ones
                return archived_run_files(ledger, save, versions)
        else:
            files = {_from_below(f.path, record.below): f for f in record.files}
            seen = range(1, max(map(levels_up, files), default=0) + 1)
            found = {path: f for path, f in found.items() if levels_up(path) not in seen} | files
    return found


def check_run_files(ledger: Ledger) -> None:
    """Raises `DamagedObjectError` unless the newest of them can be restored."""
    for kind, name in in_force(ledger):
        ledger.read(kind, name)
    for file in archived_run_files(ledger).values():
        if not ledger.store.permissions.is_closed(key_of(ledger, file)):
            fetch_run_file(ledger, file)


def fetch_run_file(ledger: Ledger, file: RunFileRecord) -> bytes:
    return fetch_checked(ledger, key_of(ledger, file), file.blake3)

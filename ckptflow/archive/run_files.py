"""A run's configs, tokenizers and other small files, stored again whenever they change.

Those of the run's own folder and those around it have records of their own, since only a scan
from further up sees the latter.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta

from ckptflow.archive.layout import run_prefix, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import Count, Kind, Number, Record, Text, require_inside
from ckptflow.errors import DamagedObjectError
from ckptflow.model.saves import FileEntry
from ckptflow.model.versions import Place
from ckptflow.scan.result import RunScan


class RunFileRecord(Record, frozen=True):
    path: Text
    size: Count
    mtime_ns: Number
    blake3: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]

    def __post_init__(self) -> None:
        require_inside(self.path)


class RunFilesRecord(Record, frozen=True):
    files: list[RunFileRecord]
    below: Text = ""  # the run's folder, seen from the one that these paths start at

    def __post_init__(self) -> None:
        require_inside(self.below or "run")


# Numbered, and only the newest counts.
OWN_FILES = Kind("files", RunFilesRecord)
OUTER_FILES = Kind("outer-files", RunFilesRecord)
_Batch = tuple[Kind[RunFilesRecord], str, list[FileEntry]]  # with the record's name


def _hash(data: bytes) -> str:
    from blake3 import blake3

    return blake3(data).hexdigest()


def _key(run: str, file: RunFileRecord) -> str:
    return f"{run_prefix(run)}_files/{file.blake3[:16]}/{file.path}"


def changed_batches(
    ledger: Ledger, scan: RunScan, place: Place, files: Sequence[FileEntry], *, anew: bool = False
) -> Iterator[_Batch]:
    """Those that are neither as in the newest record, nor as in the newest from this folder."""
    folder = short_hash(*place, size=4)
    own = [file for file in files if not file.path.startswith("../")]
    outer = [file for file in files if file.path.startswith("../")]
    for kind, batch in [(OWN_FILES, own), *([(OUTER_FILES, outer)] if scan.home else [])]:
        stamp = short_hash([(file.path, file.size, file.mtime_ns) for file in batch])
        names = ledger.names(kind)
        from_here = [name for name in names if f"-{folder}-" in name]
        is_known = any(name.endswith(stamp) for name in names[-1:] + from_here[-1:])
        if (batch or from_here) and (anew or not is_known):
            yield kind, f"{folder}-{stamp}", batch


def archive_batch(ledger: Ledger, scan: RunScan, batch: _Batch, *, anew: bool = False) -> None:
    kind, name, files = batch
    top = scan.home if kind is OUTER_FILES else scan.root
    stored, records = {} if anew else ledger.store.list(f"{run_prefix(ledger.run)}_files/"), []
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
        record = RunFileRecord(location[len(top) + 1 :], len(data), file.mtime_ns, _hash(data))
        if stored.get(key := _key(ledger.run, record)) != len(data):
            ledger.store.put(key, data)
        records.append(record)
    ledger.append(kind, name, RunFilesRecord(records, scan.root[len(top) + 1 :]))


def check_run_files(ledger: Ledger) -> None:
    """Raises `DamagedObjectError` unless the newest of them can be restored."""
    for record in filter(None, map(ledger.newest, (OWN_FILES, OUTER_FILES))):
        for file in record.files:
            fetch_run_file(ledger, file)


def fetch_run_file(ledger: Ledger, file: RunFileRecord) -> bytes:
    key = _key(ledger.run, file)
    data = ledger.store.get(key)
    if data is None:
        raise DamagedObjectError(f"{ledger.store.uri(key)} is missing", "missing_file")
    if _hash(data) != file.blake3:
        raise DamagedObjectError(f"{ledger.store.uri(key)} does not match its hash")
    return data

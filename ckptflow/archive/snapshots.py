"""Pointer and state files, archived together each time one of them changes."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckptflow.archive.layout import run_prefix, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import SNAPSHOTS, SnapshotRecord, StateFileRecord
from ckptflow.errors import DamagedObjectError, SourceChangedError
from ckptflow.model.checkpoints import StateFile
from ckptflow.model.versions import Place
from ckptflow.scan.result import RunScan
from ckptflow.sources.local import access_at


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A run's state files as read from its folder."""

    contents: Mapping[str, bytes]
    record: SnapshotRecord
    folder: str  # a hash of the place that they were read from


def hash_of(data: bytes) -> str:
    from blake3 import blake3

    return blake3(data).hexdigest()


def take_snapshot(scan: RunScan, place: Place) -> Snapshot:
    links = {
        link: target
        for link, target in scan.links.items()
        if scan.source.resolve(scan.locate(link)) == scan.source.resolve(scan.locate(target))
    }
    contents, files, access_of = {}, [], access_at(scan.source, scan.root)
    for file in scan.state_files:
        location = scan.locate(file.path)
        try:
            with scan.source.open(location) as stream:
                data, now = stream.read(), scan.source.stat(location)
        except PermissionError:
            continue  # the scan has reported it
        except OSError as error:
            raise SourceChangedError(f"{location}: {error.strerror}") from None
        if (len(data), now.mtime_ns) != (file.size, file.mtime_ns):
            raise SourceChangedError(f"{location} changed while it was being read")
        contents[file.path] = data
        files.append(StateFileRecord(file.path, file.mtime_ns, hash_of(data), access_of(location)))
    record = SnapshotRecord(
        files=files,
        pointers=dict(scan.pointers),
        pointed_at=scan.pointed_at,
        pointed_in=(place.host, scan.root),
        links=links,
        linked=scan.linked,
        digest=short_hash([(f.path, f.blake3) for f in files], sorted(links.items()), scan.linked),
    )
    return Snapshot(contents, record, short_hash(*place, size=4))


def is_archived(ledger: Ledger, snapshot: Snapshot) -> bool:
    """Whether it is the newest snapshot, or the newest one from this folder."""
    names = ledger.names(SNAPSHOTS)
    from_here = [name for name in names if f"-{snapshot.folder}-" in name]
    if not (from_here or snapshot.contents or snapshot.record.linked):
        return True  # there is nothing to say, and nothing to take back
    return any(name.endswith(snapshot.record.digest) for name in names[-1:] + from_here[-1:])


def files_prefix(ledger: Ledger) -> str:
    return f"{run_prefix(ledger.home)}_state/"


def _key(ledger: Ledger, digest: str, path: str) -> str:
    return f"{files_prefix(ledger)}{digest}/{path}"


def archive_snapshot(ledger: Ledger, snapshot: Snapshot, *, anew: bool = False) -> None:
    digest = snapshot.record.digest
    for file in snapshot.record.files:
        ledger.store.put(_key(ledger, digest, file.path), snapshot.contents[file.path], file.access)
    if anew or not is_archived(ledger, snapshot):
        ledger.append(SNAPSHOTS, f"{snapshot.folder}-{digest}", snapshot.record)


def fetch_state_files(ledger: Ledger, record: SnapshotRecord) -> dict[str, StateFile]:
    def fetch(file: StateFileRecord) -> bytes:
        return fetch_checked(ledger, _key(ledger, record.digest, file.path), file.blake3)

    return {file.path: StateFile(fetch(file), file.mtime_ns) for file in record.files}


def fetch_checked(ledger: Ledger, key: str, blake3: str) -> bytes:
    if (data := ledger.store.get(key)) is None:
        raise DamagedObjectError(f"{ledger.store.uri(key)} is missing", "missing_file")
    if hash_of(data) != blake3:
        raise DamagedObjectError(f"{ledger.store.uri(key)} does not match its hash")
    return data

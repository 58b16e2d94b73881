"""Pointer and state files, archived together each time one of them changes."""

import os
from dataclasses import dataclass
from typing import Any

from ckptflow.archive.layout import run_prefix, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import require_inside
from ckptflow.errors import DamagedObjectError, SourceChangedError
from ckptflow.model.history import Place
from ckptflow.model.saves import RunScan


@dataclass(frozen=True, slots=True)
class StateFiles:
    """A run's state files as read from its folder."""

    contents: dict[str, bytes]
    record: dict[str, Any]
    suffix: str  # names the folder and the content


def _hash(data: bytes) -> str:
    from blake3 import blake3

    return blake3(data).hexdigest()


def read_state_files(scan: RunScan, place: Place) -> StateFiles:
    links = {
        link: target
        for link, target in scan.links.items()
        if os.path.realpath(scan.root / link) == str(scan.root / target)
    }
    contents, files = {}, []
    for file in scan.state_files:
        try:
            with open(scan.root / file.path, "rb") as stream:
                data, now = stream.read(), os.fstat(stream.fileno())
        except PermissionError:
            continue  # the scan has reported it
        except OSError as error:
            raise SourceChangedError(f"{scan.root / file.path}: {error.strerror}") from None
        if (len(data), now.st_mtime_ns) != (file.size, file.mtime_ns):
            raise SourceChangedError(f"{scan.root / file.path} changed while it was being read")
        contents[file.path] = data
        files.append({"path": file.path, "mtime_ns": file.mtime_ns, "blake3": _hash(data)})
    digest = short_hash(
        [(file["path"], file["blake3"]) for file in files], sorted(links.items()), scan.linked
    )
    record = {
        "files": files,
        "pointers": dict(scan.pointers),
        "pointed_at": scan.pointed_at,
        "pointed_in": (place.host, str(scan.root)),
        "links": links,
        "linked": scan.linked,
        "digest": digest,
    }
    return StateFiles(contents, record, f"{short_hash(*place, size=4)}-{digest}")


def is_archived(ledger: Ledger, state: StateFiles) -> bool:
    """Whether it is the newest snapshot, or the newest one from this folder."""
    folder, digest = state.suffix.split("-")
    names = ledger.names("state")
    from_here = [name for name in names if f"-{folder}-" in name]
    if not (from_here or state.contents or state.record["linked"]):
        return True  # there is nothing to say, and nothing to take back
    return any(name.endswith(digest) for name in names[-1:] + from_here[-1:])


def _key(run: str, digest: str, path: str) -> str:
    return f"{run_prefix(run)}_state/{digest}/{path}"


def archive_state_files(ledger: Ledger, state: StateFiles) -> None:
    for path, data in state.contents.items():
        ledger.store.put(_key(ledger.run, state.record["digest"], path), data)
    if not is_archived(ledger, state):
        ledger.write("state", ledger.next_name("state", state.suffix), state.record)


def fetch_state_files(ledger: Ledger, record: dict[str, Any]) -> dict[str, tuple[bytes, int]]:
    """A snapshot's files with their mtimes, checked against their hashes."""
    fetched = {}
    try:
        for file in record["files"]:
            key = _key(ledger.run, require_inside(record["digest"]), require_inside(file["path"]))
            data = ledger.store.get(key)
            if data is None:
                raise DamagedObjectError(f"{ledger.store.uri(key)} is missing", "missing_file")
            if _hash(data) != file["blake3"]:
                raise DamagedObjectError(f"{ledger.store.uri(key)} does not match its hash")
            fetched[file["path"]] = (data, int(file["mtime_ns"]))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        where = ledger.store.uri(f"{ledger.prefix}state")
        raise DamagedObjectError(f"a record in {where} is not valid: {error}") from None
    return fetched

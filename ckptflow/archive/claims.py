"""A process says which versions it uploads or deletes, so that it can do so without the lock.

It writes its claim, lists the claims again, and backs off from what another live one names. A
lease runs out after a minute but a claim does not, so a request that lands late still does no harm.
"""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptflow.archive.layout import is_piece, pieces_prefix, run_prefix, short_hash
from ckptflow.archive.ledger import CLAIMS_FOLDER, Ledger
from ckptflow.archive.manifest import owner_of
from ckptflow.archive.records import Kind, Record
from ckptflow.errors import CkptflowError, DamagedObjectError, LockError
from ckptflow.log import log
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.versions import Place, Version
from ckptflow.stores.base import Store
from ckptflow.stores.holder import Holder, is_dead, this_process
from ckptflow.stores.keys import is_key
from ckptflow.stores.locks import uptime

LIFETIME = 2 * 86400.0  # seconds
_REFRESH = 3600.0
_held: set[str] = set()  # the keys of the claims that this process is working on


class UploadRecord(Record, frozen=True):
    keys: list[str]
    files: str | None = None  # `files_stamp` of what is sent; None if that is not known
    is_new: bool = True  # False if the keys held data before, which a sweep must never take

    @classmethod
    def of(cls, ledger: Ledger, row: Version) -> "UploadRecord":
        is_new = row.archived_at is None or row.expired_at is not None
        return cls(ledger.data_keys(row, row.checkpoint.files), files_stamp(row.checkpoint), is_new)


class ClaimRecord(Record, frozen=True, omit_defaults=True):
    holder: Holder | None  # None if nobody can tell when its requests have ended
    place: Place | None
    at: float
    uploading: dict[str, UploadRecord] = {}  # noqa: RUF012 - msgspec copies it
    deleting: dict[str, list[str]] = {}  # noqa: RUF012
    is_decided: bool = False  # until then its manifests may be gone, but none of its data
    has_backlog_lock: bool = False
    given_up: bool = False
    forgets: bool = False  # the whole run is being deleted
    borrowing: tuple[str, ...] = ()  # the versions whose pieces its uploads may use
    is_slimming: bool = False  # its `deleting` versions lose only those keys

    @property
    def losing_data(self) -> set[str]:
        """Also the versions that are long gone, but whose last pieces go only now."""
        keys = (key for each in self.deleting.values() for key in each)
        return {*self.deleting, *(owner_of(key) for key in keys if is_piece(key))}


CLAIMS = Kind(CLAIMS_FOLDER, ClaimRecord)


class Claim(NamedTuple):
    name: str
    record: ClaimRecord
    is_live: bool

    @property
    def holder(self) -> str:
        return str(self.record.holder or "an earlier process")


def files_stamp(save: Checkpoint) -> str:
    """Equal only for the very same files. One version id can stand for different bytes."""
    return short_hash([(file.path, file.size, file.mtime_ns, file.token) for file in save.files])


def own_keys(ledger: Ledger, version_id: str, keys: Iterable[str]) -> list[str]:
    """A record is not trusted to name only what belongs to its version, or may be shared."""
    data, pieces = f"{run_prefix(ledger.home)}_data/", pieces_prefix(ledger.prefix)
    return [
        key
        for key in keys
        if key.startswith(data) and is_key(key)
        if key[len(data) :].split("/")[0].endswith(f"-{version_id}") or key.startswith(pieces)
    ]


def read_claims(ledger: Ledger, *, but: str | None = None) -> list[Claim]:
    """Those that the ledger has listed."""
    claims = []
    for name in ledger.names(CLAIMS):
        try:
            if name != but and (record := ledger.read(CLAIMS, name)):
                claims.append(
                    Claim(name, record, is_live(ledger.store, ledger.key(CLAIMS, name), record))
                )
        except DamagedObjectError as error:
            log.warning(f"{error}. It is passed over.")
            claims.append(Claim(name, ClaimRecord(None, None, 0), False))
    return claims


def live_claims(ledger: Ledger, *, but: str | None = None) -> list[Claim]:
    """Those that exist now."""
    ledger.list_again(CLAIMS)
    return [claim for claim in read_claims(ledger, but=but) if claim.is_live]


def is_live(store: Store, key: str, record: ClaimRecord) -> bool:
    holder = record.holder
    if record.given_up or (holder and is_dead(holder)):
        return False
    if holder and holder.pid_space and holder == this_process():
        return key in _held
    return abs(time.time() - record.at) < LIFETIME or store.age(key) < LIFETIME


def obstacle(claims: Iterable[Claim], row: Version) -> Claim | None:
    """The live claim that forbids sending these files under this id."""
    for claim in claims:
        sent = claim.record.uploading.get(row.id)
        differs = sent is not None and sent.files not in (None, files_stamp(row.checkpoint))
        if claim.is_live and (differs or row.id in claim.record.losing_data):
            return claim
    return None


def reserved_ids(ledger: Ledger, place: Place, saves: Iterable[Checkpoint] = ()) -> frozenset[str]:
    """The ids that no save of this folder may be uploaded under.

    Given the folder's `saves`, an upload is told by its files instead of its place. Then a save
    keeps its id on another node of a shared disk, and loses it when it is saved over.
    """
    records = [claim.record for claim in read_claims(ledger) if claim.is_live]
    stamps = {files_stamp(save) for save in saves} if records else set()
    reserved = {version_id for record in records for version_id in record.losing_data}
    return frozenset(reserved).union(
        version_id
        for record in records
        for version_id, sent in record.uploading.items()
        if sent.files is not None
        if (sent.files not in stamps if stamps else record.place != place)
    )


class OwnClaim:
    def __init__(self, ledger: Ledger, place: Place | None) -> None:
        self.ledger = ledger  # whoever loads the run anew puts the new ledger here
        self.name = uuid.uuid4().hex
        self.record = ClaimRecord(this_process(), place, 0)
        self._written_at: float | None = None

    def note(self, **changes: Any) -> None:
        """Change it, to be stored with the next write."""
        self.record = replace(self.record, **changes)

    def write(self, **changes: Any) -> None:
        began = uptime()
        if self._written_at is not None and began - self._written_at > LIFETIME / 2:
            where = self.ledger.store.uri(self.ledger.key(CLAIMS, self.name))
            raise LockError(f"The claim {where} was not renewed in time. Run again.")
        self.note(at=time.time(), **changes)
        self.ledger.write(CLAIMS, self.name, self.record)
        self._written_at = began

    def keep_alive(self) -> None:
        if self._written_at is not None and uptime() - self._written_at > _REFRESH:
            self.write()

    def rivals(self) -> list[Claim]:
        return live_claims(self.ledger, but=self.name)

    def end(self) -> None:
        """What it still names is left for a sweep."""
        if self._written_at is None:
            return
        if self.record.uploading or self.record.deleting:
            self.write(given_up=self.record.holder is not None)
        else:
            self.ledger.remove(CLAIMS, [self.name])


@contextmanager
def claiming(ledger: Ledger, place: Place | None = None) -> Iterator[OwnClaim]:
    """A claim that names nothing yet, and is not stored until it is written."""
    claim = OwnClaim(ledger, place)
    _held.add(key := ledger.key(CLAIMS, claim.name))
    try:
        yield claim
    except BaseException:
        with suppress(CkptflowError):  # then it ends with this process
            claim.end()
        raise
    else:
        claim.end()
    finally:
        _held.discard(key)

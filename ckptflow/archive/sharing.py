"""Who uses a run's compressed pieces. One is deleted only when no version can need it again."""

from collections.abc import Iterable, Iterator, Mapping

from ckptflow.archive.claims import CLAIMS, live_claims, read_claims
from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest, owner_of
from ckptflow.archive.records import EXPIRED, INHERITED, MANIFESTS, Kind, ManifestRecord
from ckptflow.errors import ColdObjectError, DamagedObjectError
from ckptflow.log import log
from ckptflow.stores.parallel import in_parallel

_AT_ONCE = 16  # manifests in memory
_Holder = tuple[str, Kind[ManifestRecord], bool]  # a version, its record, and whether it is stored


def still_needed(stale: Ledger, keys: set[str], own_claim: str) -> tuple[set[str], set[str]]:
    """Of these pieces, those in use, and those that a later look may show to be free.

    Call it once a claim has decided to delete them, and their manifests are gone. A new version
    gets its pieces only from stored ones, which stay until it has a manifest. So once a look shows
    no version that has not been read, every user is known, and what each inherits is noted.
    """
    ledger, seen, heirs = Ledger(stale.store, stale.run, stale.home), set[_Holder](), _Heirs()
    used, in_doubt = set[str](), set[str]()
    while new := _holders(ledger, own_claim) - seen:
        seen |= new
        for (version_id, kind, is_stored), manifest in _read(ledger, new):
            if isinstance(manifest, Manifest):
                found = keys.intersection(piece.key for piece in manifest.pieces)
                (used if is_stored else in_doubt).update(found)
                if is_stored:
                    heirs.add(manifest)
            elif kind is not EXPIRED or ledger.store.head(ledger.key(kind, version_id)):
                log.warning(f"{ledger.run}: shared pieces stay for now, since {manifest}.")
                return set(), keys
    busy = {v for claim in live_claims(ledger, but=own_claim) for v in claim.record.uploading}
    in_doubt.update(key for key in keys if owner_of(key) in busy)
    _note_inherited(stale, heirs.inherited())
    return used, in_doubt - used


def recount_inherited(ledger: Ledger, own_claim: str) -> None:
    """A version that is archived again takes back the pieces that it once added."""
    if ledger.names(INHERITED):
        still_needed(ledger, set(), own_claim)


def _holders(ledger: Ledger, own_claim: str) -> set[_Holder]:
    """The stored versions, and those whose expiry or slimming may yet be called off."""
    # Claims before and after: a manifest goes after its claim is written, and is back before
    # that is removed.
    ledger.list_again(CLAIMS)
    claims = read_claims(ledger, but=own_claim)
    ledger.list_again()
    claims += read_claims(ledger, but=own_claim)
    undecided = {v for each in claims if not each.record.is_decided for v in each.record.deleting}
    returning = {v for each in claims if each.is_live for v in each.record.uploading}
    holders = {(v, ledger.kind_of(v), True) for v in ledger.names(MANIFESTS)}
    holders |= {(v, MANIFESTS, False) for v in undecided if ledger.has(MANIFESTS, v)}
    return holders | {
        (v, EXPIRED, False)
        for v in {*undecided, *returning, *ledger.held}
        if ledger.kind_of(v) is EXPIRED
    }


def _read(ledger: Ledger, holders: set[_Holder]) -> Iterator[tuple[_Holder, Manifest | Exception]]:
    def read(holder: _Holder) -> Manifest | Exception:
        try:
            return ledger.read_manifest(holder[1], holder[0])
        except (DamagedObjectError, ColdObjectError) as error:
            return error

    left = list(holders)
    while some := left[:_AT_ONCE]:
        del left[:_AT_ONCE]
        yield from zip(some, in_parallel(read, some), strict=True)


class _Heirs:
    """A piece counts for the version that added it or, after that, for its oldest user."""

    def __init__(self) -> None:
        self._borrowed: dict[str, tuple[float, str, int]] = {}
        self._whole: set[str] = set()
        self._left_to_slimmed: set[str] = set()

    def add(self, manifest: Manifest) -> None:
        row = manifest.version
        self._whole.update([row.id] if manifest.pieces and not row.slimming else [])
        for piece in manifest.pieces:
            if owner_of(piece.key) != row.id:
                user = (row.saved_at or manifest.archived_at, row.id, piece.size)
                self._borrowed[piece.key] = min(user, self._borrowed.get(piece.key, user))
            elif row.slimming:
                self._left_to_slimmed.add(piece.key)

    def inherited(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for key, (_, version_id, size) in self._borrowed.items():
            if owner_of(key) not in self._whole and key not in self._left_to_slimmed:
                sizes[version_id] = sizes.get(version_id, 0) + size
        return sizes


def read_inherited(ledger: Ledger) -> dict[str, int]:
    names = ledger.names(INHERITED)
    return (ledger.read_or_warn(INHERITED, names[-1]) if names else None) or {}


def _note_inherited(ledger: Ledger, sizes: Mapping[str, int]) -> None:
    """Under a name that changes with it, so that a listing shows the change."""
    names, digest = ledger.names(INHERITED), short_hash(sorted(sizes.items()))
    if (names or sizes) and not (names and names[-1].endswith(digest)):
        ledger.append(INHERITED, digest, dict(sizes))
        ledger.remove(INHERITED, names)


def freed_bytes(going: Iterable[Manifest], staying: Iterable[Manifest]) -> int:
    """What only the first use."""
    sizes = {each.key: each.size for manifest in going for each in manifest.in_store}
    for manifest in staying:
        for each in manifest.in_store:
            sizes.pop(each.key, None)
    return sum(sizes.values())

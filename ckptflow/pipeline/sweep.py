"""Finishes or undoes what interrupted uploads and expiries left.

Data without a manifest is deleted only if a claim names it. So data whose manifest was lost by
accident, perhaps the only copy, is never touched.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from ckptflow.archive.claims import (
    CLAIMS,
    Claim,
    OwnClaim,
    UploadRecord,
    claiming,
    own_keys,
    read_claims,
)
from ckptflow.archive.layout import is_piece, pieces_prefix, run_prefix
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import EXPIRED, MANIFESTS, MARKS, SLIMMED
from ckptflow.archive.sharing import still_needed
from ckptflow.errors import DamagedObjectError
from ckptflow.log import log
from ckptflow.pipeline.deleting import take_back_if_swept
from ckptflow.runs.loading import after_writing
from ckptflow.runs.state import RunState
from ckptflow.stores.base import Lock
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.confirm import absent_keys


@dataclass(frozen=True, slots=True)
class _Work:
    put_back: Sequence[Manifest]
    delete: dict[str, list[str]]  # keys by version
    abort: dict[str, list[str]]
    done: Sequence[Claim]  # those that have nothing left to say afterwards

    def __bool__(self) -> bool:
        return bool(self.put_back or self.delete or self.done)


def sweep(
    state: RunState, *, resuming: Collection[str] | None, timeout: float | None = None
) -> RunState:
    """Uploads of the versions in `resuming` are left to be resumed; with None, all uploads are."""
    run, ledger = state.run, state.ledger
    ledger.upgrade()
    if not _find_work(ledger, read_claims(ledger), resuming):
        return state
    with claiming(ledger) as claim:
        with run.workspace.lock(run.name, timeout) as lock:
            if not lock.exclusive:  # what looks abandoned may be another pass's
                return state
            work = _decide(claim, lock, resuming)
        in_parallel(partial(_abort_uploads, ledger), work.abort.values())
        delete_data(claim)
        ledger.remove(CLAIMS, [each.name for each in work.done])
    return after_writing(state)


def delete_data(claim: OwnClaim) -> None:
    """What the claim has decided on, but for what other versions share. It needs no lock.

    Pieces that may still be needed stay in the claim, for a later sweep.
    """
    ledger = claim.ledger
    claim.keep_alive()
    gone = [v for v in claim.record.deleting if not ledger.has(MANIFESTS, v)]
    ledger.remove(MARKS, gone)
    # Also the pieces that no manifest names, since their upload was cut short.
    listings = in_parallel(ledger.store.list, map(ledger.pieces_of, gone))
    added = dict(zip(gone, listings, strict=True))
    deleting = {v: {*keys, *added.get(v, ())} for v, keys in claim.record.deleting.items()}
    keys, in_doubt = {key for each in deleting.values() for key in each}, set[str]()
    if pieces := set(filter(is_piece, keys)):
        used, in_doubt = still_needed(ledger, pieces, claim.name)
        keys -= used | in_doubt
    if keys:
        ledger.store.delete(sorted(keys))
    ledger.remove(SLIMMED, gone)
    left = {v: sorted(each & in_doubt) for v, each in deleting.items() if each & in_doubt}
    claim.note(deleting=left)


def _decide(claim: OwnClaim, lock: Lock, resuming: Collection[str] | None) -> _Work:
    ledger = claim.ledger
    ledger.list_again()
    lock.check()
    work = _find_work(ledger, read_claims(ledger), resuming)
    if work.delete or work.put_back:
        returning = {each.version.id: UploadRecord([], is_new=False) for each in work.put_back}
        claim.write(deleting=work.delete, uploading=returning, is_decided=True)
        # Claims first: an upload ends by writing its manifest and then removing its claim.
        ledger.list_again(CLAIMS)
        claims = read_claims(ledger, but=claim.name)
        ledger.list_again()
        # Until the lease is confirmed this claim has decided nothing: the older ones still stand.
        claim.note(deleting={}, uploading={})
        now = _find_work(ledger, claims, resuming)
        lock.check()
        work = _Work(
            [each for each in now.put_back if each.version.id in returning],
            {v: keys for v, keys in now.delete.items() if v in work.delete},
            now.abort,
            [each for each in now.done if each in work.done],
        )
        _put_back(ledger, lock, work.put_back)
        claim.note(deleting=work.delete)
    lock.check()
    # An expiry that stopped before it took the manifest. A pinned version keeps the copy, in case
    # the request to delete its manifest is still on its way.
    named = {v for each in work.done if not each.is_live for v in _versions(each)}
    ledger.remove(EXPIRED, [v for v in named - ledger.held if ledger.has(MANIFESTS, v)])
    ledger.remove(SLIMMED, _called_off(ledger, work.done))
    _shorten(ledger, [each for each in read_claims(ledger) if each not in work.done])
    return work


def _called_off(ledger: Ledger, claims: Iterable[Claim]) -> list[str]:
    """The versions whose slimming was never decided, so that they still have all their data.

    A claim that was written late may name one that another process has slimmed meanwhile.
    """
    records = (each.record for each in claims if each.record.is_slimming)
    named = {v for record in records if not record.is_decided for v in record.deleting}
    for each in read_claims(ledger) if named else ():
        named -= each.record.deleting.keys() if each.record.is_decided else set()

    def has_lost_data(version_id: str) -> bool:
        try:
            full = ledger.read_manifest(MANIFESTS, version_id)
        except DamagedObjectError:
            return True
        return bool(absent_keys(ledger.store, full.objects))

    return [v for v in sorted(named) if ledger.has(SLIMMED, v) and not has_lost_data(v)]


def _versions(claim: Claim) -> set[str]:
    return {*claim.record.uploading, *claim.record.deleting}


def _find_work(ledger: Ledger, claims: Sequence[Claim], resuming: Collection[str] | None) -> _Work:
    live = [each for each in claims if each.is_live]
    busy = {v for each in live for v in _versions(each)}
    put_back = _to_put_back(ledger, claims)
    returning, held = {each.version.id for each in put_back}, ledger.held
    delete: dict[str, list[str]] = {}
    abort: dict[str, list[str]] = {}
    done = [each for each in live if _is_fulfilled(ledger, each)]
    for claim in (each for each in claims if not each.is_live):
        record, waiting = claim.record, False
        for version_id in _versions(claim):
            sent, is_stored = record.uploading.get(version_id), ledger.has(MANIFESTS, version_id)
            is_resumed = sent is not None if resuming is None else version_id in resuming
            if version_id in busy or (is_resumed and not is_stored):
                waiting = waiting or version_id not in returning
                continue
            keys = own_keys(ledger, version_id, sent.keys if sent else record.deleting[version_id])
            if sent:
                abort.setdefault(version_id, []).extend(keys)
            is_wanted = version_id in returning or (not sent and version_id in held)
            if not (is_stored or is_wanted) and _may_go(ledger, claim, version_id):
                delete.setdefault(version_id, []).extend(keys)
            elif is_stored and not sent and record.is_decided:
                is_slimmed = record.is_slimming and ledger.has(SLIMMED, version_id)
                if keys := [key for key in keys if is_slimmed or is_piece(key)]:
                    delete.setdefault(version_id, []).extend(keys)
        done += [] if waiting else [claim]
    return _Work(put_back, delete, abort, done)


def _may_go(ledger: Ledger, claim: Claim, version_id: str) -> bool:
    sent = claim.record.uploading.get(version_id)
    if claim.record.is_slimming:
        return ledger.has(EXPIRED, version_id)
    return sent.is_new if sent else claim.record.is_decided


def _to_put_back(ledger: Ledger, claims: Sequence[Claim]) -> list[Manifest]:
    """Versions that lost their manifest to an expiry that did not hold, and still have their data.

    An expiry is decided within one hold of the lock. So whoever holds the lock and finds one
    undecided knows that it never will be, even if its process lives.
    """
    wanted = ledger.held
    undecided = (c.record for c in claims if not (c.record.is_decided or c.record.is_slimming))
    wanted.update(v for record in undecided for v in record.deleting)
    for each in claims:
        if each.is_live and each.record.is_decided:
            wanted -= each.record.deleting.keys()
        elif each.is_live:
            wanted -= each.record.uploading.keys()
    expired = [v for v in sorted(wanted) if ledger.has(EXPIRED, v) and not ledger.has(MANIFESTS, v)]
    copies = [m for m in in_parallel(ledger.try_manifest, expired) if isinstance(m, Manifest)]
    absent = absent_keys(ledger.store, [stored for each in copies for stored in each.objects])
    return [each for each in copies if absent.isdisjoint(stored.key for stored in each.in_store)]


def _put_back(ledger: Ledger, lock: Lock, copies: Sequence[Manifest]) -> None:
    manifests = [replace(each, expiry=None) for each in copies]
    with take_back_if_swept(ledger, manifests):
        in_parallel(ledger.commit, manifests)
        lock.check()
    for each in manifests:
        log.info(f"{ledger.run}: {each.version.name} is back, since its expiry was called off.")


def _is_fulfilled(ledger: Ledger, claim: Claim) -> bool:
    """A claim without a holder only guards data until that has a manifest."""
    uploads = claim.record.uploading
    return claim.record.holder is None and all(ledger.has(MANIFESTS, v) for v in uploads)


def _shorten(ledger: Ledger, claims: Iterable[Claim]) -> None:
    for name, record, is_live in claims:
        left = {v: sent for v, sent in record.uploading.items() if not ledger.has(MANIFESTS, v)}
        if is_live and record.holder is None and left != record.uploading:
            ledger.write(CLAIMS, name, structs.replace(record, uploading=left))


def _abort_uploads(ledger: Ledger, keys: list[str]) -> None:
    """Only below the version's own prefix: others may be uploading beside it."""
    data = f"{run_prefix(ledger.home)}_data/"
    for folder in {key.removeprefix(data).partition("/")[0] for key in keys}:
        ledger.store.abort_uploads(f"{data}{folder}/", known=keys)
        if (
            not ledger.store.traits.keeps_checksums
        ):  # in S3 a piece is one request, which leaves nothing
            ledger.store.abort_uploads(f"{pieces_prefix(data)}{folder.rpartition('-')[2]}/")

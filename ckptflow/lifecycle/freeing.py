"""Deletes the data that a claim has decided on, but for what other versions share."""

from collections.abc import Collection

from ckptflow.archive.claims import OwnClaim
from ckptflow.archive.layout import is_piece, pieces_prefix
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.marks import MARKS
from ckptflow.archive.records import MANIFESTS, SLIMMED
from ckptflow.archive.sharing import note_inherited, usage_of
from ckptflow.stores.parallel import in_parallel


def delete_data(claim: OwnClaim) -> None:
    """It needs no lock. Pieces that may still be needed stay in the claim, for a later sweep."""
    ledger = claim.ledger
    claim.keep_alive()
    gone = [v for v in claim.record.deleting if not ledger.has(MANIFESTS, v)]
    ledger.remove(MARKS, gone)
    added = _added_pieces(ledger, gone)
    deleting = {v: {*keys, *added.get(v, ())} for v, keys in claim.record.deleting.items()}
    keys, in_doubt = {key for each in deleting.values() for key in each}, set[str]()
    if pieces := set(filter(is_piece, keys)):
        usage = usage_of(ledger, pieces, claim.name)
        keys, in_doubt = keys - usage.used - usage.in_doubt, usage.in_doubt
        if usage.inherited is not None:
            note_inherited(ledger, usage.inherited)
    if keys:
        ledger.store.delete(sorted(keys))
    ledger.remove(SLIMMED, gone)
    left = {v: sorted(each & in_doubt) for v, each in deleting.items() if each & in_doubt}
    claim.note(deleting=left)


def _added_pieces(ledger: Ledger, versions: Collection[str]) -> dict[str, Collection[str]]:
    """Also those that no manifest names, since their upload was cut short."""
    folders = (f"{pieces_prefix(ledger.prefix)}{version_id}/" for version_id in versions)
    return dict(zip(versions, in_parallel(ledger.store.list, folders), strict=True))

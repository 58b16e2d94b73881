"""Which stored versions lend their pieces to new ones."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ckptflow.archive.claims import read_claims
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import MANIFESTS, SLIMMED
from ckptflow.errors import ColdObjectError, DamagedObjectError
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.versions import Version
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.objects import Shelf, StoredObject


def lenders_for(saves: Sequence[Checkpoint], known: Iterable[Version]) -> list[str]:
    """A tensor that did not change is in the save before, or in the one that this is a copy of.

    They are few, since they do not expire while an upload may use them.
    """
    rows = [row for row in known if row.compressed and row.restorable and not row.slimming]
    rows.sort(key=lambda row: (row.arrival, row.sequence or 0))
    families = {save.family or save.series for save in saves}
    names, steps = {save.name for save in saves}, {save.step for save in saves} - {None}
    latest = [row for row in rows if row.is_latest] + rows[-1:]
    names |= {row.checkpoint.best or "" for row in latest}
    lenders = [
        *latest,
        *{v.series: v for v in rows if (v.checkpoint.family or v.series) in families}.values(),
        *{v.name: v for v in rows if v.name in names or v.step in steps}.values(),
    ]
    return sorted({row.id for row in lenders})


def able_to_lend(ledger: Ledger, lenders: Sequence[str]) -> list[str]:
    """Those that have all their data, and are not about to lose it."""
    claims = read_claims(ledger) if lenders else []
    going = {*ledger.names(SLIMMED), *(v for each in claims for v in each.record.deleting)}
    return [each for each in lenders if ledger.has(MANIFESTS, each) and each not in going]


def shelf_of(ledger: Ledger, lenders: Iterable[str], interrupted: Iterable[str] = ()) -> Shelf:
    def pieces() -> Iterator[StoredObject]:
        for version_id in lenders:
            with suppress(DamagedObjectError, ColdObjectError):  # it would only have spared bytes
                yield from ledger.read_manifest(MANIFESTS, version_id).pieces

    begun = in_parallel(ledger.store.list, map(ledger.pieces_of, interrupted))
    return Shelf(pieces(), (key for each in begun for key in each))

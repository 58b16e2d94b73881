"""What the archive must confirm before one host of several may delete its share of a save."""

from ckptflow.archive.layout import data_prefix
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import MANIFESTS
from ckptflow.errors import CkptflowError
from ckptflow.model.versions import Version
from ckptflow.runs.state import RunState
from ckptflow.transfer.objects import StoredObject


def share_to_confirm(
    state: RunState, row: Version, whole: Manifest
) -> tuple[Manifest, tuple[StoredObject, ...]]:
    """The share's files, and the objects to confirm: its own, the next host's and any amiss.

    So each object is confirmed twice, and no host's work grows with the number of hosts.
    """
    ledger, node = state.ledger, state.run.node
    assert node
    paths = [file.path for file in row.checkpoint.files]
    as_sent = ledger.read_manifest(MANIFESTS, row.id) if row.slimming and row.stored else whole
    share = as_sent.as_held_by(node.number, paths)
    if not row.stored:
        return share, ()
    ranks = [v for v in state.history.save_of(row).versions if v.rank is not None]
    if row.rank is not None and not all(each.restorable for each in ranks):
        raise CkptflowError(f"{row.name} was not pruned: not every rank of its step is archived.")
    after = (node.number + 1) % node.total
    objects = [*whole.as_held_by(node.number, paths).objects]
    objects += (each for each, of in zip(whole.objects, whole.owners, strict=False) if of == after)
    for other in (each for each in ranks if each.rank == ((row.rank or 0) + 1) % len(ranks)):
        objects += ledger.manifest(other.id).objects
    sizes = ledger.store.list(data_prefix(whole.run, row.name, row.id))
    objects += (
        each for each in whole.objects if not each.pieces and sizes.get(each.key) != each.size
    )
    return share, tuple(dict.fromkeys(objects))

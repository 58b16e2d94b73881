"""Checks stored versions against their manifests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.errors import DamagedObjectError, Errors, distinct_errors
from ckptflow.runs.state import Run
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.confirm import confirm
from ckptflow.transfer.objects import StoredObject


@dataclass(frozen=True, slots=True)
class Checked:
    objects: int
    size: int
    damaged: Mapping[str, Sequence[DamagedObjectError]]  # by version
    errors: Errors  # objects of which nothing can be said, such as cold ones


def find_damage(run: Run, ledger: Ledger, version_ids: Sequence[str], *, deep: bool) -> Checked:
    damaged: dict[str, list[DamagedObjectError]] = {}
    owners: dict[str, str] = {}
    objects: list[StoredObject] = []
    errors = []
    manifests = in_parallel(ledger.try_manifest, version_ids)
    for version_id, manifest in zip(version_ids, manifests, strict=True):
        if isinstance(manifest, Manifest):
            objects += manifest.objects
            owners |= {stored.key: version_id for stored in manifest.objects}
        else:
            damaged[version_id] = [manifest]
    size, options = sum(stored.size for stored in objects), run.workspace.transfer
    with run.workspace.meter(f"verify {run.name}", size) as progress:
        wrong = confirm(ledger.store, objects, options, progress, level="deep" if deep else "quick")
    for stored, error in wrong:
        if isinstance(error, DamagedObjectError):
            damaged.setdefault(owners[stored.key], []).append(error)
        else:
            errors.append(error)
    return Checked(len(objects), size, damaged, distinct_errors(errors))

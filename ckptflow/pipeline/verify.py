"""Checks stored versions against their manifests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import Kind, Record
from ckptflow.errors import ColdObjectError, DamagedObjectError, Errors, distinct_errors
from ckptflow.log import log
from ckptflow.runs.state import Run
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import count
from ckptflow.transfer.confirm import Level, confirm, confirm_blocks
from ckptflow.transfer.objects import StoredObject
from ckptflow.transfer.sampling import Blocks


class ReadingRecord(Record, frozen=True):
    """What `verify` has read so far. Losing it only costs downloads."""

    etags: dict[str, str]  # see `confirm`
    next_sample: int | None = None  # a place on the ring of `sampling`


READING = Kind("reading", ReadingRecord)
READING_NAME = "verify"


@dataclass(frozen=True, slots=True)
class Checked:
    objects: Sequence[StoredObject]
    users: Mapping[str, Sequence[str]]  # the versions that need each key
    damaged: Mapping[str, Sequence[DamagedObjectError]]  # by version
    errors: Errors  # objects of which nothing can be said, such as cold ones
    cold: frozenset[str] = frozenset()  # the versions that need those


def reading_so_far(ledger: Ledger) -> ReadingRecord:
    is_there = ledger.has(READING, READING_NAME)
    return (ledger.read_or_warn(READING, READING_NAME) if is_there else None) or ReadingRecord({})


def find_damage(
    run: Run,
    ledger: Ledger,
    version_ids: Sequence[str],
    *,
    deep: bool,
    read_as: dict[str, str] | None = None,
) -> Checked:
    damaged: dict[str, list[DamagedObjectError]] = {}
    users: dict[str, list[str]] = {}
    found: dict[str, StoredObject] = {}
    errors = []
    manifests = in_parallel(ledger.try_manifest, version_ids)
    for version_id, manifest in zip(version_ids, manifests, strict=True):
        if isinstance(manifest, Manifest):
            for stored in manifest.in_store:
                found[stored.key] = stored
                users.setdefault(stored.key, []).append(version_id)
        else:
            damaged[version_id] = [manifest]
    objects = list(found.values())
    size, options = sum(stored.size for stored in objects), run.workspace.transfer
    read_as = reading_so_far(ledger).etags if read_as is None else read_as
    with run.workspace.meter(f"verify {run.name}", size) as progress:
        level: Level = "deep" if deep else "quick"
        wrong = confirm(ledger.store, objects, options, progress, level=level, read_as=read_as)
    for stored, error in wrong:
        if isinstance(error, DamagedObjectError):
            for version_id in users[stored.key]:
                damaged.setdefault(version_id, []).append(error)
        else:
            errors.append(error)
    cold = (users[each.key] for each, error in wrong if isinstance(error, ColdObjectError))
    return Checked(objects, users, damaged, distinct_errors(errors), frozenset().union(*cold))


def with_sample(run: Run, ledger: Ledger, found: Checked, blocks: Blocks) -> tuple[Checked, int]:
    """With the damage in these blocks, and how many bytes were read. Cold ones are passed over."""
    blocks = [block for block in blocks if {*found.users[block[0].key]} - {*found.damaged}]
    sizes = [(each.key, each.size if each.planes else span.size) for each, span in blocks]
    with run.workspace.meter(f"sample {run.name}", sum(size for _, size in sizes)) as progress:
        wrong = confirm_blocks(ledger.store, blocks, run.workspace.transfer, progress)
    damaged, cold = dict(found.damaged), set()
    for stored, error in wrong:
        if isinstance(error, DamagedObjectError):
            for version_id in found.users[stored.key]:
                damaged[version_id] = [*damaged.get(version_id, ()), error]
        else:
            cold.add(stored.key)
    if cold:
        log.info(f"{run.name}: the sample passes over {count(len(cold), 'cold object')}.")
    read = sum(size for key, size in sizes if key not in cold)
    return replace(found, damaged=damaged), read

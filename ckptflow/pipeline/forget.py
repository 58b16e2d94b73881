"""Deletes all that archive and catalog hold of a run: the manifests first, then the data.

It holds the run's lock throughout, so no manifest is written and no save is pruned meanwhile.
Its claim keeps uploads off the keys. The run stays listed until nothing else is left of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptflow.archive.claims import CLAIMS, Claim, OwnClaim, claiming, read_claims
from ckptflow.archive.layout import META, run_prefix
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.parts import Parts
from ckptflow.archive.records import EXPIRED, FINISHED, FORKS, MANIFESTS, PINS
from ckptflow.archive.registry import NAMES
from ckptflow.catalog.run_keys import remove_run
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.runs.forks import forks_of, release_parents
from ckptflow.runs.scan_cache import forget_scans
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import require_exclusive
from ckptflow.stores.base import Lock
from ckptflow.stores.keys import is_key
from ckptflow.text import count, some

# What lies beside these, under a name without an underscore, is another run.
_FOLDERS = ("_data", "_files", "_state", META)
_BATCH = 1000  # keys between two looks at the lease


@dataclass(frozen=True, slots=True)
class Holdings:
    """Sizes by key."""

    data: dict[str, int]
    records: dict[str, int]

    @classmethod
    def of(cls, ledger: Ledger) -> "Holdings":
        *data, records = map(ledger.store.list, _prefixes(ledger))
        joined = {key: size for each in data for key, size in each.items()}
        return cls(joined, records | Parts.of(ledger).everything())

    @property
    def objects(self) -> int:
        return len(self.data) + len(self.records)

    @property
    def size(self) -> int:
        return sum(self.data.values()) + sum(self.records.values())


def _prefixes(ledger: Ledger) -> list[str]:
    return [f"{run_prefix(ledger.home)}{folder}/" for folder in _FOLDERS]


def refuse_if_held(run: Run, ledger: Ledger) -> None:
    if forks := forks_of(run.workspace, ledger):
        commands = [run.settings.commands.line("forget", fork) for fork in forks]
        raise UsageError(
            f"{run.name} is the parent of {some(forks)}, so it is not forgotten. "
            "Its forks have to go first:\n" + "\n".join(commands)
        )
    if pins := ledger.names(PINS):
        commands = [run.settings.commands.line("unpin", run.name, version=each) for each in pins]
        raise UsageError(
            f"{run.name} has {count(len(pins), 'pinned version')}, so it is not forgotten. "
            "To take the pins off:\n" + "\n".join(commands)
        )


def delete_run(run: Run, lock: Lock) -> Holdings:
    """Returns what it has deleted."""
    workspace, ledger = run.workspace, run.open_ledger()
    require_exclusive(lock, workspace)
    refuse_if_held(run, ledger)
    ledger.remove(FORKS, ledger.names(FORKS))  # of runs that no longer exist
    places = workspace.registry().runs.get(run.name, ())
    ledger.upgrade()  # or that would add records after they are listed
    with claiming(ledger) as claim:
        # Listed before the claims are: whoever wrote one of these keys had claimed it by then.
        held = Holdings.of(ledger)
        # Undecided and without keys, it leaves nothing for a sweep to do on its own.
        claim.write(deleting={each: [] for each in _versions(ledger, held)}, forgets=True)
        try:
            rivals = claim.rivals()
            _refuse_rivals(run, ledger, rivals)
            _refuse_sending_hosts(run, Parts.of(ledger))
            # Another host's, which was killed or has lost the lock: it may yet delete something.
            spared = [claim.name, *(each.name for each in rivals if each.record.forgets)]
            _delete(run, claim, held, lock, spared)
        finally:
            claim.note(deleting={})
    forget_scans(workspace.catalog, [place.path for place in places])
    lock.check()
    # Last of its records, since it alone ties a renamed run's keys to the name.
    ledger.remove(NAMES, ledger.names(NAMES))
    ledger.store.abort_uploads(ledger.prefix)
    workspace.update_registry(lambda registry: registry.without(run.name))
    return held


def _versions(ledger: Ledger, held: Holdings) -> set[str]:
    """Also those that have data but no manifest. A version's id ends a folder's name."""
    data = _prefixes(ledger)[0]
    paths = (key[len(data) :].split("/") for key in held.data if key.startswith(data))
    folders = {name for path in paths for name in path[: 2 if path[0].startswith("_") else 1]}
    return {*ledger.names(MANIFESTS), *(folder.rpartition("-")[2] for folder in folders)}


def _refuse_rivals(run: Run, ledger: Ledger, rivals: Sequence[Claim]) -> None:
    """A claim without a holder stands for a request that may yet land, a manifest perhaps."""
    marks = (ledger.read_or_warn(FINISHED, name) for name in ledger.names(FINISHED)[-1:])
    gone_at = max((mark.at for mark in marks if mark and mark.gone), default=0)
    for rival in rivals:
        record = rival.record
        if record.forgets or (record.holder and record.at < gone_at):
            continue
        action = "uploading to" if record.uploading else "at work on"
        remedy = "Stop its job and its watcher, or let them finish. If that machine is gone: "
        remedy += run.settings.commands.line("finish", run.name, gone=True)
        raise CkptflowError(
            f"{run.name} was not forgotten, since {rival.holder} is {action} it. "
            + (remedy if record.holder else "Its claim lapses within two days.")
        )


def _refuse_sending_hosts(run: Run, parts: Parts) -> None:
    """They write no claim, but each holds a lock while it sends its part."""
    for slot in filter(parts.is_being_sent, parts.slots()):
        raise CkptflowError(
            f"{run.name} was not forgotten, since a host is uploading its part of {slot.unit}. "
            "Stop the job or let it finish. Then: "
            f"{run.settings.commands.line('forget', run.name, apply=True)}"
        )


def _delete(run: Run, claim: OwnClaim, held: Holdings, lock: Lock, spared: Sequence[str]) -> None:
    ledger, store = claim.ledger, claim.ledger.store

    def delete(keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _BATCH):
            claim.keep_alive()
            lock.check()
            store.delete(keys[start : start + _BATCH])

    begun = _begun_uploads(ledger)
    lock.check()
    remove_run(run.workspace.catalog, run.name)  # or it would show saves that are gone
    # A slot could become a manifest, and the copy of an expired one could be put back.
    delete([key for key in held.records if key.startswith("parts/")])
    for kind in (EXPIRED, MANIFESTS):
        delete([ledger.key(kind, name) for name in ledger.names(kind)])
    ledger.list_again()
    if ledger.names(MANIFESTS) or ledger.held:
        raise CkptflowError(f"Another process has written to {run.name} meanwhile. Run again.")
    release_parents(run.workspace, ledger)
    # Records that name data go before it. A repeat needs those that tell of uploads.
    last = {ledger.key(CLAIMS, name) for name in spared}
    last |= {ledger.key(NAMES, name) for name in ledger.names(NAMES)}
    records = [key for key in held.records if key.startswith(ledger.prefix) and key not in last]
    late = tuple(f"{ledger.prefix}{kind.folder}/" for kind in (CLAIMS, FINISHED))
    delete([key for key in records if not key.startswith(late)])
    delete(sorted(held.data))
    for prefix in _prefixes(ledger)[:-1]:
        lock.check()
        store.abort_uploads(prefix, known=begun)
    delete([key for key in records if key.startswith(late)])


def _begun_uploads(ledger: Ledger) -> list[str]:
    """Some stores find an unfinished upload only by its whole key."""
    claims = (claim.record.uploading.values() for claim in read_claims(ledger))
    return [key for uploads in claims for upload in uploads for key in upload.keys if is_key(key)]

"""Keeps versions in the archive, for a pin or for a fork."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ckptflow.archive.claims import live_claims
from ckptflow.archive.layout import Home, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import FORKS, MANIFESTS, MARKS, ForkRecord, Kind
from ckptflow.errors import CkptflowError
from ckptflow.stores.parallel import in_parallel

T = TypeVar("T")


class JustExpiredError(CkptflowError):
    pass


def hold(
    ledger: Ledger, kind: Kind[T], records: Mapping[str, T], versions: Sequence[str], what: str
) -> None:
    """An expiry lists these records after it has removed a manifest. So if the manifest is still
    there once they are written, the version stays, whatever became of either's lease.
    """
    new = [name for name in records if not ledger.has(kind, name)]
    for name, record in records.items():
        ledger.write(kind, name, record)
    deleting = {v for claim in live_claims(ledger) for v in claim.record.deleting}
    for version_id in versions:
        is_needed = ledger.has(MANIFESTS, version_id) or version_id in deleting
        if is_needed and ledger.store.head(ledger.key(MANIFESTS, version_id)) is None:
            ledger.remove(kind, new)
            raise JustExpiredError(f"{what}: another process has just expired it.")
    ledger.remove(MARKS, versions)


def hold_for_a_fork(ledger: Ledger, fork: Home, versions: Sequence[str], name: str) -> None:
    names = (f"{version_id}-{short_hash(fork)}" for version_id in versions)
    records = {each: ForkRecord(fork) for each in names if not ledger.has(FORKS, each)}
    if records:
        hold(ledger, FORKS, records, versions, f"{name} cannot be forked")


def release_for_a_fork(ledger: Ledger, fork: Home, but: Sequence[str] = ()) -> None:
    own = (name for name in ledger.names(FORKS) if name.endswith(f"-{short_hash(fork)}"))
    ledger.remove(FORKS, [name for name in own if name.partition("-")[0] not in but])


def forks_among(ledger: Ledger, homes: Mapping[str, str]) -> dict[str, str]:
    """A version that each fork holds, by the listing alone. `homes` has runs by their hashes."""
    held = (name.partition("-") for name in ledger.names(FORKS))
    return {homes[mark]: version_id for version_id, _, mark in held if mark in homes}


def read_forks(ledger: Ledger) -> dict[str, tuple[str, ...]]:
    """The homes of each version's forks. A record that is damaged holds all the same."""
    names, forks = ledger.names(FORKS), dict[str, tuple[str, ...]]()
    records = in_parallel(lambda name: ledger.read_or_warn(FORKS, name), names)
    for name, record in zip(names, records, strict=True):
        version_id = name.partition("-")[0]
        forks[version_id] = (*forks.get(version_id, ()), record.home if record else "?")
    return forks

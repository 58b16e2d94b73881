"""A lease says that a job under `exec` lives. It is a small object that is written again and again.

It lies outside its run's records, so renewing it changes nothing that a pass looks at. A store's
lock would not do: one that is lost in an outage stays lost, and tells nobody when its holder died.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import filterfalse

from msgspec.structs import replace

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import Home, run_token
from ckptflow.archive.records import Record
from ckptflow.errors import StoreError
from ckptflow.model.checkpoints import FolderId
from ckptflow.model.versions import Place
from ckptflow.stores.base import Store
from ckptflow.stores.holder import Holder, is_dead, this_process
from ckptflow.stores.keys import LOCKS


class Lease(Record, frozen=True, kw_only=True):
    job: str  # the same for all starts of one `exec`
    holder: Holder
    user: str | None
    place: Place
    folder_id: FolderId | None = None
    seconds: float  # for which it holds after each write
    at: float = 0  # the last write, by its holder's clock
    subjects: tuple[str, ...] = ()  # its folder, and its run once that is known

    def __str__(self) -> str:
        return f"{self.holder}{f' ({self.user})' if self.user else ''}, in {self.place.path}"


def subject_of(run: Home) -> str:
    return f"run-{run_token(run)}"


def _prefix(subject: str) -> str:
    return f"{LOCKS}leases/{subject}/"


def read_lease(store: Store, subject: str, job: str) -> Lease | None:
    return decode_or_none(store.get(_prefix(subject) + job), Lease)


def leases_on(store: Store, subject: str, but: Callable[[str], bool]) -> list[Lease]:
    jobs = filterfalse(but, (key.rpartition("/")[2] for key in store.list(_prefix(subject))))
    return [lease for job in jobs if (lease := read_lease(store, subject, job))]


def has_run_out(store: Store, subject: str, lease: Lease) -> bool:
    """On its holder's machine that is known. Elsewhere the store's clock decides."""
    holder, own = lease.holder, this_process()
    if holder.pid_space and (holder.host, holder.pid_space) == (own.host, own.pid_space):
        return is_dead(holder)
    return not lease.seconds or store.age(_prefix(subject) + lease.job) > lease.seconds


def write_lease(store: Store, lease: Lease, subjects: Sequence[str]) -> None:
    """No job waits for a store that cannot be written."""
    with suppress(StoreError):
        for subject in subjects:
            store.put(_prefix(subject) + lease.job, encode(lease))


def remove_lease(store: Store, lease: Lease, subjects: Sequence[str]) -> None:
    try:
        store.delete(_prefix(subject) + lease.job for subject in subjects)
    except StoreError:  # an archive may well forbid deleting
        if lease.seconds:
            write_lease(store, replace(lease, seconds=0), subjects)

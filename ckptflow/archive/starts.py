"""The records of a run's starts. None is ever changed, so each need be read only once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckptflow.archive.leases import has_run_out, read_lease, subject_of
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import Kind
from ckptflow.model.starts import End, Start
from ckptflow.stores.parallel import in_parallel

# Both are named by the start's id.
STARTS = Kind("starts", Start)
ENDS = Kind("ends", End)


def read_starts(ledger: Ledger, known: Sequence[Start]) -> list[Start]:
    """Raises `DamagedObjectError`: without one of them, a rollback could be lost."""
    settled = {start.id: start for start in known if not _may_end(ledger, start)}
    cached = {start.id: start for start in known}

    def read(name: str) -> Start | None:
        if (start := cached.get(name) or ledger.read(STARTS, name)) is None:
            return None
        end = ledger.read_or_warn(ENDS, name) if ledger.has(ENDS, name) else None
        return replace(start, end=end or _presumed_end(ledger, start))

    names = ledger.names(STARTS)
    unread = [name for name in names if name not in settled]
    settled |= {start.id: start for start in in_parallel(read, unread) if start}
    return [settled[name] for name in names if name in settled]


def _may_end(ledger: Ledger, start: Start) -> bool:
    is_open = start.end is None or start.end.is_presumed
    return is_open and bool(start.lease or ledger.has(ENDS, start.id))


def _presumed_end(ledger: Ledger, start: Start) -> End | None:
    """Its lease has run out. If only the store was out of its reach, it will renew that."""
    if not start.lease:
        return None
    subject = subject_of(ledger.home)
    lease = read_lease(ledger.store, subject, start.lease)
    if lease and not has_run_out(ledger.store, subject, lease):
        return None
    return End(max(lease.at if lease else 0, start.ready_at or 0), "vanished", is_presumed=True)


def write_starts(ledger: Ledger, starts: Iterable[Start]) -> None:
    """Those that the archive lacks. In order, since each is inferred from those before it."""
    for start in sorted(starts, key=lambda start: start.order):
        if not ledger.has(STARTS, start.id):
            ledger.write(STARTS, start.id, start)


def write_end(ledger: Ledger, start: Start, end: End) -> None:
    if not ledger.has(ENDS, start.id):
        ledger.write(ENDS, start.id, replace(end, is_presumed=False))

"""The records of a run's starts. None is ever changed, so each need be read only once."""

from collections.abc import Iterable
from dataclasses import replace

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import Kind
from ckptflow.model.starts import End, Start
from ckptflow.stores.parallel import in_parallel

# Both are named by the start's id.
STARTS = Kind("starts", Start)
ENDS = Kind("ends", End)


def read_starts(ledger: Ledger, known: Iterable[Start]) -> list[Start]:
    """Raises `DamagedObjectError`: without one of them, a rollback could be lost."""
    cached = {start.id: start for start in known}

    def read(name: str) -> Start | None:
        start = cached.get(name) or ledger.read(STARTS, name)
        if start and not start.end and ledger.has(ENDS, name):
            return replace(start, end=ledger.read_or_warn(ENDS, name))
        return start

    names = ledger.names(STARTS)
    unread = {n for n in names if n not in cached or (ledger.has(ENDS, n) and not cached[n].end)}
    cached |= {start.id: start for start in in_parallel(read, unread) if start}
    return [cached[name] for name in names if name in cached]


def write_starts(ledger: Ledger, starts: Iterable[Start]) -> None:
    """Those that the archive lacks."""
    new = [start for start in starts if not ledger.has(STARTS, start.id)]
    in_parallel(lambda start: ledger.write(STARTS, start.id, start), new)

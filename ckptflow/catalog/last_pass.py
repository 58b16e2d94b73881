"""The note that a pass leaves of each run. Writers hold the run's lock, and write it last."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import run_token, short_hash
from ckptflow.errors import AccessDeniedError
from ckptflow.model.access import PRIVATE, Access
from ckptflow.model.findings import Finding
from ckptflow.model.history import History
from ckptflow.model.nodes import WRITER
from ckptflow.model.starts import Start
from ckptflow.model.versions import Place, Version
from ckptflow.rules.unsafe import Outcome
from ckptflow.stores.base import Store


@dataclass(frozen=True, slots=True, kw_only=True)
class Totals:
    """A run in one line."""

    statuses: dict[str, int] = field(default_factory=dict)
    on_disk: int = 0
    archived: int = 0
    latest: str | None = None
    is_cleared: bool = False  # `prune` has left none of it on any disk
    # By status, those that are neither on a disk nor in the archive.
    nowhere: dict[str, int] = field(default_factory=dict)
    expired: int = 0  # of those
    folder: Place | None = None  # saved into last; None for a listing, and for several hosts

    @classmethod
    def of(cls, history: History) -> "Totals":
        on_disk = sum(row.on_disk for row in history.versions)
        latest = next((row.name for row in history.latest), None)
        is_cleared = not on_disk and any(
            event.action == "pruned" and event.name == latest for event in history.events
        )
        nowhere = [
            v for v in history.versions if not (v.on_disk or v.stored or v.checkpoint.listed)
        ]
        last = last_saved(history.versions)
        return cls(
            statuses=dict(Counter(row.status for row in history.versions)),
            on_disk=on_disk,
            archived=sum(row.stored for row in history.versions),
            latest=latest,
            is_cleared=is_cleared,
            nowhere=dict(Counter(row.status for row in nowhere)),
            expired=sum(row.expired_at is not None for row in nowhere),
            folder=last.place if last and last.writer != WRITER else None,
        )

    @property
    def in_words(self) -> str:
        """Only what is somewhere counts under its status."""
        counts = {s: n - self.nowhere.get(s, 0) for s, n in sorted(self.statuses.items())}
        counts |= {"expired": self.expired, "gone": self.gone}
        return ", ".join(f"{number:,} {word}" for word, number in counts.items() if number)

    @property
    def gone(self) -> int:
        return sum(self.nowhere.values()) - self.expired


@dataclass(frozen=True, slots=True, kw_only=True)
class FolderPass:
    """The part of a note that differs between the folders of one run."""

    inputs: str  # a digest of the disk and the settings
    due_at: float | None = None
    retained: str | None = None
    latest: str | None = None
    outcome: Outcome = field(default_factory=Outcome)
    versions: tuple[str, ...] | None = None  # to keep archived; None if time alone brings it work


@dataclass(frozen=True, slots=True)
class LogsRead:
    """What `metrics_from` last found for one folder, in digests."""

    place: Place
    files: str
    saves: str
    is_unread: bool = False  # a log was missing or malformed
    said: str = ""  # of what did not join


@dataclass(frozen=True, slots=True, kw_only=True)
class LastPass:
    """Enough of the last pass to skip a run that has not changed without opening its tables."""

    inputs: str | None = None  # a digest of the archive; None if work is left
    # By a hash of their places, the folders that have nothing to add to that.
    folders: dict[str, FolderPass] = field(default_factory=dict)
    records: str = ""  # a digest of the archive without what folders report of themselves
    outcome: Outcome = field(default_factory=Outcome)
    due_at: float | None = None  # when the run stalls if nothing changes
    retained: str | None = None  # a digest of the policies that were applied to this state
    validated: dict[str, str] = field(default_factory=dict)  # series -> digest
    totals: Totals = Totals()
    findings: tuple[Finding, ...] = ()  # the open ones
    pointers: tuple[str, ...] = ()
    linked: tuple[str, ...] = ()
    first_seen: float | None = None
    scanned_at: float = 0.0
    revision: int = 0
    stored: str = ""  # a digest of the versions that are archived and not bad
    judged: str | None = None  # a digest of the archive alone, after a full pass with the suite
    reflects: str | None = None  # the same digest, after whatever wrote the tables
    seen_at: float | None = None  # when the last look at the folder that was recorded began
    access: Access | None = None  # of the run's rows
    starts: tuple[Start, ...] = ()
    tensors: tuple[str, ...] = ()  # a digest of each of the run's files in that table
    logs: tuple[LogsRead, ...] = ()

    @property
    def last_seen(self) -> float | None:
        """Notes of earlier releases do not tell whether their pass saw the folder."""
        return self.seen_at if self.reflects else self.scanned_at or None


def last_saved(versions: Sequence[Version]) -> Version | None:
    return max(
        (row for row in versions if not row.checkpoint.listed),
        key=lambda row: (row.arrival, row.on_disk, row.saved_at or 0),
        default=None,
    )


def stored_digest(history: History) -> str:
    return short_hash(sorted(v.id for v in history.versions if v.restorable and not v.is_bad))


def note_key(run: str, kind: str = "") -> str:
    """Of the last pass, or else of another kind of note on the run."""
    return f"_passes/{kind and f'{kind}/'}{run_token(run)}.json"


def read_last_pass(store: Store, run: str) -> LastPass:
    """The note only saves work, so one that cannot be read counts as none."""
    return decode_or_none(note_at(store, note_key(run)), LastPass) or LastPass()


def note_at(store: Store, key: str) -> bytes | None:
    with suppress(AccessDeniedError):
        return store.get(key)
    return None


def write_last_pass(store: Store, run: str, note: LastPass) -> None:
    store.put(note_key(run), encode(note), note.access)


def access_of_notes(store: Store, run: str) -> Access | None:
    """Other notes on a run are as open as that of its last pass. Before one, they are private."""
    access = store.permissions.access(note_key(run))
    return access if access is None or store.head(note_key(run)) else PRIVATE

"""The stores and settings that one command works with."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace

from ckptflow.archive.format_version import FormatVersion
from ckptflow.archive.layout import REGISTRY_KEY, Home, run_token, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import MANIFESTS
from ckptflow.archive.registry import NAMES, NameRecord, Registry, ending_of, write_name
from ckptflow.catalog.old_formats import LedgerOfAnyFormat
from ckptflow.errors import (
    CkptflowError,
    DamagedObjectError,
    RebuildableError,
    StoreError,
    UsageError,
)
from ckptflow.log import log
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.health import LateValues
from ckptflow.model.history import Event
from ckptflow.model.versions import Place, Version
from ckptflow.runs.recovery import completed
from ckptflow.settings import DEFAULT_ARCHIVE, Settings
from ckptflow.sources.uris import host_of
from ckptflow.stores.base import Lock, Store
from ckptflow.stores.folder.store import FolderStore
from ckptflow.stores.folder.top import Top
from ckptflow.stores.locations import open_configured
from ckptflow.transfer.objects import Progress, TransferOptions

# Given a label and a total of bytes, shows progress for as long as it is entered.
Meter = Callable[[str, int], AbstractContextManager[Progress]]


@contextmanager
def no_meter(label: str, total: int) -> Iterator[Progress]:
    yield lambda done: None


@dataclass(frozen=True, eq=False)
class Workspace:
    settings: Settings
    meter: Meter = no_meter
    flow_run_id: str | None = None
    clock: Callable[[], float] = time.time
    must_give_way: Callable[[], bool] | None = None  # to another process's uploads
    is_in_use: bool = False  # `take_into_use` was called, perhaps by another process
    # `resume` calls it once it knows the run. It raises if the job may not start.
    admit: Callable[[str], None] = lambda run: None
    warn: Callable[[str], None] = log.warning  # for `warn_once`
    archive: Store = field(init=False)
    catalog: Store = field(init=False)
    # By run and version. They outlast a reload even where the archive cannot be written.
    values_read: dict[str, dict[str, LateValues]] = field(init=False, default_factory=dict)
    # The files that this command has fetched and checked, as it left them -> their digests.
    fetched: dict[FileEntry, str] = field(default_factory=dict, init=False, repr=False)
    shared_steps: dict[str, int | None] = field(default_factory=dict, init=False, repr=False)
    _format: FormatVersion = field(init=False)
    _warned: set[str] = field(init=False, default_factory=set)
    _last_read: list[Registry] = field(init=False, default_factory=list)  # none or one
    _homes: dict[str, Home] = field(init=False, default_factory=dict)  # as first looked up

    def __post_init__(self) -> None:
        settings = self.settings
        for name, at in (("archive", settings.archive), ("catalog", settings.catalog_location)):
            object.__setattr__(self, name, open_configured(at, settings, is_in_use=self.is_in_use))
        object.__setattr__(self, "_format", FormatVersion(self.archive))
        self.archive.before_write = self._format.make_current
        # A catalog elsewhere must take the note of a failed upload while the archive is down.
        if self.catalog.uri().startswith(f"{self.archive.uri().rstrip('/')}/"):
            self.catalog.before_write = self._format.make_current

    def reopened(self, warn: Callable[[str], None]) -> "Workspace":
        """For a forked process: with connections of its own, and the same keys for each name."""
        other = replace(self, meter=no_meter, warn=warn)
        other._last_read[:] = self._last_read
        other._homes.update(self._homes)
        return other

    @property
    def has_folders(self) -> bool:
        """Whether the archive or the catalog is one."""
        return any(isinstance(each, FolderStore) for each in (self.archive, self.catalog))

    def require_folders(self) -> None:
        """Where nothing can be told from an archive that is missing."""
        for _, top in self._folders():
            top.require()

    def create_folders(self) -> None:
        """Only the last of each path."""
        for store, top in self._folders():
            # Saves are stored without a catalog too. Whoever writes to it gets the error.
            with nullcontext() if store is self.archive else suppress(StoreError):
                top.create()

    def take_into_use(self) -> None:
        """Marks the folders, so that a long command can tell them from what lies below a mount."""
        self.require_folders()
        for store, top in self._folders():
            if not top.shows_use():
                with store.lock("registry", self.settings.lock_timeout):
                    pass

    def _folders(self) -> list[tuple[Store, Top]]:
        """The archive's, and that of a catalog which lies outside it."""
        stores = (each for each in (self.archive, self.catalog) if isinstance(each, FolderStore))
        return [(s, s.top) for s in stores if s.top and str(s.top.path) == s.uri()]

    @property
    def host(self) -> str:
        return self.settings.host_name

    def place(self, location: str) -> Place:
        return Place(host_of(location, self.host), location)

    @property
    def transfer(self) -> TransferOptions:
        settings = self.settings
        return TransferOptions(
            jobs=settings.jobs,
            max_bandwidth=settings.max_bandwidth,
            storage_class=settings.storage_class,
            must_give_way=self.must_give_way,
        )

    def now(self) -> float:
        return round(self.clock() * 1e6) / 1e6

    def registry(self) -> Registry:
        """Raises if the archive is out of reach or of a newer format."""
        registry, location = self._read_registry(), self.archive.uri()
        if not (registry or self._has_a_folder() or location == os.path.abspath(DEFAULT_ARCHIVE)):
            self.warn_once(f"The archive {location} does not exist, so it was not consulted.")
        return registry or Registry()

    def _has_a_folder(self) -> bool:
        return all(top.is_there() for store, top in self._folders() if store is self.archive)

    def require_archive(self) -> Registry:
        if (registry := self._read_registry()) is None:
            raise UsageError(
                f"{self.archive.uri()} is not a ckptflow archive. Name one with --archive."
            )
        return registry

    def _read_registry(self) -> Registry | None:
        """A list of runs that was deleted is told from the manifests."""
        if not self._has_a_folder():
            return None
        has_format = self._format.read() is not None
        rebuild = self.settings.commands.hint("rebuild")
        try:
            registry = Registry.read(self.archive)
        except RebuildableError as error:
            raise error.with_remedy(rebuild) from None
        if registry is not None:
            self._last_read[:] = [registry]
            return registry
        registry = self.with_unlisted_runs(Registry())
        if registry.runs:
            self.warn_once(
                f"{self.archive.uri(REGISTRY_KEY)} is missing, so the runs are told from their "
                f"manifests. {rebuild} writes it anew."
            )
        return registry if registry.runs or has_format else None

    def with_unlisted_runs(self, registry: Registry) -> Registry:
        self._last_read[:] = [completed(registry, self.archive)]
        return self._last_read[0]

    def last_registry(self) -> Registry:
        return (self._last_read or [self.registry()])[0]

    def run_at(self, home: str) -> str | None:
        """The name of the run that has these keys now, if there is one."""
        for read in (self.last_registry, self.registry):
            name = (registry := read()).run_at(Home(home))
            if name in registry.runs and registry.home_of(name) == home:
                return name
        return None

    def home_of(self, run: str) -> Home:
        """A name stands for the same keys throughout a command, or the command ends."""
        home = self.last_registry().home_of(run)
        if self._homes.setdefault(run, home) != home:
            raise CkptflowError(f"{run} was renamed or forgotten meanwhile. Run again.")
        return home

    def ledger(self, run: str, *, glance: bool = False) -> Ledger:
        ledger = LedgerOfAnyFormat(self.archive, run, self.home_of(run), glance=glance)
        if (names := ledger.names(NAMES)) and not names[-1].endswith(ending_of(run)):
            self.registry()  # which decides whether that rename has taken place
            self.home_of(run)
        return ledger

    def has_saves(self, run: str) -> bool:
        """In the archive."""
        return bool(self.ledger(run).names(MANIFESTS))

    def refuse_if_forgotten(self, run: str) -> None:
        if run not in self.registry().runs:
            raise CkptflowError(f"{run} was forgotten meanwhile. The next pass starts it anew.")

    def warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self.warn(warning)

    def require_run(self, run: str) -> Registry:
        registry = self.require_archive()
        registry.require(run, self.archive.uri())
        return registry

    def update_registry(
        self, change: Callable[[Registry], Registry], *, salvage: bool = False
    ) -> Registry:
        """With `salvage`, a damaged list counts as empty."""
        with self.archive.lock("registry", self.settings.lock_timeout) as lock:
            try:
                registry = self.registry()
            except DamagedObjectError:
                if not salvage:
                    raise
                registry = Registry()
            before, registry = registry, change(registry).with_homes_from(registry)
            lock.check()
            for run in registry.runs.keys() - before.runs.keys():
                if run in before.cataloged_as.values():
                    raise CkptflowError(f"Another run named {run} is being renamed. Run again.")
                if run in registry.homes or run in registry.formerly or registry.once_named(run):
                    record = NameRecord(run, registry.formerly.get(run, ()))
                    write_name(self.archive, registry.home_of(run), record)
                    lock.check()
            registry.write(self.archive)
            self._last_read[:] = [registry]
            return registry

    @contextmanager
    def lock(self, run: str, timeout: float | None = None) -> Iterator[Lock]:
        wait = self.settings.lock_timeout if timeout is None else timeout
        with self.archive.lock(run_token(self.home_of(run)), wait) as lock:
            for warning in self.archive.traits.warnings():
                self.warn_once(warning)
            yield lock

    def event(self, action: str, row: Version | None = None, once_for: object = None) -> Event:
        """With `once_for`, an action that is repeated after a crash is still one event."""
        now = self.now()
        name, version_id = (row.name, row.id) if row else (None, None)
        token = short_hash(version_id, self.host, now if once_for is None else once_for)
        return Event(
            f"{action}-{token}", action, now, name, version_id, self.host, self.flow_run_id
        )


def require_exclusive(lock: Lock, workspace: Workspace) -> None:
    if not lock.exclusive:
        raise StoreError(
            workspace.archive.traits.doubt() or f"{workspace.archive.uri()} has no locks."
        )

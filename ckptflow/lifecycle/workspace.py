"""The stores and settings that one command works with."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from ckptflow.archive.layout import (
    FORMAT_KEY,
    FORMAT_VERSION,
    archive_exists,
    encode,
    run_token,
    short_hash,
)
from ckptflow.archive.registry import Registry
from ckptflow.errors import StoreError, UsageError
from ckptflow.model.history import Event, Version
from ckptflow.model.saves import ScanOptions
from ckptflow.settings import Settings
from ckptflow.stores.base import Lock, Store
from ckptflow.stores.locations import open_store
from ckptflow.transfer.blobs import Progress, TransferOptions

log = logging.getLogger("ckptflow")

# Given a label and a total of bytes, shows progress for as long as it is entered.
Meter = Callable[[str, int], AbstractContextManager[Progress]]


@contextmanager
def no_meter(label: str, total: int) -> Iterator[Progress]:
    yield lambda done: None


def scan_options(settings: Settings) -> ScanOptions:
    locations = (settings.archive, settings.catalog_location, settings.data_docs)
    own = tuple(Path(os.path.realpath(each)) for each in locations if each and "://" not in each)
    return ScanOptions(patterns=settings.patterns, exclude=own)


class Workspace:
    def __init__(
        self,
        settings: Settings,
        *,
        meter: Meter = no_meter,
        flow_run_id: str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.settings, self.meter, self.flow_run_id = settings, meter, flow_run_id
        self.archive: Store = open_store(settings.archive)
        self.catalog: Store = open_store(settings.catalog_location)
        self.host = settings.host_name
        self.transfer = TransferOptions(
            jobs=settings.jobs,
            max_bandwidth=settings.max_bandwidth,
            storage_class=settings.storage_class,
        )
        self._clock = clock
        self._warned: set[str] = set()

    def now(self) -> float:
        return round(self._clock() * 1e6) / 1e6

    @cached_property
    def exists(self) -> bool:
        """Whether there is an archive yet. Raises if it is out of reach or of a newer format."""
        return archive_exists(self.archive)

    def registry(self) -> Registry:
        return Registry.read(self.archive) if self.exists else Registry()

    def require_archive(self) -> Registry:
        if not self.exists:
            raise UsageError(
                f"{self.archive.uri()} is not a ckptflow archive. Name one with --archive."
            )
        return self.registry()

    def require_run(self, run: str) -> Registry:
        registry = self.require_archive()
        registry.require(run, self.archive.uri())
        return registry

    @contextmanager
    def editing_registry(self, *, salvage: bool = False) -> Iterator[Registry]:
        """Creates the archive if need be. The registry is written back on a clean exit."""
        with self.archive.lock("registry", self.settings.lock_timeout) as lock:
            if not archive_exists(self.archive):
                self.archive.put(FORMAT_KEY, encode({"format_version": FORMAT_VERSION}))
            self.exists = True
            try:
                registry = Registry.read(self.archive)
            except StoreError as error:
                if not salvage or type(error) is not StoreError:
                    raise
                registry = Registry()
            yield registry
            lock.check()
            registry.write(self.archive)

    @contextmanager
    def lock(self, run: str, timeout: float | None = None) -> Iterator[Lock]:
        wait = self.settings.lock_timeout if timeout is None else timeout
        with self.archive.lock(run_token(run), wait) as lock:
            for warning in self.archive.warnings():
                if warning not in self._warned:
                    self._warned.add(warning)
                    log.warning(warning)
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
            f"{workspace.archive.uri()} ignores conditional writes, so a run cannot be locked "
            "there and ckptflow deletes nothing. Use a store that honours If-None-Match."
        )

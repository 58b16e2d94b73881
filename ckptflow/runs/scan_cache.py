"""What a pass made of a bucket's listing, so that the next need read no object if that is the same.

It holds names, sizes and findings, and nothing of any file's content.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, get_type_hints

import msgspec

from ckptflow.archive.layout import short_hash
from ckptflow.errors import AccessDeniedError, StoreError
from ckptflow.model.access import PRIVATE
from ckptflow.runs.verdicts import RULES_REVISION
from ckptflow.scan.result import RunScan
from ckptflow.scan.run_files import RunFiles
from ckptflow.settings import Settings
from ckptflow.sources.bucket import BucketSource
from ckptflow.sources.locations import own_folders
from ckptflow.stores.base import Store

Surveyed = tuple[str, RunScan, RunFiles | None]  # a run, after the place that it was found from
_Record = tuple[str, list[tuple[str, dict[str, Any], RunFiles | None]]]  # inputs, and the runs


class ScanCache:
    def __init__(self, catalog: Store, settings: Settings) -> None:
        self._catalog, self._settings = catalog, settings
        self._new: dict[str, _Record] = {}

    def recall(self, source: BucketSource, path: str) -> list[Surveyed] | None:
        inputs = self._inputs(source)
        with suppress(StoreError, msgspec.MsgspecError, KeyError, TypeError):
            then, runs = msgspec.msgpack.decode(self._catalog.get(_key(path)) or b"", type=_Record)
            if then == inputs:
                return [(at, _scan_from(scan, source), files) for at, scan, files in runs]
        return None

    def note(self, source: BucketSource, path: str, found: Sequence[Surveyed]) -> None:
        if found and source.follows_from_listing:
            runs = [(at, _plain(scan), files) for at, scan, files in found]
            self._new[path] = self._inputs(source), runs

    def write(self) -> None:
        """Without it the next pass only takes longer."""
        for path, record in self._new.items():
            with suppress(StoreError, OverflowError, TypeError, UnicodeError):
                self._catalog.put(_key(path), msgspec.msgpack.encode(record), PRIVATE)

    def _inputs(self, source: BucketSource) -> str:
        settings = self._settings
        tables = [(each.path, each.include, each.exclude) for each in settings.sources.values()]
        names = settings.patterns, settings.include, settings.exclude, own_folders(settings)
        rules = _release(), RULES_REVISION, names, tables, settings.webhook
        return short_hash(rules, [tuple(each) for each in source.listed], size=16)


def forget_scans(catalog: Store, folders: Sequence[str]) -> None:
    """Those of the sources in which one of these folders was found."""
    for key in catalog.list("_scans/") if folders else ():
        with suppress(msgspec.MsgspecError, AccessDeniedError):
            _, runs = msgspec.msgpack.decode(catalog.get(key) or b"", type=_Record)
            if any(scan.get("origin") in folders for _, scan, _ in runs):
                catalog.delete([key])


def _key(path: str) -> str:
    return f"_scans/{short_hash(path)}"


def _plain(scan: RunScan) -> dict[str, Any]:
    return {each.name: getattr(scan, each.name) for each in fields(scan) if each.name != "source"}


def _scan_from(plain: dict[str, Any], source: BucketSource) -> RunScan:
    types = get_type_hints(RunScan)
    names = (each.name for each in fields(RunScan) if each.name != "source")
    return RunScan(source=source, **{n: msgspec.convert(plain[n], types[n]) for n in names})


@cache
def _release() -> str:
    try:
        return version("ckptflow")
    except PackageNotFoundError:
        return ""

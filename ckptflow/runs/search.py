"""From what the user points at to runs on disk, each with the settings that apply to it."""

import fnmatch
import glob
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TYPE_CHECKING

from ckptflow.errors import CkptflowError, StoreError, UsageError
from ckptflow.log import log
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.nodes import Node
from ckptflow.runs.shares import with_scant_shares
from ckptflow.scan.discovery import discover
from ckptflow.scan.result import RunScan, ScanOptions
from ckptflow.scan.run_files import FileRules, LeftOut, RunFiles, find_run_files
from ckptflow.settings import Settings, Source
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.bucket import BucketSource
from ckptflow.sources.locations import LOCAL, open_source, own_folders, real_location
from ckptflow.sources.uris import absolute, is_uri, lies_in
from ckptflow.text import is_printable

if TYPE_CHECKING:
    from ckptflow.runs.scan_cache import ScanCache, Surveyed


@dataclass(frozen=True, slots=True)
class RunFolder:
    """A run on disk."""

    scan: RunScan
    location: str  # scanning this again finds it again
    settings: Settings
    name: str | None = None  # the name that the user gave it
    scheduled: bool = False
    run_files: tuple[FileEntry, ...] | None = None  # None: they were not looked for
    left_out: tuple[LeftOut, ...] = ()
    in_place: bool = False  # its table says `archive = false`
    node: Node | None = None  # it holds only this host's share of each save
    only_unknown: bool = False  # its saves are another run's


@dataclass(frozen=True, slots=True)
class SearchResult:
    """One source, and what it holds."""

    path: str  # absolute; may be a pattern
    folders: Sequence[RunFolder]
    error: CkptflowError | None  # a `StoreError` if a bucket did not tell what it holds
    source: FileSource


def scan_options(settings: Settings, *, nearest: bool = False) -> ScanOptions:
    includes = [("", name) for name in settings.include]
    includes += [(t.path, name) for t in settings.sources.values() for name in t.include]
    return ScanOptions(
        patterns=settings.patterns,
        exclude=own_folders(settings),
        excluded=(
            *(("", each) for each in settings.exclude),
            *(
                (real_location(t.path), each)
                for t in settings.sources.values()
                for each in t.exclude
            ),
        ),
        nearest=nearest,
        webhook=settings.webhook,
        secrets_wanted=tuple(
            f"{path and real_location(path)}*/{name.removeprefix('./')}"
            for path, name in includes
            if not glob.has_magic(name.rpartition("/")[2])
        ),
    )


def _is_pattern(path: str, files: FileSource = LOCAL) -> bool:
    return glob.has_magic(path) and not kind_at(files, path)


def within(source: str, real_paths: Collection[str], files: FileSource = LOCAL) -> list[str]:
    """Those that lie in a source, even in one that is absent just now."""
    if not real_paths:
        return []
    wanted = real_location(source).rstrip("/") + "/"
    if not _is_pattern(source, files):
        return [path for path in real_paths if f"{path}/".startswith(wanted)]
    parts = wanted.split("/")[:-1]
    if "**" in parts:
        return [path for path in real_paths if fnmatch.fnmatchcase(f"{path}/", f"{wanted}*")]
    return [
        path
        for path in real_paths
        if lies_in(path, wanted)  # in a bucket, a name such as `exp[1]` passes for a pattern
        or (
            path.count("/") >= len(parts) - 1
            and all(map(fnmatch.fnmatchcase, path.split("/"), parts))
        )
    ]


def require_usable(name: str | None) -> None:
    if name is not None and not (name.strip("/ ") and is_printable(name)):
        raise UsageError(f"--name {name!r} is not a usable name for a run.")


def search(
    sources: Sequence[str],
    settings: Settings,
    name: str | None = None,
    *,
    of_a_job: bool = False,
    cached: "ScanCache | None" = None,
    recent: Mapping[str, SearchResult] | None = None,
) -> list[SearchResult]:
    """Scan paths, patterns or the config's source names; with none, every configured source.

    The sources that have a `recent` result, by their paths, are not looked at again. Only in
    the folder `of_a_job` may any text be its state.
    """
    require_usable(name)
    wanted, results = _locate(sources, settings), []
    for source, path, table in wanted:
        if recent and path in recent:
            results.append(recent[path])
            continue
        if not _is_pattern(path):
            _refuse_own_folder(source, path, scan_options(settings))
        folders, among_others = [], len(wanted) > 1 or _is_pattern(path, source)
        error: CkptflowError | None
        try:
            found = _survey(source, path, settings, table, cached)
            found = [each for each in found if of_a_job or not _is_mere_text(each[1])]
            error = None if found else _nothing_in(source, path)
        except (StoreError, UsageError) as failure:
            found, error = [], failure
        for location, scan, files in found:
            say_notes([scan])
            own_name = name and _prefixed(name, scan, among_others)
            folder = folder_of(scan, location, settings, table, own_name)
            if files:
                folder = replace(folder, run_files=files.taken, left_out=files.left_out)
            folders.append(folder)
        results.append(SearchResult(path, folders, error, source))
    return results


def _is_mere_text(scan: RunScan) -> bool:
    return bool(scan.checkpoints) and not any(each.looks_like_state for each in scan.checkpoints)


def _survey(
    source: FileSource,
    path: str,
    settings: Settings,
    table: Source | None,
    cached: "ScanCache | None",
) -> list["Surveyed"]:
    if cached and isinstance(source, BucketSource) and (known := cached.recall(source, path)):
        return known
    options, found = scan_options(settings), []
    for location, scan in _scan_source(source, path, options):
        own = folder_of(scan, location, settings, table).settings
        found.append((location, scan, run_files_of(scan, own, options)))
    if cached and isinstance(source, BucketSource):
        cached.note(source, path, found)
    return found


def _rules(settings: Settings, options: ScanOptions) -> FileRules:
    return FileRules(settings.include, settings.exclude, options.exclude, settings.webhook)


def run_files_of(scan: RunScan, settings: Settings, options: ScanOptions) -> RunFiles | None:
    """None where only a part of a run was looked at."""
    is_whole_run = scan.checkpoints and not scan.only and scan.origin == scan.root
    return find_run_files(scan, _rules(settings, options)) if is_whole_run else None


def left_out_of(scan: RunScan, settings: Settings, options: ScanOptions) -> Sequence[LeftOut]:
    return find_run_files(scan, _rules(settings, options), count=True).left_out


def say_notes(scans: Sequence[RunScan]) -> None:
    for note in (note for scan in scans for note in scan.notes):
        log.info(f"{note}.")


def may_hold_runs(sources: Sequence[str], settings: Settings) -> bool:
    """False if every source is plainly absent or empty. It scans none of them."""
    for source, path, _ in _locate(sources, settings):
        if is_uri(path):  # asking would cost as much as the scan
            return True
        for match in source.match(path) if _is_pattern(path) else [path]:
            with suppress(OSError):
                status = source.stat(match, follow=True)
                if source.list(match) if status.kind == "folder" else status.size:
                    return True
    return False


def _locate(
    sources: Sequence[str], settings: Settings
) -> list[tuple[FileSource, str, Source | None]]:
    if not (sources or settings.sources):
        raise UsageError("No source was given, and no [sources] table is in a ckptflow.toml.")
    located = []
    for text in sources or settings.sources:
        table = None if sources and kind_at(LOCAL, text) else settings.sources.get(text)
        path = table.path if table else absolute(text)
        located.append((open_source(path, settings), path, table))
    return located


def _scan_source(source: FileSource, path: str, options: ScanOptions) -> list[tuple[str, RunScan]]:
    if not _is_pattern(path):
        return [(path, scan) for scan in discover(path, options, source)]
    scans = []
    for match in source.match(path):
        with suppress(UsageError):
            _refuse_own_folder(source, match, options)
            scans += [(match, scan) for scan in discover(match, options, source)]
    return scans


def _nothing_in(source: FileSource, path: str) -> UsageError:
    if kind_at(source, path, follow=True) == "file":
        return UsageError(
            f"{path}: names no checkpoint. Comments, and patterns such as *.bin, "
            "name none; give the run's folder instead."
        )
    return UsageError(
        f"{path}: holds no checkpoint, TensorFlow state file or Git LFS listing. "
        "For names that ckptflow does not know, set `patterns` in the config."
    )


def _refuse_own_folder(source: FileSource, path: str, options: ScanOptions) -> None:
    real = source.resolve(path)
    if own := next((each for each in options.exclude if lies_in(real, each)), None):
        raise UsageError(
            f"{path}: lies in ckptflow's own folder {own}. Choose another --archive or --catalog."
        )


def _prefixed(name: str, scan: RunScan, among_others: bool) -> str:
    """`--name` stands for the source's own folder or, with several sources, goes before it."""
    below = scan.name if among_others else scan.name.partition("/")[2]
    return f"{name.strip('/')}/{below}".strip("/")


def _named_by_table(name: str, table_path: str, location: str) -> str:
    """A table's name counts from the table's path, however the run was reached."""
    parts = PurePath(real_location(table_path)).parts
    origin = PurePath(location)
    if not within(table_path, [location]):  # reached through a link, or as one checkpoint
        return f"{name}/{origin.name}" if _is_pattern(table_path) else name
    fixed = len(parts)
    if _is_pattern(table_path):
        fixed = next(index for index, part in enumerate(parts) if glob.has_magic(part))
    return "/".join([name, *origin.parts[fixed:]])


def folder_of(
    scan: RunScan,
    location: str,
    settings: Settings,
    table: Source | None = None,
    name: str | None = None,
) -> RunFolder:
    table = configured_source(settings, scan.origin) or table
    if name is None and table and table.name:
        name = _named_by_table(table.name, table.path, scan.origin)
    if table is None:
        return RunFolder(scan, location, settings, name)
    own, scheduled = settings.for_source(table), bool(table.every or table.cron)
    return RunFolder(scan, location, own, name, scheduled, in_place=not table.archive)


def configured_source(settings: Settings, real_path: str) -> Source | None:
    """The most specific `[sources]` table whose path holds a run."""
    tables = [table for table in settings.sources.values() if within(table.path, [real_path])]
    return max(tables, key=lambda t: (t.path.count("/"), not _is_pattern(t.path)), default=None)


def settings_for(settings: Settings, real_path: str) -> Settings:
    table = configured_source(settings, real_path)
    return settings.for_source(table) if table else settings


def distinct_folders(results: Sequence[SearchResult]) -> list[RunFolder]:
    """Each run once, though several sources may lead to it."""
    found: dict[tuple[str, str | None], RunFolder] = {}
    for each in (folder for result in results for folder in result.folders):
        found.setdefault((each.scan.origin, each.scan.only), each)
    return [
        each for (origin, only), each in found.items() if not only or (origin, None) not in found
    ]


def _scan_of(origin: str, location: str, settings: Settings) -> RunScan | None:
    try:
        source = open_source(location, settings)
        scans = discover(location, scan_options(settings, nearest=True), source)
    except UsageError:
        return None
    return next((scan for scan in scans if scan.origin == origin), None)


def folder_at(settings: Settings, path: str) -> RunFolder | None:
    """The run whose own folder this is, if it holds anything."""
    scan = _scan_of(path, path, settings)
    return replace(folder_of(scan, path, settings), name=None, scheduled=False) if scan else None


def rescan(folder: RunFolder) -> RunScan | None:
    """The run as it is now; None if nothing is left of it."""
    scan = folder.scan
    again = _scan_of(scan.origin, folder.location if scan.only else scan.origin, folder.settings)
    if folder.node:
        again = with_scant_shares(again or empty_scan(scan.root))
    again = only_unknown(again) if again and folder.only_unknown else again
    # The rest of the source is out of this scan's sight.
    around = ("name", "linked_from_outside", "notes", "home", "neighbours", "above")
    return again and replace(again, **{field: getattr(scan, field) for field in around})


def only_unknown(scan: RunScan) -> RunScan:
    unknown = tuple(save for save in scan.checkpoints if save.is_unknown)
    return replace(empty_scan(scan.root, scan.name), checkpoints=unknown)


def empty_scan(root: str, name: str = "", source: FileSource | None = None) -> RunScan:
    return RunScan(name=name, source=source or open_source(root), root=root, origin=root)

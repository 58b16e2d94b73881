"""From what the user points at to runs on disk, each with the settings that apply to it."""

import fnmatch
import glob
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckptflow.errors import UsageError
from ckptflow.model.saves import RunScan, ScanOptions
from ckptflow.scan.discovery import discover
from ckptflow.settings import Settings, Source
from ckptflow.text import some


@dataclass(frozen=True, slots=True)
class Found:
    """A run on disk."""

    scan: RunScan
    source: Path  # scanning this again finds it again
    settings: Settings
    name: str | None = None  # the name that the user gave it
    scheduled: bool = False


@dataclass(slots=True)
class Searched:
    """One source, and what it holds."""

    path: str  # absolute; may be a pattern
    runs: list[Found] = field(default_factory=list)
    error: UsageError | None = None


def _is_pattern(path: str) -> bool:
    return glob.has_magic(path) and not os.path.lexists(path)


def within(source: str, real_paths: Collection[str]) -> list[str]:
    """Those that lie in a source, even in one that is absent just now."""
    if not real_paths:
        return []
    wanted = os.path.realpath(source).rstrip("/") + "/"
    if not _is_pattern(source):
        return [path for path in real_paths if f"{path}/".startswith(wanted)]
    parts = wanted.split("/")[:-1]
    if "**" in parts:
        return [path for path in real_paths if fnmatch.fnmatchcase(f"{path}/", f"{wanted}*")]
    return [
        path
        for path in real_paths
        if path.count("/") >= len(parts) - 1
        and all(map(fnmatch.fnmatchcase, path.split("/"), parts))
    ]


def require_usable(name: str | None) -> None:
    if name is not None and not (name.strip("/ ") and name.isprintable()):
        raise UsageError(f"--name {name!r} is not a usable name for a run.")


def search(
    sources: Sequence[str], settings: Settings, options: ScanOptions, name: str | None = None
) -> list[Searched]:
    """Scan paths, patterns or the config's source names; with none, every configured source."""
    require_usable(name)
    wanted = list(sources) or list(settings.sources)
    if not wanted:
        raise UsageError("No source was given, and no [sources] table is in a ckptflow.toml.")
    results = []
    for text in wanted:
        by_key = settings.sources.get(text) if not (sources and os.path.lexists(text)) else None
        path = by_key.path if by_key else text
        if not path or "://" in path:
            raise UsageError(f"The source {path!r} is not a path on a mounted disk.")
        searched = Searched(os.path.abspath(os.path.expanduser(path)))
        is_pattern = _is_pattern(searched.path)
        matches = (
            sorted(glob.glob(searched.path, recursive=True)) if is_pattern else [searched.path]
        )
        if not is_pattern:
            refuse_own_folder(Path(searched.path), options)
        for match in map(Path, matches):
            try:
                refuse_own_folder(match, options)
                scans = discover(match, options)
            except UsageError as error:
                searched.error = None if is_pattern else error
                continue
            among_others = is_pattern or len(wanted) > 1
            searched.runs += [
                found_in(
                    scan, match, settings, by_key, name and _prefixed(name, scan, among_others)
                )
                for scan in scans
            ]
        if not searched.runs and not searched.error and os.path.isfile(searched.path):
            searched.error = UsageError(
                f"{searched.path}: names no checkpoint. Comments, and patterns such as *.bin, "
                "name none; give the run's folder instead."
            )
        elif not searched.runs and not searched.error:
            searched.error = UsageError(
                f"{searched.path}: holds no checkpoint, TensorFlow state file or Git LFS listing. "
                "For names that ckptflow does not know, set `patterns` in the config."
            )
        results.append(searched)
    return results


def refuse_own_folder(source: Path, options: ScanOptions) -> None:
    real = Path(os.path.realpath(source))
    if own := next((each for each in options.exclude if real.is_relative_to(each)), None):
        raise UsageError(
            f"{source}: lies in ckptflow's own folder {own}. Choose another --archive or --catalog."
        )


def _prefixed(name: str, scan: RunScan, among_others: bool) -> str:
    """`--name` stands for the source's own folder or, with several sources, goes before it."""
    below = scan.name if among_others else scan.name.partition("/")[2]
    return f"{name.strip('/')}/{below}".strip("/")


def _named_by_table(name: str, table_path: str, origin: Path) -> str:
    """A table's name counts from the table's path, however the run was reached."""
    parts = Path(os.path.realpath(table_path)).parts
    if not within(table_path, [str(origin)]):  # reached through a link, or as one checkpoint
        return f"{name}/{origin.name}" if _is_pattern(table_path) else name
    fixed = len(parts)
    if _is_pattern(table_path):
        fixed = next(index for index, part in enumerate(parts) if glob.has_magic(part))
    return "/".join([name, *origin.parts[fixed:]])


def found_in(
    scan: RunScan,
    source: Path,
    settings: Settings,
    table: Source | None = None,
    name: str | None = None,
) -> Found:
    table = configured_source(settings, str(scan.origin)) or table
    if name is None and table and table.name:
        name = _named_by_table(table.name, table.path, scan.origin)
    if table is None:
        return Found(scan, source, settings, name)
    return Found(scan, source, settings.for_source(table), name, bool(table.every or table.cron))


def configured_source(settings: Settings, real_path: str) -> Source | None:
    """The most specific `[sources]` table whose path holds a run."""
    tables = [table for table in settings.sources.values() if within(table.path, [real_path])]
    return max(tables, key=lambda t: (t.path.count("/"), not _is_pattern(t.path)), default=None)


def settings_for(settings: Settings, real_path: str) -> Settings:
    table = configured_source(settings, real_path)
    return settings.for_source(table) if table else settings


def distinct(results: Sequence[Searched]) -> list[Found]:
    """Each run once, though several sources may lead to it."""
    found: dict[tuple[Path, str | None], Found] = {}
    for each in (run for searched in results for run in searched.runs):
        found.setdefault((each.scan.origin, each.scan.only), each)
    return [
        each for (origin, only), each in found.items() if not only or (origin, None) not in found
    ]


def rescan(found: Found, options: ScanOptions) -> RunScan | None:
    """The run as it is now; None if nothing is left of it."""
    scan = found.scan
    try:
        scans = discover(found.source if scan.only else scan.origin, options)
    except UsageError:
        return None
    again = next((each for each in scans if each.origin == scan.origin), None)
    # Links from elsewhere in the source are out of this scan's sight.
    return again and replace(again, linked_from_outside=scan.linked_from_outside)


def one_run(source: Path, scans: Sequence[RunScan]) -> RunScan | None:
    """The run that a source stands for: the folder's own, else the only one below it."""
    real = Path(os.path.realpath(source))
    own = [scan for scan in scans if scan.origin == real and scan.saves]
    runs = own or [scan for scan in scans if scan.saves] or scans
    if len(runs) > 1:
        paths = some(scan.origin for scan in runs)
        raise UsageError(f"{source} holds {len(runs)} runs: {paths}. Name one of them.")
    return runs[0] if runs else None

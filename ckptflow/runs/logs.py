"""Finds the files that hold a run's metrics, and opens them."""

import glob
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from ckptflow.archive.layout import short_hash
from ckptflow.errors import CkptflowError, StoreError, UsageError
from ckptflow.formats.common.damage import DamageError
from ckptflow.formats.common.hints import is_save_holder, is_tool_folder
from ckptflow.formats.common.names import words_of
from ckptflow.formats.common.start_names import is_named_like_a_start
from ckptflow.formats.logs.events import EventFolder
from ckptflow.formats.logs.reading import read_log
from ckptflow.model.logs import Entry, Log, Omissions
from ckptflow.rules.logs.addresses import is_of_another_start
from ckptflow.runs.search import RunFolder
from ckptflow.settings import Settings
from ckptflow.sources.base import FileSource, Listing, Status, status_at
from ckptflow.sources.locations import LOCAL, open_source, real_location
from ckptflow.sources.uris import absolute, is_uri, lies_in

MOST_FILES = 1000
_MOST_FOLDERS = 10_000
_LOG_WORDS = {"log", "logs", "run", "runs", "tb", "tensorboard", "lightning", "events", "summary"}


class LogFile(NamedTuple):
    location: str
    status: Status
    prefix: str  # for its tags, if it is an event file
    source: FileSource


class Logs(NamedTuple):
    """What `metrics_from` names for one folder."""

    files: Sequence[LogFile]
    error: CkptflowError | None = None

    @property
    def digest(self) -> str:
        return short_hash([(each.location, each.status) for each in self.files], self.error)


def logs_of(folder: RunFolder) -> Logs:
    scan, patterns = folder.scan, folder.settings.metrics_from
    try:
        files = [file for each in patterns for file in _named_by(folder, each)]
    except (StoreError, UsageError) as error:
        return Logs((), error)
    if files := [each for each in files if not is_of_another_start(each.location, scan.root)]:
        return Logs(_oldest_first(files))
    return Logs((), UsageError(f"no log is at {' or '.join(patterns)}, from {scan.root}."))


def _named_by(folder: RunFolder, pattern: str) -> list[LogFile]:
    """A full path may be meant for another of the runs that share these settings."""
    scan, sources = folder.scan, folder.settings.sources.values()
    if not pattern.startswith("/"):
        return _around(scan.source, scan.root, pattern)
    top = scan.root
    while is_save_holder(name := posixpath.basename(top)) and name:
        top = _parent(top)
    sharing = [s for s in sources if s.metrics_from is None or pattern in s.metrics_from]
    is_alone = len(sharing) <= 1 and lies_in(real_location(folder.location), top)
    files = _find(LOCAL, "", pattern)
    return [file for file in files if is_alone or lies_in(LOCAL.resolve(file.location), top)]


def _around(source: FileSource, root: str, pattern: str) -> list[LogFile]:
    """Failing the run's folder, from those above `checkpoints/` and `version_N/`."""
    base, within = root, None
    while not (found := [f for f in _find(source, base, pattern) if _lies(f, within)]):
        name = posixpath.basename(base)
        if is_named_like_a_start(name):
            within = within or base  # what lies beside it may be another run's
        elif not is_save_holder(name):
            break
        base = _parent(base)
        if posixpath.basename(base) == name:
            break
    return found


def _lies(file: LogFile, folder: str | None) -> bool:
    return folder is None or lies_in(file.location, folder)


def _parent(location: str) -> str:
    above = location.rpartition("/")[0]
    return above if is_uri(above) == is_uri(location) else location


def logs_at(given: Iterable[str], settings: Settings) -> list[LogFile]:
    """What a person named: files, patterns, or folders of event files."""
    files = []
    for location in (absolute(each, "--from") for each in given):
        source = open_source(location, settings)
        parts = location.split("/")
        fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        fixed = len(parts) if status_at(source, location) else max(fixed, 3 * is_uri(location))
        if not (found := _find(source, "/".join(parts[:fixed]), "/".join(parts[fixed:]))):
            status = status_at(source, location, follow=True)
            lack = "holds no event file. Name a CSV or JSON file itself"
            lack = lack if status and status.kind == "folder" else "is no regular file"
            raise UsageError(f"{location}: {lack if status else 'no such file'}.")
        files += found
    return _oldest_first(files)


def _oldest_first(files: Iterable[LogFile]) -> list[LogFile]:
    def age(file: LogFile) -> tuple[int, int, list[int]]:
        """An event file's name has the time at which it was opened, which a copy keeps."""
        numbers = [int(n) for n in re.findall(r"\d{1,18}", file.location.partition("tfevents")[2])]
        return (numbers[0], 0, numbers[::-1]) if numbers else (0, file.status.mtime_ns, [])

    return sorted({file.location: file for file in files}.values(), key=age)


def _find(source: FileSource, base: str, pattern: str) -> list[LogFile]:
    """One walk for disks and buckets, which also leaves what a bucket's listing has covered."""
    folders, found = 0, list[LogFile]()

    def listing(location: str) -> Listing:
        nonlocal folders
        if (folders := folders + 1) > _MOST_FOLDERS:
            raise UsageError(f"{base}/{pattern}: more than {_MOST_FOLDERS:,} folders to search.")
        with suppress(OSError):
            return sorted(each for each in source.list(location or "/") if each[0][0] != ".")
        return []

    def walk(location: str, parts: Sequence[str], top: str | None = None) -> None:
        part, rest = (parts[0], parts[1:]) if parts else (None, ())
        if part == "**":
            walk(location, rest or ["*tfevents*"], top or location)
            for name, kind in listing(location):
                if kind == "folder" and not is_tool_folder(name):
                    walk(f"{location}/{name}", parts, top or location)
        elif part is None:
            take(location, top)
        elif part == "..":
            walk(_parent(location), rest, top)
        elif glob.has_magic(part) and not status_at(source, f"{location}/{part}"):
            for name in (name for name, _ in listing(location) if fnmatchcase(name, part)):
                walk(f"{location}/{name}", rest, top or location)
        else:
            walk(f"{location}/{part}", rest, top)

    def take(location: str, top: str | None) -> None:
        status = status_at(source, location, follow=True)
        if status and status.kind == "folder" and "tfevents" not in location:
            walk(location, ["**"], top)
        elif status and status.kind == "file" and not location.endswith(".profile-empty"):
            found.append(LogFile(location, status, _prefix(_parent(location), top), source))
            if len(found) > MOST_FILES:
                raise UsageError(f"{base}/{pattern}: more than {MOST_FILES:,} files.")

    walk(base, [part for part in pattern.split("/") if part not in ("", ".")])
    return found


def _prefix(folder: str, top: str | None) -> str:
    """Writers in `train/` and `val/` use the same tags for different things. Restarts do not."""
    name = posixpath.basename(folder)
    is_general = is_named_like_a_start(name) or words_of(name) <= _LOG_WORDS
    return "" if top in (None, folder) or is_general else f"{name}/"


def open_logs(
    files: Iterable[LogFile],
    omissions: Omissions,
    errors: list[CkptflowError],
    *,
    needs_key: bool = True,
    may_grow: bool = False,
) -> Iterator[Log]:
    """A file that cannot be read to its end gives the rows before that, and adds to `errors`."""
    folders: dict[str, EventFolder] = {}

    def entries(file: LogFile) -> Iterator[Entry]:
        above, _, name = file.location.rpartition("/")
        events = EventFolder(posixpath.basename(above), file.prefix, omissions)
        events = folders.setdefault(above, events)
        try:
            with file.source.open(file.source.resolve(file.location)) as data:
                yield from read_log(
                    data, name, events, omissions, needs_key=needs_key, may_grow=may_grow
                )
        except DamageError as damage:
            errors.append(UsageError(f"{file.location}: {damage.cause}."))
        except OSError as error:
            kind = UsageError if isinstance(error, PermissionError) else CkptflowError
            errors.append(kind(f"{file.location}: {error.strerror or error}."))
        except StoreError as error:
            errors.append(error)

    return (Log(file.location, file.status.mtime_ns / 1e9, entries(file)) for file in files)

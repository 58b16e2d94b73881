"""Notices new saves by looking again and again, since NFS and Lustre send no events."""

import glob
import math
import posixpath
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ckptflow.errors import CkptflowError, StoreError, collecting
from ckptflow.formats import guessed
from ckptflow.hosts.member import folder_of_a_host
from ckptflow.lineage.times import STEADY, last_activity, quiet_for, rest_needed, size_of
from ckptflow.log import log
from ckptflow.model.checkpoints import UNKNOWN_FILES, Checkpoint, FileEntry
from ckptflow.model.nodes import Node
from ckptflow.runs.identify import has_rested
from ckptflow.runs.logs import logs_of
from ckptflow.runs.search import RunFolder, SearchResult, distinct_folders, search
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan
from ckptflow.scan.unknown import may_be_state
from ckptflow.settings import Settings
from ckptflow.sources.base import status_at
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import is_uri
from ckptflow.watching.streams import Streams
from ckptflow.workdir.pointers import keep_recognisable

INTERVAL = STEADY  # seconds between two glances
_SCAN_INTERVAL = 2.0
_BUCKET_INTERVAL = 5.0  # between two listings, each of which is billed
# An idle watcher spends at most this share of its time on glances, and again on scans.
_CPU_SHARE, _WAIT_SHARE = 0.005, 0.05
_SIDE_FILES_INTERVAL = 300.0  # a log that is a run file changes all the time
_SAVES_INSPECTED = 8
_MANY_SAVES = 100
_FILES_GLANCED_AT = 16  # of a run's newest save


@dataclass(slots=True)
class Sight:
    """Runs, by their origins."""

    ripe: set[str] = field(default_factory=set)  # they seem to have something new to upload
    changed: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _Seen:
    """Of one run. Saves are known by their names, and `""` is its pointers and links."""

    last: dict[str, int] = field(default_factory=dict)  # as they were at the last scan
    reported: dict[str, int] = field(default_factory=dict)
    settling: dict[str, float] = field(default_factory=dict)  # when each will have settled
    settles_at: float = math.inf  # for the run as a whole
    # By series: since when no new save of it has been steady, and the size of its newest.
    unsteady: dict[str, tuple[float, int]] = field(default_factory=dict)
    side_files: tuple[int, int] = (0, hash(()))  # all, and those that may be training state
    side_files_at: float = -math.inf
    logs: str = ""  # a digest of those that `metrics_from` names, when they last drew a pass
    logs_at: float = -math.inf
    saved_at: float = -math.inf
    streams: Streams = field(default_factory=Streams)


class Looker:
    """Times are `time.monotonic`'s."""

    def __init__(
        self,
        settings: Settings,
        sources: Sequence[str],
        name: str | None,
        *,
        node: Node | None = None,
    ) -> None:
        self._settings, self._sources, self._name = settings, sources, name
        self._node = node
        self._runs: dict[str, _Seen] = {}
        self._hot: list[str] = []  # where the next save will show
        self._glimpse: int | None = None
        self._scan_at = -math.inf
        self._buckets: dict[str, SearchResult] = {}  # as they last answered
        self._list_at = -math.inf
        self.unreachable: list[CkptflowError] = []  # why a bucket's last listing failed
        self.is_stirring = False  # something differed between the last two scans
        self.stirred_at = -math.inf
        self.minds_streams = True  # until the job has ended
        self.due = -math.inf
        self.without_saves: list[SearchResult] = []
        self.with_saves_aside: list[RunScan] = []

    @property
    def origins(self) -> set[str]:
        return set(self._runs)

    @property
    def streams(self) -> tuple[str, ...]:
        """As globs for `exclude`."""
        paths = (path for seen in self._runs.values() for path in seen.streams.paths)
        return tuple(map(glob.escape, paths)) if self.minds_streams else ()

    @property
    def has_unfinished_saves(self) -> bool:
        return any(seen.settling for seen in self._runs.values())

    def look_closely(self) -> None:
        self.due = self._scan_at = self._list_at = -math.inf

    def look(self) -> Sight:
        sight, cost = Sight(), _Cost()
        glimpse = self._glance()
        pause = cost.pause(INTERVAL)
        if self.is_stirring or glimpse != self._glimpse or time.monotonic() >= self._scan_at:
            hot, cost = self._hot, _Cost()
            self._scan(sight)
            self._glimpse = glimpse if hot == self._hot else None
            self._scan_at = time.monotonic() + cost.pause(_SCAN_INTERVAL)
            pause = max(INTERVAL, 2 * cost.seconds) if self.is_stirring else pause
        self._add_settled(sight)
        self.due = time.monotonic() + pause
        return sight

    def _glance(self) -> int:
        return hash(tuple(map(_glance_at, self._hot)))

    def _scan(self, sight: Sight) -> None:
        errors: list[CkptflowError] = []
        self.is_stirring = False
        with collecting(errors, "the sources"):
            results = self._search()
            folders = distinct_folders(results)
            self.with_saves_aside = [folder.scan for folder in folders if folder.scan.aside]
            self.without_saves = [
                r for r in results if not (r.folders or isinstance(r.error, StoreError))
            ]
            hot = chain((each.path for each in results), *map(_hot_spots, folders))
            self._hot = [each for each in dict.fromkeys(hot) if not is_uri(each)]
            known, self._runs = self._runs, {}
            for folder in folders:
                origin = folder.scan.origin
                seen = self._runs[origin] = known.pop(origin, _Seen())
                self._compare(folder, seen, sight)
            sight.changed |= known.keys()
        for error in [*errors, *self.unreachable]:
            log.warning(str(error))

    def _search(self) -> list[SearchResult]:
        if self._node:
            folder = folder_of_a_host(self._settings, self._sources[0], self._node)
            path = posixpath.abspath(self._sources[0])
            return [SearchResult(path, [folder] if folder.scan.checkpoints else [], None, LOCAL)]
        # A bucket that is not due, or does not answer, counts as it was.
        is_due = time.monotonic() >= self._list_at
        recent = {} if is_due else self._buckets
        results = search(self._sources, self._settings, self._name, of_a_job=True, recent=recent)
        if is_due:
            self._list_at = time.monotonic() + _BUCKET_INTERVAL
            self.unreachable = [r.error for r in results if isinstance(r.error, StoreError)]
            for each in (result for result in results if is_uri(result.path)):
                if each.error not in self.unreachable or each.path not in self._buckets:
                    self._buckets[each.path] = each
        return [self._buckets.get(each.path, each) for each in results]

    def _compare(self, folder: RunFolder, seen: _Seen, sight: Sight) -> None:
        scan, now = folder.scan, time.monotonic()
        saves = {save.name: save for save in scan.checkpoints if save.files}
        if UNKNOWN_FILES in saves and scan.source is LOCAL and self.minds_streams:
            quiet = folder.settings.timers.quiet
            saves[UNKNOWN_FILES] = seen.streams.taken_out_of(scan, saves[UNKNOWN_FILES], quiet)
        if (
            len(saves) >= _MANY_SAVES
            and scan.known[-1].format == guessed.NAME
            and scan.source is LOCAL
        ):
            keep_recognisable(Path(scan.root), scan.known[-1])  # more would pass for a data set
        stamps = {name: hash((save.files, save.problems)) for name, save in saves.items()}
        stamps[""] = hash((scan.state_files, scan.problems, scan.linked))
        if stamps != seen.last:
            self.is_stirring, self.stirred_at = True, now
        steady = [
            name
            for name in reversed([*seen.reported.keys() - stamps.keys(), *stamps])
            if seen.last.get(name) == stamps.get(name) != seen.reported.get(name)
        ]
        stirring = [save for name, save in saves.items() if stamps[name] != seen.last.get(name)]
        rested = {saves[name].series for name in steady if name in saves}
        if _is_restless(folder, seen, stirring, rested):
            sight.ripe.add(scan.origin)
        seen.last = stamps
        for name in steady:
            seen.settling.pop(name, None)
            if name not in stamps:
                del seen.reported[name]
                continue
            seen.reported[name] = stamps[name]
            # Of many new saves one whole is enough: the upload looks into the others itself.
            look_inside = len(steady) < _SAVES_INSPECTED or scan.origin not in sight.ripe
            if wait := name and _time_to_settle(folder, saves[name], look_inside, bool(self._node)):
                seen.settling[name] = now + wait
            else:
                sight.ripe.add(scan.origin)
        if steady:
            sight.changed.add(scan.origin)
            seen.saved_at, seen.settles_at = now, now + folder.settings.settle + INTERVAL
        if folder.settings.metrics_from and _has_new_logs(folder, seen, now):
            sight.changed.add(scan.origin)
        side_files = hash(folder.run_files), hash(tuple(_may_be_state(folder)))
        is_due = side_files != seen.side_files and now - seen.side_files_at >= _SIDE_FILES_INTERVAL
        is_due |= side_files[1] != seen.side_files[1] and _have_rested(folder)
        if scan.origin in sight.ripe or (is_due and seen.reported):
            seen.side_files, seen.side_files_at = side_files, now
            sight.ripe.add(scan.origin)

    def _add_settled(self, sight: Sight) -> None:
        """Time alone makes a save that cannot be checked complete, and a partial one broken."""
        now = time.monotonic()
        for origin, seen in self._runs.items():
            if any(at <= now for at in seen.settling.values()):
                seen.settling = {name: at for name, at in seen.settling.items() if at > now}
                sight.ripe.add(origin)
                sight.changed.add(origin)
            if seen.settles_at <= now:
                seen.settles_at = math.inf
                sight.changed.add(origin)


def _has_new_logs(folder: RunFolder, seen: _Seen, now: float) -> bool:
    """A save's values come soon after it, so for a log that keeps growing the pauses double."""
    pause = max(folder.settings.timers.review, seen.logs_at - seen.saved_at)
    if not seen.reported or now - seen.logs_at < min(pause, _SIDE_FILES_INTERVAL):
        return False
    if (digest := logs_of(folder).digest) == seen.logs:
        return False
    seen.logs, seen.logs_at = digest, now
    return True


def _may_be_state(folder: RunFolder) -> list[FileEntry]:
    return [file for file in folder.run_files or () if may_be_state(file.path)]


def _have_rested(folder: RunFolder) -> bool:
    newest = max((file.mtime_ns / 1e9 for file in _may_be_state(folder)), default=0)
    return abs(time.time() - newest) >= folder.settings.timers.quiet


def _is_restless(
    folder: RunFolder, seen: _Seen, stirring: list[Checkpoint], rested: set[str]
) -> bool:
    """Whether saves follow each other too closely for one to be seen twice."""
    now, is_restless = time.monotonic(), False
    seen.unsteady = {series: each for series, each in seen.unsteady.items() if series not in rested}
    for save in {each.series: each for each in sorted(stirring, key=last_activity)}.values():
        since, size = seen.unsteady.get(save.series, (now, 0))
        seen.unsteady[save.series] = since, size_of(save)
        # One save that takes long is not whole meanwhile, and only grows.
        if now - since >= folder.settings.timers.quiet and not (is_restless or save.staging):
            is_restless = size_of(save) < size or not _time_to_settle(folder, save, True, False)
    return is_restless


def _time_to_settle(
    folder: RunFolder, save: Checkpoint, look_inside: bool, is_a_share: bool
) -> float:
    """0 for a save that is whole."""
    now = time.time()
    if (left := folder.settings.settle - quiet_for(save, now, now)) <= 0:
        return 0
    save = inspect(folder.scan, save) if look_inside else save
    flaws = [kind for kind, _ in save.problems if not (is_a_share and kind == "missing_file")]
    if flaws or not (save.checkable or folder.scan.source is LOCAL):
        return left + INTERVAL
    if save.checkable or has_rested(folder.scan, save, now, quiet := folder.settings.timers.quiet):
        return 0
    return max(INTERVAL, rest_needed(save, quiet) - quiet_for(save, now, now))


def _hot_spots(folder: RunFolder) -> Iterator[str]:
    scan = folder.scan
    yield from (scan.root, posixpath.dirname(scan.root))
    newest = max(scan.checkpoints, key=last_activity, default=None)
    for file in (*(newest.files if newest else ())[:_FILES_GLANCED_AT], *scan.state_files):
        path = file.path
        while path:
            yield scan.locate(path)
            path = posixpath.dirname(path)


def _glance_at(location: str) -> object:
    """A folder is listed, since NFS would answer `stat` from its cache for up to a minute."""
    with suppress(OSError):
        return frozenset(LOCAL.list(location))
    return status_at(LOCAL, location, follow=True)


class _Cost:
    def __init__(self) -> None:
        self._began, self._cpu = time.monotonic(), time.process_time()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def pause(self, shortest: float) -> float:
        cpu = time.process_time() - self._cpu
        return max(shortest, cpu / _CPU_SHARE, min(self.seconds / _WAIT_SHARE, 60))

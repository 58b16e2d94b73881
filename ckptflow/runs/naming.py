"""Which run a folder is. A path alone does not say: folders are moved, swapped and made anew."""

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from ckptflow.archive.layout import short_hash
from ckptflow.archive.records import EXPIRED, MANIFESTS
from ckptflow.archive.registry import Registry
from ckptflow.archive.view import read_archive
from ckptflow.catalog.run_tables import RunTables
from ckptflow.errors import DamagedObjectError
from ckptflow.lineage.folders import is_same_directory, recency, steps_go_on
from ckptflow.lineage.subfolders import is_of_one_launch
from ckptflow.model.checkpoints import FolderId
from ckptflow.model.versions import Place, Version
from ckptflow.runs.identify import folder_id_of, shared_versions, version_id_of
from ckptflow.runs.joining import are_of_one_job, new_folders_of_starts, with_joined
from ckptflow.runs.renames import finish_renames, name_now
from ckptflow.runs.search import RunFolder
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.locations import open_source
from ckptflow.sources.uris import is_uri
from ckptflow.stores.parallel import in_parallel


class _Found(NamedTuple):
    folder: RunFolder
    place: Place
    folder_id: FolderId | None

    @classmethod
    def of(cls, workspace: Workspace, folder: RunFolder) -> "_Found":
        return cls(folder, workspace.place(folder.scan.origin), folder_id_of(folder.scan))

    def named(self, name: str | None) -> "_Found":
        return self._replace(folder=replace(self.folder, name=name))


def name_runs(
    workspace: Workspace, registry: Registry, folders: Sequence[RunFolder], *, record: bool
) -> tuple[list[str], Registry]:
    """Each folder's run. With `record`, the archive remembers the folders that are new to it."""
    registry = finish_renames(workspace, registry) if record else registry
    found = [_under_its_new_name(workspace, registry, _Found.of(workspace, f)) for f in folders]
    known, search = registry.by_place(), cache(partial(_Search, workspace, registry))
    found = [_without_a_name_from_above(registry, known, each, search) for each in found]
    if unsettled := [
        each for each in found if not _is_settled(registry, known.get(each.place), each)
    ]:
        # This can read whole checkpoints, so it happens before the registry is locked.
        continued = {each.place: each.folder.name or search().run_of(each) for each in unsettled}
        new = [each for each in unsettled if _is_new(registry, each, continued[each.place])]
        joining = new_folders_of_starts(workspace, registry, {e.place: e.folder.scan for e in new})

        def assign(now: Registry) -> Registry:
            taken = _named_since(registry, now, [each.place for each in new])
            now, joined = with_joined(now, joining)
            return _assigned(now, unsettled, continued | joined | taken)

        registry = workspace.update_registry(assign) if record else assign(registry)
        known = registry.by_place()
    return [known[each.place] for each in found], registry


def _named_since(before: Registry, now: Registry, places: Sequence[Place]) -> dict[Place, str]:
    """By other processes. A folder that was made again may have got the run that its path had."""
    known, named = before.by_place(), now.by_place()
    return {
        at: run
        for at in places
        if (run := named.get(at))
        if run != known.get(at) or now.directory_at(at, run) != before.directory_at(at, run)
    }


def _is_named_from_above(found: _Found) -> bool:
    return (found.folder.name or "").endswith(f"/{posixpath.basename(found.place.path)}")


def _is_new(registry: Registry, found: _Found, run: str | None) -> bool:
    return run is None or (run not in registry.runs and _is_named_from_above(found))


def _without_a_name_from_above(
    registry: Registry, known: Mapping[Place, str], found: _Found, search: Callable[[], "_Search"]
) -> _Found:
    """It neither splits a run's folders, nor takes another run's for the one that `exec` named."""
    run = known.get(found.place)
    if not (registry.tops and _is_named_from_above(found)) or run == found.folder.name:
        return found
    nameless, path = found.named(None), found.place.path
    if not _is_settled(registry, run, nameless):
        run = search().run_of(found, thorough=False)
    tops = (f"{top.place.path}/" for top in registry.tops.values() if top.is_alone)
    has_joined = any(are_of_one_job(path, each.path) for each in registry.runs.get(run or "", ()))
    # A folder that was restored elsewhere lies beside none of the run's others.
    has_joined |= run in registry.tops and are_of_one_job(found.folder.name or "", run or "")
    return nameless if run and (has_joined or path.startswith(tuple(tops))) else found


def _under_its_new_name(workspace: Workspace, registry: Registry, found: _Found) -> _Found:
    """A job that still gives a run's former name stays with that run. Another job gets the name."""
    folder, place = found.folder, found.place
    if folder.name is None or not registry.once_named(folder.name):
        return found
    at_place = registry.by_place().get(place)
    is_known = _is_settled(registry, at_place, found.named(None))
    continued = at_place if is_known else _Search(workspace, registry).run_of(found)

    def fits(run: str) -> bool:
        if continued:
            return run == continued
        if folder.scan.checkpoints:  # a directory that was made after its job had given the name
            return run == at_place and registry.directory_at(place, run) is None
        return any(each.path == place.path for each in registry.runs[run])

    return found.named(name_now(workspace, registry, folder.name, fits))


def name_to_go_by(workspace: Workspace, registry: Registry, folder: RunFolder) -> str | None:
    """The name that the user gave, or what that run is called now."""
    return _under_its_new_name(workspace, registry, _Found.of(workspace, folder)).folder.name


def known_runs(
    workspace: Workspace, registry: Registry, folders: Sequence[RunFolder]
) -> list[str | None]:
    """Quickly: of the runs whose folders are out of sight, only the likely ones are compared."""
    found = [_Found.of(workspace, f) for f in folders]
    known, search = registry.by_place(), cache(partial(_Search, workspace, registry))
    unsettled = [each for each in found if not _is_settled(registry, known.get(each.place), each)]
    runs = {each.place: search().run_of(each, thorough=False) for each in unsettled}
    new = {each.place: each.folder.scan for each in unsettled if not runs[each.place]}
    runs |= new_folders_of_starts(workspace, registry, new)
    return [runs.get(each.place) or known.get(each.place) for each in found]


def claiming_runs(
    workspace: Workspace, registry: Registry, folders: Mapping[str, RunFolder]
) -> dict[str, str]:
    """By their paths from the given one, the folders whose saves are a known run's.

    A folder that the next job would use too counts only while it holds a save that is on record.
    """
    search = _Search(workspace, registry)
    paths = {(place.path, run) for place, run in registry.by_place().items()}
    runs = zip(folders.items(), known_runs(workspace, registry, [*folders.values()]), strict=True)
    return {
        path: run
        for (path, f), run in runs
        if run
        if is_of_one_launch(path) or ((f.scan.origin, run) in paths and search.shares(run, f.scan))
    }


def is_its_folder(registry: Registry, run: str, place: Place) -> bool:
    """False if another directory has taken the place of the one that the run was seen in."""
    known, now = registry.directory_at(place, run), open_source(place.path).folder_id(place.path)
    return known is None or is_same_directory(known, now, same_host=True)


def _is_settled(registry: Registry, run: str | None, found: _Found) -> bool:
    if run is None or found.folder.name not in (None, run):
        return False
    known = registry.directory_at(found.place, run)
    return found.folder_id is None or is_same_directory(known, found.folder_id, same_host=True)


def _assigned(
    registry: Registry, found: Sequence[_Found], continued: Mapping[Place, str | None]
) -> Registry:
    known, taken, wanted = registry.by_place(), set(registry.runs), dict(registry.wanted)
    # A run whose directory has turned up under another path leaves its old one to others.
    vacated = {
        place
        for each in found
        for run in filter(None, [continued[each.place]])
        for place in registry.runs.get(run, ())
        if place != each.place and place.host == each.place.host
        if is_same_directory(registry.directory_at(place, run), each.folder_id, same_host=True)
        and not is_its_folder(registry, run, place)
    }
    owners: dict[Place, str] = {}
    # Names that the user chose come first, so that a folder's own name does not take one.
    for folder, place, _ in sorted(found, key=lambda each: continued[each.place] is None):
        name = owners.get(place) or continued[place]
        name = name or (None if place in vacated else known.get(place))
        if name is None and folder.scan.name in taken:
            names = (
                f"{folder.scan.name}-{short_hash(*place, *['+'] * n, size=3)}" for n in count()
            )
            name = next(each for each in names if each not in taken)
            wanted[name] = folder.scan.name
        owners[place] = name = name or folder.scan.name
        taken.add(name)
    runs = {run: tuple(p for p in own if p not in vacated) for run, own in registry.runs.items()}
    moved = {
        place: run for place, run in owners.items() if place in vacated or known.get(place) != run
    }
    registry = replace(registry, runs=runs, wanted=wanted).with_places(moved)
    return registry.with_directories((owners[place], place, id_) for _, place, id_ in found if id_)


class _Search:
    """Looks for the run that a folder continues. It reads each run's history at most once."""

    def __init__(self, workspace: Workspace, registry: Registry) -> None:
        self._workspace, self._registry = workspace, registry
        self._by_place = registry.by_place()
        self._ledger = cache(workspace.ledger)
        self._versions = cache(self._read_versions)
        self._absent: dict[str, list[str]] = {}  # as seen from a host, or from a bucket
        self._by_key: dict[str, list[tuple[str, Place, FolderId]]] = {}
        for run, directories in registry.directories.items():
            for place, folder_id in directories:
                self._by_key.setdefault(folder_id.key, []).append((run, place, folder_id))

    def run_of(self, found: _Found, *, thorough: bool = True) -> str | None:
        """None if nothing but its path ties it to a run."""
        scan = found.folder.scan
        for run, place, known in (
            self._by_key.get(found.folder_id.key, ()) if found.folder_id else ()
        ):
            same_host = place.host == found.place.host
            if not is_same_directory(known, found.folder_id, same_host):
                continue
            is_sure = known.is_sure and (same_host or not self._starts_over(run, scan))
            if is_sure or self._goes_on(run, scan):
                return run
        if not scan.checkpoints:
            return None
        runs = self._candidates(found, thorough)
        return next((run for run in runs if self._is_continued_by(run, found)), None)

    def _is_continued_by(self, run: str, found: _Found) -> bool:
        """Another host's folder may still be there, so a copy of an old save is not enough."""
        places, scan = self._registry.runs[run], found.folder.scan
        if any(found.place.host == host or found.place.path == path for host, path in places):
            return self.shares(run, scan)
        shared = self._newest_shared(run, scan)
        return shared is not None and _holds_the_end(scan, shared, self._versions(run))

    def _starts_over(self, run: str, scan: RunScan) -> bool:
        past = (version.checkpoint for version in self._versions(run))
        before, now = (
            [s.step for s in saves if s.step is not None] for saves in (past, scan.checkpoints)
        )
        return bool(before and now) and min(now) <= min(before)

    def _goes_on(self, run: str, scan: RunScan) -> bool:
        whole = [save for save in scan.checkpoints if not save.problems]
        sound = [version for version in self._versions(run) if version.sound]
        newest = max((version.arrival for version in sound), default=0)
        last = [version.checkpoint for version in sound if version.arrival == newest]
        return not (whole and sound) or steps_go_on(last, whole) or self.shares(run, scan)

    def _candidates(self, found: _Found, thorough: bool) -> Iterator[str]:
        """A copy of a folder that is still there is a run of its own; one that moved is not."""
        place, scan = found.place, found.folder.scan
        yield from filter(None, [self._by_place.get(place)])
        yield from (
            run
            for at, run in self._by_place.items()
            if at.path == place.path and at != place and run in self._registry.readable
        )
        others = []
        if found.folder_id and place.host not in self._absent:
            self._absent[place.host] = self._find_absent(place.host, scan.source)
        for run in self._absent[place.host] if found.folder_id else ():
            places = self._registry.runs[run]
            names = {posixpath.basename(each.path) for each in places}
            if posixpath.basename(place.path) in names or any(p.host == place.host for p in places):
                yield run
            else:
                others.append(run)
        # Of the rest one listing each must do: a move keeps the mtimes that ids are made of.
        ids = [version_id_of(save) for save in scan.checkpoints if not save.listed]
        for ledger in in_parallel(self._ledger, others if thorough else ()):
            if any(ledger.has(MANIFESTS, each) or ledger.has(EXPIRED, each) for each in ids):
                yield ledger.run

    def _find_absent(self, host: str, source: FileSource) -> list[str]:
        def is_there(run: str, place: Place) -> bool:
            if is_uri(place.path):  # no other bucket is asked than the one that was given
                return place.host != host or kind_at(source, place.path) is not None
            has_path = kind_at(open_source(place.path), place.path) is not None
            return has_path and is_its_folder(self._registry, run, place)

        runs = self._registry.readable.items()
        return [run for run, places in runs if not any(is_there(run, place) for place in places)]

    def _read_versions(self, run: str) -> list[Version]:
        known, _ = RunTables(self._workspace.catalog, run).read()
        return [*known.versions, *read_archive(self._ledger(run), known).uncataloged]

    def shares(self, run: str, scan: RunScan) -> bool:
        return self._newest_shared(run, scan) is not None

    def _newest_shared(self, run: str, scan: RunScan) -> Version | None:
        try:
            return next(shared_versions(scan, self._versions(run), self._ledger(run)), None)
        except DamagedObjectError:  # that is the other run's trouble
            return None


def _holds_the_end(scan: RunScan, shared: Version, versions: Sequence[Version]) -> bool:
    """Whether the folder has the run's last save, and has not started over from it."""
    series = [v for v in versions if v.series == shared.series and v.status == "complete"]
    last, known = max(series, key=recency, default=shared), {v.name for v in versions}
    new = (s for s in scan.checkpoints if s.name not in known and s.series == shared.series)
    lower = any(save.step is not None and save.step < (shared.step or 0) for save in new)
    return recency(shared) >= recency(last) and not lower

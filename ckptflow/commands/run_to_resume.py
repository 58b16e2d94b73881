"""Which run a `resume` means, and in which folder it goes on."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ckptflow.archive.records import Top
from ckptflow.archive.registry import Registry
from ckptflow.errors import UsageError
from ckptflow.formats.common.hints import is_plain_save_name, is_save_holder
from ckptflow.formats.common.start_names import is_named_like_a_start
from ckptflow.lineage.subfolders import is_a_side_folder, is_of_one_launch
from ckptflow.model.command_lines import quoted
from ckptflow.pipeline.values import read_until_sure
from ckptflow.runs.loading import load
from ckptflow.runs.locating import (
    Below,
    Known,
    Located,
    View,
    is_part_of,
    locate,
    other_places,
)
from ckptflow.runs.naming import claiming_runs, name_runs, name_to_go_by
from ckptflow.runs.opening import (
    runs_at,
    runs_named,
)
from ckptflow.runs.renames import refuse_a_former_name
from ckptflow.runs.search import RunFolder, empty_scan, folder_of
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.uris import lies_in
from ckptflow.text import some


class Target(NamedTuple):
    """The folder and the name of a `resume`."""

    workspace: Workspace
    source: FileSource
    location: str
    name: str | None
    needs_a_path: bool = True  # False: the job looks for its saves by itself
    parent: str | None = None  # the save that `--from` names
    takes_a_path: bool | None = None  # its command has {checkpoint}; None if that is unknown

    @property
    def root(self) -> str:
        return self.source.resolve(self.location)

    def place_of(self, path: str) -> str:
        return self.source.resolve(f"{self.root}/{path}") if path else self.root

    def folder(self, path: str, scans: Sequence[RunScan]) -> RunFolder:
        """Named as a pass over the given folder would name it."""
        root, top = self.place_of(path), os.path.basename(os.path.abspath(self.location))
        scan = next((each for each in scans if each.origin == root), None)
        if path or scan is None:
            scan = scan or empty_scan(root, "", self.source)
            scan = replace(scan, name=f"{top}/{path}".rstrip("/"))
        name = self.name and f"{self.name.strip('/')}/{path}".rstrip("/")
        return folder_of(scan, root if path else self.location, self.workspace.settings, name=name)


class Meant(NamedTuple):
    """By a `resume`."""

    located: Located
    registry: Registry
    top: Top | None  # if its job may make a new folder
    others: Sequence[str]  # the folders of other runs
    places: Sequence[tuple[Below, View]]  # the job's other runs


def run_to_resume(given: Target, scans: Sequence[RunScan], *, fresh: bool, is_exec: bool) -> Meant:
    workspace, root = given.workspace, given.root
    registry, own = workspace.registry(), given.folder("", scans)
    held = (scan for scan in scans if (scan.checkpoints or scan.aside) and scan.origin == scan.root)
    on_disk = {scan.root[len(root) + 1 :]: scan for scan in held}
    name = own.name or registry.by_place().get(workspace.place(root))
    known = dict(_known_below(workspace, registry, own, name))
    if own.name:
        name = name_to_go_by(workspace, registry, own) or own.name
        if not (fresh or any(scan.known for scan in scans)):
            refuse_a_former_name(workspace, registry, name, root, known.values())
    folders = {path: given.folder(path, [scan]) for path, scan in on_disk.items()}
    others: dict[str, str] = {}
    is_alone = False
    if name and (registry.stands_alone(name) or (is_exec and own.name)):
        claimed = claiming_runs(workspace, registry, folders)
        unclaimed = {
            path: folder
            for path, folder in folders.items()
            if path not in claimed and folder.scan.known
        }
        mains = [path for path in unclaimed if not is_a_side_folder(path)]
        are_dated = is_exec and mains and all(map(is_of_one_launch, mains))
        if are_dated and _cannot_have_saved(workspace, registry, {name, *known.values()}, own):
            if not fresh:
                raise _whose_saves(given, name, mains)
            # On record under their own names, or the job's watcher would give them this one.
            nameless = [replace(folder, name=None) for folder in unclaimed.values()]
            names, registry = name_runs(workspace, registry, nameless, record=True)
            claimed |= zip(unclaimed, names, strict=True)
        others = {path: run for path, run in claimed.items() if run not in (name, *known.values())}
        in_sight = (p for p in others if not p or all(map(is_save_holder, p.split("/"))))
        _refuse_others_saves(given, others, in_sight if is_exec else ())
        others.pop("", None)
        is_alone = all(lies_in(run, name) for run in known.values())
    on_disk = {path: scan for path, scan in on_disk.items() if path not in others}
    # A run that is known below it keeps its name, whatever the given one would make of that.
    folders = {p: replace(folders[p], name=known.get(p, folders[p].name)) for p in on_disk}
    folders[""] = own
    names, named = name_runs(workspace, registry, [*folders.values()], record=False)
    runs = dict(zip(folders, names, strict=True))
    absent = {run: Below(path, run) for path, run in known.items() if run not in names}
    archived = [each for each in absent.values() if workspace.has_saves(each.run)]

    @cache
    def loaded(below: Below) -> RunState:
        folder = folders.get(below.path) or replace(given.folder(below.path, ()), name=below.run)
        run = Run.of(workspace, below.run, folder)
        return load(replace(run, wanted_name=named.wanted.get(below.run)))

    @cache
    def look(below: Below, sure: bool) -> View:
        state, record = loaded(below), below.run in registry.runs
        if sure:
            state = read_until_sure(state, lambda now: now.history.latest, record=record)
        return View(below, state.history, state.history.latest, state.here, state)

    below = [*(Below(path, run) for path, run in runs.items() if path), *archived]
    if archived:
        _mind_runs_of_one_save(look(Below("", runs[""]), True), own, archived)
    commands = workspace.settings.commands
    tree = Known(root, runs[""], below, on_disk, look, commands, is_exec, given.needs_a_path)
    located = locate(tree)
    places = other_places(tree, located)
    _refuse_others_saves(given, others, [located.folder.path, *(each.path for each, _ in places)])
    top = None
    if is_exec or any(map(is_named_like_a_start, [located.folder.path, *on_disk])):
        seen = registry.by_place()
        new = (p for p in on_disk if p and workspace.place(on_disk[p].root) not in seen)
        top = Top(workspace.place(root), tuple(sorted(new)), is_alone=is_alone, is_watched=is_exec)
    return Meant(located, registry, top, [given.place_of(path) for path in others], places)


def _cannot_have_saved(
    workspace: Workspace, registry: Registry, runs: Iterable[str], own: RunFolder
) -> bool:
    """Whether they are new, or `exec` saw their last job end without a save."""
    for run in filter(registry.runs.__contains__, runs):
        history = load(Run.of(workspace, run, own)).history
        end = history.starts[-1].end if history.starts else None
        if history.versions or end is None or end.by == "vanished":
            return False
    return True


def _known_below(
    workspace: Workspace, registry: Registry, own: RunFolder, name: str | None
) -> list[Below]:
    root, known = own.scan.root, runs_named(registry, name) if name else []
    if own.name:  # the runs in this very folder that were renamed since
        here = dict.fromkeys(runs_at(registry, root, None))
        renamed = (e for e in here if e.run in registry.once_named(f"{own.name}/{e.path}"))
        return known + [each for each in renamed if each.path not in {path for path, _ in known}]
    if name and registry.stands_alone(name):
        return known
    return list(dict.fromkeys([*known, *runs_at(registry, root, workspace.place(root).host)]))


def _whose_saves(given: Target, name: str, paths: Iterable[str]) -> UsageError:
    resume = given.workspace.settings.commands.line("resume", given.root, name=name)
    return UsageError(
        f"{given.root} holds saves that may be another experiment's, in {some(sorted(paths), 4)}. "
        f"To go on from them, first run: {resume}\n"
        f"To leave them alone and start {name} from scratch, give --fresh.",
        way_on="--fresh",
    )


def _refuse_others_saves(given: Target, others: Mapping[str, str], paths: Iterable[str]) -> None:
    """`paths` are those in which the job would look."""
    for path in filter(others.__contains__, paths):
        raise UsageError(
            f"{given.place_of(path)} holds saves of the run {others[path]}, and the job would go "
            "on from them. Give this run a folder of its own or, to go on with that one, give "
            f"--name {quoted(others[path].removesuffix(f'/{path}'))}."
        )


def _mind_runs_of_one_save(own: View, folder: RunFolder, archived: Sequence[Below]) -> None:
    """A pass that was given only one save, or one role's folder, has taken it for a run."""
    scan, commands = folder.scan, folder.settings.commands
    places = {e: scan.locate(e.path) for e in archived if not is_part_of(own.history, e.path)}
    absent = {each: to for each, to in places.items() if not kind_at(scan.source, to)}
    saves = [each for each in absent if "/" not in each.path and is_plain_save_name(each.path)]
    if saves and not own.group:
        to = absent[last := max(saves)]
        restore = commands.hint("restore", last.run, all=True, copy=True, to=to)
        raise UsageError(
            f"{to} is a save that was archived as a run. Bring it back with {restore}."
        )

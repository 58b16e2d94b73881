"""What `resume` and `restore` know of the folder or the name that they are given."""

import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ckptflow.archive.records import MANIFESTS, Top
from ckptflow.archive.registry import Registry
from ckptflow.commands.best_of_sweep import only_run, readable_runs, run_with_the_best
from ckptflow.errors import CkptflowError, TieError, UsageError
from ckptflow.formats.common.hints import is_plain_save_name, is_save_holder
from ckptflow.formats.common.start_names import is_named_like_a_start
from ckptflow.log import log
from ckptflow.model.command_lines import quoted
from ckptflow.model.versions import Group
from ckptflow.pipeline.values import read_until_sure
from ckptflow.rules.selection import Selection
from ckptflow.runs.loading import load
from ckptflow.runs.locating import Below, Located, Tree, View, candidate, locate, restarts_among
from ckptflow.runs.naming import claiming_runs, name_runs, name_to_go_by
from ckptflow.runs.opening import (
    archived_runs_meant,
    renamed_away,
    runs_at,
    runs_in_tree,
    runs_named,
)
from ckptflow.runs.renames import refuse_a_former_name
from ckptflow.runs.search import RunFolder, empty_scan, folder_of
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.locations import real_location
from ckptflow.sources.uris import lies_in
from ckptflow.text import some


class Given(NamedTuple):
    """The folder and the name of a `resume`."""

    workspace: Workspace
    source: FileSource
    location: str
    name: str | None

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


def _looks(
    loaded: Callable[[Below], RunState],
    choose: Callable[[RunState], Group],
    records: Callable[[str], bool],
) -> Callable[[Below, bool], View]:
    loaded = cache(loaded)

    @cache
    def look(folder: Below, sure: bool) -> View:
        state = loaded(folder)
        state = read_until_sure(state, choose, record=records(folder.run)) if sure else state
        return View(folder, state.history, choose(state), state.here, state)

    return look


def run_to_resume(given: Given, scans: Sequence[RunScan], *, fresh: bool, is_exec: bool) -> Meant:
    workspace, root = given.workspace, given.root
    registry, own = workspace.registry(), given.folder("", scans)
    held = (scan for scan in scans if (scan.saves or scan.aside) and scan.origin == scan.root)
    on_disk = {scan.root[len(root) + 1 :]: scan for scan in held}
    name = own.name or registry.by_place().get(workspace.place(root))
    known = dict(_known_below(workspace, registry, own, name))
    if own.name:
        name = name_to_go_by(workspace, registry, own) or own.name
        if not (fresh or any(scan.saves for scan in scans)):
            refuse_a_former_name(workspace, registry, name, root, known.values())
    folders = {path: given.folder(path, [scan]) for path, scan in on_disk.items()}
    others: dict[str, str] = {}
    is_alone = False
    if name and (registry.stands_alone(name) or (is_exec and own.name)):
        others = _of_other_runs(workspace, registry, folders, {name, *known.values()})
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
    archived = _with_saves(workspace, [*absent.values()])

    def loaded(below: Below) -> RunState:
        folder = folders.get(below.path) or replace(given.folder(below.path, ()), name=below.run)
        run = Run.of(workspace, below.run, folder)
        return load(replace(run, wanted_name=named.wanted.get(below.run)))

    below = [*(Below(path, run) for path, run in runs.items() if path), *archived]
    look = _looks(loaded, lambda state: state.history.latest, registry.runs.__contains__)
    if archived:
        _mind_runs_of_one_save(look(Below("", runs[""]), True), own, archived)
    located = locate(Tree(root, runs[""], below, on_disk, look, workspace.settings.commands))
    _refuse_others_saves(given, others, [located.folder.path])
    top = None
    if is_exec or any(map(is_named_like_a_start, [located.folder.path, *on_disk])):
        places = registry.by_place()
        new = (p for p in on_disk if p and workspace.place(on_disk[p].root) not in places)
        top = Top(workspace.place(root), tuple(sorted(new)), is_alone=is_alone, is_watched=is_exec)
    return Meant(located, registry, top, [given.place_of(path) for path in others])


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


def _of_other_runs(
    workspace: Workspace, registry: Registry, folders: Mapping[str, RunFolder], own: set[str]
) -> dict[str, str]:
    """The paths whose saves another run has claimed, with that run."""
    runs = zip(folders, claiming_runs(workspace, registry, [*folders.values()]), strict=True)
    return {path: run for path, run in runs if run and run not in own}


def _refuse_others_saves(given: Given, others: Mapping[str, str], paths: Iterable[str]) -> None:
    """`paths` are those in which the job would look."""
    for path in filter(others.__contains__, paths):
        raise UsageError(
            f"{given.place_of(path)} holds saves of the run {others[path]}, and the job would go "
            "on from them. Give this run a folder of its own or, to go on with that one, give "
            f"--name {quoted(others[path].removesuffix(f'/{path}'))}."
        )


def _mind_runs_of_one_save(own: View, folder: RunFolder, archived: Sequence[Below]) -> None:
    """An earlier release may have taken each save, or each role's folder, for a run."""
    scan, commands = folder.scan, folder.settings.commands
    grouped = {row.name.partition("/")[0] for row in own.history.versions if row.stored}
    places = {each: scan.locate(each.path) for each in archived if each.path not in grouped}
    absent = {each: to for each, to in places.items() if not kind_at(scan.source, to)}
    saves = [each for each in absent if "/" not in each.path and is_plain_save_name(each.path)]
    if saves and not own.group:
        to = absent[last := max(saves)]
        restore = commands.hint("restore", last.run, all=True, copy=True, to=to)
        raise UsageError(
            f"{to} is a save that was archived as a run. Bring it back with {restore}."
        )
    parts = {run: to for (path, run), to in absent.items() if not is_named_like_a_start(path)}
    if parts and own.group and not own.is_here:
        hints = some((commands.hint("restore", run, to=to) for run, to in parts.items()), 3)
        log.warning(f"Not restored, as runs of their own: {some(parts)}. To fetch them: {hints}")


def _with_saves(workspace: Workspace, runs: Sequence[Below]) -> list[Below]:
    return [each for each in runs if workspace.ledger(each.run).names(MANIFESTS)]


def run_to_restore(
    workspace: Workspace, given: str, selection: Selection, *, record: bool
) -> tuple[str, RunState]:
    """And the folder below `--to`. `given` is a run's name or folder, or one above its folders."""
    registry, name = workspace.require_archive(), given.rstrip("/")
    found = runs_named(registry, name)
    own = next((each for each in (given, name) if each in registry.runs), None)
    tree = runs_in_tree(name, registry.readable)
    if not (own or found or tree) and given:  # an empty string would be the current folder
        own, found = _at_folder(workspace, registry, real_location(posixpath.expanduser(given)))
    # After a rename the tree has other runs than its folders show, and then the names count.
    shown, left = {each.run for each in found}, renamed_away(registry, name, found)
    differs = tree and (not shown.issuperset(tree) or (left and selection.best))
    has_saves = bool(own and _with_saves(workspace, [Below("", own)]))
    if not (own or found) or (differs and not has_saves):
        names = sorted({*tree, *shown} - left)
        names = names or archived_runs_meant(given, registry, workspace.archive.uri())
        if selection.best is None:
            own, found = only_run(given, names), []
        else:
            own, found = run_with_the_best(readable_runs(workspace, names), selection), []
    found = [each for each in _with_saves(workspace, found) if each.run != own]
    if own or not found:
        registry.require(own or given, workspace.archive.uri())

    def choose(state: RunState) -> Group:
        try:
            return state.select(selection)
        except CkptflowError as error:  # it is raised again if this run is the one
            return state.history.latest if isinstance(error, TieError) else []

    # The best is looked for among the readable ones. The latest is not: that would be a step back.
    states = readable_runs(workspace, [each.run for each in found]) if selection.best else {}
    found = [each for each in found if each.run in states or not selection.best]
    read = _looks(
        lambda e: states.get(e.run) or load(Run.of(workspace, e.run)), choose, lambda _: record
    )

    def look(folder: Below, sure: bool) -> View:
        view = read(folder, sure and bool(selection.is_default or selection.best))
        is_a_model = selection.is_default and view.group and not view.group[0].can_resume
        return view._replace(group=[]) if is_a_model else view

    known = Tree(name, own, found, {}, look, workspace.settings.commands)
    if own and found and not selection.is_default and look(Below("", own), False).group:
        found = []
    elif selection.best and len(found) > 1:
        runs = restarts_among(
            [candidate(known, e, look(e, False), with_settings=True) for e in found]
        )
        rivals = {run.run: states[run.run] for run in runs} or states
        best = run_with_the_best(rivals, selection)
        own, found = (None, [e for e in found if e.run == best]) if runs else (best, [])
    elif not selection.is_default:
        found = [each for each in found if look(each, False).group] or found
    located = locate(known._replace(own=own, below=found))
    state = look(located.views[0].folder, True).state
    assert state
    return located.folder.path, state


def _at_folder(
    workspace: Workspace, registry: Registry, folder: str
) -> tuple[str | None, list[Below]]:
    """This host's, else those that other hosts had at the same path."""
    for host in (workspace.host, None):
        places = registry.by_place().items()
        owners = {run for at, run in places if at.path == folder and host in (None, at.host)}
        if len(owners) > 1:
            names = ", ".join(sorted(owners))
            raise UsageError(f"Several hosts had a run in {folder}: {names}. Name one of them.")
        if (below := runs_at(registry, folder, host)) or owners:
            return next(iter(owners), None), list({each.run: each for each in below}.values())
    return None, []

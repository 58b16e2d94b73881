"""For `resume` and `restore`: the run that is meant by the folder or the name above it."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from ckptflow.archive.records import MANIFESTS
from ckptflow.archive.registry import Registry
from ckptflow.commands.best_of_sweep import only_run, readable_runs, run_with_the_best
from ckptflow.commands.stopping import stop_at_any_bad
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.formats.common.hints import is_plain_save_name, is_save_holder
from ckptflow.history.selection import Selection
from ckptflow.history.starts import (
    Start,
    has_passed,
    in_order,
    is_a_side_folder,
    judged_together,
    shape_of,
)
from ckptflow.history.unread import may_have_blown_up
from ckptflow.lifecycle.values import with_sure_choice
from ckptflow.log import log
from ckptflow.model.command_lines import name_flag
from ckptflow.runs.loading import load
from ckptflow.runs.matching import archived_runs_meant, runs_in_tree
from ckptflow.runs.naming import name_runs, name_to_go_by
from ckptflow.runs.renames import refuse_a_former_name
from ckptflow.runs.search import RunFolder, say_notes
from ckptflow.runs.starts import (
    Below,
    archived_settings,
    attempts_of_one_run,
    newest_start,
    renamed_away,
    runs_at,
    runs_named,
    settings_of,
)
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import real_location
from ckptflow.text import some

# From a location and a name to the run folder there, and the scans of the runs below it.
Look = Callable[[str, str | None], tuple[RunFolder, Sequence[RunScan]]]
Named = tuple[str, str | None]  # a folder, and its run's name


def start_to_resume(
    workspace: Workspace, location: str, name: str | None, look: Look, *, fresh: bool
) -> tuple[Named, list[Named]] | None:
    """The folder below `location` to resume in, and those of the starts that are passed over.

    None for `location` itself.
    """
    registry, (folder, scans) = workspace.registry(), look(location, name)
    root = folder.scan.root
    say_notes([folder.scan, *scans])
    own_name = folder.name or registry.by_place().get(workspace.place(root))
    known = runs_named(registry, own_name) if own_name else []
    if not folder.name:
        host = workspace.place(root).host
        known += [each for each in runs_at(registry, root, host) if each not in known]
    else:  # the runs in this very folder that were renamed since
        here = dict.fromkeys(runs_at(registry, root, None))
        renamed = (e for e in here if e.run in registry.once_named(f"{folder.name}/{e.path}"))
        known += [each for each in renamed if each.path not in {path for path, _ in known}]
    if folder.name and not (fresh or folder.scan.saves or any(scan.saves for scan in scans)):
        meant = name_to_go_by(workspace, registry, folder) or folder.name
        refuse_a_former_name(workspace, registry, meant, root, [each.run for each in known])
    wanted: list[tuple[str, str | None]] = [*_with_saves(workspace, known)]
    for path in (folder.scan.path_to(scan.root) for scan in scans):
        if not any(path == each for each, _ in wanted):
            wanted.append((path, folder.name and f"{folder.name}/{path}"))
    if not wanted:
        return None

    def state_of(each: RunFolder) -> RunState:
        [run], _ = name_runs(workspace, registry, [each], record=False)
        return load(Run.of(workspace, run, each))

    def sure(state: RunState) -> RunState:
        is_known = state.run.name in registry.runs
        return with_sure_choice(state, lambda now: now.history.latest, record=is_known)

    own = sure(state_of(folder))
    # An earlier release may have taken each save, or each role's folder, for a run.
    grouped = {row.name.partition("/")[0] for row in own.history.versions if row.stored}
    wanted = [each for each in wanted if each[0] not in grouped]
    if not own.history.latest and (
        saves := [e for e in known if e in wanted and _is_a_save(folder.scan, e)]
    ):
        last = max(saves)
        to = f"{root}/{last.path}"
        restore = workspace.settings.commands.hint("restore", last.run, all=True, copy=True, to=to)
        raise UsageError(
            f"{to} is a save that was archived as a run. Bring it back with {restore}."
        )
    if own.history.latest:
        # Alone in the folder, a save that only its siblings showed to be one is a run of its own.
        for path, run in wanted:
            if is_save_holder(posixpath.basename(path)):
                state = sure(state_of(look(f"{root}/{path}", run)[0]))
                if has_passed(Start(path, state.history.versions), own.history.latest[0]):
                    return (f"{root}/{path}", run), []
        _say_what_stays(own, [each for each in wanted if each in known])
        shape = shape_of(own.history.latest[0].name)
        wanted = [each for each in wanted if "*" in shape and shape_of(each[0]) == shape]
        wanted = [each for each in wanted if not is_plain_save_name(each[0])]
    states = {(path, run): state_of(look(f"{root}/{path}", run)[0]) for path, run in wanted}
    regrouped = _regrouped({path: state for (path, _), state in states.items()})
    states = {key: state for key, state in states.items() if key[0] not in regrouped}

    @cache
    def settings(path: str, run: str | None) -> bytes | None:
        found = settings_of(folder.scan.source, root, path)
        is_needed = found is None and len(states) > 1
        return archived_settings(states[path, run].ledger, path) if is_needed else found

    def all_starts() -> list[Start]:
        return [
            Start(path, state.history.versions, settings(path, run), run)
            for (path, run), state in states.items()
        ]

    # From the newest back, until one has a save that needs no earlier one to be judged by.
    # A lone start is read later, under its folder's lock.
    has_choice = len(states) > 1 or own.history.versions
    for start in reversed(in_order(all_starts())) if has_choice else ():
        state = states[start.path, start.run] = sure(states[start.path, start.run])
        group = state.history.latest
        if group and not any(row.values and may_have_blown_up(row.values) for row in group):
            break
    starts = all_starts()
    usable = {key for key, state in states.items() if state.history.latest}
    if own.history.latest:
        since = own.history.latest[0].saved_at or 0
        newer = [s for s in starts if (s.path, s.run) in usable and max(s.times, default=0) > since]
        starts = in_order(newer)[-1:]
    if not starts or (own.history.versions and not usable):
        return None
    chosen = newest_start(root, starts, lambda start: (start.path, start.run) in usable)
    for start in reversed(judged_together(in_order(starts))):
        if (start.path, start.run) == (chosen.path, chosen.run):
            break
        if (state := states[start.path, start.run]).run.settings.on_bad == "stop":
            stop_at_any_bad(state, start.saves, chosen.path)
    ordered = [
        (each.path, each.run) for each in in_order(starts) if not is_a_side_folder(each.path)
    ]
    key = chosen.path, chosen.run
    later = ordered[ordered.index(key) + 1 :] if key in usable and key in ordered else ordered
    bad = {(each.path, each.run) for each in judged_together(in_order(starts)) if each.is_bad}
    later = [each for each in later if each != key and (each in bad or each not in usable)]
    passed = [(f"{root}/{path}", run) for path, run in later]
    passed += [(location, name)] if own.history.versions and not own.history.latest else []
    return (f"{root}/{chosen.path}", chosen.run), passed


def _say_what_stays(own: RunState, others: Sequence[tuple[str, str | None]]) -> None:
    """The trainer may need them, though nothing shows that they are parts of its save."""
    scan = own.run.scan
    places = {run: scan.locate(path) for path, run in others if run}
    absent = {run: path for run, path in places.items() if not kind_at(scan.source, path)}
    if absent and own.history.latest[0].id not in own.here:
        commands = own.run.settings.commands
        hints = some((commands.hint("restore", run, to=path) for run, path in absent.items()), 3)
        log.warning(f"Not restored, as runs of their own: {some(absent)}. To fetch them: {hints}")


def _regrouped(states: Mapping[str, RunState]) -> set[str]:
    """A first save that had no siblings yet was a run, and is now a save of the folder above."""
    return {
        path
        for path in states
        for above, state in states.items()
        if path.startswith(f"{above}/")
        for row in state.history.versions
        if row.archived_at and f"{path}/".startswith(f"{above}/{row.name}/")
    }


def _is_a_save(scan: RunScan, run: Below) -> bool:
    is_absent = kind_at(scan.source, scan.locate(run.path)) is None
    return is_absent and "/" not in run.path and is_plain_save_name(run.path)


def _with_saves(workspace: Workspace, runs: Sequence[Below]) -> list[Below]:
    return [each for each in runs if workspace.ledger(each.run).names(MANIFESTS)]


def run_to_restore(workspace: Workspace, given: str, selection: Selection) -> Below:
    """`given` is a run's name or folder, or the name or folder above a run's starts."""
    registry, name = workspace.require_archive(), given.rstrip("/")
    found = runs_named(registry, name)
    own = next((each for each in (given, name) if each in registry.runs), None)
    tree = runs_in_tree(name, registry.readable)
    if not (own or found or tree) and given:  # an empty string would be the current folder
        own, found = _at_folder(workspace, registry, real_location(posixpath.expanduser(given)))
    # After a rename the tree has other runs than its folders show, and then the names count.
    shown, left = {each.run for each in found}, renamed_away(registry, name, found)
    differs = tree and (not shown.issuperset(tree) or (left and selection.best))
    if not (own or found) or (differs and not (own and _with_saves(workspace, [Below("", own)]))):
        names = sorted({*tree, *shown} - left)
        names = names or archived_runs_meant(given, registry, workspace.archive.uri())
        if selection.best is None:
            return Below("", only_run(given, names))
        return Below("", run_with_the_best(readable_runs(workspace, names), selection))
    versions = load(Run.of(workspace, own)).history.versions if own and found else ()
    if own and (not found or any(row.can_resume for row in versions)):
        newest = next((row for row in versions if row.is_latest and selection.is_default), None)
        for each in found:
            if newest and is_save_holder(posixpath.basename(each.path)):
                rows = load(Run.of(workspace, each.run)).history.versions
                if has_passed(Start(each.path, rows), newest):
                    return each
        return Below("", own)
    states = _readable(workspace, _with_saves(workspace, found), selection)
    regrouped = _regrouped({each.path: state for each, state in states.items()})
    states = {each: state for each, state in states.items() if each.path not in regrouped}
    starts = [
        Start(path, state.history.versions, archived_settings(state.ledger, path), run)
        for (path, run), state in states.items()
    ]
    can_resume = any(state.history.latest for state in states.values())
    if own and not can_resume and (_with_saves(workspace, [Below("", own)]) or not starts):
        return Below("", own)
    if not starts:
        registry.require(given, workspace.archive.uri())

    def has_it(start: Start) -> bool:
        state = states[Below(start.path, start.run or "")]
        with suppress(CkptflowError):
            group = state.select(selection)
            return group[0].can_resume or not selection.is_default
        return False

    if selection.best is not None and len(starts) > 1:
        paths = {each.run: "" for each in states}
        with suppress(UsageError):  # they are separate experiments
            paths = {start.run or "": start.path for start in attempts_of_one_run(name, starts)}
        rivals = {each.run: state for each, state in states.items() if each.run in paths}
        best = run_with_the_best(rivals, selection)
        return Below(paths[best], best)
    if not selection.is_default:
        starts = [start for start in starts if has_it(start)] or starts
    chosen = newest_start(name, starts, has_it)
    return Below(chosen.path, chosen.run or "")


def _readable(
    workspace: Workspace, runs: Sequence[Below], selection: Selection
) -> dict[Below, RunState]:
    """The best is looked for among the others. The latest is not: that would be a step back."""
    if selection.best is None:
        return {each: load(Run.of(workspace, each.run)) for each in runs}
    states = readable_runs(workspace, [each.run for each in runs])
    return {each: states[each.run] for each in runs if each.run in states}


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


def refuse_a_part_of_a_run(workspace: Workspace, registry: Registry, root: str) -> None:
    """An empty `exp/actor` is no new run if the archive has its saves as those of `exp`."""
    parent, name = posixpath.split(root)
    for run in {run for place, run in registry.by_place().items() if place.path == parent}:
        rows = load(Run.of(workspace, run)).history.versions
        if any(row.stored and f"{row.name}/".startswith(f"{name}/") for row in rows):
            resume = workspace.settings.commands.hint("resume", parent, name=name_flag(run))
            raise UsageError(
                f"{root} is archived as a part of the run {run}. Run {resume} instead or, to "
                "start from scratch, give --fresh.",
                way_on="--fresh",
            )

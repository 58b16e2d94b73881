"""Which run a `restore` means: the one that its argument leads to, or the best of a sweep."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from ckptflow.archive.registry import Registry
from ckptflow.errors import CkptflowError, TieError, UsageError, one_error
from ckptflow.log import log
from ckptflow.model.versions import Group, Version
from ckptflow.pipeline.values import read_until_sure
from ckptflow.rules.ranking import rank_by_metric, require_mode, trainers_mode
from ckptflow.rules.selection import Selection, better_but_unfit
from ckptflow.runs.loading import load
from ckptflow.runs.locating import Below, Known, View, candidate, locate, restarts_among
from ckptflow.runs.opening import (
    archived_runs_meant,
    for_each_run,
    renamed_away,
    runs_at,
    runs_in_tree,
    runs_named,
)
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.locations import real_location
from ckptflow.text import count, figure, some


def run_to_restore(
    workspace: Workspace, given: str, selection: Selection, *, record: bool
) -> tuple[RunState, Group, str]:
    """With the save, and its folder below `--to`.

    `given` is a run's name or folder, or one above its folders.
    """
    registry, name = workspace.require_archive(), given.rstrip("/")
    found = runs_named(registry, name)
    own = next((each for each in (given, name) if each in registry.runs), None)
    tree = runs_in_tree(name, registry.readable)
    if not (own or found or tree) and given:  # an empty string would be the current folder
        own, found = _at_folder(workspace, registry, real_location(posixpath.expanduser(given)))
    # After a rename the tree has other runs than its folders show, and then the names count.
    shown, left = {each.run for each in found}, renamed_away(registry, name, found)
    differs = tree and (not shown.issuperset(tree) or (left and selection.best))
    if not (own or found) or (differs and not (own and workspace.has_saves(own))):
        names = sorted({*tree, *shown} - left)
        names = names or archived_runs_meant(given, registry, workspace.archive.uri())
        if selection.best is not None:
            names = [_run_with_the_best(_readable_runs(workspace, names), selection)]
        if len(names) > 1:
            raise UsageError(
                f"{given} matches {len(names)} runs: {some(names)}. Name one of them, or give "
                "--best for the best save of all."
            )
        own, found = names[0], []
    found = [each for each in found if each.run != own and workspace.has_saves(each.run)]
    if own or not found:
        registry.require(own or given, workspace.archive.uri())

    def choose(state: RunState) -> Group:
        try:
            return state.select(selection)
        except CkptflowError as error:  # it is raised again if this run is the one
            return state.history.latest if isinstance(error, TieError) else []

    # The best is looked for among the readable ones. The latest is not: that would be a step back.
    states = _readable_runs(workspace, [each.run for each in found]) if selection.best else {}
    found = [each for each in found if each.run in states or not selection.best]

    @cache
    def look(folder: Below, sure: bool) -> View:
        state = states[folder.run] = states.get(folder.run) or load(Run.of(workspace, folder.run))
        if sure and (selection.is_default or selection.best):
            state = read_until_sure(state, choose, record=record)
        group = choose(state)
        is_a_model = selection.is_default and group and not group[0].can_resume
        return View(folder, state.history, [] if is_a_model else group, state.here, state)

    known = Known(name, own, found, {}, look, workspace.settings.commands)
    if own and found and not selection.is_default and look(Below("", own), False).group:
        found = []
    elif selection.best and len(found) > 1:
        runs = restarts_among(
            [candidate(known, e, look(e, False), with_settings=True) for e in found]
        )
        rivals = {run.run: states[run.run] for run in runs} or states
        best = _run_with_the_best(rivals, selection)
        own, found = (None, [e for e in found if e.run == best]) if runs else (best, [])
    elif not selection.is_default:
        found = [each for each in found if look(each, False).group] or found
    located = locate(known._replace(own=own, below=found))
    state = look(located.views[0].folder, True).state
    assert state
    return state, state.select(selection), located.folder.path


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


def _readable_runs(workspace: Workspace, names: Sequence[str]) -> dict[str, RunState]:
    states, errors = for_each_run(names, lambda name: load(Run.of(workspace, name)))
    if errors and not states:
        raise one_error(errors)
    for error in errors:
        log.warning(f"Passing over a run that cannot be read: {error}")
    return states


def _run_with_the_best(states: Mapping[str, RunState], selection: Selection) -> str:
    assert selection.best is not None
    metric = selection.best
    stored = {name: [v for v in each.history.versions if v.stored] for name, each in states.items()}
    said = {trainers_mode(rows, metric) for rows in stored.values()}
    if not selection.mode and {"min", "max"} <= said:
        raise UsageError(
            f"These runs rank {metric!r} in opposite ways. Give --mode min or --mode max."
        )
    mode = require_mode([row for rows in stored.values() for row in rows], metric, selection.mode)
    if without := [name for name, rows in stored.items() if not rank_by_metric(rows, metric, mode)]:
        log.info(f"No archived save has {metric} in {some(without)}.")

    selection = replace(selection, mode=mode)

    def choose(state: RunState) -> Group:
        return state.select(selection)

    known, bests = dict(states), dict[str, Version]()

    def enter(name: str, *, sure: bool) -> None:
        bests.pop(name, None)
        try:
            if sure:
                known[name] = read_until_sure(known[name], choose, record=False)
            bests[name] = choose(known[name])[0]
        except CkptflowError as error:
            log.warning(f"Passing over {name}: {error}")

    for name in sorted(states.keys() - set(without)):
        enter(name, sure=False)
    # The leader's values may be unread yet. If they turn out bad, another run may lead.
    read = set()
    while ranked := rank_by_metric(list(bests.values()), metric, mode):
        name = next(name for name, row in bests.items() if row is ranked[0])
        if name in read:
            for other in sorted(bests.keys() - {name}):
                _warn_of_better_saves(known[other], selection, ranked[0], f" of {other}")
            log.info(f"The best of {count(len(bests), 'run')} is {ranked[0].name} of {name}.")
            return name
        read.add(name)
        enter(name, sure=True)
    raise CkptflowError(
        f"No good save with a finite {metric} is whole in the archive for {some(states)}."
    )


def explain_best(state: RunState, selection: Selection, chosen: Version) -> None:
    """The direction may come from the metric's name, so it is said."""
    assert selection.best is not None
    _warn_of_better_saves(state, selection, chosen)
    mode = require_mode(state.history.versions, selection.best, selection.mode)
    extreme = "lowest" if mode == "min" else "highest"
    value = figure(chosen.metrics[selection.best])
    log.info(f"Going by the {extreme} {selection.best}: {chosen.name} has {value}.")


def _warn_of_better_saves(
    state: RunState, selection: Selection, chosen: Version, of_run: str = ""
) -> None:
    for why, rows in better_but_unfit(state.history, selection, chosen).items():
        log.warning(f"Passing over {some(row.name for row in rows)}{of_run}: {why}.")

"""When `resume` may let a job start from scratch."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from ckptflow.archive.registry import Registry
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.log import log
from ckptflow.model.command_lines import name_flag, quoted
from ckptflow.model.versions import Place, known_saves
from ckptflow.pipeline.explaining import warn_of_hidden_saves
from ckptflow.rules.selection import newest_model
from ckptflow.rules.typos import likely_meant
from ckptflow.runs.disk_only import nothing_resumable
from ckptflow.runs.loading import load
from ckptflow.runs.search import scan_options
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.unknown import possible_saves
from ckptflow.sources.uris import lies_in
from ckptflow.text import some


def refuse_a_fresh_start(state: RunState, registry: Registry, others: Sequence[str]) -> None:
    """Raises unless folder and archive are plainly without a save, but for `others` below it.

    Unknown files are none: the job gets them as they are.
    """
    scan, workspace = state.run.scan, state.run.workspace
    problems = [problem.message for problem in scan.problems]
    problems += [message for each in state.archive.damage.values() for _, message in each]
    if known_saves(state.history.versions) or problems or scan.pointers:
        error = nothing_resumable(
            scan.root, state.history, state.here, problems, state.run.settings
        )
        ways = "To start from scratch, give --fresh."
        if model := newest_model(state.history, state.here):
            ways = f"To go on from the weights of {model[0].name}, give --weights-only. {ways}"
        raise CkptflowError(f"{error} {ways}", way_on="--weights-only" if model else "--fresh")
    options = scan_options(workspace.settings)
    options = replace(options, exclude=(*options.exclude, *others))
    if unknown := possible_saves(scan.source, scan.root, options, but_files=True):
        raise CkptflowError(
            f"{scan.root} holds no save that ckptflow knows, but this may be one: "
            f"{some((f'{path} ({why})' for path, why in unknown), 4)}. Put it within reach or, "
            "to start from scratch, give --fresh.",
            way_on="--fresh",
        )


def refuse_another_runs_folder(state: RunState, registry: Registry) -> None:
    """For a run of which the archive has nothing."""
    scan, workspace = state.run.scan, state.run.workspace
    _refuse_a_part_of_a_run(workspace, registry, scan.root)
    if runs := _runs_that_may_be_meant(workspace, registry, state.run):
        name = _name_for(scan.root, runs[0], registry)
        # On another host the path may differ. The name of one start would pass over later ones.
        if name.startswith(f"{scan.name}/") and not (state.run.folder and state.run.folder.name):
            name = scan.name
        resume = workspace.settings.commands.hint("resume", scan.root, name=name)
        raise UsageError(
            f"{scan.root} is empty, and the archive has saves of {some(runs)}. Say which run this "
            f"is with --name {quoted(name)}, as in {resume}, or give a new --name to start afresh."
        )


def _name_for(root: str, run: str, registry: Registry) -> str:
    """Of `exp/weights`, which lay below this folder, it is `exp`."""
    below = (place.path.removeprefix(root) for place in registry.runs[run])
    return next((run.removesuffix(path) for path in below if path and run.endswith(path)), run)


def _runs_that_may_be_meant(workspace: Workspace, registry: Registry, run: Run) -> list[str]:
    root, own_name, given = run.scan.root, run.scan.name, run.folder and run.folder.name
    host = workspace.place(root).host

    def fits(name: str, places: Sequence[Place]) -> bool:
        if given:
            was_here = root in {place.path for place in places}
            return name.startswith(f"{given}/") or (name.endswith(f"/{given}") and was_here)
        is_namesake = own_name in (name, name.rpartition("/")[2], registry.wanted.get(name))
        names = (name, *registry.formerly.get(name, ()))
        is_namesake = is_namesake or any(f"{each}/".startswith(f"{own_name}/") for each in names)
        return any(
            lies_in(place.path, root) or (is_namesake and place.host != host) for place in places
        )

    fitting = (name for name, places in registry.readable.items() if fits(name, places))
    return [name for name in fitting if workspace.has_saves(name)]


def announce_fresh_start(state: RunState, registry: Registry) -> None:
    """A first start is normal. It is a warning only if the job may have meant to go on."""
    run = state.run
    warn_of_hidden_saves(state.history, run.scan, state.archive)
    wanted = run.wanted_name or run.name
    near = likely_meant(wanted, set(registry.readable) - {run.name})
    near = list(filter(run.workspace.has_saves, near))
    hint = f" Did you mean {some(near, 3)}?" if near else ""
    if renamed := registry.once_named(wanted):
        hint = f" An earlier run of that name was renamed to {some(renamed)}."
    given_up = known_saves(state.history.versions)
    what = "no resumable saves" if given_up else "no saves"
    say = log.warning if hint or given_up else log.info
    say(f"{what} of {run.name} in {run.workspace.archive.uri()}: starting from scratch.{hint}")


def _refuse_a_part_of_a_run(workspace: Workspace, registry: Registry, root: str) -> None:
    """An empty `exp/actor` is no new run if the archive has its saves as those of `exp`."""
    parent, name = posixpath.split(root)
    for run in {run for place, run in registry.by_place().items() if place.path == parent}:
        rows = load(Run.of(workspace, run)).history.versions
        paths = [row.name for row in rows if row.stored]
        paths += [
            f.path for row in rows if row.stored and row.is_unknown for f in row.checkpoint.files
        ]
        if any(lies_in(path, name) for path in paths):
            resume = workspace.settings.commands.hint("resume", parent, name=name_flag(run))
            raise UsageError(
                f"{root} is archived as a part of the run {run}. Run {resume} instead or, to "
                "start from scratch, give --fresh.",
                way_on="--fresh",
            )

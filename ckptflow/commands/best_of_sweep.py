"""For `restore`: the run of a tree or a pattern that has the best save."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckptflow.errors import CkptflowError, UsageError, one_error
from ckptflow.log import log
from ckptflow.model.versions import Group, Version
from ckptflow.pipeline.values import read_until_sure
from ckptflow.rules.ranking import rank_by_metric, require_mode, trainers_mode
from ckptflow.rules.selection import Selection, better_but_unfit
from ckptflow.runs.loading import load
from ckptflow.runs.opening import for_each_run
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.text import count, figure, some


def readable_runs(workspace: Workspace, names: Sequence[str]) -> dict[str, RunState]:
    states, errors = for_each_run(names, lambda name: load(Run.of(workspace, name)))
    if errors and not states:
        raise one_error(errors)
    for error in errors:
        log.warning(f"Passing over a run that cannot be read: {error}")
    return states


def run_with_the_best(states: Mapping[str, RunState], selection: Selection) -> str:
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
    value = figure(dict(chosen.checkpoint.metrics)[selection.best])
    log.info(f"Going by the {extreme} {selection.best}: {chosen.name} has {value}.")


def _warn_of_better_saves(
    state: RunState, selection: Selection, chosen: Version, of_run: str = ""
) -> None:
    for why, rows in better_but_unfit(state.history, selection, chosen).items():
        log.warning(f"Passing over {some(row.name for row in rows)}{of_run}: {why}.")


def only_run(given: str, names: Sequence[str]) -> str:
    if len(names) > 1:
        raise UsageError(
            f"{given} matches {len(names)} runs: {some(names)}. Name one of them, or give --best "
            "for the best save of all."
        )
    return names[0]

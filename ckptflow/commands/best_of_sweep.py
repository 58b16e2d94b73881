"""For `restore`: the run of a tree or a pattern that has the best save."""

from collections.abc import Mapping, Sequence

from ckptflow.commands.several import for_each_run
from ckptflow.errors import CkptflowError, UsageError, one_error
from ckptflow.history.retention import default_mode, rank_by_metric, require_metric
from ckptflow.history.selection import Selection, select
from ckptflow.lifecycle.values import with_sure_choice
from ckptflow.log import log
from ckptflow.model.versions import Group, Version
from ckptflow.runs.loading import load
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.text import count, some


def readable_runs(workspace: Workspace, names: Sequence[str]) -> dict[str, RunState]:
    states, errors = for_each_run(names, lambda name: load(Run.of(workspace, name)))
    if errors and not states:
        raise one_error(errors)
    for error in errors:
        log.warning(f"Passing over a run that cannot be read: {error}")
    return states


def run_with_the_best(states: Mapping[str, RunState], selection: Selection) -> str:
    assert selection.best is not None
    metric, mode = selection.best, selection.mode or default_mode(selection.best)
    stored = {name: [v for v in each.history.versions if v.stored] for name, each in states.items()}
    require_metric([row for rows in stored.values() for row in rows], metric)
    if without := [name for name, rows in stored.items() if not rank_by_metric(rows, metric, mode)]:
        log.info(f"No archived save has {metric} in {some(without)}.")

    def choose(state: RunState) -> Group:
        return select(state.run.name, state.history, state.archive, selection)

    bests: dict[str, Version] = {}

    def enter(name: str, *, sure: bool) -> None:
        bests.pop(name, None)
        try:
            state = with_sure_choice(states[name], choose, record=False) if sure else states[name]
            bests[name] = choose(state)[0]
        except CkptflowError as error:
            log.warning(f"Passing over {name}: {error}")

    for name in sorted(states.keys() - set(without)):
        enter(name, sure=False)
    # The leader's values may be unread yet. If they turn out bad, another run may lead.
    read = set()
    while ranked := rank_by_metric(list(bests.values()), metric, mode):
        name = next(name for name, row in bests.items() if row is ranked[0])
        if name in read:
            value = dict(ranked[0].save.metrics)[metric]
            among = count(len(bests), "run")
            log.info(f"The best of {among} is {ranked[0].name} of {name}, with {metric} {value:g}.")
            return name
        read.add(name)
        enter(name, sure=True)
    raise CkptflowError(f"No good save with {metric} is whole in the archive for {some(states)}.")


def only_run(given: str, names: Sequence[str]) -> str:
    if len(names) > 1:
        raise UsageError(
            f"{given} matches {len(names)} runs: {some(names)}. Name one of them, or give --best "
            "for the best save of all."
        )
    return names[0]

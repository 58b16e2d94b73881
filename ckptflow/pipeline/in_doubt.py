"""Which saves may take another's place in retention. Those of a sweep may not, nor may guesses."""

import re
from collections.abc import Sequence
from posixpath import basename

from ckptflow.formats import guessed
from ckptflow.model.versions import Version
from ckptflow.rules.experiments import in_doubt
from ckptflow.rules.retention import Decision
from ckptflow.runs.loading import load
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.patterns import compile_pattern

_NUMBER = r"(?i)(?<![a-z])(rank|node|worker|host)([-_]?)\d+(?=/|$)"


def unless_in_doubt(state: RunState, decisions: list[Decision]) -> list[Decision]:
    if all(decision.keep for decision in decisions):
        return decisions
    doubts = in_doubt(state.history)

    def decide(decision: Decision) -> Decision:
        row, keep, _ = decision
        if not keep and (why := kept_as_a_guess(state, row)):
            return Decision(row, True, why)
        if keep or row.id not in doubts or _has_a_pattern(state, row):
            return decision
        why = f"may be an experiment of its own ({doubts[row.id]}); `patterns` says that it is none"
        return Decision(row, True, why)

    return _with_the_last_shared_step(state, list(map(decide, decisions)))


def kept_as_a_guess(state: RunState, row: Version) -> str | None:
    if row.checkpoint.format != guessed.NAME or _has_a_pattern(state, row):
        return None
    return "only its name suggests that it is a save; `patterns` says that it is one"


def _has_a_pattern(state: RunState, row: Version) -> bool:
    patterns = map(compile_pattern, state.run.settings.patterns)
    return any(pattern.parse(basename(row.name)) for pattern in patterns)


def _with_the_last_shared_step(state: RunState, decisions: list[Decision]) -> list[Decision]:
    """Ranks that each save a whole checkpoint into a folder of their own look like separate runs.

    If one of them stops saving, no later step can stand for the last one that all have.
    """
    name, workspace = state.run.name, state.run.workspace
    if (family := _family(name)) == name:
        return decisions
    if family not in workspace.shared_steps:  # once, so that all of them keep the same step
        names = [other for other in workspace.registry().readable if _family(other) == family]
        workspace.shared_steps[family] = _last_shared_step(state, names)
    step, rows = workspace.shared_steps[family], state.history.versions
    accepted = (v.step or 0 for v in rows if v.is_accepted)
    if step is None or max(accepted, default=0) > step:
        return decisions
    reason = f"the last step that all of {family} have, until you accept a later save"
    return [
        Decision(row, True, reason) if row.step == step and not keep else Decision(row, keep, why)
        for row, keep, why in decisions
    ]


def _family(name: str) -> str:
    return re.sub(_NUMBER, r"\1\2*", name)


def _last_shared_step(state: RunState, names: Sequence[str]) -> int | None:
    histories = (load(Run.of(state.run.workspace, name)).history for name in names)
    steps = [{v.step for v in h.versions if v.restorable and not v.is_bad} for h in histories]
    shared = set.intersection(*steps) if len(steps) > 1 else set()
    return max((step for step in shared if step is not None), default=None)

"""Which saves may take another's place in retention. Those of a sweep may not."""

from posixpath import basename

from ckptflow.history.doubts import in_doubt
from ckptflow.history.retention import Decision
from ckptflow.lifecycle.rank_folders import with_the_last_shared_step
from ckptflow.runs.state import RunState
from ckptflow.scan.patterns import compile_pattern


def unless_in_doubt(state: RunState, decisions: list[Decision]) -> list[Decision]:
    if all(decision.keep for decision in decisions):
        return decisions
    doubts = in_doubt(state.history)
    patterns = [compile_pattern(text) for text in state.run.settings.patterns]

    def decide(decision: Decision) -> Decision:
        row, keep, _ = decision
        if keep or row.id not in doubts or any(p.parse(basename(row.name)) for p in patterns):
            return decision
        why = f"may be an experiment of its own ({doubts[row.id]}); `patterns` says that it is none"
        return Decision(row, True, why)

    return with_the_last_shared_step(state, list(map(decide, decisions)))

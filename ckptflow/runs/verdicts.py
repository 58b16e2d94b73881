"""Which series the suite has yet to judge, and how its verdicts join a history."""

from collections.abc import Mapping
from dataclasses import replace

from ckptflow.archive.acks import with_acks
from ckptflow.history.findings import reconcile
from ckptflow.model.findings import SEVERITIES, Finding
from ckptflow.runs.fingerprints import series_digests
from ckptflow.runs.state import RunState, Verdict


def validated_digests(state: RunState) -> dict[str, str]:
    own = {name: each.digest if each.by_suite else "" for name, each in state.verdicts.items()}
    return state.last_pass.validated | own


def unvalidated_series(state: RunState) -> dict[str, str]:
    """Their digests, by name."""
    done, current = validated_digests(state), series_digests(state.history, state.run.settings)
    changed = {name for name, digest in current.items() if done.get(name) != digest}
    # Ranks share their findings, so they are judged together.
    ranked = {v.save.series for v in state.history.versions if v.save.rank is not None}
    changed |= ranked & current.keys() if changed & ranked else set()
    return {name: current[name] for name in changed}


def with_verdicts(state: RunState, verdicts: Mapping[str, Verdict]) -> RunState:
    """They resolve findings only of series that have not moved since they were judged."""
    if not verdicts:
        return state
    run, current = state.run, series_digests(state.history, state.run.settings)
    intact = {name for name, verdict in verdicts.items() if current.get(name) == verdict.digest}
    raised = [finding for verdict in verdicts.values() for finding in verdict.findings]
    if len(intact) < len(verdicts):
        present = {row.id for row in state.history.versions} | {None}
        raised = [finding for finding in raised if finding.version in present]
    by_suite = all(verdict.by_suite for verdict in verdicts.values())

    def rejudged(finding: Finding) -> bool:
        if finding.origin != "suite" or not (by_suite or finding.kind in SEVERITIES):
            return False
        return finding.series is None or finding.series in intact

    history = reconcile(state.history, raised, rejudged, run.settings, run.workspace.now())
    return replace(state, history=with_acks(history, state.ledger), verdicts=verdicts)

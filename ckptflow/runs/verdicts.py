"""Which series the suite has yet to judge, and how its verdicts join a history."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace

from ckptflow.archive.acks import with_acks
from ckptflow.archive.layout import short_hash
from ckptflow.model.findings import SEVERITIES, Finding
from ckptflow.model.history import History
from ckptflow.model.versions import Version, by_series
from ckptflow.rules.findings import reconcile
from ckptflow.runs.state import RunState, Verdict
from ckptflow.settings import Settings
from ckptflow.sources.locations import LOCAL

# Raise it when checks or expectations change, so that unchanged runs are judged again.
RULES_REVISION = 3


def validated_digests(state: RunState) -> dict[str, str]:
    own = {name: each.digest if each.by_suite else "" for name, each in state.verdicts.items()}
    return state.last_pass.validated | own


def unvalidated_series(state: RunState) -> dict[str, str]:
    """Their digests, by name."""
    done, current = validated_digests(state), series_digests(state.history, state.run.settings)
    changed = {name for name, digest in current.items() if done.get(name) != digest}
    # Ranks share their findings, so they are judged together.
    ranked = {v.series for v in state.history.versions if v.rank is not None}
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


def rules_digest(settings: Settings) -> str:
    return short_hash(
        RULES_REVISION,
        settings.thresholds.given(),
        sorted(settings.severities.items()),
        settings.settle,
        settings.reads_values,
        settings.policy_metrics,
        settings.data_docs,
        [(name, _definition(name)) for name in settings.expectations],
    )


def _definition(name: str) -> bytes | None:
    """The text of a user's suite or module. One that is absent fails when it is loaded."""
    try:
        if not name.endswith((".json", ".py")):
            spec = importlib.util.find_spec(name)
            name = spec.origin or "" if spec else ""
        with LOCAL.open(LOCAL.resolve(name)) as file:
            return file.read()
    except (OSError, ImportError, ValueError):
        return None


def series_digests(history: History, settings: Settings) -> dict[str, str]:
    """What each series looks like to the expectations."""
    rules = rules_digest(settings)
    return {
        name: short_hash(rules, "".join([_as_judged(v, settings) for v in rows]))
        for name, series in by_series(history.versions).items()
        if (rows := [row for row in series if row.status != "writing"])
    }


def _as_judged(row: Version, settings: Settings) -> str:
    """The default suite does not care for good values, so an upload needs no second batch."""
    found = row.diagnosis
    health = found if found.finding or found.given_up or settings.expectations else ""
    return f"{row.id}{row.status}{row.time_source}{health}"

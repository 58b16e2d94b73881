"""Digests of a pass's inputs, by which the next pass knows what it can skip."""

import importlib.util

from ckptflow.archive.layout import short_hash
from ckptflow.model.history import History
from ckptflow.model.versions import Version, by_series
from ckptflow.scan.result import RunScan
from ckptflow.settings import Settings
from ckptflow.sources.base import status_at
from ckptflow.sources.local import access_at
from ckptflow.sources.locations import LOCAL
from ckptflow.workdir.names import ROLLBACK_FILE

# Raise it when checks or expectations change, so that unchanged runs are judged again.
RULES_REVISION = 3


def scan_digest(scan: RunScan) -> str:
    saves = [
        (save.name, save.problems, [tuple(file) for file in save.files])
        for save in scan.saves
        if not save.listed  # these follow from the state files
    ]
    rolled_back = status_at(scan.source, scan.locate(ROLLBACK_FILE))
    links = sorted(scan.links.items()), scan.linked
    found = saves, scan.state_files, links, scan.problems, rolled_back, *scan.aside
    return short_hash(scan.origin, access_at(scan.source, scan.root)(scan.root), *found)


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


def policies_digest(settings: Settings) -> str:
    return short_hash(settings.prune, settings.expire, settings.slim)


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

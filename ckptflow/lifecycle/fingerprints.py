"""Digests of a pass's inputs, by which the next pass knows what it can skip."""

import importlib.util
import os
from pathlib import Path

from ckptflow.archive.layout import short_hash
from ckptflow.lifecycle.identify import ROLLBACK_FILE
from ckptflow.model.saves import RunScan
from ckptflow.settings import Settings

# Raise it when checks or expectations change, so that unchanged runs are judged again.
_RULES_REVISION = 1


def scan_digest(scan: RunScan) -> str:
    saves = [
        (save.name, save.problems, [tuple(file) for file in save.files])
        for save in scan.saves
        if not save.listed  # these follow from the state files
    ]
    rollback = scan.root / ROLLBACK_FILE
    rolled_back = os.path.exists(rollback) and rollback.stat().st_ctime_ns
    links = scan.links, scan.linked
    return short_hash(scan.origin, saves, scan.state_files, links, scan.problems, rolled_back)


def rules_digest(settings: Settings) -> str:
    return short_hash(
        _RULES_REVISION,
        settings.thresholds.given(),
        sorted(settings.severities.items()),
        settings.settle,
        settings.data_docs,
        [(name, _definition(name)) for name in settings.expectations],
    )


def _definition(name: str) -> bytes | None:
    """The text of a user's suite or module. One that is absent fails when it is loaded."""
    try:
        if not name.endswith((".json", ".py")):
            spec = importlib.util.find_spec(name)
            name = spec.origin or "" if spec else ""
        return Path(name).read_bytes()
    except (OSError, ImportError, ValueError):
        return None

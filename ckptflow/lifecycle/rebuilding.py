"""Recreates the list of runs and the catalog from the archive's manifests."""

import json
from dataclasses import replace

from ckptflow.archive.layout import META, run_prefix
from ckptflow.lifecycle.marking import take_off_disk
from ckptflow.lifecycle.opening import open_run
from ckptflow.lifecycle.parse import Pass
from ckptflow.lifecycle.workspace import Workspace, log
from ckptflow.model.history import Place
from ckptflow.stores.base import Store


def reload_archive(workspace: Workspace) -> Pass:
    """Every run in the archive, loaded for validating and cataloging. Readable rows are kept."""
    stored = _stored_runs(workspace.archive)
    if not workspace.exists and not stored:
        workspace.require_archive()
    with workspace.editing_registry(salvage=True) as registry:
        taken = registry.by_place()
        for name, place in stored.items():
            if name not in registry.runs:
                registry.runs[name] = [] if place in taken else [place]
    work = Pass(workspace)
    for name in sorted(registry.runs):
        run = open_run(workspace, registry, name)
        work.runs.append(run)
        with run.guarded(), run.locked() as lock:
            if run.found is None and workspace.catalog.get(run.files.key("checkpoints")) is None:
                take_off_disk(run)
            run.files.damage = None
            run.note = replace(run.note, validated={})
            run.write_catalog(lock)
    return work


def _stored_runs(store: Store) -> dict[str, Place]:
    records: dict[str, list[str]] = {}
    for key in store.list("runs/"):
        prefix, _, rest = key.partition(f"/{META}/")
        if rest.startswith(("manifests/", "expired/")) and "/_data/" not in prefix:
            records.setdefault(f"{prefix}/", []).append(key)
    runs = {}
    for prefix, keys in records.items():
        for key in keys:
            try:
                record = json.loads(store.get(key) or b"")
                if run_prefix(record["run"]) == prefix:
                    runs[record["run"]] = Place(record["host"], record["run_path"])
                    break
            except (ValueError, KeyError, TypeError, AttributeError):
                continue
        else:
            log.warning(f"No manifest under {store.uri(prefix)} can be read")
    return runs

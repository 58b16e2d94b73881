"""The list of runs, told from their manifests alone."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckptflow.archive.codec import decode_or_none
from ckptflow.archive.layout import META, run_prefix
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import ManifestRecord
from ckptflow.archive.registry import Registry
from ckptflow.archive.view import read_reports
from ckptflow.model.versions import Place
from ckptflow.stores.base import Store
from ckptflow.stores.parallel import in_parallel


def completed(registry: Registry, store: Store) -> Registry:
    """With the runs that it lacks, and their folders as far as no other run has them."""
    for run, keys in _runs(store):
        if run in registry.runs:
            continue
        records = in_parallel(partial(_origin, store), keys)
        reports = sorted(read_reports(Ledger(store, run)), key=lambda report: report.seen)
        places = [place for _, _, place in sorted(filter(None, records), key=lambda each: each[:2])]
        places += [report.place for report in reports]
        taken = registry.by_place()
        own = [place for place in dict.fromkeys(reversed(places)) if place not in taken]
        registry = replace(registry, runs={**registry.runs, run: tuple(reversed(own))})
        registry = registry.with_directories(
            (run, report.place, report.folder_id) for report in reports if report.folder_id
        )
    return registry


def _origin(store: Store, key: str) -> tuple[int, float, Place] | None:
    if (record := decode_or_none(store.get(key), ManifestRecord)) is None:
        return None
    return record.arrival, record.archived_at, Place(record.host, record.run_path)


def _runs(store: Store) -> Iterator[tuple[str, list[str]]]:
    """Each run, with the keys of its manifests."""
    records: dict[str, list[str]] = {}
    for key in store.list("runs/"):
        prefix, _, rest = key.partition(f"/{META}/")
        if rest.startswith(("manifests/", "expired/")) and "/_data/" not in prefix:
            records.setdefault(f"{prefix}/", []).append(key)
    for prefix, keys in records.items():
        named = (decode_or_none(store.get(key), ManifestRecord) for key in keys)
        run = next((each.run for each in named if each and run_prefix(each.run) == prefix), None)
        # A name that is safe in a key is its own prefix.
        yield run or prefix.removeprefix("runs/").rstrip("/"), keys

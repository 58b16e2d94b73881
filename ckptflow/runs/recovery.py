"""The list of runs, told from their manifests alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ckptflow.archive.codec import decode_or_none
from ckptflow.archive.layout import META, Home, run_prefix, short_hash
from ckptflow.archive.records import ManifestRecord
from ckptflow.archive.registry import NAMES, Registry
from ckptflow.archive.view import read_reports
from ckptflow.catalog.old_formats import LedgerOfAnyFormat
from ckptflow.errors import DamagedObjectError
from ckptflow.model.versions import Place
from ckptflow.stores.base import Store
from ckptflow.stores.parallel import in_parallel


def completed(registry: Registry, store: Store) -> Registry:
    """With the runs that it lacks, and their folders as far as no other run has them."""
    listed, recovered = {run_prefix(registry.home_of(run)) for run in registry.runs}, []
    for home, keys in _runs(store):
        if run_prefix(home) in listed or home in registry.homes.values():
            continue
        ledger, named = LedgerOfAnyFormat(store, home, home), None
        with suppress(DamagedObjectError):
            named = ledger.newest(NAMES)
        run = named.name if named else home
        if run in registry.runs:  # a rename was killed, and another run took the name
            run = f"{run}-{short_hash(home, size=3)}"
        if run != home:
            registry = replace(registry, homes={**registry.homes, run: home})
        if named and named.formerly:
            registry = replace(registry, formerly={**registry.formerly, run: named.formerly})
            recovered.append(run)
        records = in_parallel(partial(_origin, store), keys)
        reports = sorted(read_reports(ledger), key=lambda report: report.seen)
        places = [place for _, _, place in sorted(filter(None, records), key=lambda each: each[:2])]
        places += [report.place for report in reports]
        taken = registry.by_place()
        own = [place for place in dict.fromkeys(reversed(places)) if place not in taken]
        registry = replace(registry, runs={**registry.runs, run: tuple(reversed(own))})
        registry = registry.with_directories(
            (run, report.place, report.folder_id) for report in reports if report.folder_id
        )
    # A rename may have been killed before it had moved the catalog.
    moves = {registry.formerly[run][-1]: run for run in recovered}
    unsure = {run: old for old, run in moves.items() if old not in registry.runs}
    return replace(registry, cataloged_as={**registry.cataloged_as, **unsure})


def _origin(store: Store, key: str) -> tuple[int, float, Place] | None:
    if (record := decode_or_none(store.get(key), ManifestRecord)) is None:
        return None
    return record.arrival, record.archived_at, Place(record.host, record.run_path)


def _runs(store: Store) -> Iterator[tuple[Home, list[str]]]:
    """The home of each run with manifests or a record of its name, and the manifests' keys."""
    records: dict[str, list[str]] = {}
    for key in store.list("runs/"):
        prefix, _, rest = key.partition(f"/{META}/")
        if "/_" in prefix:  # a file of a run
            continue
        if rest.startswith(("manifests/", "expired/")):
            records.setdefault(f"{prefix}/", []).append(key)
        elif rest.startswith(f"{NAMES.folder}/"):
            records.setdefault(f"{prefix}/", [])
    for prefix, keys in records.items():
        named = (decode_or_none(store.get(key), ManifestRecord) for key in keys)
        homes = (Home(each.run) for each in named if each)
        home = next((each for each in homes if run_prefix(each) == prefix), None)
        # A name that is safe in a key is its own prefix.
        yield home or Home(prefix.removeprefix("runs/").rstrip("/")), keys

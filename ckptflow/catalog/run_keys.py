"""All that a catalog holds of one run."""

from dataclasses import replace

from ckptflow.archive.layout import run_token, short_hash
from ckptflow.catalog.failures import FailureNotes
from ckptflow.catalog.last_pass import read_last_pass, write_last_pass
from ckptflow.catalog.run_tables import RunTables
from ckptflow.catalog.told_notes import read_told, write_told
from ckptflow.catalog.views import TABLES
from ckptflow.model.access import OPEN
from ckptflow.stores.base import Store

_RECEIVERS = ("announced", "posted", "hook", "event")  # each keeps a note of what it was told


def _notes(run: str) -> list[str]:
    return [f"_passes/{receiver}/{run_token(run)}.json" for receiver in _RECEIVERS]


def keys_of_run(run: str) -> list[str]:
    tables = [f"{table}/{run_token(run)}.parquet" for table in TABLES]
    return [*tables, f"_passes/{run_token(run)}.json", *_notes(run)]


def remove_run(catalog: Store, run: str) -> None:
    """`checkpoints` goes first: without it, readers miss none of the other files."""
    first, *others = map(RunTables(catalog, run).key, TABLES)
    catalog.delete([first])
    notes = [key for key in catalog.list("_passes/") if key.endswith(f"/{run_token(run)}.json")]
    catalog.delete([*others, *notes])
    FailureNotes(catalog).remove(run)
    for receiver in _RECEIVERS:
        if (stamps := read_told(catalog, receiver)).pop(short_hash(run), None):
            write_told(catalog, receiver, stamps)


def move_run(catalog: Store, old: str, new: str) -> None:
    """It may be repeated. Damaged tables are left for the next pass to fill from the archive."""
    for source, target in zip(_notes(old), _notes(new), strict=True):
        if (data := catalog.get(source)) is not None:
            catalog.put(target, data, catalog.access(source))
    if failure := FailureNotes(catalog).read(old):
        FailureNotes(catalog).write(replace(failure, run=new))
    tables = RunTables(catalog, old)
    if catalog.head(tables.key("checkpoints")):
        note = replace(read_last_pass(catalog, old), inputs=None, judged=None)
        note = replace(note, access=catalog.access(tables.key("checkpoints")) or note.access)
        RunTables(catalog, new).write(tables.read()[0], note.access or OPEN)
        write_last_pass(catalog, new, note)
    remove_run(catalog, old)

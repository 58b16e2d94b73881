"""All that a catalog holds of one run."""

from dataclasses import replace
from typing import get_args

from ckptflow.archive.layout import run_token, short_hash
from ckptflow.catalog.failures import FailureNotes
from ckptflow.catalog.last_pass import read_last_pass, write_last_pass
from ckptflow.catalog.run_tables import RunTables
from ckptflow.catalog.told_notes import Receiver, note_key, read_stamps, write_stamps
from ckptflow.catalog.views import TABLES
from ckptflow.model.access import OPEN
from ckptflow.stores.base import Store


def _notes(run: str) -> list[str]:
    return [note_key(receiver, run) for receiver in get_args(Receiver)]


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
    for receiver in get_args(Receiver):
        if (stamps := read_stamps(catalog, receiver)).pop(short_hash(run), None):
            write_stamps(catalog, receiver, stamps)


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
        RunTables(catalog, new).copy_starts(tables, note.access or OPEN)
        write_last_pass(catalog, new, note)
    remove_run(catalog, old)

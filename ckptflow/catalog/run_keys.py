"""All that a catalog holds of one run."""

from contextlib import suppress
from dataclasses import replace
from typing import get_args

from ckptflow.archive.layout import run_token, short_hash
from ckptflow.catalog.failures import FailureNotes
from ckptflow.catalog.last_pass import note_key, read_last_pass, write_last_pass
from ckptflow.catalog.run_tables import RunTables, keys_in, table_key
from ckptflow.catalog.told_notes import Receiver, read_stamps, write_stamps
from ckptflow.catalog.views import TABLES
from ckptflow.errors import AccessDeniedError
from ckptflow.model.access import OPEN
from ckptflow.stores.base import Store


def keys_of_run(catalog: Store, run: str) -> list[str]:
    """For setting their permissions, which a bucket does not have."""
    keys = [table_key(table, run) for table in TABLES]
    with suppress(AccessDeniedError):
        if catalog.permissions.access(table_key("tensors", run)) is not None:
            keys += keys_in(catalog, "tensors", run)[1:]
    return [*keys, *(note_key(run, kind) for kind in ("", *get_args(Receiver)))]


def remove_run(catalog: Store, run: str) -> None:
    """`checkpoints` goes first: without it, readers miss none of the other files."""
    first, *others = (table_key(table, run) for table in TABLES)
    catalog.delete([first])
    notes = [key for key in catalog.list("_passes/") if key.endswith(f"/{run_token(run)}.json")]
    for key in reversed(keys_in(catalog, "tensors", run)[1:]):  # each is found by those before it
        catalog.delete([key])
    catalog.delete([*others, *notes])
    FailureNotes(catalog).remove(run)
    for receiver in get_args(Receiver):
        if (stamps := read_stamps(catalog, receiver)).pop(short_hash(run), None):
            write_stamps(catalog, receiver, stamps)


def move_run(catalog: Store, old: str, new: str) -> None:
    """It may be repeated. Damaged tables are left for the next pass to fill from the archive."""
    for receiver in get_args(Receiver):
        if (data := catalog.get(source := note_key(old, receiver))) is not None:
            catalog.put(note_key(new, receiver), data, catalog.permissions.access(source))
    for failure in FailureNotes(catalog).read_all(old):
        FailureNotes(catalog).write(replace(failure, run=new))
    tables = RunTables(catalog, old)
    if catalog.head(tables.key("checkpoints")):
        note = replace(read_last_pass(catalog, old), inputs=None, judged=None)
        note = replace(
            note, access=catalog.permissions.access(tables.key("checkpoints")) or note.access
        )
        RunTables(catalog, new).write(tables.read()[0], note.access or OPEN)
        RunTables(catalog, new).copy_starts(tables, note.access or OPEN)
        write_last_pass(catalog, new, note)
    remove_run(catalog, old)

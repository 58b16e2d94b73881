"""Reads the values of saves that no upload has read: on the disk, else in the archive."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import VALUES, ValuesRecord
from ckptflow.errors import StoreError
from ckptflow.log import log
from ckptflow.model.health import LateValues, stamp_of
from ckptflow.model.values import Values
from ckptflow.model.versions import Version
from ckptflow.rules.unread import relied_on_by_retention, until_sure
from ckptflow.runs.loading import merged_again
from ckptflow.runs.state import RunState
from ckptflow.settings import Policy
from ckptflow.sources.base import FileSource
from ckptflow.text import human_size
from ckptflow.transfer.decompressing import StoredFiles
from ckptflow.values.reading import read_values

_WORTH_A_WORD = 100e6  # bytes


def with_values_of(state: RunState, rows: Sequence[Version], *, record: bool) -> RunState:
    """With `record`, the archive is told too, if it can be written."""
    run, ledger, here = state.run, state.ledger, state.here
    if not (rows and run.settings.reads_values):
        return state
    was_current = state.ledger_digest == ledger.digest
    for row in rows:
        if (row.size or 0) > _WORTH_A_WORD:
            log.info(f"Reading the values of {row.name} ({human_size(row.size or 0)}).")
        if row.id in here and not run.node:
            values = read_values(state.source_of(row), run.scan.root, row.checkpoint)
        else:
            values = _read_in_archive(ledger, row)
        late = LateValues(values, None if row.has_manifest else stamp_of(row.checkpoint))
        run.workspace.values_read.setdefault(run.name, {})[row.id] = late
        if values.retry:
            log.warning(f"The values of {row.name} could not be read: {values.unread}")
        elif record:
            with suppress(StoreError):
                ledger.write(VALUES, row.id, ValuesRecord(*late))
    return merged_again(replace(state, ledger_digest=ledger.digest) if was_current else state)


def _read_in_archive(ledger: Ledger, row: Version) -> Values:
    try:
        files = {file.path: stored for file, stored in ledger.manifest(row.id).files}
    except StoreError as error:
        return Values(unread=str(error), retry=True)
    return read_values(cast(FileSource, StoredFiles(ledger.store, files)), "", row.checkpoint)


def read_until_sure(
    state: RunState, relied_on: Callable[[RunState], Sequence[Version]], *, record: bool
) -> RunState:
    here, is_wanted = state.here, state.run.settings.reads_values
    is_wanted &= not (state.run.node and state.run.node.number)  # the first host reads for all
    return until_sure(
        state,
        lambda now: (now.history, relied_on(now) if is_wanted else ()),
        lambda row: row.id in here or row.restorable,
        partial(with_values_of, record=record),
    )


def ready_for_retention(state: RunState, *policies: Policy | None, record: bool) -> RunState:
    """Nothing is deleted in favour of a save that nobody has looked into."""
    here = state.here
    places = (lambda row: row.id in here, lambda row: row.restorable)
    return read_until_sure(
        state, lambda now: relied_on_by_retention(now.history, policies, places), record=record
    )

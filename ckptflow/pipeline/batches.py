"""Hands saves to the transfer, each with the files that the store can copy instead."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import MANIFESTS
from ckptflow.errors import CkptflowError, ColdObjectError
from ckptflow.model.access import Access
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry
from ckptflow.model.versions import Version, newest
from ckptflow.pipeline.backlog import Outgoing
from ckptflow.pipeline.commit import Committer, manifest_to_repair
from ckptflow.runs.privacy import access_of_the_lost
from ckptflow.runs.state import Run, RunState
from ckptflow.sources.base import FileSource
from ckptflow.sources.local import access_at
from ckptflow.transfer.objects import Packing, Shelf, StoredObject, Upload
from ckptflow.transfer.upload import upload
from ckptflow.values.headers import Headers
from ckptflow.values.reading import Reading, begin_reading

_AccessOf = Callable[[str], Access]


def transfer(
    saves: Sequence[Outgoing],
    committer: Committer,
    fail: Callable[[Version, CkptflowError], None],
    interrupted: set[str],
    shelf: Shelf | None,
) -> None:
    """With a `shelf`, they are compressed."""
    run, total = committer.state.run, sum(save.row.size or 0 for save in saves)
    store, options = run.workspace.archive, run.workspace.transfer
    with run.workspace.meter(f"archive {run.name}", total) as progress:
        for some in _in_rounds(saves):
            state, relatives = committer.state, _Relatives(committer.state)
            readings = [_reading_of(run, save) for save in some]
            access = _look_at_access(state, run.scan.source)  # one look at the folders above
            batches = [
                _batch(state, save, relatives, save.row.id in interrupted, reading, shelf, access)
                for save, reading in zip(some, readings, strict=True)
            ]
            with closing(upload(store, batches, options, progress, committer.tick)) as ends:
                for index, result in ends:
                    row, _, release = some[index]
                    if isinstance(result, CkptflowError):
                        fail(row, result)
                    else:
                        committer.add(_with_values(row, readings[index]), result)
                    readings[index], batches[index] = None, []
                    release()
            committer.finish()


def _in_rounds(saves: Sequence[Outgoing]) -> list[list[Outgoing]]:
    """Likely copies of other saves wait for those, so that the store can copy them."""
    first: list[Outgoing] = []
    second: list[Outgoing] = []
    shapes = set()
    for save in saves:
        row = save.row
        is_copy = row.name == FINAL_MODEL or (row.step is not None and _shape(row) in shapes)
        (second if is_copy else first).append(save)
        shapes.add(_shape(row))
    return [each for each in (first, second) if each]


def _shape(row: Version) -> tuple[object, ...]:
    return row.step, row.rank, *(file.size for file in row.checkpoint.files)


class _Relatives:
    """Finds archived versions that are likely to share files with a new one."""

    def __init__(self, state: RunState) -> None:
        self._ledger = ledger = state.ledger
        stored = [
            v for v in state.history.versions if ledger.has(MANIFESTS, v.id) and not v.damaged
        ]
        self._by_name = {row.name: row for row in stored}
        self._by_shape = {_shape(row): row for row in stored if row.step is not None}
        numbered = [row for row in stored if row.name != FINAL_MODEL]
        self._last = [v for v in numbered if v.is_latest] or [*filter(None, [newest(numbered)])]

    def of(self, row: Version) -> list[Manifest]:
        rows = [self._by_name.get(row.name), self._by_shape.get(_shape(row))]
        if row.name == FINAL_MODEL:
            rows += [*self._last, *(self._by_name.get(v.checkpoint.best or "") for v in self._last)]
        manifests = []
        for version_id in dict.fromkeys(v.id for v in rows if v):
            with suppress(ColdObjectError):  # it would only have spared some sending
                manifests.append(self._ledger.try_manifest(version_id))
        return [manifest for manifest in manifests if isinstance(manifest, Manifest)]


def _reading_of(run: Run, save: Outgoing) -> Reading | None:
    is_wanted = run.settings.reads_values
    return begin_reading(save.source, run.scan.root, save.row.checkpoint) if is_wanted else None


def _with_values(row: Version, reading: Reading | None) -> Version:
    return row._replace(values=reading.result()) if reading else row


def _batch(
    state: RunState,
    save: Outgoing,
    relatives: _Relatives,
    resume: bool,
    reading: Reading | None,
    shelf: Shelf | None,
    access_in_folder: _AccessOf,
) -> list[Upload]:
    ledger, (row, source, _) = state.ledger, save
    expected, files = manifest_to_repair(ledger, row), row.checkpoint.files
    twins: dict[tuple[str, int | None], list[StoredObject]] = {}
    for manifest in [] if expected else relatives.of(row):
        for file, stored in manifest.files:
            twins.setdefault(_name_and_size(manifest.version, file), []).append(stored)
    pieces = ledger.pieces_of(row.id)
    access_of = access_in_folder if source is state.run.scan.source else None
    of_file = upload_of(state, source, row.checkpoint, pieces, reading, shelf, access_of)
    return [
        replace(
            of_file(file, key),
            twins=tuple(twins.get(_name_and_size(row, file), ())),
            expect=expected.objects[index] if expected else None,
            resume=resume,
        )
        for index, (file, key) in enumerate(zip(files, ledger.data_keys(row, files), strict=True))
    ]


def upload_of(
    state: RunState,
    source: FileSource,
    save: Checkpoint,
    pieces: str,
    reading: Reading | None,
    shelf: Shelf | None,
    access_of: _AccessOf | None = None,
) -> Callable[[FileEntry, str], Upload]:
    """Gives the upload of one of the save's files to a key."""
    scan = state.run.scan
    headers = Headers(source, scan.root, save)
    access_of = access_of or _look_at_access(state, source)
    return lambda file, key: Upload(
        source,
        scan.locate(file.path),
        file,
        key,
        tap=reading.tap(file.path) if reading else None,
        packing=Packing(pieces, partial(headers.boundaries, file), shelf) if shelf else None,
        access=access_of(scan.locate(file.path)),
    )


def _look_at_access(state: RunState, source: FileSource) -> _AccessOf:
    return access_at(source, state.run.scan.root, access_of_the_lost(state))


def _name_and_size(row: Version, file: FileEntry) -> tuple[str, int | None]:
    return row.path_within(file), file.size

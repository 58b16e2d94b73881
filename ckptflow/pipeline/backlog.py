"""What a run has yet to upload, in which order, and which files the store can copy instead."""

from contextlib import suppress
from functools import partial

from ckptflow.archive.layout import data_prefix
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import MANIFESTS
from ckptflow.errors import ColdObjectError, DamagedObjectError
from ckptflow.model.checkpoints import FINAL_MODEL, FileEntry
from ckptflow.model.versions import Version, newest
from ckptflow.pipeline.pieces import packing_of
from ckptflow.pipeline.results import RunResult
from ckptflow.rules.unsafe import unsafe_saves
from ckptflow.runs.privacy import access_of_the_lost
from ckptflow.runs.state import Run, RunState
from ckptflow.sources.base import FileSource
from ckptflow.sources.held import HeldFiles
from ckptflow.sources.local import access_at
from ckptflow.sources.locations import LOCAL
from ckptflow.transfer.objects import Shelf, StoredObject, Upload
from ckptflow.values.headers import Headers
from ckptflow.values.reading import Reading, begin_reading


def backlog_of(state: RunState) -> list[Version]:
    """The newest resumable save first, then those that the trainer will rotate away soonest."""
    here = () if state.run.in_place else state.here
    rows = [
        row
        for row in state.history.versions
        if row.status == "complete" and not row.restorable and row.id in here
    ]
    last = newest(row for row in rows if row.can_resume)
    return sorted(
        rows,
        key=lambda row: (
            not row.is_latest,
            row is not last,
            row.name == FINAL_MODEL,
            row.sequence,
        ),
    )


def backlog_size(result: RunResult) -> int:
    return sum(row.size or 0 for row in backlog_of(result.state)) if result.state else 0


def urgent_saves(state: RunState) -> set[str]:
    """The newest save, and the newest that training can resume from."""
    here, history = state.in_sight, state.history
    resumable = filter(None, [newest(v for v in history.versions if v.id in here and v.can_resume)])
    return {row.id for row in [*unsafe_saves(history.versions, here), *resumable, *history.latest]}


def in_rounds(backlog: list[Version]) -> list[list[Version]]:
    """Likely copies of other saves wait for those, so that the store can copy them."""
    first: list[Version] = []
    second: list[Version] = []
    shapes = set()
    for row in backlog:
        is_copy = row.name == FINAL_MODEL or (row.step is not None and _shape(row) in shapes)
        (second if is_copy else first).append(row)
        shapes.add(_shape(row))
    return [rows for rows in (first, second) if rows]


def _shape(row: Version) -> tuple[object, ...]:
    return row.step, row.rank, *(file.size for file in row.checkpoint.files)


class Relatives:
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


def object_key(run: Run, row: Version, file: FileEntry) -> str:
    return data_prefix(run.home, row.name, row.id) + file.path


def held_files(run: Run, row: Version, reserve: int) -> HeldFiles | None:
    """The backlog is the first to let go."""
    files = {run.scan.locate(file.path): file for file in row.checkpoint.files}
    patient = run.workspace.must_give_way is None
    return HeldFiles(files, reserve, patient=patient) if run.scan.source is LOCAL else None


def reading_of(run: Run, row: Version, source: FileSource) -> Reading | None:
    return (
        begin_reading(source, run.scan.root, row.checkpoint) if run.settings.reads_values else None
    )


def uploads_of(
    state: RunState,
    row: Version,
    source: FileSource,
    relatives: Relatives,
    resume: bool,
    reading: Reading | None,
    shelf: Shelf | None,
) -> list[Upload]:
    """With a `shelf`, they are compressed."""
    scan, expected = state.run.scan, manifest_to_repair(state.ledger, row)
    twins: dict[tuple[str, int | None], list[StoredObject]] = {}
    for manifest in [] if expected else relatives.of(row):
        for file, stored in manifest.files:
            twins.setdefault(_name_and_size(manifest.version, file), []).append(stored)
    packing = partial(packing_of, state.ledger, row.id)
    headers = Headers(source, scan.root, row.checkpoint) if shelf else None
    access_of = access_at(source, scan.root, access_of_the_lost(state))
    return [
        Upload(
            source,
            scan.locate(file.path),
            file,
            object_key(state.run, row, file),
            twins=tuple(twins.get(_name_and_size(row, file), ())),
            expect=expected.objects[index] if expected else None,
            resume=resume,
            tap=reading.tap(file.path) if reading else None,
            packing=packing(shelf, headers, file) if shelf and headers else None,
            access=access_of(scan.locate(file.path)),
        )
        for index, file in enumerate(row.checkpoint.files)
    ]


def _name_and_size(row: Version, file: FileEntry) -> tuple[str, int | None]:
    inner = file.path if row.name == FINAL_MODEL else file.path.removeprefix(row.name)
    return inner.lstrip("/"), file.size


def manifest_to_repair(ledger: Ledger, row: Version) -> Manifest | None:
    if not ledger.has(MANIFESTS, row.id):
        return None
    try:
        return ledger.manifest(row.id, fresh=True)
    except DamagedObjectError:
        return None

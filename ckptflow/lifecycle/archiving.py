"""The archive stage: upload what is complete and new, data first and manifest last."""

import math
import time
from contextlib import closing
from dataclasses import replace

from ckptflow.archive.intents import declare, read_intents, sweep
from ckptflow.archive.layout import data_prefix
from ckptflow.archive.ledger import STATE_FILES, Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.snapshots import archive_state_files, is_archived
from ckptflow.errors import CkptflowError, DamagedObjectError, SourceChangedError
from ckptflow.history.latest import newest_group
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import log
from ckptflow.model.history import Version
from ckptflow.model.saves import FINAL_MODEL, FileEntry
from ckptflow.stores.base import Lock
from ckptflow.transfer.blobs import Blob, Stored, Upload
from ckptflow.transfer.upload import upload

_CHECK_EVERY = 1.0  # seconds


def archive_run(run: RunWork) -> None:
    if not run.is_loaded or not _has_work(run):
        return
    with run.guarded(), run.locked() as lock:
        try:
            _archive(run, lock)
        finally:
            run.absorb_archive()


def _has_work(run: RunWork) -> bool:
    return bool(_backlog(run) or _state_is_due(run) or run.ledger.names("intents"))


def _state_is_due(run: RunWork) -> bool:
    if run.state is None or run.scan.only:
        return False
    return not is_archived(run.ledger, run.state) or run.ledger.has("damaged", STATE_FILES)


def _backlog(run: RunWork) -> list[Version]:
    """The newest resumable save first, then those that the trainer will rotate away soonest."""
    here = run.here
    rows = [
        row
        for row in run.history.versions
        if row.status == "complete" and not row.restorable and row.id in here
    ]
    newest = {row.id for row in newest_group([row] for row in rows if row.can_resume)}
    return sorted(
        rows,
        key=lambda row: (
            not row.is_latest,
            row.id not in newest,
            row.name == FINAL_MODEL,
            row.sequence,
        ),
    )


def _archive(run: RunWork, lock: Lock) -> None:
    ledger, backlog = run.ledger, _backlog(run)
    # Pointers first: one that names a save which is not stored yet is passed over, an old one not.
    if run.state and _state_is_due(run):
        archive_state_files(ledger, run.state)
        ledger.remove("damaged", [STATE_FILES])
    interrupted = read_intents(ledger)
    if not backlog and not ledger.names("intents"):
        return
    keys = {row.id: [_key(run, row, file) for file in row.save.files] for row in backlog}
    lock.check()
    # A version whose manifest was lost is left out: a sweep must never take its data.
    new = {row.id: keys[row.id] for row in backlog if row.archived_at is None or row.expired_at}
    intent = declare(ledger, new)
    if lock.exclusive:  # otherwise what looks abandoned may be another pass's
        sweep(ledger, interrupted, resuming=keys, current=intent)
    total = sum(row.size or 0 for row in backlog)
    failed, checked_at = False, -math.inf
    with run.workspace.meter(f"archive {run.name}", total) as progress:
        for rows in _rounds(backlog):
            kin = _Relatives(run)
            batches = [_uploads(run, row, kin, row.id in interrupted) for row in rows]
            with closing(
                upload(ledger.store, batches, run.workspace.transfer, progress)
            ) as results:
                for index, result in results:
                    if isinstance(result, CkptflowError):
                        failed = True
                        _report(run, rows[index], result)
                    else:
                        # A lease outlasts a check by far more, and each check costs a request.
                        if time.monotonic() - checked_at > _CHECK_EVERY:
                            lock.check()
                            checked_at = time.monotonic()
                        _commit(run, rows[index], result)
    if intent and not failed:
        ledger.remove("intents", [intent])


def _key(run: RunWork, row: Version, file: FileEntry) -> str:
    return data_prefix(run.name, row.name, row.id) + file.path


def _rounds(backlog: list[Version]) -> list[list[Version]]:
    """Likely copies of other saves wait for those, so that the store can copy them."""
    first: list[Version] = []
    second: list[Version] = []
    shapes = set()
    for row in backlog:
        is_copy = row.name == FINAL_MODEL or (row.save.step is not None and _shape(row) in shapes)
        (second if is_copy else first).append(row)
        shapes.add(_shape(row))
    return [rows for rows in (first, second) if rows]


def _shape(row: Version) -> tuple[object, ...]:
    return row.save.step, row.save.rank, *(file.size for file in row.save.files)


class _Relatives:
    """Finds archived versions that are likely to share files with a new one."""

    def __init__(self, run: RunWork) -> None:
        self._ledger = ledger = run.ledger
        stored = [
            v for v in run.history.versions if ledger.has("manifests", v.id) and not v.damaged
        ]
        self._by_name = {row.name: row for row in stored}
        self._by_shape = {_shape(row): row for row in stored if row.save.step is not None}
        numbered = [row for row in stored if row.name != FINAL_MODEL]
        self._last = [v for v in numbered if v.is_latest] or newest_group([v] for v in numbered)

    def of(self, row: Version) -> list[Manifest]:
        rows = [self._by_name.get(row.name), self._by_shape.get(_shape(row))]
        if row.name == FINAL_MODEL:
            rows += [*self._last, *(self._by_name.get(v.save.best or "") for v in self._last)]
        manifests = map(self._ledger.try_manifest, dict.fromkeys(v.id for v in rows if v))
        return [manifest for manifest in manifests if isinstance(manifest, Manifest)]


def _uploads(run: RunWork, row: Version, relatives: _Relatives, interrupted: bool) -> list[Upload]:
    ledger = run.ledger
    expected = _manifest_to_repair(ledger, row)
    twins: dict[tuple[str, int | None], list[Stored]] = {}
    for manifest in [] if expected else relatives.of(row):
        for file, stored in manifest.objects:
            twins.setdefault(_kin(manifest.version, file), []).append(stored)
    return [
        Upload(
            run.scan.root / file.path,
            file,
            _key(run, row, file),
            twins=tuple(twins.get(_kin(row, file), ())),
            expect=expected.blobs[index] if expected else None,
            resume=interrupted,
        )
        for index, file in enumerate(row.save.files)
    ]


def _kin(row: Version, file: FileEntry) -> tuple[str, int | None]:
    """A file's name within its checkpoint, and its size."""
    inner = file.path if row.name == FINAL_MODEL else file.path.removeprefix(row.name)
    return inner.lstrip("/"), file.size


def _manifest_to_repair(ledger: Ledger, row: Version) -> Manifest | None:
    if not ledger.has("manifests", row.id):
        return None
    try:
        return ledger.manifest(row.id, fresh=True)
    except DamagedObjectError:
        return None


def _commit(run: RunWork, row: Version, blobs: list[Blob]) -> None:
    ledger, workspace = run.ledger, run.workspace
    is_repair = ledger.has("manifests", row.id)
    if _manifest_to_repair(ledger, row) is None:
        manifest = Manifest(
            run=run.name,
            version=replace(row, on_disk=True),
            blobs=tuple(blobs),
            archived_at=workspace.now(),
            flow_run_id=workspace.flow_run_id,
        )
        ledger.commit(manifest)
    if is_repair:
        ledger.log(workspace.event("repaired", row))
    ledger.remove("damaged", [row.id])
    ledger.remove("expired", [row.id])
    run.uploaded.append(row.name)
    run.uploaded_bytes += row.size or 0


def _report(run: RunWork, row: Version, error: CkptflowError) -> None:
    run.work_is_left = True
    if isinstance(error, SourceChangedError):
        log.warning(f"{run.name}: {row.name} was not archived: {error}")
    else:
        run.keep_error(error)

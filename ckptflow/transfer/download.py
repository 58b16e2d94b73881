"""Fetches objects into files, checking every block."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial

from ckptflow.errors import CkptflowError, ColdObjectError
from ckptflow.stores.base import Store
from ckptflow.transfer.decompressing import Written, fetch_pieces
from ckptflow.transfer.hashing import Span, holds_block
from ckptflow.transfer.objects import Download, Progress, TransferOptions, in_store
from ckptflow.transfer.pacing import Pace
from ckptflow.transfer.pool import Job, run_jobs
from ckptflow.transfer.reading import Reader


def download(
    store: Store,
    batches: Sequence[Sequence[Download]],
    options: TransferOptions,
    progress: Progress,
) -> Generator[tuple[int, CkptflowError | None]]:
    """Yield each batch's index and its error, or None once its files are right and durable.

    Blocks that are already right in a file are kept. After an error the files are partial.
    """
    is_packed = any(each.stored.pieces for batch in batches for each in batch)
    reader = Reader(store, Pace(options, is_packed), progress)
    written: Written = {}
    jobs = (_batch(reader, batch, written) for batch in batches)
    cold = []
    with closing(run_jobs(jobs, reader.pace.jobs, store)) as outcomes:
        for index, error in outcomes:
            if isinstance(error, ColdObjectError):
                cold.append((index, error))
            else:
                yield index, error
    # Last, so that every thaw is under way even if the caller stops at the first error.
    yield from cold


def _batch(reader: Reader, downloads: Sequence[Download], written: Written) -> Job[None]:
    try:
        yield [
            fetch_pieces(reader, d, written) if d.stored.pieces else _file(reader, d)
            for d in downloads
        ]
    except ColdObjectError as error:
        keys = [stored.key for stored in in_store(each.stored for each in downloads)]
        hours = yield [partial(reader.store.thaw, key) for key in keys]
        waits = {key: wait for key, wait in zip(keys, hours, strict=True) if wait}
        if not waits:
            raise
        first, *others = waits
        what = f"and {len(others)} more of the checkpoint's files are" if others else "is"
        raise ColdObjectError(
            f"{reader.store.uri(first)} {what} in cold storage. The thaw has been requested: "
            f"run the same command again in {max(waits.values())} hours.",
            way_on="again",
        ) from error
    # Only now: syncing each small file as it ends would cost more than fetching it.
    yield [download.target.sync for download in downloads]
    for target in {download.target.folder: download.target for download in downloads}.values():
        target.sync_folder()


def _file(reader: Reader, download: Download) -> Job[None]:
    stored = download.stored
    spans = reader.spans(stored)

    def fetch(span: Span) -> None:
        is_there = span.start + span.size <= file.found_size
        if is_there and holds_block(file.read_range, stored.content, span):
            reader.progress(span.size)
            return
        reader.read_block(stored, span, file.write)
        if span.size > reader.pace.chunk_size:
            file.release(span.start, span.size)

    with download.target.open(stored.content.size) as file:
        yield [partial(fetch, span) for span in spans]

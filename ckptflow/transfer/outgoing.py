"""A file being archived. Its bytes are hashed as they pass, and it must not change meanwhile."""

import os
from collections.abc import Iterator

from blake3 import blake3
from zlib_ng.zlib_ng import crc32

from ckptflow.errors import CkptflowError, SourceChangedError
from ckptflow.stores import checksums
from ckptflow.transfer.blobs import Blob, Progress, Upload
from ckptflow.transfer.hashing import Span, block_size_for, spans
from ckptflow.transfer.pacing import Meter, Pace


def changed(upload: Upload, how: str = "changed") -> SourceChangedError:
    return SourceChangedError(
        f"{upload.path} {how} while it was being archived. The next pass will look at it again."
    )


def _unreadable(upload: Upload, error: OSError) -> CkptflowError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return changed(upload, "vanished")
    return CkptflowError(
        f"Cannot read {upload.path}: {error.strerror}. Check its permissions and its disk."
    )


def check_unchanged(upload: Upload) -> None:
    try:
        now = os.stat(upload.path)
    except OSError as error:
        raise _unreadable(upload, error) from error
    seen = upload.seen
    before = (seen.size, seen.mtime_ns, *seen.token)
    if (now.st_size, now.st_mtime_ns, now.st_ctime_ns, now.st_ino) != before:
        raise changed(upload)


class Source:
    def __init__(self, upload: Upload, pace: Pace, progress: Progress) -> None:
        check_unchanged(upload)
        self.upload = upload
        self.pace = pace
        self.size = upload.seen.size or 0
        self.block_size = upload.expect.block_size if upload.expect else block_size_for(self.size)
        self.with_crc = True  # of use only to a store that keeps checksums
        self.with_md5 = False  # slow, so only where an ETag can spare a read-back
        self.blocks = [Block(self, span, progress) for span in spans(self.size, self.block_size)]

    def blob(self) -> Blob:
        """Once every block has been read."""
        return Blob(
            self.size,
            self.block_size,
            tuple(block.digest for block in self.blocks),
            checksums.object_checksum([b.crc32 for b in self.blocks]) if self.with_crc else None,
        )

    def etag(self) -> str | None:
        md5s = [block.md5 for block in self.blocks]
        return checksums.object_etag(md5s) if all(md5s) else None


class Block:
    """A `Part` for the store."""

    def __init__(self, source: Source, span: Span, progress: Progress) -> None:
        self._source = source
        self._meter = Meter(progress)
        self.index, self.start, self.size = span
        self.chunk_size = source.pace.chunk_size
        self.digest = ""
        self.crc32 = 0
        self.md5 = b""
        self.held: list[bytes] | None = None  # its chunks, if they were kept to spare a read

    def chunks(self, *, paced: bool = True) -> Iterator[bytes]:
        position = 0
        for chunk in self._hashed() if self.held is None else self.held:
            position += len(chunk)
            self._source.pace.spend(len(chunk) if paced else 0)
            if paced:
                self._meter.reach(position)
            if position == self.size:
                # Without its last chunk, no store takes the part.
                check_unchanged(self._source.upload)
            yield chunk

    def scan(self) -> None:
        """Learn the hashes without sending anything."""
        for _ in self.chunks(paced=False):
            pass

    def report_done(self) -> None:
        self._meter.reach(self.size)

    def _hashed(self) -> Iterator[bytes]:
        hasher, crc = blake3(), 0
        md5 = checksums.md5() if self._source.with_md5 else None
        position = 0
        for chunk in self._read():
            hasher.update(chunk)
            if self._source.with_crc:
                crc = crc32(chunk, crc)
            if md5:
                md5.update(chunk)
            position += len(chunk)
            if position == self.size:
                self._accept(hasher.hexdigest())
                self.crc32, self.md5 = crc, md5.digest() if md5 else self.md5
            yield chunk

    def _accept(self, digest: str) -> None:
        upload = self._source.upload
        if upload.expect and digest != upload.expect.blocks[self.index]:
            raise differs_from_archived(upload)
        if self.digest not in ("", digest):
            raise changed(upload)
        self.digest = digest

    def _read(self) -> Iterator[bytes]:
        """Full chunks and then the rest; one empty chunk for an empty file."""
        upload, end = self._source.upload, self.start + self.size
        try:
            # O_NONBLOCK, or a pipe put in the file's place would hang the pass.
            descriptor = os.open(upload.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                for offset in range(self.start, max(end, 1), self.chunk_size):
                    wanted = min(self.chunk_size, end - offset)
                    chunk = os.pread(descriptor, wanted, offset)
                    while len(chunk) < wanted:
                        more = os.pread(descriptor, wanted - len(chunk), offset + len(chunk))
                        if not more:
                            raise changed(upload, "shrank")
                        chunk += more
                    yield chunk
            finally:
                os.close(descriptor)
        except OSError as error:
            check_unchanged(upload)
            raise _unreadable(upload, error) from error


def differs_from_archived(upload: Upload) -> SourceChangedError:
    return SourceChangedError(
        f"{upload.path} is no longer what was archived, so it cannot repair {upload.key}."
    )

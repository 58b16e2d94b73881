"""A file being archived. Its bytes are hashed as they pass, and it must not change meanwhile."""

from collections.abc import Iterator

from blake3 import blake3
from zlib_ng.zlib_ng import crc32

from ckptflow.errors import CkptflowError, SourceChangedError
from ckptflow.stores import checksums
from ckptflow.transfer.hashing import Span, block_size_for, spans
from ckptflow.transfer.objects import Content, Progress, StoredObject, Upload
from ckptflow.transfer.pacing import Meter, Pace


def changed(upload: Upload, how: str = "changed") -> SourceChangedError:
    return SourceChangedError(
        f"{upload.location} {how} while it was being archived. The next pass will look at it again."
    )


def _unreadable(upload: Upload, error: OSError) -> CkptflowError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return changed(upload, "vanished")
    return CkptflowError(
        f"Cannot read {upload.location}: {error.strerror}. Check its permissions and its disk."
    )


def check_unchanged(upload: Upload) -> None:
    try:
        now = upload.source.stat(upload.location, follow=True)
    except OSError as error:
        raise _unreadable(upload, error) from error
    seen = upload.seen
    if (now.size, now.mtime_ns, now.token) != (seen.size, seen.mtime_ns, seen.token):
        raise changed(upload)


class OutgoingFile:
    def __init__(self, upload: Upload, pace: Pace, progress: Progress) -> None:
        check_unchanged(upload)
        self.upload = upload
        self.pace = pace
        self.size = upload.seen.size or 0
        expect = upload.expect
        self.block_size = expect.content.block_size if expect else block_size_for(self.size)
        self.with_crc = True  # of use only to a store that keeps checksums
        self.with_md5 = False  # slow, so only where an ETag can spare a read-back
        self.known_by: str | None = None  # the object's ETag, where no CRC vouches for it
        self.blocks = [Block(self, span, progress) for span in spans(self.size, self.block_size)]

    def stored(self) -> StoredObject:
        """Once every block has been read."""
        content = Content(self.size, self.block_size, tuple(block.digest for block in self.blocks))
        crcs = [block.crc32 for block in self.blocks]
        checksum = checksums.object_checksum(crcs) if self.with_crc else None
        checksum = f"etag:{self.known_by}" if self.known_by else checksum
        return StoredObject(self.upload.key, content, checksum)

    def read(self, start: int, size: int) -> Iterator[bytes]:
        """Full chunks and then the rest; one empty chunk for an empty file."""
        upload, left = self.upload, size
        try:
            for chunk in upload.source.read_range(
                upload.location, start, left, self.pace.chunk_size
            ):
                if len(chunk) < min(self.pace.chunk_size, left):
                    break
                left -= len(chunk)
                yield chunk
        except OSError as error:
            check_unchanged(upload)
            raise _unreadable(upload, error) from error
        if left:
            raise changed(upload, "shrank")
        if not size:
            yield b""

    def etag(self) -> str | None:
        md5s = [block.md5 for block in self.blocks]
        return checksums.object_etag(md5s) if all(md5s) else None


class Block:
    """A `Part` for the store."""

    def __init__(self, file: OutgoingFile, span: Span, progress: Progress) -> None:
        self._file = file
        self._meter = Meter(progress)
        self.index, self.start, self.size = span
        self.chunk_size = file.pace.chunk_size
        self.digest = ""
        self.crc32 = 0
        self.md5 = b""
        self.held: list[bytes] | None = None  # its chunks, if they were kept to spare a read

    def chunks(self, *, paced: bool = True) -> Iterator[bytes]:
        position = 0
        for chunk in self._hashed() if self.held is None else self.held:
            position += len(chunk)
            self._file.pace.spend(len(chunk) if paced else 0)
            if paced:
                self._meter.reach(position)
            if position == self.size:
                # Without its last chunk, no store takes the part.
                check_unchanged(self._file.upload)
            yield chunk

    def scan(self) -> None:
        """Learn the hashes without sending anything."""
        for _ in self.chunks(paced=False):
            pass

    def report_done(self) -> None:
        self._meter.reach(self.size)

    def _hashed(self) -> Iterator[bytes]:
        hasher, crc = blake3(), 0
        md5 = checksums.md5() if self._file.with_md5 and not self.md5 else None
        position = 0
        for chunk in self._file.read(self.start, self.size):
            hasher.update(chunk)
            if self._file.with_crc:
                crc = crc32(chunk, crc)
            if md5:
                md5.update(chunk)
            if tap := self._file.upload.tap:
                tap(self.start + position, chunk)
            position += len(chunk)
            if position == self.size:
                self._accept(hasher.hexdigest())
                self.crc32, self.md5 = crc, md5.digest() if md5 else self.md5
            yield chunk

    def _accept(self, digest: str) -> None:
        upload = self._file.upload
        if upload.expect and digest != upload.expect.content.blocks[self.index]:
            raise differs_from_archived(upload)
        if self.digest not in ("", digest):
            raise changed(upload)
        self.digest = digest


def differs_from_archived(upload: Upload) -> SourceChangedError:
    return SourceChangedError(
        f"{upload.location} is no longer what was archived, so it cannot repair {upload.key}."
    )

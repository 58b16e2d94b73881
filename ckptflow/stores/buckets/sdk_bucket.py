"""What the buckets have in common whose SDKs move whole buffers, and not streams."""

import io
import logging
import os
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from blake3 import blake3

from ckptflow.errors import CkptflowError, DamagedObjectError, StoreError, TransientStoreError
from ckptflow.settings import S3Options
from ckptflow.stores import damage, proven
from ckptflow.stores.base import Part
from ckptflow.stores.buckets.errors import RefusedError, ThrottledError, caused_by
from ckptflow.stores.buckets.retries import CONTACT_SECONDS, Retries
from ckptflow.stores.parallel import in_parallel
from ckptflow.stores.traits import Traits

_CHUNKS_AT_ONCE = 16  # a block of the usual size, and less under a bandwidth limit


class _Traits(Traits):
    def __init__(self, bucket: "SdkBucket") -> None:
        self._bucket = bucket

    def stored_as(self, key: str) -> str:
        return self._bucket.stored_as(key)

    def keeps_deleted(self) -> bool:
        return self._bucket.is_versioned()


class SdkBucket(ABC):
    scheme: str
    endpoint_variable: str  # for messages
    storage_classes: tuple[str, ...]

    def __init__(self, name: str, prefix: str, options: S3Options) -> None:
        self.name, self.prefix = name, prefix
        self.retries = Retries(options.timeout)
        self.traits: Traits = _Traits(self)
        self._timeout = options.timeout
        self._is_noted = False

    @abstractmethod
    def upload(self, key: str, data: BinaryIO, etag: str | None, storage_class: str | None) -> str:
        """As `put`. Returns the new ETag."""

    @abstractmethod
    def is_versioned(self) -> bool:
        """As far as these credentials can tell."""

    @abstractmethod
    def _download(self, key: str, start: int, end: int, etag: str | None) -> bytes: ...

    @abstractmethod
    def _delete(self, key: str, etag: str | None) -> None: ...

    @abstractmethod
    def _meaning(self, action: str, key: str, error: Exception) -> Exception:
        """The error itself, unless it is one of the SDK's."""

    def stored_as(self, key: str) -> str:
        return key

    def uri(self, key: str = "") -> str:
        return f"{self.scheme}://{self.name}/{self.prefix}{key}".removesuffix("" if key else "/")

    def put(self, key: str, data: BinaryIO, etag: str | None = None) -> None:
        self.upload(key, data, etag, None)

    def read(
        self, key: str, start: int, end: int, chunk_size: int, etag: str | None = None
    ) -> Generator[bytes]:
        while start < end:
            size = min(end - start, _CHUNKS_AT_ONCE * chunk_size)
            data = self._download(key, start, start + size, etag)
            if len(data) < size:
                raise damage.truncated(self.uri(key))
            if len(data) > size:
                raise StoreError(f"Cannot read {self.uri(key)}: the store ignores byte ranges.")
            for offset in range(0, size, chunk_size):
                yield data[offset : offset + chunk_size]
            start += size

    def delete(self, keys: Sequence[str], etag: str | None = None) -> None:
        def delete(key: str) -> None:
            with suppress(DamagedObjectError):
                self._delete(key, etag)

        # With retries of their own, or one failure among a thousand would repeat them all.
        each: Callable[[str], None]
        each = delete if len(keys) == 1 else lambda key: self.retries(lambda: delete(key))
        in_parallel(each, keys)

    def timeouts(self) -> tuple[float, float]:
        """To connect, which also limits each send, and to wait for the reply."""
        patience = self._timeout if self.retries.is_answering else CONTACT_SECONDS
        return min(patience, self._timeout), self._timeout

    def checked_class(self, storage_class: str | None) -> str | None:
        if storage_class and storage_class not in self.storage_classes:
            raise StoreError(
                f"Cannot write {self.uri()}: it has no storage class {storage_class!r}. "
                f"Use one of {', '.join(self.storage_classes)}."
            )
        return storage_class

    @contextmanager
    def explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except CkptflowError:
            raise
        except UnicodeEncodeError:
            raise StoreError(
                f"Cannot {action} {self.uri(key)!a}: it only takes names in UTF-8. Rename the file."
            ) from None
        except Exception as error:
            if (meaning := self._meaning(action, key, error)) is error:
                raise
            raise meaning from None  # the SDKs' messages hold URLs, and those may hold secrets
        if not self._is_noted:
            self._is_noted = True
            proven.note_opened(f"{self.scheme}://{self.name}")

    def _was_opened(self) -> bool:
        return proven.was_opened(f"{self.scheme}://{self.name}")

    def _from_status(self, failure: str, status: int, code: str, said: str) -> StoreError:
        # A 404 that says no more may be anyone's, and must not pass for a missing object.
        if status in (404, 408, 429) or (status >= 500 and status != 501) or status < 300:
            kind = ThrottledError if status == 429 else TransientStoreError
            return kind(f"{failure} the store keeps failing ({said}). Run again later.")
        # Neither cloud takes a line break in a name.
        remedy = "Check the location and its settings" if failure.isprintable() else "Rename it"
        return RefusedError(f"{failure} the store refused ({said}). {remedy}.", status, code)

    def _from_network(self, failure: str, error: BaseException) -> StoreError:
        if caused_by(error, ssl.SSLCertVerificationError):
            return StoreError(
                f"{failure} the endpoint's certificate is not trusted. "
                "Name its authority's certificate in REQUESTS_CA_BUNDLE."
            )
        troubles = {
            socket.gaierror: "the endpoint's name is not known",
            TimeoutError: "the endpoint does not answer",
            ConnectionRefusedError: "the endpoint cannot be reached",
        }
        found = (words for kind, words in troubles.items() if caused_by(error, kind))
        return TransientStoreError(
            f"{failure} {next(found, 'the connection keeps breaking')}. "
            f"Check the network and {self.endpoint_variable}, then run again."
        )


class SdkWriter:
    etag: str | None = None

    def copy(self, part: Part, source: str) -> None:
        raise StoreError("Nothing would prove a copy on the server right, so the file is sent.")


class PartsWriter(SdkWriter, ABC):
    """For an object of several parts, which are stored under their `label_of`."""

    MARK = "ckptflow_parts"  # the metadata by which an object shows what it was made of

    def __init__(self, stored: Iterable[str]) -> None:
        self._stored = set(stored)
        self._begun = {label.partition("-")[0] for label in self._stored}
        self._labels: dict[int, str] = {}

    @abstractmethod
    def _send(self, label: str, data: bytes) -> None: ...

    def write(self, part: Part) -> None:
        label = ""
        if f"{part.index:05}" in self._begun:
            label = label_of(part.index, part.chunks(paced=False))
        if label not in self._stored:
            data = bytes_of(part)
            self._send(label := label_of(part.index, [data]), data)
        self._labels[part.index] = label

    def _in_order(self) -> list[str]:
        return sorted(self._labels.values())

    def _mark(self) -> str:
        return label_of(len(self._labels), map(str.encode, self._in_order()))


class WholeWriter(SdkWriter):
    """For an object of one part."""

    def __init__(self, bucket: SdkBucket, key: str, storage_class: str | None) -> None:
        self._bucket, self._key, self._storage_class = bucket, key, storage_class

    def write(self, part: Part) -> None:
        bucket, data = self._bucket, io.BytesIO(bytes_of(part))
        self.etag = bucket.retries(
            lambda: bucket.upload(self._key, data, None, self._storage_class)
        )

    def commit(self) -> bool:
        return False

    def abort(self) -> None:
        pass


def label_of(index: int, chunks: Iterable[bytes]) -> str:
    """A stored part is named by its content, so any process can tell whether it may use it."""
    hasher = blake3()
    for chunk in chunks:
        hasher.update(chunk)
    return f"{index:05}-{hasher.hexdigest(20)}"


def bytes_of(part: Part) -> bytes:
    buffer = io.BytesIO()  # a join would hold them twice
    buffer.writelines(part.chunks())
    return buffer.getvalue()


def surroundings(*prefixes: str) -> object:
    """What a cached client is good for. A forked process must not share its parent's."""
    return os.getpid(), frozenset(
        each for each in os.environ.items() if each[0].startswith(prefixes)
    )


def silence(logger: str) -> None:
    """Unless the user has set its level. An SDK logs each request, and what it raises too."""
    if logging.getLogger(logger).level == logging.NOTSET:
        logging.getLogger(logger).setLevel(logging.CRITICAL)

"""The program that libraries.py starts. It imports nothing of ckptflow, and opens no file."""

import io
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from msgspec.msgpack import decode, encode

_PIECE = 1 << 20
_CPU_SECONDS = 30  # from one answer to the next
_MEMORY = 16 << 30
_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}  # HDF5's own, and the LZF of h5py


class _File(io.RawIOBase):
    def __init__(self, pipe: Connection, size: int) -> None:
        self._pipe, self._size, self._position = pipe, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, done = memoryview(buffer).cast("B"), 0
        while (count := min(_PIECE, len(view) - done, self._size - self._position)) > 0:
            self._pipe.send_bytes(encode(("read", (self._position, count))))
            if not (data := self._pipe.recv_bytes()):
                break
            view[done : done + len(data)] = data
            done, self._position = done + len(data), self._position + len(data)
        return done


def top_names(file: _File) -> Iterator[bytes]:
    import h5py

    with h5py.File(file) as root:
        yield from root.id


def datasets(file: _File) -> Iterator[tuple[Any, ...]]:
    """The fields of each `hdf5.Dataset`. Only hard links are followed."""
    import h5py

    with h5py.File(file) as root:
        links: list[tuple[bytes, int]] = []
        root.id.links.visit(lambda path, link: links.append((path, link.type)), info=True)
        for path, kind in links:
            if kind == h5py.h5l.TYPE_HARD:
                if isinstance(found := root[path], h5py.Dataset):
                    yield path, *_describe(found, root[path.rpartition(b"/")[0] or b"/"])
            elif kind != h5py.h5l.TYPE_SOFT:
                yield path, "it links to another file"


def _describe(dataset: Any, group: Any) -> tuple[Any, ...]:
    import h5py

    plan = dataset.id.get_create_plist()
    # Before anything else: even the shape of a virtual dataset is looked up in other files.
    if plan.get_layout() == h5py.h5d.VIRTUAL or plan.get_external_count():
        return ("its values lie in another file",)
    if any(plan.get_filter(n)[0] not in _BUILT_IN_FILTERS for n in range(plan.get_nfilters())):
        return ("it needs a plugin of HDF5",)
    dtype = dataset.dtype
    name = (_text(dataset, "dtype") if dtype.kind == "V" else "") or dtype.str
    is_plain = dataset.id.get_type() == h5py.h5t.py_create(dtype)
    offset = dataset.id.get_offset() if is_plain and dataset.id.get_storage_size() else None
    shape = (0,) if dataset.shape is None else dataset.shape
    return None, shape, name, offset, _text(group, "name")


def _text(owner: Any, attribute: str) -> str:
    value = owner.attrs.get(attribute)
    return value[:200].encode(errors="replace").decode() if isinstance(value, str) else ""


def dataset_bytes(file: _File, path: bytes) -> Iterator[memoryview]:
    """Of one that `datasets` had no objection to."""
    import h5py

    with h5py.File(file) as root:
        dataset = root[path]
        for selection in dataset.iter_chunks() if dataset.chunks else [...]:
            yield from _pieces(dataset[selection])


def zarr_chunk(file: _File, driver: str, key: str, metadata: Any) -> Iterator[memoryview]:
    """The file as the only chunk of an array in memory."""
    import tensorstore

    spec = {"driver": driver, "kvstore": {"driver": "memory"}, "metadata": metadata}
    array = tensorstore.open(spec, create=True).result()
    assert array.kvstore
    array.kvstore.write(key, file.readall()).result()
    yield from _pieces(array.read(order="C").result())


def _pieces(array: Any) -> Iterator[memoryview]:
    data = array.reshape(-1).view("u1").data
    return (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))


_FUNCTIONS: dict[str, Callable[..., Iterator[object]]] = {
    each.__name__: each for each in (top_names, datasets, dataset_bytes, zarr_chunk)
}


def _serve(pipe: Connection) -> None:
    def send(kind: str, content: object = None) -> None:
        pipe.send_bytes(encode((kind, content)))
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)

    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    while True:
        size, function, *arguments = decode(pipe.recv_bytes())
        try:
            for item in _FUNCTIONS[function](_File(pipe, size), *arguments):
                send("item", item)
        except Exception as error:
            kind = "failed" if isinstance(error, ImportError | MemoryError) else "refused"
            send(kind, ascii(str(error).partition(" [")[0][:200] or type(error).__name__)[1:-1])
        else:
            send("end")


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY)):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (most, most))
    _serve(Connection(0))

"""The arrays of a tree that Flax has written as MessagePack."""

from collections.abc import Iterator
from typing import BinaryIO

from ckptflow.formats.common.damage import LimitError, corrupt
from ckptflow.formats.containers.msgpack import Item, items_of
from ckptflow.values.layout import Array, Layout, as_sizes, float_type, joined
from ckptflow.values.ranges import Region

_ARRAY_TYPES = (b"\1", b"\3")  # of the extensions: an array, and a scalar of NumPy
_CHUNKED = "__msgpack_chunked_array__"
_MAX_DEPTH = 200


def flax_layout(region: Region, name: str = "") -> Layout:
    walk = _Walk(region)
    walk.add(next(walk.items), name, 0)
    next(walk.items, None)  # it checks that the file ends there
    return walk.layout


class _Walk:
    def __init__(self, region: Region) -> None:
        self._region, self._file = region, region.file()
        self.items = items_of(self._file, 0, region.size)
        self.layout = Layout()

    def add(self, item: Item, name: str, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise LimitError("the tree's nesting", _MAX_DEPTH, "levels")
        if item.is_extension and item.head.startswith(_ARRAY_TYPES):
            if found := _array(self._file, item, name):
                array, data = found
                self.layout.add(array, self._region.part(data.start, data.size))
            return
        first, keys, shape = len(self.layout.tensors), set(), []
        for key, child in self._entries(item):
            keys.add(key)
            if _CHUNKED in keys and key == "shape":
                shape = [size.number for _, size in self._entries(child)]
            else:
                self.add(child, joined(name, key), depth + 1)
        # MessagePack has a limit, so Flax flattens an array of over 1 GiB and cuts it up.
        if _CHUNKED in keys:
            chunks = self.layout.tensors[first:]
            whole = as_sizes(shape)
            self.layout.tensors[first:] = [c._replace(name=name, shape=whole) for c in chunks]

    def _entries(self, item: Item) -> Iterator[tuple[str | int, Item]]:
        """What an entry contains has to be taken before the next."""
        for index in range(item.children // 2 if item.is_map else item.children):
            key = self._next() if item.is_map else None
            if key and key.children:
                raise corrupt("a key of the tree is malformed")
            yield key.head.decode(errors="replace") if key and key.is_text else index, self._next()

    def _next(self) -> Item:
        if (item := next(self.items, None)) is None:
            raise corrupt("the tree is malformed")
        return item


def _array(file: BinaryIO, item: Item, name: str) -> tuple[Array, Item] | None:
    match list(items_of(file, item.start + 1, item.start + item.size)):
        case [Item(children=3), _, *sizes, Item(head=kind), data]:
            dtype = float_type(kind.decode(errors="replace"))
            shape = as_sizes([size.number for size in sizes])
            return (Array(name, shape, *dtype), data) if dtype else None
    raise corrupt(f"tensor {name[:80]} is malformed")

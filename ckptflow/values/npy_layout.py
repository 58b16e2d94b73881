"""One array as NumPy saves it, alone or in an .npz."""

import re

from ckptflow.formats.common.damage import corrupt
from ckptflow.values.layout import Array, Layout, as_sizes, float_type
from ckptflow.values.ranges import Region
from ckptflow.values.torch_layout import add_pickle

NPY_MAGIC = b"\x93NUMPY"
_HEAD_BYTES = 4096  # only a type with many named fields has a longer header


def add_npy(layout: Layout, region: Region, name: str) -> None:
    head = region.head(_HEAD_BYTES)
    if not head.startswith(NPY_MAGIC):
        raise corrupt(f"{name[:80]} is no array of NumPy")
    first = 10 if head[6:7] == b"\1" else 12
    start = first + int.from_bytes(head[8:first], "little")
    # The header is a Python literal, of which nothing is evaluated.
    header, data = head[first:start].decode("latin-1"), region.part(start, region.size - start)
    if not (kind := re.search(r"'descr': *'([^']*)'", header)):
        return
    if kind[1] == "|O":
        add_pickle(layout, data, name)
    elif dtype := float_type(kind[1]):
        sizes = re.search(r"'shape': *\(([\d, L]*)\)", header)
        shape = as_sizes(sizes and [int(size) for size in re.findall(r"\d+", sizes[1])])
        layout.add(Array(name, shape, *dtype), data)

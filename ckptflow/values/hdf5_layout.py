"""The tensors of an HDF5 file, and what Keras says of them by where it puts them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from ckptflow.formats.common.damage import MIB
from ckptflow.formats.containers import hdf5
from ckptflow.formats.containers.libraries import ask
from ckptflow.values.kinds import is_aside
from ckptflow.values.layout import Array, Guess, Layout, UnreadError, as_sizes, float_type
from ckptflow.values.ranges import Region

_MAX_COMPRESSION = 1100  # deflate's. A dataset may claim any size without storing a byte.
# Keras' own layers, whose variables are all weights.
_TRAINED = (
    r"(?:\w*dense|\w*conv\dd(?:_transpose)?|(?:\w+_)?embedding|(?:lstm|gru|simple_rnn)_cell|p_re_lu"
    r"|(?:layer|group|rms)_normalization|query|key|value|attention_output)(?:_\d+)*"
)


def add_hdf5(layout: Layout, region: Region) -> None:
    datasets = hdf5.datasets(region.file(), region.size)
    siblings = Counter(dataset.name.rpartition("/")[0] for dataset in datasets)
    room = _MAX_COMPRESSION * region.size + 16 * MIB
    for dataset in datasets:
        name = dataset.name.removesuffix(":0")
        if dataset.objection:
            layout.failure = UnreadError(f"{name[:80]}: {dataset.objection}")
        elif dtype := float_type(dataset.dtype):
            said = _said_by_keras(dataset, siblings[name.rpartition("/")[0]])
            array = Array(name, as_sizes(dataset.shape), *dtype, said)
            if (room := room - array.size) < 0:
                raise UnreadError("its datasets are far larger than the file")
            if dataset.offset is None:
                layout.add_packed(array, partial(_through_h5py, region, dataset))
            else:
                layout.add(array, region.part(dataset.offset, array.size))


def _through_h5py(region: Region, dataset: hdf5.Dataset) -> Iterator[bytes]:
    """Chunk after chunk, of which each is held whole."""
    return ask(region.file(), region.size, "dataset_bytes", dataset.path)


def _said_by_keras(dataset: hdf5.Dataset, count: int) -> Guess | None:
    """Keras 3 numbers the `count` variables of an object, where Keras 2 named them."""
    if not (found := re.fullmatch(r"(?:(.*)/)?vars/(\d{1,9})", dataset.name)):
        return None
    path, index = found[1] or "", int(found[2])

    def is_a(pattern: str) -> bool:
        """A group is named for its class or its attribute, and by default a layer for its class."""
        names = (re.split(r"[/\\]", path)[-1], dataset.owner)
        return any(re.fullmatch(pattern, name) for name in names)

    if not dataset.shape:
        return "aside"
    if dataset.is_of_optimizer:
        return "optimizer"
    if is_a(_TRAINED):
        return "parameter"
    if is_a(r"batch_normalization(?:_\d+)?"):
        return "statistic" if index >= count - 2 else "parameter"
    if is_a(r"normalization(?:_\d+)?"):
        return "statistic"
    return "aside" if is_aside(path) else "variable"

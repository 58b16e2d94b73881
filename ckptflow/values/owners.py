"""Which parameter a tensor of optimizer state belongs to, where torch keeps only a number."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from ckptflow.model.checkpoints import FileEntry
from ckptflow.values.layout import Owner, Tensor

Located = tuple[FileEntry, Tensor]
_Shape = tuple[int, ...]

_IN_A_LIST = re.compile(r"((?:.*?\.)??)(\d+)\.")


def owners_of(states: Sequence[Located], parameters: Sequence[Located]) -> list[str]:
    """A name for each state, or "" unless it is certain. A `*` ends one that is partly known.

    The states of one shape pair off with the parameters of that shape, if they are as many and lie
    in one group.
    """
    shapes: dict[tuple[str, str, Owner], _Shape] = {}
    for file, tensor in states:
        if tensor.owner and math.prod(tensor.shape) > 1:
            key = _key(file, tensor, tensor.owner)
            shapes[key] = max(tensor.shape, shapes.get(key, ()), key=math.prod)
    owners: dict[_Shape, list[tuple[str, str, Owner]]] = {}
    for key in sorted(shapes):
        owners.setdefault(shapes[key], []).append(key)
    alike: dict[_Shape, list[Located]] = {}
    for each in parameters:
        alike.setdefault(each[1].shape, []).append(each)
    # Flat partitions, and the state of another model, say nothing about these parameters.
    names: dict[tuple[str, str, Owner], str] = {}
    for shape, keys in owners.items() if owners.keys() <= alike.keys() else ():
        groups = {(path, optimizer, owner.group) for path, optimizer, owner in keys}
        if len(groups) == 1 and len(keys) == len(alike[shape]):
            names.update(zip(keys, _in_the_models_order(alike[shape]), strict=False))
    return [
        (tensor.owner.name or names.get(_key(file, tensor, tensor.owner), ""))
        if tensor.owner
        else ""
        for file, tensor in states
    ]


def _key(file: FileEntry, tensor: Tensor, owner: Owner) -> tuple[str, str, Owner]:
    return file.path, tensor.name.rpartition("state.")[0], owner


def _in_the_models_order(alike: Sequence[Located]) -> Iterator[str]:
    """An optimizer may be given modules in any order, so only a layer's number tells."""
    if len(names := [tensor.name for _, tensor in alike]) == 1:
        yield from names
        return
    found = [match for name in names if (match := _IN_A_LIST.match(name))]
    if len(found) == len(names) and len({match[1] for match in found}) == 1:
        for _, layer in groupby(sorted(found, key=lambda m: int(m[2])), lambda m: int(m[2])):
            own = [match.string for match in layer]
            ends = zip(min(own).split("."), max(own).split("."), strict=False)
            shared = ".".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], ends))
            yield from own if len(own) == 1 else [f"{shared}.*"] * len(own)

"""Whether a file's content shows that it holds no weights. Its name is no evidence."""

import math
import re
from collections.abc import Iterator

from ckptflow.formats.common.content import HEAD_BYTES, is_pickle
from ckptflow.formats.containers.pickles import Blob, Call, fields_of
from ckptflow.formats.containers.torch_file import read_unzipped, read_zipped
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_zip
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.values.headers import Headers
from ckptflow.values.kinds import guess
from ckptflow.values.layout import Layout, Tensor
from ckptflow.values.ranges import Ranges, Region

_WEIGHTS_KEY = re.compile(
    r"(?:weight|bias|kernel)$|^(?:\w+_)?(?:model|net|module|ema)(?:_state(?:_dict)?)?$"
)
# By these keys DeepSpeed and Megatron show an optimizer's own state, with its 32-bit weights.
_OF_ZERO = ("zero_stage", "base_optimizer_state", "fp32_flat_groups", "fp32_groups_flat")
_OF_AN_OPTIMIZER = ("param_groups", "param_shapes", "fp32_from_fp16_params", "ds_config")


class StateOnly:
    def __init__(self, source: Ranges, save: Checkpoint) -> None:
        self._source, self._headers = source, Headers(source, "", save)

    def __call__(self, file: FileEntry) -> bool:
        try:
            return self._is_shown(file)
        except Exception:  # what cannot be read may be anything
            return False

    def _is_shown(self, file: FileEntry) -> bool:
        unnamed = file._replace(role="weights")
        layout = self._headers.layout(unnamed)
        if layout.is_damaged or layout.failure:
            return False
        floats = [*layout.tensors, *(each.tensor for each in layout.packed)]
        floats = [tensor for tensor in floats if math.prod(tensor.shape) > 1]
        if (content := self._pickled(file)) is None:
            return _by_names(unnamed, layout, floats)
        is_random_state = file.role == "rng" and not floats
        return not any(
            _is_weights(key, value) or (_is_array(value) and not is_random_state)
            for key, value in _outside_optimizers(content)
        )

    def _pickled(self, file: FileEntry) -> object:
        if file.path.endswith(".distcp"):
            return None
        region = Region(self._source, file.path, 0, file.size or 0)
        head = region.head(HEAD_BYTES)
        if head.startswith(ZIP_MAGIC):
            with open_zip(region.file(), deep=False) as archive:
                return (content := read_zipped(archive)) and content.value
        is_one = is_pickle(head) and not file.path.endswith(".safetensors")
        return read_unzipped(region.file(), region.size)[0].value if is_one else None


def _by_names(file: FileEntry, layout: Layout, floats: list[Tensor]) -> bool:
    """For files that are a list of named tensors. Integers may be quantised weights."""
    has_integers = any(each.end - each.start > 8 for each in layout.unjudged)
    if not floats or has_integers or (layout.inner_files and layout.inner_files()):
        return False
    # In a tree, an optimizer's state repeats the model's keys.
    return all(
        guess(file, each) == "optimizer" and (each.is_leaf or not _WEIGHTS_KEY.search(each.name))
        for each in floats
    )


def _is_weights(key: str, value: object) -> bool:
    return bool(value) and isinstance(value, dict | list | Call) and bool(_WEIGHTS_KEY.search(key))


def _is_array(value: object) -> bool:
    match value:
        case Call(arguments=(_, int(), tuple(shape), *_)) if "._rebuild_tensor" in value.function:
            return math.prod(shape) != 1
        case Call(function=function):
            return function.endswith(("._reconstruct", "._frombuffer", "tensor"))
        case [[float(), *_], *_] | Blob():
            return True
    return False


def _outside_optimizers(content: object) -> Iterator[tuple[str, object]]:
    """Each value with its key. Only its structure shows an optimizer: a key may mislead."""
    pending, seen = [("", content)], set()
    while pending:
        key, value = pending.pop()
        fields = fields_of(value)
        is_optax = isinstance(value, Call) and value.function.startswith("optax.")
        if is_optax or any(each in fields for each in _OF_ZERO):
            continue
        yield key, value
        if id(value) not in seen:
            seen.add(id(value))
            own = (*_OF_AN_OPTIMIZER, "state") if "param_groups" in fields else _OF_AN_OPTIMIZER
            pending += ((str(name), inner) for name, inner in fields.items() if name not in own)
            items = (value.arguments, value.state) if isinstance(value, Call) else value
            pending += (("", item) for item in items) if isinstance(items, list | tuple) else ()

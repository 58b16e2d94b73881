"""Whether a file's content shows that it holds no weights. Its name is no evidence."""

import re
from collections.abc import Iterator

from ckptflow.formats.common.content import HEAD_BYTES, is_pickle
from ckptflow.formats.containers import safetensors
from ckptflow.formats.containers.pickles import Call, Outline, fields_of
from ckptflow.formats.containers.torch_file import LEGACY_MAGIC, read_legacy, read_zipped
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_zip
from ckptflow.model.saves import FileEntry, Save
from ckptflow.values.headers import Headers
from ckptflow.values.kinds import guess, names_optimizer_state
from ckptflow.values.layout import Tensor
from ckptflow.values.ranges import Ranges, Region

_WEIGHTS_KEY = re.compile(
    r"(?:weight|bias|kernel)(?:_\w+)?$|^(?:\w+_)?(?:model|net|module|ema)(?:_state(?:_dict)?)?$"
)
_SETTINGS = ("param_groups", "param_shapes", "ds_config", "weight_decay")


class StateOnly:
    def __init__(self, source: Ranges, save: Save) -> None:
        self._source, self._headers = source, Headers(source, "", save)

    def __call__(self, file: FileEntry) -> bool:
        try:
            return self._is_shown(file._replace(role="weights"))
        except Exception:  # what cannot be read may be anything
            return False

    def _is_shown(self, file: FileEntry) -> bool:
        layout = self._headers.layout(file)
        tensors = [*layout.tensors, *(each.tensor for each in layout.packed)]
        if layout.is_damaged or layout.failure or any(_may_be_weights(file, t) for t in tensors):
            return False
        # Quantised weights are integers, of which only the keys tell.
        content = None if file.path.endswith(".distcp") else self._content(file)
        if isinstance(content, dict | list | tuple):
            return not any(map(_WEIGHTS_KEY.search, _keys_outside_optimizers(content)))
        if layout.inner_files and layout.inner_files():
            return False
        return any(guess(file, tensor) == "optimizer" for tensor in tensors)

    def _content(self, file: FileEntry) -> object:
        region = Region(self._source, file.path, 0, file.size or 0)
        head = region.head(HEAD_BYTES)
        if head.startswith(ZIP_MAGIC):
            with open_zip(region.file(), deep=False) as archive:
                return (content := read_zipped(archive)) and content.value
        if safetensors.is_safetensors(head):
            return dict.fromkeys(safetensors.read_header(region.file(), region.size)[0], True)
        if LEGACY_MAGIC in head[:20]:
            return read_legacy(region.file(), region.size)[0].value
        return Outline(region.file(), region.size).value if is_pickle(head) else None


def _may_be_weights(file: FileEntry, tensor: Tensor) -> bool:
    """An optimizer's own copy of the weights is part of its state."""
    kind = guess(file, tensor)
    if kind == "aside":
        return bool(_WEIGHTS_KEY.search(tensor.name))
    is_state = kind in ("master", "statistic") and names_optimizer_state(tensor.name)
    return not (kind == "optimizer" or is_state)


def _keys_outside_optimizers(content: object) -> Iterator[str]:
    pending, seen = [content], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        pending += value if isinstance(value, list | tuple) else ()
        pending += value.arguments if isinstance(value, Call) else ()
        fields = fields_of(value)
        for key, inner in fields.items():
            is_state = key == "state" and "param_groups" in fields
            if inner and not (is_state or key in _SETTINGS or names_optimizer_state(str(key))):
                pending.append(inner)
                yield str(key)

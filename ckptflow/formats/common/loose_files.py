"""Tells single-file checkpoints from the data sets and caches that share their extensions."""

from collections.abc import Iterable

from ckptflow.formats.common.content import HEAD_BYTES, is_text
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import group_by, parse_name, without_digits, word_set, words_of
from ckptflow.formats.common.roles import role_of

_SAVE_WORDS = word_set(
    "checkpoint checkpoints ckpt ckpts chkpt model models weights snapshot snapshots"
)
_HINT_WORDS = _SAVE_WORDS | word_set(
    "epoch step iter iteration best last latest final net generator discriminator ema policy actor "
    "critic agent optimizer optim scheduler consolidated"
)
_DATA_WORDS = word_set(
    "data dataset datasets labels targets tokens shard chunk replay features feats embeddings "
    "latents activations cache cached rng logits preds predictions samples stats results"
)
_WEIGHT_MARKS = (b".weight", b"state_dict", b"optimizer", b"keras_version", b"layer_names")
_SNIFF_BYTES = 16384
_MAX_FAILED_SNIFFS = 8


def is_data_name(name: str) -> bool:
    words = words_of(name)
    return bool(words & _DATA_WORDS) and not words & _SAVE_WORDS


def has_weight_marks(folder: Folder, name: str) -> bool:
    head = folder.peek(name, _SNIFF_BYTES)
    return any(mark in head for mark in _WEIGHT_MARKS)


def likely_checkpoints(draft: RunDraft, extensions: tuple[str, ...]) -> list[str]:
    """The free files with these extensions whose name, folder or first bytes speak for it."""
    folder_words = words_of(draft.folder.name)
    is_save_folder = bool(folder_words & _SAVE_WORDS)
    names = sorted(name for name in draft.unclaimed_files if name.endswith(extensions))
    kinds: set[str] = set()  # a data set may have a million files, which differ only in digits
    found, failures = [], 0
    for name in names:
        if name == draft.named_file or without_digits(name) in kinds:
            found.append(name)
        elif not (name.startswith(".") or is_data_name(name)):
            words = words_of(name.rpartition(".")[0])
            is_likely = is_save_folder or bool(words & _HINT_WORDS) or role_of(name) == "optimizer"
            if not is_likely and failures < _MAX_FAILED_SNIFFS:
                is_likely = has_weight_marks(draft.folder, name)
                failures += not is_likely
            if is_likely or (draft.folder.listed and not folder_words & _DATA_WORDS):
                kinds.add(without_digits(name))
                found.append(name)
    # One that is damaged past recognition still belongs to the series of its siblings.
    if found and failures:
        series = {parse_name(name).series for name in found}
        found = [name for name in names if parse_name(name).series in series]
    return without_text(draft, found)


def without_text(draft: RunDraft, names: Iterable[str]) -> list[str]:
    """Text is no model, whatever its suffix, unless it stands in a series of models."""

    def is_only_text(name: str) -> bool:
        return name != draft.named_file and is_text(draft.folder.peek(name, HEAD_BYTES))

    series = group_by(names, lambda name: parse_name(name).series).values()
    return sorted(name for each in series if not all(map(is_only_text, each)) for name in each)

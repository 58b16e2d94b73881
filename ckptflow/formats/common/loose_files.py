"""Tells single-file checkpoints from the data sets and caches that share their extensions."""

import re

from ckptflow.formats.common.content import HEAD_BYTES, is_text
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import parse_name, words_of
from ckptflow.formats.common.roles import role_of

_SAVE_WORDS = {
    *("checkpoint", "checkpoints", "ckpt", "ckpts", "chkpt"),
    *("model", "models", "weights", "snapshot", "snapshots"),
}
_HINT_WORDS = {
    *_SAVE_WORDS,
    *("epoch", "step", "iter", "iteration", "best", "last", "latest", "final"),
    *("net", "generator", "discriminator", "ema", "policy", "actor", "critic", "agent"),
    *("optimizer", "optim", "scheduler", "consolidated"),
}
_DATA_WORDS = {
    *("data", "dataset", "datasets", "labels", "targets", "tokens", "shard", "chunk", "replay"),
    *("features", "feats", "embeddings", "latents", "activations", "cache", "cached", "rng"),
    *("logits", "preds", "predictions", "samples", "stats", "results"),
}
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
    verdicts: dict[str, bool] = {}
    failures = 0
    found = []
    for name in sorted(name for name in draft.unclaimed_files if name.endswith(extensions)):
        # A data set may have a million files, which differ only in their digits.
        pattern = re.sub(r"\d+", "0", name)
        if name == draft.named_file or verdicts.get(pattern):
            found.append(name)
            continue
        words = words_of(name.rpartition(".")[0])
        if name.startswith(".") or is_data_name(name):
            continue
        is_likely = is_save_folder or bool(words & _HINT_WORDS) or role_of(name) == "optimizer"
        if not is_likely and failures < _MAX_FAILED_SNIFFS:
            is_likely = has_weight_marks(draft.folder, name)
            failures += not is_likely
        if is_likely or (draft.folder.listed and not folder_words & _DATA_WORDS):
            verdicts[pattern] = True
            found.append(name)
    # One that is damaged past recognition still belongs to the series of its siblings.
    chosen = set(found)
    series = {parse_name(name).series for name in found} if failures else set()
    if series:
        rest = (n for n in draft.unclaimed_files if n.endswith(extensions) and n not in chosen)
        found += [name for name in rest if parse_name(name).series in series]
    return without_text(draft, found)


def without_text(draft: RunDraft, names: list[str]) -> list[str]:
    """Text is no model, whatever its suffix, unless it stands in a series of models."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(parse_name(name).series, []).append(name)
    texts = {
        name
        for members in alike.values()
        if all(n != draft.named_file and is_text(draft.folder.peek(n, HEAD_BYTES)) for n in members)
        for name in members
    }
    return [name for name in names if name not in texts]

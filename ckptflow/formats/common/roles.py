"""What a file is for, by its name. Files of the role `other` are kept but never judged."""

import re
from collections.abc import Iterable
from functools import lru_cache

from ckptflow.model.checkpoints import FileEntry, Role

_BINARY = r"\.(?:pt|pth|bin|ckpt|pkl|safetensors)"
_OPTIMIZER_FOLDER = r"optim(?:s|i[sz]ers?|_?states?)?(?![a-z])"
_ROLES: tuple[tuple[Role, str], ...] = (
    (
        "state",
        r"trainer_state\.json|latest|(?:__\d+)?\.metadata|metadata\.json|common\.pt|train_state\.pt"
        r"|scaler\.pt|_CHECKPOINT_METADATA",
    ),
    ("rng", rf"(?:rng|random)_states?(?:_\d+)?{_BINARY}"),
    ("scheduler", rf"(?:.*[-_.])?scheduler(?:[-_.\d].*)?{_BINARY}"),
    (
        "optimizer",
        rf"(?!model_optim_rng)(?:.*[-_.\d])?optim(?:izer)?(?:[-_.\d].*)?{_BINARY}"
        r"|opt_?\d+\.pth?|.*[-_.\d]opt(?:_?states?)?\.pth?",
    ),
    (
        "tokenizer",
        r"tokenizer(?:_config)?\.json|.*\.(?:model|spm|tiktoken)|tokenizer\.model\..*|merges\.txt"
        r"|vocab\.(?:json|txt)|(?:special_tokens_map|added_tokens|tekken|normalizer)\.json"
        r"|chat_template\.(?:json|jinja)|bpe\.codes",
    ),
    (
        "config",
        r"(?:.*_)?config(?:_sentence_transformers)?\.json|training_args\.bin|run_config\.yaml"
        r"|(?:model_index|modules)\.json|(?:modeling|configuration|tokenization)_\w+\.py",
    ),
    (
        "weights",
        r".*\.(?:safetensors|pt|pth|ckpt|distcp|h5|hdf5|keras|msgpack|nemo|pth\.tar|pt\.tar)"
        r"|.*(?:model|weights).*\.bin|.*\.index(?:\.\w+)?\.json|.*\.weights\.json"
        r"|.*\.data-\d+-of-\d+|variables\.index|saved_model\.pb"
        r"|_METADATA|_sharding|manifest\.ocdbt|[0-9a-f]{32}|\.zarray|zarr\.json",
    ),
)


@lru_cache(maxsize=8192)
def role_of(path: str) -> Role:
    folder, _, name = path.rpartition("/")
    if name.startswith("._") or folder.startswith(".") or "/." in folder:
        return "other"  # macOS's resource forks, and caches such as .git
    for role, pattern in _ROLES:
        if re.fullmatch(pattern, name):
            in_optimizer_folder = re.match(_OPTIMIZER_FOLDER, folder.rpartition("/")[2])
            return "optimizer" if role == "weights" and in_optimizer_folder else role
    return "other"


def may_be_empty(path: str) -> bool:
    """A rank with nothing to store leaves an empty shard; only the index can tell."""
    return path.endswith((".distcp", ".txt", ".py")) or (
        ".data-" in path and not path.endswith("-of-00001")
    )


def without_training_state(files: Iterable[FileEntry]) -> tuple[FileEntry, ...]:
    return tuple(file for file in files if file.role not in ("optimizer", "scheduler", "rng"))

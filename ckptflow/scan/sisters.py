"""One save across places: sister folders that share steps."""

import re
from collections.abc import Callable

from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import parse_name, word_set, words_of

# The runs of a sweep share steps too, so only the folders' names can tell that they are parts.
_ROLES = word_set(
    "actor critic policy value generator discriminator gen disc g d encoder decoder student "
    "teacher unet vae ema reward"
)
_STATE = word_set(
    "state states optim optims optimizer optimizers scheduler schedulers replay buffer"
)
_MODELS = word_set("model models weights net nets checkpoint checkpoints ckpt ckpts")
_FILLERS = word_set("training train trainer recipe saved")
_KNOWN = _ROLES | _STATE | _MODELS | _FILLERS


def sister_folders(draft: RunDraft, read: Callable[[Folder], RunDraft]) -> dict[str, RunDraft]:
    """The sub-folders whose numbered saves are parts of this folder's."""
    groups: dict[object, list[str]] = {}
    for name in sorted(draft.unclaimed_folders):
        if (words := words_of(name)) & _KNOWN - _FILLERS and "/" not in name:
            rest = frozenset(words - _KNOWN), *re.findall(r"\d+", name)
            groups.setdefault(rest, []).append(name)
    joined: dict[str, RunDraft] = {}
    own = _steps_of(draft)
    for names in groups.values():
        if not _are_parts(names, beside_saves=bool(own)):
            continue
        inner = {name: read(draft.unclaimed_folders[name]) for name in names}
        steps = {name: found for name, each in inner.items() if (found := _steps_of(each))}
        sharing = [
            name
            for name, found in steps.items()
            if found & own or any(_overlap(found, steps[n]) for n in steps if n != name)
        ]
        if _are_parts(sharing, beside_saves=bool(own)):
            joined |= {name: inner[name] for name in sharing}
    return joined


def is_a_part(name: str) -> bool:
    """Whether a folder is named for a role or for training state, and not for a whole save."""
    return bool(words_of(name) & (_ROLES | _STATE))


def _are_parts(names: list[str], *, beside_saves: bool) -> bool:
    roles = {frozenset(words_of(name) & _ROLES) for name in names} - {frozenset()}
    has_state = any(words_of(name) & _STATE or name.lower() == "ema" for name in names)
    return len(roles) > 1 or (has_state and (len(names) > 1 or beside_saves))


def _steps_of(draft: RunDraft) -> set[int]:
    steps = (parse_name(save.name).step for save in draft.checkpoints if save.rank is None)
    return {step for step in steps if step is not None}


def _overlap(a: set[int], b: set[int]) -> bool:
    """Where each role keeps only its newest save, a crash between them leaves no step in common."""
    return bool(a & b) or len(a) == len(b) == 1

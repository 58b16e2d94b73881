"""One save across places: sister folders that share steps, and training state that lies apart."""

import re
from collections.abc import Callable

from ckptflow.formats.common import hints
from ckptflow.formats.common.draft import RunDraft, size_problems
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import parse_name, unlikeness, word_set, words_of
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry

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
_TRAINING_STATE = ("optimizer", "scheduler")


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


def attach_training_state(draft: RunDraft) -> None:
    """An optimizer that lies apart from the weights belongs to the save it was written with."""
    models = [
        save
        for save in draft.checkpoints
        if save.step is not None and save.rank is None and not save.listed
        if any(f.role == "weights" for f in save.files) and save.format != "tensorflow"
        if save.resumable is not True
    ]
    if not models:
        return
    extra: dict[str, list[FileEntry]] = {}
    for state in [save for save in draft.checkpoints if _is_bare_state(save)]:
        if owner := _owner(models, state.name, state.files[0]):
            extra.setdefault(owner.name, []).extend(state.files)
            draft.checkpoints.remove(state)
    for name, folder in list(draft.unclaimed_folders.items()):
        if (files := _state_in(name, folder)) and (owner := _owner(models, name, files[0])):
            extra.setdefault(owner.name, []).extend(files)
            del draft.unclaimed_folders[name]
    draft.checkpoints = [
        _with(s, extra[s.name]) if s.name in extra else s for s in draft.checkpoints
    ]


def _is_bare_state(save: Checkpoint) -> bool:
    if save.is_folder or save.listed or save.name == FINAL_MODEL:
        return False
    if "/" in save.name or hints.dates_in(save.name) or "best" in save.name:
        return False
    return bool(save.files) and all(file.role in _TRAINING_STATE for file in save.files)


def _state_in(name: str, folder: Folder) -> list[FileEntry]:
    """The files of a folder such as `recipe_state`, or `optimizer_100`."""
    words = words_of(name)
    if not words & _STATE or words - _STATE - _FILLERS - {"step", "epoch"}:
        return []
    if folder.folder_names or folder.listed or hints.dates_in(name):
        return []
    names = [each for each in folder.files if each.endswith((".pt", ".pth", ".bin", ".pkl"))]
    if any(not words_of(each) & _STATE or parse_name(each).step is not None for each in names):
        return []
    entries = (folder.entry(each, "optimizer", f"{name}/{each}") for each in sorted(names))
    return [entry for entry in entries if entry]


def _owner(saves: list[Checkpoint], name: str, file: FileEntry) -> Checkpoint | None:
    """The one of its step or, if it is written over each time, the one nearest in time."""

    def distance(save: Checkpoint) -> tuple[int, int]:
        times = (each.mtime_ns for each in save.files if each.role == "weights")
        return min(abs(time - file.mtime_ns) for time in times), -(save.step or 0)

    step = parse_name(name).step
    step = min(saves, key=distance).step if step is None else step
    alike = (save for save in saves if save.step == step)
    return min(alike, key=lambda save: unlikeness(save.name, name), default=None)


def _with(save: Checkpoint, files: list[FileEntry]) -> Checkpoint:
    return save._replace(
        files=tuple(sorted([*save.files, *files])),
        problems=(*save.problems, *size_problems(files)),
        is_folder=False,
        resumable=any(file.role == "optimizer" for file in files) or save.resumable,
    )

"""A file with a save's step or stem belongs to that save, wherever it lies."""

import re
from collections.abc import Callable, Collection, Iterable
from posixpath import splitext

from ckptflow.formats import generic, guessed, tensorflow
from ckptflow.formats.common import hints, numbered
from ckptflow.formats.common.draft import RunDraft, size_problems
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import group_by, parse_name, words_of
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry, Problem, Role

MOST_COMPANIONS = 5000  # in one folder; more are a data set
_TOGETHER_NS = 600 * 10**9
_TRAINING_STATE = ("optimizer", "scheduler")


def attach_files(draft: RunDraft) -> None:
    """Those that no format took, and optimizers that one took for saves of their own."""
    bare = {save.name for save in draft.checkpoints if _is_bare_state(save)}
    names = [*bare, *draft.unclaimed_files]
    found = _owned([s for s in draft.checkpoints if s.name not in bare], draft.folder, "", names)
    draft.checkpoints = [save for save in draft.checkpoints if save.name not in found]
    draft.unclaimed_files -= found.keys()
    _attach(draft, found.values())


def attach_from_folders(draft: RunDraft, holds_saves: Callable[[Folder], bool]) -> None:
    for name, folder in list(draft.unclaimed_folders.items()) if draft.checkpoints else ():
        is_state = hints.is_state_holder(name)
        is_apart = not is_state and (re.search(r"[\d/]", name) or hints.says_result(name))
        if is_apart or folder.folder_names or len(folder.files) >= MOST_COMPANIONS:
            continue
        found = _owned(draft.checkpoints, folder, f"{name}/", folder.files)
        if found and (is_state or not holds_saves(folder)):
            _attach(draft, found.values())
            folder.files = {n: at for n, at in folder.files.items() if f"{name}/{n}" not in found}


def _is_bare_state(save: Checkpoint) -> bool:
    is_file = [file.path for file in save.files] == [save.name] and "/" not in save.name
    return is_file and generic.role_of(save.name) in _TRAINING_STATE


def _owned(
    saves: list[Checkpoint], folder: Folder, prefix: str, names: Collection[str]
) -> dict[str, tuple[str, FileEntry]]:
    """By path, the save that a file belongs to."""
    saves = [s for s in saves if s.files and s.name != FINAL_MODEL and s.format != tensorflow.NAME]
    by_number = group_by(saves, lambda save: (save.step, save.rank))
    steps = {step for step, _ in by_number if step is not None}
    lowest, highest = min(steps, default=0), max(steps, default=0)
    found = {}
    for kind, members in group_by(names if saves else (), hints.kind_of).items():
        is_state = hints.says_training_state(prefix + kind)
        if (not is_state and len(names) >= MOST_COMPANIONS) or hints.is_no_state(kind):
            continue
        numbers = {name: _step_in(prefix + name, steps) for name in members}
        others = {n for n in numbers.values() if n is not None and n >= lowest} - steps
        # Data is numbered too, but does not keep to the saves' steps. One save may be under way.
        if not is_state and (len(others) > 1 or min(others, default=highest) < highest):
            continue
        for name, step in numbers.items():
            path = prefix + name
            rivals = by_number.get((step, parse_name(name).rank)) or by_number.get((step, None), [])
            role = _role(path)
            file = folder.entry(name, role, path) if rivals or role in _TRAINING_STATE else None
            if file is None:
                continue
            owner = _by_stem(saves, rivals, file) if step is None else _likeliest(rivals, path)
            if owner and (is_state or _has_stem(owner, path) or _apart(owner, file) < _TOGETHER_NS):
                is_mark = path.startswith(f"{owner.name}.") and not is_state
                found[path] = owner.name, file._replace(role="other") if is_mark else file
    return found


def _step_in(path: str, steps: set[int]) -> int | None:
    """A number without a word is the step, if it is the name's first that a save has."""
    parsed = parse_name(path.rpartition("/")[2])
    if parsed.step_kind != "unknown" or parsed.step in steps or hints.dates_in(path):
        return parsed.step
    numbers = map(int, re.findall(r"[0-9]{1,18}", re.sub(r"rank[-_]?\d+|\.\w+$", "", path)))
    return next((number for number in numbers if number in steps), parse_name(path).step)


def _by_stem(
    saves: list[Checkpoint], rivals: list[Checkpoint], file: FileEntry
) -> Checkpoint | None:
    """For a file without a step. One optimizer for numbered weights goes with the nearest."""
    if hints.is_plain_file(file.path) or file.role == "other":
        return None
    rivals = [save for save in rivals if hints.dates_in(save.name) == hints.dates_in(file.path)]
    if named := [save for save in rivals if _has_stem(save, file.path)]:
        return max(named, key=lambda save: len(save.name))
    if not hints.says_training_state(file.path) or "best" in file.path:
        return None
    models = [s for s in saves if s.step is not None and s.rank is None and not s.resumable]
    rivals = [s for s in rivals if not (s.is_folder or ("best" in s.name and len(saves) > 1))]
    if len(rivals) == 1:
        return rivals[0]
    if file.role not in _TRAINING_STATE or hints.dates_in(file.path) or not models:
        return None
    step = min(models, key=lambda save: (_apart(save, file), -(save.step or 0))).step
    return _likeliest([save for save in models if save.step == step], file.path)


def _has_stem(save: Checkpoint, path: str) -> bool:
    rest = re.fullmatch(rf"{re.escape(splitext(save.name)[0])}([-_.])(.+)", path)
    return bool(
        rest and not save.is_folder and (rest[1] == "." or hints.says_training_state(rest[2]))
    )


def _likeliest(saves: list[Checkpoint], path: str) -> Checkpoint | None:
    def unlikeness(save: Checkpoint) -> tuple[object, ...]:
        words = words_of(save.name)
        is_aside = bool(words & {"ema", "best"} - words_of(path))
        return save.epoch != epoch, is_aside, -len(words & words_of(path)), save.name

    epoch = parse_name(path).epoch
    return min(saves, key=unlikeness, default=None)


def _apart(save: Checkpoint, file: FileEntry) -> int:
    return min(abs(each.mtime_ns - file.mtime_ns) for each in save.files)


def _role(path: str) -> Role:
    if (role := generic.role_of(path)) in _TRAINING_STATE:
        return role
    if not hints.is_plain_file(path) and words_of(path) & {"opt", "optim", "optimizer", "recipe"}:
        return "optimizer"
    is_text = hints.is_plain_file(path) and not hints.says_training_state(path)
    return "other" if is_text or path.endswith((*guessed.EXPORTS, ".zip")) else "state"


def _attach(draft: RunDraft, found: Iterable[tuple[str, FileEntry]]) -> None:
    extra: dict[str, list[FileEntry]] = {}
    for name, file in found:
        extra.setdefault(name, []).append(file)
    for index, save in enumerate(draft.checkpoints):
        if files := extra.get(save.name):
            # A rank's own save has only that rank's files.
            gaps = numbered.rank_problems((f.path for f in files if save.rank is None), 0)
            draft.checkpoints[index] = save._replace(
                files=tuple(sorted([*save.files, *files])),
                problems=(*save.problems, *size_problems(files), *map(Problem._make, gaps)),
                is_folder=False,
                resumable=any(file.role == "optimizer" for file in files) or save.resumable,
            )

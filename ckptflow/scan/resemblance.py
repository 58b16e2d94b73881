"""Takes sibling folders that hold the same kinds of files for the saves of one run.

The folders of a sweep look alike too. Their names, their logs, their settings or the steps inside
tell them apart, and where nothing does, the run gets a note on the reading that was taken.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ckptflow.formats import generic, huggingface, torch_save
from ckptflow.formats.common import hints
from ckptflow.formats.common.content import HEAD_BYTES, is_text
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.loose_files import has_weight_marks
from ckptflow.formats.common.names import (
    Name,
    final_name,
    is_backup_name,
    parse_folder_name,
    parse_name,
    words_of,
)
from ckptflow.formats.common.roles import role_of
from ckptflow.formats.table import FORMATS, USER_NAMED
from ckptflow.model.saves import FINAL_MODEL, SAVES_MARKER, Save
from ckptflow.scan.folder_saves import describe, holds_checkpoints, is_taken_by_name, recognise
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan
from ckptflow.text import some

_MAX_FOLDERS = 64  # of one candidate, that are searched for model state
_MAX_FILES = 2000
_COMPARED = 7
_LOG = r"(?i).*(?:\.(?:log|out|err|csv)|tfevents.*)|(?:log|stdout|output)\.txt|checkpoint"
_RUN_FOLDERS = ("logs", "wandb", ".hydra", "tensorboard", "lightning_logs", "checkpoints", "ckpts")
_SETTINGS = r"(?:config|args|hparams|hyperparameters|params|opts?|settings)\.(?:json|ya?ml|toml)"


def claim_alike(draft: RunDraft) -> None:
    if not draft.unclaimed_folders:
        return
    groups: dict[str, list[str]] = {}
    for name in sorted(draft.unclaimed_folders):
        if (series := _series_of(name)) and not _varies_a_setting(series):
            groups.setdefault(series, []).append(name)
    for series, names in groups.items():
        _claim_group(draft, series, names)
    _claim_stragglers(draft)


def needs_company(save: Save) -> bool:
    """Whether a folder that holds only this save would no longer take it for one."""
    is_folder = save.is_folder or save.outer_files is not None
    if not is_folder or save.name == FINAL_MODEL or save.format == USER_NAMED.name:
        return False
    name = save.name.rpartition("/")[2]
    if save.format == huggingface.NAME and huggingface.is_scripted(f.path for f in save.files):
        return huggingface.is_trainers_name(name) or not is_taken_by_name(name, save)
    return not (hints.is_plain_save_name(name) or is_taken_by_name(name, save))


def _parse(name: str, format_name: str = torch_save.NAME) -> Name:
    masked = hints.without_ids(final_name(name))
    parsed = parse_folder_name(masked, FORMATS[format_name].folder_number)
    if parsed.series == final_name(name):
        if found := re.fullmatch(r"(?i)(snapshot|snap|save|state|chkpt)(\d{1,18})", masked):
            return Name(f"{found[1]}{{step}}", int(found[2]))
        if found := re.fullmatch(r"(?i)((?:checkpoint|ckpt|snapshot)[-_]).+", masked):
            return Name(f"{found[1]}*")
    return parsed


def _series_of(name: str) -> str | None:
    """None if nothing in the name varies from save to save."""
    if not (re.search(r"\d", name) or hints.says_checkpoint(name)) or is_backup_name(name):
        return None
    series = _parse(name).series
    is_data = hints.says_data(name) and not hints.says_step(name)
    return None if is_data or series == final_name(name) else series


def _varies_a_setting(series: str) -> bool:
    """`seed_{step}` does, while the 2 in `gpt_v2-{step}` is the same in every save."""
    return hints.says_experiment(re.sub(r"\{\w+\}|\*", "0", re.sub(r"\d", "x", series)))


def _claim_group(draft: RunDraft, series: str, names: list[str]) -> None:
    folders = draft.unclaimed_folders
    is_plain = all(hints.is_plain_save_name(final_name(name)) for name in names)
    if not is_plain and hints.says_data_folder(draft.folder.name):
        return
    # A data set has thousands of numbered folders, so a few speak for all.
    if not any(_state_kinds(folders[name]) for name in {*names[:3], *names[-3:]}):
        return
    kinds = {name: _state_kinds(folders[name]) for name in names}
    usual = max(kinds.values(), key=len)
    if not any(generic.role_of(path) == "weights" for path in usual):
        return  # `optimizer_3/` is a part of some other save
    members = [name for name in names if kinds[name] & usual or (is_plain and kinds[name])]
    runs = [name for name in members if _holds_a_run(folders[name], by_logs=not is_plain)]
    if runs and not is_plain:
        return
    members = [name for name in members if name not in runs]
    begun = [name for name in names if not kinds[name] and _has_only_begun(folders[name])]
    if not members or not (is_plain or _has_company(draft, [*members, *begun])):
        return
    usual_format = _format_of(folders[max(members, key=lambda name: len(kinds[name]))])
    formats = {name: _format_of(folders[name]) for name in members}
    formats |= dict.fromkeys(begun, usual_format)
    saves = [describe(folders[n], n, each, _parse(n, each)) for n, each in formats.items()]
    if not (is_plain or all(hints.says_step(name) for name in members)):
        shown = some(members, 3)
        if why := _why_a_sweep(draft, saves[: len(members)]):
            pattern = re.sub(r"\{(?!step|epoch)\w+\}", "*", series)
            hint = f"patterns = [{pattern!r}]" if pattern.strip("*") else "`patterns`"
            draft.notes.append(
                f"{shown} are taken for separate runs, since {why}. If they are the saves of one "
                f"run, set {hint} in the config"
            )
            return
        draft.notes.append(
            f"{shown} are taken for the saves of one run, since they hold the same kinds of files. "
            f"If they are separate experiments, give '{draft.folder.location}/*' as the source"
        )
    _take(draft, saves)


def _take(draft: RunDraft, saves: Sequence[Save]) -> None:
    draft.saves += saves
    for save in saves:
        del draft.unclaimed_folders[save.name]


def _has_company(draft: RunDraft, names: Sequence[str]) -> bool:
    if len(names) > 1 or draft.folder.holds(SAVES_MARKER):
        return True
    # Such as `lora-3-state/` beside `lora-3.safetensors`.
    step = _parse(names[0]).step
    return step is not None and any(parse_name(save.name).step == step for save in draft.saves)


def _claim_stragglers(draft: RunDraft) -> None:
    """`final` or an id without a digit, beside saves that hold the same files."""
    saves = [save for save in draft.saves if save.is_folder]
    is_marked = not saves and draft.folder.holds(SAVES_MARKER)
    if not (saves or is_marked):
        return
    by_length = {len(s.name): s for s in saves if hints.without_ids(s.name) != s.name}
    known = {_kind_of(f.path.partition("/")[2]) for s in saves[-_COMPARED:] for f in s.files}
    for name, folder in list(draft.unclaimed_folders.items()):
        like = by_length.get(len(name))
        if not (like or hints.is_save_word_name(name)) or is_backup_name(name):
            continue
        kinds = _state_kinds(folder)
        if kinds and (is_marked or kinds <= known) and not _holds_a_run(folder, by_logs=True):
            format_name = _format_of(folder)
            parsed = Name(like.series) if like else _parse(name, format_name)
            _take(draft, [describe(folder, name, format_name, parsed)])


def _walk(folder: Folder) -> Iterator[tuple[str, Folder]]:
    """As `descend`, but it gives up on what is too large to be searched."""
    found = [("", folder)]
    for prefix, part in found:
        yield prefix, part
        if len(found) < _MAX_FOLDERS and len(part.folder_names) < _MAX_FILES:
            inner = part.subfolders.items()
            found += [(f"{prefix}{n}/", each) for n, each in inner if not hints.is_tool_folder(n)]


def _kind_of(path: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[0-9a-f]{32}", "a" * 32, path))


def _state_files(folder: Folder) -> Iterator[tuple[str, Folder, str]]:
    for prefix, part in _walk(folder):
        for name in part.files if len(part.files) < _MAX_FILES else ():
            if generic.role_of(prefix + name) in ("weights", "optimizer"):
                yield prefix + name, part, name


def _state_kinds(folder: Folder) -> frozenset[str]:
    """The kinds of its files that may hold tensors; none unless a model is among them."""
    files = {_kind_of(path): (path, part, name) for path, part, name in _state_files(folder)}
    is_model = recognise(folder)[0] or any(_is_model(folder, *each) for each in files.values())
    return frozenset(files) if is_model else frozenset()


def _is_model(folder: Folder, path: str, part: Folder, name: str) -> bool:
    stem = path.rpartition(".")[0]
    is_checkpoint = hints.says_checkpoint(folder.name)
    if name in generic.ARRAY_FILES:
        is_plain = hints.is_plain_save_name(final_name(folder.name))
        return hints.says_model(stem) or (is_plain and not hints.says_data(stem))
    if re.fullmatch(r"[\d.]+", name) or (hints.says_data(stem) and not is_checkpoint):
        return False
    head = part.peek(name, HEAD_BYTES)
    if role_of(name) == "other":
        is_named = is_checkpoint or hints.says_model(stem)
        return is_named and hints.is_container_content(name, head)
    if is_text(head):
        return False
    return is_checkpoint or hints.says_model(stem) or has_weight_marks(part, name)


def _holds_a_run(folder: Folder, *, by_logs: bool) -> bool:
    """A save holds one step. A run holds a history, and logs."""
    own = _parse(folder.name).step
    names = [name for _, _, name in _state_files(folder) if not re.fullmatch(r"[\d.]+", name)]
    numbered = [parse_name(re.sub(r"[-_]\d+-of-\d+", "", name)) for name in names]
    steps = {each.step for each in numbered if each.step_kind != "unknown"}
    if len(steps) > 1 or any(holds_checkpoints(part) for _, part in _walk(folder)):
        return True
    if not by_logs:
        return False
    series = [each.series for each in numbered if each.step is not None and each.rank is None]
    return bool(
        steps - {own}
        or any(hints.says_checkpoint(each) and series.count(each) > 1 for each in series)
        or any(words_of(name) & {"best", "last", "latest", "final"} for name in names)
        or any(re.fullmatch(_LOG, name) for name in folder.files)
        or any(_is_run_level(name) for name in folder.folder_names)
    )


def _is_run_level(name: str) -> bool:
    return name in _RUN_FOLDERS or bool(hints.dates_in(name)) or hints.says_experiment(name)


def _has_only_begun(folder: Folder) -> bool:
    """A save that died before its first tensor."""
    names = [name for _, part in _walk(folder) for name in part.files]
    return not folder.error and all(n[0] == "." or generic.role_of(n) != "other" for n in names)


def _format_of(folder: Folder) -> str:
    if known := recognise(folder)[0]:
        return known
    names = [name for _, _, name in _state_files(folder)]
    is_torch = any(role_of(n) == "weights" and n not in generic.ARRAY_FILES for n in names)
    return torch_save.NAME if is_torch else generic.NAME


def _why_a_sweep(draft: RunDraft, saves: list[Save]) -> str | None:
    source = draft.folder.source
    if source is None:
        return "a listing shows no more than their names"
    if draft.folder.holds(SAVES_MARKER):
        return None
    saves = sorted(saves, key=lambda s: (s.step or 0, max(f.mtime_ns for f in s.files), s.name))
    saves = saves[-_COMPARED:]
    folders = [draft.unclaimed_folders[save.name] for save in saves]
    for name in (name for name in folders[-1].files if re.fullmatch(_SETTINGS, name)):
        if len({folder.peek(name, 65536) for folder in folders if name in folder.files}) > 1:
            return f"their {name} files differ"
    root = draft.folder.location
    scan = RunScan(name="", source=source, root=root, origin=root)
    read = [inspect(scan, save._replace(step=None)) for save in saves]
    steps = [save.step for save in read if save.step is not None]
    if len(steps) > 1:
        rising = sum(a < b for a, b in pairwise(steps))
        return None if 3 * rising >= 2 * (len(steps) - 1) else "the steps inside do not rise"
    if len(saves) > 1 and all(save.resumable is False for save in read):
        is_counted = all(save.step and save.step % 10 == 0 for save in saves)
        is_stamped = all(s.step is None and s.format != huggingface.NAME for s in saves)
        if not (is_counted or is_stamped):
            return "each holds a finished model and no step"
    return None

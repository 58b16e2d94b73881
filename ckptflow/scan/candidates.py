"""What a sub-folder that no format has taken holds, and what it would be as a save."""

import re
from collections import Counter
from collections.abc import Iterator

from ckptflow.formats import generic, torch_save
from ckptflow.formats.common import hints
from ckptflow.formats.common.content import HEAD_BYTES, is_text
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.hints import kind_of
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
from ckptflow.formats.table import FORMATS
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.scan.folder_saves import describe, holds_checkpoints, recognise

_MAX_FOLDERS = 64  # of one candidate, that are searched for model state
_MAX_FILES = 2000
_STATE_ROLES = ("weights", "optimizer")
_LOG = r"(?i).*(?:\.(?:log|out|err|csv)|tfevents.*)|(?:log|stdout|output)\.txt|checkpoint"
_RUN_FOLDERS = ("logs", "wandb", ".hydra", "tensorboard", "lightning_logs", "checkpoints", "ckpts")


def parse_candidate(name: str, format_name: str = torch_save.NAME) -> Name:
    masked = hints.without_ids(final_name(name))
    if hints.says_step(masked):  # what has been seen by then counts up with the step
        masked = re.sub(r"(?i)(tokens|samples)([-_]?)[\d.]+[kmbt]?(?![a-z])", r"\1\2*", masked)
    parsed = parse_folder_name(masked, FORMATS[format_name].folder_number)
    if parsed.series == final_name(name):
        if found := re.fullmatch(r"(?i)(snapshot|snap|save|state|chkpt)(\d{1,18})", masked):
            return Name(f"{found[1]}{{step}}", int(found[2]))
        if found := re.fullmatch(r"(?i)((?:checkpoint|ckpt|snapshot)[-_]).+", masked):
            return Name(f"{found[1]}*")
    return parsed


def series_of(name: str) -> str | None:
    """None if nothing in the name varies from save to save."""
    if not (re.search(r"\d", name) or hints.says_checkpoint(name)) or is_backup_name(name):
        return None
    series = parse_candidate(name).series
    is_data = hints.says_data(name) and not hints.says_step(name)
    return None if is_data or series == final_name(name) else series


def described(folder: Folder) -> Checkpoint:
    format_name = format_of(folder)
    parsed = parse_candidate(folder.name, format_name) if series_of(folder.name) else Name("*")
    return describe(folder, folder.name, format_name, parsed)


def outline(folder: Folder) -> frozenset[str]:
    """The kinds of its own entries. They spare a walk through folders that are plainly unlike."""
    if len(folder.files) + len(folder.folder_names) > _MAX_FILES:
        return frozenset()
    state = (name for name in folder.files if generic.role_of(name) in _STATE_ROLES)
    return frozenset(map(kind_of, [*state, *folder.folder_names]))


def _walk(folder: Folder) -> Iterator[tuple[str, Folder]]:
    """As `descend`, but it gives up on what is too large to be searched."""
    found = [("", folder)]
    for prefix, part in found:
        yield prefix, part
        if len(found) < _MAX_FOLDERS and len(part.folder_names) < _MAX_FILES:
            inner = part.subfolders.items()
            found += [(f"{prefix}{n}/", each) for n, each in inner if not hints.is_tool_folder(n)]


def _state_files(folder: Folder) -> Iterator[tuple[str, Folder, str]]:
    for prefix, part in _walk(folder):
        for name in part.files if len(part.files) < _MAX_FILES else ():
            if generic.role_of(prefix + name) in _STATE_ROLES:
                yield prefix + name, part, name


def state_kinds(folder: Folder) -> frozenset[str]:
    """The kinds of its files that may hold tensors; none unless a model is among them."""
    files = {kind_of(path): (path, part, name) for path, part, name in _state_files(folder)}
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


def holds_a_run(folder: Folder, *, by_logs: bool, twin: Folder | None = None) -> bool:
    """A save holds one step. A run holds a history, and logs."""
    own = parse_candidate(folder.name).step
    names = [name for _, _, name in _state_files(folder) if not re.fullmatch(r"[\d.]+", name)]
    # What every save of a series calls `step_3` is no step. A first save is its own twin.
    shared = {name for _, _, name in _state_files(twin)} if twin and own is not None else set()
    if (own or 0) % 10:  # it may be an experiment's number, and its like files a history
        kinds = Counter(map(kind_of, names))
        shared = {name for name in shared if kinds[kind_of(name)] < 2}
    counted = (n for n in names if n not in shared or hints.is_plain_save_name(n.partition(".")[0]))
    numbered = [parse_name(re.sub(r"[-_]\d+-of-\d+", "", name)) for name in counted]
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


def has_only_begun(folder: Folder) -> bool:
    """A save that died before its first tensor."""
    names = [name for _, part in _walk(folder) for name in part.files]
    return not folder.error and all(n[0] == "." or generic.role_of(n) != "other" for n in names)


def format_of(folder: Folder) -> str:
    if known := recognise(folder)[0]:
        return known
    names = [name for _, _, name in _state_files(folder)]
    is_torch = any(role_of(n) == "weights" and n not in generic.ARRAY_FILES for n in names)
    return torch_save.NAME if is_torch else generic.NAME

"""Decides which sub-folders are checkpoints, and describes each from its names and sizes."""

import re
from collections.abc import Sequence

from ckptflow.formats import custom, huggingface, torch_save
from ckptflow.formats.base import Evidence, Layout
from ckptflow.formats.common import hints
from ckptflow.formats.common.draft import RunDraft, size_problems
from ckptflow.formats.common.folders import Folder, describe_os_error
from ckptflow.formats.common.names import (
    Name,
    final_name,
    is_backup_name,
    is_numbered_save_name,
    is_save_name,
    parse_folder_name,
    parse_name,
)
from ckptflow.formats.common.roles import role_of
from ckptflow.formats.table import FORMATS
from ckptflow.model.checkpoints import FINAL_MODEL, SAVES_MARKER, Checkpoint, Problem
from ckptflow.scan.layouts import check_layout
from ckptflow.scan.patterns import Pattern, first_match
from ckptflow.text import some

_BYSTANDERS = (
    r"(?:\.git|\.cache|logs?|runs|wandb|tensorboard|lightning_logs)/.*"
    r"|[^/]*(?:\.log|\.out|\.err|\.jsonl|tfevents[^/]*)|\.env[^/]*|\.netrc"
)


def recognise(folder: Folder) -> tuple[str | None, Evidence]:
    for entry in FORMATS.values():
        if entry.recognise and (evidence := entry.recognise(folder)):
            return entry.name, evidence
    return None, Evidence.NONE


def holds_checkpoints(folder: Folder) -> bool:
    """Such a folder is a run, whatever else it holds. Numbered parts of one save do not count."""
    return any(
        is_numbered_save_name(final_name(name))
        and not any(name.startswith(entry.inner_folders) for entry in FORMATS.values())
        for name in (*folder.subfolders, *folder.links)
    )


def claim_folders(draft: RunDraft, patterns: Sequence[Pattern]) -> None:
    chosen: dict[str, tuple[str, Name]] = {}
    unrecognised, decorated = [], []
    for name, folder in draft.unclaimed_folders.items():
        final = final_name(name)
        format_name, evidence = recognise(folder)
        if matched := first_match(patterns, final):
            chosen[name] = format_name or custom.NAME, matched
        elif (folder.subfolders or folder.links) and holds_checkpoints(folder):
            continue
        elif format_name is None:
            unrecognised.append(name)
        elif is_save_name(final) or (final != name and evidence >= Evidence.TRAINING_STATE):
            chosen[name] = format_name, _parse(final, format_name)
        else:
            decorated.append((name, format_name, evidence))

    has_plain_names = any(is_numbered_save_name(name) for name in chosen)
    for name, format_name, evidence in decorated:
        final = final_name(name)
        parsed = _parse(final, format_name)
        # `step-100.backup` and `old-step-100` are somebody's copies, not the trainer's saves.
        is_foreign = _contains_save_name(final) and not hints.is_plain_save_name(final)
        is_copy = is_backup_name(final) or (has_plain_names and is_foreign)
        if is_copy and parsed.step is not None:
            draft.copies[name] = draft.unclaimed_folders.pop(name)
        elif evidence is Evidence.CERTAIN or (
            evidence is Evidence.TRAINING_STATE and _is_numbered(final, parsed, format_name)
        ):
            chosen[name] = format_name, parsed

    formats = {parsed.series: format_name for format_name, parsed in chosen.values()}
    for name in unrecognised:
        if format_name := _format_by_context(draft.unclaimed_folders[name], formats):
            chosen[name] = format_name, _parse(final_name(name), format_name)

    scripted = _saved_by_a_script(draft, [n for n in chosen if chosen[n][0] == huggingface.NAME])
    for name, (format_name, parsed) in chosen.items():
        folder = draft.unclaimed_folders.pop(name)
        draft.checkpoints.append(describe(folder, name, format_name, parsed, by_name=not scripted))


def _saved_by_a_script(draft: RunDraft, names: Sequence[str]) -> bool:
    """One `checkpoint-N` without the Trainer's files was cut short. Several are a script's own."""
    folders = [draft.unclaimed_folders[n] for n in names if huggingface.is_trainers_name(n)]
    if not folders or not all(huggingface.is_scripted(folder.files) for folder in folders):
        return False
    with_weights = sum(any(role_of(n) == "weights" for n in folder.files) for folder in folders)
    return with_weights > 1 or draft.folder.holds(SAVES_MARKER)


def _parse(name: str, format_name: str) -> Name:
    return parse_folder_name(name, FORMATS[format_name].folder_number)


def _contains_save_name(name: str) -> bool:
    return bool(re.search(r"(?:checkpoint|ckpt|step|iter|epoch)[-_=]?\d", name))


def _is_numbered(name: str, parsed: Name, format_name: str) -> bool:
    """`exp_3` with training state in it is a run that was saved flat, in any format."""
    if parsed.step is None:
        return False
    is_run_name = re.match(r"(?i)(?:run|exp|experiment|job|version|seed|fold|trial)[-_]?\d", name)
    return not is_run_name and (
        FORMATS[format_name].any_prefix or name.isdecimal() or _contains_save_name(name)
    )


def _format_by_context(folder: Folder, formats: dict[str, str]) -> str | None:
    """A save that died early is known by its siblings, or by its name alone."""
    name = final_name(folder.name)
    if formats and (format_name := formats.get(parse_name(name).series)):
        is_hollow = not any(part.files for _, part in folder.descend())
        # A tree's runs can be numbered like its saves, and one may hold a history of files.
        if is_hollow or is_numbered_save_name(name) or not folder.subfolders:
            return format_name
    # PEFT begins with a model card, and a rank on another host writes only its random state.
    has_begun = all(n[0] == "." or n == "README.md" or role_of(n) != "other" for n in folder.files)
    if folder.error or (has_begun and not folder.subfolders):
        for entry in FORMATS.values():
            if entry.folder_pattern and re.fullmatch(entry.folder_pattern, name):
                return entry.name
    return torch_save.NAME if folder.error and is_numbered_save_name(name) else None


def describe(
    folder: Folder, name: str, format_name: str, parsed: Name, *, by_name: bool = True
) -> Checkpoint:
    """Unless `by_name`, its name does not say which files it should hold."""
    own = FORMATS[format_name]
    parts = folder.descend()
    prefix = "" if name == FINAL_MODEL else f"{name}/"
    files = [
        entry
        for inner, part in parts
        for file in part.files
        if (entry := part.entry(file, own.role_of(inner + file), prefix + inner + file))
    ]
    if name == FINAL_MODEL:  # a run's root also holds what belongs to no checkpoint
        files = [file for file in files if not re.fullmatch(_BYSTANDERS, file.path)]
    files.sort()
    cut = len(prefix)
    paths = tuple([file.path[cut:] for file in files])
    verdict = check_layout(
        format_name, Layout(parsed.series if by_name else "", paths, folder.listed)
    )

    problems = _access_problems(parts, name)
    if not any(part.error for _, part in parts):
        problems += map(Problem._make, verdict.problems)  # plain, as they are stored
    problems += size_problems(files)
    if signs := [p for p in paths if hints.is_unfinished_sign(p.rpartition("/")[2])]:
        problems.insert(0, Problem("truncated", f"{signs[0]} marks it as being written"))
    staging = final_name(name) != name
    if staging:
        cause = f"{name} is a temporary name; the trainer renames it once the save is whole"
        problems.insert(0, Problem("truncated", cause))
    # Only a save that is not whole can be waiting for more; this spares a call for the others.
    is_unsure = problems or not own.known_content
    times = (part.modified_at() for _, part in parts) if is_unsure else ()
    return parsed.as_save(name, format_name)._replace(
        listed=folder.listed,
        files=tuple(files),
        problems=tuple(problems),
        is_folder=True,
        staging=staging,
        changed_at=max(filter(None, times), default=None),
        resumable=verdict.resumable,
        world_size=verdict.world_size,
        written_last=prefix + verdict.written_last if verdict.written_last else None,
    )


def _access_problems(parts: list[tuple[str, Folder]], name: str) -> list[Problem]:
    problems = []
    for inner, part in parts:
        if part.error:
            cause = describe_os_error(part.error)
            problems.append(Problem("unreadable", f"{name}/{inner}: {cause}"))
        if odd := sorted(inner + n for n in part.links + part.specials if role_of(n) != "other"):
            cause = "a special file, or a link to no file outside the run; put the data there"
            problems.append(Problem("unreadable", f"{some(odd)}: {cause}"))
    return problems

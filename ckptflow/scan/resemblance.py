"""Takes sibling folders that hold the same kinds of files for the saves of one run."""

import re
from collections.abc import Sequence

from ckptflow.formats import generic, guessed, huggingface
from ckptflow.formats.common import hints
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.names import (
    Name,
    final_name,
    is_backup_name,
    parse_name,
)
from ckptflow.formats.pointer_text import is_pointed_at
from ckptflow.formats.table import USER_NAMED
from ckptflow.model.checkpoints import FINAL_MODEL, SAVES_MARKER, Checkpoint
from ckptflow.scan.candidates import (
    COMPARED,
    format_of,
    has_only_begun,
    holds_a_run,
    parse_candidate,
    series_of,
    state_kinds,
    take_folders,
)
from ckptflow.scan.folder_saves import describe, is_taken_by_name
from ckptflow.scan.odd_names import claim_in_sequence, claim_named
from ckptflow.scan.sweeps import are_named_by_their_steps, note_a_sweep, note_one_run, why_a_sweep


def claim_alike(draft: RunDraft) -> None:
    if not (draft.unclaimed_folders or draft.copies):
        return
    groups: dict[str, list[str]] = {}
    for name in sorted(draft.unclaimed_folders):
        if (series := series_of(name)) and not _varies_a_setting(series):
            groups.setdefault(series, []).append(name)
    for series, names in groups.items():
        _claim_group(draft, series, names)
    _claim_stragglers(draft)
    if draft.checkpoints:
        claim_in_sequence(draft)
    else:
        alike = {name for names in groups.values() if len(names) > 1 for name in names}
        claim_named(draft, sorted(draft.unclaimed_folders.keys() - alike))


def needs_company(save: Checkpoint) -> bool:
    """Whether a folder that holds only this save would no longer take it for one."""
    is_folder = save.is_folder or save.outer_files is not None
    name = save.name.rpartition("/")[2]
    if save.format == guessed.NAME:
        return True
    if not is_folder:
        return save.format == generic.NAME and name.partition(".")[0].isdecimal()
    if save.name == FINAL_MODEL or save.format == USER_NAMED.name:
        return False
    if save.format == huggingface.NAME and huggingface.is_scripted(f.path for f in save.files):
        return huggingface.is_trainers_name(name) or not is_taken_by_name(name, save)
    return not (hints.is_plain_save_name(name) or is_taken_by_name(name, save))


def _varies_a_setting(series: str) -> bool:
    """`seed_{step}` does, while the 2 in `gpt_v2-{step}` is the same in every save."""
    return hints.says_experiment(re.sub(r"\{\w+\}|\*", "0", re.sub(r"\d", "x", series)))


def _claim_group(draft: RunDraft, series: str, names: list[str]) -> None:
    folders = draft.unclaimed_folders
    is_plain = all(hints.is_plain_save_name(final_name(name)) for name in names)
    if not is_plain and hints.says_data_folder(draft.folder.name):
        return
    # A data set has thousands of numbered folders, so a few speak for all.
    if not any(state_kinds(folders[name]) for name in {*names[:3], *names[-3:]}):
        return
    kinds = {name: state_kinds(folders[name]) for name in names}
    usual = max(kinds.values(), key=len)
    if not any(generic.role_of(path) == "weights" for path in usual):
        return  # `optimizer_3/` is a part of some other save
    members = [name for name in names if kinds[name] & usual or (is_plain and kinds[name])]
    # The first of a series has no twin yet, and counts as its own if its name says enough.
    twins = {name: [n for n in members[:2] if n != name][:1] or [name] for name in members}
    runs = [
        name
        for name in members
        if holds_a_run(folders[name], by_logs=not is_plain, twins=[folders[twins[name][0]]])
    ]
    if runs and not is_plain:
        if not are_named_by_their_steps(draft, members):
            return
        runs = []
    members = [name for name in members if name not in runs]
    begun = [name for name in names if not kinds[name] and has_only_begun(folders[name])]
    if not members or not (is_plain or _has_company(draft, [*members, *begun])):
        return
    usual_format = format_of(folders[max(members, key=lambda name: len(kinds[name]))])
    formats = {name: format_of(folders[name]) for name in members}
    formats |= dict.fromkeys(begun, usual_format)
    saves = [describe(folders[n], n, each, parse_candidate(n, each)) for n, each in formats.items()]
    if not (is_plain or all(hints.says_step(name) for name in members)):
        if why := why_a_sweep(draft, saves[: len(members)]):
            note_a_sweep(draft, members, why)
            return
        note_one_run(draft, members)
    take_folders(draft, saves)


def _has_company(draft: RunDraft, names: Sequence[str]) -> bool:
    if len(names) > 1 or draft.folder.holds(SAVES_MARKER) or is_pointed_at(draft, names):
        return True
    if hints.says_checkpoint(draft.folder.name) and re.fullmatch(r"0\d{3,}|\d+00", names[0]):
        return True  # the first of `checkpoints/000100`, `000200` and so on
    # Such as `lora-3-state/` beside `lora-3.safetensors`.
    step = parse_candidate(names[0]).step
    return step is not None and any(
        parse_name(save.name).step == step for save in draft.checkpoints
    )


def _claim_stragglers(draft: RunDraft) -> None:
    """`final` or an id without a digit, beside saves that hold the same files."""
    saves = [save for save in draft.checkpoints if save.is_folder]
    is_marked = not saves and draft.folder.holds(SAVES_MARKER)
    if not (saves or is_marked):
        return
    by_length = {len(s.name): s for s in saves if hints.without_ids(s.name) != s.name}
    known = {hints.kind_of(f.path.partition("/")[2]) for s in saves[-COMPARED:] for f in s.files}
    for name, folder in list(draft.unclaimed_folders.items()):
        like = by_length.get(len(name))
        if not (like or hints.is_save_word_name(name)) or is_backup_name(name):
            continue
        kinds = state_kinds(folder)
        if kinds and (is_marked or kinds <= known) and not holds_a_run(folder, by_logs=True):
            format_name = format_of(folder)
            parsed = Name(like.series) if like else parse_candidate(name, format_name)
            take_folders(draft, [describe(folder, name, format_name, parsed)])

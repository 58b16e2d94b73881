"""Takes sibling folders that hold the same kinds of files for the saves of one run."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from ckptflow.formats import custom, generic, guessed, huggingface, torch_save
from ckptflow.formats.common import hints
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.names import final_name, is_backup_name, is_save_name, parse_name
from ckptflow.formats.pointer_text import is_pointed_at
from ckptflow.model.checkpoints import FINAL_MODEL, SAVES_MARKER, Checkpoint
from ckptflow.scan.candidates import (
    described,
    format_of,
    has_only_begun,
    holds_a_run,
    outline,
    parse_candidate,
    series_of,
    state_kinds,
)
from ckptflow.scan.folder_saves import describe
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan
from ckptflow.scan.sisters import is_a_part
from ckptflow.text import some

_COMPARED = 7
_MAX_NAMED = 200  # sibling folders without a number that are looked into
_SETTINGS = (
    r"(?:(?:run|train|training|exp)_)?"
    r"(?:config|cfg|conf|args|flags|hparams|hyperparam(?:eter)?s|params|opts?|options|settings)"
    r"\.(?:json|ya?ml|toml|txt|gin|ini)"
)
# What a save's own settings file says of that save.
_PROGRESS = (
    rb"(?i)(?<!\w)(?:(?:global_|current_|start_)?(?:step|epoch|iter(?:ation)?)"
    rb"|time(?:stamp)?|date|resume\w*|load_path)[\"']?\s*[:=][^,\n]*"
)


def claim_alike(draft: RunDraft) -> None:
    groups: dict[str, list[str]] = {}
    for name in sorted(draft.unclaimed_folders):
        if (series := series_of(name)) and not _varies_a_setting(series):
            groups.setdefault(series, []).append(name)
    for names in groups.values():
        _claim_group(draft, names)
    if draft.checkpoints:
        _claim_stragglers(draft)
    elif draft.unclaimed_folders and not draft.folder.listed:
        alike = {name for names in groups.values() if len(names) > 1 for name in names}
        others = draft.unclaimed_folders.keys() - alike
        _claim_named(draft, sorted(filter(_may_name_a_save, others)))


def needs_company(save: Checkpoint) -> bool:
    """Whether a folder that holds only this save would no longer take it for one."""
    is_folder = save.is_folder or save.outer_files is not None
    name = save.name.rpartition("/")[2]
    if save.format == guessed.NAME:
        return True
    if not is_folder:
        return save.format == generic.NAME and name.partition(".")[0].isdecimal()
    if save.name == FINAL_MODEL or save.format == custom.NAME:
        return False
    if save.format == huggingface.NAME and huggingface.is_scripted(f.path for f in save.files):
        return huggingface.is_trainers_name(name) or not is_save_name(name)
    if save.format in (torch_save.NAME, generic.NAME):
        return not hints.is_plain_save_name(name)
    is_export = save.resumable is False and save.format in (huggingface.NAME, "dcp")
    return (is_export or parse_name(name).step is None) and not is_save_name(name)


def _varies_a_setting(series: str) -> bool:
    """`seed_{step}` does, while the 2 in `gpt_v2-{step}` is the same in every save."""
    return hints.says_experiment(re.sub(r"\{\w+\}|\*", "0", re.sub(r"\d", "x", series)))


def _claim_group(draft: RunDraft, names: list[str]) -> None:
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
    twins = {n: folders[members[n == members[0] and len(members) > 1]] for n in members}
    runs = [n for n in members if holds_a_run(folders[n], by_logs=not is_plain, twin=twins[n])]
    if runs and not is_plain:
        # Names that are the steps inside outweigh a log that each of them holds.
        if any(holds_a_run(folders[name], by_logs=False, twin=twins[name]) for name in runs):
            return
        read = _with_steps(draft, members[-3:-1] or members)
        if not all(step and step == parse_candidate(name).step for name, step in read.items()):
            return
        runs = []
    members = [name for name in members if name not in runs]
    begun = [name for name in names if not kinds[name] and has_only_begun(folders[name])]
    if not members or not (is_plain or _has_company(draft, [*members, *begun])):
        return
    is_vouched = draft.folder.holds(SAVES_MARKER) or is_pointed_at(draft, members)
    is_sure = is_plain or is_vouched or all(map(hints.says_step, members))
    if not (is_sure or _are_one_run(draft, members, _why_a_sweep(draft, members))):
        return
    usual_format = format_of(folders[max(members, key=lambda name: len(kinds[name]))])
    for name in (*members, *begun):
        own = usual_format if name in begun else format_of(folders[name])
        draft.checkpoints.append(describe(folders.pop(name), name, own, parse_candidate(name, own)))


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
    """`final`, `emergency` or an id without a digit, beside saves that hold the same files."""
    saves = [save for save in draft.checkpoints if save.is_folder]
    others = {**draft.unclaimed_folders, **draft.copies}
    ids = {len(s.name): s.series for s in saves if hints.without_ids(s.name) != s.name}
    paths = (file.path.partition("/")[2] for save in saves[-_COMPARED:] for file in save.files)
    known = set(map(hints.kind_of, paths))
    tops = {kind.partition("/")[0] for kind in known}
    for name, folder in sorted(others.items()) if saves and len(others) <= _MAX_NAMED else ():
        is_named = (len(name) in ids or hints.is_save_word_name(name)) and name not in draft.copies
        if not (is_named or _may_name_a_save(name)) or not outline(folder) & tops:
            continue
        if not set() < state_kinds(folder) <= known or holds_a_run(folder, by_logs=True):
            continue
        save = described(folder)
        if is_named or _fits_among(draft, save, saves):
            draft.unclaimed_folders.pop(name, None)
            draft.checkpoints.append(save._replace(series=ids.get(len(name), save.series)))


def _fits_among(draft: RunDraft, save: Checkpoint, saves: Sequence[Checkpoint]) -> bool:
    """A copy or an export has the step of its original, or was made after later saves."""
    read = _inspected(draft, save)
    step = read.step or (save.step if hints.says_save(save.name) else None)
    if step is None or (read.step_kind == "epoch") != (saves[-1].step_kind == "epoch"):
        return False
    fits = [
        each.step != step and (each.step < step) == (_written_at(each) < _written_at(save))
        for each in saves
        if each.step is not None
    ]
    return bool(fits) and all(fits)


def _claim_named(draft: RunDraft, names: Sequence[str]) -> None:
    """Folders that differ in words are mostly experiments, so only evidence makes them saves."""
    folders, is_marked = draft.unclaimed_folders, draft.folder.holds(SAVES_MARKER)
    if not is_marked:
        outlines = {name: outline(folders[name]) for name in names if len(names) <= _MAX_NAMED}
        counts = Counter(filter(None, outlines.values()))
        names = [name for name in outlines if counts[outlines[name]] > 1]
    kinds = {}
    for name in names:
        has_holder = any(map(hints.is_save_holder, folders[name].folder_names))
        if has_holder or holds_a_run(folders[name], by_logs=True):
            if not is_marked:
                return  # one run among them settles it, so a tree of runs costs one look
        elif found := state_kinds(folders[name]):
            kinds[name] = found
    names = list(kinds)
    if not is_marked:
        if len(set(kinds.values())) != 1 or _other_settings(draft, names):
            return
        gaps = [b - a for a, b in pairwise(filter(None, _with_steps(draft, names).values()))]
        is_shown = (len(gaps) > 1 and len(set(gaps)) == 1) or is_pointed_at(draft, names)
        why = None if is_shown else "their names differ in words"
        if min(gaps, default=0) <= 0 or not _are_one_run(draft, names, why):
            return
    draft.checkpoints += [described(folders.pop(name)) for name in names]


def _may_name_a_save(name: str) -> bool:
    is_other = hints.says_data_folder(name) or hints.says_input(name) or hints.is_tool_folder(name)
    return not (is_other or is_backup_name(name) or hints.says_experiment(name) or is_a_part(name))


def _why_a_sweep(draft: RunDraft, names: Sequence[str]) -> str | None:
    """Each experiment must come back to an empty disk, and of one run only the latest does."""
    if draft.folder.listed:
        return "a listing shows no more than their names"
    if name := _other_settings(draft, names):
        return f"their {name} files differ"
    steps = list(filter(None, _with_steps(draft, names).values()))
    rising = sum(a < b for a, b in pairwise(steps))
    return None if 3 * rising >= 2 * (len(steps) - 1) else "the steps inside do not rise"


def _other_settings(draft: RunDraft, names: Sequence[str]) -> str | None:
    folders = [draft.unclaimed_folders[name] for name in names[-_COMPARED:]]
    for name in (name for name in folders[-1].files if re.fullmatch(_SETTINGS, name)):
        texts = (folder.peek(name, 65536) for folder in folders if name in folder.files)
        if len({re.sub(_PROGRESS, b"", text) for text in texts}) > 1:
            return name
    return None


def _with_steps(draft: RunDraft, names: Sequence[str]) -> dict[str, int | None]:
    """The newest folders in order, with the steps that their files hold."""
    saves = [described(draft.unclaimed_folders[name]) for name in names]
    saves.sort(key=lambda save: (save.step or 0, _written_at(save)))
    return {save.name: _inspected(draft, save).step for save in saves[-_COMPARED:]}


def _inspected(draft: RunDraft, save: Checkpoint) -> Checkpoint:
    """Without the step of its name."""
    source, root, save = draft.folder.source, draft.folder.location, save._replace(step=None)
    if source is None:
        return save
    return inspect(RunScan(name="", source=source, root=root, origin=root), save)


def _written_at(save: Checkpoint) -> int:
    return max((file.mtime_ns for file in save.files), default=0)


def _are_one_run(draft: RunDraft, names: Sequence[str], why_not: str | None) -> bool:
    """Says which reading is taken, and how to get the other."""
    place = draft.folder.location
    reading = (
        f"separate runs, since {why_not}. If they are the saves of one run, set `patterns` in the "
        f"config or create the empty file {place}/{SAVES_MARKER}"
        if why_not
        else "the saves of one run, since they hold the same kinds of files. If they are "
        f"separate experiments, give '{place}/*' as the source"
    )
    draft.notes += [f"{some(names, 3)} are taken for {reading}"] if len(names) > 1 else []
    return not why_not

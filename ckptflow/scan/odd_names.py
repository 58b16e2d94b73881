"""Saves in folders whose names follow no pattern. Only the steps inside can speak for them."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from ckptflow.formats.common import hints
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.names import (
    is_backup_name,
)
from ckptflow.formats.pointer_text import is_pointed_at
from ckptflow.model.checkpoints import SAVES_MARKER
from ckptflow.scan.candidates import (
    COMPARED,
    described,
    holds_a_run,
    kinds_in,
    outline,
    state_kinds,
    take_folders,
    written_at,
)
from ckptflow.scan.sisters import is_a_part
from ckptflow.scan.sweeps import note_a_sweep, note_one_run, other_settings, with_steps

_MAX_NAMED = 200  # sibling folders without a number that are looked into


def claim_in_sequence(draft: RunDraft) -> None:
    """`emergency` or `step_300_preempted`: the saves' files, and a step that fits among theirs."""
    saves = [save for save in draft.checkpoints if save.is_folder and save.step is not None]
    others = {**draft.unclaimed_folders, **draft.copies}
    if not saves or draft.folder.listed or len(others) > _MAX_NAMED:
        return
    layouts = {kinds_in(save) for save in saves[-COMPARED:]}
    outlines = [{kind.partition("/")[0] for kind in kinds} for kinds in layouts if kinds]
    for name, folder in sorted(others.items()):
        if not _may_name_a_save(name) or not any(tops <= outline(folder) for tops in outlines):
            continue
        kinds = state_kinds(folder)
        if not kinds or kinds not in layouts or holds_a_run(folder, by_logs=True):
            continue
        save = described(folder)
        [read] = with_steps(draft, [save])
        if read.step is None or (read.step_kind == "epoch") != (saves[-1].step_kind == "epoch"):
            continue
        # A copy or an export has the step of its original, or was made after later saves.
        if all(
            each.step != read.step
            and ((each.step or 0) < read.step) == (written_at(each) < written_at(save))
            for each in saves
        ):
            draft.unclaimed_folders[name] = folder
            take_folders(draft, [save])
            draft.notes.append(
                f"{name} is taken for a save, since it has the files of {saves[-1].name} and a "
                "step of its own. If it is another experiment, move it out of this folder"
            )


def claim_named(draft: RunDraft, names: Sequence[str]) -> None:
    """Folders that differ in words are mostly experiments, so only evidence makes them saves."""
    folders, is_marked = draft.unclaimed_folders, draft.folder.holds(SAVES_MARKER)
    names = list(filter(_may_name_a_save, names))
    if not (is_marked or 1 < len(names) <= _MAX_NAMED) or draft.folder.source is None:
        return
    if not is_marked:
        outlines = {name: outline(folders[name]) for name in names}
        counts = Counter(filter(None, outlines.values()))
        names = [name for name in names if counts[outlines[name]] > 1]
    kinds = {}
    for name in names:
        folder = folders[name]
        has_holder = any(map(hints.is_save_holder, folder.folder_names))
        if has_holder or holds_a_run(folder, by_logs=True):
            if not is_marked:
                return  # one run among them settles it, so a tree of runs costs one look
        elif found := state_kinds(folder):
            kinds[name] = found
    names = list(kinds)
    if len(set(kinds.values())) > 1 and not is_marked:
        return
    saves = [described(folders[name]) for name in names]
    if len(saves) > 1 and not is_marked:
        if other_settings(draft, saves):
            return
        steps = [save.step for save in with_steps(draft, saves) if save.step is not None]
        gaps = {b - a for a, b in pairwise(steps)}
        is_regular = len(steps) > 2 and len(gaps) == 1
        if not gaps or min(gaps) <= 0:
            return
        if not (is_regular or is_pointed_at(draft, names)):
            note_a_sweep(draft, names, "their names differ in words")
            return
        note_one_run(draft, names)
    if len(saves) > 1 or is_marked:
        take_folders(draft, saves)


def _may_name_a_save(name: str) -> bool:
    is_other = hints.says_data_folder(name) or hints.says_input(name) or hints.is_tool_folder(name)
    return not (is_other or is_backup_name(name) or hints.says_experiment(name) or is_a_part(name))

"""Reads one folder as a run: its saves, state files and per-rank sub-folders."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ckptflow.formats import custom
from ckptflow.formats.base import Evidence
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder, describe_os_error
from ckptflow.formats.common.hints import NO_RUNS
from ckptflow.formats.common.names import Name
from ckptflow.formats.pointer_text import claim_pointers
from ckptflow.formats.table import FORMATS
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, Pointer, RunProblem
from ckptflow.scan.companions import attach_files, attach_from_folders
from ckptflow.scan.folder_saves import claim_folders, describe, holds_checkpoints, recognise
from ckptflow.scan.guessing import Guesses
from ckptflow.scan.linked_saves import drop_unclaimed, follow_files, follow_links
from ckptflow.scan.patterns import Pattern, first_match
from ckptflow.scan.resemblance import claim_alike
from ckptflow.scan.sisters import sister_folders
from ckptflow.scan.unfinished import apply_signs, sign_of, unfinished

_RANK_FOLDER = r"(?:(?:global|mp|tp)_)?rank[-_]?(\d{1,6})(?:_pp_rank_(\d{1,4}))?"


def read_tree(
    top: Folder, patterns: Sequence[Pattern], narrow: Callable[[Folder], object] | None = None
) -> Iterator[tuple[str, RunDraft]]:
    """Every folder that is not part of a checkpoint, with its path from `top` and a final slash.

    `narrow` sees each folder first. The caller may take sub-folders out of a draft.
    """
    pending: list[tuple[str, Folder, str | None]] = [("", top, None)]
    guesses = Guesses()
    while pending:
        prefix, folder, sign = pending.pop()
        if narrow:
            narrow(folder)
        draft = read_folder(folder, patterns)
        if sign := sign or (sign_of(folder) if prefix else None):
            draft.checkpoints = [unfinished(save, sign) for save in draft.checkpoints]
        if sign or not guesses.holds_back(prefix, draft):
            yield prefix, draft
        below = sorted(draft.unclaimed_folders.items(), reverse=True)
        pending += [(f"{prefix}{name}/", child, sign) for name, child in below]
        folder.release()
    yield from guesses.made()


def read_folder(
    folder: Folder, patterns: Sequence[Pattern], named_file: str | None = None, root: str = ""
) -> RunDraft:
    """`root` is the run's folder, if this is one rank's."""
    root = root or folder.location
    follow_links(folder, root, patterns)
    draft = RunDraft(folder, named_file)
    if folder.error:
        cause = f"the folder {describe_os_error(folder.error)}"
        draft.problems.append(RunProblem(".", "unreadable", f"{folder.name}: {cause}"))
        return draft
    format_name, evidence = recognise(folder)
    if format_name and evidence >= Evidence.TRAINING_STATE and not holds_checkpoints(folder):
        follow_files(folder, root)
        draft.checkpoints.append(describe(folder, FINAL_MODEL, format_name, Name(FINAL_MODEL)))
        draft.unclaimed_files.clear()
        draft.unclaimed_folders.clear()
        return draft

    draft.unclaimed_folders = {
        n: child for n, child in draft.unclaimed_folders.items() if _may_hold_saves(child)
    }
    claim_folders(draft, patterns)
    for name in sorted(draft.unclaimed_files) if patterns else ():
        if parsed := first_match(patterns, name):
            draft.add(parsed.as_save(name, custom.NAME), {name: "weights"})
    for entry in FORMATS.values():
        if entry.claim and (draft.unclaimed_files or draft.checkpoints):
            entry.claim(draft)
    claim_alike(draft)
    if named_file and not (draft.checkpoints or folder.listed):
        Guesses().make(draft)
    _drop_namesakes(draft)
    claim_pointers(draft)
    attach_files(draft)
    drop_unclaimed(draft)
    _merge_ranks(draft, patterns)
    read = partial(read_folder, patterns=patterns, root=root)
    sisters = sister_folders(draft, read)
    for name, inner in sisters.items():
        draft.checkpoints += [relocate(save, f"{name}/") for save in inner.checkpoints]
        _absorb(draft, name, inner)
    attach_from_folders(draft, lambda child: bool(read(child).checkpoints))
    apply_signs(draft)
    if draft.checkpoints:
        _report_unreadable_folders(draft)
    return draft


def _may_hold_saves(folder: Folder) -> bool:
    return not (
        folder.name.startswith(".")
        or folder.name in NO_RUNS
        or folder.is_environment
        or any(e.is_scratch_folder(folder) for e in FORMATS.values() if e.is_scratch_folder)
    )


def _drop_namesakes(draft: RunDraft) -> None:
    """A bundle's prefix can also be a file's or a folder's name. The later find is left alone."""
    names = [save.name for save in draft.checkpoints if not save.listed]
    if len(set(names)) < len(names):
        first = {save.name: save for save in reversed(draft.checkpoints)}
        draft.checkpoints = list(reversed(first.values()))


def _merge_ranks(draft: RunDraft, patterns: Sequence[Pattern]) -> None:
    found = [
        m for n in draft.unclaimed_folders if "rank" in n and (m := re.fullmatch(_RANK_FOLDER, n))
    ]
    numbers = [int(match[1]) for match in found]
    # rank_4, rank_8 and rank_16 are a sweep over LoRA ranks.
    if len(numbers) > 1 and all(number > 1 and number.bit_count() == 1 for number in numbers):
        return
    for match in sorted(found, key=lambda match: match[0]):
        name = match[0]
        inner = read_folder(draft.unclaimed_folders[name], patterns, root=draft.folder.location)
        is_run = any(
            s.name == FINAL_MODEL or not FORMATS[s.format].saves_per_rank for s in inner.checkpoints
        )
        if is_run or not (inner.checkpoints or inner.state_files):
            continue
        rank = int(match[1]) + int(match[2] or 0) * (max(numbers) + 1)
        family = re.sub(r"\d+", "{rank}", name)
        for save in inner.checkpoints:
            moved = relocate(save, f"{name}/")
            draft.checkpoints.append(
                moved._replace(rank=rank, family=f"{family}/{save.family or save.series}")
            )
        _absorb(draft, name, inner)


def _absorb(draft: RunDraft, name: str, inner: RunDraft) -> None:
    """Takes over all but the saves of the sub-folder `name`."""
    draft.pointers += [Pointer(f"{name}/{path}", f"{name}/{to}") for path, to in inner.pointers]
    draft.state_files += [file._replace(path=f"{name}/{file.path}") for file in inner.state_files]
    draft.problems += [
        RunProblem(f"{name}/{path}", kind, f"{name}/{message}")
        for path, kind, message in inner.problems
    ]
    del draft.unclaimed_folders[name]
    draft.unclaimed_folders |= {f"{name}/{n}": sub for n, sub in inner.unclaimed_folders.items()}
    draft.notes += inner.notes
    draft.links += [f"{name}/{link}" for link in inner.links]
    draft.followed |= {f"{name}/{link}": to for link, to in inner.followed.items()}


def relocate(save: Checkpoint, prefix: str) -> Checkpoint:
    """The save as a folder further up sees it."""
    if not prefix:
        return save
    return save._replace(
        name=prefix[:-1] if save.name == FINAL_MODEL else prefix + save.name,
        series=prefix + save.series,
        family=save.family and prefix + save.family,
        files=tuple(file._replace(path=prefix + file.path) for file in save.files),
        written_last=save.written_last and prefix + save.written_last,
    )


def _report_unreadable_folders(draft: RunDraft) -> None:
    for name, child in list(draft.unclaimed_folders.items()):
        if child.error:
            del draft.unclaimed_folders[name]
            cause = f"{name}: the folder {describe_os_error(child.error)}"
            draft.problems.append(RunProblem(name, "unreadable", cause))

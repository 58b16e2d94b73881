"""Saves that a Git LFS listing names, read by the same rules as a tree on disk."""

from collections.abc import Sequence

from ckptflow.formats.common.damage import MAX_LISTING_BYTES, DamageError
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint
from ckptflow.scan.lfs_listing import parse_listing
from ckptflow.scan.patterns import Pattern
from ckptflow.scan.runs import read_tree, relocate


def claim_listing(
    draft: RunDraft, name: str, patterns: Sequence[Pattern], *, in_clone: bool
) -> None:
    """Add a listing's saves to the draft. In a clone, whatever is on disk outranks them."""
    try:
        paths = parse_listing(draft.folder.read(name, MAX_LISTING_BYTES))
    except DamageError as error:
        draft.take_state_file(name)
        draft.refuse_state_file(name, error.cause)
        return
    saves = _saves_in(paths, patterns)
    if in_clone:
        taken = {save.name for save in draft.checkpoints}
        saves = [s for s in saves if s.name not in taken and not _is_on_disk(draft.folder, s)]
    if saves:
        draft.take_state_file(name)
        draft.checkpoints += saves


def _saves_in(paths: list[str], patterns: Sequence[Pattern]) -> list[Checkpoint]:
    saves = [
        relocate(save, prefix)
        for prefix, draft in read_tree(Folder.from_paths(paths), patterns)
        for save in draft.checkpoints
    ]
    # A pattern without a slash matches at any depth, so it may repeat a path that has one.
    deeper = {save.name.rpartition("/")[2] for save in saves if "/" in save.name}
    return [save for save in saves if save.is_folder or save.name not in deeper]


def _is_on_disk(folder: Folder, save: Checkpoint) -> bool:
    if save.is_folder and save.name != FINAL_MODEL:
        return folder.holds(save.name)
    return any(folder.holds(file.path) for file in save.files)

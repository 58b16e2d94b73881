"""Saves that a Git LFS listing names, read by the same rules as a tree on disk."""

import os
from collections.abc import Sequence

from ckptflow.formats.base import Site
from ckptflow.formats.damage import MAX_LISTING_BYTES, DamageError
from ckptflow.formats.folders import Folder
from ckptflow.formats.lfs_listing import parse_listing
from ckptflow.model.saves import FINAL_MODEL, Save
from ckptflow.scan.patterns import Pattern
from ckptflow.scan.runs import read_tree, relocate


def claim_listing(site: Site, name: str, patterns: Sequence[Pattern], *, in_clone: bool) -> None:
    """Add a listing's saves to the site. In a clone, whatever is on disk outranks them."""
    try:
        paths = parse_listing(site.folder.read(name, MAX_LISTING_BYTES))
    except DamageError as error:
        site.take_state_file(name)
        site.refuse_state_file(name, error.cause)
        return
    saves = _saves_in(paths, patterns)
    if in_clone:
        taken = {save.name for save in site.saves}
        root = site.folder.location or ""
        saves = [save for save in saves if save.name not in taken and not _is_on_disk(root, save)]
    if saves:
        site.take_state_file(name)
        site.saves += saves


def _saves_in(paths: list[str], patterns: Sequence[Pattern]) -> list[Save]:
    saves = [
        relocate(save, prefix)
        for prefix, site in read_tree(Folder.from_paths(paths), patterns)
        for save in site.saves
    ]
    # A pattern without a slash matches at any depth, so it may repeat a path that has one.
    deeper = {save.name.rpartition("/")[2] for save in saves if "/" in save.name}
    return [save for save in saves if save.is_folder or save.name not in deeper]


def _is_on_disk(root: str, save: Save) -> bool:
    paths = (
        [save.name]
        if save.is_folder and save.name != FINAL_MODEL
        else [file.path for file in save.files]
    )
    return any(os.path.lexists(os.path.join(root, path)) for path in paths)

"""Lets links that lead out of a run folder, as to a larger disk, stand for what they lead to.

The choice depends on the run folder alone, so a run looks the same in a tree and by itself.
"""

import re
from collections.abc import Sequence

from ckptflow.formats.common import hints
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.loose_files import is_data_name
from ckptflow.formats.common.names import is_save_name, parse_name
from ckptflow.formats.common.roles import role_of
from ckptflow.scan.folder_saves import holds_checkpoints
from ckptflow.scan.links import nearest_of
from ckptflow.scan.patterns import Pattern, first_match
from ckptflow.sources.uris import lies_in

MAX_LINKS = 1000  # a folder with more links than this is a data set

_HUB_CACHE = r"/(?:models|datasets)--[^/]+/(?:blobs|snapshots)/"  # downloads, and no saves


def follow_links(folder: Folder, root: str, patterns: Sequence[Pattern]) -> None:
    """Those in a run's folder that may be saves, and those that are files of its saves."""
    if folder.links:
        _follow_saves(folder, root, patterns)
    for name, child in folder.subfolders.items():
        if _may_name_a_folder(name, patterns) and not holds_checkpoints(child):
            follow_files(child, root)


def follow_files(save: Folder, root: str) -> None:
    """Only files that a trainer loads. Any other link is no part of the save."""
    for _, part in save.descend():
        for name in [name for name in part.links if role_of(name) != "other"]:
            kind, target = part.target_of(name)
            if kind == "file" and _lies_elsewhere(target, root):
                part.follow(name, kind, target)


def drop_unclaimed(draft: RunDraft) -> None:
    """What is no save is a link like any other: it is not searched for runs."""
    for name in draft.folder.followed:
        if name in draft.unclaimed_files or name in draft.unclaimed_folders:
            draft.unclaimed_files.discard(name)
            draft.unclaimed_folders.pop(name, None)
            draft.links.append(name)
            del draft.followed[name]


def _follow_saves(folder: Folder, root: str, patterns: Sequence[Pattern]) -> None:
    names = [name for name in folder.links if name[0] != "." and not hints.says_input(name)]
    if len(names) > MAX_LINKS:
        names = [n for n in names if _counts_saves(n) or first_match(patterns, n)]
    found = []
    for name in names:
        kind, target = folder.target_of(name)
        if kind not in ("file", "folder") or not _lies_elsewhere(target, root):
            continue
        may_name = _may_name_a_folder if kind == "folder" else _may_name_a_file
        if may_name(name, patterns):
            found.append((name, kind, target))
    # Of several links to one save, the numbered one is the save and the others are its aliases.
    found.sort(key=lambda link: (link[1] == "file", _alias_rank(link[0], link[2]), link[0]))
    taken: set[str] = set()
    for name, kind, target in found:
        # Tools that store by content give equal files of different saves one target.
        is_own = kind == "file" and parse_name(name).step is not None
        if is_own or not nearest_of(target, taken):
            folder.follow(name, kind, target)
            taken.add(target)


def _alias_rank(name: str, target: str) -> tuple[bool, bool]:
    return parse_name(name).step is None, not target.endswith(f"/{name}")


def _lies_elsewhere(target: str, root: str) -> bool:
    """Outside the run folder or in a hidden folder of it, such as .dvc, which no scan enters."""
    if lies_in(root, target) or re.search(_HUB_CACHE, target):
        return False
    return not lies_in(target, root) or target.startswith(f"{root.removesuffix('/')}/.")


def _counts_saves(name: str) -> bool:
    return hints.says_step(name) or hints.says_checkpoint(name)


def _may_name_a_folder(name: str, patterns: Sequence[Pattern]) -> bool:
    if is_save_name(name) or first_match(patterns, name):
        return True
    is_numbered = name.isdecimal() or _counts_saves(name)
    return is_numbered and parse_name(name).step is not None and not hints.says_data(name)


def _may_name_a_file(name: str, patterns: Sequence[Pattern]) -> bool:
    """The formats decide, as for any file."""
    if first_match(patterns, name):
        return True
    return not is_data_name(name) and (role_of(name) != "other" or not hints.is_plain_file(name))

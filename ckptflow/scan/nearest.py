"""Keeps a scan for one run out of the data sets that lie in its folder."""

from collections.abc import Sequence

from ckptflow.formats.common import hints
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import parse_name, words_of
from ckptflow.scan.companions import MOST_COMPANIONS
from ckptflow.scan.patterns import Pattern, first_match

_MANY_FOLDERS = 200
_MANY_NAMES = 5000


def leave_data_alone(folder: Folder, patterns: Sequence[Pattern], *, by_name: bool) -> bool:
    """Whether it has forgotten any sub-folder. With `by_name`, its name may be enough."""

    def may_be_a_save(name: str) -> bool:
        """NeMo's names, for one, count `consumed_samples`."""
        is_counted = parse_name(name).step is not None or hints.dates_in(name)
        return bool(is_counted or first_match(patterns, name))

    names = [name for name in folder.folder_names if by_name and _is_named_like_data(name)]
    names = [
        n for n in names if not (may_be_a_save(n) or _may_hold_parts(folder.subfolders.get(n)))
    ]
    folder.forget(names)
    crowded = [
        name
        for name, child in folder.subfolders.items()
        if _is_crowded(child) and not may_be_a_save(name)
    ]
    folder.forget(crowded)
    return bool(names or crowded)


def _may_hold_parts(folder: Folder | None) -> bool:
    """Such as a data loader's position at each save."""
    return bool(folder and not folder.folder_names and len(folder.files) < MOST_COMPANIONS)


def _is_named_like_data(name: str) -> bool:
    # A pipeline that is saved at the run's root has a folder for its tokenizer.
    return hints.says_data_folder(name) and "tokenizer" not in words_of(name)


def _is_crowded(folder: Folder) -> bool:
    """With more than any run holds, and nothing that is named like a save."""
    if len(folder.folder_names) < _MANY_FOLDERS and len(folder.files) < _MANY_NAMES:
        return False
    if hints.says_save(folder.name):
        return False
    names = [*folder.folder_names, *folder.files]
    sample = names[:: max(1, len(names) // 50)]
    is_counted = folder.folder_names and all(name.isdecimal() for name in sample)
    if is_counted and not hints.says_data(folder.name):
        return False  # Orbax's steps
    return not any(hints.says_save(n) or n.startswith("version_") for n in sample)

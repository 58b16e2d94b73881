"""Moves a save out of sight, and back, by renaming alone. `sources/aside.py` has the names.

A save may be several files, so one rename decides for all. After a crash, one that is `gone`
deletes them all, else one that is set aside takes all along, and else all go back.
"""

import errno
import os
import shutil
from collections.abc import Container, Sequence
from contextlib import suppress
from itertools import count, filterfalse
from pathlib import Path

from ckptflow.formats.rules import move_order
from ckptflow.log import log
from ckptflow.model.checkpoints import OWN_PREFIX, Aside, AsideKind
from ckptflow.sources.aside import (
    COPY_DIGITS,
    FOLDER,
    Entry,
    State,
    entries_by_key,
    entry_name,
    kind_of,
)
from ckptflow.sources.locations import LOCAL
from ckptflow.stores.disk import sync_folder
from ckptflow.workdir.moving import free_place, move, require_within
from ckptflow.workdir.names import DISPLACED

_LONGEST_NAME = 255  # bytes


def move_aside(root: Path, version_id: str, units: Sequence[str]) -> dict[str, Path]:
    """Under short names, since a folder whose names outgrow its blocks needs another."""
    paths = {unit: root / entry_name(version_id[:6], unit, "aside") for unit in units}
    for unit, path in paths.items():
        move(root / unit, path)
    return paths


def condemn(aside: Path) -> None:
    move(aside, aside.with_suffix(".gone"))


def set_aside(root: Path, version_id: str, units: Sequence[str], kind: AsideKind) -> None:
    """Needs the folder's lock, as all of these do."""
    taken = _entries(root)
    keys = (f"{version_id}{number:0{COPY_DIGITS}x}" for number in range(16**COPY_DIGITS))
    key = next((each for each in keys if each not in taken), "")
    paths = {u: root / entry_name(key, u, "aside") for u in units if os.path.lexists(root / u)}
    if not key or any(len(os.fsencode(path.name)) > _LONGEST_NAME for path in paths.values()):
        place = free_place(root, version_id)
        paths = {unit: place / unit for unit in paths}
        log.warning(f"{units[0]} will be in {place}, from where only you can move it back.")
    try:
        for unit, path in paths.items():
            move(root / unit, path)
        if (first := next(iter(paths.values()), None)) and first.parent == root:
            move(first, first.with_suffix(f".{kind}"))
    finally:
        settle(root)
    for unit in paths:  # a trainer may take an empty `step_40/` for a save
        for parent in Path(unit).parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()
    sync_folder(root)


def bring_back(root: Path, save: Aside, own: Container[str]) -> None:
    """Beside its `own` files it may have links and pointer files, which give way to newer ones."""
    for unit, path in save.places:
        require_within(root, unit)
        if unit not in own and os.path.lexists(root / unit):
            move(root / path, free_place(root, "tracker") / unit)
        else:
            move(root / path, (root / path).with_suffix(".aside"))
    settle(root)
    sync_folder(root)


def _entries(root: Path) -> dict[str, list[Entry]]:
    try:
        return entries_by_key(LOCAL, str(root), os.listdir(root))
    except OSError:
        return {}


def leftovers(root: Path) -> list[str]:
    """The keys of the saves that are on their way."""
    entries = _entries(root).items()
    return [key for key, parts in entries if any(part.state in ("aside", "gone") for part in parts)]


def settle(root: Path) -> None:
    """Finishes what was begun."""
    for key, parts in (entries := _entries(root)).items():
        if any(part.state == "gone" for part in parts):
            for part in sorted(parts, key=lambda part: part.state == "gone"):  # the verdict last
                _remove(root / part.path)
        elif kind := kind_of(parts):
            _keep(root, key, parts, kind)
        else:
            _put_back(root, key, {part.unit: root / part.path for part in parts})
    with suppress(OSError):
        if entries:
            os.utime(root / FOLDER, (0, 0), follow_symlinks=False)  # some take the newest folder
            (root / FOLDER).rmdir()


def _keep(root: Path, key: str, parts: Sequence[Entry], state: State) -> None:
    for part in parts:
        source, name = root / part.path, entry_name(key, part.unit, state)
        if part.state == state and (part.path != name or _has_links(source)):
            continue
        try:
            if (root / FOLDER).is_symlink() or _has_links(source):
                raise OSError(errno.ELOOP, "relative links would break one level down")
            move(source, root / FOLDER / name)
        except OSError:
            if source != root / name:
                move(source, root / name)


def _has_links(path: Path) -> bool:
    return path.is_symlink() or any(each.is_symlink() for each in path.rglob("*"))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _put_back(root: Path, key: str, aside: dict[str, Path]) -> None:
    taken = {unit for unit in aside if os.path.lexists(root / unit)}
    if not taken:
        for unit in reversed(move_order(aside)):
            move(aside[unit], root / unit)
        return
    # The trainer saved under this name meanwhile. Old and new files must not mix, so those that
    # show it go last: after a crash they still do.
    for unit in sorted(aside, key=lambda unit: unit in taken):
        name = aside[unit].stem.removeprefix(OWN_PREFIX)
        places = (root / f"{DISPLACED}-{number}-{name}" for number in count(1))
        move(aside[unit], next(filterfalse(os.path.lexists, places)))
    log.warning(
        "A checkpoint that was being moved was saved again; the old one is in "
        f"{root / DISPLACED}-*-{key}-*"
    )

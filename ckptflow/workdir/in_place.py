"""Sets a save aside on a full disk, where no folder can be made: by renaming alone.

Each of its files, or its folder, becomes `.ckptflow-<version>-<path>.aside` in the run folder,
a name that no trainer's pattern matches. Renaming one of them to `.gone` condemns them all.
"""

import os
import re
import shutil
from pathlib import Path
from urllib.parse import unquote

from ckptflow.formats.rules import move_order
from ckptflow.log import log
from ckptflow.model.saves import OWN_PREFIX
from ckptflow.workdir.moving import move
from ckptflow.workdir.names import DISPLACED

_NAME = re.compile(rf"{re.escape(OWN_PREFIX)}([0-9a-f]+)-(.+)\.(aside|gone)", re.DOTALL)


def aside_path(root: Path, version_id: str, unit: str) -> Path:
    """Short, since a folder whose names outgrow its blocks needs another."""
    flat = unit.replace("%", "%25").replace("/", "%2F")
    return root / f"{OWN_PREFIX}{version_id[:6]}-{flat}.aside"


def condemn(aside: Path) -> None:
    move(aside, aside.with_suffix(".gone"))


def leftovers(root: Path) -> list[re.Match[str]]:
    try:
        names = os.listdir(root)
    except OSError:
        return []
    return [match for name in names if name[0] == "." and (match := _NAME.fullmatch(name))]


def settle(root: Path) -> None:
    """Delete what was condemned, and put back the rest."""
    saves: dict[str, list[re.Match[str]]] = {}
    for match in leftovers(root):
        saves.setdefault(match[1], []).append(match)
    for version, parts in saves.items():
        if any(part[3] == "gone" for part in parts):
            for part in sorted(parts, key=lambda part: part[3] == "gone"):  # the verdict goes last
                _remove(root / part[0])
        else:
            _put_back(root, version, {unquote(part[2]): root / part[0] for part in parts})


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _put_back(root: Path, version: str, aside: dict[str, Path]) -> None:
    # A name is no proof that ckptflow gave it.
    units = [unit for unit in aside if unit[0] != "/" and ".." not in unit.split("/")]
    taken = {unit for unit in units if os.path.lexists(root / unit)}
    if not taken:
        for unit in reversed(move_order(units)):
            move(aside[unit], root / unit)
        return
    # The trainer saved under this name meanwhile. Old and new files must not mix, so those that
    # show it go last: after a crash they still do.
    for unit in sorted(units, key=lambda unit: unit in taken):
        name = aside[unit].stem.removeprefix(OWN_PREFIX)
        number = 1
        while os.path.lexists(place := root / f"{DISPLACED}-{number}-{name}"):
            number += 1
        move(aside[unit], place)
    log.warning(
        "A checkpoint that was being pruned was saved again; the old one is in "
        f"{root / DISPLACED}-*-{version}-*"
    )

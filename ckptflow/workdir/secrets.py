"""A secret in a save that is pruned has no archived copy, so it is moved beside the saves."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import quote

from ckptflow.log import log
from ckptflow.model.access import PRIVATE
from ckptflow.model.checkpoints import SECRET_PREFIX
from ckptflow.stores import permissions
from ckptflow.workdir.moving import move


def name_for(path: str, is_taken: Callable[[str], bool]) -> str:
    """Of a file, since a full disk has no room for a folder."""
    number, tail = 1, quote(path, safe="", errors="surrogateescape")[-200:]
    while is_taken(name := f"{SECRET_PREFIX}{number}-{tail}"):
        number += 1
    return name


def say_kept(path: str, place: object) -> None:
    log.warning(f"{path} may be a secret, so it was not archived. It is now {place}.")


def keep_secrets(root: Path, secrets: Mapping[str, Path]) -> None:
    for path, now in secrets.items():
        place = root / name_for(path, lambda name: os.path.lexists(root / name))
        permissions.restrict(now, PRIVATE)
        move(now, place)
        say_kept(path, place)

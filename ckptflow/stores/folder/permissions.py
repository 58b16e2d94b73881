"""Who can read a folder's objects, by their keys."""

import os
from contextlib import suppress
from pathlib import Path

from ckptflow.model.access import Access
from ckptflow.stores import permissions
from ckptflow.stores.base import Permissions
from ckptflow.stores.folder import sharing
from ckptflow.stores.keys import checked_key


class FolderPermissions(Permissions):
    def __init__(self, root: Path, guard: sharing.Guard) -> None:
        self._root, self._guard = root, guard

    def access(self, key: str) -> Access | None:
        path = self._path(key)
        return sharing.access_at([*sharing.own_folders(self._root, path), path])

    def readers(self, key: str) -> Access | None:
        with suppress(OSError):
            return permissions.access_reader()(self._path(key))
        return None

    def owner(self, key: str) -> int | None:
        return sharing.owner_of(self._path(key))

    def set_owner(self, key: str, owner: int) -> None:
        sharing.set_owner(self._path(key), owner)

    def shuts_out(self, prefix: str, access: Access, source: str) -> bool:
        return sharing.shuts_out(self._path(prefix), access, Path(source))

    def restrict(self, key: str, access: Access, *, make: bool = False) -> None:
        path = self._path(key)
        sharing.restrict(self._root, path, access, self._guard, make=make)

    def is_closed(self, key: str) -> bool:
        path = self._path(key)
        return not os.access(path, os.R_OK) and os.path.lexists(path)

    def _path(self, key: str) -> Path:
        return self._root / checked_key(key.rstrip("/"))

"""The top folder of an archive or a catalog. If it is missing, its disk may be."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckptflow.errors import StoreError, TransientStoreError
from ckptflow.model.command_lines import as_hint, quoted
from ckptflow.stores import disk
from ckptflow.stores.keys import LOCKS
from ckptflow.stores.mounts import require_mounted


@dataclass(slots=True)
class Top:
    path: Path
    role: str  # archive or catalog
    # It has shown use, so a folder there that shows none is the one below a lost mount.
    is_in_use: bool = False
    _is_mounted: bool = field(init=False, default=False)

    def is_there(self) -> bool:
        """False only if `create` would make it. Any other absence is an error."""
        if self.is_in_use and not self.shows_use():
            raise TransientStoreError(
                f"The {self.role} {self.path} has vanished. Is its disk still mounted?"
            )
        is_found = self._has(self.path)  # first, as it has an automounter mount it
        if not self._is_mounted:
            require_mounted(self.path)
            self._is_mounted = True
        if not is_found and (os.path.islink(self.path) or not self._has(self.path.parent)):
            raise self._absence()
        return is_found

    def require(self) -> None:
        if not self.is_there():
            raise self._absence()

    def create(self) -> None:
        if not self.is_there():
            with disk.explained("create", self.path), suppress(FileExistsError):
                disk.make_folder(self.path, os.mkdir)

    def shows_use(self) -> bool:
        return any(self._has(self.path / name) for name in (LOCKS, "runs"))

    def _has(self, folder: Path) -> bool:
        with disk.explained("reach", self.path), suppress(FileNotFoundError):
            return bool(os.stat(f"{folder}/."))
        return False

    def _absence(self) -> StoreError:
        folder = os.path.realpath(self.path) if os.path.islink(self.path) else str(self.path)
        make = as_hint(f"mkdir -p {quoted(folder)}")
        return StoreError(
            f"The {self.role} {self.path} does not exist. Is its disk mounted, and is that the "
            f"right path? To start a new {self.role} there: {make}"
        )

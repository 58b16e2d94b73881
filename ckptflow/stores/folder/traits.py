"""Whether a folder's file system can be trusted with deleting."""

from functools import cached_property
from pathlib import Path

from ckptflow.stores.mounts import Mount, mount_of
from ckptflow.stores.traits import Proof, Traits


class FolderTraits(Traits):
    keeps_checksums = False
    copies = True

    def __init__(self, root: Path, trust_mount: bool) -> None:
        self._root, self._trust_mount = root, trust_mount
        self.lacks_locks = False

    def proof(self) -> Proof:
        return Proof.NONE

    def doubt(self) -> str | None:
        if self.lacks_locks:
            return (
                f"The file system of {self._root} has no file locks, so passes cannot keep each "
                "other out and nothing will be deleted. Mount it with locking "
                "(on Lustre, -o flock)."
            )
        if not self._trust_mount and self.mount and self.mount.is_fuse:
            return (
                f"{self._root} is on a FUSE mount ({self.mount.kind}), which may confirm files "
                "that it has yet to store and give two hosts the same lock, so nothing will be "
                "deleted. Archive to the bucket itself; or, if the mount does neither, set "
                "trust_mount = true (CKPTFLOW_TRUST_MOUNT=true)."
            )
        if not self._trust_mount and self.mount and (option := self.mount.option_for_local_locks):
            return (
                f"{self._root} is mounted with {option}, so its locks keep no other host out, and "
                "nothing will be deleted. Mount it without that; or, if only this host uses it, "
                "set trust_mount = true (CKPTFLOW_TRUST_MOUNT=true)."
            )
        return None

    @cached_property
    def mount(self) -> Mount | None:
        return mount_of(self._root)

"""Where a local Prefect server keeps its database. This module does not import Prefect."""

import os
import stat
from pathlib import Path

from ckptflow.archive.layout import short_hash
from ckptflow.errors import CkptflowError
from ckptflow.log import log
from ckptflow.stores.mounts import mount_of

_LOCAL_FOLDERS = ("/var/tmp", "/tmp")  # the first outlasts a reboot


def prefect_home() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser().absolute()


def substitute_home() -> Path | None:
    """A folder on this host, if the home is not: SQLite's write-ahead log needs shared memory."""
    if not _is_remote(home := prefect_home()):
        return None
    name = f"ckptflow-prefect-{os.geteuid()}-{short_hash(home, size=4)}"
    for folder in map(Path, _LOCAL_FOLDERS):
        if os.access(folder, os.W_OK) and not _is_remote(folder):
            return folder / name
    return None


def local_home() -> dict[str, str]:
    """The variables that give a server that folder. A database named in a profile still counts."""
    if (folder := substitute_home()) is None:
        return {}
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise CkptflowError(
            f"{folder} is not a private folder of this user, so Prefect's database cannot go "
            "there. Remove it, or set PREFECT_HOME to a folder on a local disk."
        )
    if not any(folder.iterdir()):
        log.info(
            f"{prefect_home()} is on a network file system, where SQLite is not safe. "
            f"A local Prefect server keeps its database in {folder}."
        )
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or str(prefect_home() / "profiles.toml")
    return {"PREFECT_HOME": str(folder), "PREFECT_PROFILES_PATH": profiles}


def _is_remote(path: Path) -> bool:
    mount = mount_of(path)
    return mount is not None and mount.is_remote

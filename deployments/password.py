"""The password of a local Prefect server, without which every user could run flows as this one."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from ckptflow.deployments.server_home import prefect_home, substitute_home
from ckptflow.errors import CkptflowError
from ckptflow.tasks.password import close_home, new_password, own_password
from ckptflow.tasks.prefect_internals import use_password


def sign_in() -> Path | None:
    """Make this process use the user's password, else the generated one. Returns that one's file.

    A server and its client both call it, and so they agree without telling each other.
    """
    home = substitute_home() or prefect_home()
    try:
        close_home(home)
        if password := own_password():
            use_password(password)
            return None
        use_password(_read(file := home / "ckptflow-password"))
    except OSError as error:
        raise CkptflowError(
            f"A local Prefect server cannot keep its password in {home}: {error.strerror}. "
            "PREFECT_HOME chooses another folder; PREFECT_API_URL, another server."
        ) from None
    return file


def _read(file: Path) -> str:
    if not os.path.lexists(file):
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
            draft.write(f"{new_password()}\n")
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):  # another process was quicker
                os.link(draft.name, file)
    status = file.lstat()
    is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
    if is_private and stat.S_ISREG(status.st_mode):
        password = file.read_text(encoding="ascii", errors="replace").strip()
        if password and password.isascii():
            return password
    raise CkptflowError(
        f"{file} holds no password that only this user can read. Remove it to get a new one."
    )

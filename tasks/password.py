"""Keeps the machine's other users out of a local Prefect server, and out of its home."""

import secrets
from contextlib import suppress
from pathlib import Path

from ckptflow.model.access import PRIVATE
from ckptflow.stores import permissions
from ckptflow.tasks.prefect_internals import use_password

USER = "ckptflow"  # in the passwords of local servers


def new_password() -> str:
    return f"{USER}:{secrets.token_urlsafe(24)}"


_FOR_THIS_PROCESS = new_password()


def own_password() -> str | None:
    """One that the user has set, in a variable, a profile or a file of Prefect's."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    given = filter(None, (settings.server.api.auth_string, settings.api.auth_string))
    passwords = (each.get_secret_value() for each in given)
    return next((each for each in passwords if each != _FOR_THIS_PROCESS), None)


def close_home(home: Path) -> None:
    """Its database holds what is run and the webhook's URL."""
    permissions.make_folders(home, PRIVATE)
    for name in ("prefect.db", "prefect.db-wal", "prefect.db-shm"):
        permissions.restrict(home / name, PRIVATE)
    permissions.close_own_folder(home)


def guard_the_ephemeral_server() -> None:
    """Prefect starts one of its own for a flow that is called with no server configured."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if not (settings.api.url or settings.api.key):
        use_password(own_password() or _FOR_THIS_PROCESS)
        with suppress(OSError):  # Prefect will say so
            close_home(settings.home)

"""The settings that tell the trials of a sweep from the restarts of one job."""

import posixpath
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from ckptflow.errors import DamagedObjectError
from ckptflow.sources.base import FileSource

if TYPE_CHECKING:  # `latest` on a folder alone should not wait for the stores
    from ckptflow.archive.ledger import Ledger

_SETTINGS = ("hparams.yaml", "args.json", "args.yaml", ".hydra/overrides.yaml")
_SETTINGS_BYTES = 65536
_OF_ONE_START = rb"(?i)^\W*(?:[\w.]*resume\w*|ckpt_path|(?:output|log|logging|save|root)_?dir)\b"


def settings_of(source: FileSource, root: str, path: str) -> bytes | None:
    """The hyperparameters that a start wrote into its folder, or into the one above its saves."""
    folders = [path, posixpath.dirname(path)] if "/" in path else [path]
    for location in (f"{root}/{folder}/{name}" for folder in folders for name in _SETTINGS):
        try:
            with source.open(location) as file:
                return _comparable(file.read(_SETTINGS_BYTES), path)
        except OSError:
            continue
    return None


def archived_settings(ledger: "Ledger", path: str) -> bytes | None:
    """As `settings_of`, for a start whose folder is out of sight."""
    from ckptflow.archive.run_files import archived_run_files, fetch_run_file

    files = archived_run_files(ledger)
    for way in ("", "../") if "/" in path else ("",):
        for file in filter(None, (files.get(way + name) for name in _SETTINGS)):
            with suppress(DamagedObjectError):
                return _comparable(fetch_run_file(ledger, file)[:_SETTINGS_BYTES], path)
    return None


def _comparable(settings: bytes, path: str) -> bytes:
    """Each start writes down its own folder, and the save that it goes on from."""
    own = [
        name.encode(errors="surrogateescape") for name in path.split("/") if re.search(r"\d", name)
    ]
    return b"\n".join(
        line
        for line in settings.splitlines()
        if not (re.search(_OF_ONE_START, line) or any(name in line for name in own))
    )

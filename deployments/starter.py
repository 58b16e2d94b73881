"""The config file that `ckptflow init` writes."""

import json
import os
import re
from importlib.resources import files
from pathlib import Path

from ckptflow.errors import UsageError
from ckptflow.model.placeholders import literal
from ckptflow.sources.uris import absolute
from ckptflow.text import is_printable


def write_starter(path: Path, archive: str | None = None, source: str | None = None) -> None:
    text = files("ckptflow.deployments").joinpath("starter.toml").read_text(encoding="utf-8")
    if archive is not None:
        text = _with_value(text, "archive", archive, path.parent)
    if source is not None:
        text = _with_value(text, "path", source, path.parent)
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists. Edit it, or name another file with --config.") from None


def _with_value(text: str, key: str, location: str, folder: Path) -> str:
    if not location or not is_printable(location):
        raise UsageError(f"{location!r} cannot be written into a config file.")
    full = absolute(location, key, is_target=key == "archive")
    if os.path.realpath(folder) != os.getcwd():  # in the file it would start at the file's folder
        location = literal(full)
    line = f"{key} = {json.dumps(location, ensure_ascii=False)}"
    return re.sub(rf"^{key} = .*", lambda _: line, text, flags=re.MULTILINE)

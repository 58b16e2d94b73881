"""Settings from a flag, then a CKPTFLOW_* variable, then ckptflow.toml, then the default."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptflow.config.paths import with_targets
from ckptflow.errors import UsageError
from ckptflow.model.command_lines import WITHOUT_AN_ARCHIVE
from ckptflow.settings import DEFAULT_ARCHIVE, Settings, SettingsOfFile
from ckptflow.sources.uris import local_path

CONFIG_NAME = "ckptflow.toml"


def named_config(config: str | Path | None) -> str | Path | None:
    return config or os.environ.get("CKPTFLOW_CONFIG")


def find_config(config: str | Path | None = None) -> Path | None:
    """The config file in force, as an absolute path."""
    if not (named := named_config(config)):
        return Path(CONFIG_NAME).absolute() if os.path.isfile(CONFIG_NAME) else None
    path = local_path(named, "config")
    if not path.is_file():
        init = WITHOUT_AN_ARCHIVE.hint("init", config=path)
        raise UsageError(f"{path}: no such config file. {init} writes one.")
    return path


def read_settings(path: Path | None) -> Settings:
    """From the file, if there is one, and the variables."""
    if not (path or any(name.startswith("CKPTFLOW_") for name in os.environ)):
        return Settings()
    # pydantic takes as long to import as `ckptflow latest` takes to run.
    from ckptflow.config.file import parse_settings

    return parse_settings(path)


def load_settings(config: str | Path | None = None, **flags: Any) -> Settings:
    """Settings with absolute paths. Flags that are None count as not given."""
    settings = read_settings(path := find_config(config))
    settings = SettingsOfFile(**vars(settings), file=str(path)) if path else settings
    if settings.archive == DEFAULT_ARCHIVE:
        settings = replace(settings, archive=os.path.abspath(DEFAULT_ARCHIVE))
    for key in ("include", "exclude"):
        globs = flags.get(key) or ()
        flags[key] = (globs,) if isinstance(globs, str) else tuple(globs) or None
    given = with_targets({k: v for k, v in flags.items() if v is not None}, "")
    try:
        return settings.overridden(given)
    except ValueError as error:
        raise UsageError(str(error)) from None

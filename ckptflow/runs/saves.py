"""`RUN@STEP`, `RUN@NAME` and `RUN@latest`: one way to name a save."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from ckptflow.archive.registry import Registry
from ckptflow.errors import UsageError
from ckptflow.model.labels import LATEST
from ckptflow.rules.selection import Selection
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL, real_location
from ckptflow.sources.uris import lies_in
from ckptflow.text import is_printable, parse_whole

_LONGEST_NAME = 100


def split_save(
    given: str, is_a_run: Callable[[str], bool], flags: Selection
) -> tuple[str, Selection]:
    """The longest beginning that stands for a run is taken, so a run's name may hold an `@`."""
    ends = [found.start() for found in re.finditer("@", given) if found.start()]
    run, selection = given, flags
    if ends and not is_a_run(given):
        end = next((at for at in reversed(ends) if is_a_run(given[:at])), ends[-1])
        run, selection = given[:end], _meant_by(given[end + 1 :])
        if not given[end + 1 :]:
            raise UsageError(f"{given} names no save. Put a step, a name or `latest` after the @.")
        if replace(flags, attempt=None).is_given:
            raise UsageError(f"{given} names the save already. Give either that or a flag for it.")
    if flags.attempt is not None and selection.step is None:
        raise UsageError("--attempt needs --step.")
    return run, replace(selection, attempt=flags.attempt)


def _meant_by(which: str) -> Selection:
    """A step is spelled as for `--step`."""
    with suppress(ValueError):
        return Selection(step=parse_whole(which))
    return Selection(name=LATEST if which.lower() == LATEST else which)


def save_in(registry: Registry, given: str, flags: Selection) -> tuple[str, Selection]:
    """Also where a tree, a pattern or a folder may stand for the run."""

    def is_a_run(text: str) -> bool:
        name = text.rstrip("/")
        if any(lies_in(run, name) or fnmatchcase(run, name) for run in registry.runs):
            return True
        if registry.once_named(name):
            return True
        path = real_location(os.path.expanduser(text))
        is_a_folder = text.startswith("/") and kind_at(LOCAL, path) == "folder"
        return is_a_folder or any(lies_in(place.path, path) for place in registry.by_place())

    return split_save(given, is_a_run, flags)


def require_a_name(name: str) -> None:
    """For a save. It must not be taken for anything else that follows an `@`."""
    is_plain = is_printable(name) and re.fullmatch(r"[^\s@/]+", name) and not name[_LONGEST_NAME:]
    if not is_plain or name == LATEST or _meant_by(name).name != name:
        raise UsageError(
            f"{name!r} cannot name a save. Use one word without @ or /, such as prod, that is "
            "neither a number nor `latest`."
        )

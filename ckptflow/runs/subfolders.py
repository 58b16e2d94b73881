"""The runs that lie below a folder or a name, and the settings that tell them apart."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.archive.registry import Registry
from ckptflow.errors import DamagedObjectError
from ckptflow.formats.common.start_names import are_alike, is_named_like_a_start
from ckptflow.model.versions import Place
from ckptflow.runs.opening import runs_in_tree
from ckptflow.sources.base import FileSource
from ckptflow.stores.keys import is_key

if TYPE_CHECKING:  # `latest` on a folder alone should not wait for the stores
    from ckptflow.archive.ledger import Ledger

_SETTINGS = ("hparams.yaml", "args.json", "args.yaml", ".hydra/overrides.yaml")
_SETTINGS_BYTES = 65536
_OF_ONE_START = rb"(?i)^\W*(?:[\w.]*resume\w*|ckpt_path|(?:output|log|logging|save|root)_?dir)\b"


class Below(NamedTuple):
    path: str  # from the folder that was asked for
    run: str


def runs_at(registry: Registry, folder: str, host: str | None) -> list[Below]:
    """Those that were seen below a folder. Without a host, on any."""
    return [
        Below(place.path[len(folder) + 1 :], run)
        for place, run in registry.by_place().items()
        if place.path.startswith(f"{folder}/") and host in (None, place.host)
    ]


def runs_named(registry: Registry, name: str) -> list[Below]:
    """`exp/weights` for `exp`. A name that was given to the folder above them counts too."""
    found = [Below(run[len(name) + 1 :], run) for run in runs_in_tree(name, registry.readable)]
    found = [each for each in found if _tells_its_folder(registry, each)]
    if registry.stands_alone(name):
        return [each for each in found if is_key(each.path)]
    # A start on another machine was named after the folder there, beside one that was restored.
    tops = set(registry.runs.get(name, ()))
    found += [each for top in sorted(tops) for each in runs_at(registry, top.path, top.host)]
    for path, run in found:
        for place in registry.runs[run] if is_named_like_a_start(path) else ():
            top = Place(place.host, place.path.removesuffix(f"/{path}"))
            if top != place and top not in tops:
                tops.add(top)
                beside = runs_at(registry, top.path, top.host)
                found += [each for each in beside if are_alike(each.path, path)]
    others = {run for run, top in registry.tops.items() if top.is_alone}
    found = [each for each in found if each.run not in others]
    return list({each.run: each for each in reversed(found) if is_key(each.path)}.values())


def _tells_its_folder(registry: Registry, below: Below) -> bool:
    """A run that was renamed to `exp/old` was not saved into a folder `old` by the job `exp`."""
    names = (registry.home_of(below.run), *registry.formerly.get(below.run, ()))
    has_first_name = below.run not in registry.formerly or names[0].startswith(below.run)
    return has_first_name or any(name.endswith(f"/{below.path}") for name in names)


def renamed_away(registry: Registry, name: str, runs: Iterable[Below]) -> set[str]:
    """Their folders still lie there, but the name no longer stands for them."""
    renamed = {each.run for each in runs if each.run in registry.formerly}
    return renamed.difference(runs_in_tree(name, renamed))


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

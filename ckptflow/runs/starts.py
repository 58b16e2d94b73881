"""The runs that lie below a folder or a name, and the one among them that stands for it."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ckptflow.archive.registry import Registry
from ckptflow.errors import UsageError
from ckptflow.history.starts import (
    Start,
    goes_on,
    in_order,
    judged_together,
    shape_of,
    why_separate,
)
from ckptflow.log import log
from ckptflow.model.saves import FINAL_MODEL
from ckptflow.model.versions import Place
from ckptflow.sources.base import FileSource
from ckptflow.stores.keys import is_key
from ckptflow.text import some

_SETTINGS = ("hparams.yaml", "args.json", "args.yaml", ".hydra/overrides.yaml")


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
    found = [
        Below(run[len(name) + 1 :], run) for run in registry.runs if run.startswith(f"{name}/")
    ]
    # A start on another machine was named after the folder there, beside one that was restored.
    tops = set(registry.runs.get(name, ()))
    found += [each for top in sorted(tops) for each in runs_at(registry, top.path, top.host)]
    for path, run in found:
        for place in registry.runs[run] if shape_of(path) != path else ():
            top = Place(place.host, place.path.removesuffix(f"/{path}"))
            if top != place and top not in tops:
                tops.add(top)
                beside = runs_at(registry, top.path, top.host)
                found += [each for each in beside if shape_of(each.path) == shape_of(path)]
    return list({each.run: each for each in reversed(found) if is_key(each.path)}.values())


def settings_of(source: FileSource, root: str, path: str) -> bytes | None:
    """The hyperparameters that a start wrote into its folder, or into the one above its saves."""
    folders = [path, posixpath.dirname(path)] if "/" in path else [path]
    for location in (f"{root}/{folder}/{name}" for folder in folders for name in _SETTINGS):
        try:
            with source.open(location) as file:
                # Each start writes down its own folder.
                lines = file.read(65536).splitlines()
                return b"\n".join(line for line in lines if b"/" not in line)
        except OSError:
            continue
    return None


def newest_start(root: str, starts: Iterable[Start], is_usable: Callable[[Start], bool]) -> Start:
    """The newest usable one, else the newest. Raises unless they are attempts of one run."""
    ordered = judged_together(in_order(_without_exports(list(starts))))
    if len(ordered) == 1:
        return ordered[0]
    if why := why_separate(ordered):
        paths = some(f"{root}/{start.path}" for start in ordered)
        raise UsageError(
            f"{root} holds {len(ordered)} runs: {paths}. Name one of them: {why}. If each is a "
            "save of one run, set `patterns` in the config."
        )
    usable = (start for start in reversed(ordered) if not start.is_bad and is_usable(start))
    chosen = next(usable, ordered[-1])
    log.info(
        f"{some(start.path for start in ordered)} are taken for the attempts of one run. If they "
        "are separate experiments, name the folder of one."
    )
    index = ordered.index(chosen)
    if later := [start.path for start in ordered[index + 1 :]]:
        log.warning(f"Passing over {some(later)}, where no save can be resumed.")
    for start in (each for each in ordered[index + 1 :] if each.is_bad):
        log.warning(f"The saves of {start.path} are bad: {start.saves[0].diagnosis.reason}")
    for start in ordered[:index]:
        if chosen.steps and not start.is_bad and max(start.steps, default=0) > max(chosen.steps):
            log.warning(f"Passing over {start.path}, which has a higher step but is older.")
    if index and ordered[index - 1].steps and not goes_on(ordered[index - 1], chosen):
        log.info(f"{chosen.path} does not go on from the steps of {ordered[index - 1].path}.")
    return chosen


def _without_exports(starts: Sequence[Start]) -> Sequence[Start]:
    def is_export(start: Start) -> bool:
        return all(v.name == FINAL_MODEL and v.save.resumable is False for v in start.versions)

    trained = [start for start in starts if not is_export(start)]
    return trained if any(v.can_resume for s in trained for v in s.versions) else starts

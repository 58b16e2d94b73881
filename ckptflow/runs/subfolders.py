"""The runs that lie below a folder or a name."""

from collections.abc import Iterable
from typing import NamedTuple

from ckptflow.archive.registry import Registry
from ckptflow.formats.common.start_names import are_alike, is_named_like_a_start
from ckptflow.model.versions import Place
from ckptflow.runs.opening import runs_in_tree
from ckptflow.stores.keys import is_key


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

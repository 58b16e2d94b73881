"""A history's versions, put together as the saves that a person would count."""

from collections.abc import Sequence

from ckptflow.history.latest import newest_group, whole_groups
from ckptflow.history.parts import SaveParts, lacking_a_part
from ckptflow.model.versions import Group, Version, by_series, fullest_versions


def _is_usable(version: Version) -> bool:
    return version.restorable and not version.is_bad


def archived_saves(versions: Sequence[Version]) -> list[Group]:
    """Those that are not bad and have every rank and part stored, oldest first.

    Each starts with the version whose path a trainer would be given.
    """
    usable = {version.id for version in fullest_versions(filter(_is_usable, versions))}
    newest = {series[-1].id for series in by_series(versions).values()}
    usable -= newest & lacking_a_part(versions, _is_usable)
    awaited = [v for v in versions if v.on_disk and v.status != "broken" and not v.has_manifest]
    parts = SaveParts([*awaited, *(version for version in versions if version.id in usable)])
    saves: list[Group] = []
    taken: set[str] = set()
    for group in whole_groups(versions, lambda version: version.id in usable):
        others = parts.of(group[0]) if group[0].save.rank is None else []
        if group[0].id in taken or not all(part.id in usable for part in others):
            continue
        main = newest_group([group, *([part] for part in others if part.id not in taken)])
        saves.append([*main, *(v for v in [*group, *others] if v not in main)])
        taken.update(version.id for version in saves[-1])
    return sorted(saves, key=lambda save: (save[0].arrival or 0, save[0].saved_at or 0))

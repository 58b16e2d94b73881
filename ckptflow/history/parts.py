"""Saves that a trainer writes as several series: a generator's files and a discriminator's, or an
actor's folders and a critic's in a sister folder."""

from collections.abc import Callable, Iterable, Sequence

from ckptflow.formats.common.names import parse_name
from ckptflow.formats.rules import is_last_name, is_saved_in_parts
from ckptflow.model.versions import Version, by_series, fullest_versions

_SAVES_COMPARED = 3


def _is_in_a_sister_folder(version: Version) -> bool:
    return "/" in version.name and version.save.rank is None and not version.save.listed


def _keys_of(version: Version, has_sisters: bool) -> list[tuple[object, ...]]:
    """The parts of a save share one of these. A step within a file may differ from its name's."""
    save = version.save
    if save.step is None or not (has_sisters or is_saved_in_parts(save)):
        return []
    named = parse_name(save.name.rpartition("/")[2])
    keys: list[tuple[object, ...]] = []
    if is_saved_in_parts(save):
        keys.append((version.job, save.format, save.step, save.step_kind))
        if named.step is not None:
            keys.append((version.job, save.format, named.step, named.step_kind, "by name"))
    if has_sisters and save.rank is None and named.step is not None:
        keys.append((version.job, named.step))
    return keys


class SaveParts:
    """Finds the versions of other series that were saved with a given one."""

    def __init__(self, versions: Iterable[Version]) -> None:
        self._versions = list(versions)
        self._has_sisters = any(map(_is_in_a_sister_folder, self._versions))
        self._at_step: dict[tuple[object, ...], list[int]] = {}
        for index, version in enumerate(self._versions):
            for key in _keys_of(version, self._has_sisters):
                self._at_step.setdefault(key, []).append(index)

    def at_step_of(self, version: Version) -> list[Version]:
        keys = _keys_of(version, self._has_sisters)
        indexes = {index for key in keys for index in self._at_step.get(key, ())}
        return [self._versions[index] for index in sorted(indexes)]

    def is_cut_short(self, version: Version) -> bool:
        others = (v for v in self.at_step_of(version) if v.save.series != version.save.series)
        return any(v.on_disk and not v.sound and is_regular(v) for v in others)

    def of(self, version: Version) -> list[Version]:
        """Of each other series the one that came with it, else of its attempt, else the nearest."""

        def distance(other: Version) -> tuple[bool, bool, bool, float]:
            apart = abs((other.saved_at or 0) - (version.saved_at or 0))
            return (
                other.arrival != version.arrival,
                other.attempt != version.attempt,
                other.writer != version.writer,
                apart,
            )

        others = [v for v in self.at_step_of(version) if v.save.series != version.save.series]
        return list({v.save.series: v for v in sorted(others, key=distance, reverse=True)}.values())


def lacking_a_part(versions: Sequence[Version], available: Callable[[Version], bool]) -> set[str]:
    """The versions with a part cut short, or without one that the saves before them all had."""
    has_sisters = any(map(_is_in_a_sister_folder, versions))
    regular = [v for v in versions if v.save.rank is None and _keys_of(v, has_sisters)]
    regular = list(filter(is_regular, regular))
    every_series = by_series(regular)
    if len(every_series) < 2:
        return set()
    parts, lacking = SaveParts(regular), set()
    for series in every_series.values():
        saves = fullest_versions(version for version in series if version.status == "complete")
        for index, version in enumerate(saves):
            before = [
                v for v in saves[max(0, index - _SAVES_COMPARED) : index] if v.job == version.job
            ]
            at_step = parts.at_step_of(version)
            cut_short = {p.save.series for p in at_step if p.on_disk and not p.sound}
            # A part that was cut short shows too that the trainer writes it.
            had = [{part.save.series for part in parts.at_step_of(v)} for v in before]
            has = {
                part.save.series
                for part in at_step
                if part.status == "complete" and available(part)
                if part.save.series not in cut_short or _may_stand_in(part, version)
                if version.save.series not in cut_short or _may_stand_in(version, part)
                if part.attempt == version.attempt or not (before and _is_older(part, before[-1]))
            }
            usual = set.intersection(*had) if had else set()
            if (usual | cut_short) - has - {version.save.series}:
                lacking.add(version.id)
    return lacking


def _may_stand_in(whole: Version, beside: Version) -> bool:
    """For a part that is cut short on disk, unless the save that was cut short wrote `beside`."""
    return beside.has_manifest or (beside.arrival or 0) <= (whole.arrival or 0)


def is_regular(version: Version) -> bool:
    """A `best` or a `last` file shares a step with the others only now and then."""
    return "best" not in version.name.lower() and not is_last_name(version.name)


def _is_older(a: Version, b: Version) -> bool:
    return a.time is not None and b.time is not None and a.time < b.time

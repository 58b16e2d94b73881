"""Saves that a trainer writes as files of several series: a generator and a discriminator."""

from collections.abc import Callable, Iterable, Sequence

from ckptflow.formats.rules import is_last_name, is_saved_in_parts
from ckptflow.model.versions import Version, by_series, fullest_versions

_SAVES_COMPARED = 3


def _may_be_a_part(version: Version) -> bool:
    return version.save.step is not None and is_saved_in_parts(version.save)


def _step_of(version: Version) -> tuple[object, ...]:
    save = version.save
    return version.job, save.format, save.step, save.step_kind


class SaveParts:
    """Finds the versions of other series that were saved with a given one."""

    def __init__(self, versions: Iterable[Version]) -> None:
        self._at_step: dict[tuple[object, ...], list[Version]] = {}
        for version in filter(_may_be_a_part, versions):
            self._at_step.setdefault(_step_of(version), []).append(version)

    def at_step_of(self, version: Version) -> list[Version]:
        return self._at_step.get(_step_of(version), []) if _may_be_a_part(version) else []

    def of(self, version: Version) -> list[Version]:
        """Of each other series the one of the same attempt, else the nearest in time."""

        def distance(other: Version) -> tuple[bool, bool, float]:
            apart = abs((other.saved_at or 0) - (version.saved_at or 0))
            return other.attempt != version.attempt, other.writer != version.writer, apart

        others = [v for v in self.at_step_of(version) if v.save.series != version.save.series]
        return list({v.save.series: v for v in sorted(others, key=distance, reverse=True)}.values())


def lacking_a_part(versions: Sequence[Version], available: Callable[[Version], bool]) -> set[str]:
    """The versions without a part that the saves just before them all had."""
    regular = [v for v in versions if v.save.rank is None and _may_be_a_part(v) and _is_regular(v)]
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
            if not before:
                continue
            had = [{part.save.series for part in parts.at_step_of(v) if part.sound} for v in before]
            has = {
                part.save.series
                for part in parts.at_step_of(version)
                if part.status == "complete" and available(part)
                if part.attempt == version.attempt or not _is_older(part, before[-1])
            }
            if set.intersection(*had) - has - {version.save.series}:
                lacking.add(version.id)
    return lacking


def _is_regular(version: Version) -> bool:
    """A `best` or a `last` file shares a step with the others only now and then."""
    return "best" not in version.name.lower() and not is_last_name(version.name)


def _is_older(a: Version, b: Version) -> bool:
    return a.time is not None and b.time is not None and a.time < b.time

"""A step that was saved again, but not in all its parts: a new generator, an old discriminator."""

from collections.abc import Callable, Sequence

from ckptflow.history.parts import SaveParts, is_regular
from ckptflow.model.versions import Version, by_series


def without_their_parts(
    versions: Sequence[Version], available: Callable[[Version], bool]
) -> set[str]:
    """The versions for which some other part is at hand only from another save of their step."""
    regular = [v for v in versions if v.save.rank is None and is_regular(v)]
    cut_short = {(v.job, v.save.step) for v in regular if v.on_disk and not v.sound}
    regular = [v for v in regular if v.status == "complete"]
    every_series = by_series(regular)
    if len(every_series) < 2:
        return set()
    parts, found = SaveParts(regular), set()

    def is_alone(version: Version, usable: Callable[[Version], bool]) -> bool:
        at_step = by_series(parts.at_step_of(version))
        own = at_step.pop(version.save.series, [])
        return any(
            not any(usable(other) and _are_of_one_save(version, own, other, rows) for other in rows)
            for rows in at_step.values()
            if any(len({v.save_key for v in each}) > 1 for each in (own, rows))
        )

    for series in every_series.values():
        was_alone = False
        for version in series:
            # From the second such save on, the trainer simply writes that part no longer.
            has_tried = (version.job, version.save.step) in cut_short
            if (has_tried or not was_alone) and is_alone(version, available):
                found.add(version.id)
            was_alone = is_alone(version, lambda other: True)
    return found


def _are_of_one_save(
    a: Version, like_a: Sequence[Version], b: Version, like_b: Sequence[Version]
) -> bool:
    """Not if one of them was there already with an earlier save of the other."""

    def came_with_an_earlier(part: Version, version: Version, namesakes: Sequence[Version]) -> bool:
        return any(
            (part.arrival or 0) <= (other.arrival or 0) < (version.arrival or 0)
            for other in namesakes
        )

    return not (came_with_an_earlier(b, a, like_a) or came_with_an_earlier(a, b, like_b))

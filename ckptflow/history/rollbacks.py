"""For which folders a rollback counts, and how long."""

from collections.abc import Sequence

from ckptflow.model.history import ArchiveView, DiskView, Rollback
from ckptflow.model.saves import Checkpoint
from ckptflow.model.versions import Group, Place, Version


def is_saved_since(version: Version, rollback: Rollback) -> bool:
    """Whether the run went on with this save. One that was only seen late does not count."""
    if version.status != "complete" or predates(version.save, version.place, rollback):
        return False
    is_later = (version.saved_at or 0) > rollback.newest
    if rollback.arrival is None:
        return is_later
    step = version.save.step
    goes_on = step is None or rollback.step is None or step > rollback.step
    return (version.arrival or 0) > rollback.arrival and (is_later or goes_on)


def predates(save: Checkpoint, place: Place, rollback: Rollback) -> bool:
    """Whether its files were there before the rollback. Another host's clock needs a witness."""
    if save.source_changed_at is None or save.source_changed_at >= rollback.at:
        return False
    highest = rollback.highest_step
    return place.host == rollback.host or (highest is not None and (save.step or 0) > highest)


def known_rollbacks(archive: ArchiveView, disk: DiskView | None) -> list[Rollback]:
    """The newest first."""
    marked = [disk.rollback] if disk and disk.rollback else []
    return sorted(
        [*marked, *archive.rollbacks], key=lambda each: (-each.number, not each.everywhere)
    )


def _last(archive: ArchiveView) -> int:
    return max((each.number for each in archive.rollbacks), default=0)


def make_rollback(
    target: Group, versions: Sequence[Version], archive: ArchiveView, place: Place, now: float
) -> Rollback:
    """Without a path in `place`, it holds for every folder."""
    job = target[0].job if target else None
    steps = [v.save.step for v in versions if v.job == job and v.save.step is not None]
    return Rollback(
        versions=tuple((row.name, row.id) for row in target),
        newest=max((v.saved_at or 0 for v in versions if not v.is_ahead(now)), default=0),
        path=place.path,
        everywhere=not place.path,
        number=_last(archive) + 1,
        step=target[0].save.step if target else None,
        highest_step=max(steps, default=None),
        # One more, for the saves that are on a disk by now and that nobody has seen.
        arrival=max((v.arrival or 0 for v in versions), default=0) + 1,
        host=place.host,
        at=now,
    )

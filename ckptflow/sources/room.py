"""Whether a disk can spare the space that an upload takes, beside the trainer's next save."""

import os
import time
from collections.abc import Iterable

from ckptflow.model.checkpoints import Checkpoint
from ckptflow.sources import kernel

_MARGIN = 1.25  # saves grow, and logs share their disk
_FASTEST_WRITING = 1e9  # bytes a second
_SHORTEST_PAUSE = 0.1  # seconds
_SHARE_OF_MEMORY = 0.25


def reserve_for(saves: Iterable[Checkpoint]) -> int:
    """The bytes that the next save may need: ranks and names such as last.ckpt each take theirs."""
    largest: dict[str, int] = {}
    for save in saves:
        size = sum(file.size or 0 for file in save.files)
        largest[save.series] = max(largest.get(save.series, 0), size)
    return int(_MARGIN * sum(largest.values()))


def free_on(descriptor: int) -> int:
    found = os.fstatvfs(descriptor)
    return found.f_bavail * found.f_frsize


def room_for_copies(descriptor: int) -> int:
    """A disk in memory offers more than it can have without the job being killed."""
    if not kernel.is_local(descriptor):
        return 0
    if kernel.is_in_memory(descriptor):
        return min(free_on(descriptor), int(_SHARE_OF_MEMORY * (kernel.spare_memory() or 0)))
    return free_on(descriptor)


class Gauge:
    """Follows one disk's free space.

    A save that began with the reserve free will fit, and the rotation after it brings the reserve
    back. So a `patient` gauge lets the space dip for as long as a save seems to be under way.
    """

    def __init__(self, reserve: int, *, patient: bool) -> None:
        self._reserve = reserve
        self._patience = _SHORTEST_PAUSE + reserve / _FASTEST_WRITING if patient else 0
        self._lowest, self._until = 0, 0.0

    def is_short(self, free: int) -> bool:
        now = time.monotonic()
        if free >= self._reserve or free < self._lowest - self._reserve / 100:
            self._lowest, self._until = free, now + self._patience
        return free < self._reserve and (now >= self._until or free < self._reserve / 10)

"""Whether a run's next saves will fit on its disk."""

import time
from collections.abc import Iterator

from ckptflow.lineage.times import last_activity, size_of
from ckptflow.model.findings import Finding, about_run
from ckptflow.model.history import History
from ckptflow.rules.finishing import has_finished
from ckptflow.scan.result import RunScan
from ckptflow.text import count, human_size
from ckptflow.workdir.space import disk_of

_SAVES_WANTED = 3
_PLENTY = _SAVES_WANTED + 1  # a finding ends only here, or each rotation would raise it anew
_LONG_IDLE = 7 * 86400.0  # seconds


def _size_of_a_save(scan: RunScan, *, is_running: bool = False) -> int:
    """With all ranks and parts. The newest may be half written, so the one before counts too."""
    saves = sorted(
        (save for save in scan.checkpoints if save.files), key=last_activity, reverse=True
    )
    sizes: dict[object, int] = {}
    for save in saves:
        key = save.name if save.step is None else save.step
        sizes[key] = sizes.get(key, 0) + size_of(save)
    changes = (scan.source.changed_at(file.token) for save in saves[:1] for file in save.files)
    is_idle = all(at is not None and time.time() - at > _LONG_IDLE for at in changes)
    return 0 if is_idle and not is_running else max(list(sizes.values())[:2], default=0)


def room_for_saves(scan: RunScan) -> int:
    """How many more fit, up to the number that is plenty."""
    disk = None if scan.only else disk_of(scan.root)
    size = _size_of_a_save(scan) if disk else 0
    return min(disk.free // size, _PLENTY) if disk and size else _PLENTY


def room_lacking(scan: RunScan, size: int = 0) -> int:
    """Bytes, for the next save and for one more, which may begin before anything is deleted."""
    disk = disk_of(scan.root)
    return 2 * max(size, _size_of_a_save(scan, is_running=True)) - disk.free if disk else 0


def room_findings(history: History, scan: RunScan) -> Iterator[Finding]:
    is_open = any(finding.kind == "disk_filling" for finding in history.open_findings)
    room = room_for_saves(scan)
    if room < (_PLENTY if is_open else _SAVES_WANTED) and not has_finished(history):
        message = (
            f"the disk of {scan.root} has room for {count(room, 'more save')} of "
            f"{human_size(_size_of_a_save(scan))}"
        )
        yield about_run(None, "disk_filling", message, "disk")

"""The latest of a folder, judged by the folder alone."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ckptflow.errors import CkptflowError, UsageError
from ckptflow.lineage.times import modified_at
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint
from ckptflow.model.health import LateValues, stamp_of
from ckptflow.model.history import ArchiveView, DiskView, History
from ckptflow.model.values import Values
from ckptflow.model.versions import Group, Version, known_saves
from ckptflow.rules.merge import merge
from ckptflow.rules.passed_over import why_unusable
from ckptflow.rules.unfinished import Sight
from ckptflow.rules.unread import may_have_blown_up, until_sure
from ckptflow.runs.identify import read_rollback, view_disk
from ckptflow.scan.result import RunScan
from ckptflow.settings import Settings
from ckptflow.sources.locations import path_in
from ckptflow.sources.uris import host_of
from ckptflow.text import some
from ckptflow.values.reading import read_values

_FIRST_LOOK = 8


def sure_history(scan: RunScan, settings: Settings, now: float) -> History:
    """Its latest has been read. Of a long run, few saves are opened unless that one is in doubt."""
    disk, history = _contending(scan, settings, now)
    read: dict[str, LateValues] = {}

    def with_values_of(_: History, rows: list[Version]) -> History:
        nonlocal disk
        found = {row.id: read_values(scan.source, scan.root, row.checkpoint) for row in rows}
        read.update({row.id: LateValues(found[row.id], stamp_of(row.checkpoint)) for row in rows})
        if len(disk.checkpoints) < len(scan.checkpoints) and any(map(_is_in_doubt, found.values())):
            disk = _view(scan, settings, now)
        return _merged(disk, settings, now, read)

    return until_sure(
        history,
        lambda known: (known, known.latest),
        lambda row: settings.reads_values and row.on_disk,
        with_values_of,
    )


def _is_in_doubt(values: Values) -> bool:
    return bool(values.flaws or values.crc_errors) or may_have_blown_up(values)


def _contending(scan: RunScan, settings: Settings, now: float) -> tuple[DiskView, History]:
    """With only the saves that could be the latest."""
    count = _FIRST_LOOK
    while True:
        contenders = _contenders(scan, count)
        disk = _view(replace(scan, checkpoints=contenders), settings, now)
        history = _merged(disk, settings, now, {})
        if len(contenders) == len(scan.checkpoints) or _has_a_clear_winner(history):
            return disk, history
        count *= 4


def disk_history(scan: RunScan, settings: Settings, now: float) -> History:
    return _merged(_view(scan, settings, now), settings, now, {})


def _view(scan: RunScan, settings: Settings, now: float) -> DiskView:
    return view_disk(scan, host_of(scan.root, settings.host_name), now, quiet=settings.timers.quiet)


def _merged(
    disk: DiskView, settings: Settings, now: float, values: Mapping[str, LateValues]
) -> History:
    known = ArchiveView(values=values)
    return merge(History(), known, disk, now, settings.settle, by_values=settings.reads_values)


def _contenders(scan: RunScan, count: int) -> tuple[Checkpoint, ...]:
    """Of each series the last by step, by mtime and by recorded time, and all that is named."""
    rollback = read_rollback(scan)
    names = {pointer.target for pointer in scan.pointers}
    names |= {name for name, _ in rollback.versions} if rollback else set()
    series: dict[str, list[Checkpoint]] = {}
    for save in scan.checkpoints:
        series.setdefault(save.series, []).append(save)
    for saves in series.values():
        names |= {save.name for save in saves if save.step is None}
        for order in (
            lambda save: (not save.listed, save.step or 0),
            lambda save: (not save.listed, modified_at(save) or 0),
            lambda s: (not s.listed, s.recorded_at or 0, s.position or 0, s.step or 0),
        ):
            names |= {save.name for save in sorted(saves, key=order)[-count:]}
    return tuple(save for save in scan.checkpoints if save.name in names)


def _has_a_clear_winner(history: History) -> bool:
    """Whether the saves that were left out are too far back to matter."""
    if not history.latest:
        return False
    winner = history.latest[0].checkpoint
    others = (v.checkpoint for v in history.versions if v.can_resume and v.series != winner.series)
    if winner.rank is None and any((save.step or 0) > (winner.step or 0) for save in others):
        return False  # it may be a copy of a save that was left out
    can_resume = {row.series for row in history.versions if row.can_resume}
    damaged = [row for row in history.versions if row.status in ("broken", "writing")]
    return len(damaged) < _FIRST_LOOK and all(row.series in can_resume for row in damaged)


def path_of(root: str | Path, group: Group, rank: int | None = None) -> Path | str:
    """The path to resume from: of a per-rank save, that rank's or else the first one's."""
    ranks = [row.rank for row in group if row.rank is not None]
    if rank is not None and ranks and rank not in ranks:
        raise UsageError(f"{root} has no rank {rank}. Its ranks are {some(sorted(ranks))}.")
    row = next((row for row in group if rank is not None and row.rank == rank), group[0])
    return path_in(root, FINAL_MODEL if row.is_unknown else row.name)


def nothing_resumable(
    root: str | Path,
    history: History,
    here: Collection[str],
    reasons: list[str],
    settings: Settings,
) -> CkptflowError:
    sight = Sight(time.time(), here)
    states = [
        f"{row.name} {why}"
        for row in reversed(known_saves(history.versions))
        if (why := why_unusable(row, history, sight, fetches=False))
    ]
    details = some(reasons + states, 4) or "no step is whole on every rank and within reach"
    check = settings.commands.hint("check", root)
    return CkptflowError(f"{root}: no save can be resumed: {details}. See {check}.")
